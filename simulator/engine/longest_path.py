"""The earliest that ops can end if they wait only for each other: a longest path."""

from collections.abc import Sequence
from math import inf


def earliest_ends(
    needs: Sequence[Sequence[int]], durations: Sequence[float], parts: Sequence[range] = ()
) -> list[float]:
    """When each op ends, if it starts as soon as all its `needs` have ended.

    An op needs only earlier ones, unless the ops are cut into `parts`, such as the programs of a
    pipeline: it may then also need any op of another part. Ops that deadlock end at infinity.

    >>> earliest_ends([[], [0], [0], [1, 2]], [1, 5, 2, 1])
    [1, 6, 3, 7]
    >>> earliest_ends([[], [2], [0]], [1, 5, 2], [range(2), range(2, 3)])
    [1, 8, 3]
    """
    ends = [inf] * len(needs)
    pending = list(parts) or [range(len(needs))]
    while pending:
        blocked = []
        for part in pending:
            for index in part:  # the hottest loop of a plan, so without a call to max
                start: float = 0
                for need in needs[index]:
                    if ends[need] > start:
                        start = ends[need]
                if start is inf:
                    blocked.append(range(index, part.stop))
                    break
                ends[index] = start + durations[index]
        if blocked == pending:
            break
        pending = blocked
    return ends
