"""The least time that a transfer can take: alone, at the rate that its protocol and sites allow."""

from collections.abc import Callable, Iterable
from functools import cache
from typing import NamedTuple

import numpy as np

from schedules.ops import Transfer
from simulator.cost.model import CostModel
from simulator.engine.fold.traffic import plan_of
from simulator.engine.inputs import NS
from simulator.engine.lower import Lowered
from topologies.collectives.across_sites import most_rate
from topologies.collectives.groups import GroupTopology, topologies_of
from topologies.hardware.gpus import Gpu
from topologies.network import Floats, Ints
from topologies.routing.router import Router


def shapes_near(router: Router, gpus: Ints, groups: Ints, ranks: Ints) -> list[GroupTopology]:
    """The topologies of the groups that hold one of these ranks."""
    return topologies_of(router, gpus[groups[np.isin(groups, ranks).any(axis=1)]])[0]


def signature(shape: GroupTopology) -> tuple[object, ...]:
    """A key that is equal for topologies on which every transfer is planned alike."""
    arrays = (array.tobytes() for array in (shape.domain, shape.nic, shape.coords, shape.site))
    wiring = shape.meshed, shape.switched, shape.over_pcie
    return *arrays, shape.scale_up_rate, shape.nic_rate, id(shape.fit), *wiring


class Transfers(NamedTuple):
    """The least that each transfer takes."""

    time_ns: Callable[[Transfer], int]
    sm_share: Callable[[Transfer], float]  # of a GPU's SMs, which a collective borrows meanwhile


def least(
    shapes_in: Callable[[str], Iterable[GroupTopology]],
    gpus: Iterable[Gpu],
    cost_model: CostModel | None = None,
) -> Transfers:
    """What transfers take at the least, given the topologies of each role's groups."""
    sm = min(1 / gpu.sms if gpu.sms else 0 for gpu in gpus)

    def sm_share(op: Transfer) -> float:
        return min(1, sm * min(plan_of(op, shape).sms for shape in shapes_in(op.role)))

    return Transfers(least_ns(shapes_in, cost_model), cache(sm_share))


def least_ns(
    shapes_in: Callable[[str], Iterable[GroupTopology]], cost_model: CostModel | None = None
) -> Callable[[Transfer], int]:
    """A function for a transfer's least time, given the topologies of each role's groups."""
    known: dict[object, int] = {}

    def on(shape: GroupTopology, op: Transfer) -> float:
        plan = plan_of(op, shape)
        late_s = cost_model.lateness_s(op, shape.size, plan) if cost_model else 0.0
        return late_s + sum(p.latency_s + p.flow_bytes / most_rate(p, shape) for p in plan.phases)

    @cache
    def time_ns(op: Transfer) -> int:
        key = op.role, op.kind, op.size_bytes, op.times, op.exchange, op.delay_s, op.stream
        if key not in known:
            least_s = op.delay_s + min(on(shape, op) for shape in shapes_in(op.role))
            known[key] = max(0, int(least_s * NS) - 4)  # the engine rounds each phase
        return known[key]

    return time_ns


def durations_ns(lowered: Lowered, transfer_ns: Callable[[Transfer], int]) -> Floats:
    """The time of each instruction, with a transfer's least time for the transfers."""
    of_ops = [transfer_ns(op) if isinstance(op, Transfer) else 0 for op in lowered.ops]
    return np.asarray(lowered.duration_ns + np.array(of_ops, float)[lowered.op])
