"""transformers' experts: stacked behind a grouped GEMM since release 5, and in a loop before it.

The stacked kernels were read from profiles of 5.17 on an H100, and the loop from 4.57's source.
"""

from dataclasses import replace
from typing import NamedTuple

from schedules.layers.context import Context
from schedules.layers.eager import CAT, NONE, SMALL, Kernels, Passes, plain, strided
from schedules.parts import Part, with_ops

_MASKED = plain(4) + strided(4)  # a copy, in which the rows of other ranks' experts are zeroed
# gpt-oss clamps the gate and the other half, which are interleaved.
_CLAMPED_GATE = (
    strided(4, 4) + plain(4, 4, 6, 4, 6),
    plain(6, 6, 6, 6, 6, 4, 6, 3, 4, 4, 12) + strided(3, 3, 3, 5, 5, 4, 4),
)
# Each copy of a token gets its expert's bias. The backward adds an expert's rows one by one.
BIAS: Passes = plain(2, 6), Kernels(2, 1, 12) + SMALL * 8
_LOOP_LAUNCHES = 12, 34  # of each expert in each pass, beside its GEMMs
# ZeRO-3's hooks took 0.13 ms a module and pass on a CPU. Its gather and copy are launched too.
_HOOK_LAUNCHES = 9


class Work(NamedTuple):
    """The kernels around the experts' GEMMs, for each element of the tokens' copies."""

    sort: Passes
    activation: Passes | None
    unsort: Passes


def work(ctx: Context, experts: int, copies: float, has_bias: bool) -> Work | None:
    """The kernels of this many experts, unless the framework's experts are of another kind."""
    if ctx.is_eager and ctx.style.stacks_experts:
        return _stacked(ctx, has_bias)
    if ctx.is_eager and ctx.style.loops_experts and ctx.mesh.ep == 1:
        return _looped(ctx, min(experts, copies), copies)
    return None


def in_own_precision(ctx: Context) -> Context:
    """The context as routed experts see it. In fp32, the grouped GEMM falls back on a loop."""
    if not ctx.has_fp32_experts:
        return ctx
    style = replace(ctx.style, grouped_gemm=False)
    return replace(ctx.with_keys(precision="fp32"), autocasts=False, style=style)


def with_host_syncs(ctx: Context, part: Part) -> Part:
    """A part ahead of a GEMM. The loop in fp32 reads the experts' counts for each product."""
    return with_ops(part, lambda op: replace(op, syncs_host=True)) if ctx.has_fp32_experts else part


def _stacked(ctx: Context, has_bias: bool) -> Work:
    """Sorting takes eleven kernels, and the backward of each indexing sorts again."""
    sort = plain(4) + strided(4) + SMALL * 18, _MASKED + strided(4) + SMALL * 24
    unsort = (
        _MASKED + strided(4) + plain(4, 2) + SMALL * 2,
        strided(2, 6, 4) + plain(2, 6, 2) + _MASKED,
    )
    # The gate and the other half are slices of one product, which is twice as wide.
    forward, backward = _CLAMPED_GATE if has_bias else (strided(4, 6), plain(6) + strided(6, 6))
    joined = NONE if has_bias else Kernels(8, 1, CAT.indexed)
    masked = Kernels(16, 2, 2)
    activation = forward + masked, backward + joined + masked
    return Work(sort, activation if ctx.model.gated_mlp else None, unsort)


def _looped(ctx: Context, experts: float, copies: float) -> Work:
    """Each expert finds its tokens, gathers them, and adds its results back.

    The backward of its gather fills and adds a gradient for all of the layer's tokens.
    """
    whole = Kernels(8 * experts * ctx.own_tokens / copies)
    hooks = _HOOK_LAUNCHES * (3 if ctx.model.gated_mlp else 2) * ctx.gathers_modules
    forward, backward = (SMALL * (experts * (n + hooks)) for n in _LOOP_LAUNCHES)
    sort = plain(4) + forward, strided(4) + whole + backward
    return Work(sort, None, (strided(4, 6), plain(4, 6, 2) + strided(4)))
