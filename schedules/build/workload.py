"""Every rank's program. A step is a list of phases, each with a model, a mesh and a mode."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cache, reduce
from typing import Any, NamedTuple

import numpy as np

from schedules.build import modes
from schedules.build.laid_out import LaidOut, Share
from schedules.mesh import Ranks
from schedules.ops import Block, InstructionList, Memory, Op, PhaseOps, Program, Transfer, Workload

Renaming = Callable[[Op], Op]
Model = LaidOut[Any]
_ABSENT = -1  # the share of a rank that is not on a model's mesh


class Phase(NamedTuple):
    """One part of a step. It runs in step `first`, counted from 0, and in each `every`-th after."""

    model: Model
    mode: Callable[[InstructionList, Any], modes.Work]  # given a rank's share of the model
    every: int = 1
    first: int = 0
    name: str = ""  # under which results give its time; several phases may have one name


def workload_of(phases: Sequence[Phase], steps: int) -> Workload:
    """The programs that run these phases in order. A rank skips those of meshes that it is not on.

    Ranks whose shares of all the models are alike have one program.
    """
    models = list(dict.fromkeys(phase.model for phase in phases))
    groups, renamings = _joined_groups(models)
    size = max(model.first_rank + len(model.share_of) for model in models)
    program_of, share_of = np.zeros(size, np.int64), {}
    for model in models:
        own = share_of[model] = np.full(size, _ABSENT)
        own[model.first_rank :][: len(model.share_of)] = model.share_of
        alike = program_of * (len(model.shares) + 1) + own
        _, ranks, program_of = np.unique(alike, return_index=True, return_inverse=True)
    programs = tuple(
        _program(phases, steps, {m: share_of[m][rank] for m in models}, renamings) for rank in ranks
    )
    return Workload(programs, program_of, groups, any(model.pipelined for model in models))


def _program(
    every_phase: Sequence[Phase],
    steps: int,
    share_of: Mapping[Model, int],
    renamings: Mapping[Model, Renaming],
) -> Program:
    out = InstructionList()
    places = [n for n, phase in enumerate(every_phase) if share_of[phase.model] != _ABSENT]
    phases = [every_phase[n] for n in places]
    shares = [phase.model.shares[share_of[phase.model]] for phase in phases]
    works = [phase.mode(out, share) for phase, share in zip(phases, shares)]
    waits: list[int] = []
    step_ends, named = [], []
    for step in range(steps):
        for place, phase, work in zip(places, phases, works):
            if step in range(phase.first, steps, phase.every):
                start, waits = len(out.instructions), work.write(waits)
                ops = slice(start, len(out.instructions))
                if renamed := renamings.get(phase.model):
                    written = out.instructions[ops]
                    out.instructions[ops] = [i._replace(op=renamed(i.op)) for i in written]
                if phase.name:
                    named.append(PhaseOps(phase.name, step, place, ops))
        step_ends.append(len(out.instructions))
    held: dict[Model, Memory] = {}  # each model holds the most that any of its phases needs
    on_host: dict[Model, int] = {}
    for phase, work in zip(phases, works):
        model = phase.model.weights_of or phase.model
        held[model] = Memory(*map(max, work.resident, held.get(model, work.resident)))
        on_host[model] = max(work.host_bytes, on_host.get(model, 0))
    resident = reduce(Memory.plus, held.values())
    chunks = max((len(s.schedule.stages) for s in shares if isinstance(s, Share)), default=1)
    host_bytes = sum(on_host.values())
    return Program(
        tuple(out.instructions), resident, tuple(step_ends), host_bytes, chunks, (), tuple(named)
    )


def _joined_groups(models: Sequence[Model]) -> tuple[dict[str, Ranks], dict[Model, Renaming]]:
    """The groups of all the meshes. A role that other ranks play on a later mesh is renamed."""
    groups: dict[str, Ranks] = {}
    renamings = {}
    for number, model in enumerate(models, 1):
        own = {role: ranks + model.first_rank for role, ranks in model.groups.items()}
        names = {
            role: f"{role} of model {number}"
            for role, ranks in own.items()
            if role in groups and not np.array_equal(ranks, groups[role])
        }
        groups |= {names.get(role, role): ranks for role, ranks in own.items()}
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
