"""Recomputation: which saved tensors are dropped, and which forwards run again to remake them."""

from collections.abc import Sequence
from dataclasses import replace

from schedules.layers.context import Context
from schedules.ops import Compute, Memory
from schedules.parts import OpSequence, Part, Saved


def recomputable(ctx: Context, parts: Sequence[Part]) -> tuple[Part, ...]:
    """A layer's parts, as the job's kind of recomputation leaves them."""
    if ctx.training.recompute == "selective":
        return tuple(_selective(ctx, part) for part in parts)
    if ctx.is_compiled or ctx.style.stops_early:
        return _without_unused_tail(ctx, parts)
    return tuple(parts)


def _selective(ctx: Context, part: Part) -> Part:
    """A part of a recomputed module runs its forward again before its backward.

    The tensors that such a module makes are not saved.
    """
    part = replace(
        part, saved=tuple(t for t in part.saved if not ctx.training.recomputes(t.made_by))
    )
    if not ctx.training.recomputes(part.module):
        return part
    again = as_recompute(part.forward)
    return replace(part, input_grad=again + part.input_grad, whole_backward=again + part.backward)


def with_input_remade(ctx: Context, part: Part, maker: Part) -> Part:
    """If this part is recomputed, so is the one that makes its input, which is then not saved."""
    if not ctx.training.recomputes(part.module):
        return part
    return replace(part, saved=(), input_grad=as_recompute(maker.forward) + part.input_grad)


def _without_unused_tail(ctx: Context, parts: Sequence[Part]) -> tuple[Part, ...]:
    """The layer is recomputed only as far as the input of the last part that saves any."""
    last = max((n for n, part in enumerate(parts) if part.saved_bytes), default=0)
    if not ctx.is_compiled:  # a norm or an adapter saves its last tensor near its own end
        saves_input = parts[last].weight_grad and not ctx.training.lora
        last += not saves_input
    # It also drops what `per-op` would have kept of the rest. What `keep` names stays.
    rest = (
        replace(p, rerun=(), kept=p.kept if ctx.training.recompute == "full" else ())
        for p in parts[last:]
    )
    return (*parts[:last], *rest)


def as_module(ctx: Context, module: str, parts: list[Part]) -> list[Part]:
    """Parts that `selective` may recompute together, from their input, as the named module."""
    if not ctx.training.recomputes(module) or not parts:
        return parts
    parts = [_selective(ctx, part) for part in parts]
    name = next(op.name for part in parts for ops in part.forward for op in ops)
    remade = Memory(activations=sum(part.saved_bytes for part in parts))
    again = as_recompute(tuple(ops for part in parts for ops in part.forward))
    take = Compute(name=name, purpose="recompute", takes=remade)
    free = Compute(name=name, frees=remade)
    return [
        Part(input_grad=((free,),), saved=(Saved(f"{module} input", ctx.hidden_bytes, "norm"),)),
        *(replace(part, saved=(), module="") for part in parts),
        Part(input_grad=((take,), *again)),
    ]


def keeps(ctx: Context, output: str, of_experts: bool = False) -> bool:
    """Whether a checkpointed layer keeps this output, and so need not compute it again."""
    if ctx.training.recompute == "per-op":
        # torchtitan keeps attention's output, and that of every second GEMM that is not grouped.
        if ctx.model.uses("mla") or ctx.model.uses("dsa"):
            kept: tuple[str, ...] = ("latent", "attention", "out", "up")
        else:
            kept = ("q", "v", "attention", *(("gate", "down") if ctx.model.gated_mlp else ("up",)))
        return output in kept and not of_experts
    names = {"down": "mlp_out", "q up": "q", "k+v up": "k+v"}.get(output, output).split("+")
    return ctx.training.recompute == "full" and ctx.training.keep.issuperset(names)


def as_recompute(sequence: OpSequence) -> OpSequence:
    """The same ops, counted as recomputation."""
    return tuple(
        tuple(op.but(purpose="recompute") if isinstance(op, Compute) else op for op in ops)
        for ops in sequence
    )
