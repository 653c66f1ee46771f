"""What each rank sends, hides, recomputes and holds. Ranks are read a program at a time."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence
from functools import cache
from itertools import accumulate, chain
from typing import NamedTuple

import numpy as np

from schedules.ops import AXES, Compute, Memory, Op, Transfer
from simulator.engine.fold.traffic import plan_of
from simulator.engine.lower import TRANSFER, Endpoint, Lowered, check_bytes
from simulator.engine.record import RankRecord, Record, Times
from simulator.engine.steady import Repeat
from simulator.engine.system import Channel
from simulator.outcome.memory import Peaks
from simulator.outcome.overlap import Overlaps
from simulator.outcome.runs import Runs, alike, form_of, runs_of, stacked, whole_run
from simulator.outcome.timeline import Expansion, Timeline, timeline_of

_TIMES_AT_ONCE = 2**16  # the working arrays then stay in the processor's cache


class Usage(NamedTuple):
    """The figures that come from all of a rank's ops."""

    sent_bytes: dict[str, float]
    overlap: dict[str, list[int]]  # the time with traffic in flight, and the part that is hidden
    recompute_flops: float
    peak: Memory
    # The measured uses of each transfer and recomputation. An op's id, unlike the op itself, is
    # still the same when a copy of the process sends it back.
    counts: Mapping[int, int]


class _Batch(NamedTuple):
    numbers: list[int]  # of its ranks
    runs: Runs
    first: int  # the first instruction of `runs` that is measured
    counts: dict[Op, int]  # of the ops that are measured


def usages(
    record: Record, ranks: Sequence[RankRecord], firsts: Sequence[int]
) -> Iterator[tuple[int, Usage]]:
    """Each rank's number and usage, which counts from its instruction in `firsts`."""
    programs = dict.fromkeys(rank.representative.lowered for rank in ranks if rank.finished)
    forms = alike(record, dict.fromkeys(b for program in programs for b in program.blocks), form_of)
    by_sizes = [alike(record, form, _sizes_of) for form in forms]
    forms, groups = [list(chain(*each)) for each in by_sizes], list(chain(*by_sizes))
    blocks = list(chain(*forms))
    sizes = (len(record.times[block].end_ns) for block in blocks)
    first_run = dict(zip(blocks, accumulate(sizes, initial=1)))
    overlaps = Overlaps([runs_of(each[0], stacked(record, each)) for each in forms])
    peaks = Peaks([runs_of(each[0], stacked(record, each)) for each in groups])
    for numbers, runs, first, counts in _batches(record, ranks, firsts, first_run):
        resident = ranks[numbers[0]].representative.program.resident
        check_bytes(max(resident))
        recompute_flops = _recompute_flops(counts)
        by_id = {id(op): count for op, count in counts.items()}
        known: dict[object, dict[str, float]] = {}
        for number, overlap, peak in zip(
            numbers, overlaps.of(runs, first).tolist(), peaks.of(runs, resident)
        ):
            channels = ranks[number].representative.channels
            if (key := tuple(channel.topology for channel in channels.values())) not in known:
                known[key] = _sent_bytes(counts, channels)
            yield number, Usage(known[key], dict(zip(AXES, overlap)), recompute_flops, peak, by_id)


def with_repeat(usage: Usage, timeline: Timeline, rank: RankRecord, repeat: Repeat) -> Usage:
    """A rank's usage if a span of its timeline ran more often, which leaves its peak as it is."""
    near = np.flatnonzero(
        (timeline.end_ns >= repeat.start_ns) & (timeline.start_ns < repeat.end_ns)
    )
    op, start_ns, end_ns = timeline.op[near], timeline.start_ns[near], timeline.end_ns[near]
    begun = _op_counts(timeline.ops, op[start_ns >= repeat.start_ns])
    ops = {id(each): each for each in timeline.ops}
    counts = Counter({ops[key]: count for key, count in usage.counts.items()})
    counts.update({each: count * repeat.times for each, count in begun.items()})
    start_ns, end_ns = np.clip([start_ns, end_ns], repeat.start_ns, repeat.end_ns)
    span = Timeline(timeline.expansion, near, op, timeline.outer[near], start_ns, start_ns, end_ns)
    overlap_ns = Overlaps([]).of(whole_run(span), 0)[0] * repeat.times
    overlap_ns += [usage.overlap[axis] for axis in AXES]
    return Usage(
        _sent_bytes(counts, rank.representative.channels),
        dict(zip(AXES, overlap_ns.tolist())),
        _recompute_flops(counts),
        usage.peak,
        {id(each): count for each, count in counts.items()},
    )


