"""What to change in a job that does not fit."""

from collections.abc import Iterator

from schedules.job import Job
from schedules.ops import Memory
from simulator.units import format_bytes

_TIPS = 3
_LEAST_SHARE = 0.02  # of the peak, for a change to be worth naming

Tip = tuple[float, str]  # roughly the bytes that it frees, and the text


def memory_advice(job: Job, peak: Memory) -> list[str]:
    """Changes that would free memory, with the one that frees the most first."""
    ranked = sorted([*_on_activations(job, peak), *_on_state(job, peak)], reverse=True)
    return [text for size, text in ranked[:_TIPS] if size > _LEAST_SHARE * sum(peak)]


def _on_activations(job: Job, peak: Memory) -> Iterator[Tip]:
    held, amount = peak.activations, format_bytes(peak.activations)
    if job.recompute != "full":
        yield held, f"training.recompute: full shrinks the {amount} of activations"
    if not job.model.has_shape:  # a profile's sizes are as given
        return
    if job.micro > 1:
        yield held / 2, "a smaller batch.micro shrinks the activations in proportion"
    else:  # a gathered layer is a buffer too, but does not shrink with cp
        per_token = held + peak.buffers * (not job.gathers_weights)
        yield per_token / 2, f"a larger tp or cp splits the {amount} of activations"
    if job.mesh.tp > 1 and not job.sequence_parallel:
        yield held / 3, "parallel.sequence_parallel: true splits the rest of the activations"
    if "activations" not in job.offload:
        yield held / 4, "training.offload: [activations] keeps most of them on the host"


def _on_state(job: Job, peak: Memory) -> Iterator[Tip]:
    weights, optimizer = peak.parameters + peak.gradients, format_bytes(peak.optimizer)
    replicated = job.mesh.replicas(False) > 1
    if replicated and job.zero == 0:
        yield peak.optimizer, f"parallel.zero: 1 shards the {optimizer} of optimizer state"
    if replicated and job.zero < 3:
        amount = format_bytes(weights)
        yield weights, f"parallel.zero: 3 shards the {amount} of weights and gradients"
    if "optimizer" not in job.offload:
        yield peak.optimizer / 2, f"training.offload: [optimizer] moves {optimizer} to the host"
    state = weights + peak.optimizer
    more = "more GPUs" if job.zero == 3 else "more GPUs on tp or pp"
    yield state / 2, f"{more} split the {format_bytes(state)} of model state"
