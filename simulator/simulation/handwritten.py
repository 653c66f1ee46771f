"""Programs written with `simulator.ops`, checked and turned into a workload."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from schedules import ops as plain
from schedules.ops import Compute, Instruction, Program, Transfer, Workload
from simulator.cost.model import CostModel
from simulator.errors import refuse
from simulator.ops import STEP_END, WARMUP_END, Groups, Op
from simulator.simulation.streams import SharedProgram
from simulator.units import MAX_TIME_S, format_bytes, format_time, shown
from topologies.network import Ints

Programs = Iterable[Iterable[Op]] | Mapping[int, Iterable[Op]]
Ops = tuple[Op, ...]
_PAIRED = ("send", "recv")


class Written(NamedTuple):
    """A workload, with the steps that its ops mark."""

    workload: Workload
    steps: int
    warmup_steps: int
    job_costs: CostModel | None  # of the job that the ops came from

    def priced_by(self, costs: CostModel) -> CostModel:
        """The cost model, told of the job's software. The ops' own times are already priced."""
        names = ("gpu", "framework", "constants") if self.job_costs else ()
        return costs.replaced(**{name: getattr(self.job_costs, name) for name in names})

    @property
    def uses_hosts(self) -> bool:
        ops = (each.op for program in self.workload.programs for each in program.instructions)
        return any(isinstance(op, Transfer) and op.kind.endswith("_host") for op in ops)


class _Alike(NamedTuple):
    """Ranks that run the same ops."""

    ops: Ops
    ranks: list[int]
    named: list[Op]  # the transfers that name their ranks, and not a job's groups


def written_workload(programs: Programs, gpus: int) -> Written:
    """The workload that runs these programs. Refuses transfers that cannot meet their peers'."""
    written = _by_rank(programs, gpus)
    everyone = tuple(sorted(written))
    classes = _alike({rank: written.get(rank, ()) for rank in range(max(written) + 1)})
    if sum(op.time_s + (op.launch_s or 0) for each in classes for op in each.ops) > MAX_TIME_S:
        fix = "check the units: a bare number is in seconds"
        raise refuse("programs", f"compute for over {format_time(MAX_TIME_S)}", fix)
    program_of = np.zeros(max(written) + 1, np.int64)
    groups: dict[str, tuple[int, ...]] = {}
    posted: dict[str, dict[int, list[Op]]] = defaultdict(lambda: defaultdict(list))
    roles: dict[tuple[int, Op], str] = {}
    numbers: dict[tuple[bool, tuple[int, ...]], int] = {}
    for index, (_, ranks, named) in enumerate(classes):
        program_of[ranks] = index
        for op in named:
            members, paired = _members(op, ranks, everyone, gpus), op.kind in _PAIRED
            number = numbers.setdefault((paired, members), len(numbers))
            role = roles[index, op] = f"{'pair' if paired else 'group'} {number}"
            groups[role] = members
            for rank in ranks:
                posted[role][rank].append(op)
    _check_orders(groups, posted)
    for role, members in groups.items():
        _check_match(members, posted[role])
    of_jobs = _job_groups(classes, program_of)

    def transfers(index: int) -> Iterator[Transfer]:
        first_members = cache(lambda role: iter(posted[role][groups[role][0]]))
        for op in classes[index].ops:
            if isinstance(op.ranks, Groups):
                yield _transfer(op, op.ranks.name, op)
            elif op.is_transfer:
                yield _transfer(op, roles[index, op], next(first_members(roles[index, op])))

    built = tuple(_program(each, transfers(index)) for index, each in enumerate(classes))
    arrays = {role: np.array([members]) for role, members in groups.items()}
    arrays |= {each.name: each.rows for each in of_jobs}
    pipelined = any(op.axis == "pp" and op.is_from_job for each in classes for op in each.ops)
    costs = of_jobs[0].costs if of_jobs else None
    return Written(Workload(built, program_of, arrays, pipelined), *_steps(classes), costs)


