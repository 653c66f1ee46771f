"""Linear projections on one rank: their GEMMs, casts, adapters and saved inputs."""

from collections.abc import Mapping

from schedules.kernels import BYTES, QUANTIZED, Elementwise, Gemm, Kernel
from schedules.layers import eager, lora
from schedules.layers.context import Context
from schedules.layers.eager_experts import BIAS
from schedules.layers.pointwise import has_fp32_norms
from schedules.layers.quantize import casts, weight_casts
from schedules.layers.recompute import keeps
from schedules.parts import Part, Saved, Weight, run, with_weights


def linear(
    ctx: Context,
    name: str,
    rows: float,
    inputs: int,
    outputs: Mapping[str, int],
    *,
    bias: bool = False,
    input_from: str = "",
    quantized: bool = True,
    experts: int = 0,
) -> Part:
    """Projections of one input of `rows` tokens, or such projections for each of some `experts`.

    `outputs` names the projections and gives their widths. `input_from` names the module that
    makes the input, which is then not saved if that module is recomputed. A projection that is not
    `quantized`, such as a router, stays in 16 bits under fp8 and QLoRA.
    """
    training, count, width = ctx.training, experts or 1, sum(outputs.values())
    precision = training.precision if quantized or training.precision not in QUANTIZED else "bf16"
    label, elements = "+".join(outputs), count * inputs * width
    matrices = {label: width} if ctx.style.fused_projections or experts else outputs
    in_one_kernel = bool(experts) and "experts" in ctx.fusions  # with its casts

    is_ragged = bool(experts) and not (training.capacity_factor and ctx.style.grouped_gemm)
    is_odd = bool(inputs % 8 or width % 8) and not (ctx.style.pads_weights or ctx.is_compiled)

    def product(m: float, n: float, k: float, added_bytes: float = 0) -> Gemm:
        one_launch = ctx.style.grouped_gemm or in_one_kernel
        row_scaled = precision == "fp8" and training.fp8_scaling == "row"
        gemm = Gemm(m, n, k, precision, count, added_bytes, one_launch, row_scaled, is_ragged)
        return gemm._replace(misaligned=True) if is_odd else gemm

    cast_input = [] if in_one_kernel else casts(ctx, precision, count * rows * inputs)
    cast_gradient = [] if in_one_kernel else casts(ctx, precision, count * rows * width)
    prepare: list[Kernel] = [*weight_casts(ctx, precision, elements)]
    is_packed = quantized and lora.is_packed(ctx, bool(experts))
    prepare += lora.expansion(ctx, elements) if is_packed else []

    # Autocast narrows each GEMM's fp32 operands, and autograd widens their gradients again.
    narrows_input = input_from == "norm" and has_fp32_norms(ctx)
    input_casts = len(matrices) * (narrows_input and ctx.is_eager)
    narrows_weights = ctx.autocasts and ctx.is_eager and not is_packed

    def autocasts(cast: eager.Kernels) -> list[Elementwise]:
        of_weights = (cast + eager.SMALL * bias) * len(matrices) * narrows_weights
        return of_weights.over("cast", elements / len(matrices))

    def forward_of(widths: Mapping[str, int]) -> list[Kernel]:
        narrowed = (eager.DOWN * input_casts).over("cast", rows * inputs) + autocasts(eager.DOWN)
        products = (product(rows, n, inputs) for n in widths.values())
        return [*narrowed, *cast_input, *prepare, *products]

    forward = forward_of(matrices)
    gradient_bytes = count * rows * width * BYTES[precision]
    bias_grad = [Elementwise("bias", gradient_bytes, len(matrices))] * bias
    if bias and experts and ctx.style.stacks_experts and ctx.is_eager:
        adding, bias_grad = (each.over("bias", count * rows * width) for each in BIAS)
        forward += adding
    elif bias and experts and ctx.real and not in_one_kernel:  # a grouped GEMM cannot add it
        forward.append(Elementwise("bias", 2 * count * rows * width * ctx.element_bytes))
    input_grad = [*cast_gradient, *prepare, *(product(rows, inputs, n) for n in matrices.values())]
    if not ctx.is_compiled:  # autograd sums their input gradients
        sums = eager.plain(3 * (4 if narrows_input else ctx.element_bytes)) * (len(matrices) - 1)
        input_grad += (eager.UP * input_casts + sums).over("sum", rows * inputs)
    # A gradient that the backward makes anew is written, and not added to an earlier one.
    added = BYTES[training.grad_dtype] if ctx.adds_gradients else 0
    weight_grad: list[Kernel] = [product(n, inputs, rows, added) for n in matrices.values()]
    weight_grad += cast_input if ctx.style.recasts else []
    weight_grad += bias_grad + autocasts(eager.UP)
    # Under autocast, each projection of a norm's fp32 output saves a cast of its own.
    copies = len(matrices) if narrows_input else 1
    saved_as = training.activation_dtype if ctx.style.recasts else precision
    saved = [Saved(f"{label} input", copies * count * rows * inputs * BYTES[saved_as], input_from)]
    stacked = (count,) if count > 1 else ()
    weights = [
        Weight(each, (*stacked, n, inputs), gemm_dtype=precision if quantized else "")
        for each, n in matrices.items()
    ]
    weights += [Weight(f"{label} bias", (count * width,))] * bias
    widened = 0.0
    if training.lora:
        added_by = lora.adapters(ctx, rows, inputs, outputs, count)
        forward, input_grad = forward + added_by.forward, input_grad + added_by.input_grad
        weight_grad, saved = added_by.weight_grad, added_by.saved
        weights += added_by.weights
        widened = lora.widened_bytes(ctx, count * rows, inputs, width) * bool(added_by.weights)
        if ctx.autocasts and quantized and not is_packed:  # the input's gradient needs it
            saved.append(Saved(f"{label} cast weight", elements * ctx.element_bytes))
    kept = {each: n for each, n in outputs.items() if keeps(ctx, each, bool(experts))}
    rest = {each: n for each, n in outputs.items() if each not in kept}
    expanded_bytes = (
        elements // len(matrices) * ctx.element_bytes if training.lora and prepare else 0
    )
    return Part(
        run(name, *forward, workspace_bytes=max(expanded_bytes, widened)),
        run(name, *input_grad, workspace_bytes=expanded_bytes),
        run(name, *weight_grad),
        saved=tuple(saved),
        deferred_bytes=sum(each.size_bytes for each in saved) + gradient_bytes * bool(weight_grad),
        weights=tuple(weights),
        kept=tuple(Saved(each, count * rows * n * ctx.element_bytes) for each, n in kept.items()),
        rerun=(run(name, *forward_of(rest)) if rest else ()) if kept else None,
    )


def joined(ctx: Context, outputs: Mapping[str, int]) -> dict[str, int]:
    """Projections that a model's own code holds as one matrix, which then has one adapter."""
    if ctx.style.fused_projections:
        return dict(outputs)
    return {"+".join(outputs): sum(outputs.values())}


def on_every_tp_rank(part: Part) -> Part:
    """The part with weights that tensor parallelism does not split."""
    return with_weights(part, on_every_tp_rank=True)
