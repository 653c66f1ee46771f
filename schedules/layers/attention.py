"""Causal self-attention, with grouped queries and an optional sliding window."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Self

from schedules import conditions as when
from schedules.job import ExpertLoad, Job
from schedules.keys import REQUIRED, Condition, Flaw, key
from schedules.layers.context import Heads, attend
from schedules.layers.parts import Part, Saved, Weight, elementwise
from schedules.layers.pointwise import norm, rotary
from schedules.layers.sublayer import Division, Sublayer, beyond_the_model
from schedules.layers.tensor_parallel import column, row, tp_collective

_WINDOWED = Condition(
    lambda job: job.model.sizes_of(SelfAttention).sliding_window, "without model.sliding_window"
)
_ANY = (when.sublayer("attention", "mla"),)  # latent attention builds on these keys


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
    attention_sinks: bool = key(False, "one learned logit a head", applies=_ANY)
    attention_gate: bool | None = key(
        None,
        "a sigmoid gate on attention's output, as in Qwen3-Next (false)",
        applies=(when.sublayer("attention"),),
    )
    rotary: bool = key(
        lambda known: known.gated_mlp, "rotary positions (true with a gated MLP)", applies=_ANY
    )
    sliding_window: int = key(0, "tokens that attention looks back (0, all)", least=0, applies=_ANY)
    full_attention_layers: tuple[int, ...] = key(
        (), "layers, from 0, that have no window (none)", least=0, applies=(*_ANY, _WINDOWED)
    )

    def window(self, index: int) -> int:
        """How far back this layer attends, or 0 for all the way."""
        return 0 if index in self.full_attention_layers else self.sliding_window

    def in_layer(self, job: Job, index: int, load: ExpertLoad) -> Self:
        if not self.full_attention_layers:
            return self
        return replace(self, sliding_window=self.window(index), full_attention_layers=())

    def body(self, job: Job) -> list[Part]:
        tp, dim = job.mesh.tp, self.head_dim
        heads = Heads(self.heads // tp, max(self.kv_heads // tp, 1), dim, dim)
        # Fewer key-value heads than ranks are repeated, or else sharded and then gathered.
        gathers = (
            tp > self.kv_heads and job.framework.shards_kv_heads and not self.kv_heads * dim % tp
        )
        kv_width = dim * (self.kv_heads if gathers else heads.kv * tp)
        widths = {
            "q": self.heads * dim * (2 if self.attention_gate else 1),
            "k": kv_width,
            "v": kv_width,
        }
        parts = [column(job, self.name, job.model.hidden, widths, bias=self.qkv_bias)]
        if gathers:
            gather = tp_collective(job, "all_gather", sum(widths.values()))
            parts.append(Part(gather, tp_collective(job, "reduce_scatter", sum(widths.values()))))
        if self.qk_norm:
            parts += [norm(job, self.name, job.tokens * n, dim) for n in (heads.query, heads.kv)]
        if self.rotary:
            size = job.tokens * (heads.query + heads.kv) * dim * job.element_bytes
            parts.append(rotary(job, self.name, size))
        *core, output = self.core_and_output(job, heads, self.sliding_window)
        if self.attention_gate:
            size = heads.bytes_of(job)[3]
            core.append(
                elementwise(self.name, 3 * size, 5 * size, Saved("gate and output", 2 * size))
            )
        return [*parts, *core, output]

    def core_and_output(
        self, job: Job, heads: Heads, window: int, qkv_from: str = ""
    ) -> list[Part]:
        """The parts that follow the making of queries, keys and values."""
        sinks = [Part(weights=(Weight("sinks", (heads.query,)),))] * self.attention_sinks
        width, outputs = self.heads * heads.value_dim, {"out": job.model.hidden}
        # Megatron saves attention's output even if it recomputes attention; a compiler does not.
        source = self.name if job.is_compiled else ""
        output = row(job, self.name, width, outputs, bias=self.output_bias, input_from=source)
        return [*sinks, attend(job, heads, window, qkv_from), output]

    def head_divisions(self, job: Job) -> Iterator[Division]:
        """How tensor parallelism and Ulysses split the query heads."""
        yield Division("tp", self.heads, "heads")
        if job.cp_style == "ulysses":
            yield Division("cp", self.heads // job.mesh.tp, "heads of a rank, which Ulysses splits")

    def divisions(self, job: Job) -> Iterator[Division]:
        yield from self.head_divisions(job)
        if job.mesh.tp % self.kv_heads:
            yield Division("tp", self.kv_heads, "key-value heads")

    def warnings(self, job: Job) -> Iterator[Flaw]:
        yield from beyond_the_model(job, "full_attention_layers", self.full_attention_layers)
        local, cp = max(self.kv_heads // job.mesh.tp, 1), job.mesh.cp
        if job.cp_style == "ulysses" and local % cp:
            cause = (
                f"{cp} does not divide a rank's key-value heads ({local}). Ulysses would"
                " repeat them, and that traffic and memory are not counted"
            )
            yield Flaw("parallel.cp", cause, f"use a divisor of {local}, or cp_style: ring")

    def flaws(self) -> Iterator[Flaw]:
        if self.heads % self.kv_heads:
            cause = f"{self.kv_heads} does not divide heads ({self.heads})"
            yield Flaw("model.kv_heads", cause, f"use a divisor of {self.heads}")
