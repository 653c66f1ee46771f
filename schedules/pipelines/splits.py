"""How many layers each pipeline stage gets."""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np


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
    extras = [first_extra * (s == 0) + last_extra * (s == stages - 1) for s in range(stages)]
    # Some split has no stage slower than this, so larger stages need not be tried.
    slow = (before[-1] + sum(extras)) / stages + max(*costs, first_extra, last_extra)
    most = int(min(len(costs), slow / min(costs) + 1)) if min(costs) else len(costs)
    size = np.arange(most, -1, -1)[:, None]
    begin = np.arange(len(before)) - size  # of a stage, by its size and its end
    span = np.where(begin >= 0, before - before[begin], np.inf)
    times = {e: np.where(size >= (0 if e else 1), span + e, np.inf) for e in set(extras)}

    start = np.where(np.arange(len(before)) == 0, 0.0, np.inf)
    slowest = start
    for extra in extras:
        slowest = np.maximum(slowest[begin], times[extra]).min(axis=0)
    limit = slowest[-1] * (1 + 1e-9)
    allowed = {e: np.where(each <= limit, each**2, np.inf) for e, each in times.items()}
    squares, choices = start, []
    for extra in extras:
        sums = squares[begin] + allowed[extra]
        choices.append(begin[0] + sums.argmin(axis=0))
        squares = sums.min(axis=0)
    ends = [len(costs)]
    for choice in reversed(choices):
        ends.insert(0, int(choice[ends[0]]))
    return [b - a for a, b in pairwise(ends)]
