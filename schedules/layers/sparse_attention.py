"""DeepSeek sparse attention (DSA), in the sparse stage of its training.

DeepSeek-AI, 2025 (arXiv:2512.02556, section 2.1). The axes are those of Megatron's `DSAttention`.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from statistics import fmean
from typing import Self

from schedules.job import ExpertLoad, Job
from schedules.kernels import Attention, Elementwise
from schedules.keys import Flaw, Idle, key
from schedules.layers.attention import SelfAttention
from schedules.layers.context_parallel import Heads, attend
from schedules.layers.latent_attention import LatentAttention
from schedules.layers.masks import visible_by_step
from schedules.layers.projection import linear, on_every_tp_rank
from schedules.layers.sublayer import Division, Sublayer, beyond_the_model
from schedules.layers.tensor_parallel import row
from schedules.parts import Part, Saved, Weight, collective, elementwise, run

_LABEL = SelfAttention.name


@dataclass(frozen=True, kw_only=True)
class SparseAttention(Sublayer):
    """Sparse attention, as in DeepSeek-V3.2: an indexer picks the keys that `mla` attends to."""

    name = "dsa"
    builds_on = ("attention", "mla")

    heads: int = key(64, "heads of the indexer")
    head_dim: int = key(128, "their width")
    top_k: int = key(2048, "keys that a query attends to")
    reused_in: tuple[int, ...] = key(
        (), "layers, from 0, that have no indexer and reuse the last choice (none)", least=0
    )
    has_indexer: bool = True  # in one layer

    @property
    def label(self) -> str:
        return _LABEL

    def in_layer(self, job: Job, index: int, load: ExpertLoad) -> Self:
        return replace(self, has_indexer=False) if index in self.reused_in else self

    def body(self, job: Job) -> list[Part]:
        plain, mla = job.model.sizes_of(SelfAttention), job.model.sizes_of(LatentAttention)
        # A chosen key must serve all heads, so they attend to the latent itself. The matrix that
        # would expand it is applied to queries and outputs instead, at the same cost.
        heads = Heads(plain.heads // job.mesh.tp, 1, mla.kv_rank + mla.rope_dim, mla.kv_rank)
        # Query i sees min(i, top_k) keys of its document: as many as under a window.
        core = attend(job, heads, self.top_k, qkv_from=mla.name)
        core = replace(core, saved=(*core.saved, Saved("latent output", heads.bytes_of(job)[3])))
        outputs = {"out": job.model.hidden}
        indexer = [*self._index_projections(job, mla.q_rank), self._choose_keys(job)]
        return [
            *mla.projections(job),
            *indexer * self.has_indexer,
            core,
            row(job, _LABEL, plain.heads * mla.v_dim, outputs, bias=plain.output_bias),
        ]

    def _index_projections(self, job: Job, q_rank: int) -> list[Part]:
        """Every tensor-parallel rank runs the whole indexer, on inputs that take no gradient."""
        hidden, dim = job.model.hidden, self.head_dim

        def project(inputs: int, outputs: dict[str, int]) -> Part:
            part = on_every_tp_rank(linear(job, _LABEL, job.tokens, inputs, outputs))
            return replace(part, input_grad=(), saved=())  # latent attention saves these inputs

        size = job.tokens * (self.heads + 1) * dim * job.element_bytes
        rotate = elementwise(_LABEL, 2 * size, 2 * size, Saved("index queries and keys", size))
        norm = (
            Weight(f"norm {each}", (dim,), on_every_tp_rank=True) for each in ("scale", "shift")
        )
        return [
            project(q_rank or hidden, {"index queries": self.heads * dim}),
            project(hidden, {"index keys": dim, "index weights": self.heads}),
            replace(rotate, weights=tuple(norm)),
        ]

    def _choose_keys(self, job: Job) -> Part:
        """Scores every earlier key of the document. Its loss covers only the chosen ones."""
        cp, length, half = job.mesh.cp, job.seq_len, self.head_dim // 2
        # It is one product of `head_dim`, where an attention kernel has two.
        scores = Attention(
            job.attention,
            job.micro * self.heads,
            length / cp,
            length,
            fmean(visible_by_step(job, 0)),
            self.head_dim - half,
            half,
            job.activation_dtype,
        )
        learn = scores._replace(visible=fmean(visible_by_step(job, self.top_k)), backward=True)
        # The heads' sum is written in fp32, and read again to find the top k.
        top_k = Elementwise(2 * 4 * job.tokens * length * scores.visible)
        keys_bytes = cp * job.tokens * self.head_dim * job.element_bytes
        workspace = 4 * job.tokens * length * job.framework.real
        return Part(
            collective("all_gather", keys_bytes, "cp", "cp", cp)
            + run(_LABEL, scores, top_k, workspace_bytes=workspace),
            run(_LABEL, learn) + collective("reduce_scatter", keys_bytes, "cp", "cp", cp),
            saved=(Saved("chosen keys", 4 * job.tokens * min(self.top_k, length)),),
        )

    def divisions(self, job: Job) -> Iterator[Division]:
        yield Division("tp", job.model.sizes_of(SelfAttention).heads, "heads")

    def refusals(self, job: Job) -> Iterator[Flaw]:
        if job.mesh.cp > 1 and job.cp_style != "all-gather":
            cause = f"dsa sublayers cannot run under {job.cp_style}: a query may choose any key"
            yield Flaw("parallel.cp_style", cause, "use all-gather")

    def warnings(self, job: Job) -> Iterator[Flaw]:
        yield from beyond_the_model(job, "dsa.reused_in", self.reused_in)
        yield from job.model.sizes_of(LatentAttention).warnings(job)
        plain = job.model.sizes_of(SelfAttention)
        for name in ("sliding_window", "attention_sinks"):
            if getattr(plain, name) and not (job.model.uses("attention") or job.model.uses("mla")):
                yield Idle(f"model.{name}", "under sparse attention")

    def flaws(self) -> Iterator[Flaw]:
        if 0 in self.reused_in:
            yield Flaw("model.dsa.reused_in", "layer 0 has no earlier choice to reuse", "remove it")
        if self.head_dim < 2:
            yield Flaw("model.dsa.head_dim", "is too narrow", "give 2 or more")
