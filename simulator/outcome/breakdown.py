"""Where a rank's time goes.

A rank that is not computing is charged to an axis while the transfer that it needs is in flight.
Before that transfer starts, the time is `bubble` if a pipeline peer is late, and else `waiting`.
"""

from collections import Counter, defaultdict
from collections.abc import Sequence

from schedules.ops import AXES, MAIN, Compute, Transfer
from simulator.engine.clock import NEVER
from simulator.engine.tracks import Track

CATEGORIES = ("compute", "recompute", "optimizer", "bubble", "waiting", *AXES)

Totals = dict[str, int]


class Breakdowns:
    """Remembers the totals of fused blocks, which many ranks and passes share."""

    def __init__(self, end_ns: int) -> None:
        self._end_ns = end_ns
        self._blocks: dict[Track, Totals] = {}

    def of(self, track: Track, start_ns: int, first: int = 0, drains: bool = True) -> Totals:
        """Nanoseconds by category from `start_ns` on, which is when issue `first` could begin.

        With `drains`, up to the end of all streams, and otherwise of the main one.
        """
        totals: Totals = defaultdict(int)
        instructions, needs = track.script.instructions, track.script.needs
        posted, ends = self._times(track, track.posted), self._times(track, track.end)
        fused: Counter[Track] = Counter()
        reached_ns = start_ns
        for index in range(first, len(instructions)):
            op = instructions[index].op
            if op.stream != MAIN:
                continue
            posted_ns = posted[index]
            if posted_ns > reached_ns:
                self._charge_idle(totals, track, ends, needs[index], reached_ns)
            reached_ns = ends[index]
            if track.posted[index] == NEVER:
                break
            if index in track.inner:
                inner = track.inner[index][0]
                if inner.parent:
                    _add(totals, self.of(inner, posted_ns), 1)
                else:
                    fused[inner] += 1
            elif isinstance(op, Transfer):
                self._charge_transfer(totals, track, index, posted_ns, reached_ns)
            elif isinstance(op, Compute):
                died_ns = track.rank.died_ns
                idle_ns = 0 if died_ns is None else max(0, reached_ns - max(died_ns, posted_ns))
                totals[op.purpose] += reached_ns - posted_ns - idle_ns
                if idle_ns:
                    totals["waiting"] += idle_ns
            else:
                totals["waiting"] += reached_ns - posted_ns
        if drains and instructions and (track.left or max(track.end) > reached_ns):
            self._charge_idle(totals, track, ends, range(len(instructions)), reached_ns)
        for inner, uses in fused.items():
            if inner not in self._blocks:
                self._blocks[inner] = self.of(inner, 0)
            _add(totals, self._blocks[inner], uses)
        return totals

    def _time(self, time_ns: int) -> int:
        return self._end_ns if time_ns == NEVER else time_ns

    def _times(self, track: Track, times_ns: list[int]) -> list[int]:
        return list(map(self._time, times_ns)) if track.left else times_ns

    def _charge_idle(
        self, totals: Totals, track: Track, ends: list[int], needs: Sequence[int], since_ns: int
    ) -> None:
        """Follow the last of the needs to end, then the last of its own, back to `since_ns`."""
        while needs:
            end_ns, index = max(zip(map(ends.__getitem__, needs), needs))
            if end_ns <= since_ns:
                return
            if track.posted[index] != NEVER:
                self._charge_transfer(totals, track, index, since_ns, end_ns)
            needs = track.script.needs[index]

    def _charge_transfer(
        self, totals: Totals, track: Track, index: int, since_ns: int, end_ns: int
    ) -> None:
        op = track.script.instructions[index].op
        assert isinstance(op, Transfer)
        start_ns = max(self._time(track.start[index]), since_ns)
        totals[op.axis] += end_ns - start_ns
        early = "bubble" if op.across_stages else "waiting"
        totals[early] += start_ns - max(track.posted[index], since_ns)


def _add(totals: Totals, more: Totals, times: int) -> None:
    for category, time_ns in more.items():
        totals[category] += time_ns * times
