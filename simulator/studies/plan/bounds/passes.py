"""What a pass through some layers costs at the least.

Computes are priced as the engine prices them, and transfers as if each had the network to itself.
"""

from collections.abc import Callable
from functools import cache
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np

from schedules.build.blocks import Blocks
from schedules.build.passes import LayerPass, layer_passes
from schedules.job import Job
from schedules.layers.stack import Stack
from schedules.ops import MAIN, Transfer
from simulator.cost.model import CostModel
from simulator.engine.inputs import NS
from topologies.network import Floats

_ROUNDING = 0.999  # the engine rounds each op after it has stretched them to the host's pace


KINDS = "FBIW"
HELD = 5  # the place in a cost of the activations' bytes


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
        self._cost_models = cost_models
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
        instructions = self._blocks.alone([layer_pass], False)[0].instructions
        busy = blocking = exchange = held = 0
        ends: list[int] = []
        free: dict[str, int] = {}
        for op, after, *_ in instructions:
            if not isinstance(op, Transfer):
                time_ns = int(NS * min(cost_model.op_s(op) for cost_model in self._cost_models))
                busy += time_ns
            else:
                time_ns = self._transfer_ns(op)
                exchange += time_ns * (op.stream == MAIN and op.role == "ep")
                blocking += time_ns * (op.stream == MAIN and op.role != "ep")
            ends.append(max([free.get(op.stream, 0), *(ends[i] for i in after)]) + time_ns)
            free[op.stream] = ends[-1]
            held += op.takes.activations - op.frees.activations
        held *= "activations" not in self._job.offload
        ops = [instruction.op for instruction in instructions]
        launching = (
            _ROUNDING * NS * min(cost_model.launching_s(ops) for cost_model in self._cost_models)
        )
        return np.array(
            [busy, launching if busy else 0, blocking, exchange, max(ends), held], float
        )


def least_ns(costs: Floats, scale: float | Floats, hides: bool | Floats) -> Floats:
    """For each row of costs. Outside a pair `scale` is 1, and nothing `hides` the all-to-alls."""
    busy, launching, blocking, exchange, chain = costs.T[:HELD]
    scaled = np.where(scale == 1, 1, scale * _ROUNDING)  # scaled times are rounded anew
    main = np.maximum(busy * scaled, launching) + blocking
    alone = np.maximum(main + exchange, chain * (scale == 1))
    return np.asarray(np.where(hides, np.maximum(main, exchange), alone))
