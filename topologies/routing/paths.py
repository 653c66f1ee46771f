"""Shortest paths between two nodes, and how a flow divides among them.

A path's weight is the product of its links' capacities, so a link at a quarter of its rate draws a
quarter of its usual traffic. Under a hash, a link's count of cables stands in for its capacity.

Nodes with the same neighbours, such as a pod's leaves, share their search. Everything between the
first and the last hop, the *shared path*, is then found once for each pair of pods.
"""

from dataclasses import dataclass
from random import Random
from typing import NamedTuple

import numpy as np

from topologies.network import Floats, Mask, Network
from topologies.routing.bulk import Demand, Hashing, route_demand

Layer = dict[int, float]  # nodes at one distance from an end -> the weight of the paths to them
Shares = dict[int, float]  # link -> its share of a flow


@dataclass(eq=False)
class _Search:
    """A breadth-first search from one end: its layers, as far as they have been needed."""

    outward: bool  # of a source, or else of a target
    layers: list[Layer]
    latency_s: dict[int, float]  # of the slowest of the paths to each node


@dataclass(eq=False)
class SharedPath:
    """The middle of a route, without its first and last hop. Many pairs of nodes may use it."""

    shares: Shares
    entries: Layer  # the flow's share at each neighbour of the source
    exits: Layer  # and of the target


class Route(NamedTuple):
    """Each link's share of a flow between two nodes."""

    own: Shares
    latency_s: float  # of the slowest path that it takes
    shared_path: SharedPath | None = None  # the rest, which other pairs of nodes may take too

    def whole(self) -> Shares:
        return self.own | self.shared_path.shares if self.shared_path else self.own


class _Meeting(NamedTuple):
    """Where the searches from two ends meet."""

    ahead: int  # the depth of the source's search
    behind: int
    middle: Layer  # the weight of the paths at each node
    latency_s: float


