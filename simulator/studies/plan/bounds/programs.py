"""The last bound before a simulation: the longest chain of ops in one pipeline's programs.

It leaves out only what can lengthen a step: shared links, borrowed SMs, and waits for other ranks.
"""

from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from functools import cache
from math import inf

import numpy as np

from schedules.build.workload import build_workload
from schedules.ops import MAIN, Block, Compute, Instruction, Transfer
from simulator.engine.inputs import NS
from simulator.engine.scripts import Script, Scripts
from simulator.scenario.resolve.setup import Setup
from simulator.studies.plan.bounds import communication

Mail = dict[tuple[str, int], deque[int]]  # by role and receiving rank: when each send is posted


def program_bounds(setup: Setup, most_bytes: float = inf) -> tuple[float, int]:
    """Seconds and bytes that the step cannot be under. Beyond `most_bytes` it is not timed."""
    job, steps, gpus = setup.job, setup.scenario.steps, np.array(setup.gpus)
    workload = build_workload(job, setup.pipeline.orders, setup.pipeline.split, steps)
    ranks = job.mesh.grid[:, 0, 0, 0]
    programs = [workload.programs[n] for n in workload.program_of[ranks]]
    block_held = cache(lambda block: _held(block.instructions, block_held))
    memory_bytes = max(sum(p.resident) + _held(p.instructions, block_held)[0] for p in programs)
    # The period of steps that overlap is shorter than any one of them.
    if setup.warmup_steps or memory_bytes > most_bytes:
        return 0.0, memory_bytes

    router = setup.hardware.router(hosts=bool(job.offload))
    transfer_ns = communication.least_ns(
        cache(lambda role: communication.shapes_near(router, gpus, workload.groups[role], ranks))
    )
    receivers = {
        (role, int(a)): int(b)
        for role, groups in workload.groups.items()
        if role.startswith(("pp+", "pp-"))
        for a, b in groups[np.isin(groups[:, 0], ranks)]
    }
    mail: Mail = defaultdict(deque)

    def walk(script: Script, rank: int, ends: list[int]) -> Iterator[None]:
        """Pauses at a receive whose send has not been reached."""
        for instruction, task, needs in zip(script.instructions, script.tasks, script.needs):
            start_ns, op = max([ends[need] for need in needs], default=0), instruction.op
            if isinstance(task, Script):
                ends.append(start_ns + block_ns(task))
            elif isinstance(task, int):
                ends.append(start_ns + task)
            else:
                assert isinstance(op, Transfer)
                if op.axis == "pp" and op.receives:
                    while not mail[op.role, rank]:
                        yield
                    start_ns = max(start_ns, mail[op.role, rank].popleft())
                elif (op.role, rank) in receivers:
                    mail[op.role, receivers[op.role, rank]].append(start_ns)
                ends.append(start_ns + transfer_ns(op))

    @cache
    def block_ns(script: Script) -> int:
        ends: list[int] = []
        deque(walk(script, -1, ends), 0)
        return max(ends)

    priced: dict[int, Scripts] = {}
    all_ends: list[list[int]] = [[] for _ in programs]
    walks = []
    for rank, program, ends in zip(ranks.tolist(), programs, all_ends):
        gpu = setup.hardware.gpu(setup.gpus[rank])
        scripts = priced.setdefault(id(gpu), Scripts(setup.cost_model.on(gpu)))
        walks.append(walk(scripts.of(program), rank, ends))
    reached = -1
    while reached < (reached := sum(map(len, all_ends))):
        for each in walks:
            next(each, None)
    return max(max(ends, default=0) for ends in all_ends) / NS / steps, memory_bytes


def _held(
    instructions: tuple[Instruction, ...], inside: Callable[[Block], tuple[int, int]]
) -> tuple[int, int]:
    """The peak and what is left, if other streams take memory late and free it early."""
    peak = held = 0
    pending: dict[int, int] = {}
    for index, (op, after, *_) in enumerate(instructions):
        if op.stream != MAIN:
            pending[index] = sum(op.takes)
        else:
            held += sum(op.takes) + sum([pending.pop(each, 0) for each in after])
            most, left = inside(op) if isinstance(op, Block) else (0, 0)
            peak = max(peak, held + (op.workspace_bytes if isinstance(op, Compute) else most))
            held += left
        held -= sum(op.frees)
    return peak, held
