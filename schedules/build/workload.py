"""A job's programs: a pipeline schedule, layers and a data-parallel policy, composed."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import cache
from itertools import accumulate, pairwise
from typing import TypeVar

import numpy as np

from schedules.build.blocks import Blocks
from schedules.build.p2p import P2PPlan
from schedules.build.passes import LayerPass, layer_passes
from schedules.build.program import program
from schedules.job import Job, Loads, Microbatch
from schedules.layers.stack import Stack, Stage
from schedules.ops import Program, Workload
from schedules.pipelines.actions import Orders
from schedules.policies.rank_schedule import RankSchedule
from schedules.policies.step_end import shared_role, shared_weights

T = TypeVar("T")


def build_workload(
    job: Job,
    orders: Orders,
    split: Sequence[int],
    steps: int = 1,
    data: Sequence[Sequence[Microbatch]] | None = None,
) -> Workload:
    """Every rank's program, given the pipeline's orders and the number of layers in each stage.

    `data` has the shape of each microbatch of each data-parallel replica. Without it all have the
    job's shape. Ranks with the same layers and the same shapes share one program.
    """
    mesh, stack, blocks = job.mesh, Stack(job), Blocks("ep" in job.overlap)
    spans = [range(a, b) for a, b in pairwise(accumulate(split, initial=0))]
    last = len(spans) - 1
    predicting = last if job.mtp_stage is None else job.mtp_stage
    stages_of = [sorted({a.stage for step in order for a in step.actions}) for order in orders]
    holders = defaultdict(list)
    for rank, stages in enumerate(stages_of):
        for stage in stages:
            holders[stage].append(rank)

    @cache
    def layers_of(stage: int, shape: Microbatch) -> Stage:
        return stack.stage(spans[stage], stage == 0, stage == last, shape, stage == predicting)

    @cache
    def passes_of(stage: int, kind: str, shape: Microbatch) -> tuple[LayerPass, ...]:
        return layer_passes(job, layers_of(stage, shape), kind)

    @cache
    def p2p_of(shapes: tuple[Microbatch, ...]) -> P2PPlan:
        sizes = {s: [layers_of(n, s)[-1][1].output_bytes for n in range(last)] for s in set(shapes)}
        return P2PPlan(orders, [sizes[shape] for shape in shapes])

    def program_for(rank: int, shapes: tuple[Microbatch, ...], loads: Loads) -> Program:
        loaded = {shape: shape._replace(expert_loads=loads) for shape in set(shapes)}
        stages = {stage: layers_of(stage, loaded[shapes[0]]) for stage in stages_of[rank]}
        tables = {
            shape: {
                (stage, kind): passes_of(stage, kind, own) for stage in stages for kind in "FBIW"
            }
            for shape, own in loaded.items()
        }
        schedule = RankSchedule(job, rank, stages, orders[rank], [tables[s] for s in shapes])
        return program(schedule, p2p_of(shapes), blocks, holders, steps)

    usual = (Microbatch(job.micro, job.seq_len),) * job.microbatches
    replicas = _alike(map(tuple, data)) if data else {usual: list(range(mesh.dp))}
    programs: list[Program] = []
    program_of = np.zeros(mesh.size, np.int64)
    for rank, stages in enumerate(stages_of):
        numbers = [n for stage in stages for n in stack.numbers(spans[stage], stage == predicting)]
        by_expert_rank = (stack.expert_loads(numbers, each) for each in range(mesh.ep))
        for loads, expert_ranks in _alike(by_expert_rank).items():
            for shapes, dp_ranks in replicas.items():
                ranks = np.intersect1d(
                    mesh.expert_grid[rank][:, expert_ranks], mesh.grid[rank][dp_ranks]
                )
                if len(ranks):
                    program_of[ranks] = len(programs)
                    programs.append(program_for(rank, shapes, loads))

    groups = mesh.groups() | {"pp": mesh.across(range(mesh.pp))}
    groups |= {shared_role(ranks): mesh.across(ranks) for _, ranks in shared_weights(job, holders)}
    for role, pairs in p2p_of(next(iter(replicas))).pairs().items():
        groups[role] = np.vstack([mesh.across(pair) for pair in pairs])
    return Workload(tuple(programs), program_of, groups, mesh.pp > 1)


def _alike(items: Iterable[T]) -> dict[T, list[int]]:
    """The positions at which each distinct item stands."""
    positions = defaultdict(list)
    for position, item in enumerate(items):
        positions[item].append(position)
    return positions
