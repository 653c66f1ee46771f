"""A scenario that names a recording, checked and with every choice settled."""

import os
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from schedules.mesh import Mesh
from simulator.engine.inputs import Placed, to_ns
from simulator.errors import Problem, idle, refuse
from simulator.measured.recordings.programs import RecordedCosts, gpu_named, workload_of
from simulator.measured.recordings.reader import read_recording
from simulator.measured.recordings.recording import Recording
from simulator.measured.recordings.resizing import Resizing
from simulator.scenario.read.source import Source
from simulator.scenario.resolve import job_size
from simulator.scenario.resolve.calibration import calibrated_links, resolve_calibration
from simulator.scenario.resolve.hardware import Hardware, resolve_hardware
from simulator.scenario.resolve.placement import place
from simulator.scenario.resolve.setup import not_modelled
from simulator.scenario.schema import sections as schema
from simulator.scenario.schema.calibration import FACTORS, LINK_FACTORS, Calibration
from simulator.scenario.schema.fields import validated

_MOST_OPS = 5_000_000  # of one rank in all its steps
_SETTLED = {
    **dict.fromkeys(("model", "batch", "training"), "the recorded program has settled it"),
    "parallel": "the recorded program has settled the layout; cluster.gpus sets dp",
    "jobs": "a recording has the cluster to itself",
    "cost_model": "the kernels' times are recorded",
}


@dataclass(frozen=True, eq=False)
class RecordedSetup:
    """A recorded job on a cluster. It has a `Setup`'s fields, except those that describe a job."""

    name: str
    source: Source
    scenario: schema.Scenario
    hardware: Hardware
    gpus: list[int]  # of each rank
    recording: Recording
    cost_model: RecordedCosts
    warnings: list[Problem]
    calibration: Calibration
    neighbours: tuple[()] = ()

    @cached_property
    def resizing(self) -> Resizing:
        return Resizing(self.recording, len(self.gpus))

    @property
    def mesh(self) -> Mesh:
        """The replicas, each of which is taken as one tensor-parallel group."""
        return Mesh(tp=self.resizing.unit, dp=len(self.gpus) // self.resizing.unit)

    @property
    def step_tokens(self) -> int:
        """The tokens of all the replicas in a step, or 0 if the recording does not say."""
        sharing = max([1, *(g.size for g in self.recording.groups if g.axis == "tp")])
        return round((self.recording.header.tokens or 0) * len(self.gpus) / sharing)

    @property
    def warmup_steps(self) -> int:
        """A host that never waits for its GPU enters a step ahead of it, except the first."""
        recording = self.recording
        return int(
            recording.origin != "simulator" and not any(x.syncs_host for x in recording.work)
        )

    @property
    def steps(self) -> int:
        """The scenario's `steps`, rounded up to whole runs of the recorded ones."""
        count = self.recording.step_count
        return -(-self.scenario.steps // count) * count

    def placed(self) -> Placed:
        """The job's op streams, on its GPUs."""
        repeats = self.steps // self.recording.step_count
        workload = workload_of(self.recording, self.resizing, repeats, self.warmup_steps)
        return Placed(workload, np.array(self.gpus), to_ns(self.scenario.start), self.cost_model)


def prepare_recorded(source: Source) -> RecordedSetup:
    """Check a scenario that has a `recording`, and read that."""
    with source.locating():
        job_size.check_lists(source.data)
        for key in filter(source.data.__contains__, _SETTLED):
            cause = f"cannot be given with a recording: {_SETTLED[key]}"
            raise refuse(key, cause, "remove it; to change the job, record it again")
        scenario = validated(schema.Scenario, source.data)
        recording = read_recording(source.file("recording", os.fspath(scenario.recording)))
        if len(recording.work) * scenario.steps / recording.step_count > _MOST_OPS:
            raise refuse("steps", f"would take over {_MOST_OPS:,} ops on each rank", "use fewer")
        cluster, warnings = scenario.cluster, list[Problem]()
        if cluster.graph is None and cluster.gpus is None:
            cluster = cluster.model_copy(update={"gpus": recording.gpus})
            scenario = scenario.model_copy(update={"cluster": cluster})
        hardware = resolve_hardware(cluster, scenario.seed, source, warnings)
        factors = resolve_calibration(scenario.calibration, source)
        job_size.check_faults(scenario, hardware.gpus)
        hardware = replace(hardware, described=calibrated_links(hardware.described, factors))
        gpus = place(scenario.placement, hardware.nodes, set(), scenario.seed)
        Resizing(recording, len(gpus)).check()
        gpu, recorded_on = hardware.gpu(gpus[0]), gpu_named(recording.device)
        if recorded_on is None and recording.device and not gpu.is_ideal:
            cause = (
                f"was made on a GPU that is not known, {recording.device}, so it cannot be scaled"
            )
            raise refuse("recording", cause, "set cluster.gpu to ideal, to keep the recorded times")
        if not recording.device and not gpu.is_ideal:
            cause = f"does not name its GPU, so its kernels' times are taken for the {gpu.name}'s"
            warnings.append(Problem("recording", cause))
    changed = [name for name in FACTORS if name not in LINK_FACTORS and getattr(factors, name) != 1]
    warnings += [idle(f"calibration.{name}", "on recorded kernels") for name in changed[:1]]
    warnings += not_modelled(scenario)
    costs = RecordedCosts(gpu, recorded_on=recorded_on)
    name, located = scenario.name or source.name, list(map(source.locate, warnings))
    return RecordedSetup(name, source, scenario, hardware, gpus, recording, costs, located, factors)