def _recompute_flops(counts: Mapping[Op, int]) -> float:
    redone = ((op, count) for op, count in counts.items() if isinstance(op, Compute))
    return float(sum(count * sum(kernel.flops for kernel in op.kernels) for op, count in redone))


def _sent_bytes(counts: Mapping[Op, int], channels: Mapping[Endpoint, Channel]) -> dict[str, float]:
    sent_bytes = dict.fromkeys(AXES, 0.0)
    for op, count in counts.items():
        if isinstance(op, Transfer) and not op.receives:
            sent_bytes[op.axis] += count * plan_of(op, channels[op.role, False].topology).sent_bytes
    return sent_bytes


def _sizes_of(block: Lowered) -> Hashable:
    return (*((op.takes, op.frees, getattr(op, "workspace_bytes", 0)) for op in block.ops),)


def _batches(
    record: Record,
    ranks: Sequence[RankRecord],
    firsts: Sequence[int],
    first_run: dict[Lowered, int],
) -> Iterator[_Batch]:
    sharing: dict[tuple[Lowered, int, bool], list[int]] = defaultdict(list)
    for number, (rank, first) in enumerate(zip(ranks, firsts)):
        sharing[rank.representative.lowered, first, rank.finished].append(number)
    of_block = cache(lambda block: _op_counts(block.ops, block.op))
    axes_of = cache(lambda block: {op.axis for op in block.ops if isinstance(op, Transfer)})
    for (program, first, finished), numbers in sharing.items():
        beside = program.op[(program.kind == TRANSFER) & ~program.on_main]
        axes = {op.axis for op in _op_counts(program.ops, beside) if isinstance(op, Transfer)}
        if not finished or any(axes & axes_of(block) for block in program.blocks):
            # Its blocks were cut short, or their traffic may overlap more on the same axis.
            expansion = Expansion(program)
            for number in numbers:
                timeline = timeline_of(record, ranks[number], expansion)
                entry = int(timeline.outer.searchsorted(first))
                measured = _op_counts(timeline.ops, timeline.op[entry:])
                yield _Batch([number], whole_run(timeline), entry, measured)
            continue
        counts = Counter(_op_counts(program.ops, program.op[first:]))
        for block, uses in zip(program.blocks, np.bincount(program.block[first:] + 1)[1:].tolist()):
            for op, count in of_block(block).items():
                counts[op] += uses * count
        # An op that is no block has -1 for its block and its row, and so gets run 0.
        first_runs = np.array([*map(first_run.get, program.blocks), 1])[program.block]
        size = max(1, _TIMES_AT_ONCE // max(len(program), 1))
        for batch in (numbers[n : n + size] for n in range(0, len(numbers), size)):
            rows = [ranks[number].row for number in batch]
            times = Times(*(table[rows] for table in record.times[program]))
            inner = first_runs + np.array([ranks[number].block_rows for number in batch])
            yield _Batch(batch, runs_of(program, times, inner), first, counts)


def _op_counts(ops: Sequence[Op], used: np.ndarray) -> dict[Op, int]:
    """The number of uses of each transfer, and of each op that recomputes."""
    return {
        op: count
        for op, count in zip(ops, np.bincount(used).tolist())
        if count
        and (op.purpose == "recompute" if isinstance(op, Compute) else isinstance(op, Transfer))
    }
