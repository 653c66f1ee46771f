"""The last bound before a simulation: the longest chain of ops in one pipeline's programs.

It leaves out only what can lengthen a step: shared links, and waits for other ranks.
"""

from dataclasses import replace
from functools import cache, partial
from itertools import pairwise
from math import inf, isfinite

import numpy as np

from schedules.build.draws import draws_of
from schedules.ops import Workload
from schedules.post_training.sync import EVERYONE
from simulator.cost.memory import unfragmented_on, usable_on
from simulator.engine.host import NO_SYNC
from simulator.engine.inputs import NS, Placed
from simulator.engine.longest_path import block_ends, earliest_ends
from simulator.engine.lower import Lowered, Lowering
from simulator.outcome.memory_verdict import HostMemory, fullest_host_bytes, with_room
from simulator.scenario.resolve.setup import Setup
from simulator.simulation.placed import repeating_workload, worst_workload
from simulator.studies.plan.bounds import communication, generation
from simulator.studies.plan.bounds.borrowing import block_times_ns, with_borrowing
from simulator.studies.plan.bounds.memory import held_bytes
from topologies.collectives.groups import GroupTopology
from topologies.network import Floats, Ints


def program_bounds(
    setup: Setup, most_bytes: float = inf, keeps_room: bool = False
) -> tuple[float, int]:
    """Seconds and bytes that the step cannot be under. Beyond `most_bytes` it is not timed.

    With `keeps_room`, the bytes include what this layout's communicators and fragmentation take
    from the room that the best layout would have, and pass `most_bytes` if its hosts are too full.
    They leave out the cache that a generator claims, unless that overfills its GPU.
    """
    job, worst = setup.job, worst_workload(setup)
    steps = 1 if job.data or job.generated else setup.scenario.steps
    time_s, memory_bytes = 0.0, _held(setup, worst, most_bytes, keeps_room)[0] if worst else 0
    for step, share in draws_of(job, setup.pipeline.orders):
        if memory_bytes <= most_bytes:
            first_only = not (job.generated or job.uses_host_memory)
            workload = repeating_workload(replace(setup, syncs=False), step, steps, first_only)
            own_bytes, lowered = _held(setup, workload, most_bytes, keeps_room)
            if job.generated or not memory_bytes:  # the worst step leaves out generation
                memory_bytes = max(memory_bytes, own_bytes)
            # The period of steps that overlap is shorter than any one of them.
            if not setup.warmup_steps and own_bytes <= most_bytes:
                time_s += share * _chain_s(setup, workload, lowered)
    return time_s, memory_bytes


def _held(
    setup: Setup, workload: Workload, most_bytes: float, keeps_room: bool
) -> tuple[int, list[Lowered]]:
    """The memory's bound, and the lowered programs of the first pipeline."""
    job, gpus = setup.job, np.array(setup.gpus)
    ranks = job.mesh.grid[:, 0, 0, 0].tolist() + [len(gpus) - 1] * (len(gpus) > job.mesh.size)
    programs = [workload.programs[n] for n in workload.program_of[ranks]]
    lowering = cache(lambda gpu: Lowering(setup.cost_model.on(gpu)))
    lowered = [lowering(setup.hardware.gpu(gpu)).of(p) for gpu, p in zip(gpus[ranks], programs)]
    known: dict[Lowered, tuple[int, int]] = {}
    memory_bytes = 0
    for gpu, program, each in zip(map(setup.hardware.gpu, gpus[ranks]), programs, lowered):
        resident = sum(program.resident)
        held = resident + held_bytes(each, known)[0]
        if held <= program.claimed_bytes <= unfragmented_on(gpu):
            continue
        if keeps_room and not gpu.is_ideal:
            own = with_room(gpu, usable_on(gpu, resident, each.axes, program.chunks))
            held += int(with_room(gpu, usable_on(gpu)) - own)
        memory_bytes = max(memory_bytes, held)
    if keeps_room and isfinite(most_bytes):
        on_host = fullest_host_bytes(Placed(workload, gpus), (), setup.hardware.nodes)
        if on_host and HostMemory(on_host, setup.hardware.host_bytes).verdict != "fits":
            memory_bytes = max(memory_bytes, int(most_bytes) + 1)
    return memory_bytes, lowered[: job.mesh.pp]


def _chain_s(setup: Setup, workload: Workload, lowered: list[Lowered]) -> float:
    job, steps, gpus = setup.job, len(workload.programs[0].step_ends), np.array(setup.gpus)
    ranks = job.mesh.grid[:, 0, 0, 0]
    hosts = job.uses_host_memory or any(program.host_bytes for program in workload.programs)
    router = setup.hardware.router(hosts)

    @cache
    def shapes_in(role: str) -> list[GroupTopology]:
        near = np.arange(len(gpus)) if role in generation.ROLES else ranks
        return communication.shapes_near(router, gpus, workload.groups[role], near)

    transfers = communication.least(shapes_in, setup.gpu_types, setup.cost_model)
    transfer_ns, times_of = transfers.time_ns, cache(partial(block_times_ns, transfers=transfers))

    @cache
    def block_ns(block: Lowered, sync_ns: int) -> float:
        """Where the host does not synchronise, it is taken to be far ahead."""
        return max(block_ends(block, times_of(block), inf if sync_ns == NO_SYNC else -sync_ns)[0])

    def durations_ns(program: Lowered) -> Floats:
        times_ns = communication.durations_ns(program, transfer_ns)
        sync_ns = np.full(len(program), NO_SYNC) if program.sync_ns is None else program.sync_ns
        for block, uses in zip(program.blocks, program.block_uses):
            times_ns[uses] = [block_ns(block, each) for each in sync_ns[uses].tolist()]
        return times_ns

    needs: list[list[int]] = []
    times_ns: list[float] = []
    firsts, nodes = [0], []
    for each in lowered:
        chains = with_borrowing(each, durations_ns(each), len(needs), transfers)
        needs += chains.needs
        times_ns += chains.times_ns
        firsts.append(len(needs))
        nodes.append(chains.node)
    _join(workload, ranks, lowered, nodes, needs)
    if job.generated:  # the first meeting waits for the slowest replica, which is one more op
        costs = list(map(setup.cost_model.on, setup.gpu_types))
        streams = ((each.op for each in program.instructions) for program in workload.programs)
        for program, node in zip(lowered, nodes):
            meetings = program.endpoint == program.endpoints.index((EVERYONE, False))
            needs[node[meetings.argmax()]].append(len(needs))
        needs.append([])
        times_ns.append(max(generation.generating_ns(ops, costs, transfer_ns) for ops in streams))
        firsts.append(len(needs))
    ends_ns = earliest_ends(needs, times_ns, [range(*part) for part in pairwise(firsts)])
    return max((end for end in ends_ns if end < inf), default=0) / NS / steps


def _join(
    workload: Workload,
    ranks: Ints,
    programs: list[Lowered],
    nodes: list[Ints],
    needs: list[list[int]],
) -> None:
    """Makes each receive also wait for its send to be posted."""
    transfers = {
        (rank, end): node[program.endpoint == number].tolist()
        for rank, program, node in zip(ranks.tolist(), programs, nodes)
        for number, end in enumerate(program.endpoints)
    }
    for role in {role for _, (role, receives) in transfers if receives and role.startswith("pp")}:
        pairs = workload.groups[role]
        for sender, receiver in pairs[np.isin(pairs[:, 0], ranks)].tolist():
            sends, receives = transfers[sender, (role, False)], transfers[receiver, (role, True)]
            for send, receive in zip(sends, receives):
                needs[receive] += needs[send]
