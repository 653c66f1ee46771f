"""The layouts as a tree, each branch with bounds that hold for every layout under it.

A root settles the degrees and the microbatch. Below it come recomputation, then the pipeline, then
sharding, so that what is slow to work out is shared by the most layouts. Where the ZeRO stage
changes the layers themselves, the tree forks on that first.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from enum import IntEnum
from functools import cache, lru_cache, partial

import numpy as np

from schedules.job import Job
from schedules.layers.context import Microbatch
from schedules.mesh import Mesh
from schedules.pipelines.actions import Orders, ScheduleError
from schedules.pipelines.registry import SCHEDULES, orders_of
from schedules.post_training.rollouts import update_job
from schedules.post_training.scorers import split_for
from simulator.engine.inputs import NS
from simulator.errors import ScenarioError
from simulator.scenario.read.source import Overrides
from simulator.scenario.resolve.pipeline import microbatch_multiple, resolve_pipeline, split_of
from simulator.studies.plan import space
from simulator.studies.plan.bounds import communication, path, work
from simulator.studies.plan.bounds.passes import HELD, LAUNCHING, Passes, least_ns
from simulator.studies.plan.bounds.phases import extras_of, updates_of
from simulator.studies.plan.bounds.weights import weight_bytes
from simulator.studies.plan.generators import Generators
from simulator.studies.plan.shardings import Shardings
from topologies.collectives.groups import GroupTopology
from topologies.network import Floats

_SURELY = 1 - 1e-6  # leaves room for the rounding of sums
_GRAPHS_KEPT = 200

_OrdersKey = tuple[int, int, int]  # ranks, microbatches, and the place among the schedules


class Depth(IntEnum):
    """What a branch has settled."""

    UNPRICED = 0
    MESH = 1  # and the microbatch
    RECOMPUTATION = 2
    PIPELINE = 3
    LAYOUT = 4


@dataclass(frozen=True, eq=False)
class Branch:
    """Some layouts, with a time and a memory that none of them can be under."""

    overrides: Overrides
    time_s: float
    memory_bytes: float
    depth: Depth
    children: Callable[[], Iterator[Branch]] | None = None  # None for a whole layout


def _branch(
    overrides: Overrides,
    time_ns: float,
    memory_bytes: float,
    depth: Depth,
    children: Callable[[], Iterator[Branch]] | None = None,
) -> Branch:
    time_s, memory_bytes = _SURELY * float(time_ns) / NS, _SURELY * float(memory_bytes)
    return Branch(overrides, time_s, memory_bytes, depth, children)


class Tree:
    """Makes the branches of a space of layouts, and shares the work of bounding them."""

    def __init__(self, layouts: space.Space) -> None:
        self.space = layouts
        plain = layouts.plain
        self._router = plain.hardware.router(hosts=plain.job.uses_host_memory)
        self._gpus = np.array(plain.gpus)
        self._shapes = cache(self._find_shapes)
        self._schedules = cache(lambda pp: list(space.schedules(layouts, pp)))
        self._pass_counts, self._multiple = cache(self._count_passes), cache(self._find_multiple)
        self._graph = lru_cache(_GRAPHS_KEPT)(
            lambda key, stages: path.pass_graph(self._orders(*key), stages)
        )
        self._known_passes: dict[object, Passes] = {}
        self._known_splits: dict[object, dict[tuple[int, ...], object]] = {}
        self._shardings = Shardings(layouts, self._router)
        self.generators = Generators(layouts, self._router)
        self._updates, self._extras = cache(updates_of), cache(lambda job: [*extras_of(job)])

    def roots(self) -> Iterator[Branch]:
        """The roots are unchecked and unpriced, so making them is quick. Some have no children."""
        for overrides in space.meshes(self.space):
            children = self._with_generation if self.space.generates else self._priced
            yield _branch(overrides, 0, 0, Depth.UNPRICED, partial(children, overrides))

    def layout(self, overrides: Overrides) -> Branch | None:
        """Return the leaf with these overrides, without its siblings, or None if there is none."""
        if not self.space.allows(overrides) or not (job := self.space.job(overrides)):
            return None
        pp = job.mesh.pp
        keys = ("parallel.schedule", "parallel.virtual_stages", "training.overlap.ep")
        number = self._schedules(pp).index({k: overrides[k] for k in keys if k in overrides})
        job = update_job(job, self._multiple(pp, number))
        if (counts := self._pass_counts(pp, job.microbatches, number)) is None:
            return None
        parallel, costs = self.space.section(overrides).parallel, self.space.cost_model(job)
        try:
            split = tuple(split_of(parallel, job, costs, counts.forwards.shape[1]))
        except ScenarioError:
            return None
        stages = self._passes(job).stages(split, job.recompute_layers)
        weights = np.array([weight_bytes(job)])
        return _branch(overrides, 0, work.least_bytes(counts, stages, weights).min(), Depth.LAYOUT)

    def _with_generation(self, overrides: Overrides) -> Iterator[Branch]:
        """Generation alone rules out most shares of the GPUs, before any trainer is priced."""
        if self.space.job(overrides | {"parallel.zero": 0}):
            children = partial(self._priced, overrides)
            yield _branch(overrides, self._step_ns(overrides, 0), 0, Depth.UNPRICED, children)

    def _priced(self, overrides: Overrides) -> Iterator[Branch]:
        """Price a root without recomputation unless that is set: more of it only adds work."""
        if not (job := self.space.job(overrides | {"parallel.zero": 0})):
            return
        overrides = overrides | space.usual_switches(
            self.space, overrides | {"parallel.zero": 0}, job
        )
        lightest = {"training.recompute": self.space.fixed.get("training.recompute", "none")}
        for choice in self._shardings.unlike(job):
            below = overrides | {"parallel.zero": choice["parallel.zero"]}
            if not (whole := self.space.job(below | lightest)):
                continue
            for own, numbers in self._packings(whole).items():
                children = partial(self._recomputations, below, own, numbers)
                yield _branch(below, *self._mean_rank(below, own, False), Depth.MESH, children)

    def _packings(self, job: Job) -> dict[Job, list[int]]:
        """The job with the microbatches of one update, and the schedules that take so many."""
        pp, found = job.mesh.pp, dict[Job, list[int]]()
        packed = cache(partial(update_job, job))
        for number in range(len(self._schedules(pp))):
            found.setdefault(packed(self._multiple(pp, number)), []).append(number)
        return found

    def _find_multiple(self, pp: int, number: int) -> int:
        choice = self._schedules(pp)[number] | {"parallel.pp": pp}
        return microbatch_multiple(self.space.section(choice).parallel)

    def _recomputations(self, above: Overrides, base: Job, numbers: list[int]) -> Iterator[Branch]:
        asked = self.space.fixed.keys() & {"parallel.schedule", "parallel.virtual_stages"}
        is_one_stage = base.mesh.pp == 1 and not asked
        for choice in space.recomputations(self.space, base.mesh.pp):
            if not (job := self.space.job(overrides := above | choice)):
                continue
            job = replace(job, microbatches=base.microbatches)
            # A count of layers to recompute is for each stage, and the stages are not known yet.
            holds = is_one_stage or (job.recompute_layers, job.recompute_every) == (None, 1)
            children = partial(self._pipelines, overrides, job, numbers)
            bounds = self._mean_rank(overrides, job, holds)
            yield _branch(overrides, *bounds, Depth.RECOMPUTATION, children)

    def _mean_rank(self, overrides: Overrides, job: Job, holds: bool) -> tuple[float, float]:
        """The mean rank has a share of the work and weights, and of a microbatch if it `holds`."""
        whole, pp = self._passes(job).stages((job.model.layers,), job.recompute_layers), job.mesh.pp
        may_pair = pp > 1 or "parallel.schedule" in self.space.fixed or "ep" in job.overlap
        may_pair |= job.mesh.ep > 1 and len(self._schedules(pp)) > 1
        scale = whole.paired_scale if may_pair else 1.0
        costs = whole.of("F") + np.minimum(whole.of("B"), whole.of("IW"))
        time_ns = least_ns(costs, scale, may_pair and self._hides(job))[0] * job.microbatches
        states = [each.state @ whole.elements[0] for _, each in self._shardings.like(job)]
        shares = np.array([[job.microbatches / pp]])
        trainer_ns = self._trainer_ns(job, time_ns / pp, (job.model.layers,), shares)
        memory_bytes = (min(states) + whole.of("F")[0, HELD] * holds) / pp
        return self._step_ns(overrides, trainer_ns), memory_bytes

    def _trainer_ns(
        self, job: Job, update_ns: float, split: tuple[int, ...], forwards: Floats
    ) -> float:
        """The trainer's part of a step. No update begins until some rank has done the extras."""
        extras_ns = np.zeros(len(forwards))
        for other, times, shape, trains in self._extras(job):
            passes, own = self._passes_of(other, shape), tuple(split_for(other.model, split))
            costs, scale = passes.scoring(own), 1.0
            if trains:
                stages = passes.stages(own, job.recompute_layers)
                costs = stages.of("F") + np.minimum(stages.of("B"), stages.of("IW"))
                scale = stages.paired_scale
            costs = forwards @ costs
            costs[:, LAUNCHING] = 0  # the host may be ahead
            extras_ns += times * least_ns(costs, scale, trains)
        return float(self._updates(job)[0] * update_ns + extras_ns.min())

    def _step_ns(self, overrides: Overrides, trainer_ns: float) -> float:
        options = self.generators.options(overrides)
        return min((each.step_ns(trainer_ns) for each in options), default=0)

    def _pipelines(self, above: Overrides, job: Job, numbers: list[int]) -> Iterator[Branch]:
        passes, pp = self._passes(job), job.mesh.pp
        weights = np.array([each for _, each in self._shardings.like(job)])
        # Documents are balanced by their mean, which depends on the whole batch.
        splits = cache(partial(self._splits, job if job.data else _layers_key(job), pp))
        for number in numbers:
            choice, key = self._schedules(pp)[number], (pp, job.microbatches, number)
            if (counts := self._pass_counts(*key)) is None:
                continue
            if "training.overlap.ep" in choice and not (job.mesh.ep > 1 and counts.has_pairs):
                continue
            for split, name in splits(counts.forwards.shape[1]).items():
                stages = passes.stages(split, job.recompute_layers)
                time_ns = work.work_ns(counts, stages, self._hides(job), _is_steady(job))
                memory_bytes = work.least_bytes(counts, stages, weights).min()
                overrides = above | choice | {"parallel.layer_split": name}
                children = partial(self._leaves, overrides, job, key, split, time_ns)
                step_ns = self._step_ns(
                    above, self._trainer_ns(job, time_ns, split, counts.forwards)
                )
                yield _branch(overrides, step_ns, memory_bytes, Depth.PIPELINE, children)

    def _leaves(
        self, above: Overrides, job: Job, key: _OrdersKey, split: tuple[int, ...], time_ns: float
    ) -> Iterator[Branch]:
        passes = self._passes(job)
        stages = passes.stages(split, job.recompute_layers)
        counts, graph = self._pass_counts(*key), self._graph(key, len(stages.costs))
        assert counts
        if not _is_steady(job):
            time_ns = max(time_ns, path.path_ns(graph, stages, self._hides(job)))
        choices, each = zip(*self._shardings.like(job))
        weights = np.array(each)
        least_bytes = np.maximum(
            work.least_bytes(counts, stages, weights), path.path_bytes(graph, stages, weights)
        )
        for choice, memory_bytes in zip(choices, least_bytes):
            if not self.space.allows(above | choice):
                continue
            own_ns = time_ns
            if not _is_steady(job) and (
                gather_ns := self._shardings.gather_ns(job, choice, passes)
            ):
                gathers_ns = gather_ns * np.array(split, float)
                own_ns = max(
                    time_ns, work.gathering_ns(counts, stages, self._hides(job), gathers_ns)
                )
            trainer_ns = self._trainer_ns(job, own_ns, split, counts.forwards)
            for option in self.generators.options(above):
                overrides = above | choice | option.overrides
                yield _branch(overrides, option.step_ns(trainer_ns), memory_bytes, Depth.LAYOUT)

    def _hides(self, job: Job) -> bool:
        """Whether a pair of passes may hide its experts' all-to-alls."""
        return job.mesh.ep > 1 and self.space.scenario.training.overlap.ep is not False

    def _passes(self, job: Job) -> Passes:
        return self._passes_of(job, self._updates(job)[1])

    def _passes_of(self, job: Job, shape: Microbatch | None) -> Passes:
        """Jobs share their passes if their layers are the same, on groups that lie alike."""
        shapes = self._shapes(job.mesh)
        lie = tuple(tuple(map(communication.signature, each)) for each in shapes.values())
        job = replace(job, recompute_layers=None)
        key = _layers_key(job), lie, shape
        if key not in self._known_passes:
            transfer_ns = communication.least_ns(shapes.__getitem__, self.space.cost_model(job))
            self._known_passes[key] = Passes(job, self.space.cost_models(job), transfer_ns, shape)
        return self._known_passes[key]

    def _find_shapes(self, mesh: Mesh) -> dict[str, list[GroupTopology]]:
        """Find how a layer's groups lie in the network, along the first pipeline."""
        mesh = replace(mesh)  # its grids are large, and go with this copy
        groups, ranks = mesh.groups(), mesh.grid[:, 0, 0, 0]
        sizes = {"tp": mesh.tp, "cp": mesh.cp, "cp-ring": mesh.cp}
        sizes |= {"ep": mesh.ep, "expert-tp": mesh.expert_tp}
        roles = [role for role, size in sizes.items() if size > 1]
        roles += ["self"] * bool(self.space.plain.job.dispatch_sync_s)
        return {
            r: communication.shapes_near(self._router, self._gpus, groups[r], ranks) for r in roles
        }

    def _orders(self, pp: int, microbatches: int, number: int) -> Orders:
        layouts, plain = self.space, self.space.plain.job
        section = layouts.section(self._schedules(pp)[number])
        parallel = section.parallel
        if isinstance(name := parallel.schedule, str) and (entry := SCHEDULES.get(name)):
            # Directly, as a refusal would spend most of the search on looking for its advice.
            chunks = (entry.takes_chunks and parallel.virtual_stages) or entry.chunks
            habits = (
                plain.framework.pipeline_runtime,
                parallel.microbatch_group,
                "ep" in plain.overlap or bool(section.training.overlap.ep),
            )
            return orders_of(name, pp, microbatches, chunks, *habits)
        job = replace(plain, mesh=Mesh(pp=pp), microbatches=microbatches, post_training=None)
        return resolve_pipeline(section, job, layouts.plain.cost_model, layouts.source, []).orders

    def _count_passes(self, pp: int, microbatches: int, number: int) -> work.PassCounts | None:
        """Count a schedule's passes, or return None if it refuses these ranks and microbatches."""
        name = self._schedules(pp)[number]["parallel.schedule"]
        is_plain = isinstance(name, str) and name in SCHEDULES
        is_plain &= not self.space.scenario.parallel.microbatch_group
        if is_plain and microbatches > 2 * pp and microbatches % pp == 0:
            few = self._pass_counts(pp, 2 * pp, number)
            return few and work.repeated(few, microbatches / (2 * pp))
        try:
            return work.pass_counts(self._orders(pp, microbatches, number))
        except (ScenarioError, ScheduleError):
            return None

    def _splits(self, layers: Job, pp: int, stages: int) -> dict[tuple[int, ...], object]:
        """Return the distinct splits of layers, each under its plainest name."""
        key = stages, pp > 1, layers
        if key not in self._known_splits:
            found = self._known_splits[key] = {}
            for name in space.splits(self.space, pp):
                parallel = self.space.scenario.parallel.model_copy(update={"layer_split": name})
                with suppress(ScenarioError):
                    split = split_of(parallel, layers, self.space.cost_model(layers), stages)
                    found.setdefault(tuple(split), name)
        return self._known_splits[key]


def _layers_key(job: Job) -> Job:
    """The job without its pipeline and replicas, which do not change its layers.

    Every other field stays, so jobs that differ in a new field never share an entry of a cache.
    """
    mesh = job.mesh
    return replace(job, mesh=replace(mesh, pp=1, dp=mesh.dp * mesh.pp), microbatches=1)


def _is_steady(job: Job) -> bool:
    """Steps overlap, so a step's time is their period: it has no fill or drain."""
    return "steps" in job.overlap and job.mesh.pp > 1
