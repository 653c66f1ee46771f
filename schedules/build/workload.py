"""Every rank's program. A step is a list of phases, each with a model, a mesh and a mode."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cache, partial, reduce
from typing import NamedTuple

import numpy as np

from schedules.build import modes
from schedules.build.laid_out import LaidOut, lay_out
from schedules.job import Job
from schedules.layers.context import Microbatch
from schedules.mesh import Ranks
from schedules.ops import Block, InstructionList, Memory, Op, Program, Transfer, Workload
from schedules.pipelines.actions import Orders

Renaming = Callable[[Op], Op]


class Phase(NamedTuple):
    """One part of a step. It runs in step `first`, counted from 0, and in each `every`-th after."""

    model: LaidOut
    mode: modes.Mode
    every: int = 1
    first: int = 0


def build_workload(
    job: Job,
    orders: Orders,
    split: Sequence[int],
    steps: int = 1,
    data: Sequence[Sequence[Microbatch]] | None = None,
    drawn: Sequence[int] = (0,),
    first_sync: int | None = None,
) -> Workload:
    """A training job's programs for this many steps, which take the `drawn` steps' data in turn.

    Under DiLoCo the first fragment leaves after step `first_sync`; with None, all are inner steps.
    `lay_out` describes the other arguments.
    """
    first, *others = (lay_out(job, orders, split, data, step) for step in drawn)
    models = [first, *(replace(each, weights_of=first) for each in others)]
    phases = [
        Phase(model, mode, len(models), number)
        for number, model in enumerate(models)
        for mode in (modes.train, modes.update)
    ]
    if (sync := job.diloco) and first_sync is not None:
        phases += [
            Phase(first, partial(modes.start_sync, sync), sync.interval, first_sync),
            Phase(first, partial(modes.finish_sync, sync), sync.interval, first_sync + sync.delay),
        ]
    return workload_of(phases, steps)


def workload_of(phases: Sequence[Phase], steps: int) -> Workload:
    """The programs that run these phases in order. All their meshes have the same ranks.

    Ranks whose shares of all the models are alike have one program.
    """
    models = list(dict.fromkeys(phase.model for phase in phases))
    groups, renamings = _joined_groups(models)
    program_of = np.zeros_like(models[0].share_of)
    for model in models:
        alike = program_of * len(model.shares) + model.share_of
        _, ranks, program_of = np.unique(alike, return_index=True, return_inverse=True)
    programs = tuple(_program(phases, steps, rank, renamings) for rank in ranks)
    return Workload(programs, program_of, groups, any(model.pipelined for model in models))


def _program(
    phases: Sequence[Phase], steps: int, rank: int, renamings: Mapping[LaidOut, Renaming]
) -> Program:
    out = InstructionList()
    shares = [phase.model.shares[phase.model.share_of[rank]] for phase in phases]
    works = [phase.mode(out, share) for phase, share in zip(phases, shares)]
    waits: list[int] = []
    step_ends = []
    for step in range(steps):
        for phase, work in zip(phases, works):
            if step in range(phase.first, steps, phase.every):
                start, waits = len(out.instructions), work.write(waits)
                if renamed := renamings.get(phase.model):
                    written = out.instructions[start:]
                    out.instructions[start:] = [i._replace(op=renamed(i.op)) for i in written]
        step_ends.append(len(out.instructions))
    held: dict[LaidOut, Memory] = {}  # each model holds the most that any of its phases needs
    on_host: dict[LaidOut, int] = {}
    for phase, work in zip(phases, works):
        model = phase.model.weights_of or phase.model
        held[model] = Memory(*map(max, work.resident, held.get(model, work.resident)))
        on_host[model] = max(work.host_bytes, on_host.get(model, 0))
    resident = reduce(Memory.plus, held.values())
    chunks = max(len(share.schedule.stages) for share in shares)
    host_bytes = sum(on_host.values())
    return Program(tuple(out.instructions), resident, tuple(step_ends), host_bytes, chunks)


def _joined_groups(models: Sequence[LaidOut]) -> tuple[dict[str, Ranks], dict[LaidOut, Renaming]]:
    """The groups of all the meshes. A role that other ranks play on a later mesh is renamed."""
    groups: dict[str, Ranks] = {}
    renamings = {}
    for number, model in enumerate(models, 1):
        names = {
            role: f"{role} of model {number}"
            for role, ranks in model.groups.items()
            if role in groups and not np.array_equal(ranks, groups[role])
        }
        groups |= {names.get(role, role): ranks for role, ranks in model.groups.items()}
        if names:
            renamings[model] = _renaming(names)
    return groups, renamings


def _renaming(names: Mapping[str, str]) -> Renaming:
    @cache
    def renamed(op: Op) -> Op:
        if isinstance(op, Block):
            inner = tuple(each._replace(op=renamed(each.op)) for each in op.instructions)
            return replace(op, instructions=inner)
        if isinstance(op, Transfer) and op.role in names:
            return replace(op, role=names[op.role])
        return op

    return renamed
