"""Data parallelism with sharded weights, gathered a unit at a time: FSDP and ZeRO-3.

A unit is one layer's dense weights, or its experts. A stage's embedding and head form the root.
Rajbhandari et al., 2020 (arXiv:1910.02054); Zhao et al., 2023 (arXiv:2304.11277).
"""

from collections import defaultdict
from typing import NamedTuple

from schedules.job import Job
from schedules.kernels import BYTES
from schedules.layers.parts import Weight
from schedules.ops import NOTHING, Memory, Op
from schedules.policies.gradients import gather, reduce
from schedules.policies.rank_schedule import START, AsyncOp, RankSchedule


class _Unit(NamedTuple):
    stage: int
    layer: int | None  # None for the root
    expert: bool
    elements: int


class _Span(NamedTuple):
    """The slots over which one action uses a unit."""

    first: int
    last: int
    kind: str


def sharded(schedule: RankSchedule) -> list[AsyncOp]:
    """The all-gathers of weights and the reduce-scatters of gradients in one step."""
    return _reductions(schedule) + _gathers(schedule)


def _spans(schedule: RankSchedule, kinds: str, skipped: str = "") -> dict[_Unit, list[_Span]]:
    units: dict[int, list[_Unit]] = {}
    for stage, layers in schedule.stages.items():
        root = sum(layer.elements(False) for _, layer in layers if layer.is_end)
        for index, layer in layers:
            if not layer.is_end:
                own = [_Unit(stage, index, e, layer.elements(e)) for e in (False, True)]
            else:
                own = [_Unit(stage, None, False, root)]
            units[index] = [unit for unit in own if unit.elements]
    spans = defaultdict(list)
    for position, action in schedule.actions(kinds):
        slots = defaultdict(list)
        for slot, layer_pass in schedule.slots(position, action):
            for unit in units[layer_pass.number] if layer_pass.phase != skipped else ():
                slots[unit].append(slot)
        for unit, used in slots.items():
            spans[unit].append(_Span(used[0], used[-1], action.kind))
    return spans


def _defers(job: Job) -> bool:
    """Whether gradients are reduced once a step, and weights stay gathered after a backward."""
    return job.framework.defers_in_pipeline and job.mesh.pp > 1


def _stays_gathered(job: Job, kind: str, is_root: bool) -> bool:
    """Whether a unit stays gathered from an action of this kind until its next use."""
    if kind == "F":
        return job.zero == 2 or (is_root and job.framework.keeps_root_gathered)
    return _defers(job)


def least_unsharded_bytes(job: Job, weight: Weight) -> tuple[float, float]:
    """The unsharded bytes that each element of a weight takes, at the least, between passes.

    The first figure holds from a forward to its backward, and the second between two backwards.
    """
    if not job.gathers_weights or job.mesh.shards(weight.expert) == 1:
        return 0.0, 0.0
    gathered = job.element_bytes * _stays_gathered(job, "F", is_root=False)
    return gathered, (gathered + BYTES[job.grad_dtype] * weight.trained) * _defers(job)


def _gathers(schedule: RankSchedule) -> list[AsyncOp]:
    job = schedule.job
    async_ops, wanted = [], []
    for unit, spans in _spans(schedule, "FBI").items():
        if job.mesh.shards(unit.expert) == 1:
            continue
        memory = Memory(buffers=unit.elements * job.element_bytes)
        fetch, release = (
            gather(job, unit.elements, unit.expert, memory),
            Op(name="reshard", frees=memory),
        )
        released: int | None = START
        for span, following in zip(spans, [*spans[1:], None]):
            if released is not None:
                wanted.append((span.first, released, fetch))
            stays = following and (
                following.first <= span.last or _stays_gathered(job, span.kind, unit.layer is None)
            )
            released = None if stays else span.last
            if not stays:
                async_ops.append(AsyncOp(release, span.last))
    wanted.sort(key=lambda entry: entry[0])
    needs = sorted({needed for needed, _, _ in wanted})
    depth = job.prefetch if "dp" in job.overlap else 0
    ahead = dict(zip(needs, [0] * depth + needs))  # where the unit `depth` before this one begins
    after = START
    for needed, released, fetch in wanted:
        after = max(after, released, ahead[needed] - 1)
        async_ops.append(AsyncOp(fetch, after, needed))
    return async_ops


def _reductions(schedule: RankSchedule) -> list[AsyncOp]:
    job = schedule.job
    overlaps = "dp" in job.overlap
    deferred = _defers(job)
    stage_ends = {a.stage: schedule.starts[p + 1] - 1 for p, a in schedule.last_of_each_stage("BW")}
    async_ops = []
    for unit, spans in _spans(schedule, "BW", skipped="R").items():
        whole = Memory(buffers=unit.elements * BYTES[job.grad_dtype])
        if job.mesh.shards(unit.expert) == 1:
            whole = NOTHING
        if deferred:
            spans = [_Span(spans[0].first, stage_ends[unit.stage], "B")]
        take = Op(name="gradient", takes=whole)
        reductions = reduce(job, unit.elements, unit.expert, START, START, whole)
        for span in spans:
            async_ops.append(AsyncOp(take, span.first - 1))
            # One reduction is in flight at a time, so it has one layer's backward to hide behind.
            before = schedule.end if deferred and overlaps else span.last + (2 if overlaps else 1)
            for async_op in reductions:
                waits = schedule.end if async_op.chained and overlaps else min(before, schedule.end)
                async_ops.append(async_op._replace(after=span.last, before=waits))
    return async_ops
