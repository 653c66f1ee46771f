"""How long each axis has traffic in flight, and how much of that is hidden behind compute."""

from collections.abc import Sequence

import numpy as np

from schedules.ops import AXES
from simulator.engine.lower import ACTIVITIES, BLOCK, COMPUTE
from simulator.outcome.runs import Runs, SortedLists, after_zero, joined, picked
from topologies.network import Ints

_ACTIVITIES = [ACTIVITIES.index(axis) for axis in AXES]


class Overlaps:
    """Reads each run of a block once, however many ranks and passes share it."""

    def __init__(self, blocks: Sequence[Runs]) -> None:
        nothing = np.zeros((1, 1), np.int64)
        starts, ends = (
            [nothing, *(after_zero(runs.times[n][:, runs.kind == COMPUTE]) for runs in blocks)]
            for n in (1, 2)
        )
        self._starts, self._ends_ns = SortedLists(starts), joined(ends)
        self._busy_ns = joined([(end - start).cumsum(axis=1) for start, end in zip(starts, ends)])
        self._inside = np.zeros((1, len(AXES), 2), np.int64)
        self._inside = np.concatenate([self._inside, *(self.of(runs, 0) for runs in blocks)])

    def of(self, runs: Runs, first: int) -> Ints:
        """The time with traffic in flight, and the part of it spent computing, by run and axis.

        It counts from instruction `first`. No axis may have transfers both inside blocks and
        beside them.
        """
        totals: Ints = self._inside[runs.inner[:, first:][:, runs.kind[first:] == BLOCK]].sum(
            axis=1
        )
        working = (runs.kind == COMPUTE) | (runs.kind == BLOCK)
        start_ns, end_ns, inner = (after_zero(a[:, working]) for a in (*runs.times[1:], runs.inner))
        work_ns = end_ns - start_ns
        if has_blocks := inner.any():
            work_ns = np.where(inner > 0, self._busy_ns[self._starts.last[inner]], work_ns)
        before_ns = work_ns.cumsum(axis=1) - work_ns

        def busy_ns(times_ns: Ints) -> Ints:
            """The time spent computing before each of these times."""
            place = np.array([a.searchsorted(b, "right") for a, b in zip(start_ns, times_ns)]) - 1
            since_ns = times_ns - picked(start_ns, place)
            within_ns = np.minimum(since_ns, picked(work_ns, place))
            if has_blocks:
                row = picked(inner, place)
                last = self._starts.last_by(row, since_ns)
                inside_ns = self._busy_ns[last] - np.maximum(self._ends_ns[last] - since_ns, 0)
                within_ns = np.where(row > 0, inside_ns, within_ns)
            return np.asarray(picked(before_ns, place) + within_ns)

        for axis, activity in enumerate(_ACTIVITIES):
            own = first + np.flatnonzero(runs.activity[first:] == activity)
            if len(own):
                # Where transfers overlap each other, the time counts once.
                begin, end = (np.sort(times[:, own], kind="stable") for times in runs.times[1:])
                begin[:, 1:] = np.maximum(begin[:, 1:], end[:, :-1])
                totals[:, axis, 0] += (end - begin).sum(axis=1)
                totals[:, axis, 1] += (busy_ns(end) - busy_ns(begin)).sum(axis=1)
        return totals
