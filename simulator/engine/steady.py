"""Finds a steady state in a record: a span of time after which every rank is as it was before it.

A replay depends only on its state and on the ops to come. So if more periods were put into the
programs there, each would run as that span did, and the rest would only be later.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from simulator.engine.record import Flows, RankRecord, Record
from topologies.network import Ints

# Three periods are compared, and the middle one is read. The end of the programs may disturb a
# fourth, marks may be a period out of step with it, and the state takes some to settle.
PERIODS_NEEDED = 8


class Repeat(NamedTuple):
    """A span of a record that the whole job runs `times` more often."""

    start_ns: int
    period_ns: int
    times: int
    instructions: list[range]  # by rank: one period of its program, which begins in the span

    @property
    def end_ns(self) -> int:
        return self.start_ns + self.period_ns


def repeat_in(record: Record, marks: Sequence[Ints], times: int) -> Repeat | None:
    """The steady state, if any. `marks` has the instructions that open each rank's periods."""
    marks_ns = [record.program_times(rank).start_ns[own] for rank, own in zip(record.ranks, marks)]
    first_to_end = min(marks_ns, key=lambda own: int(own[-1]))
    period_ns = int(first_to_end[-2] - first_to_end[-3])
    start_ns = int(first_to_end[-1]) - 3 * period_ns
    instructions = []
    for rank, own, own_ns in zip(record.ranks, marks, marks_ns):
        if period_ns <= 0 or own_ns[0] > start_ns - period_ns:
            return None
        place = int(own_ns.searchsorted(start_ns))
        instructions.append(range(own[place], own[min(place + 1, len(own) - 1)]))
        if not _recurs(record, rank, start_ns, period_ns, len(instructions[-1])):
            return None
    return Repeat(start_ns, period_ns, times, instructions)


def _recurs(record: Record, rank: RankRecord, start_ns: int, period_ns: int, stride: int) -> bool:
    """Whether all that a rank does within a period of `start_ns`, it does again a period later."""
    lowered, times = rank.representative.lowered, record.program_times(rank)
    now, later = (
        np.flatnonzero((times.end_ns >= at_ns - period_ns) & (times.posted_ns <= at_ns + period_ns))
        for at_ns in (start_ns, start_ns + period_ns)
    )
    if not np.array_equal(now + stride, later) or (lowered.op[now] != lowered.op[later]).any():
        return False
    if any((column[later] - column[now] != period_ns).any() for column in times):
        return False
    rows = rank.block_rows
    return all(
        np.array_equal(record.block_times(rank, n)[1], record.block_times(rank, n + stride)[1])
        for n in now[rows[now] != rows[later]].tolist()
    )


def in_whole_run(time_ns: int, repeats: Sequence[Repeat]) -> int:
    """When a moment of the record comes, once the repeats are put in."""
    return time_ns + sum(r.times * r.period_ns for r in repeats if r.end_ns <= time_ns)


def with_all_traffic(record: Record, repeats: Sequence[Repeat]) -> Record:
    """The record with the whole run's length and bytes. Those of repeats count from time 0."""
    flows = list(record.flows)
    for repeat in repeats:
        for own in record.flows:
            uses = np.sort(own.origins_ns)
            first, last = (
                uses.searchsorted(t - own.start_ns) for t in (repeat.start_ns, repeat.end_ns)
            )
            moved = own.flow_bytes * (last - first) * repeat.times
            flows.append(Flows(*own[:5], moved, np.zeros(1, np.int64)))
    return replace(record, flows=flows, end_ns=in_whole_run(record.end_ns, repeats))
