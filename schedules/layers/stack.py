"""A model's layers, as one rank sees them."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cache

from schedules.job import ExpertLoad, Job, Loads, Microbatch
from schedules.kernels import QUANTIZED
from schedules.layers import ends
from schedules.layers.experts import Experts
from schedules.layers.lora import frozen
from schedules.layers.parts import Layer
from schedules.layers.sublayer import Sublayer
from schedules.policies.recompute import recomputable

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

    def numbers(self, indices: range, predicts: bool) -> list[int]:
        """A stage's layer numbers, with the multi-token prediction modules if it `predicts`."""
        model = self._job.model
        return [*indices, *range(model.layers, model.layers + model.mtp_layers * predicts)]

    def expert_loads(self, numbers: Sequence[int], expert_rank: int) -> Loads:
        """One expert rank's loads, in those of these layers in which they are uneven."""
        return tuple(
            (index, each.skewed_load(self._job, index, expert_rank))
            for index in numbers
            for each in self._job.model.sublayers[index]
            if isinstance(each, Experts) and each.routing.skew > 1
        )

    def stage(
        self,
        indices: range,
        first: bool,
        last: bool,
        shape: Microbatch | None = None,
        predicts: bool | None = None,
    ) -> list[tuple[int, Layer]]:
        """A stage's layers for a microbatch, with the model's ends where the stage has them.

        Without a shape, they are those of the job's usual microbatch on the first expert rank.
        By default, the last stage is the one that `predicts` further tokens.
        """
        job, model = self._job, self._job.model
        numbers, layers = self.numbers(indices, last if predicts is None else predicts), []
        shape = shape or Microbatch(job.micro, job.seq_len, (), self.expert_loads(numbers, 0))
        loads, shape = dict(shape.expert_loads), shape._replace(expert_loads=())
        has_table = first or (last and model.tied_embeddings)
        for index in numbers:
            load = loads.get(index, _EVEN)
            sublayers = tuple([each.in_layer(job, index, load) for each in model.sublayers[index]])
            in_bf16 = job.bf16_layers > 0 and index >= model.layers - job.bf16_layers
            # A prediction module needs an embedding table, which the first may have to own.
            own_table = None if index < model.layers else index == model.layers and not has_table
            layers.append((index, self._layer(sublayers, shape, in_bf16, own_table)))
        if model.has_shape and first:
            layers.insert(0, (EMBEDDING, self._embedding(shape)))
        if model.has_shape and last:
            head = self._head(shape, not (first and model.tied_embeddings))
            layers.append((model.layers + model.mtp_layers, head))
        return layers

    def _build_layer(
        self,
        sublayers: tuple[Sublayer, ...],
        shape: Microbatch,
        in_bf16: bool,
        own_table: bool | None,
    ) -> Layer:
        job = self._for_microbatch(shape)
        if in_bf16 and job.precision in QUANTIZED:
            job = replace(job, precision="bf16")
        parts = [] if own_table is None else ends.next_token(job, own_table)
        parts += [part for each in sublayers for part in each.parts(job)]
        chosen = recomputable(job, [frozen(job, part) for part in parts])
        input_bytes, output_bytes = sublayers[0].stream_bytes(job)
        return Layer(chosen, input_bytes, output_bytes, sublayers[0].paired_scale)
