"""The losses: what each saves of the logits, and what it needs beside them for a moment.

Sizes are bytes for each logit. The plain loss's were recorded from transformers and torchtitan.
"""

from collections.abc import Callable, Mapping
from typing import NamedTuple

from schedules.job import Job


class Loss(NamedTuple):
    """Bytes for each of a microbatch's logits."""

    saved: float
    forward_workspace: float
    backward_workspace: float
    forward_traffic: float
    backward_traffic: float
    chunks: int = 1  # it runs on this many pieces of the microbatch, one after another
    chunks_head: bool = False  # and so does the head's GEMM

    @property
    def peak(self) -> float:
        return self.saved + max(self.forward_workspace, self.backward_workspace)


def _plain(job: Job) -> Loss:
    """The logits are upcast to fp32 whole."""
    if job.framework.layers.compiled:  # the upcast is fused into the softmax, and never stored
        return Loss(job.element_bytes, 0, job.element_bytes, 6, 6)
    if (
        job.framework.layers.logits == "in place"
    ):  # as in Megatron's vocabulary-parallel cross entropy
        return Loss(4, 4, 4, 22, 10)
    if job.mesh.tp > 1:  # DTensor spells the softmax out, with one more temporary
        return Loss(4, 12, 12, 42, 34)
    # The forward holds the logits, their fp32 copy and the log-softmax, which it saves. The
    # backward holds that and two fp32 gradients.
    return Loss(4, 6, 8, 18, 22)


def _fused(job: Job) -> Loss:
    """One kernel overwrites the logits with their gradient."""
    if job.framework.layers.logits == "always copied":  # the model upcasts them before any loss
        return Loss(4, 2, 2, 18, 6)
    size = job.element_bytes
    return Loss(size, 0, 0, 3 * size, 2 * size)


def _chunked(job: Job) -> Loss:
    """The plain loss, on one piece of the microbatch at a time."""
    plain, chunks, size = _plain(job), min(job.loss_chunks, job.tokens), job.element_bytes
    saved, piece = (
        (0, plain.peak) if job.framework.layers.chunks_head else (size, plain.peak - size)
    )
    traffic = plain.forward_traffic, plain.backward_traffic
    return Loss(
        saved, piece / chunks, piece / chunks, *traffic, chunks, job.framework.layers.chunks_head
    )


def _fused_linear(job: Job) -> Loss:
    """Liger's: the head and a fused loss run by chunks whose logits are about the input's size."""
    chunks, size = -(-job.model.vocab // job.mesh.tp // job.model.hidden), job.element_bytes
    return Loss(0, size / chunks, size / chunks, 3 * size, 0, chunks, chunks_head=True)


LOSSES: Mapping[str, Callable[[Job], Loss]] = {
    "plain": _plain,
    "fused": _fused,
    "chunked": _chunked,
    "fused-linear": _fused_linear,
}
