"""Where a rank's time goes.

A rank that is not computing is charged to an axis while the transfer that it needs is in flight.
Before that transfer starts, the time is `bubble` if a pipeline peer is late, and else `waiting`.
Time in which an op has all that it needs but its launch is `host`, which users see in `waiting`.
So do they see `experts`, the wait for the busiest expert rank.
All the runs of one program or block are worked out together.
"""

from collections import defaultdict
from collections.abc import Sequence
from itertools import accumulate, chain
from typing import NamedTuple

import numpy as np

from schedules.ops import AXES, Compute, Transfer
from simulator.engine.lower import ACTIVITIES, BLOCK, COMPUTE, HOST_WORK, TRANSFER, Lowered
from simulator.engine.record import NEVER, RankRecord, Record, Times
from simulator.outcome.runs import alike, form_of, stacked
from topologies.network import Ints

CATEGORIES = ("compute", "recompute", "optimizer", "bubble", "waiting", *AXES)

_COLUMNS = (*ACTIVITIES, "bubble", "waiting", "host", "experts")
_BUBBLE, _WAITING, _HOST, _EXPERTS = range(len(ACTIVITIES), len(_COLUMNS))
_ALIVE = 2**62  # the time of death of a GPU that does not die
_TIMES_AT_ONCE = 2**17  # the working arrays then stay in the processor's cache

Totals = dict[str, int]


class Span(NamedTuple):
    """The part of a rank's program that is measured."""

    first: int  # instruction; after a warm-up step, the span ends with the main stream
    start_ns: int
    end_ns: int


class _Runs(NamedTuple):
    """Some rows of the times of one program or block."""

    rows: Ints
    since_ns: Ints
    cut_ns: Ints  # the end of the replay
    died_ns: Ints


def breakdowns(record: Record, ranks: Sequence[RankRecord], spans: Sequence[Span]) -> list[Totals]:
    """Each rank's span, in nanoseconds by category."""
    of_blocks, first_run = _block_totals(record, ranks)
    sharing: dict[tuple[Lowered, int], list[int]] = defaultdict(list)
    for number, (rank, span) in enumerate(zip(ranks, spans)):
        sharing[rank.representative.lowered, span.first].append(number)
    totals = np.zeros((len(ranks), len(_COLUMNS)), np.int64)
    for (program, first), numbers in sharing.items():
        rows = [(ranks[n].row, spans[n].start_ns, record.end_ns, _death(ranks[n])) for n in numbers]
        totals[numbers] = _totals(program, record.times[program], _Runs(*np.array(rows).T), first)
        uses = first + np.flatnonzero(program.block[first:] >= 0)
        firsts = np.array([first_run.get(block, 0) for block in program.blocks], np.int64)
        firsts = firsts[program.block[uses]]
        for number in numbers:
            own = ranks[number].block_rows[uses]
            totals[number] += np.einsum("ij->j", of_blocks.take((firsts + own)[own >= 0], axis=0))
    return [dict(zip(_COLUMNS, row)) for row in totals.tolist()]


def _death(rank: RankRecord) -> int:
    return _ALIVE if rank.died_ns is None else rank.died_ns


def _block_totals(record: Record, ranks: Sequence[RankRecord]) -> tuple[Ints, dict[Lowered, int]]:
    """A row for each run of each block, and the row of each block's first run."""
    programs = {rank.representative.lowered for rank in ranks}
    begun = {block for program in programs for block in program.blocks if block in record.times}
    forms = alike(record, begun, form_of)
    blocks = list(chain(*forms))
    *firsts, count = accumulate((len(record.times[block].end_ns) for block in blocks), initial=0)
    first_run = dict(zip(blocks, firsts))
    cut_ns, died_ns = np.zeros(count, np.int64), np.full(count, _ALIVE)
    for rank in (rank for rank in ranks if not rank.finished):
        program, times = rank.representative.lowered, record.program_times(rank)
        for index in np.flatnonzero((rank.block_rows >= 0) & (times.end_ns == NEVER)):
            row = first_run[program.blocks[program.block[index]]] + rank.block_rows[index]
            cut_ns[row] = record.end_ns - times.start_ns[index]
            died_ns[row] = _death(rank) - times.start_ns[index]
    totals = np.zeros((count, len(_COLUMNS)), np.int64)
    for form in forms:
        times = stacked(record, form)
        rows = np.arange(len(times.end_ns))
        own = first_run[form[0]] + rows
        totals[own] = _totals(form[0], times, _Runs(rows, 0 * rows, cut_ns[own], died_ns[own]), 0)
    return totals, first_run


