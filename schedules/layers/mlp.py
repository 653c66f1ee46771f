"""The feed-forward half of a layer: dense, or a mixture of experts."""

from dataclasses import replace

from schedules.job import Job
from schedules.layers.linear import column, linear, row
from schedules.layers.parts import OpSequence, Part, Tensor, collective, elementwise
from schedules.layers.pointwise import activation
from schedules.models.shapes import Transformer
from schedules.ops import Exchange, Transfer

FP8_SCALED_BYTES = 1 + 4 / 128  # an fp32 scale for every 128 elements


def dense(job: Job, model: Transformer, width: int, name: str = "mlp") -> list[Part]:
    redo, bias = job.recompute_modules, model.mlp_bias
    widths = [width] * (2 if model.gated_mlp else 1)
    return [
        column(job, name, model.hidden, widths, bias=bias, keeps_input="norm" not in redo),
        activation(job, model, name, job.tokens, width // job.mesh.tp),
        row(job, name, width, model.hidden, bias=bias, keeps_input="activation" not in redo),
    ]


def mixture(job: Job, model: Transformer, hot_rank: int, is_hot: bool) -> list[Part]:
    """Route, dispatch, compute, combine. The layer's hot expert is on expert rank `hot_rank`."""
    mesh, hidden = job.mesh, model.hidden
    local = model.experts // mesh.ep
    cool = (model.experts - model.routing.skew) / max(model.experts - 1, 1)
    hot_load = (model.routing.skew + (local - 1) * cool) / local
    copies = job.own_tokens * model.top_k
    size = copies * hidden * job.element_bytes

    router = linear(
        job,
        "attention",
        job.own_tokens,
        hidden,
        model.experts,
        bias=model.mlp_bias,
        keeps_input=not model.shared_experts and "norm" not in job.recompute_modules,
        precision=job.activation_dtype,
    )
    router = replace(
        router, tensors=tuple(t._replace(on_every_tp_rank=True) for t in router.tensors)
    )
    permute = elementwise("attention", 2 * size, 2 * size)

    limited = model.routing.max_groups < model.routing.groups
    limit = (model.top_k, model.routing.groups, model.routing.max_groups) if limited else None
    exchange = Exchange(hot_rank, hot_load, limit)
    inward_size = copies * hidden * FP8_SCALED_BYTES if job.precision == "fp8" else size

    def inward(name: str) -> OpSequence:
        return _exchange(job, name, inward_size, exchange)

    def outward(name: str) -> OpSequence:
        return _exchange(job, name, size, exchange._replace(reverse=True))

    shared = model.shared_experts * model.expert_ffn_hidden
    return [
        router,
        permute,
        Part(_host_sync(job) + inward("dispatch"), outward("dispatch gradient")),
        *_experts(job, model, copies * (hot_load if is_hot else cool), size),
        *(dense(job, model, shared, "experts") if shared else []),
        Part(outward("combine"), inward("combine gradient")),
    ]


def _experts(job: Job, model: Transformer, copies: float, mean_bytes: float) -> list[Part]:
    """This rank's experts as grouped GEMMs, over the `copies` of tokens that reach it."""
    split, local = job.mesh.expert_tp, model.experts // job.mesh.ep
    width, tokens = model.expert_ffn_hidden // split, copies * split
    gather = collective("all_gather", split * mean_bytes, "expert-tp", "tp", split)
    scatter = collective("reduce_scatter", split * mean_bytes, "expert-tp", "tp", split)
    size = tokens * model.hidden * job.element_bytes

    def grouped(inputs: int, outputs: int, keeps_input: bool) -> Part:
        part = linear(
            job,
            "experts",
            tokens / local,
            inputs,
            outputs,
            bias=model.mlp_bias,
            keeps_input=keeps_input,
            count=local,
        )
        return replace(part, tensors=tuple(Tensor(t.elements, expert=True) for t in part.tensors))

    return [
        Part(gather, scatter),
        elementwise("experts", 2 * size, 2 * size),  # sort the tokens by expert
        grouped(model.hidden, width * (2 if model.gated_mlp else 1), True),
        activation(job, model, "experts", tokens, width),
        grouped(width, model.hidden, "activation" not in job.recompute_modules),
        elementwise("experts", 3 * size, 3 * size),  # sort back, and sum each token's copies
        Part(scatter, gather),
    ]


def _exchange(job: Job, name: str, size_bytes: float, exchange: Exchange) -> OpSequence:
    if job.mesh.ep == 1:
        return ()
    op = Transfer(
        name=name, kind="all_to_all", size_bytes=size_bytes, role="ep", axis="ep", exchange=exchange
    )
    return ((op,),)


def _host_sync(job: Job) -> OpSequence:
    """The host reads the token counts before it can launch a dispatch, and the GPU idles."""
    if not job.dispatch_sync_s or job.mesh.ep == 1:
        return ()
    op = Transfer(
        name="host sync",
        kind="all_gather",
        size_bytes=0,
        role="self",
        axis="ep",
        delay_s=job.dispatch_sync_s,
    )
    return ((op,),)
