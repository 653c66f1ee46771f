"""Per-layer embeddings, as transformers builds them for Gemma 4's E2B and E4B."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from schedules.keys import REQUIRED, Flaw, key
from schedules.layers.context import Context
from schedules.layers.ends import lookup
from schedules.layers.pointwise import norm, residual
from schedules.layers.projection import linear
from schedules.layers.sublayer import Sublayer
from schedules.parts import Part, Saved, Weight, elementwise


@dataclass(frozen=True, kw_only=True)
class LayerEmbedding(Sublayer):
    """A small embedding table in a layer, gated by the residual stream, as in Gemma 4.

    transformers looks up all layers' vectors at once. Here each layer looks up its own.
    """

    name = "layer_embedding"
    label = "embedding"
    sees_documents = False
    axes = ("cp",)

    width: int = key(REQUIRED, "width of a layer's table")
    vocab: int = key(lambda known: known.vocab, "its rows (the model's vocab)")

    def parts(self, ctx: Context) -> list[Part]:
        normed = norm(ctx, self.label, ctx.tokens, ctx.hidden)  # its only norm comes last
        return [*self.body(ctx), normed, residual(ctx, self.label)]

    def body(self, ctx: Context) -> list[Part]:
        name, hidden, tokens = self.label, ctx.hidden, ctx.tokens
        size = ctx.bytes_of(self.width)
        # All layers project the same tensor, the main embedding's output.
        context = replace(linear(ctx, name, tokens, hidden, {"context": self.width}), saved=())
        return [
            lookup(ctx, Weight("layer embedding", (self.vocab, self.width))),
            context,
            linear(ctx, name, tokens, hidden, {"embedding gate": self.width}),
            elementwise(name, "gate", 6 * size, 10 * size, Saved("gate and embedding", 3 * size)),
            linear(ctx, name, tokens, self.width, {"embedding out": hidden}),
        ]

    def refusals(self, ctx: Context) -> Iterator[Flaw]:
        if ctx.mesh.pp > 1:
            cause = (
                "layer_embedding sublayers cannot run under pp: each needs the first stage's input"
            )
            yield Flaw("parallel.pp", cause, "remove it")
