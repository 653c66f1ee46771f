"""The chain of ops that sets the length of the step.

From the last op to end, go back to whatever it waited for last: an op of its own rank, or the peer
that was the last to reach a transfer.
"""

from bisect import bisect_left
from collections.abc import Iterator
from functools import cache
from typing import NamedTuple

from schedules.ops import AXES, MAIN, Compute, Transfer
from simulator.engine.replay import Record
from simulator.engine.system import Seat
from simulator.engine.tracks import Track

CAUSES = ("compute", "recompute", "optimizer", *AXES)


class Segment(NamedTuple):
    rank: int
    stream: str
    start_ns: int
    end_ns: int
    cause: str
    name: str


class _Place(NamedTuple):
    """An op of a program, or of the block that is issue `outer` of it."""

    top: Track
    outer: int
    track: Track
    instruction: int
    shift_ns: int


def critical_path(record: Record, last: Track, since_ns: int) -> list[Segment]:
    """In order of time, from `since_ns` to the end of the track `last`, which must have ended."""
    if not last.end:
        return []
    peers = _Peers(record)
    segments = []
    place: _Place | None = _last_of(last, last.end.index(max(last.end)))
    while place:
        top, _, track, instruction, shift_ns = place
        op = track.script.instructions[instruction].op
        start_ns, end_ns = track.start[instruction] + shift_ns, track.end[instruction] + shift_ns
        if end_ns <= since_ns:
            break
        if end_ns > start_ns and isinstance(op, Compute | Transfer):
            cause = op.purpose if isinstance(op, Compute) else op.axis
            rank = top.rank.actor.rank
            segments.append(
                Segment(rank, op.stream, max(start_ns, since_ns), end_ns, cause, op.name)
            )
        if isinstance(op, Transfer) and track.start[instruction] > track.posted[instruction]:
            place = peers.last_to_post(top, op, start_ns) or place
        place = _before(place)
    return segments[::-1]


def _last_of(top: Track, outer: int) -> _Place:
    if outer not in top.inner:
        return _Place(top, outer, top, outer, 0)
    inner, shift_ns = top.inner[outer]
    ends = inner.end
    return _Place(top, outer, inner, len(ends) - 1 - ends[::-1].index(max(ends)), shift_ns)


def _before(place: _Place) -> _Place | None:
    top, outer, track, instruction, shift_ns = place
    if track is not top and (needs := track.script.needs[instruction]):
        return _Place(top, outer, track, _latest(track, needs), shift_ns)
    needs = top.script.needs[outer]
    return _last_of(top, _latest(top, needs)) if needs else None


def _latest(track: Track, needs: tuple[int, ...]) -> int:
    """In a tie the path stays with the rank's own computing, and so wanders least."""
    return max(needs, key=lambda n: (track.end[n], track.script.instructions[n].op.stream == MAIN))


class _Peers:
    def __init__(self, record: Record) -> None:
        self._tracks = record.tracks
        self._queue = cache(self._find_queue)
        self._taken: set[tuple[int, int, int]] = set()

    def last_to_post(self, top: Track, op: Transfer, start_ns: int) -> _Place | None:
        channel = top.rank.actor.channels[op.role, op.receives]
        seat = op.role, channel.paired and not op.receives
        peers = [self._tracks[member] for member in channel.members]
        seated = (peer for peer in peers if peer.rank.actor.channels.get(seat) is channel)
        # Transfers that take no time share an instant. The posting of a later one leads back to
        # this wait, so none is followed twice.
        for place in (each for peer in seated for each in self._postings(peer, seat, start_ns)):
            if (key := (id(place.top), place.outer, place.instruction)) not in self._taken:
                self._taken.add(key)
                return place
        return None

    def _postings(self, top: Track, seat: Seat, time_ns: int) -> Iterator[_Place]:
        for key in (seat, MAIN):
            queue = self._queue(top, key)
            for position in range(bisect_left(queue, time_ns, key=top.end.__getitem__), len(queue)):
                outer = queue[position]
                if top.posted[outer] > time_ns:
                    break
                track, shift_ns = top.inner.get(outer, (top, 0))
                for instruction in (outer,) if track is top else range(len(track.posted)):
                    if (
                        track.posted[instruction] + shift_ns == time_ns
                        and track.script.tasks[instruction] == seat
                    ):
                        yield _Place(top, outer, track, instruction, shift_ns)

    @staticmethod
    def _find_queue(top: Track, key: Seat | str) -> list[int]:
        """A program's transfers in one seat, or its blocks. Both run in order."""
        if key == MAIN:
            return sorted(top.inner)
        return [index for index, task in enumerate(top.script.tasks) if task == key]
