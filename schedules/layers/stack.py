"""A model's layers, as one rank sees them."""

from functools import cache
from random import Random

from schedules.job import Job
from schedules.layers import ends, mlp
from schedules.layers.attention import attention
from schedules.layers.parts import Layer, OpSequence, Part, Tensor
from schedules.layers.pointwise import norm, residual
from schedules.models.shapes import LayerProfile, Profiled, Transformer
from schedules.ops import Compute

EMBEDDING = -1  # its layer number; the head's follows the last layer's


class Stack:
    """Builds each distinct layer once, so that equal layers are one object."""

    def __init__(self, job: Job) -> None:
        self._job = job
        self._decoder = cache(self._build_decoder)
        self._profiled = cache(_profiled)
        self._embedding = cache(lambda model: ends.embedding(job, model))
        self._head = cache(lambda model, owns_table: ends.head(job, model, owns_table))

    def hot_rank(self, index: int) -> int | None:
        """The expert rank that holds this layer's hot expert, if the load is uneven."""
        job, model = self._job, self._job.model
        if isinstance(model, Profiled) or model.routing.skew == 1 or not model.has_experts(index):
            return None
        expert = Random(f"{job.seed} hot expert {index}").randrange(model.experts)
        return expert * job.mesh.ep // model.experts

    def layer(self, index: int, expert_rank: int = 0) -> Layer:
        model = self._job.model
        if isinstance(model, Profiled):
            before = model.profiles[max(index - 1, 0)]
            return self._profiled(model.profiles[index], before.output_bytes)
        hot = self.hot_rank(index)
        is_hot = hot in (None, expert_rank)
        return self._decoder(model.has_experts(index), model.window(index), hot or 0, is_hot)

    def stage(
        self, indices: range, first: bool, last: bool, expert_rank: int = 0
    ) -> list[tuple[int, Layer]]:
        """A stage's layers with their numbers, and the ends of the model where it has them."""
        model = self._job.model
        if isinstance(model, Transformer) and last:  # multi-token prediction stays with the head
            indices = range(indices.start, model.layers + model.mtp_layers)
        layers = [(index, self.layer(index, expert_rank)) for index in indices]
        if isinstance(model, Transformer) and first:
            layers.insert(0, (EMBEDDING, self._embedding(model)))
        if isinstance(model, Transformer) and last:
            layers.append((indices.stop, self._head(model, not (first and model.tied_embeddings))))
        return layers

    def _build_decoder(self, experts: bool, window: int, hot_rank: int, is_hot: bool) -> Layer:
        job, model = self._job, self._job.model
        assert isinstance(model, Transformer)

        def half(name: str, body: list[Part]) -> list[Part]:
            normed = norm(job, model, name, job.own_tokens, model.hidden)
            after = [normed] if model.post_norms else []
            return [normed, *body, *after, residual(job, model, name)]

        parts = half("attention", attention(job, model, window))
        if experts:  # the norm and the router run with attention, ahead of the dispatch
            parts += half("attention", mlp.mixture(job, model, hot_rank, is_hot))
        else:
            parts += half("mlp", mlp.dense(job, model, model.ffn_hidden))
        size = job.own_tokens * model.hidden * job.element_bytes
        return Layer("layer", tuple(parts), size, size)


def _profiled(profile: LayerProfile, input_bytes: int) -> Layer:
    def timed(time_s: float) -> OpSequence:
        return ((Compute(name="layer", time_s=time_s),),)

    alone_s = profile.forward_s + profile.backward_input_s + profile.backward_weight_s
    part = Part(
        timed(profile.forward_s),
        timed(profile.backward_input_s),
        timed(profile.backward_weight_s),
        saved_bytes=profile.saved_bytes,
        deferred_bytes=profile.saved_bytes,
        tensors=(Tensor(profile.parameters),) if profile.parameters else (),
    )
    scale = profile.paired_s / alone_s if profile.paired_s is not None and alone_s else 1.0
    return Layer("layer", (part,), input_bytes, profile.output_bytes, scale)
