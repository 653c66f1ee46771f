"""A timeline as plain data: which ranks, which rows, and what is in them. It draws nothing."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from math import ceil

import numpy as np

from schedules.ops import AXES, MAIN, Op, Transfer
from simulator.outcome.outcome import Outcome
from simulator.outcome.tail import generates
from simulator.units import format_time
from simulator.views.data import bars, phases
from simulator.views.data.bars import Captions, Drawing
from simulator.views.data.ranks import (
    MOST_RANKS,
    faulty_ranks,
    pp_rank,
    rank_title,
    representatives,
)
from simulator.views.data.spans import (
    Spans,
    Window,
    beside_passes,
    in_time_order,
    spans_of,
    whole_run,
)
from simulator.views.words import layout_note
from topologies.network import Floats

_MOST_ROWS = 24  # beyond this, the streams of one axis share a row
_OP_PIXELS = 3  # the least mean width at which ops are drawn singly
_PASS_PIXELS = 12  # the same for passes: any narrower, they are stripes with no room for a number
_GROUP_PIXELS = 24
_CYCLE = 6  # a steady schedule repeats every two or three passes, so each bar holds the same mix
_NAME_LETTERS = 18
NUMBERS, PALER = "Numbers are microbatches.", "A rank's later stages (chunks) are paler."


@dataclass(frozen=True)
class Row:
    """One stream of one rank in a chart."""

    rank: int
    stream: str
    title: str
    spans: Spans
    drawing: Drawing
    faulty: bool = False
    job: int = 0


@dataclass(frozen=True)
class Chart:
    """The rows of a timeline, and the window of time that they show."""

    rows: list[Row]
    window: Window
    notes: list[str]  # what a reader must be told: ranks left out, and what bars and numbers mean
    pooled: bool = False  # passes are too many to tell apart, so a bar stands for several


def chart_of(
    outcome: Outcome,
    ranks: Sequence[int] = (),
    time_s: Window | None = None,
    pixels: float = 1500,
    brief: bool = False,
    pools: bool = True,
) -> Chart:
    """The chart for a plot `pixels` wide: of `ranks`, or of those that best stand for the rest.

    A `brief` chart of a job that generates shows each stage's transfers only once.
    Without `pools`, each pass has its own bar, however narrow.
    """
    chosen, which = (list(dict.fromkeys(ranks)), "") if ranks else representatives(outcome)
    window = time_s or whole_run(outcome, chosen)
    pixel_s = (window[1] - window[0]) / pixels
    spans = [phases.whole_stretches(spans_of(outcome, rank, window)) for rank in chosen]
    spans = list(map(beside_passes, spans))
    streams = [_by_row(each, merges=False) for each in spans]
    if sum(map(len, streams)) > _MOST_ROWS:
        streams = [_by_row(each, merges=True) for each in spans]
    if outcome.writings and (brief or not ranks):
        kept = {
            *{pp_rank(outcome, rank): rank for rank in chosen}.values(),
            *faulty_ranks(outcome),
        }
        streams = [own if r in kept else {MAIN: own[MAIN]} for r, own in zip(chosen, streams)]
    computing = [by_row[MAIN].where(~phases.is_single(by_row[MAIN])) for by_row in streams]
    passes = _passes_a_bar(computing, pixel_s) if outcome.microbatches else 0
    passes = passes if pools else min(passes, 1)
    by = _captions(outcome, passes)
    if passes > 1 and not ranks and not outcome.writings:
        kept = {chosen[0], *faulty_ranks(outcome)}
        fewer = [own if r in kept else _long_rows(own, pixel_s) for r, own in zip(chosen, streams)]
        if sum(map(len, fewer)) < sum(map(len, streams)):
            streams, which = fewer, f"{which} Only the first shows its brief transfers.".strip()

    rows, faulty = [], set(faulty_ranks(outcome))
    pool, most_batch = None, phases.fullest_batch(outcome)
    for rank, by_row, passing in zip(chosen, streams, computing):
        if outcome.phases and pool != (pool := phases.pool_of(outcome, rank)):
            lane, title = phases.phase_spans(outcome, rank, window), f"{pool} phases".strip()
            parted = replace(lane, end_s=np.maximum(lane.end_s - 2 * pixel_s, lane.start_s))
            rows.append(Row(rank, phases.LANE, title, lane, phases.singly(parted)))
        for stream, own in (by_row | {MAIN: passing}).items():
            if not len(own):
                drawing = Drawing([], [])
            elif stream != MAIN:
                drawing = bars.transfers(in_time_order(own), window, pixel_s, by)
            elif passes:
                drawing = bars.pass_by_pass(own, shades_of(own), pixel_s, passes)
            else:
                drawing = bars.op_by_op(own, shades_of(own), pixel_s, by)
            title = rank_title(outcome, rank) if stream == MAIN else stream
            if stream == MAIN and generates(outcome.figures(rank)):
                own = phases.with_tail(by_row[MAIN], phases.tail_spans(outcome, rank, window))
                more = phases.singly(own.where(phases.is_single(own)), most_batch)
                drawing = drawing._replace(
                    bars=more.bars + drawing.bars, captions=more.captions + drawing.captions
                )
            rows.append(Row(rank, stream, title, own, drawing, stream == MAIN and rank in faulty))
    # A name goes stale when keys are overridden, so the layout is spelled out.
    notes = layout_note(outcome), phases.phases_note(outcome), which, *_legend(rows, passes, by)
    return Chart(rows, window, list(filter(None, notes)), passes > 1)


def _row_name(op: Op, merges: bool) -> str:
    if not isinstance(op, Transfer) or op.stream == MAIN:
        return op.stream
    if op.kind in ("to_host", "from_host"):
        return "host" if merges else op.stream
    if merges:
        return op.axis if op.activity in AXES else "other"
    if op.axis == "pp" and op.stream.startswith(("send ", "receive ")):
        return f"pp {op.stream.split()[0]}"  # there is a stream for each peer
    return op.stream


def _by_row(spans: Spans, merges: bool) -> dict[str, Spans]:
    """The computing stream first, and then those that carry something."""
    ops = defaultdict(list)
    for number, op in enumerate(spans.ops):
        ops[_row_name(op, merges)].append(number)
    names = [MAIN, *sorted(set(ops) - {MAIN}, key=_row_order)]
    rows = {name: spans.where(np.isin(spans.op, ops[name])) for name in names}
    return {name: own for name, own in rows.items() if name == MAIN or len(own)}


def _long_rows(by_row: dict[str, Spans], pixel_s: float) -> dict[str, Spans]:
    """Keep the computing row, and the rows with a transfer that is as long as a pooled bar."""
    return {
        name: own
        for name, own in by_row.items()
        if name == MAIN or (own.end_s - own.start_s).max() >= _GROUP_PIXELS * pixel_s
    }


def _row_order(name: str) -> tuple[int, str]:
    axis = name.partition(" ")[0]
    return AXES.index(axis) if axis in AXES else len(AXES), name


def _passes_a_bar(computing: list[Spans], pixel_s: float) -> int:
    """How many passes it takes to make a bar that can be seen; 0 if single ops do."""
    busy = [spans for spans in computing if len(spans)]
    busy_pixels = sum(float((spans.end_s - spans.start_s).sum()) for spans in busy) / pixel_s
    passes = [spans.where(spans.step >= 0) for spans in busy]
    if count := sum(len(bars.pass_starts(spans)) for spans in passes if len(spans)):
        pass_pixels = sum(float((x.end_s - x.start_s).sum()) for x in passes) / pixel_s / count
        if pass_pixels < _PASS_PIXELS and count > _CYCLE * len(busy):
            return _CYCLE * ceil(_GROUP_PIXELS / pass_pixels / _CYCLE)
    return int(busy_pixels < _OP_PIXELS * sum(map(len, busy)))


def _captions(outcome: Outcome, passes: int) -> Captions:
    if not outcome.microbatches:
        return "name"
    return "layer" if outcome.microbatches == 1 and not passes else "microbatch"


def shades_of(spans: Spans) -> Floats:
    """Say where each action's stage comes among the rank's own."""
    stages = np.array([action.stage for action in spans.actions])
    own = np.array(spans.chunks)
    shades: Floats = np.minimum(np.searchsorted(own, stages) / max(len(own) - 1, 1), 1)
    return shades


def _legend(rows: list[Row], passes: int, by: Captions) -> list[str]:
    notes = []
    main = [row.drawing for row in rows if row.stream == MAIN]
    captioned = {caption.box.kind for drawing in main for caption in drawing.captions}
    if "generation" in captioned:
        notes.append(
            "Generation is filled to the size of its batch, which drains as responses end."
        )
    if captioned - {*phases.SINGLE_KINDS} and by != "name":
        notes.append("L is for layer." if by == "layer" else NUMBERS)
    texts = {caption.text.partition(" ")[0] for row in rows for caption in row.drawing.captions}
    notes += [f"{short} is {name}." for name, short in bars.SHORT_NAMES.items() if short in texts]
    if any(bar.shade and bar.kind != "generation" for each in main for bar in each.bars):
        notes.append(PALER)
    if any(bar.low for each in main for bar in each.bars):
        pooled = "Passes are pooled, and a colour's height is its share of the time."
        notes.append(pooled if passes > 1 else "A bar is one pass, stacked by share of time.")
    if any(row.drawing.stacked for row in rows if row.stream != MAIN):
        notes.append("Brief transfers are pooled into lines, thicker where busier.")
    return notes


def chart_of_jobs(outcome: Outcome, time_s: Window | None, pixels: float) -> Chart:
    """One chart with a few ranks of each job on the cluster."""
    rows, figures, notes = [], [], []
    most = max(1, MOST_RANKS // len(outcome.jobs))
    for number, job in enumerate(outcome.jobs):
        ranks = representatives(job)[0]
        chart = chart_of(job, ranks[:: -(-len(ranks) // most)], time_s, pixels)
        for row in chart.rows:
            title = f"{job.name[:_NAME_LETTERS]} · {row.title}" if row.stream == MAIN else row.title
            rows.append(replace(row, title=title, job=number))
        if not job.record.abort:
            step, alone = format_time(job.step_time_s), format_time(job.alone_step_s or 0)
            figures.append(f"{job.name}: {step} a step, {alone} alone.")
        notes += chart.notes[1:]  # the first is the job's layout
    return Chart(rows, chart.window, [*figures, *dict.fromkeys(notes)])
