"""Routes on a dragonfly: minimal ones, and detours where they relieve the busiest link.

A minimal route takes one global link, between the groups of its ends. A detour takes two, through
a third group; or, inside a group, it goes through a third switch.
"""

from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial
from itertools import product
from typing import NamedTuple

import numpy as np

from topologies.hashing import classes_of, hashed
from topologies.network import Floats, Ints, Mask, Network
from topologies.routing.bulk import Demand, rounded
from topologies.routing.meshes import Mesh, NoWayError
from topologies.routing.paths import Paths
from topologies.routing.routes import Draws, Pieces, Routes, gathered, unshared
from topologies.sparse import Sparse, stack

_SHARES = np.linspace(0, 1, 33).tolist()  # of a flow, that may detour
_CELLS_AT_ONCE = 100_000  # of the matrices in which routes are worked out
_NEAR_BEST = 1.02  # more detours are not taken for a smaller gain than this


class Detours(NamedTuple):
    """The share of each flow that detours."""

    inside: float = 0.0  # a group
    between: float = 0.0  # groups


MINIMAL = Detours()


class _Stage(NamedTuple):
    """One stage of some routes, such as the way out of their group, for each of some meshes."""

    loads: Sparse  # meshes by links
    slowest_s: Floats  # of the links that are used in each
    goes_round: Mask

    @property
    def latency_s(self) -> float:
        return float(self.slowest_s.max()) * (2 if self.goes_round.any() else 1)


