"""A job laid out on its mesh: the layers, microbatches and messages of each rank."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import accumulate, pairwise
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np

from schedules.build.batches import Shapes, replica_shapes
from schedules.build.blocks import Blocks
from schedules.build.layers import ModelLayers
from schedules.build.p2p import P2PPlan
from schedules.build.passes import layer_passes
from schedules.job import Job
from schedules.layers.context import Loads, Microbatch
from schedules.mesh import Ranks
from schedules.parts import LayerPass, Stage
from schedules.pipelines.actions import Orders
from schedules.policies.rank_schedule import PassTable, RankSchedule
from schedules.policies.step_end import shared_role, shared_weights

T = TypeVar("T")


@dataclass(frozen=True, eq=False)
class Share:
    """What a rank has of a job, and what a phase's mode makes its ops from."""

    schedule: RankSchedule
    p2p: P2PPlan
    blocks: Blocks
    holders: Mapping[int, Sequence[int]]  # the pipeline ranks of each stage
    by_layer: bool  # each layer's pass is a block, and those repeat even if microbatches differ
    shapes: Shapes  # of its microbatches
    common: dict[object, Any]  # to all the shares of its pipeline rank

    def by_weights(self, make: Callable[["Share"], T]) -> T:
        """What does not depend on the data is made once for all the replicas."""
        if make not in self.common:
            self.common[make] = make(self)
        made: T = self.common[make]
        return made


@dataclass(frozen=True, eq=False)
class LaidOut(Generic[T]):
    """A model on a mesh. Phases that use the same one use the same copy of its weights."""

    shares: Sequence[T]  # what the modes of its phases make a rank's ops from
    share_of: Ranks  # each rank's position in `shares`
    groups: Mapping[str, Ranks]  # as in `Workload`
    pipelined: bool
    weights_of: "LaidOut[Any] | None" = None  # the same model, where only the data differs
    first_rank: int = 0  # the job's rank that is the mesh's rank 0, where it has a pool of its own


class Layout(NamedTuple):
    """The arguments of `lay_out` that all the models of one step have in common."""

    orders: Orders
    split: Sequence[int]
    data: Sequence[Sequence[Microbatch]] | None = None
    step: int = 0
    first_only: bool = False

    def of(self, job: Job) -> LaidOut[Share]:
        return lay_out(job, *self)


