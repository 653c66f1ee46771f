"""Multi-head latent attention (MLA). Its heads, biases and window are self-attention's keys."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Self

from schedules.keys import REQUIRED, Flaw, Idle, key
from schedules.layers.attention import SelfAttention
from schedules.layers.context import Context, ExpertLoad
from schedules.layers.context_parallel import Heads
from schedules.layers.pointwise import norm, rotary
from schedules.layers.projection import linear, on_every_tp_rank
from schedules.layers.sublayer import Division, Sublayer
from schedules.layers.tensor_parallel import column
from schedules.parts import Cache, Part, Saved, elementwise


@dataclass(frozen=True, kw_only=True)
class LatentAttention(Sublayer):
    """Latent attention, as in DeepSeek-V2 (arXiv:2405.04434).

    Training expands the keys and values, and attends to them as usual.
    """

    name = "mla"
    label = SelfAttention.name
    builds_on = ("attention",)

    q_rank: int = key(0, "width of the query latent; 0 for none", least=0)
    kv_rank: int = key(REQUIRED, "width of the key-value latent")
    nope_dim: int = key(REQUIRED, "a head's width without rotary positions")
    rope_dim: int = key(REQUIRED, "a head's width with them", least=0)
    v_dim: int = key(REQUIRED, "a value head's width")
    window: int = 0

    def in_layer(self, ctx: Context, index: int, load: ExpertLoad) -> Self:
        window = ctx.model.sizes_of(SelfAttention).window(index)
        return replace(self, window=window) if window else self

    def body(self, ctx: Context) -> list[Part]:
        plain = ctx.model.sizes_of(SelfAttention)
        local = plain.heads // ctx.mesh.tp
        heads = Heads(local, local, self.nope_dim + self.rope_dim, self.v_dim)
        *sinks, core, output = plain.core_and_output(ctx, heads, self.window, qkv_from=self.name)
        core = replace(core, cache=self.cache(ctx)._replace(window=self.window))
        return [*self.projections(ctx), *sinks, core, output]

    def cache(self, ctx: Context) -> Cache:
        """Generation keeps only the latent, whole on every rank, and all heads attend to that."""
        local = ctx.model.sizes_of(SelfAttention).heads // ctx.mesh.tp
        width = self.kv_rank + self.rope_dim
        return Cache(width * ctx.element_bytes, 2 * local * (width + self.kv_rank))

    def projections(self, ctx: Context) -> list[Part]:
        """The parts that make queries, keys and values, by way of their latents."""
        plain, hidden = ctx.model.sizes_of(SelfAttention), ctx.hidden
        key_dim, local = self.nope_dim + self.rope_dim, plain.heads // ctx.mesh.tp
        latent = self.q_rank + self.kv_rank + self.rope_dim
        down = linear(
            ctx,
            self.label,
            ctx.own_tokens,
            hidden,
            {"latent": latent},
            bias=plain.qkv_bias,  # only this projection takes one
            input_from="norm",
        )
        norms = [norm(ctx, self.label, ctx.own_tokens, r) for r in (self.q_rank, self.kv_rank) if r]
        # The rotary parts are rotated, and joined to the plain ones in a copy of queries and keys.
        size = 2 * ctx.bytes_of(local * key_dim)
        # In eager code the values are a view, which keeps their projection's whole output alive.
        plain_keys = Saved("keys", ctx.bytes_of(local * self.nope_dim), self.name)
        unused = [] if "activation" in ctx.fusions else [plain_keys]
        kv_width = plain.heads * (self.nope_dim + self.v_dim)
        expand = [
            column(ctx, self.label, self.q_rank or hidden, {"q up": plain.heads * key_dim}),
            column(ctx, self.label, self.kv_rank, {"k+v up": kv_width}),
            elementwise(self.label, "copy", 2 * size, 2 * size, *unused),
        ]
        if "rotary" not in ctx.fusions:
            expand.append(rotary(ctx, self.label, ctx.bytes_of((local + 1) * self.rope_dim)))
        return [
            on_every_tp_rank(down),
            *norms,
            *(replace(part, module=self.name) for part in expand),
        ]

    def warnings(self, ctx: Context) -> Iterator[Flaw]:
        plain = ctx.model.sizes_of(SelfAttention)
        usual_dims = self.nope_dim + self.rope_dim, max(1, ctx.hidden // plain.heads)
        for name, is_changed in (
            ("kv_heads", plain.kv_heads != plain.heads),
            ("head_dim", plain.head_dim not in usual_dims),
            ("qk_norm", plain.qk_norm),
        ):
            if is_changed and not ctx.model.uses(SelfAttention.name):
                yield Idle(f"model.{name}", "under latent attention")

    def divisions(self, ctx: Context) -> Iterator[Division]:
        return ctx.model.sizes_of(SelfAttention).head_divisions(ctx)
