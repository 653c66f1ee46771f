"""A model as an inference engine runs it: its weights, its cache and its forward passes.

The kernels are those of the sublayers' own forwards, at the tokens of a pass.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from math import log, sqrt
from typing import NamedTuple

import numpy as np

from schedules.frameworks.transformers import TRANSFORMERS
from schedules.generation.cache import ModelCache
from schedules.job import Job, training_values
from schedules.kernels import BYTES, Elementwise, Gemm, Kernel, KernelCounts
from schedules.layers import ends
from schedules.layers.context import Context, ExpertLoad, Microbatch
from schedules.layers.parallel_residual import as_joined
from schedules.layers.sublayer import Sublayer
from schedules.layers.tensor_parallel import tp_collective
from schedules.mesh import Mesh, Ranks
from schedules.ops import Transfer
from schedules.parts import Cache, Part, kernels_of
from schedules.stack import Framework, Layers

ENGINES = {
    "vllm": Framework("vllm", Layers(grouped_gemm=True, counts_on_gpu=True)),
    "transformers": TRANSFORMERS,
}
# These are the defaults of vLLM 0.36's server on an H100, and its limit on smaller GPUs.
PASS_TOKENS, MOST_SEQUENCES, MOST_SEQUENCES_ON_SMALL_GPUS = 8192, 1024, 256
_LARGE_GPUS = ("hopper", "h20", "blackwell", "cdna", "mi3")
_SAMPLING_BYTES = 18  # for each logit: a cast to fp32, the temperature, and the draw
_LOGIT_BYTES = 10  # held for each: in 16 bits, and twice in fp32

Collective = tuple[str, str]  # a kind and an axis


class Piece(NamedTuple):
    """The layers or the head, in one pass on one GPU."""

    kernels: KernelCounts
    collectives: tuple[tuple[Collective, int, float], ...]  # how many, and their bytes in all


@dataclass(frozen=True, eq=False)
class Generator:
    """One replica of a job's model. It remembers the passes that it has built."""

    job: Job
    engine: str = "vllm"
    tp: int = 1
    ep: int = 1
    precision: str = "bf16"
    _layers: dict[int, tuple[Piece, Piece]] = field(default_factory=dict, init=False, repr=False)
    _heads: dict[int, Piece] = field(default_factory=dict, init=False, repr=False)

    @property
    def gpus(self) -> int:
        """The ranks of a replica."""
        return max(self.tp, self.ep)

    @property
    def attention_groups(self) -> int:
        """The tensor groups of a replica. They share its experts and its batch, and keep step."""
        return self.gpus // self.tp

    @property
    def is_eager(self) -> bool:
        """Whether the host launches each kernel, on a batch that is padded to its longest."""
        return self.engine == "transformers"

    @property
    def batch_limit(self) -> int:
        """The most sequences that a tensor group runs at once."""
        is_large = self.job.on_ideal_gpu or self.job.gpu_architecture.startswith(_LARGE_GPUS)
        return MOST_SEQUENCES if is_large else MOST_SEQUENCES_ON_SMALL_GPUS

    def groups(self, ranks: Sequence[int] | Ranks) -> dict[str, Ranks]:
        """The groups of each role, where consecutive ranks form replicas."""
        sizes = {"tp": self.tp, "ep": self.gpus}
        return {role_of(axis): np.reshape(ranks, (-1, size)) for axis, size in sizes.items()}

    @cached_property
    def weight_bytes(self) -> int:
        """The weights on one GPU."""
        ctx = self._context_for(1)
        head = ends.head(ctx, not ctx.model.tied_embeddings)
        parts = [(part, 1) for part in ends.embedding(ctx).parts + head.parts] + self._parts(ctx)
        return round(
            sum(
                count * each.elements * BYTES[each.gemm_dtype or ctx.training.activation_dtype]
                for part, count in parts
                for each in part.weights
            )
        )

    @cached_property
    def cache(self) -> ModelCache:
        caches = Counter[Cache]()
        for part, count in self._parts(self._context_for(1)):
            if part.cache:
                caches[part.cache] += count
        return ModelCache(caches)

    def workspace_bytes(self, tokens: int, sequences: int) -> int:
        """The activations of a pass: the widest sublayer's, and the logits."""
        return round(tokens * self._token_bytes + sequences * self.job.model.vocab * _LOGIT_BYTES)

    @cached_property
    def reserved_bytes(self) -> int:
        """What is not left for the cache: the weights, and the workspace of the largest pass."""
        return self.weight_bytes + self.workspace_bytes(PASS_TOKENS, self.batch_limit)

    def least_bytes(self, tokens: int) -> int:
        """The memory without which it cannot write one sequence of this length."""
        cache_bytes = round(self.cache.of_sequence(tokens).held_bytes)
        if self.is_eager:  # it reserves nothing for larger passes
            return self.weight_bytes + self.workspace_bytes(tokens, 1) + cache_bytes
        return self.reserved_bytes + cache_bytes

    def padded(self, tokens: int) -> int:
        """The tokens that each tensor group runs, in a pass that has these in all.

        vLLM pads to the sizes of its CUDA graphs: 1, 2, 4, and multiples of 8 and then of 16.
        Larger passes are rounded by under 2%, so that few need to be built.
        """
        tokens = -(-tokens // self.attention_groups)
        if self.is_eager or self.job.on_ideal_gpu or tokens < 3:
            return tokens
        if tokens > 512:
            return _rounded(tokens)
        unit = 4 if tokens <= 4 else 8 if tokens <= 256 else 16
        return -(-tokens // unit) * unit

    def layers(self, tokens: int) -> Piece:
        """The embedding and all layers on this many tokens, without what reads the cache."""
        return self._built(tokens)[0]

    def prompt_attention(self, length: int) -> Piece:
        """What `layers` leaves out, for a whole prompt of this length."""
        return self._built(length if self.job.on_ideal_gpu else _rounded(length))[1]

    def head(self, rows: int) -> Piece:
        """The logits of this many tokens, and the draw of the next ones."""
        if rows not in self._heads:
            ctx = self._context_for(rows)
            logits = rows * ctx.model.vocab
            kernels, _ = self._piece([(part, 1) for part in ends.head(ctx, True).parts[:2]], rows)
            sampling = Elementwise("loss", _SAMPLING_BYTES * logits * ctx.real, 3, counted=True)
            gather = (("all_gather", "tp"), 1, logits * ctx.element_bytes)
            self._heads[rows] = Piece((*kernels, (sampling, 1)), (gather,) * (self.tp > 1))
        return self._heads[rows]

    @cached_property
    def _context(self) -> Context:
        job, framework = self.job, ENGINES[self.engine]
        mesh = Mesh(
            tp=self.tp, dp=self.attention_groups, ep=self.ep, expert_tp=self.gpus // self.ep
        )
        given = {"precision": self.precision, "master_dtype": "none", "dispatcher": "all-gather"}
        return Job(
            model=replace(job.model, mtp_layers=0),
            mesh=mesh,
            micro=1,
            microbatches=1,
            seq_len=job.seq_len,
            framework=replace(framework, real=not job.on_ideal_gpu),
            on_ideal_gpu=job.on_ideal_gpu,
            **training_values(given, framework, mesh, 0, "flash3"),
        ).context

    def _context_for(self, tokens: int) -> Context:
        return self._context.for_microbatch(Microbatch(1, tokens))

    @cached_property
    def _sublayers(self) -> Counter[Sublayer]:
        # A tensor group's ranks have the same tokens, so each brings 1/tp of the experts' work.
        ctx, load = self._context, ExpertLoad(own=1 / self.tp, hot=1 / self.tp)
        return Counter(
            joined
            for index, layer in enumerate(self.job.model.sublayers[: ctx.model.layers])
            for joined in as_joined(ctx, tuple(each.in_layer(ctx, index, load) for each in layer))
        )

    @cached_property
    def _token_bytes(self) -> float:
        ctx = self._context_for(PASS_TOKENS)
        widest = max(sum(part.saved_bytes for part in each.parts(ctx)) for each in self._sublayers)
        return widest / PASS_TOKENS

    def _parts(self, ctx: Context) -> list[tuple[Part, int]]:
        """The parts of all layers, each with the number of layers that have it."""
        found = []
        for sublayer, count in self._sublayers.items():
            parts = sublayer.parts(ctx)
            has_experts = any(weight.expert for part in parts for weight in part.weights)
            if has_experts and not any(op.role == "tp" for part in parts for op in _sent(part)):
                parts.append(Part(tp_collective(ctx, "all_reduce", ctx.hidden)))
            found += [(part, count) for part in parts]
        return found

    def _built(self, tokens: int) -> tuple[Piece, Piece]:
        if tokens not in self._layers:
            ctx = self._context_for(tokens)
            parts = [(ends.embedding(ctx).parts[0], 1), *self._parts(ctx)]
            attention = self._piece([each for each in parts if each[0].cache], tokens)
            rest = self._piece([each for each in parts if not each[0].cache], tokens)
            self._layers[tokens] = rest, attention
        return self._layers[tokens]

    def _piece(self, parts: Sequence[tuple[Part, int]], tokens: int) -> Piece:
        kernels, counts, sizes = Counter[Kernel](), Counter[Collective](), Counter[Collective]()
        for part, count in parts:
            for kernel in kernels_of(part.forward):
                for each in self._as_run(kernel, tokens * self.attention_groups):
                    kernels[each] += count
            for op in _sent(part):
                # Tokens travel to experts only between tensor groups, which have them once each.
                if op.role == "tp" or (op.role == "ep" and self.attention_groups > 1):
                    counts[op.kind, op.role] += count
                    copies = self.tp if op.role == "ep" else 1
                    sizes[op.kind, op.role] += round(count * op.size_bytes / copies)
        collectives = tuple((each, counts[each], sizes[each]) for each in counts)
        return Piece(tuple(kernels.items()), collectives)

    def _as_run(self, kernel: Kernel, tokens: int) -> Iterator[Kernel]:
        """A kernel of training's forward, as it runs on the few tokens of a replica's pass."""
        if isinstance(kernel, Gemm) and kernel.of_experts:
            # Only the experts that get a token are read, and all wait for the rank with the most.
            chance = 1 - (1 - min(kernel.m / tokens, 1)) ** tokens
            spread = sqrt(2 * log(self.ep) * kernel.batch * chance * (1 - chance))
            touched = min(kernel.batch * chance + spread * self._context.real, kernel.batch)
            kernel = kernel._replace(m=kernel.m * kernel.batch / touched, batch=touched)
        yield kernel
        if isinstance(kernel, Gemm) and not kernel.of_scan and self.job.on_ideal_gpu:
            # That GPU's GEMMs cost only their FLOPs, but decoding is bound by reading weights.
            yield Elementwise("copy", kernel.batch * kernel.n * kernel.k * BYTES[kernel.precision])


def role_of(axis: str) -> str:
    """The role of a generator's groups on an axis."""
    return f"generator-{axis}"


def _sent(part: Part) -> list[Transfer]:
    return [op for ops in part.forward for op in ops if isinstance(op, Transfer)]


def _rounded(tokens: int) -> int:
    """The nearest number with six significant bits."""
    unit = 1 << max(tokens.bit_length() - 6, 0)
    return round(tokens / unit) * unit
