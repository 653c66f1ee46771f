"""The attention half of a layer: grouped-query or latent."""

from dataclasses import replace

from schedules.job import Job
from schedules.layers.context import Heads, attend
from schedules.layers.linear import column, linear, row
from schedules.layers.parts import Part, Tensor, elementwise, redone
from schedules.layers.pointwise import norm
from schedules.models.shapes import Latent, Transformer

NAME = "attention"


def attention(job: Job, model: Transformer, window: int) -> list[Part]:
    tp = job.mesh.tp
    if model.mla:
        parts, heads = _latent(job, model, model.mla)
    else:
        parts, heads = _grouped(job, model)
    if model.attention_sinks:
        parts.append(Part(tensors=(Tensor(model.heads // tp),)))
    core = attend(job, heads, window)
    if "mla" in job.recompute_modules and model.mla:
        core = replace(core, saved_bytes=core.saved_bytes - heads.qkv_bytes(job))
    output = row(job, NAME, model.heads * heads.value_dim, model.hidden, bias=model.output_bias)
    return [*parts, core, output]


def _grouped(job: Job, model: Transformer) -> tuple[list[Part], Heads]:
    tp, dim = job.mesh.tp, model.head_dim
    kv_heads = max(model.kv_heads, tp)  # fewer than one a rank are repeated
    heads = Heads(model.heads // tp, kv_heads // tp, dim, dim)
    widths = [model.heads * dim, kv_heads * dim, kv_heads * dim]
    keeps_input = "norm" not in job.recompute_modules
    parts = [column(job, NAME, model.hidden, widths, bias=model.qkv_bias, keeps_input=keeps_input)]
    if model.qk_norm:
        parts += [norm(job, model, NAME, job.tokens * n, dim) for n in (heads.query, heads.kv)]
    if model.rotary:
        size = job.tokens * (heads.query + heads.kv) * dim * job.element_bytes
        parts.append(elementwise(NAME, 2 * size, 2 * size))
    return parts, heads


def _latent(job: Job, model: Transformer, mla: Latent) -> tuple[list[Part], Heads]:
    """DeepSeek-V2's attention (arXiv:2405.04434). Training expands the keys and values."""
    key_dim, local = mla.nope_dim + mla.rope_dim, model.heads // job.mesh.tp
    heads = Heads(local, local, key_dim, mla.v_dim)
    keeps_input = "norm" not in job.recompute_modules
    latent = mla.q_rank + mla.kv_rank + mla.rope_dim
    down = linear(job, NAME, job.own_tokens, model.hidden, latent, keeps_input=keeps_input)
    weights = (model.hidden + model.qkv_bias) * latent  # only this projection takes a bias
    parts = [replace(down, tensors=(Tensor(weights, on_every_tp_rank=True),))]
    parts += [norm(job, model, NAME, job.own_tokens, r) for r in (mla.q_rank, mla.kv_rank) if r]
    # The rotary parts are turned, and joined to the plain ones in a copy of queries and keys.
    size = 2 * job.tokens * local * key_dim * job.element_bytes
    expand = [
        column(job, NAME, rank, [model.heads * width], keeps_input=keeps_input)
        for rank, width in (
            (mla.q_rank or model.hidden, key_dim),
            (mla.kv_rank, mla.nope_dim + mla.v_dim),
        )
    ]
    expand.append(elementwise(NAME, 2 * size, 2 * size))
    return parts + [redone(p) if "mla" in job.recompute_modules else p for p in expand], heads
