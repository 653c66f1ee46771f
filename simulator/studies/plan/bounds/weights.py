"""The bytes that a rank spends on a weight, under a ZeRO stage and a shard group."""

from typing import NamedTuple

import numpy as np

from schedules.job import Job
from schedules.kernels import BYTES
from schedules.layers.parts import Layer, Part, Tensor
from schedules.policies.optimizer import resident
from schedules.policies.rank_schedule import RankSchedule
from topologies.network import Floats

_MANY = 2**30  # weights, so that rounding their bytes matters little


class WeightBytes(NamedTuple):
    """For a dense weight, and for an expert's. The last two follow `schedules.policies.fsdp`."""

    state: Floats
    after_forward: Floats  # gathered, and kept for the backward
    between_backwards: Floats  # that, and gradients whose reduction waits for the last microbatch


def weight_bytes(job: Job) -> WeightBytes:
    layers = [Layer("layer", (Part(tensors=(Tensor(_MANY, e),)),), 0, 0) for e in (False, True)]
    state = [
        sum(resident(RankSchedule(job, 0, {0: [(0, x)]}, (), {}, [0]))) / _MANY for x in layers
    ]
    gathers = np.array(
        [job.gathers_weights and job.mesh.shards(e) > 1 for e in (False, True)], float
    )
    kept = gathers * job.element_bytes * (job.zero == 2)
    defers = job.framework.fsdp2 and job.mesh.pp > 1
    return WeightBytes(np.array(state), kept, (kept + gathers * BYTES[job.grad_dtype]) * defers)
