"""What a pass through some layers costs at the least.

Computes are priced as the engine prices them, and transfers as if each had the network to itself.
"""

from collections.abc import Callable
from functools import cache, reduce
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np

from schedules.build.blocks import Blocks
from schedules.build.passes import LayerPass, layer_passes
from schedules.job import Job
from schedules.layers.stack import Stack
from schedules.ops import MAIN, Op, Transfer
from simulator.cost.model import CostModel
from simulator.engine.longest_path import earliest_ends
from simulator.engine.lower import Lowered, Lowering
from simulator.studies.plan.bounds.communication import durations_ns
from topologies.network import Floats

_ROUNDING = 0.999  # a pair of passes has other ops than the passes alone, and each is rounded


KINDS = "FBIW"
LAUNCHING, HELD = 1, 5  # the places in a cost of the host's time, and of the activations' bytes


class Stages(NamedTuple):
    """The least costs and the weights of each stage of a pipeline."""

    costs: Floats  # by stage, kind of action and part
    elements: Floats  # by stage: of dense weights, and of experts'
    paired_scale: Floats  # by stage: what pairing leaves of a profile's time

    def of(self, kinds: str) -> Floats:
        """Each stage's cost for these actions together."""
        first, *rest = (self.costs[:, KINDS.index(kind)] for kind in kinds)
        return sum(rest, first)


class Passes:
    """Of one job's layers, whatever its pipeline and its ZeRO stage."""

    def __init__(
        self, job: Job, cost_models: list[CostModel], transfer_ns: Callable[[Transfer], int]
    ) -> None:
        self._job, self._transfer_ns = job, transfer_ns
        self._stack, self._blocks = Stack(job), Blocks(False)
        self._lowerings = list(map(Lowering, cost_models))
        self._cost = cache(self._price)
        self._elements = cache(lambda layer: (layer.elements(False), layer.elements(True)))
        self._stage = cache(self._sum_stage)
        self._alike: dict[object, tuple[Floats, Floats, float]] = {}
        self.stages = cache(self._stack_stages)

    def _stack_stages(self, split: tuple[int, ...]) -> Stages:
        spans = enumerate(pairwise(accumulate(split, initial=0)))
        each = [self._stage(a, b, n == 0, n == len(split) - 1) for n, (a, b) in spans]
        return Stages(*map(np.array, zip(*each)))

    def _sum_stage(
        self, start: int, stop: int, first: bool, last: bool
    ) -> tuple[Floats, Floats, float]:
        layers = self._stack.stage(range(start, stop), first, last)
        key = tuple(layer for _, layer in layers)
        if key not in self._alike:
            costs = [
                np.sum(
                    [
                        self._cost(v._replace(number=0))
                        for v in layer_passes(self._job, layers, kind)
                    ],
                    0,
                )
                for kind in KINDS
            ]
            elements = np.sum(list(map(self._elements, key)), axis=0, dtype=float)
            scale = min(1.0, *(layer.paired_scale for layer in key))
            self._alike[key] = np.array(costs), elements, scale
        return self._alike[key]

    def _price(self, layer_pass: LayerPass) -> Floats:
        """A cost, whose parts each add up over layers.

        Nanoseconds of computing, of launching, of blocking transfers, of experts' all-to-alls, and
        of the longest chain of ops; then the bytes of activations taken, less those freed.
        """
        source = self._blocks.alone([layer_pass], False)[0]
        on_each_gpu = [lowering.of(source) for lowering in self._lowerings]
        block = on_each_gpu[0]
        times_ns = reduce(np.minimum, (durations_ns(b, self._transfer_ns) for b in on_each_gpu))
        launching = min(_launching_ns(each) for each in on_each_gpu)
        part = np.array([_part(op) for op in block.ops])[block.op]
        busy, blocking, exchange, _ = np.bincount(part, times_ns, 4)
        chain = max(earliest_ends(block.need_lists(), times_ns.tolist()))
        changes = [op.takes.activations - op.frees.activations for op in block.ops]
        held = sum(map(changes.__getitem__, block.op.tolist()))
        held *= "activations" not in self._job.offload and not self._job.keep_on_host
        return np.array([busy, _ROUNDING * launching, blocking, exchange, chain, held], float)


def _part(op: Op) -> int:
    """0 for computing, 1 for a blocking transfer, 2 for an experts' all-to-all, 3 for the rest."""
    if not isinstance(op, Transfer):
        return 0
    return 3 if op.stream != MAIN else 2 if op.role == "ep" else 1


def _launching_ns(block: Lowered) -> int:
    """The host's time for the block, or for what follows its last synchronisation."""
    return int(block.launches.offset_ns[-1]) if block.launches else 0


def least_ns(costs: Floats, scale: float | Floats, hides: bool | Floats) -> Floats:
    """The least time for each row of costs, if the host starts with no lead.

    Outside a pair `scale` is 1, and nothing `hides` the all-to-alls.
    """
    busy, launching, blocking, exchange, chain = costs.T[:HELD]
    if isinstance(scale, float) and scale == 1 and hides is False:  # the usual case, made quick
        return np.asarray(np.maximum(np.maximum(busy + blocking + exchange, chain), launching))
    scaled = np.where(scale == 1, 1, scale * _ROUNDING)  # scaled times are rounded anew
    main = busy * scaled + blocking
    alone = np.maximum(main + exchange, chain * (scale == 1))
    return np.asarray(np.maximum(np.where(hides, np.maximum(main, exchange), alone), launching))
