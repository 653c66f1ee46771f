"""Gated DeltaNet, the linear attention of Qwen3-Next (Yang et al., 2024, arXiv:2412.06464).

Kimi delta attention (arXiv:2510.26692) is the same but for its gates. The axes are those of
Megatron's `GatedDeltaNet` in megatron-core 0.21.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from schedules.kernels import Elementwise, Gemm, Kernel
from schedules.keys import REQUIRED, Flaw, key
from schedules.layers.context import Context
from schedules.layers.mamba import convolution, regroup
from schedules.layers.pointwise import gate
from schedules.layers.projection import linear, on_every_tp_rank
from schedules.layers.sublayer import Division, Sublayer
from schedules.layers.tensor_parallel import column, row
from schedules.parts import Cache, Part, Saved, Weight, run

_CHUNK = 64  # tokens that flash-linear-attention's kernels take at once


@dataclass(frozen=True, kw_only=True)
class DeltaNet(Sublayer):
    """Gated DeltaNet: linear attention, with a key × value state for each head."""

    name = "deltanet"
    label = "attention"
    sees_documents = False

    key_heads: int = key(REQUIRED, "heads of queries and keys")
    value_heads: int = key(lambda known: known.key_heads, "heads of values (as many)")
    key_dim: int = key(128, "a key head's width")
    value_dim: int = key(128, "a value head's width")
    conv_kernel: int = key(4, "tokens that the convolution spans")
    gate_rank: int | None = key(
        None, "rank of the output gate and of a decay for each channel, as in Kimi Linear (none)"
    )

    def body(self, ctx: Context) -> list[Part]:
        tp, hidden, name = ctx.mesh.tp, ctx.hidden, self.label
        keys, values = self.key_heads * self.key_dim, self.value_heads * self.value_dim
        convolved = 2 * keys + values
        gates = values + self._decays  # the output's, and the state's
        projected = convolved + self.value_heads + gates  # with β

        def size(width: int) -> int:
            return ctx.tokens * width // tp * ctx.element_bytes

        saved = Saved("projection", size(projected))
        scale = Weight("norm scale", (self.value_dim,), on_every_tp_rank=True)
        return [
            column(ctx, name, hidden, {"in": projected - gates if self.gate_rank else projected}),
            *self._low_rank_gates(ctx),
            regroup(ctx, size(projected)),
            convolution(ctx, name, convolved // tp, self.conv_kernel, saved),
            self._delta_rule(ctx),
            gate(name, size(values), Saved("output", size(values)), scale),
            regroup(ctx, size(values)),
            row(ctx, name, values, {"out": hidden}),
        ]

    @property
    def _decays(self) -> int:
        """How many rates of decay a token has: one a head, or one a channel of its keys."""
        return self.value_heads * (self.key_dim if self.gate_rank else 1)

    def _low_rank_gates(self, ctx: Context) -> list[Part]:
        if not (rank := self.gate_rank):
            return []
        down = linear(ctx, self.label, ctx.own_tokens, ctx.hidden, {"gates": 2 * rank})
        widths = {"decay": self._decays, "output gate": self.value_heads * self.value_dim}
        return [
            replace(on_every_tp_rank(down), saved=()),  # the main projection saves that input
            *(
                column(ctx, self.label, rank, {each: n}, input_from="")
                for each, n in widths.items()
            ),
        ]

    def _delta_rule(self, ctx: Context) -> Part:
        """The chunked form of the paper's section 3.3. Keys are repeated to the value heads."""
        heads, k, v, chunk = self.value_heads // ctx.mesh.tp, self.key_dim, self.value_dim, _CHUNK
        batch, element = heads * ctx.tokens / chunk, ctx.element_bytes

        def products(*shapes: tuple[int, int, int]) -> list[Kernel]:
            return [
                Gemm(*shape, ctx.training.activation_dtype, batch, one_launch=True, of_scan=True)
                for shape in shapes
            ]

        # K Kᵀ; W and U from its triangular inverse; then W S, and the update of the state.
        to_states = products(
            (chunk, chunk, k), (chunk, k, chunk), (chunk, v, chunk), (chunk, v, k), (k, v, chunk)
        )
        to_output = products((chunk, v, k), (chunk, chunk, k), (chunk, v, chunk))
        qkv_bytes = heads * ctx.tokens * (2 * k + v) * element
        # These are the norms, and the inverse.
        prepare = Elementwise("scan", 2 * qkv_bytes + 12 * batch * chunk**2, 6)
        workspace = batch * k * v * element * ctx.real
        # The backward computes the states again, and then two gradients for each product.
        backward = [prepare, *to_states[1:], *2 * (to_states + to_output)]
        return Part(
            run(self.label, prepare, *to_states, *to_output, workspace_bytes=workspace),
            run(self.label, *backward, workspace_bytes=2 * workspace),
            saved=(Saved("q, k and v", qkv_bytes), Saved("inverse", batch * chunk**2 * element)),
            weights=(Weight("decay", (heads,)), Weight("dt bias", (self._decays // ctx.mesh.tp,))),
            cache=Cache(state_bytes=heads * k * v * element),
        )

    def divisions(self, ctx: Context) -> Iterator[Division]:
        yield Division("tp", self.key_heads, "key heads of a DeltaNet layer")
        yield Division("cp", self.key_heads // ctx.mesh.tp, "DeltaNet key heads of a rank")

    def flaws(self) -> Iterator[Flaw]:
        if self.value_heads % self.key_heads:
            cause = f"{self.key_heads} does not divide value_heads ({self.value_heads})"
            yield Flaw("model.deltanet.key_heads", cause, f"use a divisor of {self.value_heads}")