class Dragonfly:
    """Routes flows between the switches of some groups, given the links' present capacities.

    It finds no route for flows that need other paths, such as those from outside the groups.
    """

    def __init__(
        self, network: Network, groups: list[list[int]], capacity: Floats, pieces: Pieces
    ) -> None:
        self._network, self._pieces = network, pieces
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
        self._middle = cache(self._find_middle)

    def detours(self, source: Ints, target: Ints, flows: Floats, floor: float) -> Detours:
        """Return the fewest detours that leave the busiest link about as idle as it can be.

        A load of `floor`, in flows over capacity, is reached elsewhere whatever the routes.
        """
        g, h = self._group[source], self._group[target]
        ours = (g >= 0) & (h >= 0) & ((g == h) | self._groups.reaches[g, h])
        capacity = self._network.capacity

        def busy(detours: Detours) -> Floats:
            stages = self._stages(source[ours], target[ours], flows[ours], detours)
            loads = sum(np.bincount(*each.loads[1:], len(capacity)) for each in stages)
            return np.asarray(loads / capacity)

        with suppress(NoWayError):
            if (minimal := busy(MINIMAL)).max() > floor * _NEAR_BEST:
                changes = [busy(each) - minimal for each in (Detours(1.0, 0.0), Detours(0.0, 1.0))]
                table = np.column_stack([minimal, *changes]) / minimal.max()
                table = table.round(3)
                table = table[classes_of(hashed(*table.T))[0]] * minimal.max()
                choices = sorted(product(_SHARES, repeat=2), key=sum)
                shares = np.column_stack([np.ones(len(choices)), choices])
                peaks = np.concatenate(
                    [(some @ table.T).max(1) for some in np.split(shares, len(_SHARES))]
                )
                return Detours(*choices[np.argmax(peaks <= max(peaks.min(), floor) * _NEAR_BEST)])
        return MINIMAL

    def routes(self, a: Ints, b: Ints, detours: Detours) -> Routes:
        """Route a flow from each switch of `a` to its switch of `b`."""
        g, h = self._group[a], self._group[b]
        far = np.flatnonzero((g >= 0) & (h >= 0) & (g != h) & self._groups.reaches[g, h])
        near = np.flatnonzero((g == h) & (g >= 0))
        try:
            parts = [(near, self._near(a[near], b[near], detours.inside))] if len(near) else []
            parts += [(far, self._far(a[far], b[far], detours.between))] if len(far) else []
        except NoWayError:
            halves = np.array_split(np.arange(len(a)), 2) if len(a) > 1 else []
            parts = [(half, self.routes(a[half], b[half], detours)) for half in halves]
        return gathered(len(a), parts)

    def hashed(self, a: Ints, b: Ints, paths: Paths, draws: Draws) -> Routes:
        """Route each flow between two groups minimally, by the global link that it draws."""
        network, count, (g, h) = self._network, len(self._link), self._ends
        live = np.flatnonzero(self._weight > 0)
        live = live[np.argsort((g * count + h)[live], kind="stable")]
        links, trunk = self._global[live], (g * count + h)[live]
        g, h = self._group[a], self._group[b]
        first, end = (trunk.searchsorted(g * count + h, side) for side in ("left", "right"))
        pairs = np.flatnonzero((g >= 0) & (h >= 0) & (end > first))
        width = network.capacity[links].clip(max=1e30)
        shares = width / np.bincount(trunk, width)[trunk]
        link = links[draws.pick(pairs, first[pairs], (end - first)[pairs], shares)]
        latency_s = network.latency_s[link]
        parts = [Sparse(np.arange(len(link)), link, np.ones(len(link)))]
        for x, y in (a[pairs], network.source[link]), (network.target[link], b[pairs]):
            rows = np.flatnonzero((x != y) & ~np.isnan(latency_s))
            leg = paths.routes(x[rows], y[rows], (draws, pairs[rows]))
            latency_s[rows] += leg.latency_s
            parts.append(leg.own._replace(row=rows[leg.own.row]))
        return gathered(len(a), [(pairs, unshared(latency_s, stack(parts)))])

    def loads(self, demand: Demand, detours: Detours) -> Routes | None:
        """Return one route that stands for a whole matrix of flows."""
        with suppress(NoWayError):
            if (self._group[demand.ends] >= 0).all():
                local, *far = self._stages(*demand.pairs(), detours)
                latency_s = max(local.latency_s, sum(stage.latency_s for stage in far))
                return unshared(np.array([latency_s]), _merged([local, *far]))
        return None

    def _near(self, a: Ints, b: Ints, detour: float) -> Routes:
        """Route flows that stay in their group."""
        route = partial(self._inside, detour=detour)
        return unshared(*self._each(route, self._link.shape, a, self._place[b]))

    def _far(self, a: Ints, b: Ints, detour: float) -> Routes:
        """Route flows to their group's global links, from group to group, and on to their ends."""
        g, h, count = self._group[a], self._group[b], len(self._link)
        legs = []
        for node, other, outward in (a, h, True), (b, g, False):
            some, taken = classes_of(node * count + other)
            route = partial(self._gateways, detour=detour, outward=outward)
            each_s, links = self._each(route, self._exits.shape, node[some], other[some])
            legs.append((each_s[taken], self._pieces.share(links, len(some))[taken]))
        some, taken = classes_of(g * count + h)
        middles = [self._middle(*ends, detour) for ends in zip(g[some].tolist(), h[some].tolist())]
        middle_s, middle = (np.array(column)[taken] for column in zip(*middles))
        (out_s, out), (down_s, down) = legs
        return Routes(out_s + middle_s + down_s, stack([]), np.column_stack([out, middle, down]))

    def _each(
        self,
        route: Callable[[Floats, Ints], _Stage],
        shape: tuple[int, ...],
        switches: Ints,
        columns: Ints,
    ) -> tuple[Floats, Sparse]:
        """Route one flow of each switch, alone in its group's matrix, for its latency and links."""
        latencies_s, parts, batch = [], [], _CELLS_AT_ONCE // (shape[1] * max(shape[1:])) + 1
        for first in range(0, len(switches), batch):
            some = switches[first : first + batch]
            flows = np.zeros((len(some), *shape[1:]))
            flows[np.arange(len(some)), self._place[some], columns[first : first + batch]] = 1
            (row, link, load), slowest_s, goes_round = route(flows, self._group[some])
            parts.append(Sparse(first + row, link, rounded(load)))
            latencies_s.append(slowest_s * (1 + goes_round))
        return np.concatenate(latencies_s), stack(parts)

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

    def _find_middle(self, g: int, h: int, detour: float) -> tuple[float, int]:
        flows = np.zeros(self._groups.capacity.shape)
        flows[g, h] = 1
        stages = self._crossing(flows, detour)
        return sum(stage.latency_s for stage in stages), self._pieces.share(_merged(stages), 1)[0]

    def _inside(self, flows: Floats, groups: slice | Ints, detour: float = 0.0) -> _Stage:
        """Route flows from switch to switch in each of some groups."""
        flows = flows * ~np.eye(flows.shape[-1], dtype=bool)
        loads, round_ = self._switches.loads(flows, detour, groups)
        loads = loads * self._switches.capacity[groups]
        return self._stage(self._link[groups], loads, round_)

    def _gateways(
        self, flows: Floats, groups: slice | Ints, detour: float, outward: bool
    ) -> _Stage:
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
        stages = [self._stage(self._global[None], loads[None], round_[None])]
        if round_.any():
            through = self._entries @ round_ @ self._exits.swapaxes(1, 2)
            stages.append(self._inside(through, slice(None)))
        return stages

    def _stage(self, links: Ints, loads: Floats, round_: Floats) -> _Stage:
        """The first axis of each array is that of the meshes."""
        used, slowest_s = np.flatnonzero(loads > 0), np.zeros(len(loads))
        mesh, link = used // loads[0].size, links.take(used)
        np.maximum.at(slowest_s, mesh, self._network.latency_s[link])
        goes_round = np.asarray(round_.any(axis=(1, 2)))
        return _Stage(Sparse(mesh, link, loads.take(used)), slowest_s, goes_round)


def _summed(shape: tuple[int, ...], index: tuple[Ints, ...], values: Floats) -> Floats:
    cells = np.bincount(np.ravel_multi_index(index, shape), values, int(np.prod(shape)))
    return cells.reshape(shape).astype(float)


def _merged(stages: list[_Stage]) -> Sparse:
    """Return the stages' loads in one row."""
    row, link, load = stack([stage.loads for stage in stages])
    row, link, load = Sparse(0 * row, link, load).summed()
    return Sparse(row, link, rounded(load))
