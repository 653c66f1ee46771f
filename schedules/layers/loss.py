"""The losses: what each saves of the logits, and what it needs beside them for a moment.

Sizes are bytes for each logit. The plain loss's were recorded from transformers and torchtitan.
"""

from collections.abc import Callable, Mapping
from typing import NamedTuple

from schedules.layers import eager
from schedules.layers.context import Context


class Loss(NamedTuple):
    """Bytes for each of a microbatch's logits."""

    saved: float
    forward_workspace: float
    backward_workspace: float
    forward_traffic: float
    backward_traffic: float
    chunks: int = 1  # it runs on this many pieces of the microbatch, one after another
    chunks_head: bool = False  # and so does the head's GEMM
    reruns_head: bool = False  # the backward computes the logits again
    passes: eager.Passes | None = None  # PyTorch's own kernels, in place of that traffic

    @property
    def peak(self) -> float:
        return self.saved + max(self.forward_workspace, self.backward_workspace)


def _plain(ctx: Context) -> Loss:
    """The logits are upcast to fp32 whole."""
    if ctx.style.compiled:  # the upcast is fused into the softmax, and never stored
        return Loss(ctx.element_bytes, 0, ctx.element_bytes, 6, 6)
    if ctx.style.logits == "in place":  # as in Megatron's vocabulary-parallel cross entropy
        return Loss(4, 4, 4, 22, 10)
    if ctx.mesh.tp > 1:  # DTensor spells the softmax out, with one more temporary
        return Loss(4, 12, 12, 42, 34)
    # The forward holds the logits, their fp32 copy and the log-softmax, which it saves. The
    # backward holds that and two fp32 gradients.
    return Loss(4, 6, 8, 0, 0, passes=eager.CROSS_ENTROPY)


def _fused(ctx: Context) -> Loss:
    """One kernel overwrites the logits with their gradient."""
    if ctx.style.logits == "always copied":  # the model upcasts them before any loss
        return Loss(4, 2, 2, 18, 6)
    size = ctx.element_bytes
    return Loss(size, 0, 0, 3 * size, 2 * size)


def _chunked(ctx: Context) -> Loss:
    """The plain loss, on one piece of the microbatch at a time."""
    plain = _fused(ctx) if ctx.style.compiles_chunks else _plain(ctx)
    chunks, size = min(ctx.training.loss_chunks, ctx.tokens), ctx.element_bytes
    saved, piece = (0, plain.peak) if ctx.style.chunks_head else (size, plain.peak - size)
    return plain._replace(
        saved=saved,
        forward_workspace=piece / chunks,
        backward_workspace=piece / chunks,
        chunks=chunks,
        chunks_head=ctx.style.chunks_head,
    )


def _fused_linear(ctx: Context) -> Loss:
    """Liger's: the head and a fused loss run by chunks whose logits are about the input's size."""
    if ctx.style.loss_tile:
        return _tiled(ctx, *ctx.style.loss_tile)
    ratio, size = -(-ctx.model.vocab // ctx.mesh.tp // ctx.hidden), ctx.element_bytes
    rows = 1 << (-(-ctx.tokens // ratio) - 1).bit_length()  # rounded up to a power of two
    chunks = -(-ctx.tokens // rows)
    loss = Loss(0, size / chunks, size / chunks, 3 * size, 0, chunks, chunks_head=True)
    if ctx.is_eager:  # its one kernel, and a few small ones for each chunk
        passes = eager.plain(3 * size) + eager.SMALL * 3, eager.NONE
        return loss._replace(forward_traffic=0, passes=passes)
    return loss


def _tiled(ctx: Context, tokens: int, words: int) -> Loss:
    """TRL's: one tile of logits exists at a time, and the head's gradients are summed in fp32."""
    vocab, size = ctx.model.vocab / ctx.mesh.tp, ctx.element_bytes
    chunks = -(-ctx.tokens // tokens)
    # Autocast narrows the tile's rows of the weight. Without it, the sums are narrowed at the end.
    tile = size * (min(tokens, ctx.tokens) + ctx.hidden * ctx.autocasts) / ctx.tokens
    tile *= min(1, words / vocab)
    each = 4 if ctx.autocasts or size == 4 else 4 + size
    sums = each * ctx.hidden * (1 / vocab + (0 if ctx.training.lora else 1 / ctx.tokens))
    return Loss(0, tile, tile + sums, size, 2 * size, chunks, chunks_head=True, reruns_head=True)


LOSSES: Mapping[str, Callable[[Context], Loss]] = {
    "plain": _plain,
    "fused": _fused,
    "chunked": _chunked,
    "fused-linear": _fused_linear,
}
