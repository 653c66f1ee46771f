"""What a whole run needs to know of its job, whether that is described or recorded."""

from dataclasses import replace
from math import ceil
from typing import NamedTuple

from schedules.build.batches import step_tokens
from schedules.build.layers import ModelLayers
from schedules.job import Job, textbook_job
from schedules.mesh import Mesh
from schedules.parts import weights_of
from schedules.policies.model_state import optimizer_bytes, stored_bytes
from schedules.post_training.scorers import critic_job
from simulator.measured.recordings.setup import RecordedSetup
from simulator.simulation.sources import AnySetup

# A recording does not show its state, so it is assumed to be Adam's in fp32, with 16-bit gradients.
_STATE_BYTES, _GRADIENT_BYTES = 12, 2


class Extent(NamedTuple):
    """A job's ranks, its tokens in a step (0 if unknown), and the state that it must save."""

    mesh: Mesh
    step_tokens: int
    state_bytes: float
    is_sharded: bool
    generator_gpus: int = 0  # beside the mesh; they fail too, but have nothing to save

    @property
    def gpus(self) -> int:
        return self.mesh.size + self.generator_gpus

    def resized(self, dp: int) -> "Extent":
        """The same job with `dp` replicas, each with its usual batch."""
        factor = dp / self.mesh.dp
        return self._replace(
            mesh=replace(self.mesh, dp=dp),
            step_tokens=round(factor * self.step_tokens),
            generator_gpus=ceil(factor * self.generator_gpus),
        )


def extent_of(setup: AnySetup) -> Extent:
    """Measure a job. Frozen weights are on disk already, so they are no part of its state."""
    if isinstance(setup, RecordedSetup):
        state_bytes = _STATE_BYTES * _trained(setup)
        return Extent(setup.mesh, setup.step_tokens, state_bytes, setup.resizing.is_sharded)
    job = setup.job
    state_bytes = _state_bytes(job)
    if job.post_training and job.post_training.method == "ppo":
        state_bytes += _state_bytes(critic_job(job))
    generator_gpus = len(setup.gpus) - job.mesh.size
    return Extent(job.mesh, step_tokens(job), state_bytes, bool(job.zero), generator_gpus)


def _state_bytes(job: Job) -> float:
    whole = textbook_job(replace(job.model, mtp_layers=0), 1)
    stack = ModelLayers(replace(whole, lora=job.lora, scalar_head=job.scalar_head))
    weights = weights_of(layer for _, layer in stack.stage(range(job.model.layers), True, True))
    return sum(
        count * weight.elements * (stored_bytes(job, weight) + optimizer_bytes(job, weight))
        for weight, count in weights.items()
        if weight.trained
    )


def _trained(setup: RecordedSetup) -> float:
    """A trace has no count of parameters, but its gradients' reductions tell their number."""
    recording = setup.recording
    reduced_bytes = sum(
        each.size_bytes * count * each.group.stride
        for each, count in recording.collectives.items()
        if each.group.axis == "dp" and each.kind in ("all_reduce", "reduce_scatter")
    )
    return recording.header.parameters or reduced_bytes / _GRADIENT_BYTES
