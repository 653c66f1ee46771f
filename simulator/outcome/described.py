"""What only a job described by a scenario knows: its model, its layout and how far to trust it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from schedules.post_training.rollouts import microbatches_of
from simulator.engine.inputs import Placed
from simulator.outcome.memory_verdict import HostMemory, fullest_host_bytes
from simulator.outcome.of_scenario import ScenarioOutcome
from simulator.outcome.trust.estimate import Trust, trust_of
from simulator.scenario.resolve.setup import Setup
from topologies.network import Ints

_TRAFFIC = {"tp": "tensor", "cp": "context", "ep": "expert", "pp": "pipeline", "dp": "data"}


@dataclass(frozen=True, eq=False, kw_only=True)
class DescribedOutcome(ScenarioOutcome[Setup]):
    """A replay of the ops that we wrote for a scenario's job."""

    adviser: Callable[["DescribedOutcome"], list[str]] | None = None  # finds changes that fit
    cluster_jobs: Sequence[Placed] = ()  # all those on the cluster, which may share its hosts
    run_name: str = ""  # in a comparison, whose runs may share a scenario

    @property
    def title(self) -> str:
        return (self.run_name or self.scenario_name) if self.neighbours else self.name

    @property
    def stages(self) -> Ints:
        mesh = self.setup.job.mesh
        return mesh.grid.reshape(mesh.pp, -1)

    @property
    def coordinates(self) -> dict[str, Ints]:
        grid = self.setup.job.mesh.grid
        places = np.unravel_index(np.argsort(grid.ravel()), grid.shape)
        beyond = np.full(self.gpus - grid.size, -1)  # ranks that only generate are on no axis
        return {a: np.append(own, beyond) for a, own in zip(("pp", "dp", "cp", "tp"), places)}

    @property
    def microbatches(self) -> int:
        return microbatches_of(self.setup.pipeline.orders)

    @cached_property
    def host_memory(self) -> HostMemory:
        hardware = self.setup.hardware
        others = [job for job in self.cluster_jobs if job is not self.placed]
        replays = filter(None, (self, self.worst))
        held = max(fullest_host_bytes(each.placed, others, hardware.nodes) for each in replays)
        return HostMemory(held, hardware.host_bytes)

    @cached_property
    def memory_advice(self) -> list[str]:
        """Changes that would make the job fit. They take replays, so only single runs have any."""
        if self.neighbours:
            return self.jobs[0].memory_advice
        return self.adviser(self) if self.adviser else []

    @cached_property
    def trust(self) -> Trust | None:
        """How far a real run's step time may differ. An aborted job has no step time."""
        if self.abort:
            return None
        return trust_of(self.setup, self.mean_breakdown_s, self.mean_host_wait_s)

    def traffic_name(self, axis: str) -> str:
        job = self.setup.job
        if axis == "dp" and job.uses_host_memory:
            alone = job.mesh.replicas(False) == 1
            return "offload traffic" if alone else "data-parallel and offload traffic"
        return f"{_TRAFFIC[axis]}-parallel traffic"
