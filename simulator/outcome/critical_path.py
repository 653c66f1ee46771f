"""The chain of ops that sets the length of the step.

From the last op to end, go back to whatever it waited for last: an op of its own rank, or the peer
that was the last to reach a transfer. If the op was then still to be launched, the time between is
a wait for the host. The way through a fused block is found once for all its uses.
"""

from bisect import bisect_left
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache, cached_property
from typing import NamedTuple

import numpy as np

from schedules.ops import Op, Transfer
from simulator.engine.lower import ACTIVITIES, BLOCK, HOST_WORK, Endpoint, Lowered
from simulator.engine.record import RankRecord, Record
from topologies.network import Ints

CAUSES = (*ACTIVITIES, "waiting")  # on the path, a GPU only ever waits for its host

_HOST_WAIT = Op(name="wait for the host"), HOST_WORK


class Segments(NamedTuple):
    """An entry for each op on the path that takes time, in order of time."""

    ops: list[Op]
    op: Ints  # an index into them
    cause: Ints  # an index into CAUSES
    start_ns: Ints
    end_ns: Ints
    rank: Ints


@dataclass(eq=False, slots=True)  # a frozen one is slow to make
class _Chain:
    """Consecutive ops of the path in one run of a program or block, the latest first."""

    segments: list[tuple[Op, int, int, int]]  # each with its cause, start and end in that run
    index: int  # of the earliest instruction
    start_ns: int  # how far back it goes
    before: int  # the instruction that the path goes on to, or -1, unless a peer was later
    waited_in: Transfer | None  # the earliest op, if it waited for a peer


class _Place(NamedTuple):
    """An op of a rank's program, or the op `inner` of the block that is instruction `outer`.

    Without `inner`, a block stands for its last op to end.
    """

    rank: RankRecord
    outer: int
    inner: int | None = None
    at_posting: bool = False  # the path goes back from its posting, and not from its end


class CriticalPath:
    """The path from `since_ns` to the end of the finished rank `last`. It is empty without one."""

    def __init__(self, record: Record, last: RankRecord | None, since_ns: int = 0) -> None:
        self._since_ns = since_ns
        self._chains = list(_Search(record).back_from(last, since_ns))[::-1] if last else []

    @cached_property
    def time_ns(self) -> dict[str, int]:
        """The path's length, by cause."""
        totals = [0] * len(CAUSES)
        for chain, uses in Counter(chain for chain, _, _ in self._chains[1:]).items():
            for _, cause, start_ns, end_ns in chain.segments:
                totals[cause] += uses * (end_ns - start_ns)
        for chain, origin_ns, _ in self._chains[:1]:  # which may begin too early
            for _, cause, start_ns, end_ns in chain.segments:
                totals[cause] += max(end_ns - max(start_ns, self._since_ns - origin_ns), 0)
        return dict(zip(CAUSES, totals))

    @cached_property
    def segments(self) -> Segments:
        ops: dict[Op, int] = {}
        firsts: dict[_Chain, int] = {}
        rows: list[tuple[int, ...]] = []
        for chain in dict.fromkeys(chain for chain, _, _ in self._chains):
            firsts[chain] = len(rows)
            rows += [(ops.setdefault(op, len(ops)), *rest) for op, *rest in chain.segments[::-1]]
        uses = [(firsts[chain], len(chain.segments), *rest) for chain, *rest in self._chains]
        first, size, origin_ns, rank = np.array(uses, np.int64).reshape(-1, 4).T
        row = (first - size.cumsum() + size).repeat(size) + np.arange(size.sum())
        op, cause, start_ns, end_ns = np.array(rows, np.int64).reshape(-1, 4).T[:, row]
        start_ns = np.maximum(start_ns + origin_ns.repeat(size), self._since_ns)
        end_ns = end_ns + origin_ns.repeat(size)
        columns = op, cause, start_ns, end_ns, rank.repeat(size)
        return Segments(list(ops), *(column[end_ns > start_ns] for column in columns))