def _by_rank(programs: Any, gpus: int) -> dict[int, Ops]:
    fix = "give a list of ops for each rank, made with simulator.ops"
    if isinstance(programs, Iterator):
        programs = list(programs)
    if not isinstance(programs, Mapping | list | tuple) or not programs:
        raise refuse("programs", f"expected programs, not {shown(programs)}", fix)
    written: dict[int, Ops] = {}
    checked: dict[Ops, Ops] = {}
    for rank, program in programs.items() if isinstance(programs, Mapping) else enumerate(programs):
        if rank not in range(gpus):
            raise refuse("programs", f"there is no GPU for rank {rank!r}", f"use 0 to {gpus - 1}")
        if isinstance(program, SharedProgram) and not program.is_changed:
            written[int(rank)] = program.shared()
            continue
        ops: tuple[Any, ...] = tuple(program) if isinstance(program, Iterable) else (None,)
        if set(map(type, ops)) - {Op}:
            raise refuse(f"rank {rank}", "its program is not a list of ops", fix)
        written[int(rank)] = checked.setdefault(ops, ops)
    return written


def _alike(written: Mapping[int, Ops]) -> list[_Alike]:
    """A job's ranks go on sharing a program, so that they fold, unless it names a rank's peer."""
    sharing: dict[int, list[int]] = defaultdict(list)
    for rank, ops in written.items():
        sharing[id(ops)].append(rank)
    classes = []
    for ranks in sharing.values():
        ops = written[ranks[0]]
        named = [op for op in ops if op.is_transfer and not isinstance(op.ranks, Groups)]
        folds = any(op.is_from_job for op in ops) and not any(op.kind in _PAIRED for op in named)
        classes += [_Alike(ops, own, named) for own in ([ranks] if folds else [[r] for r in ranks])]
    return sorted(classes, key=lambda each: each.ranks[0])


def _steps(classes: Sequence[_Alike]) -> tuple[int, int]:
    """The measured steps and the warm-up steps."""
    marks = {
        tuple(op.kind for op in each.ops if op.kind in (STEP_END, WARMUP_END))
        for each in classes
        if each.ops
    }
    if len(marks) > 1:
        raise refuse("programs", "mark different steps", "keep every rank's ends of steps")
    kinds = marks.pop() if marks else ()
    return kinds.count(STEP_END) or 1, kinds.count(WARMUP_END)


def _program(alike: _Alike, transfers: Iterator[Transfer]) -> Program:
    instructions: list[Instruction] = []
    places: dict[Op, int] = {}
    present = {op.original or op for op in alike.ops}
    equal: dict[object, plain.Op] = {}  # the engine prices and routes each distinct op once

    def needs(op: Op) -> tuple[int, ...]:
        """What waited for a job's op that is gone now waits for what that op waited for."""
        found: dict[int, None] = {}
        pending, seen = list(op.after[::-1]), set()
        while pending:
            need = pending.pop()
            if (place := places.get(need, places.get(need.original or need))) is not None:
                found[place] = None
            elif not need.is_from_job or (need.original or need) in present:
                cause = f"{op.name} comes after an op that is not earlier in this program"
                raise refuse(
                    f"rank {alike.ranks[0]}", cause, "name only the same rank's earlier ops"
                )
            elif need not in seen:
                seen.add(need)
                pending += need.after
        return tuple(found)

    for op in alike.ops:
        common: dict[str, Any] = {"takes": op.takes, "frees": op.frees, "syncs_host": op.syncs_host}
        made: plain.Op
        if op.is_transfer or op.transfer:
            made = replace(next(transfers), **common)
        elif op.kind == "compute":
            made = Compute(name=op.name, time_s=op.time_s, purpose=op.purpose, **common)
        else:
            made = plain.Op(name=op.name, stream=op.stream, **common)
        made = equal.setdefault(tuple(vars(made).values()), made)
        instructions.append(Instruction(made, needs(op), op.action))
        places[op] = places[op.original or op] = len(instructions) - 1
    ends = (n for n, op in enumerate(alike.ops, 1) if op.kind in (STEP_END, WARMUP_END))
    has_host = any(op.launch_s is not None for op in alike.ops)
    launch_s = tuple(op.launch_s for op in alike.ops) if has_host else ()
    return Program(tuple(instructions), step_ends=tuple(ends), launch_s=launch_s)


