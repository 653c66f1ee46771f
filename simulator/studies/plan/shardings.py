"""The ways in which a mesh can shard its weights, with what each costs at the least."""

from dataclasses import replace
from functools import cache, partial
from typing import NamedTuple

import numpy as np

from schedules.job import Job
from schedules.mesh import Mesh
from schedules.parts import Layer
from simulator.scenario.read.source import Overrides
from simulator.studies.changes import values
from simulator.studies.changes.values import POOL
from simulator.studies.plan import choices
from simulator.studies.plan.bounds import communication
from simulator.studies.plan.bounds.passes import Passes
from simulator.studies.plan.bounds.traffic import Traffic, traffic_of
from simulator.studies.plan.bounds.weights import weight_bytes
from simulator.studies.plan.space import Space
from topologies.collectives.groups import GroupTopology
from topologies.network import Floats
from topologies.routing.router import Router


class _Sharding(NamedTuple):
    choice: Overrides
    job: Job
    layers: object  # equal for shardings that have the same layers


class Alike(NamedTuple):
    """The shardings under which a job's layers stay as they are, with a row for each."""

    choices: list[Overrides]
    weights: Floats  # stacks `WeightBytes`
    traffic: Traffic


class Shardings:
    """The ZeRO stages and shard groups of each mesh, worked out once."""

    def __init__(self, layouts: Space, router: Router) -> None:
        self._space, self._router, self._gpus = layouts, router, np.array(layouts.plain.gpus)
        self._known: dict[Mesh, list[_Sharding]] = {}
        self._known_alike: dict[object, Alike] = {}
        self._shapes = cache(self._find_shapes)

    def unlike(self, job: Job) -> list[Overrides]:
        """Return the first of each set of this mesh's shardings that have the same layers."""
        firsts: dict[object, Overrides] = {}
        for choice, _, layers in self._of(job):
            firsts.setdefault(layers, choice)
        return list(firsts.values())

    def like(self, job: Job, passes: Passes) -> Alike:
        """The shardings with this job's layers. Its microbatch and recomputation do not matter."""
        own = _effect_on_layers(job)
        if (job.mesh, own) not in self._known_alike:
            alike, layers = [x for x in self._of(job) if x.layers == own], passes.inner_layers()
            traffic = zip(*(self._traffic(each.job, layers) for each in alike))
            self._known_alike[job.mesh, own] = Alike(
                [each.choice for each in alike],
                np.array([weight_bytes(each.job) for each in alike]),
                Traffic(*map(np.array, traffic)),
            )
        return self._known_alike[job.mesh, own]

    def _traffic(self, job: Job, layers: set[Layer]) -> Traffic:
        transfers = communication.least(partial(self._shapes, job.mesh), self._space.gpu_types)
        return traffic_of(job, layers, transfers)

    def _find_shapes(self, mesh: Mesh, role: str) -> list[GroupTopology]:
        mesh = replace(mesh)  # its grids are large, and go with this copy
        groups, ranks = mesh.groups()[role], mesh.grid[:, 0, 0, 0]
        return communication.shapes_near(self._router, self._gpus, groups, ranks)

    def _of(self, job: Job) -> list[_Sharding]:
        if job.mesh not in self._known:
            self._known[job.mesh] = [
                _Sharding(choice, sharded, _effect_on_layers(sharded))
                for choice in choices.shardings(self._space, job)
                if (sharded := self._sharded(job, choice))
            ]
        return self._known[job.mesh]

    def _sharded(self, job: Job, choice: Overrides) -> Job | None:
        mesh = job.mesh
        degrees = dict(zip(choices.MESH_KEYS, (mesh.tp, mesh.cp, mesh.pp, mesh.ep)))
        if self._space.generates:
            degrees[POOL] = len(self._gpus) - mesh.size
        return self._space.job(degrees | {"batch.micro": values.examples(job, job.micro)} | choice)


def _effect_on_layers(job: Job) -> object:
    """Return all that the layers read of the ZeRO stage."""
    return job.autocasts, job.grad_dtype, bool(job.fp8_gather and job.zero)
