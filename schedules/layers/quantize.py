"""The casts that make the operands of quantized GEMMs: fp8's recipes, mxfp8 and nvfp4."""

from collections.abc import Mapping

from schedules.kernels import BYTES, QUANTIZED, Elementwise
from schedules.layers.context import Context

# The bytes that a cast moves for each element, and its kernels. An operand is read in 16 bits, and
# written as it is and transposed.
_CASTS: Mapping[str, tuple[float, int]] = {
    "tensor": (4, 1),
    "row": (8, 2),  # each of the two layouts first finds its own maxima
    "block": (8, 2),  # aiconfigurator's timings show twice the cost of a cast with one scale
    "mxfp8": (4 + 2 * BYTES["mxfp8"], 2),  # each layout has its own blocks, so it is read twice
    "nvfp4": (6 + 2 * BYTES["nvfp4"], 3),  # and once more, for the maximum and Hadamard transform
}
_EAGER_CAST = (32, 7)  # torchao: abs, max, upcast, scale, clamp, downcast and transpose


def casts(ctx: Context, precision: str, elements: float) -> list[Elementwise]:
    """The kernels that quantize a tensor for its GEMMs. None, unless the precision is quantized."""
    if precision not in QUANTIZED:
        return []
    size_bytes, kernels = _CASTS[ctx.training.fp8_scaling if precision == "fp8" else precision]
    if ctx.style.compiled:  # XLA casts in the kernel that makes the tensor
        size_bytes, kernels = BYTES[precision], 1
    elif ctx.style.recasts:  # torchao first reads the tensor for its maximum
        eager = _EAGER_CAST[0] * kernels, _EAGER_CAST[1] * kernels
        size_bytes, kernels = (size_bytes + 2, kernels + 1) if ctx.is_compiled else eager
    return [Elementwise("cast", size_bytes * elements, kernels, counted=True)]


def weight_casts(ctx: Context, precision: str, elements: int) -> list[Elementwise]:
    """The casts of a weight that is neither cached for the step nor gathered quantized."""
    is_cast_at_each_use = ctx.style.recasts and not ctx.gathers_quantized
    return casts(ctx, precision, elements) if is_cast_at_each_use else []
