"""What the runtime and the allocator take of a GPU's memory, beyond a job's tensors."""

from topologies.hardware.gpus import Gpu

RUNTIME_BYTES = 1.3e9  # the CUDA context and NCCL's buffers
XLA_RUNTIME_BYTES = 2**28  # a TPU v5e's 16 GiB leave 15.75 for a program
ALLOCATOR_SLACK = 0.06  # the share of a GPU's memory that is reserved but cannot be allocated
# Fitted to the reserved peaks that torchtitan logs in the published runs, whose median is 0.28.
# The nvidia-smi figures in the notes of the fine-tuning runs, which were not used, give 0.31.
CACHED_SHARE = 0.25


def usable_on(gpu: Gpu) -> float:
    """The memory that a GPU has left once the runtime has taken its share."""
    if gpu.is_ideal:
        return gpu.memory_bytes
    if gpu.compiled:  # XLA lays out every buffer beforehand, and has no allocator to fragment
        return gpu.memory_bytes - XLA_RUNTIME_BYTES
    return gpu.memory_bytes * (1 - ALLOCATOR_SLACK) - RUNTIME_BYTES


def reserved_on(gpu: Gpu, peak_bytes: int, resident_bytes: int) -> int:
    """A peak as PyTorch's caching allocator reserves it.

    The allocator holds on to freed blocks, and a later tensor may not fit them. So it reserves more
    for whatever comes and goes within a step. When the GPU is full, it gives such blocks back.
    """
    if gpu.is_ideal or gpu.compiled:
        return peak_bytes
    cached = CACHED_SHARE * (peak_bytes - resident_bytes)
    return max(peak_bytes, round(min(peak_bytes + cached, gpu.memory_bytes - RUNTIME_BYTES)))
