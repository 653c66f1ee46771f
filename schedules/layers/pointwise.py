"""Norms, rotary positions, activations and residual sums. Each costs the bytes that it moves."""

from dataclasses import replace
from typing import NamedTuple

from schedules.kernels import BYTES, QUANTIZED, Elementwise, ElementwiseKind
from schedules.layers.context import Context
from schedules.parts import Part, Saved, Weight, elementwise, run


class Traffic(NamedTuple):
    """The bytes that a pass reads and writes, in tensors of 16 bits, and its number of kernels."""

    forward: float
    backward: float
    forward_kernels: int = 1
    backward_kernels: int = 1


# The eager figures count the kernels that transformers 5.27's Llama dispatches.
# A fused norm's backward reads the input and the gradient twice: for the input, and the weights.
FUSED_NORM, EAGER_RMSNORM = Traffic(2, 5), Traffic(18, 46, 8, 16)
FUSED_ROTARY, EAGER_ROTARY = Traffic(2, 2), Traffic(10, 17, 10, 16)
FUSED_GATE, EAGER_GATE = Traffic(3, 5), Traffic(5, 9, 2, 3)
FUSED_GELU, EAGER_TANH_GELU = Traffic(2, 3), Traffic(18, 30, 8, 12)

_NORM_WEIGHTS = {"layernorm": ("scale", "shift"), "rmsnorm": ("scale",), "plain": ()}


def _pointwise(
    ctx: Context, name: str, kind: ElementwiseKind, size: float, traffic: Traffic, held: float = 0
) -> Part:
    """The passes over a tensor of `size` bytes. The backward needs `held` bytes while it runs."""
    counted = ctx.is_compiled or traffic.forward_kernels > 1
    forward = Elementwise(kind, traffic.forward * size, traffic.forward_kernels, counted)
    backward = Elementwise(kind, traffic.backward * size, traffic.backward_kernels, counted)
    return Part(run(name, forward), run(name, backward, workspace_bytes=held))


def norm(ctx: Context, name: str, tokens: float, width: int, of_stream: bool = False) -> Part:
    """The model's kind of norm, over `tokens` vectors of this width."""
    elements, model = tokens * width, ctx.model
    size = elements * ctx.element_bytes
    in_fp32 = of_stream and ctx.autocasts
    saved = [Saved("norm statistics", 4 * tokens)] if model.norm == "rmsnorm" else []
    if model.norm != "rmsnorm" or "norm" in ctx.fusions:
        traffic = FUSED_NORM
        saved.append(Saved("norm input", 4 * elements if in_fp32 else size))
    else:
        traffic = EAGER_RMSNORM
        saved.append(Saved("norm input", 4 * elements))
        if not ctx.training.lora:  # only the scale's gradient needs it. Gemma's kind scales in fp32
            saved.append(Saved("normalised", 4 * elements if in_fp32 or model.post_norms else size))
    weights = tuple(
        Weight(f"norm {each}", (width,), on_every_tp_rank=True)
        for each in _NORM_WEIGHTS[model.norm]
    )
    part = _pointwise(ctx, name, "norm", size, traffic)
    return replace(part, saved=tuple(saved), weights=weights, module="norm")


def rotary(ctx: Context, name: str, size_bytes: float) -> Part:
    """Rotates queries and keys of this size by their positions."""
    traffic = FUSED_ROTARY if "rotary" in ctx.fusions else EAGER_ROTARY
    return _pointwise(ctx, name, "rotary", size_bytes, traffic)


def gate(name: str, size_bytes: float, saved: Saved, *weights: Weight) -> Part:
    """Multiplies a mixer's output of this size by its gate, in one kernel with any norm."""
    part = elementwise(name, "gate", 3 * size_bytes, 5 * size_bytes, saved)
    return replace(part, weights=weights)


def activation(ctx: Context, name: str, tokens: float, width: int) -> Part:
    """An MLP's activation function, with its gate if it has one."""
    size = tokens * width * ctx.element_bytes
    is_eager = "activation" not in ctx.fusions
    if ctx.model.gated_mlp:
        traffic, tensors = (EAGER_GATE, 3) if is_eager else (FUSED_GATE, 2)
    elif is_eager and ctx.model.tanh_gelu and ctx.style.spells_out_gelu:
        traffic, tensors = EAGER_TANH_GELU, 7 if ctx.autocasts else 4
    else:
        traffic, tensors = FUSED_GELU, 1
    # Under fp8, inputs that are kept only to be recomputed from are kept in fp8.
    is_cast = ctx.training.recomputes("activation") and ctx.training.precision in QUANTIZED
    dtype = "fp8" if is_cast else ctx.training.activation_dtype
    saved = Saved("activation input", tensors * tokens * width * BYTES[dtype])
    # Autograd holds the gradients of its output and inputs beside what was saved.
    gradients = 0 if ctx.style.fuses_all else size * (3 if ctx.model.gated_mlp else 2)
    part = _pointwise(ctx, name, "activation", size, traffic, held=gradients)
    return replace(part, saved=(saved,), module="activation")


def residual(ctx: Context, name: str) -> Part:
    """Adds a sublayer's output to the residual stream, after dropout if there is any."""
    elements = ctx.own_tokens * ctx.hidden
    size = elements * (4 if ctx.autocasts else ctx.element_bytes)
    mask = elements if ctx.training.dropout else 0
    dropout_backward = 2 * size + mask if ctx.training.dropout else 0
    saved = [Saved("dropout mask", mask)] if mask else []
    return elementwise(name, "residual", 3 * size + mask, 3 * size + dropout_backward, *saved)
