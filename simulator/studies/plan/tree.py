"""The layouts as a tree, each branch with bounds that hold for every layout under it.

From the root: degrees and microbatch, recomputation, the pipeline, and last the ZeRO stage.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache, lru_cache, partial
from itertools import accumulate, pairwise

import numpy as np

from schedules.job import Job
from schedules.layers.parts import Layer, Part, Tensor
from schedules.mesh import Mesh
from schedules.policies.optimizer import resident
from schedules.policies.walk import Walk
from simulator.engine.inputs import NS
from simulator.errors import ScenarioError
from simulator.scenario.pipeline import resolve_pipeline, split_of
from simulator.studies.plan import orders, space, wires
from simulator.studies.plan.passes import Passes, alone_ns, paired_ns, total
from simulator.studies.variants import Row
from topologies.groups import Shape
from topologies.network import Floats

_MANY = 2**30  # weights, so that rounding their bytes matters little
_SURELY = 1 - 1e-6  # leaves room for the rounding of sums
_CHARTS_KEPT = 400


@dataclass(frozen=True, eq=False)
class Branch:
    settings: Row
    time_s: float
    memory_bytes: float
    depth: int = 0
    children: Callable[[], Iterator[Branch]] | None = None  # None for a whole layout


class Tree:
    def __init__(self, layouts: space.Space) -> None:
        self.space = layouts
        plain = layouts.plain
        self._router = plain.hardware.router(hosts=bool(plain.job.offload))
        self._gpus = np.array(plain.gpus)
        self._shapes = cache(self._find_shapes)
        self._passes: dict[object, Passes] = {}
        self._chart = lru_cache(_CHARTS_KEPT)(self._draw_chart)
        self._weight_bytes = cache(_weight_bytes)

    def roots(self) -> Iterator[Branch]:
        """Unpriced, so that making them is quick."""
        for settings in space.meshes(self.space):
            if job := self.space.job(settings | {"parallel.zero": 0}):
                yield Branch(settings, 0.0, 0.0, 0, partial(self._priced, settings, job))

    def _priced(self, settings: Row, job: Job) -> Iterator[Branch]:
        """As the job is, without recomputation unless that is set: more of it only adds work."""
        children = partial(self._recomputations, settings, job)
        yield Branch(settings, *self._mean_rank(job, holds=False), 1, children)

    def _recomputations(self, above: Row, base: Job) -> Iterator[Branch]:
        for choice in space.recomputations(self.space, base.mesh.pp):
            job = self.space.job(above | choice | {"parallel.zero": 0})
            assert job
            holds = job.mesh.pp == 1 or (job.recompute_layers, job.recompute_every) == (None, 1)
            children = partial(self._pipelines, above | choice, job)
            yield Branch(above | choice, *self._mean_rank(job, holds), 2, children)

    def _mean_rank(self, job: Job, holds: bool) -> tuple[float, float]:
        """Its share of the work and the weights; and, if it `holds` them, of one microbatch."""
        whole, pp = self._passes_of(job).stage(0, job.model.layers, True, True), job.mesh.pp
        costs = whole.costs
        may_pair = pp > 1 or "parallel.schedule" in self.space.fixed or "ep" in job.overlap
        ways = [total(costs[kind] for kind in kinds) for kinds in ("FB", "FIW")]
        time_ns = min(
            paired_ns(way, whole.paired_scale, self._hides(job)) if may_pair else alone_ns(way)
            for way in ways
        )
        sizes = [self._state(job, each) @ whole.elements for each in self._shardings(job)]
        held = costs["F"].held_bytes * (holds and "activations" not in job.offload)
        memory_bytes = float(min(sizes, default=np.inf)) + held
        return _SURELY * time_ns * job.microbatches / pp / NS, _SURELY * memory_bytes / pp

    def _pipelines(self, above: Row, job: Job) -> Iterator[Branch]:
        passes, pp = self._passes_of(job), job.mesh.pp
        steady = "steps" in job.overlap and pp > 1
        least = np.min([self._state(job, each) for each in self._shardings(job)], axis=0)
        splits = cache(partial(self._splits, job))
        for number, choice in enumerate(space.schedules(self.space, pp)):
            chart = self._chart((pp, job.microbatches), number)
            for split, name in splits(chart.stages).items() if chart else ():
                assert chart
                spans = enumerate(pairwise(accumulate(split, initial=0)))
                stages = [passes.stage(a, b, n == 0, n == len(split) - 1) for n, (a, b) in spans]
                elements = np.array(
                    [np.sum([stages[s].elements for s in own], axis=0) for own in chart.stages_of]
                )
                held = orders.activation_bytes(chart, stages) * ("activations" not in job.offload)
                time_s = _SURELY * orders.least_ns(chart, stages, self._hides(job), steady) / NS
                settings = above | choice | {"parallel.layer_split": name}
                children = partial(self._leaves, settings, job, time_s, elements, held)
                yield Branch(settings, time_s, _fullest(elements, least, held), 3, children)

    def _leaves(
        self, above: Row, job: Job, time_s: float, elements: Floats, held: Floats
    ) -> Iterator[Branch]:
        for choice in self._shardings(job):
            memory_bytes = _fullest(elements, self._state(job, choice), held)
            yield Branch(above | choice, time_s, memory_bytes, 4)

    def _hides(self, job: Job) -> bool:
        return job.mesh.ep > 1 and self.space.scenario.training.overlap.ep is not False

    def _shardings(self, job: Job) -> Iterator[Row]:
        return space.shardings(self.space, job)

    def _state(self, job: Job, sharding: Row) -> Floats:
        """Bytes of model state for a dense weight, and for an expert's."""
        mesh = job.mesh
        settings = zip(space.MESH_KEYS, (mesh.tp, mesh.cp, mesh.pp, mesh.ep))
        return self._weight_bytes(self.space, (*settings, *sharding.items()))

    def _passes_of(self, job: Job) -> Passes:
        """Shared by jobs whose layers are the same, on groups that lie alike."""
        mesh, shapes = job.mesh, self._shapes(job.mesh)
        lie = tuple(tuple(map(wires.signature, each)) for each in shapes.values())
        redone = job.recompute, job.recompute_modules, job.recompute_layers
        key = mesh.tp, mesh.cp, mesh.ep, job.micro, redone, lie
        if key not in self._passes:
            transfer_ns = wires.least_ns(shapes.__getitem__)
            self._passes[key] = Passes(job, self.space.gpu_types, transfer_ns)
        return self._passes[key]

    def _find_shapes(self, mesh: Mesh) -> dict[str, list[Shape]]:
        """Of the groups within a layer, along the first pipeline."""
        mesh = replace(mesh)  # its grids are large, and go with this copy
        groups, ranks = mesh.groups(), mesh.grid[:, 0, 0, 0]
        roles = {"tp": mesh.tp, "cp": mesh.cp, "cp-ring": mesh.cp}
        roles |= {"ep": mesh.ep, "expert-tp": mesh.expert_tp}
        return {
            role: wires.shapes_near(self._router, self._gpus, groups[role], ranks)
            for role, size in roles.items()
            if size > 1
        }

    def _draw_chart(self, counts: tuple[int, int], number: int) -> orders.Chart | None:
        """None if the schedule cannot take these numbers of ranks and microbatches."""
        layouts, (pp, microbatches) = self.space, counts
        choice = list(space.schedules(layouts, pp))[number]
        (lightest,) = layouts.values(
            "parallel.layer_split", ["ends-lighter" if layouts.shape else "even"]
        )
        section = layouts.section(choice | {"parallel.layer_split": lightest})
        job = replace(layouts.plain.job, mesh=Mesh(pp=pp), microbatches=microbatches)
        try:
            pipeline = resolve_pipeline(section, job, layouts.gpu_types[0], layouts.source, [])
        except ScenarioError:
            return None
        return orders.chart_of(pipeline.orders)

    def _splits(self, job: Job, stages: int) -> dict[tuple[int, ...], object]:
        """The distinct ones, each under its plainest name."""
        found: dict[tuple[int, ...], object] = {}
        for name in space.splits(self.space, job.mesh.pp):
            parallel = self.space.section({"parallel.layer_split": name}).parallel
            with suppress(ScenarioError):
                split = split_of(parallel, job, self.space.gpu_types[0], stages)
                found.setdefault(tuple(split), name)
        return found


def _fullest(elements: Floats, weight_bytes: Floats, held: Floats) -> float:
    return _SURELY * float((elements @ weight_bytes + held).max())


def _weight_bytes(layouts: space.Space, settings: tuple[tuple[str, object], ...]) -> Floats:
    job = layouts.job(dict(settings) | {"batch.micro": 1})
    assert job
    sizes = []
    for expert in (False, True):
        layer = Layer("layer", (Part(tensors=(Tensor(_MANY, expert),)),), 0, 0)
        sizes.append(sum(resident(Walk(job, 0, {0: [(0, layer)]}, (), {}, [0]))) / _MANY)
    return np.array(sizes)
