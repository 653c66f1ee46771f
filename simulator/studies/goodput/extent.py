"""What a whole run needs to know of its job, whether that is described or recorded."""

from dataclasses import replace
from typing import NamedTuple

from schedules.build import counting
from schedules.build.batches import step_tokens
from schedules.mesh import Mesh
from schedules.policies.model_state import optimizer_bytes, stored_bytes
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

    def resized(self, dp: int) -> "Extent":
        """The same job with `dp` replicas, each with its usual batch."""
        tokens = round(self.step_tokens * dp / self.mesh.dp)
        return self._replace(mesh=replace(self.mesh, dp=dp), step_tokens=tokens)


def extent_of(setup: AnySetup) -> Extent:
    """Measure a job. Frozen weights are on disk already, so they are no part of its state."""
    if isinstance(setup, RecordedSetup):
        state_bytes = _STATE_BYTES * _trained(setup)
        return Extent(setup.mesh, setup.step_tokens, state_bytes, setup.resizing.is_sharded)
    job = setup.job
    state_bytes = sum(
        count * weight.elements * (stored_bytes(job, weight) + optimizer_bytes(job, weight))
        for weight, count in counting.weights(job.model, job.lora).items()
        if weight.trained
    )
    return Extent(job.mesh, step_tokens(job), state_bytes, bool(job.zero))


def _trained(setup: RecordedSetup) -> float:
    """A trace has no count of parameters, but its gradients' reductions tell their number."""
    recording = setup.recording
    reduced_bytes = sum(
        each.size_bytes * count * each.group.stride
        for each, count in recording.collectives.items()
        if each.group.axis == "dp" and each.kind in ("all_reduce", "reduce_scatter")
    )
    return recording.header.parameters or reduced_bytes / _GRADIENT_BYTES
