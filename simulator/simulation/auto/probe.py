"""Reads the times and memory of a job's passes from a replay of four microbatches, one by one."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from math import inf
from statistics import mean

import numpy as np

from schedules.ops import Block, Compute, Transfer
from schedules.pipelines.actions import Action
from schedules.pipelines.looped import one_at_a_time
from schedules.pipelines.search.problem import Cost, OrderProblem, problem_of
from simulator.engine.inputs import Conditions
from simulator.outcome.described import DescribedOutcome
from simulator.outcome.memory_verdict import with_room
from simulator.outcome.ranks import RankFigures
from simulator.scenario.resolve.setup import Setup
from simulator.simulation.auto.trials import replayed

# Gathers slow the first microbatch and reductions the last, so each kind of backward runs twice.
_BACKWARDS = ("IW", "B", "IW", "B")


@dataclass(frozen=True)
class Probe:
    """The costs of one placement of stages."""

    ranks: Sequence[int]  # of each stage
    costs: dict[tuple[int, str], Cost]  # by stage and kind of action
    other_bytes: list[int]  # by pipeline rank: what it holds beside its passes' memory
    room_bytes: list[float]  # likewise: the largest peak whose verdict is `fits`
    optimizer_ns: int  # the least over the ranks
    compute_ns: float  # of a microbatch, on the mean rank

    def problem(self, microbatches: int, limit_bytes: float | None, whole: bool) -> OrderProblem:
        """With `whole` backwards, the weight gradient is part of the input gradient's pass."""
        kinds, stages = "FB-" if whole else "FIW", range(len(self.ranks))
        costs = [self.costs.get((stage, kind), Cost(0)) for stage in stages for kind in kinds]
        room = [(limit_bytes or own) - held for own, held in zip(self.room_bytes, self.other_bytes)]
        return replace(problem_of(self.ranks, costs, microbatches, room), in_turn=True)


def probe_of(setup: Setup, ranks: Sequence[int], conditions: Conditions) -> Probe:
    """Measure the stages' costs under the setup's split. Microbatches have the mean shape."""
    pipeline = setup.pipeline._replace(orders=one_at_a_time(ranks, _BACKWARDS))
    setup = replace(
        setup,
        job=replace(setup.job, microbatches=len(_BACKWARDS), overlap=setup.job.overlap - {"steps"}),
        scenario=setup.scenario.model_copy(update={"steps": 1}),
        pipeline=pipeline,
    )
    outcome = replayed(setup, conditions, even=True)
    costs: dict[tuple[int, str], Cost] = {}
    other, room = [0] * setup.job.mesh.pp, [inf] * setup.job.mesh.pp
    optimizer_ns = []
    compute_ns = [inf] * setup.job.mesh.pp
    for rank in outcome.classes:
        own, held, after_ns = _read(outcome, rank)
        for key, cost in own.items():  # the slowest replica sets the pace
            costs[key] = Cost(*(max(pair, key=abs) for pair in zip(cost, costs.get(key, cost))))
        pp_rank = ranks[next(stage for stage, kind in own if kind == "W")]
        other[pp_rank] = max(other[pp_rank], held)
        room[pp_rank] = min(room[pp_rank], with_room(rank.gpu, rank.usable_bytes))
        optimizer_ns.append(after_ns)
        compute_ns[pp_rank] = min(compute_ns[pp_rank], rank.time_ns["compute"] / len(_BACKWARDS))
    return Probe(ranks, costs, other, room, min(optimizer_ns), mean(compute_ns))


def _read(
    outcome: DescribedOutcome, rank: RankFigures
) -> tuple[dict[tuple[int, str], Cost], int, int]:
    """One rank's costs, the memory that it holds beside them, and its optimizer's time."""
    _, start_ns, end_ns = outcome.record.program_times(rank.record)
    times: dict[Action, int] = defaultdict(int)
    transfers: dict[Action, int] = {}
    memory: dict[Action, list[int]] = defaultdict(lambda: [0])
    optimizer_ns = last_end_ns = 0
    timed = [*zip(rank.program.instructions, start_ns.tolist(), end_ns.tolist())]
    # A reference's or a teacher's forwards come first, and the order changes little in them.
    first = next((x.instructions.start for x in rank.program.phases if x.name == "update"), 0)
    for each, start, end in timed[first:]:
        op, action = each.op, each.step
        if isinstance(op, Block) and isinstance(action, Action):
            times[action] += end - start
            held, last_end_ns = memory[action], end
            for inner in op.instructions:
                held += (taken := held[-1] + sum(inner.op.takes), taken - sum(inner.op.frees))
        elif isinstance(op, Transfer) and op.receives and isinstance(action, Action):
            kind, stage, microbatch = action  # of the sender
            transfers[Action(kind, stage + (1 if kind == "F" else -1), microbatch)] = end - start
        elif isinstance(op, Compute) and op.purpose == "optimizer" and start >= last_end_ns:
            optimizer_ns += end - start

    costs: dict[tuple[int, str], Cost] = {}
    level = most = 0
    for action, held in memory.items():
        cost = Cost(times[action], held[-1], max(held), transfers.get(action, 0))
        key = action.stage, action.kind
        costs[key] = min(cost, costs.get(key, cost))
        most, level = max(most, level + cost.peak_bytes), level + cost.kept_bytes
    curve = outcome.memory(rank.rank)
    in_passes = curve.held_bytes[: max(1, np.searchsorted(curve.time_ns, last_end_ns))]
    return costs, int(in_passes.sum(axis=1).max()) - most, optimizer_ns
