"""LoRA and QLoRA: frozen weights, with trained low-rank adapters beside some of them."""

from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

from schedules.kernels import BYTES, Elementwise, Gemm, Kernel
from schedules.layers import eager
from schedules.layers.context import Context
from schedules.parts import Part, Saved, Weight

_ADAPTER = "adapter"
# The other projections go by their names.
_TARGETS = dict.fromkeys(("gate", "up", "gate+up", "down"), "mlp") | {"q up": "q"}


class Adapters(NamedTuple):
    """What the adapters of some projections add to their part."""

    forward: list[Kernel]
    input_grad: list[Kernel]
    weight_grad: list[Kernel]
    saved: list[Saved]
    weights: list[Weight]


def adapters(
    ctx: Context, rows: float, inputs: int, outputs: Mapping[str, int], count: int
) -> Adapters:
    """The adapters of those of these projections that `lora.targets` names."""
    lora, dtype = ctx.training.lora, ctx.training.activation_dtype
    assert lora
    rank, added = lora.rank, Adapters([], [], [], [], [])
    stacked = (count,) if count > 1 else ()
    is_eager = ctx.style.fp32_adapters and not ctx.is_compiled
    # Without autocast, peft's adapters compute in fp32.
    element = 4 if is_eager and ctx.training.master_dtype != "fp32" else BYTES[dtype]

    def product(m: float, n: float, k: float) -> Gemm:
        return Gemm(m, n, k, dtype, count, one_launch=True)

    for name, width in outputs.items():
        if lora.targets.isdisjoint(_TARGETS.get(name, name).removesuffix(" up").split("+")):
            continue
        # The result is scaled and added.
        forward = backward = [Elementwise("sum", 3 * count * rows * width * BYTES[dtype])]
        if is_eager:  # peft also casts the input to its adapters' fp32, and autocast back
            casts = eager.UP + eager.DOWN + eager.SMALL * 2
            forward = casts.over("cast", count * rows * inputs)
            forward += eager.plain(4, 6).over("sum", count * rows * width)
            backward = (casts + eager.plain(6)).over("cast", count * rows * inputs)
            backward += eager.plain(4).over("sum", count * rows * width)
        added.forward.extend([product(rows, rank, inputs), product(rows, width, rank), *forward])
        added.input_grad.extend(
            [product(rows, rank, width), product(rows, inputs, rank), *backward]
        )
        added.weight_grad.extend([product(rank, inputs, rows), product(width, rank, rows)])
        if is_eager or not added.saved:  # else they share one saved input
            added.saved.append(Saved(f"{name} adapter input", count * rows * inputs * element))
        added.saved.append(Saved(f"{name} adapter middle", count * rows * rank * element))
        for shape in ((rank, inputs), (width, rank)):
            added.weights.append(Weight(_ADAPTER, (*stacked, *shape), gemm_dtype=dtype))
    return added


def widened_bytes(ctx: Context, rows: float, inputs: int, width: int) -> float:
    """What is alive, and not saved, while peft copies an adapter's input to fp32.

    That is the input, the copy, the frozen matrix's output, and the residual stream with its
    norm and its gradient.
    """
    if not ctx.style.fp32_adapters or ctx.is_compiled or not ctx.sees_fp32_weights:
        return 0
    return rows * (4 * inputs + (inputs + width) * ctx.element_bytes) + 3 * ctx.hidden_bytes


def is_packed(ctx: Context, of_experts: bool) -> bool:
    """Whether a layer's matrices are stored in 4 bits. bitsandbytes replaces only nn.Linear."""
    lora = ctx.training.lora
    return bool(lora and lora.base == "nf4" and not (of_experts and ctx.style.stacks_experts))


def expansion(ctx: Context, elements: int) -> list[Kernel]:
    """The kernel that expands 4-bit weights to 16 bits, which runs at each of their uses."""
    return [Elementwise("cast", elements * (BYTES["nf4"] + ctx.element_bytes), 2)]


def frozen(ctx: Context, part: Part) -> Part:
    """The part with all its weights frozen but its adapters, if the job trains adapters."""
    if not ctx.training.lora:
        return part

    def freeze(weight: Weight) -> Weight:
        packs = weight.gemm_dtype and is_packed(ctx, weight.expert)
        return weight._replace(trained=False, dtype="nf4" if packs else None)

    weights = (each if each.name == _ADAPTER else freeze(each) for each in part.weights)
    return replace(part, weights=tuple(weights))
