"""Shortest paths between two nodes, and how a flow divides among them.

A path weighs the product of its links' capacities. A link of twice the capacity thus counts as two
cables, and a link at a quarter of its rate draws a quarter of its usual traffic.
"""

from collections.abc import Callable
from functools import cached_property
from random import Random

import numpy as np
from numpy.typing import NDArray

from topologies.network import Floats, Network
from topologies.spreading import Demand, Hashing, spread

Layer = dict[int, float]  # nodes at one distance from an end -> the weight of the paths to them
Steps = list[tuple[int, int, float]]  # (neighbour, link, weight)


class Paths:
    """Searches from both ends at once, through the nodes for which `relays` is true."""

    def __init__(self, network: Network, capacity: Floats, relays: Callable[[int], bool]) -> None:
        widest = capacity[np.isfinite(capacity)].max(initial=1.0)
        self._weight: list[float] = np.minimum(capacity / widest, 1.0).tolist()
        self._network, self._out = network, network.out
        self._relays = relays
        self._steps: dict[tuple[int, bool], Steps] = {}
        self._cones: dict[tuple[int, bool], list[Layer]] = {}

    def shares(self, a: int, b: int, pick: Random | None = None) -> dict[int, float] | None:
        """Each link's share of a flow from `a` to `b`, or None if there is no way.

        The flow spreads over all shortest paths, or takes the one that `pick` draws.
        """
        direct = self._out[a].get(b)
        if direct is not None and self._weight[direct]:
            return {direct: 1.0}
        ahead = behind = 1
        while True:
            near, far = self._layer(a, True, ahead), self._layer(b, False, behind)
            if not near or not far:
                return None
            middle = {node: weight * far[node] for node, weight in near.items() if node in far}
            if middle:
                break
            ahead, behind = (ahead + 1, behind) if ahead <= behind else (ahead, behind + 1)
        middle = _divide(middle, 1.0, pick)
        return self._retrace(a, True, ahead, middle, pick) | self._retrace(
            b, False, behind, middle, pick
        )

    def loads(self, demand: Demand, hashing: Hashing | None) -> dict[int, float] | None:
        """The flows on each link, for many pairs at once."""
        loads = spread(self._network, *self._arrays, demand, hashing)
        if loads is None:
            return None
        links = np.flatnonzero(loads)
        return dict(zip(links.tolist(), loads[links].tolist()))

    @cached_property
    def _arrays(self) -> tuple[Floats, NDArray[np.bool_]]:
        return np.array(self._weight), np.array([self._relays(n) for n in range(len(self._out))])

    def _link(self, node: int, other: int, outward: bool) -> int:
        return self._out[node][other] if outward else self._out[other][node]

    def _onward(self, node: int, outward: bool) -> Steps:
        if (node, outward) not in self._steps:
            links = [(n, self._link(node, n, outward)) for n in self._out[node] if self._relays(n)]
            self._steps[node, outward] = [
                (other, link, self._weight[link]) for other, link in links if self._weight[link]
            ]
        return self._steps[node, outward]

    def _layer(self, end: int, outward: bool, distance: int) -> Layer:
        cone = self._cones.setdefault((end, outward), [{end: 1.0}])
        while len(cone) <= distance:
            seen = set().union(*cone)
            layer: Layer = {}
            for node, weight in cone[-1].items():
                for other, _, step in self._onward(node, outward):
                    if other not in seen:
                        layer[other] = layer.get(other, 0.0) + weight * step
            cone.append(layer)
        return cone[distance]

    def _retrace(
        self, end: int, outward: bool, distance: int, arriving: Layer, pick: Random | None
    ) -> dict[int, float]:
        """Follow the shares that reach the middle back to one end."""
        cone = self._cones[end, outward]
        shares = {}
        for earlier in reversed(cone[1:distance]):
            passing: Layer = {}
            for node, share in arriving.items():
                ways = {
                    other: earlier[other] * step
                    for other, _, step in self._onward(node, not outward)
                    if other in earlier
                }
                for other, part in _divide(ways, share, pick).items():
                    shares[self._link(other, node, outward)] = part
                    passing[other] = passing.get(other, 0.0) + part
            arriving = passing
        for node, share in arriving.items():
            shares[self._link(end, node, outward)] = share
        return shares


def _divide(weights: Layer, share: float, pick: Random | None) -> Layer:
    if len(weights) == 1:
        return dict.fromkeys(weights, share)
    if pick:
        return {pick.choices(list(weights), list(weights.values()))[0]: share}
    scale = share / sum(weights.values())
    return {node: weight * scale for node, weight in weights.items()}
