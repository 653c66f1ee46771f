"""How long each axis has traffic in flight, and how much of that is hidden behind compute."""

from typing import NamedTuple

import numpy as np

from schedules.ops import AXES, Compute, Transfer
from simulator.outcome.timeline import Timeline


class Overlap(NamedTuple):
    traffic_ns: int
    hidden_ns: int


def overlap_of(timeline: Timeline, first: int) -> dict[str, Overlap]:
    """From issue `first` of the program on."""
    lanes = [
        AXES.index(op.axis) if isinstance(op, Transfer) else -1 - isinstance(op, Compute)
        for op in timeline.ops
    ]
    lane = np.array(lanes, int)[timeline.op]
    computing = lane == -2
    starts, ends = (
        np.append(0, times[computing]) for times in (timeline.start_ns, timeline.end_ns)
    )
    busy_by_end = (ends - starts).cumsum()

    def busy_ns(times_ns: np.ndarray) -> int:
        """Time spent computing before each of these times, summed."""
        op = np.searchsorted(starts, times_ns, side="right") - 1
        return int((busy_by_end[op] - np.maximum(ends[op] - times_ns, 0)).sum())

    overlaps = dict.fromkeys(AXES, Overlap(0, 0))
    for number in set(lanes) - {-1, -2}:
        own = (lane == number) & (timeline.outer >= first)
        # Where transfers overlap each other, the time counts once.
        begin, end = (
            np.sort(times[own], kind="stable") for times in (timeline.start_ns, timeline.end_ns)
        )
        begin[1:] = np.maximum(begin[1:], end[:-1])
        overlaps[AXES[number]] = Overlap(int((end - begin).sum()), busy_ns(end) - busy_ns(begin))
    return overlaps
