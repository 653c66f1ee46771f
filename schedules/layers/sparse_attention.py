"""DeepSeek sparse attention (DSA), in the sparse stage of its training.

DeepSeek-AI, 2025 (arXiv:2512.02556, section 2.1). The axes are those of Megatron's `DSAttention`.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from statistics import fmean
from typing import Self

from schedules.kernels import Attention, Elementwise
from schedules.keys import Flaw, Idle, key
from schedules.layers.attention import SelfAttention
from schedules.layers.context import Context, ExpertLoad
from schedules.layers.context_parallel import Heads, attend
from schedules.layers.latent_attention import LatentAttention
from schedules.layers.masks import visible_by_step
from schedules.layers.projection import linear, on_every_tp_rank
from schedules.layers.sublayer import Division, Sublayer, beyond_the_model
from schedules.layers.tensor_parallel import row
from schedules.parts import Cache, Part, Saved, Weight, collective, elementwise, run


@dataclass(frozen=True, kw_only=True)
class SparseAttention(Sublayer):
    """Sparse attention, as in DeepSeek-V3.2: an indexer picks the keys that `mla` attends to."""

    name = "dsa"
    label = SelfAttention.name
    builds_on = ("attention", "mla")

    heads: int = key(64, "heads of the indexer")
    head_dim: int = key(128, "their width")
    top_k: int = key(2048, "keys that a query attends to")
    reused_in: tuple[int, ...] = key(
        (), "layers, from 0, that have no indexer and reuse the last choice (none)", least=0
    )
    has_indexer: bool = True  # in one layer

    def in_layer(self, ctx: Context, index: int, load: ExpertLoad) -> Self:
        return replace(self, has_indexer=False) if index in self.reused_in else self

    def body(self, ctx: Context) -> list[Part]:
        plain, mla = ctx.model.sizes_of(SelfAttention), ctx.model.sizes_of(LatentAttention)
        # A chosen key must serve all heads, so they attend to the latent itself. The matrix that
        # would expand it is applied to queries and outputs instead, at the same cost.
        heads = Heads(plain.heads // ctx.mesh.tp, 1, mla.kv_rank + mla.rope_dim, mla.kv_rank)
        # Query i sees min(i, top_k) keys of its document: as many as under a window.
        core = attend(ctx, heads, self.top_k, qkv_from=mla.name)
        core = replace(core, saved=(*core.saved, Saved("latent output", heads.bytes_of(ctx)[3])))
        core = replace(core, cache=mla.cache(ctx)._replace(chosen=self.top_k))
        outputs = {"out": ctx.hidden}
        indexer = [*self._index_projections(ctx, mla.q_rank), self._choose_keys(ctx)]
        return [
            *mla.projections(ctx),
            *indexer * self.has_indexer,
            core,
            row(ctx, self.label, plain.heads * mla.v_dim, outputs, bias=plain.output_bias),
        ]

    def _index_projections(self, ctx: Context, q_rank: int) -> list[Part]:
        """Every tensor-parallel rank runs the whole indexer, on inputs that take no gradient."""
        hidden, dim = ctx.hidden, self.head_dim

        def project(inputs: int, outputs: dict[str, int]) -> Part:
            part = on_every_tp_rank(linear(ctx, self.label, ctx.tokens, inputs, outputs))
            return replace(part, input_grad=(), saved=())  # latent attention saves these inputs

        size = ctx.bytes_of((self.heads + 1) * dim)
        rotate = elementwise(
            self.label, "rotary", 2 * size, 2 * size, Saved("index queries and keys", size)
        )
        norm = (
            Weight(f"norm {each}", (dim,), on_every_tp_rank=True) for each in ("scale", "shift")
        )
        return [
            project(q_rank or hidden, {"index queries": self.heads * dim}),
            project(hidden, {"index keys": dim, "index weights": self.heads}),
            replace(rotate, weights=tuple(norm)),
        ]

    def _choose_keys(self, ctx: Context) -> Part:
        """Scores every earlier key of the document. Its loss covers only the chosen ones."""
        cp, length, half = ctx.mesh.cp, ctx.seq_len, self.head_dim // 2
        # It is one product of `head_dim`, where an attention kernel has two.
        scores = Attention(
            ctx.training.attention,
            ctx.micro * self.heads,
            length / cp,
            length,
            fmean(visible_by_step(ctx, 0)),
            self.head_dim - half,
            half,
            ctx.training.activation_dtype,
        )
        learn = scores._replace(visible=fmean(visible_by_step(ctx, self.top_k)), backward=True)
        # The heads' sum is written in fp32, and read again to find the top k.
        top_k = Elementwise("top-k", 2 * 4 * ctx.tokens * length * scores.visible)
        keys_bytes = cp * ctx.bytes_of(self.head_dim)
        workspace = 4 * ctx.tokens * length * ctx.real
        return Part(
            collective("all_gather", keys_bytes, "cp", "cp", cp)
            + run(self.label, scores, top_k, workspace_bytes=workspace),
            run(self.label, learn) + collective("reduce_scatter", keys_bytes, "cp", "cp", cp),
            saved=(Saved("chosen keys", 4 * ctx.tokens * min(self.top_k, length)),),
            cache=Cache(self.head_dim, 2 * self.heads * self.head_dim),  # its keys are in fp8
        )

    def divisions(self, ctx: Context) -> Iterator[Division]:
        yield Division("tp", ctx.model.sizes_of(SelfAttention).heads, "heads")

    def refusals(self, ctx: Context) -> Iterator[Flaw]:
        if ctx.mesh.cp > 1 and ctx.cp_style != "all-gather":
            cause = f"dsa sublayers cannot run under {ctx.cp_style}: a query may choose any key"
            yield Flaw("parallel.cp_style", cause, "use all-gather")

    def warnings(self, ctx: Context) -> Iterator[Flaw]:
        yield from beyond_the_model(ctx, "dsa.reused_in", self.reused_in)
        yield from ctx.model.sizes_of(LatentAttention).warnings(ctx)
        plain = ctx.model.sizes_of(SelfAttention)
        for name in ("sliding_window", "attention_sinks"):
            if getattr(plain, name) and not (ctx.model.uses("attention") or ctx.model.uses("mla")):
                yield Idle(f"model.{name}", "under sparse attention")

    def flaws(self) -> Iterator[Flaw]:
        if 0 in self.reused_in:
            yield Flaw("model.dsa.reused_in", "layer 0 has no earlier choice to reuse", "remove it")
        if self.head_dim < 2:
            yield Flaw("model.dsa.head_dim", "is too narrow", "give 2 or more")
