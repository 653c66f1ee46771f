"""Linear projections, and how tensor and sequence parallelism split them.

Shoeybi et al., 2019 (arXiv:1909.08053); Korthikanti et al., 2022 (arXiv:2205.05198).
"""

from collections.abc import Mapping
from dataclasses import replace

from schedules.job import Job
from schedules.kernels import BYTES, Elementwise, Gemm
from schedules.layers.parts import OpSequence, Part, Saved, Weight, collective, overlapped, run
from schedules.ops import Compute


def linear(
    job: Job,
    name: str,
    rows: float,
    inputs: int,
    outputs: Mapping[str, int],
    *,
    bias: bool = False,
    input_from: str = "",
    precision: str | None = None,
    count: int = 1,
) -> Part:
    """Projections of one input of `rows` tokens, on one rank, for each of `count` experts.

    `outputs` names the projections and gives their widths. `input_from` names the module that
    makes the input, which is then not saved if that module is recomputed.
    """
    precision, width = precision or job.precision, sum(outputs.values())
    input_bytes = count * rows * inputs * BYTES[precision]
    gradient_bytes = count * rows * width * BYTES[precision]
    forward = [Gemm(rows, width, inputs, precision, count)]
    input_grad = [Gemm(rows, inputs, width, precision, count)]
    weight_grad = [Gemm(width, inputs, rows, precision, count, BYTES[job.grad_dtype])]
    # An fp8 operand is read in 16 bits and written twice, as it is and transposed.
    casts = precision == "fp8"
    cast_input = [Elementwise(4 * input_bytes)] if casts else []
    cast_gradient = [Elementwise(4 * gradient_bytes)] if casts else []
    sum_bias = [Elementwise(gradient_bytes)] if bias else []
    label = "+".join(outputs)
    matrices = {label: width} if job.framework.fused_projections else outputs
    stacked = (count,) if count > 1 else ()
    weights = [Weight(each, (*stacked, size, inputs)) for each, size in matrices.items()]
    return Part(
        run(name, *cast_input, *forward),
        run(name, *cast_gradient, *input_grad),
        run(name, *weight_grad, *sum_bias),
        saved=(Saved(f"{label} input", input_bytes, input_from),),
        deferred_bytes=input_bytes + gradient_bytes,
        weights=(*weights, *[Weight(f"{label} bias", (count * width,))] * bias),
    )


def on_every_tp_rank(part: Part) -> Part:
    """The part with weights that tensor parallelism does not split."""
    return replace(part, weights=tuple(w._replace(on_every_tp_rank=True) for w in part.weights))


def tp_collective(job: Job, kind: str, width: int) -> OpSequence:
    """A blocking collective of the tensor group, on a microbatch's activations of this width."""
    return collective(kind, job.tokens * width * job.element_bytes, "tp", "tp", job.mesh.tp)


def column(
    job: Job,
    name: str,
    inputs: int,
    outputs: Mapping[str, int],
    *,
    bias: bool = False,
    input_from: str = "norm",
    precision: str | None = None,
) -> Part:
    """Column-parallel projections of one input: each rank computes 1/tp of every output."""
    tp, framework = job.mesh.tp, job.framework
    local = linear(
        job,
        name,
        job.tokens,
        inputs,
        {each: width // tp for each, width in outputs.items()},
        bias=bias,
        input_from=input_from,
        precision=precision,
    )
    if tp == 1:
        return local
    if not job.sequence_parallel:
        reduce = tp_collective(job, "all_reduce", inputs)
        if not framework.hides_input_gradient:
            matrices = 1 if framework.fused_projections else len(outputs)
            return replace(local, input_grad=local.input_grad + reduce * matrices)
        return replace(
            local,
            input_grad=local.input_grad + reduce,
            whole_backward=local.input_grad + overlapped(reduce, local.weight_grad),
        )
    gather = tp_collective(job, "all_gather", inputs)
    scatter = tp_collective(job, "reduce_scatter", inputs)
    again = gather if framework.saved_input == "regather" or job.recomputes(input_from) else ()
    hides = framework.hides_input_gradient or "tp" in job.overlap
    last = overlapped(scatter, local.weight_grad) if hides else scatter + local.weight_grad
    shards = 1 if framework.saved_input == "whole" else tp
    return replace(
        local,
        forward=_transfer_then_gemm(job, gather, local.forward),
        input_grad=local.input_grad + scatter,
        weight_grad=again + local.weight_grad,
        whole_backward=overlapped(again, local.input_grad) + last,
        saved=tuple(each._replace(size_bytes=each.size_bytes / shards) for each in local.saved),
    )


def row(
    job: Job,
    name: str,
    inputs: int,
    outputs: Mapping[str, int],
    *,
    bias: bool = False,
    input_from: str = "",
) -> Part:
    """A row-parallel projection: each rank has 1/tp of the input, and their results are summed."""
    ((label, width),) = outputs.items()
    local = linear(job, name, job.tokens, inputs // job.mesh.tp, outputs, input_from=input_from)
    if bias:
        added = Weight(f"{label} bias", (width,), on_every_tp_rank=True)
        local = replace(local, weights=(*local.weights, added))
    if not job.sequence_parallel:
        return replace(local, forward=local.forward + tp_collective(job, "all_reduce", width))
    scatter = tp_collective(job, "reduce_scatter", width)
    gather = tp_collective(job, "all_gather", width)
    return replace(
        local,
        forward=_transfer_then_gemm(job, scatter, local.forward)[::-1],
        input_grad=_transfer_then_gemm(job, gather, local.input_grad),
    )


def _transfer_then_gemm(job: Job, transfer: OpSequence, computing: OpSequence) -> OpSequence:
    """An all-gather, then the GEMM that needs it. Reversed, a GEMM and then its reduce-scatter.

    Overlapped, the two run as a ring of t pieces, so only one piece of the GEMM runs alone.
    """
    if "tp" not in job.overlap:
        return transfer + computing
    tp = job.mesh.tp
    return overlapped(transfer, _share(computing, (tp - 1) / tp)) + _share(computing, 1 / tp)


def _share(computing: OpSequence, share: float) -> OpSequence:
    ((op,),) = computing
    assert isinstance(op, Compute)
    kernels = [
        k._replace(batch=k.batch * share) if isinstance(k, Gemm) else Elementwise(k[0] * share)
        for k in op.kernels
        if isinstance(k, Gemm | Elementwise)
    ]
    return run(op.name, *kernels)