class Paths:
    """Finds routes by searching from both ends, through the nodes for which `relays` is true."""

    def __init__(self, network: Network, capacity: Floats, relays: Mask) -> None:
        widest = capacity[np.isfinite(capacity)].max(initial=1.0)
        self._weights = np.minimum(capacity / widest, 1.0)
        self._weight = self._weights.data
        self._network, self._out = network, network.out
        self._relays = relays
        self._latency_s: memoryview[float] = network.latency_s.data.cast("B").cast("d")
        self._steps: dict[tuple[int, bool], Layer] = {}
        self._searches: dict[tuple[int, bool], _Search] = {}
        self._alike: dict[object, _Search] = {}
        self._meetings: dict[tuple[_Search, _Search], _Meeting | None] = {}
        self._shared_paths: dict[tuple[_Search, _Search], SharedPath] = {}

    def route(self, a: int, b: int, pick: Random | None = None) -> Route | None:
        """Each link's share of a flow from `a` to `b`, or None if there is no way.

        The flow spreads over all shortest paths, or takes the one that `pick` draws.
        """
        direct = self._out[a].get(b)
        if direct is not None and self._weight[direct]:
            return Route({direct: 1.0}, self._latency_s[direct])
        near, far = pair = self._search_from(a, True), self._search_from(b, False)
        if pair not in self._meetings:
            self._meetings[pair] = self._meet(near, far)
        if not (meeting := self._meetings[pair]):
            return None
        if pick or not (shared_path := self._shared_paths.get(pair)):
            ahead, behind, middle, _ = meeting
            middle = _divide(middle, 1.0, pick)
            shares: Shares = {}
            entries = self._retrace(near, ahead, middle, pick, shares)
            shared_path = SharedPath(
                shares, entries, self._retrace(far, behind, middle, pick, shares)
            )
        own = {self._out[a][node]: share for node, share in shared_path.entries.items()}
        own |= {self._out[node][b]: share for node, share in shared_path.exits.items()}
        if pick:
            own |= shared_path.shares
            return Route(own, sum(self._latency_s[link] for link in own))
        if not shared_path.shares:
            return Route(own, meeting.latency_s)
        return Route(own, meeting.latency_s, self._shared_paths.setdefault(pair, shared_path))

    def loads(self, demand: Demand, hashing: Hashing | None) -> Route | None:
        """The flows on each link, for many pairs at once."""
        if not (
            routed := route_demand(self._network, self._weights, self._relays, demand, hashing)
        ):
            return None
        loads, latency_s = routed
        links = np.flatnonzero(loads)
        return Route(dict(zip(links.tolist(), loads[links].tolist())), latency_s)

    def _link(self, node: int, other: int, outward: bool) -> int:
        return self._out[node][other] if outward else self._out[other][node]

    def _relay_neighbours(self, node: int, outward: bool) -> Layer:
        if (node, outward) not in self._steps:
            self._steps[node, outward] = {
                other: weight
                for other in self._out[node]
                if self._relays[other]
                and (weight := self._weight[self._link(node, other, outward)])
            }
        return self._steps[node, outward]

    def _search_from(self, end: int, outward: bool) -> _Search:
        if (end, outward) not in self._searches:
            first = self._relay_neighbours(end, outward)
            first_s = {node: self._latency_s[self._link(end, node, outward)] for node in first}
            self._searches[end, outward] = self._alike.setdefault(
                (outward, *first.items(), *first_s.values()), _Search(outward, [first], first_s)
            )
        return self._searches[end, outward]

    def _layer(self, search: _Search, depth: int) -> Layer:
        while len(search.layers) <= depth:
            seen = set().union(*search.layers)
            layer: Layer = {}
            known_s = search.latency_s
            for node, weight in search.layers[-1].items():
                for other, step in self._relay_neighbours(node, search.outward).items():
                    if other not in seen:
                        layer[other] = layer.get(other, 0.0) + weight * step
                        hop_s = self._latency_s[self._link(node, other, search.outward)]
                        known_s[other] = max(known_s.get(other, 0.0), known_s[node] + hop_s)
            search.layers.append(layer)
        return search.layers[depth]

    def _meet(self, near: _Search, far: _Search) -> _Meeting | None:
        ahead = behind = 0
        while (out := self._layer(near, ahead)) and (back := self._layer(far, behind)):
            if middle := {
                node: weight * back[node] for node, weight in out.items() if node in back
            }:
                latency_s = max(near.latency_s[node] + far.latency_s[node] for node in middle)
                return _Meeting(ahead, behind, middle, latency_s)
            ahead, behind = (ahead + 1, behind) if ahead <= behind else (ahead, behind + 1)
        return None

    def _retrace(
        self, search: _Search, depth: int, arriving: Layer, pick: Random | None, shares: Shares
    ) -> Layer:
        """Follow the shares that reach the middle back to the first layer, noting their links."""
        for earlier in reversed(search.layers[:depth]):
            passing: Layer = {}
            for node, ways in self._predecessors(earlier, arriving, search.outward).items():
                for other, part in _divide(ways, arriving[node], pick).items():
                    shares[self._link(other, node, search.outward)] = part
                    passing[other] = passing.get(other, 0.0) + part
            arriving = passing
        return arriving

    def _predecessors(self, earlier: Layer, later: Layer, outward: bool) -> dict[int, Layer]:
        """The weights by which each later node is reached, looked up from the smaller layer."""
        if len(later) <= len(earlier):
            return {
                node: {
                    other: earlier[other] * step
                    for other, step in self._relay_neighbours(node, not outward).items()
                    if other in earlier
                }
                for node in later
            }
        ways: dict[int, Layer] = {node: {} for node in later}
        for other, weight in earlier.items():
            for node, step in self._relay_neighbours(other, outward).items():
                if node in ways:
                    ways[node][other] = weight * step
        return ways


def _divide(weights: Layer, share: float, pick: Random | None) -> Layer:
    if len(weights) == 1:
        return dict.fromkeys(weights, share)
    if pick:
        return {pick.choices(list(weights), list(weights.values()))[0]: share}
    scale = share / sum(weights.values())
    return {node: weight * scale for node, weight in weights.items()}
