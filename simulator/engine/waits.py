"""Who waits on whom, when a replay cannot go on."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from schedules.ops import Transfer
from simulator.engine.record import NEVER, RankRecord, Record, Times
from simulator.errors import Problem, ScenarioError

_WAITS_SHOWN = 12


class Wait(NamedTuple):
    """A rank that is stuck in a transfer."""

    job: int
    rank: int
    alike: int  # how many ranks are in the same position, this one included
    op: str
    since_ns: int
    missing: tuple[int, ...]  # peers that are dead or have not posted it; none if it is on a link

    def __str__(self) -> str:
        others = f" (and {self.alike - 1:,} like it)" if self.alike > 1 else ""
        peers = ", ".join(map(str, self.missing[:4])) + (", …" if len(self.missing) > 4 else "")
        on = (
            f"for rank{'s' * (len(self.missing) > 1)} {peers}" if self.missing else "on the network"
        )
        return f"rank {self.rank}{others} waits in {self.op} {on}"


def waits_of(record: Record) -> list[Wait]:
    """Every transfer that was posted and did not end, the longest wait first."""
    postings = [(n, *each) for n, rank in enumerate(record.ranks) for each in _open(record, rank)]
    alive = [posting for posting in postings if record.ranks[posting[0]].died_ns is None]
    present = {(number, (op.role, op.receives)) for number, op, _, _ in alive}
    ranks, waits = record.system.ranks, []
    for number, op, index, since_ns in alive:
        rank = ranks[number]
        channel = rank.channels[op.role, op.receives]
        peer_end = op.role, channel.paired and not op.receives
        missing = [
            ranks[member].rank
            for member in channel.members
            if ranks[member].channels.get(peer_end) is channel and (member, peer_end) not in present
        ]
        step = rank.lowered.instructions[index].step
        name = f"{op.name} of {step}" if step else f"{op.name} (op {index})"
        if op.receives:  # it is posted long before it is needed
            ends_ns = record.program_times(record.ranks[number]).end_ns
            since_ns = int(ends_ns[rank.lowered.on_main].max(initial=since_ns))
        waits.append(Wait(rank.job, rank.rank, rank.count, name, since_ns, tuple(missing)))
    return sorted(waits, key=lambda wait: (wait.since_ns, wait.job, wait.rank, wait.op))


def deadlock_error(record: Record) -> ScenarioError:
    """The error for a replay in which no op could go on."""
    waits = waits_of(record)
    lines = [f"\n  {wait}" for wait in waits[:_WAITS_SHOWN]]
    if len(waits) > _WAITS_SHOWN:
        lines.append(f"\n  and {len(waits) - _WAITS_SHOWN:,} more")
    fix = "issue transfers in the same order on all their ranks, or put them on separate streams"
    return ScenarioError(Problem("", "the op streams deadlock:" + "".join(lines), fix))


def _open(record: Record, rank: RankRecord) -> Iterator[tuple[Transfer, int, int]]:
    """Each unfinished transfer, with its instruction in the program and when it was posted."""
    program, times = rank.representative.lowered, record.program_times(rank)
    for index in _unfinished(times):
        posted_ns = int(times.posted_ns[index])
        if isinstance(op := program.ops[program.op[index]], Transfer):
            yield op, index, posted_ns
        elif rank.block_rows[index] >= 0:
            block, inside = record.block_times(rank, index)
            for inner in _unfinished(inside):
                if isinstance(op := block.ops[block.op[inner]], Transfer):
                    yield op, index, posted_ns + int(inside.posted_ns[inner])


def _unfinished(times: Times) -> list[int]:
    return list(np.flatnonzero((times.posted_ns != NEVER) & (times.end_ns == NEVER)).tolist())
