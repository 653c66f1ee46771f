"""The two ends of a model: the embedding, and the head with its loss."""

from dataclasses import replace

from schedules.kernels import BYTES, Elementwise, Gemm
from schedules.layers.context import Context
from schedules.layers.lora import frozen
from schedules.layers.loss import LOSSES, Loss
from schedules.layers.pointwise import norm
from schedules.layers.projection import linear
from schedules.layers.tensor_parallel import column, tp_collective
from schedules.ops import Compute, Op
from schedules.parts import Layer, OpSequence, Part, Saved, Weight, collective, run, with_ops


def table(ctx: Context) -> Weight:
    """One rank's share of the embedding table. The vocabulary is padded until TP divides it."""
    return Weight("embedding", (-(-ctx.model.vocab // ctx.mesh.tp), ctx.hidden))


def embedding(ctx: Context) -> Layer:
    """Looks up each token's vector. Tensor parallelism splits the table by vocabulary."""
    hidden, weights = ctx.hidden, [table(ctx)]
    size = ctx.tokens * hidden * ctx.element_bytes
    split = ctx.sequence_parallel
    if rows := ctx.model.learned_positions:
        weights.append(Weight("position embedding", (rows, hidden), on_every_tp_rank=True))
    # The gradient is dense: it is zeroed, filled, and added to the accumulated one.
    gradient = weights[0].elements * 2 * (ctx.element_bytes + BYTES[ctx.training.grad_dtype])
    forward = run("embedding", Elementwise("embedding", 2 * size))
    part = Part(
        forward + tp_collective(ctx, "reduce_scatter" if split else "all_reduce", hidden),
        tp_collective(ctx, "all_gather", hidden) if split and not ctx.training.lora else (),
        () if ctx.training.lora else run("embedding", Elementwise("embedding", size + gradient)),
        weights=tuple(weights),
    )
    return Layer((frozen(ctx, part),), 0, ctx.own_tokens * hidden * ctx.element_bytes, is_end=True)


def head(ctx: Context, owns_table: bool) -> Layer:
    """The last norm, the projection to logits, and the loss.

    A tied head on the embedding's stage does not own a table; on another stage it has a copy.
    """
    ctx = ctx.with_keys(recompute="none")
    tp, (vocab, hidden) = ctx.mesh.tp, table(ctx).shape
    kind = LOSSES[ctx.training.loss](ctx)
    project = column(ctx, "head", hidden, {"head": vocab * tp}, quantized=False)
    if kind.chunks_head:
        project = _by_chunks(project, kind.chunks)
    loss = _loss(ctx, kind, ctx.tokens * vocab)
    normed = norm(ctx, "head", ctx.own_tokens, hidden, of_stream=True)
    shared = replace(project, weights=())
    # Each further token that is predicted has a norm of its own, and uses the head again.
    further = (normed, shared, loss) * ctx.model.mtp_layers
    parts = (normed, project if owns_table else shared, loss, *further)
    return Layer(tuple(frozen(ctx, part) for part in parts), 0, 0, is_end=True)


def next_token(ctx: Context, owns_table: bool) -> list[Part]:
    """What opens a multi-token prediction module: it joins the state to the next token's vector."""
    hidden = ctx.hidden
    normed = norm(ctx, "embedding", ctx.own_tokens, hidden)
    (lookup,) = embedding(ctx).parts
    lookup = replace(lookup, weights=lookup.weights[:owns_table])
    return [
        lookup,
        normed,
        normed,
        linear(ctx, "embedding", ctx.own_tokens, 2 * hidden, {"join": hidden}),
    ]


def _loss(ctx: Context, kind: Loss, logits: int) -> Part:
    def running(traffic: float, workspace: float) -> OpSequence:
        kernels = [Elementwise("loss", traffic * logits, kind.chunks)] if traffic else []
        return run("head", *kernels, workspace_bytes=workspace * logits * ctx.real)

    # Each rank has a slice of the vocabulary: they agree on the maximum, the target and the sum.
    agree = collective("all_reduce", 4 * ctx.tokens, "tp", "tp", ctx.mesh.tp) * 3
    saved = [Saved("softmax", kind.saved * logits)]
    if ctx.model.logit_cap and not ctx.is_compiled:
        saved.append(Saved("capped logits", ctx.element_bytes * logits / kind.chunks))
    return Part(
        running(kind.forward_traffic, kind.forward_workspace) + agree,
        running(kind.backward_traffic, kind.backward_workspace),
        saved=tuple(saved),
    )


def _by_chunks(project: Part, chunks: int) -> Part:
    """The head's projection, run on one piece of the tokens at a time."""
    sums = [k for ops in project.weight_grad for op in ops for k in getattr(op, "kernels", ())]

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
