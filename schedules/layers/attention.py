"""Causal self-attention, with grouped queries and an optional sliding window."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Self

from schedules import conditions as when
from schedules.keys import REQUIRED, Condition, Flaw, key
from schedules.layers.context import Context, ExpertLoad
from schedules.layers.context_parallel import Heads, attend
from schedules.layers.pointwise import gate, norm, rotary
from schedules.layers.projection import joined, linear
from schedules.layers.sublayer import Division, Sublayer, beyond_the_model
from schedules.layers.tensor_parallel import column, row, tp_collective
from schedules.parts import Part, Saved, Weight, collective, with_weights

_SET_APART = Condition(
    lambda job: job.model.sizes_of(SelfAttention).sets_layers_apart(job.model.uses("attention")),
    "without model.sliding_window or model.full_attention",
)
_ANY = (when.sublayer("attention", "mla", "dsa", "lightning"),)  # they build on these keys
_PLAIN = (when.sublayer("attention"),)
_NORMED = Condition(lambda job: job.model.sizes_of(SelfAttention).qk_norm, "without model.qk_norm")
_EAGER_ROTARY = Condition(
    lambda job: job.model.sizes_of(SelfAttention).rotary and not job.fuses("rotary"),
    "where rotary positions are absent or fused",
)
_SOME_FULL = Condition(
    lambda job: job.model.sizes_of(SelfAttention).full_attention_layers,
    "without model.full_attention_layers",
)


@dataclass(frozen=True, kw_only=True)
class FullAttention:
    """The heads of the layers without a window, where they differ from the others'."""

    kv_heads: int = key(lambda known: known.kv_heads, "key-value heads (the model's)")
    head_dim: int = key(lambda known: known.head_dim, "a head's width (the model's)")
    keys_as_values: bool = key(False, "one projection gives both keys and values")


