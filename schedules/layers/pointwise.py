"""Norms, rotary positions, activations and residual sums. Each costs the bytes that it moves."""

from dataclasses import replace

from schedules.kernels import BYTES, QUANTIZED, Elementwise, ElementwiseKind
from schedules.layers import eager
from schedules.layers.context import Context
from schedules.parts import Part, Saved, Weight, elementwise, kernels_of, run

# The tensors that one fused kernel reads and writes, in the forward and in the backward.
# A fused norm's backward reads the input and the gradient twice: for the input, and the weights.
_FUSED_NORM, _FUSED_ROTARY, _FUSED_GATE, _FUSED_GELU = (2, 5), (2, 2), (3, 5), (2, 3)
_NORM_WEIGHTS = {"layernorm": ("scale", "shift"), "rmsnorm": ("scale",), "plain": ()}


def _fused(
    ctx: Context, name: str, kind: ElementwiseKind, size: float, tensors: tuple[int, int]
) -> Part:
    """One kernel in each pass, over tensors of `size` bytes."""
    counted = ctx.is_compiled or ctx.is_eager
    indexed = 0 if ctx.is_eager and kind == "rotary" else None  # a library's kernel takes views
    forward, backward = (Elementwise(kind, n * size, 1, counted, indexed) for n in tensors)
    return Part(run(name, forward), run(name, backward))


def unfused(name: str, kind: ElementwiseKind, elements: float, passes: eager.Passes) -> Part:
    """PyTorch's separate kernels, over a tensor of this many elements."""
    forward, backward = (run(name, *each.over(kind, elements)) for each in passes)
    return Part(forward, backward)


def sized(ctx: Context, passes: eager.Passes) -> eager.Passes:
    """Kernels that were written for 16 bits, in the job's precision."""
    return passes[0].in_bytes(ctx.element_bytes), passes[1].in_bytes(ctx.element_bytes)


def norm(ctx: Context, name: str, tokens: float, width: int, of_stream: bool = False) -> Part:
    """The model's kind of norm, over `tokens` vectors of this width."""
    elements, model, trained = tokens * width, ctx.model, not ctx.training.lora
    size = elements * ctx.element_bytes
    in_fp32 = (of_stream and ctx.autocasts) or ctx.element_bytes == 4
    saved = [Saved("norm statistics", 4 * tokens)] if model.norm == "rmsnorm" else []
    if model.norm == "rmsnorm" and "norm" not in ctx.fusions:
        scales_in_fp32 = model.post_norms or ctx.autocasts  # Gemma's kind always does
        part = unfused(name, "norm", elements, eager.rms_norm(in_fp32, scales_in_fp32, trained))
        saved.append(Saved("norm input", 4 * elements))
        if trained:  # only the scale's gradient needs it
            saved.append(Saved("normalised", 4 * elements if in_fp32 or model.post_norms else size))
    elif has_fp32_norms(ctx) and model.norm != "rmsnorm":
        passes = eager.layer_norm(in_fp32, len(_NORM_WEIGHTS[model.norm]), trained)
        part = unfused(name, "norm", elements, passes)
        saved.append(Saved("norm input", 4 * elements))
    else:
        part = _fused(ctx, name, "norm", size, _FUSED_NORM)
        saved.append(Saved("norm input", 4 * elements if in_fp32 else size))
    weights = tuple(
        Weight(f"norm {each}", (width,), on_every_tp_rank=True)
        for each in _NORM_WEIGHTS[model.norm]
    )
    return replace(part, saved=tuple(saved), weights=weights, module="norm")


def has_fp32_norms(ctx: Context) -> bool:
    """Whether a norm's output is in fp32, so that each projection of it starts with a cast."""
    is_widened = ctx.under_autocast and ctx.model.norm != "rmsnorm" and "norm" not in ctx.fusions
    return ctx.autocasts or is_widened


def rotary(ctx: Context, name: str, size_bytes: float, share: float = 1) -> Part:
    """Rotates this share of queries and keys of this size by their positions."""
    if "rotary" in ctx.fusions:
        return _fused(ctx, name, "rotary", size_bytes, _FUSED_ROTARY)
    passes = eager.COMPLEX_ROTARY if ctx.style.complex_rotary else eager.rotary(ctx.autocasts)
    forward, backward = sized(ctx, eager.in_part(passes, share))
    # Queries and keys each have their own kernels.
    return unfused(name, "rotary", size_bytes / ctx.element_bytes / 2, (forward * 2, backward * 2))


def gate(name: str, size_bytes: float, saved: Saved, *weights: Weight) -> Part:
    """Multiplies a mixer's output of this size by its gate, in one kernel with any norm."""
    part = elementwise(name, "gate", 3 * size_bytes, 5 * size_bytes, saved)
    return replace(part, weights=weights)


def activation(
    ctx: Context, name: str, tokens: float, width: int, passes: eager.Passes | None = None
) -> Part:
    """An MLP's activation function, with any gate. `passes` replaces the usual eager kernels."""
    elements, is_gated = tokens * width, ctx.model.gated_mlp
    size = elements * ctx.element_bytes
    if "activation" in ctx.fusions:
        part = _fused(ctx, name, "activation", size, _FUSED_GATE if is_gated else _FUSED_GELU)
        tensors = 2 if is_gated else 1
    else:
        usual, tensors = (eager.GATE, 3) if is_gated else (eager.GELU, 1)
        if not is_gated and ctx.model.tanh_gelu and ctx.style.spells_out_gelu:
            usual, tensors = eager.tanh_gelu(ctx.under_autocast), 7 if ctx.under_autocast else 4
        part = unfused(name, "activation", elements, sized(ctx, passes or usual))
    # Under fp8, inputs that are kept only to be recomputed from are kept in fp8.
    is_cast = ctx.training.recomputes("activation") and ctx.training.precision in QUANTIZED
    dtype = "fp8" if is_cast else ctx.training.activation_dtype
    saved = Saved("activation input", tensors * elements * BYTES[dtype])
    # Autograd holds the gradients of its output and inputs beside what was saved.
    gradients = 0 if ctx.style.fuses_all else size * (3 if is_gated else 2)
    backward = run(name, *kernels_of(part.input_grad), workspace_bytes=gradients)
    return replace(part, input_grad=backward, saved=(saved,), module="activation")


def residual(ctx: Context, name: str) -> Part:
    """Adds a sublayer's output to the residual stream, after dropout if there is any."""
    elements = ctx.own_tokens * ctx.hidden
    mask = elements if ctx.training.dropout else 0
    saved = (Saved("dropout mask", mask),) if mask else ()
    if ctx.is_eager:
        forward = backward = eager.plain(3 * ctx.element_bytes)
        if ctx.autocasts:
            forward, backward = eager.strided(10), eager.plain(12) + eager.DOWN
        dropout = eager.DROPOUT * ctx.training.dropout
        part = unfused(name, "residual", elements, (forward + dropout, backward + dropout))
        return replace(part, saved=saved)
    size = elements * (4 if ctx.autocasts else ctx.element_bytes)
    dropout_backward = 2 * size + mask if mask else 0
    return elementwise(name, "residual", 3 * size + mask, 3 * size + dropout_backward, *saved)
