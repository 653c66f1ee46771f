"""Data parallelism with sharded weights, gathered a unit at a time: FSDP and ZeRO-3.

A unit is one layer's dense weights, or its experts. A stage's embedding and head form the root.
Rajbhandari et al., 2020 (arXiv:1910.02054); Zhao et al., 2023 (arXiv:2304.11277).
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from operator import itemgetter
from typing import NamedTuple

from schedules.job import Job
from schedules.kernels import BYTES, Elementwise
from schedules.ops import NOTHING, Compute, Memory, Op, Transfer
from schedules.parts import EMBEDDING, Layer, Weight
from schedules.policies.gradients import gather, leaves_gpu, reduce
from schedules.policies.model_state import gathered_bytes
from schedules.policies.rank_schedule import START, AsyncOp, RankSchedule


class _Unit(NamedTuple):
    stage: int
    layer: int | None  # None for the root
    expert: bool
    gathered_bytes: int
    trained: int  # elements


_Span = tuple[int, int, str]  # the first and last slot in which an action uses a unit, and its kind


def sharded(schedule: RankSchedule) -> list[AsyncOp]:
    """The all-gathers of weights and the reduce-scatters of gradients in one step."""
    units = _units(schedule)
    return _reductions(schedule, units) + _gathers(schedule, units)


def least_unsharded_bytes(job: Job, weight: Weight) -> tuple[float, float, float]:
    """The unsharded bytes that each element of a weight takes, at the least, between passes.

    The first figure holds from a forward to its backward, and the second between two backwards.
    The third comes on top of the second, from a backward until the next forward.
    """
    if not job.gathers_weights or job.mesh.shards(weight.expert) == 1:
        return 0.0, 0.0, 0.0
    whole = gathered_bytes(job, weight)
    gathered = whole * _stays_gathered(job, "F", is_root=False)
    reducing = gathered + BYTES[job.grad_dtype] * weight.trained
    return gathered, reducing * _defers(job), (whole - gathered) * _defers(job)


def repeated_traffic(job: Job, layer: Layer, expert: bool) -> list[Op | None]:
    """A unit's transfers in its shard group that each microbatch repeats, where it does.

    They are the all-gather after a forward, that after a backward, and the reduction.
    """
    size_bytes = _gathered_bytes(job, (layer,), expert)
    if not job.gathers_weights or job.mesh.shards(expert) == 1 or not size_bytes:
        return [None] * 3
    fetch = gather(job, size_bytes, expert)[-1]
    trained = sum(w.elements for w in layer.weights if w.trained and w.expert == expert)
    reduces = trained and not _defers(job) and not job.sharding.accumulates_unsharded
    return [
        *(None if _stays_gathered(job, kind, False) else fetch for kind in "FB"),
        reduce(job, trained, expert, START, START)[0].op if reduces else None,
    ]


def _gathered_bytes(job: Job, layers: Sequence[Layer], expert: bool) -> int:
    weights = (w for layer in layers for w in layer.weights if w.expert == expert)
    return round(sum(weight.elements * gathered_bytes(job, weight) for weight in weights))


def _defers(job: Job) -> bool:
    """Whether gradients are reduced once a step, and weights stay gathered after a backward."""
    return job.sharding.defers_in_pipeline and job.mesh.pp > 1


def _stays_gathered(job: Job, kind: str, is_root: bool) -> bool:
    """Whether a unit stays gathered from an action of this kind until its next use."""
    if kind == "F":
        return job.zero == 2 or (is_root and job.sharding.keeps_root_gathered)
    return _defers(job) or (job.zero == 2 and job.sharding.whole_weights_at_stage_2)


def _overlaps(job: Job, unit: _Unit) -> bool:
    return "dp" in job.overlap and (job.sharding.prefetches_experts or not unit.expert)


def _copies(job: Job, unit: _Unit, name: str, size_bytes: float) -> list[Compute]:
    """The copy between a collective's one buffer and a unit's tensors, on the main stream."""
    if not job.sharding.packs_units or job.on_ideal_gpu or job.mesh.shards(unit.expert) == 1:
        return []
    return [Compute(name=name, kernels=(Elementwise("copy", size_bytes, 1, True, 0),))]


def _units(schedule: RankSchedule) -> dict[int, list[_Unit]]:
    """The units that each layer uses, by its number."""
    job = schedule.job

    @cache
    def sizes(layers: Sequence[Layer], expert: bool) -> tuple[int, int]:
        weights = [w for layer in layers for w in layer.weights if w.expert == expert]
        trained = sum(weight.elements for weight in weights if weight.trained)
        return _gathered_bytes(job, layers, expert), trained

    apart = job.sharding.separate_ends and not job.model.tied_embeddings
    units = {}
    for stage, layers in schedule.stages.items():
        root = {n: layer for n, layer in layers if layer.is_end and not (apart and n == EMBEDDING)}
        for index, layer in layers:
            if index in root:
                own = [_Unit(stage, None, False, *sizes(tuple(root.values()), False))]
            else:
                own = [_Unit(stage, index, e, *sizes((layer,), e)) for e in (False, True)]
            units[index] = [unit for unit in own if unit.gathered_bytes]
    return units


def _spans(
    schedule: RankSchedule, units: dict[int, list[_Unit]], kinds: str, skipped: str = ""
) -> dict[_Unit, list[_Span]]:
    spans: dict[_Unit, list[_Span]] = defaultdict(list)
    # Passes repeat, but for their start.
    known: dict[object, list[tuple[list[_Span], int, int]]] = {}
    for position, action in schedule.actions(kinds):
        start, kind = schedule.starts[position], action.kind
        key = id(schedule.layer_passes(action)), type(schedule.order[position])
        if key not in known:
            slots = defaultdict(list)
            for slot, layer_pass in schedule.slots(position, action):
                for unit in units[layer_pass.number] if layer_pass.phase != skipped else ():
                    slots[unit].append(slot - start)
            known[key] = [(spans[unit], used[0], used[-1]) for unit, used in slots.items()]
        for own, first, last in known[key]:
            own.append((start + first, start + last, kind))
    return spans


def _gathers(schedule: RankSchedule, units: dict[int, list[_Unit]]) -> list[AsyncOp]:
    job = schedule.job
    async_ops = []
    wanted: list[tuple[int, int, bool, list[Transfer]]] = []  # the slot that needs it first
    for unit, spans in _spans(schedule, units, "FBI").items():
        memory = Memory(buffers=unit.gathered_bytes)
        if not (fetch := gather(job, unit.gathered_bytes, unit.expert, memory)):
            continue
        release, overlaps = Op(name="reshard", frees=memory), _overlaps(job, unit)
        unpack = _copies(job, unit, "unpack weights", 2 * unit.gathered_bytes)
        released: int | None = START
        kept = {kind for kind in "FBI" if _stays_gathered(job, kind, unit.layer is None)}
        for (first, last, kind), following in zip(spans, [*spans[1:], None]):
            if released is not None:
                wanted.append((first, released, overlaps, fetch))
                async_ops += [AsyncOp(op, first - 1) for op in unpack]
            released = None if following and (following[0] <= last or kind in kept) else last
            if released is not None:
                async_ops.append(AsyncOp(release, last))
    wanted.sort(key=itemgetter(0))
    needs = sorted({entry[0] for entry in wanted})
    ahead = dict(zip(needs, [0] * job.prefetch + needs))  # where the prefetching unit begins
    after = START
    for needed, released, overlaps, fetch in wanted:
        after = max(after, released, (ahead[needed] if overlaps else needed) - 1)
        for op in fetch:
            async_ops.append(AsyncOp(op, after, needed, op is not fetch[0]))
    return async_ops


def _reductions(schedule: RankSchedule, units: dict[int, list[_Unit]]) -> list[AsyncOp]:
    job, deferred, end = schedule.job, _defers(schedule.job), schedule.end
    stage_ends = {a.stage: schedule.starts[p + 1] - 1 for p, a in schedule.last_of_each_stage("BW")}
    async_ops = []
    for unit, spans in _spans(schedule, units, "BW", skipped="R").items():
        if not unit.trained:
            continue
        whole = Memory(buffers=round(unit.trained * BYTES[job.grad_dtype]))
        whole, overlaps = whole if leaves_gpu(job, unit.expert) else NOTHING, _overlaps(job, unit)
        if deferred:
            spans = [(spans[0][0], stage_ends[unit.stage], "B")]
        elif job.sharding.accumulates_unsharded:
            spans = [(spans[0][0], spans[-1][1], "B")]
        made = whole.buffers
        if job.sharding.widens_at_reduction and not deferred:
            made = min(made, unit.trained * job.element_bytes)
        take, widening = Op(name="gradient", takes=Memory(buffers=made)), whole.buffers - made
        # Autograd makes the head's gradient after the loss's backward, which is often the peak.
        comes_late = unit.layer is None and job.sharding.frees_gradients
        reductions = reduce(job, unit.trained, unit.expert, START, START, whole)
        if widening:
            wide = replace(reductions[0].op, takes=Memory(buffers=widening))
            reductions[0] = reductions[0]._replace(op=wide)
        size = unit.trained * (job.element_bytes + BYTES[job.reduce_dtype])
        pack = _copies(job, unit, "pack gradients", size)
        for first, last, _ in spans:
            async_ops += [AsyncOp(op, last) for op in pack]
            async_ops.append(AsyncOp(take, first - (not comes_late)))
            # One reduction is in flight at a time, so it has one layer's backward to hide behind.
            before = end if deferred and overlaps else min(last + 1 + overlaps, end)
            for async_op in reductions:
                waits = end if async_op.chained and overlaps else before
                async_ops.append(AsyncOp(async_op.op, last, waits, async_op.chained))
    return async_ops
