"""What the allocator reserves on a rank, and how sure it is that the rank's peak fits."""

from typing import Literal

from simulator.outcome.memory import RUNTIME_BYTES
from simulator.outcome.outcome import usable_bytes
from simulator.outcome.ranks import RankFigures

Verdict = Literal["fits", "marginal", "over"]

# Fitted to the reserved peaks that torchtitan logs in the published runs, whose median is 0.28.
# The nvidia-smi figures in the notes of the fine-tuning runs, which were not used, give 0.31.
CACHED_SHARE = 0.25
MARGIN = 0.08  # of the usable memory. Assumed: it is about the error of a predicted peak


def reserved_bytes(rank: RankFigures) -> int:
    """The rank's peak as PyTorch's caching allocator reserves it.

    The allocator holds on to freed blocks, and a later tensor may not fit them. So it reserves more
    for whatever comes and goes within a step. When the GPU is full, it gives such blocks back.
    """
    gpu, peak = rank.gpu, sum(rank.peak)
    if gpu.is_ideal or gpu.compiled:
        return peak
    cached = CACHED_SHARE * (peak - sum(rank.program.resident))
    return max(peak, round(min(peak + cached, gpu.memory_bytes - RUNTIME_BYTES)))


def memory_verdict(rank: RankFigures) -> Verdict:
    """Whether the rank's peak fits, or is so near the limit that a real run could go either way."""
    peak, usable = sum(rank.peak), usable_bytes(rank)
    if not rank.gpu.is_ideal and abs(peak - usable) <= MARGIN * usable:
        return "marginal"
    return "fits" if peak <= usable else "over"
