"""The Mamba-2 mixer, split as Megatron's `MambaMixer` splits it.

Dao and Gu, 2024 (arXiv:2405.21060). The scan follows their section 6, and the axes their section 8.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from schedules.kernels import Elementwise, Gemm, Kernel
from schedules.keys import REQUIRED, Flaw, key
from schedules.layers.context import Context
from schedules.layers.pointwise import gate
from schedules.layers.sublayer import Division, Sublayer
from schedules.layers.tensor_parallel import column, row
from schedules.parts import Cache, Part, Saved, Weight, collective, elementwise, run


@dataclass(frozen=True, kw_only=True)
class Mamba(Sublayer):
    """Mamba-2: a projection, a short convolution, a scan that is linear in length, a projection."""

    name = "mamba"
    sees_documents = False

    heads: int = key(REQUIRED, "heads of the scan")
    head_dim: int = key(64, "a head's width")
    state: int = key(128, "size of the state that each channel keeps")
    groups: int = key(8, "groups of heads that share their B and C")
    conv_kernel: int = key(4, "tokens that the convolution spans")
    chunk: int = key(128, "tokens that the scan takes at once")
    conv_bias: bool = key(True, "a bias on the convolution")
    bias: bool = key(False, "biases on the two projections")

    def body(self, ctx: Context) -> list[Part]:
        tp, hidden = ctx.mesh.tp, ctx.hidden
        inner = self.heads * self.head_dim
        convolved = inner + 2 * self.groups * self.state  # x, B and C
        projected = inner + convolved + self.heads  # with the gate z and the step dt

        def size(width: int) -> int:
            return ctx.tokens * width // tp * ctx.element_bytes

        bias = [Weight("convolution bias", (convolved // tp,))] * self.conv_bias
        # Only the projection's output is saved: the backward runs the convolution again.
        saved = Saved("mamba projection", size(projected))
        scale = Weight("norm scale", (inner // tp,))
        return [
            column(ctx, self.name, hidden, {"in": projected}, bias=self.bias),
            regroup(ctx, size(projected)),
            convolution(ctx, self.name, convolved // tp, self.conv_kernel, saved, *bias),
            self._scan(ctx),
            regroup(ctx, size(inner)),
            gate(self.name, size(inner), Saved("scan output", size(inner)), scale),
            row(ctx, self.name, inner, {"mixer out": hidden}, bias=self.bias),
        ]

    def _scan(self, ctx: Context) -> Part:
        """Attention within each chunk, and a state that is handed from chunk to chunk."""
        chunk, state, dim = self.chunk, self.state, self.head_dim
        chunks = ctx.tokens / chunk
        heads, groups = self.heads // ctx.mesh.tp, self.groups // ctx.mesh.tp

        def products(m: int, n: int, k: int, each: int) -> Gemm:
            return Gemm(
                m, n, k, ctx.training.activation_dtype, chunks * each, one_launch=True, of_scan=True
            )

        states_bytes = 4 * chunks * heads * dim * state  # in fp32
        to_states: list[Kernel] = [
            products(chunk, chunk, state, groups),  # C Bᵀ
            products(dim, state, chunk, heads),  # each chunk's own state
            Elementwise("scan", 2 * states_bytes),  # passing states on
        ]
        to_output = [products(chunk, dim, state, heads), products(chunk, dim, chunk, heads)]
        # The backward computes the states again, and then two gradients for each product.
        backward = to_states + 2 * (to_states + to_output)
        workspace = 2 * states_bytes * ctx.real
        return Part(
            run(self.name, *to_states, *to_output, workspace_bytes=workspace),
            run(self.name, *backward, workspace_bytes=2 * workspace),
            weights=tuple(Weight(each, (heads,)) for each in ("A", "D", "dt bias")),
            cache=Cache(state_bytes=heads * dim * state * ctx.element_bytes),
        )

    def divisions(self, ctx: Context) -> Iterator[Division]:
        yield Division("tp", self.groups, "groups of a Mamba layer")
        yield Division("cp", self.heads // ctx.mesh.tp, "Mamba heads of a rank")
        if ctx.mesh.cp % (local := max(self.groups // ctx.mesh.tp, 1)):
            yield Division("cp", local, "Mamba groups of a rank")

    def warnings(self, ctx: Context) -> Iterator[Flaw]:
        if (local := max(self.groups // ctx.mesh.tp, 1)) % ctx.mesh.cp:
            cause = (
                f"{ctx.mesh.cp} does not divide a rank's Mamba groups ({local}). Megatron would"
                " repeat their B and C, and that traffic and memory are not counted"
            )
            yield Flaw("parallel.cp", cause, f"use a divisor of {local}")

    def flaws(self) -> Iterator[Flaw]:
        if self.heads % self.groups:
            cause = f"{self.groups} does not divide heads ({self.heads})"
            yield Flaw("model.mamba.groups", cause, f"use a divisor of {self.heads}")


def convolution(
    ctx: Context, name: str, width: int, taps: int, saved: Saved, *bias: Weight
) -> Part:
    """A short convolution over `taps` tokens, on each of a rank's `width` channels."""
    part = elementwise(name, "convolution", 2 * ctx.bytes_of(width), 5 * ctx.bytes_of(width), saved)
    return replace(part, weights=(Weight("convolution", (width, 1, taps)), *bias))


def regroup(ctx: Context, size_bytes: float) -> Part:
    """The all-to-all by which context parallelism trades its split by sequence for one by heads."""
    all_to_all = collective("all_to_all", size_bytes, "cp", "cp", ctx.mesh.cp)
    return Part(all_to_all, all_to_all)
