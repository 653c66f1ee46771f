"""How many layers each pipeline stage gets."""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray


def even(layers: int, stages: int) -> list[int]:
    """Sizes differ by at most one. The larger ones go to the middle, away from both ends."""
    size, extra = divmod(layers, stages)
    first = (stages - extra) // 2
    return [size + (first <= stage < first + extra) for stage in range(stages)]


def ends_lighter(layers: int, stages: int) -> list[int]:
    """The embedding and the head each take the place of a layer."""
    sizes = even(layers + 2, stages)
    sizes[0] -= 1
    sizes[-1] -= 1
    return sizes


def balanced(
    costs: Sequence[float], stages: int, first_extra: float, last_extra: float
) -> list[int]:
    """The split whose slowest stage is quickest; among those, one with the most even times.

    The first and last stage have extra costs, and may go without layers if they do.
    """
    before = np.concatenate([[0.0], np.cumsum(costs)])
    span = before[None, :] - before[:, None]  # of the layers from one index up to another
    size = np.arange(len(before))[None, :] - np.arange(len(before))[:, None]
    extras = [first_extra * (s == 0) + last_extra * (s == stages - 1) for s in range(stages)]

    def times(extra: float) -> NDArray[np.float64]:
        return np.where(size >= (0 if extra else 1), span + extra, np.inf)

    start = np.where(np.arange(len(before)) == 0, 0.0, np.inf)
    slowest = start
    for extra in extras:
        slowest = np.maximum(slowest[:, None], times(extra)).min(axis=0)
    squares, choices = start, []
    for extra in extras:
        allowed = np.where(times(extra) <= slowest[-1] * (1 + 1e-9), times(extra) ** 2, np.inf)
        choices.append((squares[:, None] + allowed).argmin(axis=0))
        squares = (squares[:, None] + allowed).min(axis=0)
    ends = [len(costs)]
    for choice in reversed(choices):
        ends.insert(0, int(choice[ends[0]]))
    return [b - a for a, b in pairwise(ends)]
