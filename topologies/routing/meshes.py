"""Finds the groups of a dragonfly in a graph, and divides flows within a mesh.

A dragonfly is a mesh twice over: of the switches in each group, and of the groups.
"""

import numpy as np

from topologies.fabrics.dragonfly import GLOBAL, LOCAL
from topologies.network import Floats, Ints, Network, components

_MOST_CELLS = 20_000_000  # of the matrices that hold a dragonfly


def switch_groups(network: Network) -> list[list[int]]:
    """Return the switches of each group, or nothing if the graph is not a dragonfly.

    The tiers `local` and `global` say where groups end. Without them, the wiring must show it.
    """
    is_switch = network.kinds == "switch"
    links = np.flatnonzero(is_switch[network.source] & is_switch[network.target])
    ends = np.column_stack([network.source[links], network.target[links]])
    if {LOCAL, GLOBAL}.isdisjoint(network.tier_names):
        has_hosts = np.isin(ends, network.source[~is_switch[network.target]])
        groups = _cliques(ends.tolist()) if len(ends) and has_hosts.all() else []
    else:
        inside = network.in_tiers(LOCAL, "leaf-spine")[links]
        inside = inside if inside.any() else ~network.in_tiers(GLOBAL)[links]
        groups = _parts(ends[network.in_tiers(LOCAL, GLOBAL)[links]], ends[inside])
    count, size = len(groups), max(map(len, groups), default=0)
    return groups if count * size * (count + size) <= _MOST_CELLS else []


def _cliques(links: list[list[int]]) -> list[list[int]]:
    """Find full meshes of one size, three or more, of which each is joined to all the others."""
    near: dict[int, set[int]] = {}
    for a, b in links:
        near.setdefault(a, set()).add(b)
    shared = np.array([len(near[a] & near[b]) for a, b in links])
    groups = _parts(np.array(list(near)), np.array(links)[2 * shared > shared.max()])
    group_of = {node: number for number, group in enumerate(groups) for node in group}
    meshed = all(near[a].issuperset(set(group) - {a}) for group in groups for a in group)
    joined = len({(group_of[a], group_of[b]) for a, b in links}) == len(groups) ** 2
    return groups if meshed and joined and len(set(map(len, groups))) == 1 else []


def _parts(nodes: Ints, links: Ints) -> list[list[int]]:
    """Return the connected parts in which these nodes lie."""
    least = components(max(nodes.max(initial=0), links.max(initial=0)) + 1, *links.T)
    parts: dict[int, list[int]] = {}
    for node in np.flatnonzero(np.isin(least, least[nodes])).tolist():
        parts.setdefault(least[node], []).append(node)
    return list(parts.values())


class NoWayError(Exception):
    """Two members of a mesh are more than two hops apart."""


class Mesh:
    """Members that reach each other directly or through one other. Leading axes stack meshes.

    A path through a third member is weighted by the product of its two capacities.
    """

    def __init__(self, capacity: Floats, healthy: Floats) -> None:
        self.capacity = capacity
        self._round = capacity @ capacity
        self.reaches = capacity + self._round > 0
        self._health = np.minimum(_over(capacity, healthy), 1)

    def divide(
        self,
        flows: Floats,
        detour: float,
        at: slice | Ints | tuple[slice | Ints, ...] = slice(None),
    ) -> tuple[Floats, Floats]:
        """Return the flows that go directly, and those that go round, each per unit of weight.

        A share `detour` goes round where it can, and so does what a slowed link has lost.
        `flows` is the part `at` of the matrix of members by members, or broadcasts against it.
        """
        capacity, round_ = self.capacity[at], self._round[at]
        if (flows * ~self.reaches[at]).any():
            raise NoWayError
        direct = np.where(round_ > 0, (1 - detour) * self._health[at], 1)
        return flows * _over(direct, capacity), flows * _over(1 - direct, round_)

    def loads(
        self, flows: Floats, detour: float, at: slice | Ints = slice(None)
    ) -> tuple[Floats, Floats]:
        """Return the load per unit of capacity between each two members, and what went round."""
        direct, round_ = self.divide(flows, detour, at)
        if not round_.any():
            return direct, round_
        back = self.capacity[at].swapaxes(-1, -2)
        return direct + round_ @ back + back @ round_, round_


def _over(a: Floats, b: Floats) -> Floats:
    return np.asarray(np.divide(a, b, out=np.zeros(b.shape), where=b > 0))
