"""Every transfer that the jobs will make, routed, before anything is folded.

A *channel* is one group in one role. A *flow set* is a channel's flows under one traffic pattern.
"""

from collections import defaultdict
from collections.abc import Sequence
from functools import cache, lru_cache
from typing import NamedTuple

import numpy as np

from schedules.ops import Block, Program, Transfer
from simulator.engine.fold.pauses import held_loads
from simulator.engine.inputs import Placed
from simulator.errors import refuse
from topologies.collectives import plans
from topologies.collectives.groups import GroupTopology, topologies_of
from topologies.collectives.patterns import AllToAll, HostCopy, Pattern
from topologies.network import Floats, Ints, TooLargeError
from topologies.routing.all_to_all import route_exchange
from topologies.routing.detours import MINIMAL
from topologies.routing.router import Router
from topologies.sparse import Sparse, stack

_FLOWS_AT_ONCE = 2**17  # keeps routing's arrays small, and so in the cache

_plan = lru_cache(4096)(plans.plan)  # thousands of channels may have one topology


class Role(NamedTuple):
    """Channels of one job that have the same name and topology."""

    job: int
    name: str
    topology: GroupTopology
    paired: bool  # its members are a sender and a receiver
    members: Ints  # a row of ranks for each channel, counting on from job to job


class Traffic(NamedTuple):
    """Every channel and flow set of the jobs, with their routes."""

    roles: list[Role]  # channels are numbered through these in turn
    patterns: list[Pattern]
    flow_set_channel: Ints
    flow_set_pattern: Ints
    flow_set_latency_s: Floats  # on the wires, along its longest chain of flows
    segments: list[Sparse]  # flows, as flow sets by route segments, in parts too large to join


def plan_of(op: Transfer, topology: GroupTopology) -> plans.CollectivePlan:
    """The algorithm and phases of a transfer in a group with this topology."""
    exchange = AllToAll(*op.exchange) if op.exchange else None
    return _plan(op.kind, op.size_bytes / op.times, topology, exchange).repeated(op.times)


def route_traffic(router: Router, jobs: Sequence[Placed]) -> Traffic:
    """Finds the channels that the jobs use, and routes each of their flow sets."""
    roles: list[Role] = []
    patterns: dict[Pattern, int] = {}
    flow_sets: list[Sparse] = []  # channel, pattern, and the bytes of its longest send
    # Flow sets and their GPUs. All sends are routed together, as each may have a role of its own.
    any_pair: GroupTopology | None = None
    batches: dict[tuple[Pattern, GroupTopology], list[tuple[Ints, Ints]]] = defaultdict(list)
    ranks = channels = flow_set_count = 0
    for job_number, job in enumerate(jobs):
        program_of = job.workload.program_of
        for name, users in _uses(job.workload.programs).items():
            groups, paired = job.workload.groups[name], next(iter(users)).kind == "send_recv"
            groups = groups[np.isin(program_of[groups[:, 0]], list(set().union(*users.values())))]
            topologies, topology_of = topologies_of(router, job.gpus[groups])
            send_bytes = paired * max(op.size_bytes for op in users)
            for index, topology in enumerate(topologies):
                members = groups[topology_of == index]
                routed_as = (any_pair := any_pair or topology) if paired else topology
                for pattern, programs in _patterns(users, topology).items():
                    senders = program_of[members[:, :1] if paired else members]
                    rows = np.flatnonzero(np.isin(senders, list(programs)).any(axis=1))
                    numbers = flow_set_count + np.arange(len(rows))
                    batches[pattern, routed_as].append((numbers, job.gpus[members[rows]]))
                    number = np.full(len(rows), patterns.setdefault(pattern, len(patterns)))
                    flow_sets.append(
                        Sparse(rows + channels, number, np.full(len(rows), send_bytes))
                    )
                    flow_set_count += len(rows)
                roles.append(Role(job_number, name, topology, paired, members + ranks))
                channels += len(members)
        ranks += len(job.gpus)

    channel, pattern_of, sizes_bytes = stack(flow_sets)
    latency_s, ends = np.zeros(flow_set_count), np.zeros((2, flow_set_count), np.int64)
    segments: list[Sparse] = []
    for (pattern, topology), batch in batches.items():
        numbers, gpus = map(np.concatenate, zip(*batch))
        parts, latency_s[numbers] = route_pattern(router, pattern, topology, gpus)
        for part in parts:
            part.row[:] = numbers[part.row]
        segments += parts
        ends[:, numbers] = gpus[:, 0], gpus[:, -1]
    if router.routing.pauses:
        sends = Sparse(ends[0], ends[1], sizes_bytes)
        segments.append(held_loads(router, stack(segments), sends))
    return Traffic(roles, list(patterns), channel, pattern_of, np.round(latency_s, 13), segments)


