"""What to change in a job that does not fit, or barely fits."""

from collections.abc import Iterator
from dataclasses import replace

from schedules.conflicts import refusals
from schedules.job import Job
from schedules.kernels import BYTES
from schedules.layers.ends import table
from schedules.layers.loss import LOSSES
from schedules.ops import Memory
from simulator.units import format_bytes

_TIPS = 3
_LEAST_SHARE = 0.02  # of the peak, for a change to be worth naming

Tip = tuple[float, str]  # roughly the bytes that it frees, and the text


def memory_advice(job: Job, peak: Memory) -> list[str]:
    """Changes that would free memory, with the one that frees the most first."""
    logits = _logits_in(job, peak)
    tips = [
        *_on_loss(job, sum(logits)),
        *_on_layers(job, peak.activations - logits.activations),
        *_on_tokens(job, peak, logits),
        *_on_sharding(job, peak),
        *_on_state(job, peak),
    ]
    ranked = sorted(tips, reverse=True)
    return [text for size, text in ranked[:_TIPS] if size > _LEAST_SHARE * sum(peak)]


def _loss_memory(job: Job) -> Memory:
    """What the loss of one microbatch saves, and the most that it needs beside that."""
    loss, logits = LOSSES[job.loss](job), job.tokens * table(job).shape[0]
    workspace = max(loss.forward_workspace, loss.backward_workspace) * job.framework.real
    return Memory(activations=round(loss.saved * logits), buffers=round(workspace * logits))


def _logits_in(job: Job, peak: Memory) -> Memory:
    """The loss's part of the peak, which is nothing if the peak falls elsewhere."""
    if not job.model.has_shape:
        return Memory()
    loss = _loss_memory(job)
    # Only its workspace tells the stage that has the loss from the others.
    is_known = job.mesh.pp == 1 or loss.buffers
    is_held = peak.activations >= loss.activations and peak.buffers >= loss.buffers / 2
    return loss if is_known and is_held else Memory()


def _on_loss(job: Job, held: int) -> Iterator[Tip]:
    if not held or not job.framework.real or job.loss == "fused-linear":
        return
    amount = format_bytes(held)
    if not job.framework.chunks_head:
        freed = held - sum(_loss_memory(replace(job, loss="fused-linear")))
        yield freed, f"training.loss: fused-linear avoids most of the {amount} of logits"
    elif job.loss == "chunked":
        yield held / 2, f"more training.loss_chunks shrink the {amount} of logits"
    else:
        freed = held - sum(_loss_memory(replace(job, loss="chunked")))
        yield freed, f"training.loss: chunked avoids most of the {amount} of logits"


def _on_layers(job: Job, held: int) -> Iterator[Tip]:
    """Ways to keep less of what the layers save."""
    amount = format_bytes(held)
    if job.recompute != "full":
        yield held, f"training.recompute: full shrinks the {amount} of activations"
    elif job.recompute_layers is not None and job.recompute_layers < job.model.layers / job.mesh.pp:
        yield held / 2, f"more training.recompute_layers shrink the {amount} of activations"
    elif job.keep and not job.keep_on_host:
        yield held / 2, f"fewer outputs in training.keep shrink the {amount} of activations"
    if not job.model.has_shape:  # a profile's sizes are as given
        return
    if job.mesh.tp > 1 and not job.sequence_parallel:
        yield held / 3, "parallel.sequence_parallel: true splits the rest of the activations"
    if "activations" not in job.offload:
        yield held / 4, "training.offload: [activations] keeps most activations on the host"


