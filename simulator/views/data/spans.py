"""A rank's ops as arrays of spans, each with what a reader wants to know of it."""

from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from schedules.ops import Compute, Op, Passes, Transfer
from schedules.pipelines.actions import Action, ScheduleItem
from simulator.engine.inputs import NS
from simulator.engine.lower import BLOCK, COMPUTE
from simulator.engine.lower import PHASES as PHASE_LETTERS
from simulator.engine.record import NEVER, RankRecord, Record
from simulator.outcome.outcome import Outcome
from simulator.outcome.timeline import Timeline, labels_of
from simulator.views.palette import KINDS
from topologies.network import Floats, Ints

Window = tuple[float, float]  # in seconds

_PAST_THE_STALL = 1.25
KIND_NAMES = tuple(KINDS)
PHASES = {"F": "forward", "B": "backward", "I": "input gradient", "W": "weight gradient"}


@dataclass(frozen=True, eq=False)
class Spans:
    """A rank's ops in program order. A transfer's span leaves out the wait for its peers."""

    ops: list[Op]
    steps: list[ScheduleItem]
    actions: list[Action]
    chunks: list[int]  # the stages that the rank runs, in order
    start_s: Floats
    end_s: Floats
    op: Ints
    kind: Ints  # an index into KIND_NAMES
    step: Ints  # the pass or pair that it belongs to, or -1
    action: Ints  # the pass, or -1
    layer: Ints  # negative for the embedding, and outside the layers
    waited_s: Floats  # by a transfer, for its peers, before its start
    entry: Ints  # its place in the rank's timeline

    def __len__(self) -> int:
        return len(self.op)

    @property
    def start_ns(self) -> Ints:
        return np.rint(self.start_s * NS).astype(np.int64)

    @property
    def end_ns(self) -> Ints:
        return np.rint(self.end_s * NS).astype(np.int64)

    def where(self, chosen: NDArray[Any]) -> "Spans":
        columns = {field.name: getattr(self, field.name) for field in fields(self)}
        arrays = {name: c[chosen] for name, c in columns.items() if isinstance(c, np.ndarray)}
        return Spans(**(columns | arrays))


def whole_run(outcome: Outcome, ranks: Sequence[int] = ()) -> Window:
    """The window of the run, less most of a timeout in which these ranks (or all) do nothing."""
    end_ns: float = outcome.record.end_ns
    if abort := outcome.record.abort:
        shown = [outcome.figures(rank).record for rank in ranks] or outcome.record.ranks
        last_ns = max(abort.began_ns, *(_last_event_ns(outcome.record, rank) for rank in shown))
        end_ns = min(end_ns, _PAST_THE_STALL * (last_ns or (outcome.healthy_step_s or 1) * NS))
    return 0.0, end_ns / NS or 1.0


def _last_event_ns(record: Record, rank: RankRecord) -> int:
    times = record.program_times(rank)
    events_ns = [times.posted_ns, times.end_ns]
    for index in np.flatnonzero((rank.block_rows >= 0) & (times.end_ns == NEVER)).tolist():
        inside = record.block_times(rank, index)[1]
        events_ns += [times.start_ns[index] + each for each in (inside.posted_ns, inside.end_ns)]
    return int(np.concatenate(events_ns).max(initial=0))


def stuck_since_s(outcome: Outcome, rank: int) -> float | None:
    """When the rank's GPU died, or last computed before an abort. None if it finished."""
    figures = outcome.figures(rank)
    if figures.finished:
        return None
    if figures.died_ns is not None:
        return figures.died_ns / NS
    timeline = outcome.timeline(rank)
    began_ns = outcome.abort.began_ns if outcome.abort else 0
    return float(timeline.end_ns[timeline.kind == COMPUTE].max(initial=began_ns)) / NS


def spans_of(outcome: Outcome, rank: int, window: Window, instant_sends: bool = False) -> Spans:
    """The rank's ops that take time in the window, cut to it; on request, instant sends too."""
    timeline = outcome.timeline(rank)
    steps, actions, step, action, phase, layer = labels_of(timeline)
    program = timeline.expansion.program
    in_block = program.kind == BLOCK
    of_phase = np.array([KIND_NAMES.index(PHASES.get(each, "compute")) for each in PHASE_LETTERS])
    own = np.array([_own_kind(op) for op in timeline.ops], np.int64)[timeline.op]
    in_pass = (own == KIND_NAMES.index("compute")) & in_block[timeline.outer]
    kind = np.where(in_pass, of_phase[phase], own)
    start_s, end_s = (np.clip(ns / NS, *window) for ns in (timeline.start_ns, timeline.end_ns))
    # A receive is labelled with its sender's pass, so only blocks tell the rank's own stages.
    passes = [steps[n] for n in np.unique(program.labels.step[in_block]).tolist() if n >= 0]
    chunks = sorted({each.stage for done in passes for each in done.actions})
    columns = start_s, end_s, timeline.op, kind, step, action, layer
    waited_s = start_s - np.clip(timeline.posted_ns / NS, *window)
    spans = Spans(timeline.ops, steps, actions, chunks, *columns, waited_s, np.arange(len(kind)))
    kept = end_s > start_s
    if instant_sends:  # and receives, as on an unlimited link
        sends = [isinstance(op, Transfer) and op.kind == "send_recv" for op in timeline.ops]
        inside = (start_s == timeline.start_ns / NS) & (end_s == timeline.end_ns / NS)
        kept |= np.array(sends, bool)[timeline.op] & inside & _began(outcome, rank, timeline)
    return spans.where(kept)


def _began(outcome: Outcome, rank: int, timeline: Timeline) -> NDArray[np.bool_]:
    """A transfer that never began is recorded as an instant at the abort, or at its GPU's death."""
    figures = outcome.figures(rank)
    cut_ns = outcome.record.end_ns if figures.died_ns is None else figures.died_ns
    return np.asarray((timeline.start_ns < cut_ns) | figures.finished)


def beside_passes(spans: Spans) -> Spans:
    """If a rank runs passes, give its other computing a kind that does not look like a forward."""
    is_other = (spans.kind == KIND_NAMES.index("compute")) & bool(spans.chunks)
    return replace(spans, kind=np.where(is_other, KIND_NAMES.index("other compute"), spans.kind))


def in_time_order(spans: Spans) -> Spans:
    """The spans, sorted by their starts."""
    return spans.where(np.argsort(spans.start_s, kind="stable"))


def busy_until(start_s: Floats, end_s: Floats, times_s: Floats) -> Floats:
    """How much of the time before each of `times_s` at least one of the spans covers."""
    if not len(start_s):
        return np.zeros(len(times_s))
    order = np.argsort(start_s, kind="stable")
    end_s = np.maximum.accumulate(end_s[order])
    start_s = np.maximum(start_s[order], np.concatenate([[-np.inf], end_s[:-1]]))
    total_s = np.cumsum(end_s - start_s)
    before_s = np.concatenate([[0], total_s[:-1]])
    corners_s = np.column_stack([start_s, end_s]).ravel()
    busy_s: Floats = np.interp(times_s, corners_s, np.column_stack([before_s, total_s]).ravel())
    return busy_s


def _own_kind(op: Op) -> int:
    if isinstance(op, Transfer):
        return KIND_NAMES.index("host" if op.kind in ("to_host", "from_host") else op.activity)
    if isinstance(op, Passes):
        return KIND_NAMES.index("generation")
    return KIND_NAMES.index(op.purpose if isinstance(op, Compute) else "compute")
