"""A rank's ops as arrays of spans, each with what a reader wants to know of it."""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from schedules.ops import Block, Compute, Op, Transfer
from schedules.pipelines.actions import Action, Pair, ScheduleItem
from simulator.engine.inputs import NS
from simulator.engine.scripts import Script
from simulator.engine.tracks import Track
from simulator.outcome.outcome import Outcome
from simulator.outcome.timeline import Timeline, label_of
from simulator.views.palette import KINDS
from topologies.network import Floats, Ints

Window = tuple[float, float]  # in seconds

_PAST_THE_STALL = 1.25
KIND_NAMES = tuple(KINDS)
PHASES = {"F": "forward", "B": "backward", "I": "input gradient", "W": "weight gradient"}


@dataclass(frozen=True, eq=False)
class Spans:
    """In program order. A transfer's span is its time in flight, without the wait for its peers."""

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
    layer: Ints  # or -1

    def __len__(self) -> int:
        return len(self.op)

    def where(self, chosen: NDArray[Any]) -> "Spans":
        columns = {field.name: getattr(self, field.name) for field in fields(self)}
        arrays = {name: c[chosen] for name, c in columns.items() if isinstance(c, np.ndarray)}
        return Spans(**(columns | arrays))


def whole_run(outcome: Outcome, ranks: Sequence[int] = ()) -> Window:
    """Without most of the timeout before an abort, in which these ranks (or all) do nothing."""
    end_ns: float = outcome.record.end_ns
    if abort := outcome.record.abort:
        tops = [outcome.figures(rank).track for rank in ranks] or outcome.record.tracks
        tracks = [t for top in tops for t in (top, *_unfinished_blocks(top))]
        last_ns = max(abort.began_ns, *(max(t.posted + t.end, default=0) for t in tracks))
        end_ns = min(end_ns, _PAST_THE_STALL * (last_ns or (outcome.healthy_step_s or 1) * NS))
    return 0.0, end_ns / NS or 1.0


def _unfinished_blocks(track: Track) -> list[Track]:
    return [inner for inner, _ in track.inner.values() if inner.left]


def stuck_since_s(outcome: Outcome, rank: int) -> float | None:
    """When its GPU died, or last computed before an abort. None if it finished."""
    track = outcome.figures(rank).track
    if not track.left:
        return None
    if track.rank.died_ns is not None:
        return track.rank.died_ns / NS
    timeline = outcome.timeline(rank)
    computes = np.array([isinstance(op, Compute) for op in timeline.ops], bool)[timeline.op]
    began_ns = outcome.abort.began_ns if outcome.abort else 0
    return float(timeline.end_ns[computes].max(initial=began_ns)) / NS


def spans_of(outcome: Outcome, rank: int, window: Window, instant_sends: bool = False) -> Spans:
    """Those that take time within the window, cut to it; on request, instant sends too."""
    timeline = outcome.timeline(rank)
    instructions = outcome.figures(rank).track.script.instructions
    steps: dict[ScheduleItem, int] = {}
    actions: dict[Action, int] = {}
    rows = [
        (
            steps.setdefault(instruction.step, len(steps)),
            actions.setdefault(instruction.step.actions[0], len(actions)),
            actions.setdefault(instruction.step.actions[-1], len(actions)),
        )
        if instruction.step
        else (-1, -1, -1)
        for instruction in instructions
    ]
    step, first, last = np.array(rows, np.int64).reshape(-1, 3)[timeline.outer].T
    phase, layer = _phases_and_layers(outcome, rank, timeline)
    own = np.array([_own_kind(op) for op in timeline.ops], np.int64)[timeline.op]
    kind = np.where(own == KIND_NAMES.index("compute"), phase, own)
    action = np.where(phase == KIND_NAMES.index("forward"), first, last)
    start_s, end_s = (np.clip(ns / NS, *window) for ns in (timeline.start_ns, timeline.end_ns))
    # A receive is labelled with its sender's pass, so only blocks tell the rank's own stages.
    passes = (instruction.step for instruction in instructions if isinstance(instruction.op, Block))
    chunks = sorted({each.stage for done in passes if done for each in done.actions})
    columns = start_s, end_s, timeline.op, kind, step, action, layer
    spans = Spans(timeline.ops, [*steps], [*actions], chunks, *columns)
    kept = end_s > start_s
    if instant_sends:  # and receives, as on an unlimited link
        sends = [isinstance(op, Transfer) and op.kind == "send_recv" for op in timeline.ops]
        inside = (start_s == timeline.start_ns / NS) & (end_s == timeline.end_ns / NS)
        kept |= np.array(sends, bool)[timeline.op] & inside & _began(outcome, rank, timeline)
    return spans.where(kept)


def _began(outcome: Outcome, rank: int, timeline: Timeline) -> NDArray[np.bool_]:
    """A transfer that never began is recorded as an instant at the abort, or at its GPU's death."""
    track = outcome.figures(rank).track
    cut_ns = outcome.record.end_ns if track.rank.died_ns is None else track.rank.died_ns
    return np.asarray((timeline.start_ns < cut_ns) | (not track.left))


def in_time_order(spans: Spans) -> Spans:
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
        return KIND_NAMES.index("host" if op.kind in ("to_host", "from_host") else op.axis)
    return KIND_NAMES.index(op.purpose if isinstance(op, Compute) else "compute")


def _phases_and_layers(outcome: Outcome, rank: int, timeline: Timeline) -> tuple[Ints, Ints]:
    """What `labels_of` says op by op, worked out once for each distinct block."""
    track = outcome.figures(rank).track
    instructions = track.script.instructions

    @cache
    def table(script: Script, kinds: tuple[str, ...], base: int | None) -> Ints:
        passes = [Action(kind, 0, 0) for kind in kinds]
        step = Pair(*passes) if len(passes) == 2 else passes[0] if passes else None
        outer = instructions[0]._replace(step=step, layer=base)
        labels = (label_of(outer, inner) for inner in script.instructions)
        rows = [
            (KIND_NAMES.index(PHASES.get(phase, "compute")), -1 if layer is None else layer)
            for _, _, phase, layer in labels
        ]
        return np.array(rows, np.int64).reshape(-1, 2)

    found = np.full((len(timeline.op), 2), (KIND_NAMES.index("compute"), -1))
    bounds = np.searchsorted(timeline.outer, np.arange(len(instructions) + 1)).tolist()
    for index, (inner, _) in track.inner.items():
        instruction, spots = instructions[index], slice(bounds[index], bounds[index + 1])
        kinds = (
            tuple(action.kind for action in instruction.step.actions) if instruction.step else ()
        )
        found[spots] = table(inner.script, kinds, instruction.layer)[timeline.inner[spots]]
    return found[:, 0], found[:, 1]
