"""The weights, gradients and optimizer state that a rank keeps in host memory."""

from collections import Counter

from schedules.job import Job
from schedules.kernels import BYTES
from schedules.parts import Weight
from schedules.policies.model_state import (
    optimizer_bytes,
    outer_bytes,
    stored_bytes,
    updates_on_cpu,
)


def host_state_bytes(job: Job, weights: Counter[Weight]) -> int:
    """The model state that a rank with these weights has offloaded."""
    return round(sum(n * w.elements * _element_bytes(job, w) for w, n in weights.items()))


def _element_bytes(job: Job, weight: Weight) -> float:
    size = 0.0
    if "parameters" in job.offload:
        size += stored_bytes(job, weight) / job.mesh.shards(weight.expert)
    if "optimizer" in job.offload and weight.trained:
        # An optimizer on the CPU reads its gradients from a pinned buffer of their own.
        gradient = BYTES["fp32"] * updates_on_cpu(job)
        state = optimizer_bytes(job, weight) + outer_bytes(job)
        size += (state + gradient) / job.optimizer_shards(weight.expert)
    return size
