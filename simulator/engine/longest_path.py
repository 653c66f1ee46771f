"""The earliest that ops can end if they wait only for each other: a longest path."""

from collections.abc import Sequence
from math import inf

from simulator.engine.host import ENTRY
from simulator.engine.lower import Lowered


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


def block_ends(
    block: Lowered, durations_ns: Sequence[float], lead_ns: float = inf
) -> tuple[list[float], float]:
    """When each op of a block ends at the earliest, and the host's clock on leaving it.

    Times count from the block's start, at which the host is `lead_ns` ahead of the GPU.
    """
    needs, size = block.need_lists(), len(block)
    if block.launches is None:
        return earliest_ends(needs, durations_ns), -lead_ns
    # Each launch becomes an op of its own, which follows its anchor.
    anchors, offsets_ns = (each.tolist() for each in block.launches)
    for launch, own in enumerate(needs, size):
        own.append(launch)
    needs += [[] if anchor == ENTRY else [anchor] for anchor in anchors]
    launches_ns = [ns - lead_ns if a == ENTRY else ns for a, ns in zip(anchors, offsets_ns)]
    parts = range(size, len(needs)), range(size)
    ends = earliest_ends(needs, [*durations_ns, *launches_ns], parts)
    return ends[:size], ends[-1]
