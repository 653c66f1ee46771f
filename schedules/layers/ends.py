"""The two ends of a model: the embedding, and the head with its loss."""

from dataclasses import replace

from schedules.job import Job
from schedules.kernels import BYTES, Elementwise, Gemm
from schedules.layers.lora import frozen
from schedules.layers.loss import LOSSES, Loss
from schedules.layers.pointwise import norm
from schedules.layers.projection import linear
from schedules.layers.tensor_parallel import column, tp_collective
from schedules.ops import Compute, Op
from schedules.parts import Layer, OpSequence, Part, Saved, Weight, collective, run, with_ops


def table(job: Job) -> Weight:
    """One rank's share of the embedding table. The vocabulary is padded until TP divides it."""
    return Weight("embedding", (-(-job.model.vocab // job.mesh.tp), job.model.hidden))


def embedding(job: Job) -> Layer:
    """Looks up each token's vector. Tensor parallelism splits the table by vocabulary."""
    hidden, weights = job.model.hidden, [table(job)]
    size = job.tokens * hidden * job.element_bytes
    split = job.sequence_parallel
    if rows := job.model.learned_positions:
        weights.append(Weight("position embedding", (rows, hidden), on_every_tp_rank=True))
    # The gradient is dense: it is zeroed, filled, and added to the accumulated one.
    gradient = weights[0].elements * 2 * (job.element_bytes + BYTES[job.grad_dtype])
    forward = run("embedding", Elementwise(2 * size))
    part = Part(
        forward + tp_collective(job, "reduce_scatter" if split else "all_reduce", hidden),
        tp_collective(job, "all_gather", hidden) if split and not job.lora else (),
        () if job.lora else run("embedding", Elementwise(size + gradient)),
        weights=tuple(weights),
    )
    return Layer((frozen(job, part),), 0, job.own_tokens * hidden * job.element_bytes, is_end=True)


def head(job: Job, owns_table: bool) -> Layer:
    """The last norm, the projection to logits, and the loss.

    A tied head on the embedding's stage does not own a table; on another stage it has a copy.
    """
    job = replace(job, recompute="none")
    tp, (vocab, hidden) = job.mesh.tp, table(job).shape
    kind = LOSSES[job.loss](job)
    project = column(job, "head", hidden, {"head": vocab * tp}, quantized=False)
    if kind.chunks_head:
        project = _by_chunks(project, kind.chunks)
    loss = _loss(job, kind, job.tokens * vocab)
    normed = norm(job, "head", job.own_tokens, hidden, of_stream=True)
    shared = replace(project, weights=())
    # Each further token that is predicted has a norm of its own, and uses the head again.
    further = (normed, shared, loss) * job.model.mtp_layers
    parts = (normed, project if owns_table else shared, loss, *further)
    return Layer(tuple(frozen(job, part) for part in parts), 0, 0, is_end=True)


def next_token(job: Job, owns_table: bool) -> list[Part]:
    """What opens a multi-token prediction module: it joins the state to the next token's vector."""
    hidden = job.model.hidden
    normed = norm(job, "embedding", job.own_tokens, hidden)
    (lookup,) = embedding(job).parts
    lookup = replace(lookup, weights=lookup.weights[:owns_table])
    return [
        lookup,
        normed,
        normed,
        linear(job, "embedding", job.own_tokens, 2 * hidden, {"join": hidden}),
    ]


def _loss(job: Job, kind: Loss, logits: int) -> Part:
    def running(traffic: float, workspace: float) -> OpSequence:
        kernels = [Elementwise(traffic * logits, kind.chunks)] if traffic else []
        return run("head", *kernels, workspace_bytes=workspace * logits * job.framework.real)

    # Each rank has a slice of the vocabulary: they agree on the maximum, the target and the sum.
    agree = collective("all_reduce", 4 * job.tokens, "tp", "tp", job.mesh.tp) * 3
    saved = [Saved("softmax", kind.saved * logits)]
    if job.model.logit_cap and not job.is_compiled:
        saved.append(Saved("capped logits", job.element_bytes * logits / kind.chunks))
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
