"""A first, quick bound: what a pass through some layers costs at the least.

Computes are priced as the engine prices them, and transfers as if each had the network to itself.
"""

from collections.abc import Callable, Iterable
from functools import cache
from typing import NamedTuple

from schedules.blocks import Blocks
from schedules.job import Job
from schedules.layers.stack import Stack
from schedules.ops import MAIN, Transfer
from schedules.passes import Visit, visits
from simulator.engine.inputs import NS
from simulator.kernel_times import Pricing
from topologies.gpus import Gpu

_ROUNDING = 0.999  # the engine rounds each op after it has stretched them to the host's pace


class Cost(NamedTuple):
    """It adds up over layers."""

    busy_ns: float = 0  # computing
    launching_ns: float = 0
    blocking_ns: float = 0  # in transfers on the main stream, other than the next
    exchange_ns: float = 0  # in experts' all-to-alls, which a pair may hide
    chain_ns: float = 0  # the longest run of ops that wait for each other
    held_bytes: float = 0  # of activations, taken less freed


class Stage(NamedTuple):
    costs: dict[str, Cost]  # by kind of action
    elements: tuple[int, int]  # of dense weights, and of experts'
    paired_scale: float


def total(costs: Iterable[Cost]) -> Cost:
    return Cost(*map(sum, zip(*costs)))


class Passes:
    """Of one job's layers, whatever its pipeline and its ZeRO stage."""

    def __init__(self, job: Job, gpus: list[Gpu], transfer_ns: Callable[[Transfer], int]) -> None:
        self._job, self._transfer_ns = job, transfer_ns
        self._stack, self._blocks = Stack(job), Blocks(False)
        self._pricings = [Pricing(gpu, job.framework.software, job.mesh.size) for gpu in gpus]
        self._cost = cache(self._price)
        self._elements = cache(lambda layer: (layer.elements(False), layer.elements(True)))
        self._stages: dict[object, Stage] = {}
        self.stage = cache(self._stage)

    def _stage(self, start: int, stop: int, first: bool, last: bool) -> Stage:
        layers = self._stack.stage(range(start, stop), first, last)
        key = tuple(layer for _, layer in layers)
        if key not in self._stages:
            costs = {
                kind: total(
                    self._cost(v._replace(number=0)) for v in visits(self._job, layers, kind)
                )
                for kind in "FBIW"
            }
            dense, experts = map(sum, zip(*map(self._elements, key)))
            scale = min(1.0, *(layer.paired_scale for layer in key))
            self._stages[key] = Stage(costs, (dense, experts), scale)
        return self._stages[key]

    def _price(self, visit: Visit) -> Cost:
        issues = self._blocks.alone([visit], False)[0].issues
        busy = blocking = exchange = held = 0
        ends: list[int] = []
        free: dict[str, int] = {}
        for op, after, *_ in issues:
            if not isinstance(op, Transfer):
                time_ns = int(NS * min(pricing.op_s(op) for pricing in self._pricings))
                busy += time_ns
            else:
                time_ns = self._transfer_ns(op)
                exchange += time_ns * (op.stream == MAIN and op.role == "ep")
                blocking += time_ns * (op.stream == MAIN and op.role != "ep")
            ends.append(max([free.get(op.stream, 0), *(ends[i] for i in after)]) + time_ns)
            free[op.stream] = ends[-1]
            held += op.takes.activations - op.frees.activations
        ops = [issue.op for issue in issues]
        launching = _ROUNDING * NS * min(pricing.launching_s(ops) for pricing in self._pricings)
        return Cost(busy, launching if busy else 0, blocking, exchange, max(ends), held)


def alone_ns(cost: Cost) -> float:
    main_ns = max(cost.busy_ns, cost.launching_ns) + cost.blocking_ns + cost.exchange_ns
    return max(cost.chain_ns, main_ns)


def paired_ns(cost: Cost, scale: float, hides: bool) -> float:
    """Of a forward and a backward together. `scale` is what pairing leaves of a profile's time."""
    if scale == 1 and not hides:
        return alone_ns(cost)
    # Scaled times are rounded anew.
    busy_ns = cost.busy_ns * (1 if scale == 1 else scale * _ROUNDING)
    return max(max(busy_ns, cost.launching_ns) + cost.blocking_ns, cost.exchange_ns)
