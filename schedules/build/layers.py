"""A model's layers, as one rank sees them."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, partial
from itertools import chain

from schedules.build.batches import lightest_shape
from schedules.build.loads import spread_load
from schedules.job import Job
from schedules.kernels import QUANTIZED
from schedules.layers import ends
from schedules.layers.context import Context, ExpertLoad, Loads, Microbatch
from schedules.layers.experts import Experts
from schedules.layers.lora import frozen
from schedules.layers.parallel_residual import as_joined
from schedules.layers.recompute import recomputable
from schedules.layers.sublayer import Sublayer
from schedules.parts import EMBEDDING, Layer, Part


@dataclass(frozen=True, eq=False)
class _Kind:
    """What sets a layer apart from others, whatever the microbatch."""

    sublayers: tuple[Sublayer, ...]
    in_bf16: bool
    own_table: bool | None  # None unless it is a prediction module


class ModelLayers:
    """Builds each distinct layer once, so that equal layers are one object.

    The `usual` microbatch is by default the job's lightest.
    """

    def __init__(self, job: Job, usual: Microbatch | None = None) -> None:
        self._job, self._context = job, job.context
        self._for_microbatch = cache(self._context.for_microbatch)
        self._usual = usual or lightest_shape(job)
        self._spread = spread_load(job)
        self._kinds, self._kind = cache(_Kind), cache(self._find_kind)
        self._of_shape = cache(lambda shape: cache(partial(self._build_layer, shape)))
        self._halves: dict[object, Layer] = {}
        self._parts, self._skewed = cache(self._build_parts), cache(self._find_skewed)
        self._embedding = cache(lambda shape: ends.embedding(self._for_microbatch(shape)))
        self._head = cache(lambda shape, owns: ends.head(self._for_microbatch(shape), owns))

    def numbers(self, indices: range, predicts: bool) -> list[int]:
        """A stage's layer numbers, with the multi-token prediction modules if it `predicts`."""
        model = self._job.model
        return [*indices, *range(model.layers, model.layers + model.mtp_layers * predicts)]

    def expert_loads(self, numbers: Sequence[int], expert_rank: int) -> Loads:
        """One expert rank's loads, in those of these layers that have a skew."""
        ep, seed, skewed = self._job.mesh.ep, self._job.seed, self._skewed
        return tuple(
            (n, x.skewed_load(ep, seed, n, expert_rank)) for n in numbers for x in skewed(n)
        )

    def _find_skewed(self, index: int) -> list[Experts]:
        sublayers = () if self._job.capacity_factor else self._job.model.sublayers[index]
        return [each for each in sublayers if isinstance(each, Experts) and each.routing.skew > 1]

    def stage(
        self,
        indices: range,
        first: bool,
        last: bool,
        shape: Microbatch | None = None,
        predicts: bool | None = None,
        far_from_embedding: bool = False,
    ) -> list[tuple[int, Layer]]:
        """A stage's layers for a microbatch, with the model's ends where the stage has them.

        Without a shape, they are those of the `usual` microbatch on the first expert rank.
        By default, the last stage is the one that `predicts` further tokens. That takes a copy of
        the table if the stage is `far_from_embedding`, which is on another rank.
        """
        model = self._job.model
        numbers = self.numbers(indices, last if predicts is None else predicts)
        shape = shape or self._usual._replace(expert_loads=self.expert_loads(numbers, 0))
        loads, of_kind = dict(shape.expert_loads), self._of_shape(shape._replace(expert_loads=()))
        has_table = not far_from_embedding or (last and model.tied_embeddings)
        layers = [(n, of_kind(self._kind(n, loads.get(n), has_table))) for n in numbers]
        if model.has_shape and first:
            layers.insert(0, (EMBEDDING, self._embedding(shape.plain)))
        if model.has_shape and last:
            head = self._head(shape.plain, not (first and model.tied_embeddings))
            layers.append((model.layers + model.mtp_layers, head))
        return layers

    def _find_kind(self, index: int, skewed: ExpertLoad | None, has_table: bool) -> _Kind:
        job, model, load = self._job, self._job.model, self._spread
        if skewed:
            load = load._replace(own=skewed.own, hot_rank=skewed.hot_rank, hot=skewed.hot)
        return self._kinds(
            tuple(each.in_layer(self._context, index, load) for each in model.sublayers[index]),
            job.bf16_layers > 0 and index >= model.layers - job.bf16_layers,
            # A prediction module needs an embedding table, which the first may have to own.
            None if index < model.layers else index == model.layers and not has_table,
        )

    def _build_layer(self, shape: Microbatch, kind: _Kind) -> Layer:
        sublayers, in_bf16, own_table = kind.sublayers, kind.in_bf16, kind.own_table
        ctx, plain = self._for_microbatch(shape), shape.plain
        parts: list[Part] = []
        if own_table is not None:
            opening = ends.next_token(self._context_for(plain, in_bf16), own_table)
            parts += [frozen(ctx, part) for part in opening]
        sublayers = tuple(as_joined(ctx, sublayers))
        runs = [self._parts(x, shape if x.sees_documents else plain, in_bf16) for x in sublayers]
        sizes = *kind.sublayers[0].stream_bytes(ctx), kind.sublayers[0].paired_scale
        cut = _first_skewed(sublayers) if shape.documents and not parts else 0
        if not cut:
            return Layer(recomputable(ctx, [*parts, *chain(*runs)]), *sizes)
        # Any documents may meet any load, so the half that has each is shared, with its blocks.
        keys = (sublayers[:cut], shape, in_bf16), (sublayers[cut:], plain, in_bf16)
        if not all(key in self._halves for key in keys):
            whole, middle = recomputable(ctx, list(chain(*runs))), sum(map(len, runs[:cut]))
            for key, own in zip(keys, (whole[:middle], whole[middle:])):
                self._halves.setdefault(key, Layer(own, *sizes))
        front, back = map(self._halves.__getitem__, keys)
        return Layer(front.parts + back.parts, *sizes, halves=(front, back))

    def _build_parts(self, sublayer: Sublayer, shape: Microbatch, in_bf16: bool) -> list[Part]:
        ctx = self._context_for(shape, in_bf16)
        return [frozen(ctx, part) for part in sublayer.parts(ctx)]

    def _context_for(self, shape: Microbatch, in_bf16: bool) -> Context:
        ctx = self._for_microbatch(shape)
        departs = in_bf16 and self._job.precision in QUANTIZED
        return ctx.with_keys(precision="bf16") if departs else ctx


def _first_skewed(sublayers: Sequence[Sublayer]) -> int:
    """The place of the experts with a skew, if nothing from there on sees documents, or else 0."""
    for place, each in enumerate(sublayers):
        if isinstance(each, Experts) and each.routing.skew > 1:
            return place * (not any(later.sees_documents for later in sublayers[place:]))
    return 0


def distinct_layers(job: Job) -> list[Layer]:
    """The job's distinct layers, with its head."""
    return list(
        dict.fromkeys(x for _, x in ModelLayers(job).stage(range(job.model.layers), False, True))
    )