def lay_out(
    job: Job,
    orders: Orders,
    split: Sequence[int],
    data: Sequence[Sequence[Microbatch]] | None = None,
    step: int = 0,
    first_only: bool = False,
) -> LaidOut[Share]:
    """Every rank's share, given the pipeline's orders and the number of layers in each stage.

    `data` has the shape of each microbatch of each data-parallel replica. By default they
    are those of this `step` of the job's sample.
    Ranks with the same layers and shapes have one share. With `first_only`, all ranks get those
    of the first pipeline, for a caller that looks at no other.
    """
    mesh, model_layers, blocks = job.mesh, ModelLayers(job), Blocks("ep" in job.overlap)
    spans = [range(a, b) for a, b in pairwise(accumulate(split, initial=0))]
    last = len(spans) - 1
    predicting = last if job.mtp_stage is None else job.mtp_stage
    stages_of = [sorted({a.stage for step in order for a in step.actions}) for order in orders]
    actions = [action for order in orders for item in order for action in item.actions]
    kinds, count = {each.kind for each in actions}, 1 + max(each.microbatch for each in actions)
    holders = defaultdict(list)
    for rank, stages in enumerate(stages_of):
        for stage in stages:
            holders[stage].append(rank)

    @cache
    def layers_of(stage: int, shape: Microbatch) -> Stage:
        ends, far = (stage == 0, stage == last), holders[stage] != holders[0]
        return model_layers.stage(spans[stage], *ends, shape, stage == predicting, far)

    @cache
    def passes_of(stage: int, kind: str, shape: Microbatch) -> tuple[LayerPass, ...]:
        return layer_passes(job, layers_of(stage, shape), kind)

    @cache
    def table_of(rank: int, shape: Microbatch) -> PassTable:
        return {(s, kind): passes_of(s, kind, shape) for s in stages_of[rank] for kind in kinds}

    @cache
    def p2p_of(shapes: tuple[Microbatch, ...]) -> P2PPlan:
        sizes = {s: [layers_of(n, s)[-1][1].output_bytes for n in range(last)] for s in set(shapes)}
        return P2PPlan(orders, [sizes[shape] for shape in shapes])

    @cache
    def p2p_for(shapes: Shapes) -> P2PPlan:
        return p2p_of(tuple(each.plain for each in shapes))

    def share_for(rank: int, shapes: Shapes, loads: Loads) -> Share:
        loaded = {shape: shape._replace(expert_loads=loads) for shape in dict.fromkeys(shapes)}
        stages = {stage: layers_of(stage, loaded[shapes[0]]) for stage in stages_of[rank]}
        tables = {shape: table_of(rank, own) for shape, own in loaded.items()}
        schedule = RankSchedule(job, rank, stages, orders[rank], [tables[s] for s in shapes])
        return Share(schedule, p2p_for(shapes), blocks, holders, by_layer, shapes, common[rank])

    dealt = (tuple(shapes[:count]) for shapes in data or replica_shapes(job, step))
    replicas = _by_context_rank(job, _alike(dealt))
    by_layer = len({shape for shapes, _, _ in replicas for shape in shapes}) > 1
    shares: list[Share] = []
    common: list[dict[object, Any]] = [{} for _ in orders]
    share_of = np.zeros(mesh.size, np.int64)
    expert_rank = np.zeros(mesh.size, np.int64)
    expert_rank[mesh.expert_grid] = np.arange(mesh.ep)[:, None]
    for rank, stages in enumerate(stages_of):
        numbers = [
            n for stage in stages for n in model_layers.numbers(spans[stage], stage == predicting)
        ]
        by_loads = _alike(model_layers.expert_loads(numbers, each) for each in range(mesh.ep))
        load_class = np.zeros(mesh.ep, np.int64)
        for number, expert_ranks in enumerate(by_loads.values()):
            load_class[expert_ranks] = number
        distinct_loads = list(by_loads)
        if first_only:
            share_of[mesh.grid[rank]] = len(shares)
            shares.append(share_for(rank, replicas[0][0], distinct_loads[0]))
            continue
        for shapes, dp_ranks, cp_ranks in replicas:
            ranks = mesh.grid[rank][dp_ranks][:, cp_ranks].ravel()
            classes = load_class[expert_rank[ranks]]
            for number in np.flatnonzero(np.bincount(classes)).tolist():
                share_of[ranks[classes == number]] = len(shares)
                shares.append(share_for(rank, shapes, distinct_loads[number]))

    groups = mesh.groups()
    groups |= {shared_role(ranks): mesh.across(ranks) for _, ranks in shared_weights(job, holders)}
    for role, pairs in p2p_for(replicas[0][0]).pairs().items():
        groups[role] = np.vstack([mesh.across(pair) for pair in pairs])
    return LaidOut(shares, share_of, groups, mesh.pp > 1)


def _by_context_rank(
    job: Job, replicas: dict[Shapes, list[int]]
) -> list[tuple[Shapes, list[int], list[int]]]:
    """Shapes with their dp and cp ranks. Each rank of a ring has its own part of the documents."""
    found, every = [], list(range(job.mesh.cp))
    for shapes, dp_ranks in replicas.items():
        differs = any(each.documents and not each.is_mean for each in shapes)
        if differs and job.mesh.cp > 1 and job.cp_style != "ulysses":
            found += [(tuple(s._replace(cp_rank=r) for s in shapes), dp_ranks, [r]) for r in every]
        else:
            found.append((shapes, dp_ranks, every))
    return found


def _alike(items: Iterable[T]) -> dict[T, list[int]]:
    """The positions at which each distinct item stands."""
    positions = defaultdict(list)
    for position, item in enumerate(items):
        positions[item].append(position)
    return positions
