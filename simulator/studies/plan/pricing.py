"""The least costs of each layout's layers, shared by all the layouts that have the same ones."""

from dataclasses import replace
from functools import cache

import numpy as np

from schedules.build.loads import spread_load, spread_matters
from schedules.job import Job
from schedules.layers.context import ExpertLoad, Microbatch
from schedules.mesh import Mesh
from schedules.post_training.scorers import split_for
from simulator.engine.inputs import NS
from simulator.studies.plan.bounds import communication
from simulator.studies.plan.bounds.passes import LAUNCHING, Passes, least_ns
from simulator.studies.plan.bounds.phases import extras_of, handling_s, updates_of
from simulator.studies.plan.space import Space
from topologies.collectives.groups import GroupTopology
from topologies.network import Floats
from topologies.routing.router import Router


class Pricing:
    """Prices the passes of a job, and of the other models that its trainer runs."""

    def __init__(self, layouts: Space, router: Router, splits_backward: bool) -> None:
        self._space, self._router, self._gpus = layouts, router, np.array(layouts.plain.gpus)
        self._splits_backward, self._shapes = splits_backward, cache(self._find_shapes)
        self._updates, self._extras = cache(updates_of), cache(lambda job: [*extras_of(job)])
        self._handling_s = cache(lambda job: handling_s(job, self._extras(job)))
        self._known_passes: dict[object, Passes] = {}

    def passes(self, job: Job) -> Passes:
        """The passes of one update."""
        return self._passes_of(job, self._updates(job)[1])

    def trainer_ns(
        self, job: Job, update_ns: Floats, split: tuple[int, ...], forwards: Floats
    ) -> Floats:
        """The trainer's part of a step. No update begins until some rank has done the extras."""
        if not job.post_training:
            return update_ns
        extras_ns = np.full(len(forwards), NS * self._handling_s(job), float)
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
        return np.asarray(self._updates(job)[0] * update_ns + extras_ns.min())

    def _passes_of(self, job: Job, shape: Microbatch | None) -> Passes:
        """Jobs share their passes if their layers are the same, on groups that lie alike."""
        shapes = self._shapes(job.mesh)
        lie = tuple(tuple(map(communication.signature, each)) for each in shapes.values())
        # The count of recomputed layers is left to the stages, but having one changes the loads.
        has_count = job.recompute_layers is not None and spread_matters(job)
        job = replace(job, recompute_layers=job.model.layers if has_count else None)
        key = layers_key(job), lie, shape
        if key not in self._known_passes:
            own, costs = self._space.cost_model(job), self._space.cost_models(job)
            transfers = communication.least(shapes.__getitem__, self._space.gpu_types, own)
            job = job if job.data or job.post_training else key[0]  # as the splits have it
            self._known_passes[key] = Passes(job, costs, transfers, shape, self._splits_backward)
        return self._known_passes[key]

    def _find_shapes(self, mesh: Mesh) -> dict[str, list[GroupTopology]]:
        """Find how a layer's groups lie in the network, along the first pipeline."""
        mesh = replace(mesh)  # its grids are large, and go with this copy
        groups, ranks = mesh.groups(), mesh.grid[:, 0, 0, 0]
        sizes = {"tp": mesh.tp, "cp": mesh.cp, "cp-ring": mesh.cp}
        sizes |= {"ep": mesh.ep, "expert-tp": mesh.expert_tp}
        roles = [role for role, size in sizes.items() if size > 1]
        roles += ["self"] * bool(self._space.plain.job.dispatch_sync_s)
        return {
            r: communication.shapes_near(self._router, self._gpus, groups[r], ranks) for r in roles
        }


def layers_key(job: Job) -> Job:
    """The job without its pipeline and replicas, unless they could lower its layers' costs.

    Every other field stays, so jobs that differ in a new field never share an entry of a cache.
    """
    mesh, load = job.mesh, spread_load(job)
    # A stage's mean load rises with pp, but the highest of its layers' loads falls.
    is_lowest = load.saved == load.kept and not (job.data or job.post_training)
    if job.model.tied_embeddings or not (is_lowest or load == ExpertLoad()):
        return replace(job, microbatches=1)
    return replace(job, mesh=replace(mesh, pp=1, dp=mesh.dp * mesh.pp), microbatches=1)