def _job_groups(classes: Sequence[_Alike], program_of: Ints) -> list[Groups]:
    """The groups of the roles that a job's ops use, once their members are seen to match."""
    posted: dict[Groups, dict[int, list[Op]]] = defaultdict(lambda: defaultdict(list))
    for index, each in enumerate(classes):
        for op in each.ops:
            if isinstance(op.ranks, Groups):
                posted[op.ranks][index].append(op)
    found: dict[str, Groups] = {}
    for groups, own in posted.items():
        fix = "keep each rank's ops on that rank, and take them all from one call of programs"
        if groups.name in found or groups.rows.max() >= len(program_of):
            raise refuse("programs", f"do not have the ranks of {groups!r}", fix)
        found[groups.name] = groups
        for index, ops in own.items():
            for receives in {op.kind == "recv" for op in ops}:
                for rank in set(classes[index].ranks) - groups.places[receives].keys():
                    raise refuse(f"rank {rank}", f"is in none of {groups!r}", fix)
        is_pair = next(iter(own.values()))[0].kind in _PAIRED
        for row in np.unique(program_of[groups.rows], axis=0, return_index=True)[1]:
            members = tuple(groups.rows[row].tolist())
            ops_of = {rank: own.get(int(program_of[rank]), []) for rank in members}
            for rank, kind in zip(members, _PAIRED) if is_pair else ():
                ops_of[rank] = [op for op in ops_of[rank] if op.kind == kind]
            _check_match(members, ops_of, sizes=False)
    return list(found.values())


def _members(op: Op, ranks: list[int], everyone: tuple[int, ...], gpus: int) -> tuple[int, ...]:
    members = op.ranks if isinstance(op.ranks, tuple) else everyone
    rank = min(set(ranks).difference(members), default=ranks[0])  # one that is left out, if any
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


def _check_match(
    members: tuple[int, ...], posted: Mapping[int, list[Op]], sizes: bool = True
) -> None:
    """A mismatch hangs or corrupts a real run. A job's uneven data makes `sizes` differ."""
    longest = max(members, key=lambda rank: len(posted[rank]))
    for rank in {id(posted[rank]): rank for rank in members}.values():
        for number, op in enumerate(posted[longest]):
            if number >= len(posted[rank]):
                cause = (
                    f"the op streams deadlock: rank {longest} waits in {op.name}"
                    f" for rank {rank}, which never posts it"
                )
                raise refuse("", cause, f"add the matching op to rank {rank}")
            other = posted[rank][number]
            differs = op.kind != other.kind or (sizes and op.size_bytes != other.size_bytes)
            if differs and op.kind not in _PAIRED:
                cause = (
                    f"posts {other.kind} of {format_bytes(other.size_bytes)} where rank {longest}"
                    f" posts {op.kind} of {format_bytes(op.size_bytes)}"
                )
                raise refuse(f"rank {rank}", cause, "issue the same collectives in the same order")


def _transfer(op: Op, role: str, first: Op) -> Transfer:
    """`first` is the first member's op: for a receive, the send that it meets."""
    if op.transfer and op.kind == "compute":  # the engine's GPU computes on only one stream
        return replace(op.transfer, name=op.name, delay_s=op.time_s)
    fields: dict[str, Any] = {
        "name": op.name,
        "stream": op.stream,
        "kind": "send_recv" if op.kind in _PAIRED else op.kind,
        "size_bytes": first.size_bytes,
        "role": role,
        "axis": first.axis,
        "receives": op.kind == "recv",
    }
    return replace(op.transfer, **fields) if op.transfer else Transfer(**fields)
