"""The core of attention, and the three ways to split it along the sequence."""

from dataclasses import dataclass, replace
from math import lcm

from schedules.kernels import QUANTIZED, Attention, Elementwise, Gemm, Kernel
from schedules.layers import eager
from schedules.layers.context import Context
from schedules.layers.masks import visible, visible_by_step
from schedules.layers.recompute import keeps
from schedules.ops import Transfer
from schedules.parts import Cache, OpSequence, Part, Saved, collective, overlapped, run

NAME = "attention"


@dataclass(frozen=True)
class Heads:
    """One tensor-parallel rank's heads."""

    query: int
    kv: int
    key_dim: int
    value_dim: int
    has_sinks: bool = False

    def bytes_of(self, ctx: Context) -> tuple[int, int, int, int]:
        """The sizes of this rank's queries, keys, values and output."""
        size = ctx.tokens * ctx.element_bytes
        q, kv = size * self.query, size * self.kv
        return q * self.key_dim, kv * self.key_dim, kv * self.value_dim, q * self.value_dim

    def qkv_bytes(self, ctx: Context) -> int:
        return sum(self.bytes_of(ctx)[:3])

    def cache(self, ctx: Context, window: int = 0) -> Cache:
        """The keys and values that generation keeps."""
        width = self.key_dim + self.value_dim
        return Cache(self.kv * width * ctx.element_bytes, 2 * self.query * width, window)


def attend(ctx: Context, heads: Heads, window: int, qkv_from: str = "") -> Part:
    """Causal attention over the last `window` tokens, or over all if it is 0.

    `qkv_from` names the module that makes its inputs, if that can be recomputed.
    """
    length, cp, training = ctx.seq_len, ctx.mesh.cp, ctx.training
    if ctx.cp_style == "ulysses":  # it repeats key-value heads until each rank gets whole ones
        heads = replace(heads, kv=lcm(heads.kv, cp))
    # PyTorch's own attention has no window. Given a mask instead, it skips no block of scores.
    is_masked = ctx.style.masks_windows and training.attention == "flash3" and 0 < window <= length
    in_fp8 = training.fp8_attention and training.precision in QUANTIZED
    dtype = "tf32" if training.precision == "tf32" else training.activation_dtype
    shares = visible_by_step(ctx, window) if ctx.cp_style != "ulysses" else [visible(ctx, window)]
    shares = [1.0] * len(shares) if is_masked else shares
    kernel = Attention(
        training.attention,
        ctx.micro * heads.query,
        length / cp,
        length,
        sum(shares) / len(shares),
        heads.key_dim,
        heads.value_dim,
        "fp8" if in_fp8 else dtype,
        training.dropout,
    )
    scores = kernel.heads * kernel.queries * kernel.keys
    qkv_bytes, output_bytes = heads.qkv_bytes(ctx), heads.bytes_of(ctx)[3]
    if training.attention == "unfused":  # softmax's result; with dropout, its mask and result too
        kept = scores * (2 * ctx.element_bytes + 1 if training.dropout else ctx.element_bytes)
        workspace = 2 * scores * ctx.element_bytes if ctx.real else 0
        if ctx.style.repeats_kv_when_unfused:
            kept, workspace = kept + 4 * scores, 8 * scores
            qkv_bytes = replace(heads, kv=heads.query).qkv_bytes(ctx)
    else:  # the softmax's statistics
        kept, workspace = 4 * ctx.tokens * heads.query, 0
    if training.recomputes(NAME) and ctx.real:
        workspace += kept
    if cp > 1 and ctx.cp_style == "ring":
        part = _ring(ctx, heads, kernel, workspace, shares)
    else:
        part = (_STYLES[ctx.cp_style] if cp > 1 else _local)(ctx, heads, kernel, workspace)
    if in_fp8:
        cast = run(NAME, Elementwise("cast", 1.5 * (qkv_bytes + output_bytes), 2))
        part = replace(part, forward=cast + part.forward, input_grad=cast + part.input_grad)
        qkv_bytes //= 2
    saved = [Saved("q, k and v", qkv_bytes, qkv_from), Saved("softmax", kept, NAME)]
    # The next projection saves this too, unless it saves a cast of it or is frozen.
    if training.lora or (training.precision in QUANTIZED and not ctx.style.recasts):
        saved.append(Saved("attention output", output_bytes))
    part = replace(part, saved=(*part.saved, *saved), module=NAME, cache=heads.cache(ctx, window))
    if not keeps(ctx, NAME):
        return part
    return replace(part, kept=(Saved(NAME, output_bytes), Saved("softmax", kept)), rerun=())


