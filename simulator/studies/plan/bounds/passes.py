"""What a pass through some layers costs at the least.

Computes are priced as the engine prices them, and transfers as if each had the network to itself.
"""

from dataclasses import dataclass, replace
from functools import cache, reduce
from itertools import pairwise

import numpy as np

from schedules.build.blocks import Blocks
from schedules.build.layers import ModelLayers
from schedules.build.passes import layer_passes
from schedules.job import Job
from schedules.layers.context import Microbatch
from schedules.ops import MAIN, Op, Transfer
from schedules.parts import Layer, LayerPass
from simulator.cost.mix import layers_of
from simulator.cost.model import CostModel
from simulator.engine.inputs import NS, to_ns
from simulator.engine.longest_path import earliest_ends
from simulator.engine.lower import Lowered, Lowering
from simulator.studies.plan.bounds.borrowing import block_times_ns
from simulator.studies.plan.bounds.communication import Transfers, durations_ns
from simulator.studies.plan.bounds.memory import held_bytes
from topologies.network import Floats, Ints

ROUNDING = 0.999  # a pair of passes has other ops than the passes alone, and each is rounded


KINDS = "FBIW"
LAUNCHING, HELD, _PEAK = 1, 5, 6  # places in a cost; see `Passes._price`
_WAITING = np.array([0, 0, 1, 0, 1, 0])  # the parts of a cost that a wait of the GPU adds to


@dataclass(frozen=True, eq=False)
class Stages:
    """The least costs and the weights of each stage of a pipeline."""

    costs: Floats  # by stage, kind of action and part
    # By stage and kind: bytes that are held for a moment, beyond those that a forward leaves or
    # that a backward finds. The loss's logits are the largest.
    spikes: Floats
    counts: Floats  # by stage: `elements`, and then `inner_elements`
    paired_slowdown: float  # of computing, in a pair whose all-to-alls have SMs set aside
    paired_scale: float  # the least that pairing leaves of a profile's time

    @property
    def elements(self) -> Floats:
        """Each stage's dense weights, and its experts'."""
        return self.counts[:, :2]

    @property
    def inner_elements(self) -> Floats:
        """The same without the embedding and the head."""
        return self.counts[:, 2:]

    def of(self, kinds: str) -> Floats:
        """Each stage's cost for these actions together."""
        first, *rest = (self.costs[:, KINDS.index(kind)] for kind in kinds)
        return sum(rest, first)


