"""How tensor and sequence parallelism split projections.

Shoeybi et al., 2019 (arXiv:1909.08053); Korthikanti et al., 2022 (arXiv:2205.05198).
"""

from collections.abc import Mapping
from dataclasses import replace

from schedules.kernels import BYTES, Elementwise, Gemm
from schedules.layers.context import Context
from schedules.layers.projection import linear
from schedules.ops import Compute, Transfer
from schedules.parts import OpSequence, Part, Saved, Weight, collective, overlapped, run


def tp_collective(ctx: Context, kind: str, width: int, dtype: str = "") -> OpSequence:
    """A blocking collective of the tensor group, on a microbatch's activations of this width."""
    size_bytes = ctx.tokens * width * BYTES[dtype or ctx.training.activation_dtype]
    return collective(kind, size_bytes, "tp", "tp", ctx.mesh.tp)


def column(
    ctx: Context,
    name: str,
    inputs: int,
    outputs: Mapping[str, int],
    *,
    bias: bool = False,
    input_from: str = "norm",
    quantized: bool = True,
) -> Part:
    """Column-parallel projections of one input: each rank computes 1/tp of every output."""
    tp = ctx.mesh.tp
    if ctx.sequence_parallel and ctx.style.saved_input == "always whole":
        input_from = ""
    local = linear(
        ctx,
        name,
        ctx.tokens,
        inputs,
        {each: width // tp for each, width in outputs.items()},
        bias=bias,
        input_from=input_from,
        quantized=quantized,
    )
    if tp == 1:
        return local
    hides = ctx.style.hides_input_gradient or ("tp" in ctx.overlap and ctx.sequence_parallel)
    if not ctx.sequence_parallel:
        reduce = tp_collective(ctx, "all_reduce", inputs)
        if not hides:
            matrices = 1 if ctx.style.fused_projections else len(outputs)
            return replace(local, input_grad=local.input_grad + reduce * matrices)
        return replace(
            local,
            input_grad=local.input_grad + reduce,
            whole_backward=local.input_grad + overlapped(reduce, local.weight_grad),
        )
    gather = tp_collective(ctx, "all_gather", inputs, _gathered_as(ctx) if quantized else "")
    scatter = tp_collective(ctx, "reduce_scatter", inputs)
    needs_input = bool(local.weight_grad)
    regathers = ctx.style.saved_input == "regather" or ctx.training.recomputes(input_from)
    again = gather if regathers and needs_input else ()
    last = scatter + local.weight_grad
    if hides:
        last = overlapped(scatter, _with_staging(ctx, scatter, local.weight_grad))
    shards = 1 if ctx.style.saved_input in ("whole", "always whole") else tp
    return replace(
        local,
        forward=_transfer_then_gemm(ctx, gather, local.forward),
        input_grad=local.input_grad + scatter,
        weight_grad=again + local.weight_grad,
        whole_backward=overlapped(again, local.input_grad) + last,
        saved=tuple(each._replace(size_bytes=each.size_bytes / shards) for each in local.saved),
        rerun=local.rerun and _transfer_then_gemm(ctx, gather, local.rerun),
    )


def row(
    ctx: Context,
    name: str,
    inputs: int,
    outputs: Mapping[str, int],
    *,
    bias: bool = False,
    input_from: str = "",
) -> Part:
    """A row-parallel projection: each rank has 1/tp of the input, and their results are summed."""
    ((label, width),) = outputs.items()
    local = linear(ctx, name, ctx.tokens, inputs // ctx.mesh.tp, outputs, input_from=input_from)
    if bias:
        added = Weight(f"{label} bias", (width,), on_every_tp_rank=True)
        local = replace(local, weights=(*local.weights, added))
    if not ctx.sequence_parallel:
        return replace(local, forward=local.forward + tp_collective(ctx, "all_reduce", width))
    summed = (Saved(f"{label}, summed", ctx.own_tokens * width * ctx.element_bytes),)
    if ctx.training.recompute == "per-op":  # it keeps each reduce-scatter's output beside a GEMM's
        local = replace(local, kept=local.kept + summed, rerun=local.recomputed)
    elif local.kept:
        local = replace(local, kept=summed)
    scatter = tp_collective(ctx, "reduce_scatter", width)
    gather = tp_collective(ctx, "all_gather", width, _gathered_as(ctx))
    return replace(
        local,
        forward=_transfer_then_gemm(ctx, scatter, local.forward)[::-1],
        input_grad=_transfer_then_gemm(ctx, gather, local.input_grad),
    )


def _gathered_as(ctx: Context) -> str:
    """With one scale a tensor, real frameworks cast a GEMM's input before they gather it."""
    is_cast = ctx.training.precision == "fp8" and ctx.training.fp8_scaling == "tensor" and ctx.real
    return "fp8" if is_cast else ""


def _transfer_then_gemm(ctx: Context, transfer: OpSequence, computing: OpSequence) -> OpSequence:
    """An all-gather, then the GEMM that needs it. Reversed, a GEMM and then its reduce-scatter.

    Overlapped, the two run as a ring of t pieces, so only one piece of the GEMM runs alone.
    """
    if "tp" not in ctx.overlap:
        return transfer + computing
    tp = ctx.mesh.tp
    beside = _with_staging(ctx, transfer, _share(computing, (tp - 1) / tp))
    return overlapped(transfer, beside) + _share(computing, 1 / tp)


def _with_staging(ctx: Context, transfer: OpSequence, computing: OpSequence) -> OpSequence:
    """The op beside a transfer, with the copy to or from the buffer that peers can reach."""
    if not ctx.style.stages_overlapped or not computing:
        return computing
    ((moved,),), ((op,),) = transfer, computing
    assert isinstance(moved, Transfer) and isinstance(op, Compute)
    staging = Elementwise("copy", 2 * moved.size_bytes, counted=True)
    return ((replace(op, kernels=(*op.kernels, staging)),),)


def _share(computing: OpSequence, share: float) -> OpSequence:
    ((op,),) = computing
    assert isinstance(op, Compute)
    kernels = [
        k._replace(batch=k.batch * share)
        if isinstance(k, Gemm)
        else k._replace(
            size_bytes=k.size_bytes * share,
            kernels=k.kernels * share,
            indexed=k.indexed and k.indexed * share,
        )
        for k in op.kernels
        if isinstance(k, Gemm | Elementwise)
    ]
    return run(op.name, *kernels, workspace_bytes=op.workspace_bytes)
