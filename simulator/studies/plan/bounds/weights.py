"""The bytes that a rank spends on a weight, under a ZeRO stage and a shard group."""

from typing import NamedTuple

import numpy as np

from schedules.job import Job
from schedules.layers.lora import frozen
from schedules.parts import Part, Weight
from schedules.policies.fsdp import least_unsharded_bytes
from schedules.policies.model_state import resident_bytes
from topologies.network import Floats


class WeightBytes(NamedTuple):
    """The least bytes for each element of a dense weight, and of an expert's."""

    state: Floats
    after_forward: Floats  # gathered, and kept for the backward
    between_backwards: Floats  # that, and gradients whose reduction waits for the last microbatch
    after_backward: Floats  # gathered besides, until the next forward


def weight_bytes(job: Job) -> WeightBytes:
    """What the job's policies say that a weight takes at the least."""
    rows, ctx = [], job.context
    for expert in (False, True):
        # A layer's matrix, and any other weight: either may be the one that takes less.
        kinds = tuple(Weight("", (1, 1), expert, gemm_dtype=each) for each in (job.precision, ""))
        kinds += (Weight("embedding", (1, 1)),) * (not expert)  # which autocast does not copy
        weights = frozen(ctx, Part(weights=kinds)).weights
        sizes = [(sum(resident_bytes(job, w)), *least_unsharded_bytes(job, w)) for w in weights]
        rows.append(np.min(sizes, axis=0))
    return WeightBytes(*np.array(rows, float).T)
