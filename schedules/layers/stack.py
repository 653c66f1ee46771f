"""A model's layers, as one rank sees them."""

from collections.abc import Sequence
from functools import cache

from schedules.job import ExpertLoad, Job, Loads, Microbatch
from schedules.layers import ends
from schedules.layers.experts import Experts
from schedules.layers.parts import Layer
from schedules.layers.sublayer import Sublayer
from schedules.policies.recompute import selective

EMBEDDING = -1  # its layer number; the head's follows the last layer's
Stage = Sequence[tuple[int, Layer]]  # layers, each with its number in the model
_EVEN = ExpertLoad()


class Stack:
    """Builds each distinct layer once, so that equal layers are one object."""

    def __init__(self, job: Job) -> None:
        self._job = job
        self._for_microbatch = cache(job.for_microbatch)
        self._layer = cache(self._build_layer)
        self._embedding = cache(lambda shape: ends.embedding(self._for_microbatch(shape)))
        self._head = cache(lambda shape, owns: ends.head(self._for_microbatch(shape), owns))

    def numbers(self, indices: range, last: bool) -> range:
        """A stage's layer numbers. Multi-token prediction stays with the head."""
        model = self._job.model
        return range(indices.start, model.layers + model.mtp_layers) if last else indices

    def expert_loads(self, numbers: Sequence[int], expert_rank: int) -> Loads:
        """One expert rank's loads, in those of these layers in which they are uneven."""
        return tuple(
            (index, each.skewed_load(self._job, index, expert_rank))
            for index in numbers
            for each in self._job.model.sublayers[index]
            if isinstance(each, Experts) and each.routing.skew > 1
        )

    def stage(
        self, indices: range, first: bool, last: bool, shape: Microbatch | None = None
    ) -> list[tuple[int, Layer]]:
        """A stage's layers for a microbatch, with the model's ends where the stage has them.

        Without a shape, they are those of the job's usual microbatch on the first expert rank.
        """
        job, model = self._job, self._job.model
        indices, layers = self.numbers(indices, last), []
        shape = shape or Microbatch(job.micro, job.seq_len, (), self.expert_loads(indices, 0))
        loads, shape = dict(shape.expert_loads), shape._replace(expert_loads=())
        for index in indices:
            load = loads.get(index, _EVEN)
            sublayers = tuple([each.in_layer(job, index, load) for each in model.sublayers[index]])
            layers.append((index, self._layer(sublayers, shape)))
        if model.has_shape and first:
            layers.insert(0, (EMBEDDING, self._embedding(shape)))
        if model.has_shape and last:
            layers.append((indices.stop, self._head(shape, not (first and model.tied_embeddings))))
        return layers

    def _build_layer(self, sublayers: tuple[Sublayer, ...], shape: Microbatch) -> Layer:
        job = self._for_microbatch(shape)
        parts = selective(job, [part for each in sublayers for part in each.parts(job)])
        input_bytes, output_bytes = sublayers[0].stream_bytes(job)
        return Layer(parts, input_bytes, output_bytes, sublayers[0].paired_scale)
