"""Attention and the MLP side by side, as in GPT-J and PaLM (arXiv:2204.02311, section 2)."""

from dataclasses import dataclass, replace

from schedules.layers.attention import SelfAttention
from schedules.layers.context import Context
from schedules.layers.mlp import Mlp
from schedules.layers.sublayer import Sublayer
from schedules.parts import Part


def as_joined(ctx: Context, sublayers: tuple[Sublayer, ...]) -> tuple[Sublayer, ...]:
    """A layer's sublayers, without what they share under `model.parallel_residual`.

    Side by side, attention's output is added to the MLP's before tensor parallelism sums it. If
    they share a norm, their input is also gathered, saved and reduced once.
    """
    if not ctx.model.parallel_residual:
        return sublayers
    attention, feed_forward = sublayers
    assert isinstance(attention, SelfAttention)
    shares_norm = ctx.model.parallel_residual == "shared-norm"
    if isinstance(feed_forward, Mlp):  # experts have collectives of their own kind
        attention = replace(attention, shares_input=shares_norm, shares_output=True)
    return attention, _BesideAttention(feed_forward, shares_norm)


@dataclass(frozen=True)
class _BesideAttention(Sublayer):
    sees_documents = False

    feed_forward: Sublayer
    shares_norm: bool

    def parts(self, ctx: Context) -> list[Part]:
        norm, *rest = self.feed_forward.parts(ctx)
        if self.shares_norm:
            return rest
        # Attention's norm saves the same input.
        return [replace(norm, saved=tuple(t for t in norm.saved if t.name != "norm input")), *rest]
