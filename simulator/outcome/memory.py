"""A rank's memory over time, from what its ops take and free."""

from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from schedules.ops import NOTHING, Memory, Program
from simulator.engine.lower import BLOCK, check_bytes
from simulator.outcome.runs import Runs, SortedLists, after_zero, joined, picked, whole_run
from simulator.outcome.timeline import Timeline
from topologies.network import Ints


class MemoryCurve(NamedTuple):
    """A rank's memory as steps over time."""

    time_ns: Ints
    held_bytes: Ints  # from each time on, a column for each category

    @property
    def peak_index(self) -> int:
        return int(self.held_bytes.sum(axis=1).argmax())

    @property
    def peak(self) -> Memory:
        return Memory(*self.held_bytes[self.peak_index].tolist())


def memory_curve(timeline: Timeline, resident: Memory) -> MemoryCurve:
    """What the rank holds after each op that takes or frees memory."""
    events = _events(whole_run(timeline))
    held = events.changes[events.change[0]].cumsum(axis=0) + np.array(resident, np.int64)
    return MemoryCurve(events.time_ns[0], held)


def phase_peaks(timeline: Timeline, program: Program) -> dict[str, int]:
    """The most that a rank holds in each named phase that takes or frees any memory."""
    events = _events(whole_run(timeline))
    held = events.changes.sum(axis=1)[events.change[0]].cumsum()[1:] + sum(program.resident)
    instruction, peaks = timeline.outer[events.instruction[0, 1:]], dict[str, int]()
    for name, _, _, ops in program.phases:
        if len(own := held[(ops.start <= instruction) & (instruction < ops.stop)]):
            peaks[name] = max(int(own.max()), peaks.get(name, 0))
    return peaks


class _Events(NamedTuple):
    """A row for each run, in order of time. The first event changes nothing."""

    changes: Ints  # the distinct ones, in bytes by category
    change: Ints  # an index into them
    time_ns: Ints
    instruction: Ints


def _events(runs: Runs) -> _Events:
    """Each op is two events, and a block one. Those of an instant keep the program's order."""
    changes = np.stack([runs.takes, -runs.frees], axis=1).reshape(-1, len(Memory._fields))
    counts, is_block = changes.any(axis=1).reshape(-1, 2)[runs.op], runs.kind == BLOCK
    counts[is_block] = True, False
    index, is_end = np.nonzero(counts)
    change = np.append(0, (1 + 2 * runs.op[index] + is_end) * ~is_block[index])
    posted_ns, _, end_ns = runs.times
    time_ns = after_zero(np.where(is_end, end_ns[:, index], posted_ns[:, index]))
    order = time_ns.argsort(kind="stable")
    changes = np.vstack([NOTHING, changes])
    return _Events(changes, change[order], picked(time_ns, order), np.append(-1, index)[order])


class Peaks:
    """Finds the peak of `memory_curve` without expanding a rank's blocks.

    The events of each run of a block are summed up once. Those outside blocks then cut these sums
    into pieces, and the peak is the highest point of any piece.
    """

    def __init__(self, blocks: Sequence[Runs]) -> None:
        nothing = np.zeros((1, 1), np.int64)
        events = [_Events(np.array([NOTHING]), nothing, nothing, nothing), *map(_events, blocks)]
        firsts = accumulate((len(each.changes) for each in events), initial=0)
        self._lists = SortedLists([each.time_ns for each in events])
        self._changes = np.vstack([each.changes for each in events])
        self._change = joined([each.change + first for each, first in zip(events, firsts)])
        held = [each.changes.sum(axis=1)[each.change].cumsum(axis=1) for each in events]
        self._held = joined([*held, nothing])
        left = [each.changes[each.change[0]].sum(axis=0) for each in events]
        self._left = np.repeat(left, [len(each.change) for each in events], axis=0)

    def of(self, runs: Runs, resident: Memory) -> list[Memory]:
        """The peak of each run."""
        changes, change, time_ns, index = _events(runs)
        inner = picked(after_zero(runs.inner), index + 1)
        # For each event: the last block that has begun, and its last event that comes earlier.
        begun = np.maximum.accumulate((inner > 0) * np.arange(inner.shape[1]), axis=1)
        row, since_ns = picked(inner, begun), time_ns - picked(time_ns, begun)
        first = self._lists.last_by(row, since_ns - (picked(index, begun) >= index))
        last = self._lists.last[row]
        left = self._held[last] * (inner > 0)
        base = (changes.sum(axis=1)[change] + left).cumsum(axis=1) - self._held[last]
        last[:, :-1] = np.where(inner[:, 1:] > 0, last[:, :-1], first[:, 1:])
        peaks = []
        for run, top in enumerate((base + self._highest(first, last)).argmax(axis=1).tolist()):
            own, piece = row[run, top], slice(first[run, top], last[run, top] + 1)
            inside = self._change[
                self._lists.first[own] : piece.start + self._held[piece].argmax() + 1
            ]
            held = np.bincount(change[run, : top + 1], minlength=len(changes)) @ changes
            held += self._left[inner[run, : begun[run, top]]].sum(axis=0)
            peaks.append(
                resident.plus(Memory(*(held + self._changes[inside].sum(axis=0)).tolist()))
            )
            check_bytes(max(peaks[-1]))
        return peaks

    def _highest(self, first: Ints, last: Ints) -> Ints:
        """The most that is held from each first place to each last."""
        highest: Ints = self._held[first]
        longer = np.flatnonzero(last > first)
        # `reduceat` also reads the gaps between ranges, unless they come in falling order.
        longer = longer[first.ravel()[longer].argsort()[::-1]]
        if len(longer):
            bounds = np.stack([first.ravel()[longer], last.ravel()[longer] + 1], axis=1).ravel()
            held = self._held[: bounds.max() + 1]
            highest.flat[longer] = np.maximum.reduceat(held, bounds)[::2]
        return highest
