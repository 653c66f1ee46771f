"""The mix of kernels that a job runs."""

from collections import Counter
from collections.abc import Mapping
from functools import lru_cache

from schedules.build.batches import mean_shape
from schedules.build.layers import ModelLayers
from schedules.job import Job
from schedules.kernels import Kernel
from schedules.parts import kernels_of

layers_of = lru_cache(256)(ModelLayers)  # a plan prices, bounds and balances the same layers


@lru_cache(16)
def kernel_counts(job: Job) -> Mapping[Kernel, int]:
    """How often a microbatch runs each kernel, in the whole model's forward and backward pass."""
    shape = mean_shape(job) if job.data else None
    layers = layers_of(job).stage(range(job.model.layers), True, True, shape)
    kernels: Counter[Kernel] = Counter()
    for layer, count in Counter(layer for _, layer in layers).items():
        for part in layer.parts:
            for kernel in kernels_of(part.forward + part.backward):
                kernels[kernel] += count
    return kernels
