"""Data parallelism with whole weights on every rank: DDP, ZeRO-1, and DeepSpeed's ZeRO-2.

Gradients fill buckets in the order of the backward pass. A bucket leaves once the layer that
completes it has ended.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from math import inf

from schedules.kernels import BYTES
from schedules.ops import Memory, Op
from schedules.policies.gradients import gather, leaves_gpu, reduce
from schedules.policies.model_state import gathered_bytes
from schedules.policies.rank_schedule import START, AsyncOp, RankSchedule


@dataclass(frozen=True)
class _Bucket:
    elements: int
    gathered_bytes: float
    expert: bool
    first_layer: int  # the earliest in the model: the first to need it, the last to fill it
    last_layer: int
    ready_layer: int  # it is sent after this one


def bucketed(schedule: RankSchedule) -> list[AsyncOp]:
    """The reductions of gradient buckets in one step, and under ZeRO the gathers of weights."""
    job = schedule.job
    buckets = cache(lambda stage: _buckets(schedule, stage))
    overlaps = "dp" in job.overlap
    async_ops = []
    if job.zero:
        in_buckets = job.sharding.updated_weights == "buckets"
        prefetches = overlaps and "weights" in job.overlap
        async_ops = _gather(schedule, buckets, prefetches) if in_buckets else _gather_all(schedule)
    sharded = job.zero == 2  # then gradients leave with every microbatch, and are not kept whole

    @cache  # every microbatch uses the same ops
    def ops_of(elements: int, expert: bool) -> tuple[Op | None, list[AsyncOp]]:
        if not (sharded and leaves_gpu(job, expert)):
            return None, reduce(job, elements, expert, START, START)
        held = Memory(buffers=round(elements * BYTES[job.grad_dtype]))
        return Op(name="bucket", takes=held), reduce(job, elements, expert, START, START, held)

    backwards = [position for position, _ in schedule.actions("BW")]
    reducing = schedule.actions("BW") if sharded else schedule.last_of_each_stage("BW")
    for position, action in reducing:
        slot_of = {layer_pass.number: slot for slot, layer_pass in schedule.slots(position, action)}
        earliest = START
        if not overlaps:  # ZeRO-2 still reduces each bucket as it fills, and waits for that
            earliest = START if sharded else schedule.end - 1
        elif job.sharding.aligns_reductions and len(schedule.stages) > 1 and schedule.rank:
            # Megatron holds rank r's reduction back by r backwards, so that all start together.
            later = backwards[min(backwards.index(position) + schedule.rank, len(backwards) - 1)]
            earliest = schedule.starts[later + 1] - 1
        for bucket in buckets(action.stage):
            after = max(slot_of[bucket.ready_layer], earliest)
            before = schedule.end
            if sharded or job.optimizer_in_backward:
                before = min(after + (2 if overlaps else 1), schedule.end)
            take, reductions = ops_of(bucket.elements, bucket.expert)
            if take:
                async_ops.append(AsyncOp(take, slot_of[bucket.last_layer] - 1))
            async_ops += [AsyncOp(each.op, after, before, each.chained) for each in reductions]
    return async_ops


def _gather_all(schedule: RankSchedule) -> list[AsyncOp]:
    """The last step's updated shards in one piece, before anything else."""
    job, sizes = schedule.job, {False: 0.0, True: 0.0}
    for weight, count in schedule.weights().items():
        sizes[weight.expert] += (
            count * weight.trained * weight.elements * gathered_bytes(job, weight)
        )
    ops = (op for expert, size in sizes.items() if size for op in gather(job, size, expert))
    return [AsyncOp(op, START, 0) for op in ops]


def _gather(
    schedule: RankSchedule, buckets: Callable[[int], list[_Bucket]], overlaps: bool
) -> list[AsyncOp]:
    """The last step's updated shards, each bucket fetched one bucket ahead of its use."""
    job, async_ops, seen = schedule.job, [], set()
    ahead = START
    for position, action in schedule.actions("F"):
        if action.stage in seen:
            continue
        seen.add(action.stage)
        slot_of = {layer_pass.number: slot for slot, layer_pass in schedule.slots(position, action)}
        for bucket in sorted(buckets(action.stage), key=lambda b: b.first_layer):
            for op in gather(job, bucket.gathered_bytes, bucket.expert):
                needed = slot_of[bucket.first_layer] if overlaps else 0
                async_ops.append(AsyncOp(op, ahead, needed))
                ahead = needed - 1
    return async_ops


def _buckets(schedule: RankSchedule, stage: int) -> list[_Bucket]:
    buckets = []
    cap, first_cap = _caps(schedule, stage)
    overshoots = schedule.job.sharding.buckets.overshoot
    for expert in (False, True):
        weights = [
            (index, weight.elements, weight.elements * gathered_bytes(schedule.job, weight))
            for index, layer in reversed(schedule.stages[stage])
            for weight in reversed(layer.weights)
            if weight.expert == expert and weight.trained
        ]
        filled, size_bytes, limit, last_layer = 0, 0.0, first_cap, 0
        for position, (index, elements, own_bytes) in enumerate(weights):
            last_layer = last_layer if filled else index
            filled, size_bytes = filled + elements, size_bytes + own_bytes
            next_index, coming, _ = (*weights[position + 1 : position + 2], (index, inf, 0))[0]
            if coming == inf or (filled >= limit if overshoots else filled + coming > limit):
                ready = index if overshoots else next_index
                buckets.append(_Bucket(filled, size_bytes, expert, index, last_layer, ready))
                filled, size_bytes, limit = 0, 0.0, cap
    return sorted(buckets, key=lambda bucket: -bucket.ready_layer)


def _caps(schedule: RankSchedule, stage: int) -> tuple[float, float]:
    """The most elements in a bucket, and in the first one."""
    job, buckets = schedule.job, schedule.job.sharding.buckets
    size = BYTES[job.grad_dtype]
    if job.bucket_bytes:
        return job.bucket_bytes / size, job.bucket_bytes / size
    cap = buckets.elements or buckets.size_bytes / size
    cap = max(cap, buckets.elements_per_replica * job.mesh.replicas(False))
    if buckets.first_stage_only and (stage or "dp" not in job.overlap):
        cap = inf
    return cap, buckets.first_bytes / size or cap
