"""The times of many runs of one program or block, and searches in lists of uneven length."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import NamedTuple

import numpy as np

from schedules.ops import Compute, Transfer
from simulator.engine.lower import Lowered
from simulator.engine.record import Record, Times
from simulator.outcome.timeline import Timeline
from topologies.network import Ints

_FEW_TIMES = 2**12  # beyond which a table is as quickly read by itself, and is not copied


class Runs(NamedTuple):
    """A column for each instruction, and in the times and `inner` a row for each run."""

    kind: Ints
    activity: Ints
    op: Ints  # an index into `takes` and `frees`
    takes: Ints  # bytes, with a column for each category
    frees: Ints
    times: Times
    inner: Ints  # the number of a block's run among those of all blocks; 0 for any other op


def runs_of(lowered: Lowered, times: Times, inner: Ints | None = None) -> Runs:
    """Make `Runs` from rows of a record."""
    takes, frees, _ = lowered.memory
    inner = np.zeros_like(times.end_ns) if inner is None else inner
    return Runs(lowered.kind, lowered.activity, lowered.op, takes, frees, times, inner)


def alike(
    record: Record, blocks: Iterable[Lowered], key: Callable[[Lowered], Hashable]
) -> list[list[Lowered]]:
    """The blocks in groups with one key, whose runs can be read as the rows of one table."""
    groups = defaultdict(list)
    for block in blocks:
        groups[key(block) if record.times[block].end_ns.size < _FEW_TIMES else block].append(block)
    return list(groups.values())


def form_of(block: Lowered) -> Hashable:
    """What a block keeps from one shape of microbatch to another: all but its times and sizes."""
    waits = (
        op.across_stages if isinstance(op, Transfer) else isinstance(op, Compute) and op.awaited
        for op in block.ops
    )
    columns = block.op, block.kind, block.on_main, block.activity, block.need_starts, block.needs
    return *map(bool, waits), *(each.tobytes() for each in columns)


def stacked(record: Record, blocks: Sequence[Lowered]) -> Times:
    """The runs of these blocks, one block's after another's."""
    tables = [record.times[block] for block in blocks]
    return Times(*map(np.concatenate, zip(*tables))) if tables[1:] else tables[0]


def whole_run(timeline: Timeline) -> Runs:
    """One run with no blocks, from a rank's timeline."""
    takes, frees, _ = timeline.expansion.memory
    times = Times(timeline.posted_ns[None], timeline.start_ns[None], timeline.end_ns[None])
    activity, inner = timeline.expansion.activity[timeline.op], np.zeros_like(times.end_ns)
    return Runs(timeline.kind, activity, timeline.op, takes, frees, times, inner)


class SortedLists:
    """The rows of several tables of times, numbered through. Each is sorted, and starts with 0."""

    def __init__(self, tables: list[Ints]) -> None:
        self.time_ns = joined(tables)
        sizes = np.repeat([t.shape[1] for t in tables], [len(t) for t in tables])
        self.last: Ints = sizes.cumsum() - 1
        self.first: Ints = self.last + 1 - sizes

    def last_by(self, row: Ints, time_ns: Ints) -> Ints:
        """The place of each row's last entry up to each time, or else of its first."""
        place, last = self.first[row], self.last[row]
        for bit in reversed(range(int((last - place).max(initial=0)).bit_length())):
            further = np.minimum(place + (1 << bit), last)
            place += (further - place) * (self.time_ns[further] <= time_ns)
        return place


def joined(tables: list[Ints]) -> Ints:
    """All the entries of these tables, in the places that `SortedLists` gives them."""
    return np.concatenate([table.ravel() for table in tables])


def after_zero(table: Ints) -> Ints:
    """The table with a column of zeros in front."""
    return np.concatenate([np.zeros((len(table), 1), table.dtype), table], axis=1)


def picked(table: Ints, columns: Ints) -> Ints:
    """These columns of each row: `np.take_along_axis`, but quicker."""
    places: Ints = columns + table.shape[1] * np.arange(len(table))[:, None]
    return table.take(places)