def route_pattern(
    router: Router, pattern: Pattern, topology: GroupTopology, gpus: Ints
) -> tuple[list[Sparse], Floats]:
    """Groups (rows of `gpus`) by route segments, in parts, and each one's wire latency a pass."""
    if isinstance(pattern, HostCopy):
        used = router.route_host(gpus[:, 0], pattern.to_host)
        return [used], router.latency_s(used, len(gpus))
    if isinstance(pattern, AllToAll) and topology.size > _most_paired(router, pattern, topology):
        return _route_exchanges(router, pattern, gpus)
    flows = pattern.flows(topology)
    detours = MINIMAL
    if router.can_detour:
        ends = gpus[:, flows.row].ravel(), gpus[:, flows.column].ravel()
        detours = router.detours(*ends, np.tile(flows.value, len(gpus)))
    parts, chains_s = [], [np.zeros(0)]
    batch = max(1, _FLOWS_AT_ONCE // max(len(flows.row), 1))
    for first in range(0, len(gpus), batch):
        some = gpus[first : first + batch]
        used = router.route(some[:, flows.row].ravel(), some[:, flows.column].ravel(), detours)
        group = np.arange(first, first + len(some)).repeat(len(flows.row))[used.row]
        part = Sparse(group, used.column, used.value * np.tile(flows.value, len(some))[used.row])
        parts.append(part.summed())
        flows_s = router.latency_s(used, len(some) * len(flows.row)).reshape(len(some), -1)
        chains_s.append(pattern.chain_s(topology, flows, flows_s))
    return parts, np.concatenate(chains_s)


def _most_paired(router: Router, pattern: AllToAll, topology: GroupTopology) -> int:
    """The largest all-to-all to route pair by pair. Groups can then share their searches."""
    if pattern.limit:
        return 2048  # merged flows are not a product of sums
    if topology.periods:
        return 16  # every pair of chips would need a search of its own
    return 256 if router.routing.kind == "ecmp" else 128


def _route_exchanges(router: Router, pattern: AllToAll, gpus: Ints) -> tuple[list[Sparse], Floats]:
    size = gpus.shape[1]
    weights = np.ones(size), pattern.loads(size)
    sends, takes = weights[::-1] if pattern.reverse else weights
    try:
        if pattern.limit:
            raise TooLargeError("its flows are merged pair by pair")
        parts = [route_exchange(router, group, sends, takes) for group in gpus]
    except TooLargeError as error:
        cause = f"an all-to-all among {size:,} GPUs is too large to route here: {error}"
        raise refuse("", cause, "use fewer GPUs in the group") from None
    segments = stack([part._replace(row=part.row + row) for row, (part, _) in enumerate(parts)])
    return [segments], np.array([part.latency_s for part in parts])


def _uses(programs: Sequence[Program]) -> dict[str, dict[Transfer, set[int]]]:
    """Map each role to the transfers made in it, and those to the programs that make them."""

    @cache
    def transfers(holder: Program | Block) -> list[Transfer]:
        ops = dict.fromkeys(instruction.op for instruction in holder.instructions)
        inner = [op for block in ops if isinstance(block, Block) for op in transfers(block)]
        return [op for op in ops if isinstance(op, Transfer) and not op.receives] + inner

    uses: dict[str, dict[Transfer, set[int]]] = defaultdict(dict)
    alike: dict[object, Transfer] = {}
    for index, program in enumerate(programs):
        for op in transfers(program):
            first = alike.setdefault((op.role, op.kind, op.size_bytes / op.times, op.exchange), op)
            uses[op.role].setdefault(first, set()).add(index)
    return uses


def _patterns(users: dict[Transfer, set[int]], topology: GroupTopology) -> dict[Pattern, set[int]]:
    patterns: dict[Pattern, set[int]] = defaultdict(set)
    for op, programs in users.items():
        for phase in plan_of(op, topology).phases:
            patterns[phase.pattern] |= programs
    return patterns
