"""What a timeline adds for a step with named phases: their lane, the batch, and the tail."""

from collections.abc import Sequence
from dataclasses import fields, replace

import numpy as np

from schedules.ops import MAIN, Op, Passes
from simulator.engine.inputs import NS
from simulator.outcome.outcome import Outcome
from simulator.outcome.phases import job_spans, phase_name
from simulator.outcome.tail import generates, is_writing
from simulator.units import format_time
from simulator.views.data.bars import Bar, Caption, Drawing
from simulator.views.data.spans import KIND_NAMES, Spans, Window, in_time_order
from simulator.views.words import TAIL, counted

LANE = "phase"  # the stream, and the kind, of the spans that name phases
SINGLE_KINDS = ("generation", "tail", LANE)  # their ops are long, and are never pooled


def pool_of(outcome: Outcome, rank: int) -> str:
    """Name the rank's pool of GPUs. The name is empty if generation has no GPUs of its own."""
    if len(outcome.pools) < 2:
        return ""
    return "generator" if generates(outcome.figures(rank)) else "trainer"


def phase_spans(outcome: Outcome, rank: int, window: Window) -> Spans:
    """The phases in which the rank has a part, as the whole job runs them."""
    places = {phase.place for phase in outcome.figures(rank).program.phases}
    runs: list[tuple[str, int, int]] = []
    last = None
    for span in job_spans(each.phases for each in outcome.classes):
        if span.place in places and span.end_ns > span.start_ns:
            start_ns = runs.pop()[1] if last == (span.name, span.step) else span.start_ns
            runs.append((phase_name(span.name), start_ns, span.end_ns))
            last = span.name, span.step
    return _made(runs, LANE, LANE, window)


def tail_spans(outcome: Outcome, rank: int, window: Window) -> Spans:
    """The times for which the rank has written its responses, and others have not."""
    own = outcome.writings.get(outcome.figures(rank).rank, ())
    return _made([(TAIL, w.done_ns, w.idle_until_ns) for w in own], "tail", MAIN, window)


def whole_stretches(spans: Spans) -> Spans:
    """Each stretch of generation takes in its collectives, which really fall between its passes."""
    if not (is_own := spans.kind == KIND_NAMES.index("generation")).any():
        return spans
    writes = np.array(list(map(is_writing, spans.ops)))[spans.op]
    owner = np.maximum.accumulate(np.where(is_own | ~writes, np.arange(len(spans)), 0))
    joins, end_s = writes & ~is_own & is_own[owner], spans.end_s.copy()
    np.maximum.at(end_s, owner[joins], spans.end_s[joins])
    return replace(spans, end_s=end_s).where(~joins)


def phases_note(outcome: Outcome) -> str:
    """List the phases with their times, since a brief one has no room for its name."""
    times = [f"{phase_name(name)} {format_time(x)}" for name, x in outcome.phases_s.items()]
    return f"Phases: {', '.join(times)}." * (bool(times) and not outcome.abort)


def with_tail(spans: Spans, tail: Spans) -> Spans:
    """A computing row's spans, with those of its tail among them."""
    if not len(tail):
        return spans
    columns = {field.name: getattr(spans, field.name) for field in fields(spans)}
    for name, column in columns.items():
        if isinstance(column, np.ndarray):
            columns[name] = np.append(column, getattr(tail, name) + (name == "op") * len(spans.ops))
    columns["ops"] = [*spans.ops, *tail.ops]
    return in_time_order(Spans(**columns))


def _made(runs: Sequence[tuple[str, int, int]], kind: str, stream: str, window: Window) -> Spans:
    """Spans that stand for no op of the program."""
    times_ns = np.array([run[1:] for run in runs]).reshape(-1, 2)
    start_s, end_s = np.clip(times_ns / NS, *window).T
    ops, none = [Op(name=run[0], stream=stream) for run in runs], np.full(len(runs), -1)
    numbers = np.arange(len(runs)), np.full(len(runs), KIND_NAMES.index(kind))
    spans = Spans(ops, [], [], [], start_s, end_s, *numbers, none, none, none, 0 * start_s, none)
    return spans.where(end_s > start_s)


def is_single(spans: Spans) -> np.ndarray:
    """Which spans `singly` draws."""
    return np.isin(spans.kind, [KIND_NAMES.index(kind) for kind in SINGLE_KINDS])


def batch_of(op: Op) -> float:
    """The mean number of responses that gain a token in each of the op's passes."""
    return op.tokens / op.passes if isinstance(op, Passes) and op.name == "decode" else 0


def fullest_batch(outcome: Outcome) -> float:
    """The largest batch that any replica decodes."""
    programs = {rank.program for rank in outcome.classes if generates(rank)}
    return max((batch_of(each.op) for p in programs for each in p.instructions), default=0)


def label_of(op: Op) -> str:
    """The text on a bar of one of SINGLE_KINDS."""
    return f"batch {batch_of(op):,.0f}" if batch_of(op) else op.name


def detail_of(op: Op) -> str:
    """What a tooltip says about a stretch of generation."""
    if not isinstance(op, Passes):
        return ""
    work = f"{counted(round(op.tokens), 'token')} in {counted(op.passes, 'pass')}"
    return f"a batch of {batch_of(op):,.0f}: {work}" if batch_of(op) else f"writes {work}"


def singly(spans: Spans, most_batch: float = 0) -> Drawing:
    """Draw each span under its name. Decoding is pale, and filled as far as its batch is."""
    bars, captions = [], []
    for index in range(len(spans)):
        op, kind = spans.ops[int(spans.op[index])], KIND_NAMES[spans.kind[index]]
        batch = batch_of(op)
        bars.append(box := Bar(spans.start_s[index], spans.end_s[index], kind, float(batch > 0)))
        captions.append(Caption(label_of(op), box))
        if batch:
            bars.append(box._replace(shade=0, high=batch / most_batch))
    return Drawing(bars, captions)
