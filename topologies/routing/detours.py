"""Routes on a dragonfly: minimal ones, and detours where they relieve the busiest link.

A minimal route takes one global link, between the groups of its ends. A detour takes two, through
a third group; or, inside a group, it goes through a third switch.
"""

from contextlib import suppress
from functools import cache
from itertools import product
from random import Random
from typing import NamedTuple

import numpy as np

from topologies.network import Floats, Ints, Network
from topologies.routing.bulk import Demand, rounded
from topologies.routing.meshes import Mesh, NoWayError
from topologies.routing.paths import Paths, Route, SharedPath

_SHARES = np.linspace(0, 1, 33).tolist()  # of a flow, that may detour
_NEAR_BEST = 1.02  # more detours are not taken for a smaller gain than this


class Detours(NamedTuple):
    """The share of each flow that detours."""

    inside: float = 0.0  # a group
    between: float = 0.0  # groups


MINIMAL = Detours()


class _Stage(NamedTuple):
    """The loads of one stage of some routes, such as the way out of their group."""

    links: Ints
    loads: Floats
    latency_s: float


class Dragonfly:
    """Routes flows between the switches of some groups, given the links' present capacities.

    Its methods return None for flows that need other paths, such as those from outside the groups.
    """

    def __init__(self, network: Network, groups: list[list[int]], capacity: Floats) -> None:
        self._network = network
        count, size = len(groups), max(map(len, groups))
        # Valiant's routing goes by a random group, which may be that of either end.
        self.valiant = Detours(between=max(0.0, 1 - 2 / count))
        self._group, self._place = np.full((2, len(network.names)), -1)
        for number, nodes in enumerate(groups):
            self._group[nodes], self._place[nodes] = number, range(len(nodes))
        g, h = self._group[network.source], self._group[network.target]
        i, j = self._place[network.source], self._place[network.target]
        near, far = (
            np.flatnonzero((g == h) & (g >= 0)),
            np.flatnonzero((g != h) & (g >= 0) & (h >= 0)),
        )
        widest = network.capacity[np.isfinite(network.capacity)].max(initial=1.0)
        now, healthy = (np.minimum(each / widest, 1.0) for each in (capacity, network.capacity))

        self._link = np.zeros((count, size, size), np.int64)
        self._link[g[near], i[near], j[near]] = near
        local = self._link.shape, (g[near], i[near], j[near])
        self._switches = Mesh(_summed(*local, now[near]), _summed(*local, healthy[near]))
        self._global, self._ends, self._weight = far, (g[far], h[far]), now[far]
        pairs = (count, count), self._ends
        self._groups = Mesh(_summed(*pairs, now[far]), _summed(*pairs, healthy[far]))
        # The capacity from each switch of each group to each other group, and that the other way.
        self._exits = _summed((count, size, count), (g[far], i[far], h[far]), now[far])
        self._entries = _summed((count, size, count), (h[far], j[far], g[far]), now[far])
        self._leg, self._middle = cache(self._find_leg), cache(self._find_middle)

    def detours(self, source: Ints, target: Ints, flows: Floats, floor: float) -> Detours:
        """Return the fewest detours that leave the busiest link about as idle as it can be.

        A load of `floor`, in flows over capacity, is reached elsewhere whatever the routes.
        """
        g, h = self._group[source], self._group[target]
        ours = (g >= 0) & (h >= 0) & ((g == h) | self._groups.reaches[g, h])
        capacity = self._network.capacity

        def busy(detours: Detours) -> Floats:
            stages = self._stages(source[ours], target[ours], flows[ours], detours)
            loads = sum(np.bincount(each.links, each.loads, len(capacity)) for each in stages)
            return np.asarray(loads / capacity)

        with suppress(NoWayError):
            if (minimal := busy(MINIMAL)).max() > floor * _NEAR_BEST:
                changes = [busy(each) - minimal for each in (Detours(1.0, 0.0), Detours(0.0, 1.0))]
                table = np.column_stack([minimal, *changes]) / minimal.max()
                table = np.unique(table.round(3), axis=0) * minimal.max()
                choices = sorted(product(_SHARES, repeat=2), key=sum)
                peaks = np.array([(table @ (1, *each)).max() for each in choices])
                return Detours(*choices[np.argmax(peaks <= max(peaks.min(), floor) * _NEAR_BEST)])
        return MINIMAL

    def route(self, a: int, b: int, detours: Detours) -> Route | None:
        """Return each link's share of a flow from switch `a` to switch `b`."""
        g, h = self._group[[a, b]].tolist()
        with suppress(NoWayError):
            if g == h >= 0:
                flows = np.zeros((1, *self._link.shape[1:]))
                flows[0, self._place[a], self._place[b]] = 1
                return _merged([self._inside(flows, slice(g, g + 1), detours.inside)])
            if min(g, h) >= 0:
                shared, shared_s = self._middle(g, h, detours.between)
                out = self._leg(a, h, detours.between, True)
                down = self._leg(b, g, detours.between, False)
                return Route(out.own | down.own, out.latency_s + shared_s + down.latency_s, shared)
        return None

    def hashed(self, a: int, b: int, paths: Paths, pick: Random) -> Route | None:
        """Return one minimal route between two groups, by the global link that `pick` draws."""
        network, (g, h) = self._network, self._ends
        usable = (g == self._group[a]) & (h == self._group[b]) & (self._weight > 0)
        if not (links := self._global[usable].tolist()):
            return None
        link = pick.choices(links, network.capacity[links].clip(max=1e30).tolist())[0]
        ends = (a, int(network.source[link])), (int(network.target[link]), b)
        shares = {link: 1.0}
        for leg in (paths.route(x, y, pick) for x, y in ends if x != y):
            if leg is None:
                return None
            shares |= leg.own
        return Route(shares, float(network.latency_s[list(shares)].sum()))

    def loads(self, demand: Demand, detours: Detours) -> Route | None:
        """Return the flows on each link, for many pairs at once."""
        with suppress(NoWayError):
            if (self._group[demand.ends] >= 0).all():
                local, *far = self._stages(*demand.pairs(), detours)
                latency_s = max(local.latency_s, sum(stage.latency_s for stage in far))
                return Route(_merged([local, *far]).own, latency_s)
        return None

    def _stages(self, source: Ints, target: Ints, flows: Floats, detours: Detours) -> list[_Stage]:
        """Return the flows within groups, and then each stage of the flows between them."""
        g, h, i, j = (
            self._group[source],
            self._group[target],
            self._place[source],
            self._place[target],
        )
        every, far = slice(None), flows * (g != h)
        local = _summed(self._link.shape, (g, i, j), flows * (g == h))
        sent = _summed(self._exits.shape, (g, i, h), far)
        received = _summed(self._exits.shape, (h, j, g), far)
        return [
            self._inside(local, every, detours.inside),
            self._gateways(sent, every, detours.between, outward=True),
            *self._crossing(sent.sum(axis=1), detours.between),
            self._gateways(received, every, detours.between, outward=False),
        ]

    def _find_leg(self, node: int, other: int, detour: float, outward: bool) -> Route:
        """Route a flow between a switch and the global links that it takes to an `other` group."""
        flows, group = np.zeros((1, *self._exits.shape[1:])), int(self._group[node])
        flows[0, self._place[node], other] = 1
        return _merged([self._gateways(flows, slice(group, group + 1), detour, outward)])

    def _find_middle(self, g: int, h: int, detour: float) -> tuple[SharedPath, float]:
        flows = np.zeros(self._groups.capacity.shape)
        flows[g, h] = 1
        route = _merged(self._crossing(flows, detour))
        return SharedPath(route.own, {}, {}), route.latency_s

    def _inside(self, flows: Floats, groups: slice, detour: float = 0.0) -> _Stage:
        """Route flows from switch to switch in each of some groups."""
        flows = flows * ~np.eye(flows.shape[-1], dtype=bool)
        loads, round_ = self._switches.loads(flows, detour, groups)
        loads = loads * self._switches.capacity[groups]
        return self._stage(self._link[groups][loads > 0], loads[loads > 0], round_)

    def _gateways(self, flows: Floats, groups: slice, detour: float, outward: bool) -> _Stage:
        """Route flows, by group, switch and other group, to or from the groups' global links."""
        trunks = self._groups.capacity
        if outward:
            direct, round_ = self._groups.divide(flows.swapaxes(0, 1), detour, groups)
            first = (direct + round_ @ trunks.T).swapaxes(0, 1)
            return self._inside(first @ self._exits[groups].swapaxes(1, 2), groups)
        direct, round_ = self._groups.divide(flows.transpose(1, 2, 0), detour, np.s_[:, groups])
        last = (direct + trunks.T @ round_).transpose(2, 1, 0)
        return self._inside(self._entries[groups] @ last, groups)

    def _crossing(self, flows: Floats, detour: float) -> list[_Stage]:
        """Route flows from group to group over global links, and through the groups on detours."""
        loads, round_ = self._groups.loads(flows, detour)
        loads = loads[self._ends] * self._weight
        stages = [self._stage(self._global[loads > 0], loads[loads > 0], round_)]
        if round_.any():
            through = self._entries @ round_ @ self._exits.swapaxes(1, 2)
            stages.append(self._inside(through, slice(None)))
        return stages

    def _stage(self, links: Ints, loads: Floats, round_: Floats) -> _Stage:
        slowest_s = self._network.latency_s[links].max(initial=0)
        return _Stage(links, loads, float(slowest_s) * (2 if round_.any() else 1))


def _summed(shape: tuple[int, ...], index: tuple[Ints, ...], values: Floats) -> Floats:
    cells = np.bincount(np.ravel_multi_index(index, shape), values, int(np.prod(shape)))
    return cells.reshape(shape).astype(float)


def _merged(stages: list[_Stage]) -> Route:
    links, place = np.unique(np.concatenate([s.links for s in stages]), return_inverse=True)
    loads = rounded(np.bincount(place, np.concatenate([s.loads for s in stages])).astype(float))
    return Route(dict(zip(links.tolist(), loads.tolist())), sum(s.latency_s for s in stages))
