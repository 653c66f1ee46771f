"""The weights, gradients and optimizer state that a rank holds throughout a step."""

from collections import Counter
from typing import NamedTuple

from schedules.job import Job
from schedules.kernels import BYTES
from schedules.layers.parts import Weight
from schedules.ops import Memory
from schedules.optimizers.registry import OPTIMIZERS


class StateBytes(NamedTuple):
    """What one rank holds for each element of a weight, after ZeRO has sharded it."""

    parameters: float
    gradients: float = 0.0
    optimizer: float = 0.0
    buffers: float = 0.0


def optimizer_shards(job: Job, weight: Weight) -> int:
    """Among how many ranks a weight's update and optimizer state are divided."""
    return job.mesh.shards(weight.expert) if job.zero else 1


def optimizer_bytes(job: Job, weight: Weight) -> float:
    """The optimizer's state for each element that it updates, with the master copy."""
    has_master = not job.framework.fp32_weights and job.precision != "fp32"
    return 4 * has_master + OPTIMIZERS[job.optimizer].state_bytes(job, weight)


def state_bytes(job: Job, weight: Weight) -> StateBytes:
    """What one rank keeps on its GPU for each element of a weight."""
    framework, shard = job.framework, 1 / job.mesh.shards(weight.expert)
    stored = 4 if framework.fp32_weights and weight.trained else job.element_bytes
    parameters = BYTES.get(weight.dtype or "", stored) * (shard if job.gathers_weights else 1)
    if not weight.trained:
        return StateBytes(parameters)
    gradient = 4 if framework.fp32_weights else BYTES[job.grad_dtype]
    state = optimizer_bytes(job, weight)
    if framework.fp32_gradient_copy and gradient < 4:
        # With sharded weights the fp32 shard is the only gradient that is kept.
        gradient, state = (4, state) if job.gathers_weights else (gradient, state + 4)
    buffers = 0
    if framework.fp32_weights and not job.gathers_weights:  # autocast's copy, and DDP's buckets
        buffers += job.element_bytes * (job.precision != "fp32")
        buffers += BYTES[job.grad_dtype] * (job.mesh.replicas(False) > 1)
    return StateBytes(
        parameters,
        gradient * (shard if job.zero >= 2 else 1),
        0 if "optimizer" in job.offload else state / optimizer_shards(job, weight),
        buffers,
    )


def resident(job: Job, weights: Counter[Weight]) -> Memory:
    """The model state of a rank that holds these weights."""
    totals = dict.fromkeys(StateBytes._fields, 0.0)
    for weight, count in weights.items():
        for category, size in zip(StateBytes._fields, state_bytes(job, weight)):
            totals[category] += count * weight.elements * size
    return Memory(**{category: round(size) for category, size in totals.items()})
