"""Lightning attention, the linear attention of MiniMax-01 (arXiv:2501.08313, section 2.2)."""

from collections.abc import Iterator
from dataclasses import dataclass

from schedules.kernels import Gemm
from schedules.layers.attention import SelfAttention
from schedules.layers.context import Context
from schedules.layers.pointwise import gate
from schedules.layers.sublayer import Division, Sublayer
from schedules.layers.tensor_parallel import column, row
from schedules.parts import Cache, Part, Saved, Weight, elementwise, run

BLOCK = 256  # tokens that it takes at once


@dataclass(frozen=True, kw_only=True)
class Lightning(Sublayer):
    """Attention within a block, and a decaying state between blocks, on self-attention's heads."""

    name = "lightning"
    label = SelfAttention.name
    sees_documents = False
    has_table = False
    builds_on = ("attention",)
    axes = ("tp",)

    def body(self, ctx: Context) -> list[Part]:
        plain, hidden, name = ctx.model.sizes_of(SelfAttention), ctx.hidden, self.label
        heads, dim, width = plain.heads // ctx.mesh.tp, plain.head_dim, plain.heads * plain.head_dim
        size = ctx.bytes_of(heads * dim)
        # Q Kᵀ and its product with V; then Q times the state, and Kᵀ V into the state.
        shapes = (BLOCK, BLOCK, dim), (BLOCK, dim, BLOCK), (BLOCK, dim, dim), (dim, dim, BLOCK)
        blocks = heads * ctx.tokens / BLOCK
        products = [
            Gemm(*each, ctx.training.activation_dtype, blocks, one_launch=True) for each in shapes
        ]
        saved = (Saved("q, k and v", 3 * size),)
        cache = Cache(state_bytes=heads * dim * dim * ctx.element_bytes)
        scale = Weight("norm scale", (heads * dim,))
        return [
            column(ctx, name, hidden, dict.fromkeys(("q", "k", "v", "output gate"), width)),
            elementwise(
                name, "activation", 6 * size, 9 * size, Saved("activation input", 3 * size)
            ),
            Part(run(name, *products), run(name, *2 * products), saved=saved, cache=cache),
            gate(name, size, Saved("gate and output", 2 * size), scale),
            row(ctx, name, width, {"out": hidden}),
        ]

    def divisions(self, ctx: Context) -> Iterator[Division]:
        yield Division("tp", ctx.model.sizes_of(SelfAttention).heads, "heads")
