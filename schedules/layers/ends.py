"""The two ends of a transformer: the embedding, and the head with its loss."""

from dataclasses import replace

from schedules.job import Job
from schedules.kernels import BYTES, Elementwise
from schedules.layers.linear import column, linear, tp_collective
from schedules.layers.parts import Layer, Part, Tensor, collective, run
from schedules.layers.pointwise import norm
from schedules.models.shapes import Transformer


def table_elements(job: Job, model: Transformer) -> int:
    """One rank's share of the embedding table. The vocabulary is padded until TP divides it."""
    return -(-model.vocab // job.mesh.tp) * model.hidden


def embedding(job: Job, model: Transformer) -> Layer:
    size = job.tokens * model.hidden * job.element_bytes
    table = table_elements(job, model)
    split = job.sequence_parallel
    positions = Tensor(model.learned_positions * model.hidden, on_every_tp_rank=True)
    # The gradient is dense: it is zeroed, filled, and added to the accumulated one.
    gradient = table * 2 * (job.element_bytes + BYTES[job.grad_dtype])
    part = Part(
        run("embedding", Elementwise(2 * size))
        + tp_collective(job, "reduce_scatter" if split else "all_reduce", model.hidden),
        tp_collective(job, "all_gather", model.hidden) if split else (),
        run("embedding", Elementwise(size + gradient)),
        tensors=(Tensor(table), *([positions] if positions.elements else [])),
    )
    return Layer("embedding", (part,), 0, job.own_tokens * model.hidden * job.element_bytes)


def head(job: Job, model: Transformer, owns_table: bool) -> Layer:
    """A tied head on the embedding's stage does not own a table; on another it has a copy."""
    job = replace(job, recompute_modules=frozenset())
    tp, vocab = job.mesh.tp, table_elements(job, model) // model.hidden
    project = column(job, "head", model.hidden, [vocab * tp], precision=job.activation_dtype)
    logits = job.tokens * vocab
    kept = logits * max(job.framework.logit_bytes, job.element_bytes)
    workspace = kept if job.framework.real else 0
    # Each rank has a slice of the vocabulary: they agree on the maximum, the target and the sum.
    agree = collective("all_reduce", 4 * job.tokens, "tp", "tp", tp) * 3
    loss = Part(
        run("head", Elementwise(22 * logits), workspace_bytes=workspace) + agree,
        run("head", Elementwise(10 * logits), workspace_bytes=workspace),
        saved_bytes=kept,
    )
    normed, shared = (
        norm(job, model, "head", job.own_tokens, model.hidden),
        replace(project, tensors=()),
    )
    # Each further token that is predicted joins the state to an embedding, and uses the head again.
    join = linear(job, "head", job.own_tokens, 2 * model.hidden, model.hidden)
    further = (normed, normed, join, normed, shared, loss) * model.mtp_layers
    return Layer("head", (normed, project if owns_table else shared, loss, *further), 0, 0)
