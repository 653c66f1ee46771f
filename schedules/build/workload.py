"""A job's programs: a pipeline schedule, layers and a data-parallel policy, composed."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import accumulate, pairwise

import numpy as np

from schedules.build.blocks import Blocks
from schedules.build.p2p import P2PPlan
from schedules.build.passes import layer_passes
from schedules.build.program import program
from schedules.job import Job
from schedules.layers.parts import Layer
from schedules.layers.stack import Stack
from schedules.ops import Program, Workload
from schedules.pipelines.actions import Action, Orders
from schedules.policies.optimizer import shared_role, shared_weights
from schedules.policies.rank_schedule import RankSchedule


def build_workload(job: Job, orders: Orders, split: Sequence[int], steps: int = 1) -> Workload:
    """`split` gives the number of layers in each stage."""
    mesh, stack, blocks = job.mesh, Stack(job), Blocks("ep" in job.overlap)
    spans = [range(a, b) for a, b in pairwise(accumulate(split, initial=0))]
    stages_of = [sorted({a.stage for step in order for a in step.actions}) for order in orders]
    holders = defaultdict(list)
    for rank, stages in enumerate(stages_of):
        for stage in stages:
            holders[stage].append(rank)

    def layers_of(stage: int, expert_rank: int = 0) -> list[tuple[int, Layer]]:
        return stack.stage(spans[stage], stage == 0, stage == len(spans) - 1, expert_rank)

    def schedule_of(rank: int, expert_rank: int) -> RankSchedule:
        stages = {stage: layers_of(stage, expert_rank) for stage in stages_of[rank]}
        passes = {(s, kind): layer_passes(job, stages[s], kind) for s in stages for kind in "FBIW"}
        order = orders[rank]
        slots = (len(passes[a.stage, a.kind]) if isinstance(a, Action) else 1 for a in order)
        return RankSchedule(job, rank, stages, order, passes, list(accumulate(slots, initial=0)))

    p2p = P2PPlan(orders, [layers_of(stage)[-1][1].output_bytes for stage in range(len(spans) - 1)])
    programs: list[Program] = []
    program_of = np.zeros(mesh.size, np.int64)
    for rank, stages in enumerate(stages_of):
        # A rank that holds a hot expert has a program of its own; the rest of its stage share one.
        layers = [entry for stage in stages for entry in layers_of(stage)]
        hot = {stack.hot_rank(index) for index, layer in layers if layer.name == "layer"}
        cool = [e for e in range(mesh.ep) if e not in hot]
        for expert_ranks in filter(None, [cool, *([e] for e in range(mesh.ep) if e in hot)]):
            program_of[mesh.expert_grid[rank][:, expert_ranks]] = len(programs)
            programs.append(
                program(schedule_of(rank, expert_ranks[0]), p2p, blocks, holders, steps)
            )

    groups = mesh.groups() | {"pp": mesh.across(range(mesh.pp))}
    groups |= {shared_role(ranks): mesh.across(ranks) for _, ranks in shared_weights(job, holders)}
    for role, pairs in p2p.pairs().items():
        groups[role] = np.vstack([mesh.across(pair) for pair in pairs])
    return Workload(tuple(programs), program_of, groups, mesh.pp > 1)