def _local(ctx: Context, heads: Heads, kernel: Attention, workspace: float) -> Part:
    passes: list[list[Kernel]] = [[kernel], [kernel._replace(backward=True)]]
    if kernel.style == "unfused" and ctx.style.repeats_kv_when_unfused and ctx.is_eager:
        passes = _spelled_out(ctx, heads, kernel)
    forward, backward = (run(NAME, *each, workspace_bytes=workspace) for each in passes)
    return Part(forward, backward)


def _spelled_out(ctx: Context, heads: Heads, kernel: Attention) -> list[list[Kernel]]:
    """The two passes of transformers' eager attention."""
    _, count, queries, keys, _, key_dim, value_dim, precision, dropout = kernel[:9]
    scores = Gemm(queries, keys, key_dim, precision, count, one_launch=True)
    weighted = scores._replace(n=value_dim, k=keys)
    passes: list[list[Kernel]] = [
        [scores, weighted],
        [scores._replace(k=value_dim), weighted, *[weighted._replace(n=key_dim)] * 2],
    ]
    # Keys and values are repeated for each query head, and the output is transposed.
    copies = eager.strided(4) * (3 if heads.kv < heads.query else 1)
    for kernels, softmax, cap in zip(passes, eager.softmax(heads.has_sinks), eager.SOFT_CAP):
        each = softmax + eager.DROPOUT * dropout + cap * bool(ctx.model.logit_cap)
        kernels += each.over("activation", count * queries * keys)
        kernels += copies.over("copy", count * keys * value_dim)
    return passes


def _ring(
    ctx: Context, heads: Heads, kernel: Attention, workspace: float, shares: list[float]
) -> Part:
    """Keys and values go round a ring, and their gradients follow (arXiv:2310.01889)."""
    cp = ctx.mesh.cp
    _, keys, values, output = heads.bytes_of(ctx)
    block = kernel._replace(keys=kernel.keys / cp)
    alike = {x: _local(ctx, heads, block._replace(visible=x), workspace / cp) for x in set(shares)}
    steps = [alike[share] for share in shares]

    def ring_step(computing: OpSequence, blocks: int) -> OpSequence:
        if not blocks:
            return computing
        shift = tuple(
            Transfer(
                name=name,
                stream=f"cp {name}",
                kind="send_recv",
                size_bytes=blocks * (keys + values),
                role="cp-ring",
                axis="cp",
                receives=name == "receive",
            )
            for name in ("send", "receive")
        )
        return overlapped((shift,), computing) if "cp" in ctx.overlap else (*computing, shift)

    merge = run(NAME, Elementwise("sum", 3 * cp * output))  # of each step's partial result
    forward = [ring_step(step.forward, blocks) for step, blocks in zip(steps, [1] * (cp - 1) + [0])]
    backward = [
        ring_step(step.input_grad, blocks) for step, blocks in zip(steps, [1, *[2] * (cp - 2), 1])
    ]
    return Part(sum(forward, ()) + merge, sum(backward, ()) + merge)


def _all_gather(ctx: Context, heads: Heads, kernel: Attention, workspace: float) -> Part:
    """Every rank gathers all keys and values, in both passes, as Llama 3 did."""
    cp = ctx.mesh.cp
    size = cp * sum(heads.bytes_of(ctx)[1:3])
    local = _local(ctx, heads, kernel, workspace + (size if ctx.real else 0))
    gather = collective("all_gather", size, "cp", "cp", cp)
    scatter = collective("reduce_scatter", size, "cp", "cp", cp)
    return Part(gather + local.forward, gather + local.input_grad + scatter)


def _ulysses(ctx: Context, heads: Heads, kernel: Attention, workspace: float) -> Part:
    """All-to-alls trade the split by sequence for a split by heads (arXiv:2309.14509)."""
    cp = ctx.mesh.cp
    whole = kernel._replace(heads=kernel.heads / cp, queries=kernel.keys)
    local = _local(ctx, heads, whole, workspace)
    q, k, v, out = (collective("all_to_all", size, "cp", "cp", cp) for size in heads.bytes_of(ctx))
    return Part(
        q + k + v + local.forward + out,
        out + local.input_grad + q + k + v,
        saved=(Saved("attention output by heads", heads.bytes_of(ctx)[3]),),
    )


_STYLES = {"all-gather": _all_gather, "ulysses": _ulysses}