def _totals(lowered: Lowered, times: Times, runs: _Runs, first: int) -> Ints:
    """A row for each run, from instruction `first` on. It leaves out what is inside blocks."""
    size = max(1, _TIMES_AT_ONCE // max(len(lowered), 1))
    batches = (_Runs(*(a[n : n + size] for a in runs)) for n in range(0, len(runs.rows), size))
    return np.vstack([_Batch(lowered, times, batch).totals(first) for batch in batches])


class _Batch:
    def __init__(self, lowered: Lowered, times: Times, runs: _Runs) -> None:
        self._lowered, self._runs = lowered, runs
        chosen = [each[runs.rows] for each in times]
        self._posted, self._start, self._end = chosen
        for each in chosen:
            np.copyto(each, runs.cut_ns[:, None], where=each == NEVER)
        across = [isinstance(op, Transfer) and op.across_stages for op in lowered.ops]
        self._before_start = np.where(across, _BUBBLE, _WAITING)[lowered.op]
        self._totals = np.zeros((len(runs.rows), len(_COLUMNS)), np.int64)

    def totals(self, first: int) -> Ints:
        if not len(self._lowered):
            return self._totals
        main = first + np.flatnonzero(self._lowered.on_main[first:])
        self._charge_main(main[self._lowered.kind[main] != BLOCK])
        # The main stream is idle from each of these times until its next op is posted.
        free_ns = np.column_stack([self._runs.since_ns, self._end[:, main]])
        run, place = np.nonzero(self._posted[:, main] > free_ns[:, :-1])
        since_ns = free_ns[run, place]
        index = self._charge_host(run, main[place], since_ns)
        if not first:  # after its last op, it waits for the other streams to drain
            run = np.append(run, np.arange(len(free_ns)))
            index = np.append(index, len(self._lowered) - 1 - self._end[:, ::-1].argmax(axis=1))
            since_ns = np.append(since_ns, free_ns[:, -1])
        # Follow the last of the needs to end, then the last of its own, back to `since_ns`.
        while (counts := (index >= 0) & (self._end[run, index] > since_ns)).any():
            run, index, since_ns = run[counts], index[counts], since_ns[counts]
            self._charge_transfers(run, index, since_ns)
            index = self._charge_host(run, index, since_ns)
        return self._totals

    def _charge_main(self, index: Ints) -> None:
        kind, activity = self._lowered.kind[index], self._lowered.activity[index]
        posted, start, end = (each[:, index] for each in (self._posted, self._start, self._end))
        # A GPU that dies in a compute waits from then on.
        stop = np.where(kind == COMPUTE, np.clip(self._runs.died_ns[:, None], start, end), end)
        column = np.where((activity < 0) | (activity == HOST_WORK), _WAITING, activity)
        awaits = [isinstance(op, Compute) and bool(op.awaited) for op in self._lowered.ops]
        column = np.where(np.array(awaits)[self._lowered.op[index]], _EXPERTS, column)
        one_hot = np.eye(len(_COLUMNS), dtype=np.int64)
        self._totals += (stop - start) @ one_hot[column]
        self._totals[:, _WAITING] += (end - stop).sum(axis=1)
        is_transfer = kind == TRANSFER
        early = one_hot[self._before_start[index[is_transfer]]]
        self._totals += (start - posted)[:, is_transfer] @ early

    def _charge_transfers(self, run: Ints, index: Ints, since_ns: Ints) -> None:
        posted_ns = np.maximum(self._posted[run, index], since_ns)
        start_ns = np.maximum(self._start[run, index], since_ns)
        in_flight_ns = self._end[run, index] - start_ns
        np.add.at(self._totals, (run, self._lowered.activity[index]), in_flight_ns)
        np.add.at(self._totals, (run, self._before_start[index]), start_ns - posted_ns)

    def _charge_host(self, run: Ints, index: Ints, since_ns: Ints) -> Ints:
        """Charges the time between each op's last need and its posting. Returns those needs."""
        need, end_ns = self._last_needs(run, index)
        ready_ns = np.maximum(end_ns, since_ns)
        np.add.at(self._totals[:, _HOST], run, np.maximum(self._posted[run, index] - ready_ns, 0))
        return need

    def _last_needs(self, run: Ints, index: Ints) -> tuple[Ints, Ints]:
        """Each op's need that ended last (the later in a tie, -1 if none), and when it did."""
        place, stop = self._lowered.need_starts[index], self._lowered.need_starts[index + 1]
        last, last_ns = np.full(len(run), -1), np.zeros(len(run), np.int64)
        first, left = run * len(self._lowered), np.flatnonzero(place < stop)
        while len(left):
            need = self._lowered.needs[place[left]]
            end_ns, best_ns = self._end.take(first[left] + need), last_ns[left]
            is_later = (end_ns > best_ns) | ((end_ns == best_ns) & (need > last[left]))
            last[left[is_later]], last_ns[left] = need[is_later], np.maximum(end_ns, best_ns)
            place[left] += 1
            left = left[place[left] < stop[left]]
        return last, last_ns