class Passes:
    """The costs of a job's layers, whatever its pipeline, ZeRO stage and recomputed layers."""

    def __init__(
        self,
        job: Job,
        cost_models: list[CostModel],
        transfers: Transfers,
        shape: Microbatch | None,
        splits_backward: bool,  # in some schedule
    ) -> None:
        self._job, self._transfers = job, transfers
        self._kinds = KINDS if splits_backward else "FB"
        self._stack, self._blocks = (
            ModelLayers(job, shape) if shape else layers_of(job),
            Blocks(False),
        )
        self._cost_models = [each.replaced(job=job) for each in cost_models]
        self._lowerings = list(map(Lowering, self._cost_models))
        self._slowdown = min(map(_paired_slowdown, cost_models))
        self._handover_ns = min(to_ns(each.software.handover_s) for each in cost_models)
        self._cost, self._stage = cache(self._price), cache(self._sum_stage)
        self._elements = cache(_elements)
        self._layers, self._by_layer = cache(self._list_layers), cache(self._stack_layers)
        self.stages, self.scoring = cache(self._stack_stages), cache(self._score_stages)
        self.handed_over, self.least_layer = cache(self._add_handovers), cache(self._least_layer)

    def _add_handovers(self, split: tuple[int, ...], recompute_layers: int | None) -> Stages:
        """The stages of a pipeline without pairs, where the host takes over before every pass."""
        stages = self.stages(split, recompute_layers)
        costs, is_launched = stages.costs.copy(), stages.costs[:, :3, LAUNCHING] > 0
        is_launched &= np.array(split, bool)[:, None]
        costs[:, :3] += self._handover_ns * is_launched[:, :, None] * _WAITING
        return replace(stages, costs=costs)

    def inner_layers(self) -> set[Layer]:
        """The distinct layers, without the embedding and the head."""
        return {layer for layer in self._layers(False) if not layer.is_end}

    def _least_layer(self) -> Floats:
        """The least of each part of an inner layer's costs, by kind of action."""
        redone = 0 if self._job.recompute == "full" else None  # as some layers may not be
        return np.asarray(
            np.min([self._stage((x,), redone)[0] for x in self.inner_layers()], axis=0)
        )

    def _list_layers(self, is_one_stage: bool) -> tuple[Layer, ...]:
        """The layers include any embedding, and all that follows them on the last stage."""
        count = self._job.model.layers
        if is_one_stage:
            layers = self._stack.stage(range(count), True, True)
        else:
            layers = self._stack.stage(range(count), True, False)
            layers += self._stack.stage(range(count, count), False, True)
        return tuple(layer for _, layer in layers)

    def _stack_layers(self, is_one_stage: bool) -> tuple[Floats, Floats, Floats]:
        """The costs and the elements of all the layers before each, and each one's spikes."""
        costs, spikes, elements = zip(
            *(self._stage((n,), None) for n in self._layers(is_one_stage))
        )
        return _sums_before(costs), np.array(spikes), _sums_before(elements)

    def _cut(self, split: tuple[int, ...]) -> tuple[tuple[Layer, ...], Ints]:
        """All the layers, and the places between the stages."""
        layers = self._layers(len(split) == 1)
        ends = np.cumsum([0, *split]) + self._job.model.has_shape
        ends[0], ends[-1] = 0, len(layers)
        return layers, ends

    def _score_stages(self, split: tuple[int, ...]) -> Floats:
        """Each stage's cost for a forward that saves nothing."""
        layers, ends = self._cut(split)
        passes = (LayerPass("F", 0, layer, saves=False, keeps=False) for layer in layers)
        costs = _sums_before(tuple(self._cost(each)[:_PEAK] for each in passes))
        return np.diff(costs[ends], axis=0)

    def _stack_stages(self, split: tuple[int, ...], recompute_layers: int | None) -> Stages:
        layers, ends = self._cut(split)
        scale = min(1.0, *(layer.paired_scale for layer in set(layers)))
        if recompute_layers is None and self._job.recompute_every == 1:  # costs simply add up
            costs, spikes, elements = self._by_layer(len(split) == 1)
            spikes = spikes[ends[1:] - 1] * (ends[1:] > ends[:-1])[:, None]
            return Stages(
                np.diff(costs[ends], axis=0),
                spikes,
                np.diff(elements[ends], axis=0),
                self._slowdown,
                scale,
            )
        each = [self._stage(layers[a:b], recompute_layers) for a, b in pairwise(ends)]
        costs, spikes, elements = map(np.array, zip(*each))
        return Stages(costs, spikes, elements, self._slowdown, scale)

    def _sum_stage(
        self, layers: tuple[Layer, ...], recompute_layers: int | None
    ) -> tuple[Floats, Floats, Floats]:
        job = self._job
        if recompute_layers is not None:
            job = replace(job, recompute_layers=recompute_layers)
        costs, spikes = np.zeros((len(KINDS), _PEAK)), np.zeros(len(KINDS))
        for place, kind in enumerate(self._kinds if layers else ""):
            passes = layer_passes(job, list(enumerate(layers)), kind)
            each = np.array([self._cost(LayerPass(one[0], 0, *one[2:])) for one in passes])
            costs[place] = each[:, :_PEAK].sum(axis=0)
            peaks = each[:, HELD].cumsum() - each[:, HELD] + each[:, _PEAK]
            if kind == "F":
                spikes[place] = peaks[-1] - costs[place, HELD]
            else:  # after its first layer, a backward may have let go of gathered weights
                spikes[place] = peaks[[one.phase for one in passes].index(kind)]
        if "I" not in self._kinds:  # so that the cheaper way of running a backward is B
            costs[KINDS.index("I")] = costs[KINDS.index("B")]
        return costs, spikes, np.sum([(0,) * 4, *map(self._elements, layers)], axis=0, dtype=float)

    def _price(self, layer_pass: LayerPass) -> Floats:
        """A cost, whose parts each add up over layers.

        Nanoseconds of computing, of launching, of blocking transfers, of experts' all-to-alls, and
        of the longest chain of ops; then the bytes of activations taken, less those freed;
        and the most bytes that are held meanwhile.
        """
        source = self._blocks.alone([layer_pass], False)[0]
        on_each_gpu = [lowering.of(source) for lowering in self._lowerings]
        block = on_each_gpu[0]
        times_ns = reduce(
            np.minimum, (durations_ns(b, self._transfers.time_ns) for b in on_each_gpu)
        )
        launching = min(map(_launching_ns, on_each_gpu, self._cost_models))
        part = np.array([_part(op) for op in block.ops])[block.op]
        busy, blocking, exchange, _ = np.bincount(part, times_ns, 4)
        slowed_ns = (block_times_ns(each, self._transfers) for each in on_each_gpu)
        chain = max(earliest_ends(block.need_lists(), list(map(min, zip(*slowed_ns)))))
        changes = [op.takes.activations - op.frees.activations for op in block.ops]
        held = sum(map(changes.__getitem__, block.op.tolist()))
        on_host = "activations" in self._job.offload or self._job.offloads_kept
        memory = (0, 0) if on_host else (held, held_bytes(block, {})[0])
        return np.array([busy, ROUNDING * launching, blocking, exchange, chain, *memory], float)


