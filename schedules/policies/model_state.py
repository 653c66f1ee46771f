"""The weights, gradients and optimizer state that a rank holds."""

from collections import Counter
from typing import NamedTuple

from schedules.job import Job
from schedules.kernels import BYTES, QUANTIZED
from schedules.ops import Memory
from schedules.optimizers.registry import OPTIMIZERS
from schedules.parts import Weight
from schedules.training import OUTER_STATE_BYTES


class StateBytes(NamedTuple):
    """What one rank holds for each element of a weight, after ZeRO has sharded it."""

    parameters: float
    gradients: float = 0.0
    optimizer: float = 0.0
    buffers: float = 0.0


def stored_bytes(job: Job, weight: Weight) -> float:
    """The bytes of each element of a weight, as it is stored."""
    if weight.dtype:
        return BYTES[weight.dtype]
    return 4 if (job.fp32_weights if weight.trained else job.fp32_frozen) else job.element_bytes


def gathered_bytes(job: Job, weight: Weight) -> float:
    """The bytes of each element of a weight, as ZeRO gathers it."""
    if weight.dtype:
        return BYTES[weight.dtype]
    if job.fp8_gather and weight.gemm_dtype in QUANTIZED:
        return BYTES[weight.gemm_dtype]
    return job.element_bytes if job.gathers_weights else stored_bytes(job, weight)


def cast_bytes(job: Job, weight: Weight) -> float:
    """The bytes of autocast's cached copy. A frozen weight has none, nor has one used in fp32."""
    if not job.autocasts or not weight.trained or weight.gemm_dtype == "fp32":
        return 0
    # A table is only looked up, and a tiled loss casts a few of the head's rows at a time.
    is_tiled = job.loss == "fused-linear" and job.framework.layers.loss_tile
    is_head = weight.name == ("embedding" if job.model.tied_embeddings else "head")
    is_cast = not is_tiled if is_head else weight.name != "embedding"
    return job.element_bytes * is_cast


def optimizer_bytes(job: Job, weight: Weight) -> float:
    """The optimizer's state for each element that it updates, with the master copy."""
    has_master = not job.sharding.fp32_weights and job.activation_dtype != "fp32"
    master = BYTES.get(job.master_dtype, 0) * has_master
    return master + OPTIMIZERS[job.optimizer].state_bytes(BYTES[job.moment_dtype], weight)


def outer_bytes(job: Job) -> float:
    """DiLoCo's state for each element that a rank updates. It is kept with the optimizer's."""
    return OUTER_STATE_BYTES if job.diloco else 0


def updates_on_cpu(job: Job) -> bool:
    """Whether the optimizer runs on the CPU, as in ZeRO-Offload (arXiv:2101.06840)."""
    return "optimizer" in job.offload and job.sharding.cpu_optimizer


def offloads_gradients(job: Job) -> bool:
    """Whether each shard of a gradient goes to the host as soon as it has been reduced."""
    return updates_on_cpu(job) and job.sharding.offloads_gradients and job.zero >= 2


def has_passing_gradients(job: Job) -> bool:
    """Whether gradients exist for only part of the step, which then decides the peak."""
    # Where gradients accumulate unsharded, only the last microbatch makes their shards.
    waits = (
        job.gathers_weights and job.sharding.accumulates_unsharded and job.mesh.shards(False) > 1
    )
    frees_them = job.sharding.frees_gradients and job.mesh.pp == 1
    frees_them &= job.microbatches == 1 or waits
    return frees_them or job.optimizer_in_backward


def state_bytes(job: Job, weight: Weight) -> StateBytes:
    """What one rank keeps on its GPU for each element of a weight, when it holds the most."""
    shard = 1 / job.mesh.shards(weight.expert)
    parameters = stored_bytes(job, weight) * (shard if job.gathers_weights else 1)
    parameters *= "parameters" not in job.offload
    if not weight.trained:
        return StateBytes(parameters)
    gradient = 4 if job.fp32_weights else BYTES[job.grad_dtype]
    state = optimizer_bytes(job, weight) + outer_bytes(job)
    if job.sharding.fp32_gradient_copy and gradient < 4 and job.master_dtype == "fp32":
        if not job.gathers_weights:
            state += 4
        elif not job.sharding.fp32_gradient_piece:  # the fp32 shard is the only one that is kept
            gradient = 4
    buffers = cast_bytes(job, weight)
    if job.sharding.autocast and not job.gathers_weights and job.mesh.replicas(False) > 1:
        buffers += BYTES[job.grad_dtype]  # DDP's buckets
    if sync := job.diloco:  # the fragment that is being averaged
        buffers += sync.wire_bytes / sync.fragments / job.optimizer_shards(weight.expert)
    return StateBytes(
        parameters,
        0 if offloads_gradients(job) else gradient * (shard if job.zero >= 2 else 1),
        0 if "optimizer" in job.offload else state / job.optimizer_shards(weight.expert),
        buffers,
    )


def resident_bytes(job: Job, weight: Weight) -> StateBytes:
    """The part of `state_bytes` that is held from the start of a step to its end."""
    state = state_bytes(job, weight)
    if not has_passing_gradients(job):
        return state
    copy_bytes = cast_bytes(job, weight)
    return state._replace(gradients=0, buffers=state.buffers - copy_bytes)


def resident(job: Job, weights: Counter[Weight]) -> Memory:
    """The memory that a rank with these weights holds throughout a step."""
    totals = dict.fromkeys(StateBytes._fields, 0.0)
    for weight, count in weights.items():
        for category, size in zip(StateBytes._fields, resident_bytes(job, weight)):
            totals[category] += count * weight.elements * size
    return Memory(**{category: round(size) for category, size in totals.items()})
