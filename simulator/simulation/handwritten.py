"""Programs written with `simulator.ops`, checked and turned into a workload."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from schedules.ops import Compute, Instruction, Program, Transfer, Workload
from simulator.errors import refuse
from simulator.ops import Op
from simulator.units import MAX_TIME_S, format_bytes, format_time, shown

Programs = Iterable[Iterable[Op]] | Mapping[int, Iterable[Op]]


def workload_of(programs: Programs, gpus: int) -> Workload:
    """The workload that runs these programs. Refuses transfers that cannot meet their peers'."""
    written = _by_rank(programs, gpus)
    everyone = tuple(sorted(written))
    groups: dict[str, tuple[int, ...]] = {}
    posted: dict[str, dict[int, list[Op]]] = defaultdict(lambda: defaultdict(list))
    roles: dict[tuple[int, Op], str] = {}
    numbers: dict[tuple[bool, tuple[int, ...]], int] = {}
    for rank, program in written.items():
        for op in program:
            if op.kind != "compute":
                members = _members(op, rank, everyone, gpus)
                paired = op.kind in ("send", "recv")
                number = numbers.setdefault((paired, members), len(numbers))
                role = roles[rank, op] = f"{'pair' if paired else 'group'} {number}"
                groups[role] = members
                posted[role][rank].append(op)
    _check_orders(groups, posted)
    for role, members in groups.items():
        _check_match(members, posted[role])

    built = []
    for rank in range(max(written) + 1):
        instructions: list[Instruction] = []
        place: dict[Op, int] = {}
        senders = {
            role: iter(posted[role][members[0]])
            for role, members in groups.items()
            if rank in members
        }
        for op in written.get(rank, ()):
            if not all(need in place for need in op.after):
                cause = f"{op.name} comes after an op that is not earlier in this program"
                raise refuse(f"rank {rank}", cause, "name only the same rank's earlier ops")
            after = tuple(dict.fromkeys(place[need] for need in op.after))
            place[op] = len(instructions)
            if op.kind == "compute":
                instructions.append(Instruction(Compute(name=op.name, time_s=op.amount), after))
            else:
                role = roles[rank, op]
                instructions.append(Instruction(_transfer(op, role, next(senders[role])), after))
        built.append(Program(tuple(instructions)))
    arrays = {role: np.array([members]) for role, members in groups.items()}
    return Workload(tuple(built), np.arange(len(built)), arrays)


def _by_rank(programs: Any, gpus: int) -> dict[int, list[Op]]:
    fix = "give a list of ops for each rank, made with simulator.ops"
    if isinstance(programs, Iterator):
        programs = list(programs)
    if not isinstance(programs, Mapping | list | tuple) or not programs:
        raise refuse("programs", f"expected programs, not {shown(programs)}", fix)
    written: dict[int, list[Any]] = {}
    for rank, program in programs.items() if isinstance(programs, Mapping) else enumerate(programs):
        if rank not in range(gpus):
            raise refuse("programs", f"there is no GPU for rank {rank!r}", f"use 0 to {gpus - 1}")
        written[int(rank)] = ops = list(program) if isinstance(program, Iterable) else [None]
        if not all(isinstance(op, Op) for op in ops):
            raise refuse(f"rank {rank}", "its program is not a list of ops", fix)
    computes = (op for ops in written.values() for op in ops if op.kind == "compute")
    if sum(op.amount for op in computes) > MAX_TIME_S:
        fix = "check the units: a bare number is in seconds"
        raise refuse("programs", f"compute for over {format_time(MAX_TIME_S)}", fix)
    return written


def _members(op: Op, rank: int, everyone: tuple[int, ...], gpus: int) -> tuple[int, ...]:
    members = everyone if op.ranks is None else op.ranks
    members = {"send": (rank, *members), "recv": (*members, rank)}.get(op.kind, members)
    if op.ranks is not None and (
        rank not in members
        or len(set(members)) < len(members)
        or not all(0 <= m < gpus for m in members)
    ):
        fix = f"name distinct ranks from 0 to {gpus - 1}; a collective includes its own"
        raise refuse(f"rank {rank}", f"{op.name} is among ranks {shown(members)}", fix)
    return members


def _check_orders(
    groups: Mapping[str, tuple[int, ...]], posted: Mapping[str, Mapping[int, list[Op]]]
) -> None:
    """The order of a group is its ring and its root, so [0, 1] does not meet [1, 0]."""
    unmet: dict[frozenset[int], tuple[int, ...]] = {}
    for role, members in groups.items():
        if role.startswith("group") and len(posted[role]) < len(members):
            other = unmet.setdefault(frozenset(members), members)
            if other != members:
                cause = f"one group is given as {shown(other)} and as {shown(members)}"
                raise refuse("programs", cause, "list its ranks in the same order on every rank")


def _check_match(members: tuple[int, ...], posted: Mapping[int, list[Op]]) -> None:
    """A mismatch hangs or corrupts a real run."""
    longest = max(members, key=lambda rank: len(posted[rank]))
    for rank in members:
        for number, op in enumerate(posted[longest]):
            if number >= len(posted[rank]):
                cause = (
                    f"the op streams deadlock: rank {longest} waits in {op.name}"
                    f" for rank {rank}, which never posts it"
                )
                raise refuse("", cause, f"add the matching op to rank {rank}")
            other = posted[rank][number]
            differs = (op.kind, op.amount) != (other.kind, other.amount)
            if differs and op.kind not in ("send", "recv"):
                cause = (
                    f"posts {other.kind} of {format_bytes(other.amount)} where rank {longest}"
                    f" posts {op.kind} of {format_bytes(op.amount)}"
                )
                raise refuse(f"rank {rank}", cause, "issue the same collectives in the same order")


def _transfer(op: Op, role: str, first: Op) -> Transfer:
    """`first` is the first member's op: for a receive, the send that it meets."""
    return Transfer(
        name=op.name,
        stream=op.stream,
        kind="send_recv" if first.kind == "send" else op.kind,
        size_bytes=first.amount,
        role=role,
        axis=first.axis,
        receives=op.kind == "recv",
    )
