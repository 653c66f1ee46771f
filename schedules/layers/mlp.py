"""The dense feed-forward sublayer."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from schedules import conditions as when
from schedules.keys import key
from schedules.layers.context import Context
from schedules.layers.pointwise import activation
from schedules.layers.projection import joined
from schedules.layers.recompute import as_module
from schedules.layers.sublayer import Division, Sublayer
from schedules.layers.tensor_parallel import column, row
from schedules.parts import Part

_USED = (when.sublayer("mlp", "wide_mlp", "experts"),)  # the others build on these keys


@dataclass(frozen=True, kw_only=True)
class Mlp(Sublayer):
    """Two matrices with an activation between them, or three if `model.gated_mlp` is set."""

    name = "mlp"
    has_table = False
    sees_documents = False

    ffn_hidden: int = key(
        lambda known: 4 * known.hidden, "width of a dense MLP (4 × hidden)", applies=_USED
    )
    mlp_bias: bool = key(
        lambda known: not known.gated_mlp,
        "biases in MLPs and routers (true unless gated)",
        applies=_USED,
    )

    def body(self, ctx: Context) -> list[Part]:
        return as_module(
            ctx, self.name, feed_forward(ctx, self.name, self.ffn_hidden, self.mlp_bias)
        )

    def divisions(self, ctx: Context) -> Iterator[Division]:
        yield Division("tp", self.ffn_hidden, "columns of the MLP")


@dataclass(frozen=True, kw_only=True)
class WideMlp(Sublayer):
    """An MLP of twice `model.ffn_hidden`, as in the later layers of Gemma 4's E2B."""

    name = "wide_mlp"
    label = Mlp.name
    sees_documents = False
    has_table = False

    def body(self, ctx: Context) -> list[Part]:
        usual = ctx.model.sizes_of(Mlp)
        return replace(usual, ffn_hidden=2 * usual.ffn_hidden).body(ctx)

    def divisions(self, ctx: Context) -> Iterator[Division]:
        yield Division("tp", 2 * ctx.model.sizes_of(Mlp).ffn_hidden, "columns of the MLP")


def feed_forward(ctx: Context, name: str, width: int, bias: bool) -> list[Part]:
    """An MLP of this width under tensor parallelism."""
    hidden, first = ctx.hidden, first_projections(ctx, width)
    return [
        column(
            ctx, name, hidden, joined(ctx, first) if ctx.model.joined_gate else first, bias=bias
        ),
        activation(ctx, name, ctx.tokens, width // ctx.mesh.tp),
        row(ctx, name, width, {"down": hidden}, bias=bias, input_from="activation"),
    ]


def first_projections(ctx: Context, width: int) -> dict[str, int]:
    """The names and widths of the projections ahead of an MLP's activation."""
    return dict.fromkeys(("gate", "up") if ctx.model.gated_mlp else ("up",), width)
