"""The ways in which a mesh can shard its weights, with what each costs at the least."""

from typing import NamedTuple

import numpy as np

from schedules.job import Job
from schedules.mesh import Mesh
from schedules.policies.fsdp import gather_of_each_forward
from simulator.scenario.read.source import Overrides
from simulator.studies.changes import values
from simulator.studies.changes.values import POOL
from simulator.studies.plan import space
from simulator.studies.plan.bounds import communication
from simulator.studies.plan.bounds.passes import Passes
from simulator.studies.plan.bounds.weights import WeightBytes, weight_bytes
from topologies.routing.router import Router


class _Sharding(NamedTuple):
    choice: Overrides
    weights: WeightBytes
    layers: object  # equal for shardings that have the same layers


class Shardings:
    """The ZeRO stages and shard groups of each mesh, worked out once."""

    def __init__(self, layouts: space.Space, router: Router) -> None:
        self._space, self._router, self._gpus = layouts, router, np.array(layouts.plain.gpus)
        self._known: dict[Mesh, list[_Sharding]] = {}
        self._known_gathers: dict[object, int] = {}

    def unlike(self, job: Job) -> list[Overrides]:
        """Return the first of each set of this mesh's shardings that have the same layers."""
        firsts: dict[object, Overrides] = {}
        for choice, _, layers in self._of(job):
            firsts.setdefault(layers, choice)
        return list(firsts.values())

    def like(self, job: Job) -> list[tuple[Overrides, WeightBytes]]:
        """The shardings under which the job's layers stay as they are."""
        own = _effect_on_layers(job)
        return [(choice, weights) for choice, weights, layers in self._of(job) if layers == own]

    def gather_ns(self, job: Job, choice: Overrides, passes: Passes) -> int:
        """The least time of the all-gather that a layer's forward waits for under FSDP, or 0."""
        key = job.mesh, *choice.values()
        if key not in self._known_gathers:
            sharded = self._sharded(job, choice)
            assert sharded
            mesh = sharded.mesh
            transfer_ns = communication.least_ns(
                lambda role: communication.shapes_near(
                    self._router, self._gpus, mesh.groups()[role], mesh.grid[:, 0, 0, 0]
                )
            )
            gathers = (gather_of_each_forward(sharded, layer) for layer in passes.inner_layers())
            self._known_gathers[key] = min(transfer_ns(op) if op else 0 for op in gathers)
        return self._known_gathers[key]

    def _of(self, job: Job) -> list[_Sharding]:
        if job.mesh not in self._known:
            self._known[job.mesh] = [
                _Sharding(choice, weight_bytes(sharded), _effect_on_layers(sharded))
                for choice in space.shardings(self._space, job)
                if (sharded := self._sharded(job, choice))
            ]
        return self._known[job.mesh]

    def _sharded(self, job: Job, choice: Overrides) -> Job | None:
        mesh = job.mesh
        degrees = dict(zip(space.MESH_KEYS, (mesh.tp, mesh.cp, mesh.pp, mesh.ep)))
        if self._space.generates:
            degrees[POOL] = len(self._gpus) - mesh.size
        return self._space.job(degrees | {"batch.micro": values.examples(job, job.micro)} | choice)


def _effect_on_layers(job: Job) -> object:
    """Return all that the layers read of the ZeRO stage."""
    return job.autocasts, job.grad_dtype, bool(job.fp8_gather and job.zero)