def _paired_slowdown(cost_model: CostModel) -> float:
    reserved, sms = cost_model.common.reserved_sms, cost_model.gpu.sms
    return sms / (sms - reserved) if sms > reserved else 1.0


def _elements(layer: Layer) -> tuple[int, ...]:
    own = layer.elements(False), layer.elements(True)
    return own + ((0, 0) if layer.is_end else own)


def _sums_before(rows: tuple[Floats, ...]) -> Floats:
    return np.cumsum([0 * rows[0], *rows], axis=0)


def _part(op: Op) -> int:
    """0 for computing, 1 for a blocking transfer, 2 for an experts' all-to-all, 3 for the rest."""
    if not isinstance(op, Transfer):
        return 0
    return 3 if op.stream != MAIN else 2 if op.role == "ep" else 1


def _launching_ns(block: Lowered, cost_model: CostModel) -> float:
    """The host's time for the block, or for what follows its last synchronisation.

    An all-to-all may be cheaper to launch in a pair, where it has a stream of its own.
    """
    if not block.launches:
        return 0
    launch_s, last_sync = cost_model.launch_s, block.launches.anchor[-1]
    exchanges = (x for n in block.op[last_sync + 1 :].tolist() if _part(x := block.ops[n]) == 2)
    saved_s = sum(max(0, launch_s(op) - launch_s(replace(op, stream="ep"))) for op in exchanges)
    return max(0, int(block.launches.offset_ns[-1]) - NS * saved_s)


def main_stream_ns(costs: Floats, scale: float, hides: bool) -> tuple[Floats, Floats]:
    """The least time of computing, and of the transfers that block it, for each row of costs."""
    busy, _, blocking, exchange = costs.T[:4]
    return busy * (1 if scale == 1 else scale * ROUNDING), blocking + exchange * (not hides)


def least_ns(costs: Floats, scale: float | Floats, hides: bool | Floats) -> Floats:
    """The least time for each row of costs, if the host starts with no lead.

    Outside a pair `scale` is 1, and nothing `hides` the all-to-alls.
    """
    busy, launching, blocking, exchange, chain = costs.T[:HELD]
    if isinstance(scale, float) and scale == 1 and hides is False:  # the usual case, made quick
        return np.asarray(np.maximum(np.maximum(busy + blocking + exchange, chain), launching))
    scaled = np.where(scale == 1, 1, scale * ROUNDING)  # scaled times are rounded anew
    main = busy * scaled + blocking
    alone = np.maximum(main + exchange, chain * (scale == 1))
    return np.asarray(np.maximum(np.where(hides, np.maximum(main, exchange), alone), launching))
