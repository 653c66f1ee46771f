"""The two ends of a model: the embedding, and the head with its loss."""

from dataclasses import replace

from schedules.kernels import BYTES, Elementwise, Gemm
from schedules.layers import eager
from schedules.layers.context import Context
from schedules.layers.lora import frozen
from schedules.layers.loss import LOSSES, Loss
from schedules.layers.pointwise import norm
from schedules.layers.projection import linear
from schedules.layers.tensor_parallel import column, tp_collective
from schedules.ops import Compute, Op
from schedules.parts import (
    Layer,
    OpSequence,
    Part,
    Saved,
    Weight,
    collective,
    kernels_of,
    run,
    with_ops,
    with_weights,
)

# The forward also makes the positions, the mask and the rotary tables. The backward sorts tokens.
_EAGER_LOOKUP_KERNELS = 27, 20


def table(ctx: Context) -> Weight:
    """One rank's share of the embedding table. The vocabulary is padded until TP divides it."""
    return Weight("embedding", (-(-ctx.model.vocab // ctx.mesh.tp), ctx.hidden))


def lookup(ctx: Context, table: Weight) -> Part:
    """Reads each token's row of a table."""
    size = ctx.bytes_of(table.shape[1])
    # The gradient is dense: it is zeroed, filled, and added to the accumulated one.
    gradient = table.elements * 2 * (ctx.element_bytes + BYTES[ctx.training.grad_dtype])
    if not ctx.adds_gradients:  # it is only added to a tied head's
        gradient = table.elements * BYTES[ctx.training.grad_dtype]
        gradient *= 4 if ctx.model.tied_embeddings else 1
    forward, backward = _EAGER_LOOKUP_KERNELS if ctx.is_eager else (1, 1)
    reading = run("embedding", Elementwise("embedding", 2 * size, forward))
    # Autograd holds a tied table's own gradient, and its sum with the head's, beside the head's.
    is_summed = ctx.model.tied_embeddings and ctx.mesh.pp == 1 and not ctx.adds_gradients
    held = 2 * table.elements * (4 if ctx.autocasts else ctx.element_bytes) * is_summed
    fill = Elementwise("embedding", size + gradient, backward)
    filling = run("embedding", fill, workspace_bytes=held * ctx.is_eager)
    return Part(reading, weight_grad=() if ctx.training.lora else filling, weights=(table,))


def embedding(ctx: Context) -> Layer:
    """Looks up each token's vector. Tensor parallelism splits the table by vocabulary."""
    hidden, split, part = ctx.hidden, ctx.sequence_parallel, lookup(ctx, table(ctx))
    if rows := ctx.model.learned_positions:
        positions = Weight("position embedding", (rows, hidden), on_every_tp_rank=True)
        part = replace(part, weights=(*part.weights, positions))
    summing = tp_collective(ctx, "reduce_scatter" if split else "all_reduce", hidden)
    gather = tp_collective(ctx, "all_gather", hidden) if split and not ctx.training.lora else ()
    part = replace(part, forward=part.forward + summing, input_grad=gather)
    return Layer((frozen(ctx, part),), 0, ctx.hidden_bytes, is_end=True)


def head(ctx: Context, owns_table: bool) -> Layer:
    """The last norm, the projection to logits, and the loss.

    A tied head on the embedding's stage does not own a table; on another stage it has a copy.
    """
    ctx = ctx.with_keys(recompute="none")
    tp, (vocab, hidden) = ctx.mesh.tp, table(ctx).shape
    normed = norm(ctx, "head", ctx.own_tokens, hidden, of_stream=True)
    if ctx.scalar_head:
        value = linear(ctx, "head", ctx.own_tokens, hidden, {"value": 1}, quantized=False)
        value = with_weights(value, on_every_tp_rank=True)
        return Layer((frozen(ctx, normed), frozen(ctx, value)), 0, 0, is_end=True)
    kind = LOSSES[ctx.training.loss](ctx)
    project = column(ctx, "head", hidden, {"head": vocab * tp}, quantized=False)
    if kind.chunks_head:
        project = _by_chunks(project, kind.chunks)
    if kind.reruns_head:
        again = run("head", *kernels_of(project.forward))
        project = replace(project, input_grad=again + project.input_grad)
    loss = _loss(ctx, kind, ctx.tokens * vocab)
    shared = replace(project, weights=())
    # Each further token that is predicted has a norm of its own, and uses the head again.
    further = (normed, shared, loss) * ctx.model.mtp_layers
    parts = (normed, project if owns_table else shared, loss, *further)
    return Layer(tuple(frozen(ctx, part) for part in parts), 0, 0, is_end=True)


def next_token(ctx: Context, owns_table: bool) -> list[Part]:
    """What opens a multi-token prediction module: it joins the state to the next token's vector."""
    hidden = ctx.hidden
    normed = norm(ctx, "embedding", ctx.own_tokens, hidden)
    (vectors,) = embedding(ctx).parts
    join = linear(ctx, "embedding", ctx.own_tokens, 2 * hidden, {"join": hidden})
    return [replace(vectors, weights=vectors.weights[:owns_table]), normed, normed, join]


def _loss(ctx: Context, kind: Loss, logits: int) -> Part:
    def running(traffic: float, workspace: float, number: int) -> OpSequence:
        kernels = [Elementwise("loss", traffic * logits, kind.chunks)] if traffic else []
        each = kind.passes[number] if kind.passes else eager.NONE
        if ctx.model.logit_cap and ctx.is_eager and not kind.chunks_head:
            each += eager.SOFT_CAP[number]
        kernels += (each * kind.chunks).over("loss", logits / kind.chunks)
        return run("head", *kernels, workspace_bytes=workspace * logits * ctx.real)

    # Each rank has a slice of the vocabulary: they agree on the maximum, the target and the sum.
    agree = collective("all_reduce", 4 * ctx.tokens, "tp", "tp", ctx.mesh.tp) * 3
    saved = [Saved("softmax", kind.saved * logits)]
    if ctx.model.logit_cap and not ctx.is_compiled and not kind.reruns_head:
        saved.append(Saved("capped logits", ctx.element_bytes * logits / kind.chunks))
    return Part(
        running(kind.forward_traffic, kind.forward_workspace, 0) + agree,
        running(kind.backward_traffic, kind.backward_workspace, 1),
        saved=tuple(saved),
    )


def _by_chunks(project: Part, chunks: int) -> Part:
    """The head's projection, run on one piece of the tokens at a time."""
    sums = kernels_of(project.weight_grad)

    def cut(gemm: Gemm) -> Gemm:
        if not any(gemm is each for each in sums):
            return gemm._replace(m=gemm.m / chunks, batch=gemm.batch * chunks, one_launch=False)
        # Each piece adds to the weight's gradient.
        added = gemm.added_bytes or BYTES[gemm.precision]
        return gemm._replace(k=gemm.k / chunks, batch=gemm.batch * chunks, added_bytes=added)

    def in_pieces(op: Op) -> Op:
        if not isinstance(op, Compute):
            return op
        return replace(op, kernels=tuple(cut(k) if isinstance(k, Gemm) else k for k in op.kernels))

    return with_ops(project, in_pieces)
