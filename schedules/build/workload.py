"""Every rank's program. A step is a list of phases, each with a model, a mesh and a mode."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache, reduce
from itertools import groupby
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
    notes: Sequence[str] = ()  # as in `Workload`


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
    notes = tuple(note for phase in phases for note in phase.notes)
    return Workload(programs, program_of, groups, any(model.pipelined for model in models), notes)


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
    work_of = cache(lambda mode, model: mode(out, model.shares[share_of[model]]))
    works = [work_of(phase.mode, phase.model) for phase in phases]
    waits: list[int] = []
    step_ends, written = [], []
    for step in range(steps):
        for place, phase, work in zip(places, phases, works):
            if step in range(phase.first, steps, phase.every):
                start, waits = len(out.instructions), work.write(waits)
                ops = slice(start, len(out.instructions))
                if renamed := renamings.get(phase.model):
                    own = out.instructions[ops]
                    out.instructions[ops] = [i._replace(op=renamed(i.op)) for i in own]
                written.append(PhaseOps(phase.name, step, place, ops))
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
    claimed = sum(work.claimed_bytes for work in works)
    return Program(
        tuple(out.instructions),
        resident,
        tuple(step_ends),
        host_bytes,
        chunks,
        phases=tuple(_named_runs(written)),
        claimed_bytes=claimed and claimed + sum(resident),
    )


def _named_runs(written: Sequence[PhaseOps]) -> Iterator[PhaseOps]:
    """Phases of one name that follow one another in a step are reported as one."""
    for (name, _), (first, *rest) in groupby(written, lambda each: (each.name, each.step)):
        ops = slice(first.instructions.start, (first, *rest)[-1].instructions.stop)
        if name and ops.stop > ops.start:
            yield first._replace(instructions=ops)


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
