"""What the runtime and the allocator take of a GPU's memory, beyond a job's tensors."""

from collections.abc import Collection

from topologies.hardware.gpus import Gpu

# The first two sizes are assumed.
RUNTIME_BYTES = 1.3e9  # the CUDA context, its kernels, cuBLAS's workspaces and one communicator
COMMUNICATOR_BYTES = 0.5e9  # NCCL's buffers for each further axis of parallelism
XLA_RUNTIME_BYTES = 2**28  # a TPU v5e's 16 GiB leave 15.75 for a program
# Of the published runs, 41 peak at 80% to 90% of their GPU by our count, and only 4 higher.
ALLOCATOR_SLACK = 0.06  # the least share of a GPU's memory that cannot be allocated
# Fitted to the reserved peaks that torchtitan logs in the published runs, whose median is 0.28.
# The nvidia-smi figures in the notes of the fine-tuning runs, which were not used, give 0.31.
CACHED_SHARE = 0.25
# A full GPU gets back only the cached segments in which no tensor lives. These shares of what comes
# and goes within a step stay stranded. Without a pipeline, tensors are freed in the reverse order
# of their making. A pipeline frees its oldest microbatch first, from between the newer ones.
# All three figures are assumed, and only bounded by published runs that fitted. llm-foundry's
# largest microbatches allow a first share of 0.15. torchtitan's pipelines reserve 0.34 to 0.72
# more, but GPT 1T's run allows only 0.34, and DeepSeek-V3's 0.19. NVIDIA's interleaved runs reach
# 88% of the GPU.
STRANDED_SHARE, PIPELINE_STRANDED_SHARE = 0.125, 1 / 3
MOST_STRANDED_BYTES = 14e9  # the gaps follow the sizes of tensors, and not of the GPU


def unfragmented_on(gpu: Gpu) -> float:
    """The memory that a GPU has left once the runtime has taken its share. No peak passes it."""
    if gpu.is_ideal:
        return gpu.memory_bytes
    return gpu.memory_bytes - (XLA_RUNTIME_BYTES if gpu.compiled else RUNTIME_BYTES)


def usable_on(
    gpu: Gpu, resident_bytes: float | None = None, axes: Collection[str] = (), chunks: int = 1
) -> float:
    """The highest peak that a rank can reach, if it communicates on these axes.

    Without the bytes that it holds throughout a step, this is the most that any rank can reach.
    """
    free = unfragmented_on(gpu)
    if gpu.is_ideal or gpu.compiled:  # XLA lays out every buffer beforehand, so nothing fragments
        return free
    free -= COMMUNICATOR_BYTES * max(0, len(axes) - 1)
    # Experts' tensors vary in size, so such jobs are assumed to use expandable segments.
    share = STRANDED_SHARE
    if "pp" in axes and "ep" not in axes:  # what is freed out of turn is one chunk's
        share += (PIPELINE_STRANDED_SHARE - STRANDED_SHARE) / chunks
    stranded = 0 if resident_bytes is None else (free - resident_bytes) * share / (1 + share)
    return free - max(ALLOCATOR_SLACK * gpu.memory_bytes, min(stranded, MOST_STRANDED_BYTES))


def reserved_on(gpu: Gpu, peak_bytes: int, resident_bytes: int) -> int:
    """A peak as PyTorch's caching allocator reserves it.

    The allocator holds on to freed blocks, and a later tensor may not fit them. So it reserves more
    for whatever comes and goes within a step. When the GPU is full, it gives such blocks back.
    """
    if gpu.is_ideal or gpu.compiled:
        return peak_bytes
    cached = CACHED_SHARE * (peak_bytes - resident_bytes)
    return max(peak_bytes, round(min(peak_bytes + cached, unfragmented_on(gpu))))
