"""The two ends of a model: the embedding, and the head with its loss."""

from dataclasses import replace

from schedules.job import Job
from schedules.kernels import BYTES, Elementwise
from schedules.layers.linear import column, linear, tp_collective
from schedules.layers.parts import Layer, Part, Saved, Weight, collective, run
from schedules.layers.pointwise import norm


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
    part = Part(
        run("embedding", Elementwise(2 * size))
        + tp_collective(job, "reduce_scatter" if split else "all_reduce", hidden),
        tp_collective(job, "all_gather", hidden) if split else (),
        run("embedding", Elementwise(size + gradient)),
        weights=tuple(weights),
    )
    return Layer((part,), 0, job.own_tokens * hidden * job.element_bytes, is_end=True)


def head(job: Job, owns_table: bool) -> Layer:
    """The last norm, the projection to logits, and the loss.

    A tied head on the embedding's stage does not own a table; on another stage it has a copy.
    """
    job = replace(job, recompute="none")
    tp, (vocab, hidden) = job.mesh.tp, table(job).shape
    project = column(job, "head", hidden, {"head": vocab * tp}, precision=job.activation_dtype)
    logits = job.tokens * vocab
    kept = logits * max(job.framework.logit_bytes, job.element_bytes)
    workspace = kept if job.framework.real else 0
    # Each rank has a slice of the vocabulary: they agree on the maximum, the target and the sum.
    agree = collective("all_reduce", 4 * job.tokens, "tp", "tp", tp) * 3
    loss = Part(
        run("head", Elementwise(22 * logits), workspace_bytes=workspace) + agree,
        run("head", Elementwise(10 * logits), workspace_bytes=workspace),
        saved=(Saved("softmax", kept),),
    )
    normed, shared = norm(job, "head", job.own_tokens, hidden), replace(project, weights=())
    # Each further token that is predicted joins the state to an embedding, and uses the head again.
    join = linear(job, "head", job.own_tokens, 2 * hidden, {"join": hidden})
    further = (normed, normed, join, normed, shared, loss) * job.model.mtp_layers
    return Layer((normed, project if owns_table else shared, loss, *further), 0, 0, is_end=True)
