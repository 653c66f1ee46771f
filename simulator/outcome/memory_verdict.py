"""What the allocator reserves on a rank, and how sure it is that the rank's peak fits."""

from typing import Literal

from simulator.cost.memory import reserved_on
from simulator.outcome.outcome import usable_bytes
from simulator.outcome.ranks import RankFigures

Verdict = Literal["fits", "marginal", "over"]

MARGIN = 0.08  # of the usable memory. Assumed: it is about the error of a predicted peak


def reserved_bytes(rank: RankFigures) -> int:
    """The rank's peak as PyTorch's caching allocator reserves it."""
    return reserved_on(rank.gpu, sum(rank.peak), sum(rank.program.resident))


def memory_verdict(rank: RankFigures) -> Verdict:
    """Whether the rank's peak fits, or is so near the limit that a real run could go either way."""
    peak, usable = sum(rank.peak), usable_bytes(rank)
    if not rank.gpu.is_ideal and abs(peak - usable) <= MARGIN * usable:
        return "marginal"
    return "fits" if peak <= usable else "over"