def _on_tokens(job: Job, peak: Memory, logits: Memory) -> Iterator[Tip]:
    """Ways to give a GPU fewer tokens at once."""
    if not job.model.has_shape:
        return
    # A gathered layer is a buffer too, but does not shrink with the tokens.
    held = peak.activations + (logits.buffers if job.gathers_weights else peak.buffers)
    if job.micro > 1:
        cannot_accumulate = job.optimizer_in_backward or _keeps_whole_gradients(job)
        keys = "batch.micro, with a smaller batch.global," if cannot_accumulate else "batch.micro"
        freed = (peak.activations + logits.buffers) / 2
        yield freed, f"a smaller {keys} shrinks the activations in proportion"
    else:
        amount = format_bytes(peak.activations + logits.buffers)
        how = "a larger tp or cp splits" if job.mesh.grid.size > 1 else "a shorter seq_len shrinks"
        yield held / 2, f"{how} the {amount} of activations" + " and logits" * any(logits)


def _keeps_whole_gradients(job: Job) -> bool:
    """Whether accumulating microbatches would keep gradients that are otherwise sharded."""
    is_sharded = job.gathers_weights and job.mesh.replicas(False) > 1
    return job.framework.accumulates_unsharded and is_sharded and not job.lora


def _on_sharding(job: Job, peak: Memory) -> Iterator[Tip]:
    weights, replicated = peak.parameters + peak.gradients, job.mesh.replicas(False) > 1
    most_zero = job.framework.most_zero_in_pipeline if job.mesh.pp > 1 else 3
    if replicated and job.zero == 0:
        amount = format_bytes(peak.optimizer)
        yield peak.optimizer, f"parallel.zero: 1 shards the {amount} of optimizer state"
    if replicated and job.zero < 3 <= most_zero:
        amount = format_bytes(weights)
        yield weights, f"parallel.zero: 3 shards the {amount} of weights and gradients"
    if _keeps_whole_gradients(job) and job.microbatches > 1:
        once = job.micro * job.mesh.dp
        yield peak.gradients, f"batch.global: {once} avoids the whole gradients of accumulation"
    state = weights + peak.optimizer
    more = "more GPUs" if job.zero == 3 else "more GPUs on tp or pp"
    if job.zero < 3 and job.framework.schedules == ():  # it has no pipeline
        more = "more GPUs, with parallel.zero: 3,"
    yield state / 2, f"{more} split the {format_bytes(state)} of model state"


def _on_state(job: Job, peak: Memory) -> Iterator[Tip]:
    """Ways to keep less model state on the GPU, with the same layout."""
    framework, optimizer = job.framework, format_bytes(peak.optimizer)
    parameters = format_bytes(peak.parameters)
    if _may_offload(job, "optimizer"):
        yield peak.optimizer / 2, f"training.offload: [optimizer] moves {optimizer} to the host"
    if _may_offload(job, "parameters") and framework.offloads_gradients:
        both = ", ".join(sorted(job.offload | {"parameters"}))
        yield peak.parameters / 2, f"training.offload: [{both}] moves {parameters} to the host"
    if job.lora and job.lora.base != "nf4":
        text = f"training.lora.base: nf4 shrinks the {parameters} of weights to about a quarter"
        yield peak.parameters * (1 - BYTES["nf4"] / job.element_bytes), text
    if job.optimizer != "adam" or "optimizer" in job.offload:
        return
    if framework.master_remainders and job.moment_dtype == "fp32":
        yield peak.optimizer / 3, f"training.moment_dtype: bf16 shrinks the {optimizer} of state"
    elif framework.autocast and BYTES[job.moment_dtype] > 1:  # bitsandbytes plugs into PyTorch
        freed = peak.optimizer * (1 - 1 / BYTES[job.moment_dtype])
        yield freed, f"training.optimizer: adam8bit shrinks the {optimizer} of optimizer state"
    if not job.fuses("optimizer") and not peak.activations and not job.optimizer_in_backward:
        freed = min(peak.buffers, peak.optimizer // 2)  # the peak is that of the update
        yield freed, f"training.fusions: [optimizer] saves the update's {format_bytes(freed)} copy"


def _may_offload(job: Job, what: str) -> bool:
    return what not in job.offload and not any(refusals(replace(job, offload=job.offload | {what})))
