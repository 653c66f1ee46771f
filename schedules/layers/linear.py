"""Linear projections, and how tensor and sequence parallelism split them.

Shoeybi et al., 2019 (arXiv:1909.08053); Korthikanti et al., 2022 (arXiv:2205.05198).
"""

from collections.abc import Sequence
from dataclasses import replace

from schedules.job import Job
from schedules.kernels import BYTES, Elementwise, Gemm
from schedules.layers.parts import OpSequence, Part, Tensor, beside, collective, run
from schedules.ops import Compute


def linear(
    job: Job,
    name: str,
    rows: float,
    inputs: int,
    outputs: int,
    *,
    bias: bool = False,
    keeps_input: bool = True,
    precision: str | None = None,
    count: int = 1,
) -> Part:
    """`count` local projections of `rows` tokens each."""
    precision = precision or job.precision
    input_bytes = count * rows * inputs * BYTES[precision]
    gradient_bytes = count * rows * outputs * BYTES[precision]
    forward = [Gemm(rows, outputs, inputs, precision, count)]
    input_grad = [Gemm(rows, inputs, outputs, precision, count)]
    weight_grad = [Gemm(outputs, inputs, rows, precision, count, BYTES[job.grad_dtype])]
    # An fp8 operand is read in 16 bits and written twice, as it is and transposed.
    casts = precision == "fp8"
    cast_input = [Elementwise(4 * input_bytes)] if casts else []
    cast_gradient = [Elementwise(4 * gradient_bytes)] if casts else []
    sum_bias = [Elementwise(gradient_bytes)] if bias else []
    return Part(
        run(name, *cast_input, *forward),
        run(name, *cast_gradient, *input_grad),
        run(name, *weight_grad, *sum_bias),
        saved_bytes=input_bytes if keeps_input else 0,
        deferred_bytes=input_bytes + gradient_bytes,
        tensors=(Tensor(count * inputs * outputs), *([Tensor(count * outputs)] if bias else [])),
    )


def tp_collective(job: Job, kind: str, width: int) -> OpSequence:
    return collective(kind, job.tokens * width * job.element_bytes, "tp", "tp", job.mesh.tp)


def column(
    job: Job,
    name: str,
    inputs: int,
    outputs: Sequence[int],
    *,
    bias: bool = False,
    keeps_input: bool = True,
    precision: str | None = None,
) -> Part:
    """Projections of one input, each split by its outputs. They open a tensor-parallel region."""
    tp, habits = job.mesh.tp, job.framework
    width = sum(outputs) // tp
    local = linear(
        job,
        name,
        job.tokens,
        inputs,
        width,
        bias=bias,
        keeps_input=keeps_input,
        precision=precision,
    )
    if not habits.fused_projections:
        weights = tuple(Tensor(inputs * (each // tp)) for each in outputs)
        local = replace(local, tensors=weights + local.tensors[1:])
    if tp == 1:
        return local

    if not job.sequence_parallel:
        reduce = tp_collective(job, "all_reduce", inputs)
        if not habits.fused_projections:
            return replace(local, input_grad=local.input_grad + reduce * len(outputs))
        return replace(
            local,
            input_grad=local.input_grad + reduce,
            whole_backward=local.input_grad + _hidden(job, reduce, local.weight_grad),
        )

    gather = tp_collective(job, "all_gather", inputs)
    scatter = tp_collective(job, "reduce_scatter", inputs)
    saved_whole = habits.saves_gathered_input and keeps_input
    again = gather if habits.regathers_input or not keeps_input else ()
    return replace(
        local,
        forward=_gather_into(job, gather, local.forward),
        input_grad=local.input_grad + scatter,
        weight_grad=again + local.weight_grad,
        whole_backward=beside(again, local.input_grad) + _hidden(job, scatter, local.weight_grad),
        saved_bytes=local.saved_bytes / (1 if saved_whole else tp),
    )


def row(
    job: Job, name: str, inputs: int, outputs: int, *, bias: bool = False, keeps_input: bool = True
) -> Part:
    """A projection split by its inputs. It closes a tensor-parallel region."""
    local = linear(job, name, job.tokens, inputs // job.mesh.tp, outputs, keeps_input=keeps_input)
    if bias:
        local = replace(local, tensors=(*local.tensors, Tensor(outputs, on_every_tp_rank=True)))
    if not job.sequence_parallel:
        return replace(local, forward=local.forward + tp_collective(job, "all_reduce", outputs))
    scatter = tp_collective(job, "reduce_scatter", outputs)
    gather = tp_collective(job, "all_gather", outputs)
    return replace(
        local,
        forward=_gather_into(job, scatter, local.forward)[::-1],
        input_grad=_gather_into(job, gather, local.input_grad),
    )


def _hidden(job: Job, transfer: OpSequence, weight_grad: OpSequence) -> OpSequence:
    """Megatron always sends an input gradient beside the weight gradient; DTensor only if asked."""
    if job.framework.fused_projections or "tp" in job.overlap:
        return beside(transfer, weight_grad)
    return transfer + weight_grad


def _gather_into(job: Job, transfer: OpSequence, computing: OpSequence) -> OpSequence:
    """A transfer, then the GEMM that needs it. Reversed, a GEMM and the scatter of its result.

    Overlapped, the two run as a ring of t pieces, so only one piece of the GEMM runs alone.
    """
    if "tp" not in job.overlap:
        return transfer + computing
    tp = job.mesh.tp
    return beside(transfer, _share(computing, (tp - 1) / tp)) + _share(computing, 1 / tp)


def _share(computing: OpSequence, share: float) -> OpSequence:
    ((op,),) = computing
    assert isinstance(op, Compute)
    kernels = [
        k._replace(batch=k.batch * share) if isinstance(k, Gemm) else Elementwise(k[0] * share)
        for k in op.kernels
        if isinstance(k, Gemm | Elementwise)
    ]
    return run(op.name, *kernels)