class _Run:
    """One row of times, read an item at a time. Memory views are quicker at that than arrays."""

    def __init__(self, record: Record, lowered: Lowered, row: int) -> None:
        self.posted, self.start, self.end = (each[row].data for each in record.times[lowered])
        self._lowered, self._op, self._activity = lowered, lowered.op.data, lowered.activity.data
        self.block, self._on_main = lowered.block.data, lowered.on_main.data
        self._needs, self._need_starts = lowered.needs.data, lowered.need_starts.data
        self.last = len(lowered) - 1 - int(record.times[lowered].end_ns[row, ::-1].argmax())
        self._chains: dict[tuple[int, bool], _Chain] = {}

    def last_need(self, index: int) -> int:
        """The need that ended last, or -1. In a tie the path stays with the rank's computing."""
        last, most = -1, -1
        for need in self._needs[self._need_starts[index] : self._need_starts[index + 1]]:
            if (lateness := 2 * self.end[need] + self._on_main[need]) > most:
                last, most = need, lateness
        return last

    def chain(self, index: int, at_posting: bool) -> _Chain:
        if (index, at_posting) not in self._chains:
            self._chains[index, at_posting] = self._chain(index, at_posting)
        return self._chains[index, at_posting]

    def _chain(self, index: int, at_posting: bool) -> _Chain:
        """Back from an instruction to a wait for a peer, to a block, or to the start of the run."""
        segments = []
        while True:
            op, before = self._lowered.ops[self._op[index]], self.last_need(index)
            if not at_posting:
                start_ns, end_ns, cause = self.start[index], self.end[index], self._activity[index]
                if end_ns > start_ns and cause >= 0:
                    segments.append((op, cause, start_ns, end_ns))
                if start_ns > self.posted[index] and isinstance(op, Transfer):
                    return _Chain(segments, index, start_ns, before, op)
            ready_ns = posted_ns = self.posted[index]
            if self._lowered.launches:
                ready_ns = 0 if before < 0 else self.end[before]
            if posted_ns > ready_ns:
                segments.append((*_HOST_WAIT, ready_ns, posted_ns))
            if before < 0 or self.block[before] >= 0:
                return _Chain(segments, index, ready_ns, before, None)
            index, at_posting = before, False


class _Search:
    def __init__(self, record: Record) -> None:
        self._record = record
        self._run = cache(lambda lowered, row: _Run(record, lowered, row))
        self._queue = cache(_queue)
        self._followed: set[_Place] = set()

    def back_from(self, last: RankRecord, since_ns: int) -> Iterator[tuple[_Chain, int, int]]:
        """Each chain, with the time that its run counts from and its rank. The latest first."""
        ends_ns = self._record.program_times(last).end_ns
        place = _Place(last, int(ends_ns.argmax())) if len(ends_ns) else None
        while place:
            rank, outer, inner, at_posting = place
            program, blocks = self._program(rank), rank.representative.lowered.blocks
            number, rows, place = rank.representative.rank, rank.block_rows.data, None
            while outer >= 0:  # along this rank, until it waits for a peer
                if (block := program.block[outer]) >= 0:
                    run, origin_ns = self._run(blocks[block], rows[outer]), program.start[outer]
                    chain = run.chain(run.last if inner is None else inner, at_posting)
                    before, inner = program.last_need(outer), chain.index
                else:
                    chain, origin_ns = program.chain(outer, at_posting), 0
                    before, outer = chain.before, chain.index
                if chain.segments:
                    yield chain, origin_ns, number
                if (start_ns := origin_ns + chain.start_ns) <= since_ns:
                    return
                if chain.waited_in:
                    place = self._last_to_post(rank, chain.waited_in, start_ns)
                    place = place or _Place(rank, outer, inner, at_posting=True)
                    break
                outer, inner, at_posting = before, None, False

    def _program(self, rank: RankRecord) -> _Run:
        return self._run(rank.representative.lowered, rank.row)

    def _block(self, rank: RankRecord, outer: int) -> _Run:
        block = rank.representative.lowered.blocks[self._program(rank).block[outer]]
        return self._run(block, rank.block_rows.item(outer))

    def _last_to_post(self, rank: RankRecord, op: Transfer, start_ns: int) -> _Place | None:
        channel = rank.representative.channels[op.role, op.receives]
        end = op.role, channel.paired and not op.receives
        members = (self._record.ranks[member] for member in channel.members)
        peers = (peer for peer in members if peer.representative.channels.get(end) is channel)
        # Transfers that take no time share an instant. The posting of a later one leads back to
        # this wait, so none is followed twice.
        for place in (each for peer in peers for each in self._postings(peer, end, start_ns)):
            if place not in self._followed:
                self._followed.add(place)
                return place
        return None

    def _postings(self, rank: RankRecord, end: Endpoint, time_ns: int) -> Iterator[_Place]:
        """The rank's transfers at this endpoint that were posted at this time."""
        lowered, program = rank.representative.lowered, self._program(rank)
        for queue in (self._queue(lowered, end), self._queue(lowered, None)):
            first = bisect_left(queue, time_ns, key=program.end.__getitem__)
            for outer in map(queue.__getitem__, range(first, len(queue))):
                if program.posted[outer] > time_ns:
                    break
                if program.block[outer] < 0:
                    if program.posted[outer] == time_ns:
                        yield _Place(rank, outer, None, True)
                    continue
                inside = self._queue(lowered.blocks[program.block[outer]], end)
                posted, sought_ns = self._block(rank, outer).posted, time_ns - program.start[outer]
                place = bisect_left(inside, sought_ns, key=posted.__getitem__)
                while place < len(inside) and posted[inside[place]] == sought_ns:
                    yield _Place(rank, outer, inside[place], True)
                    place += 1


def _queue(lowered: Lowered, end: Endpoint | None) -> list[int]:
    """The transfers at one endpoint, or with None the blocks. Both run in order."""
    if end is None:
        return list(np.flatnonzero(lowered.kind == BLOCK).tolist())
    if end not in lowered.endpoints:
        return []
    return list(np.flatnonzero(lowered.endpoint == lowered.endpoints.index(end)).tolist())