@dataclass(frozen=True, kw_only=True)
class SelfAttention(Sublayer):
    """Vaswani et al., 2017 (arXiv:1706.03762); Ainslie et al., 2023 (arXiv:2305.13245)."""

    name = "attention"
    has_table = False

    heads: int = key(REQUIRED, "attention heads", applies=_ANY)
    kv_heads: int = key(
        lambda known: known.heads, "key-value heads (as many as heads)", applies=_ANY
    )
    head_dim: int = key(
        lambda known: max(1, known.hidden // known.heads),
        "a head's width (hidden / heads)",
        applies=_ANY,
    )
    qkv_bias: bool = key(
        lambda known: not known.gated_mlp,
        "biases on Q, K and V (true unless the MLP is gated)",
        applies=_ANY,
    )
    output_bias: bool = key(
        lambda known: not known.gated_mlp, "a bias on attention's output (likewise)", applies=_ANY
    )
    qk_norm: bool = key(False, "norms on queries and keys", applies=_ANY)
    qk_norm_across_heads: bool | None = key(
        None,
        "each of those norms spans all heads, as in OLMo 2 (false)",
        applies=(*_PLAIN, _NORMED),
    )
    attention_sinks: bool = key(False, "one learned logit a head", applies=_ANY)
    attention_gate: bool | None = key(
        None,
        "a sigmoid gate on attention's output, as in Qwen3-Next (false)",
        applies=_PLAIN,
    )
    rotary: bool = key(
        lambda known: known.gated_mlp, "rotary positions (true with a gated MLP)", applies=_ANY
    )
    rotary_share: float | None = key(
        None,
        "the share of each head that they rotate, as in GPT-NeoX (1)",
        least=0.01,
        most=1,
        applies=(*_PLAIN, _EAGER_ROTARY),
    )
    sliding_window: int = key(0, "tokens that attention looks back (0, all)", least=0, applies=_ANY)
    full_attention_layers: tuple[int, ...] = key(
        (), "layers, from 0, that have no window (none)", least=0, applies=(*_ANY, _SET_APART)
    )
    full_attention: FullAttention | None = key(
        None,
        "the heads of those layers, if they differ, as in Gemma 4",
        applies=(*_PLAIN, _SOME_FULL),
    )
    shared_kv_layers: int | None = key(
        None, "last layers that reuse earlier keys and values (0)", least=0, applies=_PLAIN
    )
    projects: tuple[str, ...] = ("q", "k", "v")  # in one layer
    # Beside an MLP, whose tensor-parallel collectives then serve both.
    shares_input: bool = False
    shares_output: bool = False

    def sets_layers_apart(self, is_plain: bool) -> bool:
        """Whether `full_attention_layers` differ from the rest. Only plain ones vary in heads."""
        other_heads = is_plain and self.full_attention and self.full_attention_layers
        return bool(self.sliding_window or other_heads)

    def window(self, index: int) -> int:
        """How far back this layer attends, or 0 for all the way."""
        return 0 if index in self.full_attention_layers else self.sliding_window

    def in_layer(self, ctx: Context, index: int, load: ExpertLoad) -> Self:
        layer, full = self, self.full_attention
        if self.full_attention_layers:
            layer = replace(self, sliding_window=self.window(index), full_attention_layers=())
        if full and index in self.full_attention_layers:
            projects = ("q", "k") if full.keys_as_values else self.projects
            layer = replace(
                layer, kv_heads=full.kv_heads, head_dim=full.head_dim, projects=projects
            )
        if self.shared_kv_layers and index >= ctx.model.layers - self.shared_kv_layers:
            layer = replace(layer, projects=("q",))
        return layer

    def body(self, ctx: Context) -> list[Part]:
        tp, dim = ctx.mesh.tp, self.head_dim
        heads = Heads(self.heads // tp, max(self.kv_heads // tp, 1), dim, dim)
        # Fewer key-value heads than ranks are repeated, or else sharded and then gathered.
        gathers = tp > self.kv_heads and ctx.style.shards_kv_heads and not self.kv_heads * dim % tp
        kv_width = dim * (self.kv_heads if gathers else heads.kv * tp)
        q_width = self.heads * dim * (2 if self.attention_gate else 1)
        widths = {each: q_width if each == "q" else kv_width for each in self.projects}
        made = (heads.query, heads.kv) if "k" in self.projects else (heads.query,)
        parts = [self._project_input(ctx, widths)]
        if gathers:
            gather = tp_collective(ctx, "all_gather", sum(widths.values()))
            parts.append(Part(gather, tp_collective(ctx, "reduce_scatter", sum(widths.values()))))
        if self.qk_norm:
            parts += self._qk_norms(ctx, made)
        if self.rotary:
            parts.append(
                rotary(ctx, self.name, ctx.bytes_of(sum(made) * dim), self.rotary_share or 1)
            )
        *core, output = self.core_and_output(ctx, heads, self.sliding_window)
        if self.attention_gate:
            size = heads.bytes_of(ctx)[3]
            core.append(gate(self.name, size, Saved("gate and output", 2 * size)))
        if "k" not in self.projects:  # the layer that made the keys and values saves them
            q = Saved("q", heads.bytes_of(ctx)[0])
            core = [
                replace(
                    part,
                    saved=tuple(q if t.name == "q, k and v" else t for t in part.saved),
                    cache=part.cache and part.cache._replace(is_own=False),
                )
                for part in core
            ]
        return [*parts, *core, output]

    def _project_input(self, ctx: Context, widths: dict[str, int]) -> Part:
        hidden = ctx.hidden
        widths = joined(ctx, widths) if ctx.model.joined_qkv else widths
        if not self.shares_input:
            return column(ctx, self.name, hidden, widths, bias=self.qkv_bias)
        local = {each: width // ctx.mesh.tp for each, width in widths.items()}
        part = linear(
            ctx, self.name, ctx.tokens, hidden, local, bias=self.qkv_bias, input_from="norm"
        )
        # The MLP saves the same input, unless each saves a cast of it or feeds its own adapters.
        return part if ctx.autocasts or ctx.training.lora else replace(part, saved=())

    def _qk_norms(self, ctx: Context, heads: tuple[int, ...]) -> list[Part]:
        if not self.qk_norm_across_heads:
            return [norm(ctx, self.name, ctx.tokens * n, self.head_dim) for n in heads]
        # Each rank has some of the heads, so they add up each token's sums of squares.
        sums = collective("all_reduce", 4 * ctx.tokens * len(heads), "tp", "tp", ctx.mesh.tp)
        norms = [norm(ctx, self.name, ctx.tokens, n * self.head_dim) for n in heads]
        return [Part(sums, sums), *(with_weights(each, on_every_tp_rank=False) for each in norms)]

    def core_and_output(
        self, ctx: Context, heads: Heads, window: int, qkv_from: str = ""
    ) -> list[Part]:
        """The parts that follow the making of queries, keys and values."""
        sinks = [Part(weights=(Weight("sinks", (heads.query,)),))] * self.attention_sinks
        width, outputs = self.heads * heads.value_dim, {"out": ctx.hidden}
        # Megatron saves attention's output even if it recomputes attention; a compiler does not.
        source = self.name if ctx.is_compiled else ""
        output = row(ctx, self.name, width, outputs, bias=self.output_bias, input_from=source)
        if self.shares_output:
            local = width // ctx.mesh.tp
            alone = linear(ctx, self.name, ctx.tokens, local, outputs, input_from=source)
            output = replace(alone, weights=output.weights)
        heads = replace(heads, has_sinks=self.attention_sinks)
        return [*sinks, attend(ctx, heads, window, qkv_from), output]

    def head_divisions(self, ctx: Context) -> Iterator[Division]:
        """How tensor parallelism and Ulysses split the query heads."""
        yield Division("tp", self.heads, "heads")
        if ctx.cp_style == "ulysses":
            yield Division("cp", self.heads // ctx.mesh.tp, "heads of a rank, which Ulysses splits")

    def divisions(self, ctx: Context) -> Iterator[Division]:
        yield from self.head_divisions(ctx)
        for kv_heads in (self.kv_heads, (self.full_attention or self).kv_heads):
            if ctx.mesh.tp % kv_heads:
                yield Division("tp", kv_heads, "key-value heads")

    def refusals(self, ctx: Context) -> Iterator[Flaw]:
        if self.shared_kv_layers and self.shared_kv_layers >= ctx.model.layers:
            fix = f"give fewer than the {ctx.model.layers} layers"
            yield Flaw("model.shared_kv_layers", "leaves no layer to make keys and values", fix)
        if self.shared_kv_layers and ctx.mesh.pp > 1:
            cause = "layers that share keys and values cannot run under pp"
            yield Flaw("parallel.pp", cause, "remove it")

    def warnings(self, ctx: Context) -> Iterator[Flaw]:
        yield from beyond_the_model(ctx, "full_attention_layers", self.full_attention_layers)

    def flaws(self) -> Iterator[Flaw]:
        for table, each in (("model", self), ("model.full_attention", self.full_attention)):
            if each and self.heads % each.kv_heads:
                cause = f"{each.kv_heads} does not divide heads ({self.heads})"
                yield Flaw(f"{table}.kv_heads", cause, f"use a divisor of {self.heads}")
