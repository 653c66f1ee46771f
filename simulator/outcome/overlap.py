"""How long each axis has traffic in flight, and how much of that is hidden behind compute."""

from typing import NamedTuple

import numpy as np

from schedules.ops import AXES
from simulator.engine.lower import ACTIVITIES, COMPUTE
from simulator.outcome.timeline import Timeline


class Overlap(NamedTuple):
    """The time with an axis's traffic in flight, and the part of it spent computing."""

    traffic_ns: int
    hidden_ns: int


def overlap_of(timeline: Timeline, first: int) -> dict[str, Overlap]:
    """By axis, for the transfers from entry `first` of the timeline on."""
    computing = timeline.kind == COMPUTE
    activities = timeline.expansion.activity
    activity = activities[timeline.op[first:]]
    starts, ends = (
        np.append(0, times[computing]) for times in (timeline.start_ns, timeline.end_ns)
    )
    busy_by_end = (ends - starts).cumsum()

    def busy_ns(times_ns: np.ndarray) -> int:
        """Time spent computing before each of these times, summed."""
        op = np.searchsorted(starts, times_ns, side="right") - 1
        return int((busy_by_end[op] - np.maximum(ends[op] - times_ns, 0)).sum())

    overlaps = dict.fromkeys(AXES, Overlap(0, 0))
    for axis in (axis for axis in AXES if ACTIVITIES.index(axis) in activities):
        own = first + np.flatnonzero(activity == ACTIVITIES.index(axis))
        # Where transfers overlap each other, the time counts once.
        begin, end = (
            np.sort(times[own], kind="stable") for times in (timeline.start_ns, timeline.end_ns)
        )
        begin[1:] = np.maximum(begin[1:], end[:-1])
        overlaps[axis] = Overlap(int((end - begin).sum()), busy_ns(end) - busy_ns(begin))
    return overlaps
