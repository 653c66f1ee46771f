"""Shortest paths between many pairs of nodes at once, and how each flow divides among them.

A path's weight is the product of its links' capacities, so a link at a quarter of its rate draws a
quarter of its usual traffic. Under a hash, a link's count of cables stands in for its capacity.
"""

from collections.abc import Iterator

import numpy as np

from topologies.hashing import classes_of, mixed
from topologies.network import Floats, Ints, Mask, Network
from topologies.routing.bulk import Demand, Hashing, route_demand
from topologies.routing.routes import Pieces, Routes, gathered, unshared
from topologies.routing.searches import Drawing, Ends, Ground, search
from topologies.sparse import Sparse, stack


class Paths:
    """Finds routes through the nodes for which `relays` is true, and adds to their `pieces`."""

    def __init__(self, network: Network, capacity: Floats, relays: Mask, pieces: Pieces) -> None:
        weight = capacity / capacity.max(initial=1.0, where=np.isfinite(capacity))
        self._ground = Ground(network, np.minimum(weight, 1.0, out=weight), relays)
        self._pieces, self._splits = pieces, Pieces()  # how flows divide among an end's hops
        # For each two kinds of end: the latency, the source's split, the middle and the target's.
        self._meetings: dict[int, tuple[float, int, int, int]] = {}

    def routes(self, a: Ints, b: Ints, draws: Drawing | None = None) -> Routes:
        """Route from each of `a` to its `b`: over all shortest paths, or over one that is drawn."""
        network, weight, _ = self._ground
        link = network.link_between(a, b)
        is_direct = (link >= 0) & (weight[link] > 0)
        link, far = link[is_direct], np.flatnonzero(~is_direct)
        direct = Sparse(np.arange(len(link)), link, np.ones(len(link)))
        parts = [(np.flatnonzero(is_direct), unshared(network.latency_s[link], direct))]
        if len(far):
            ends = Ends(self._ground, a[far], True), Ends(self._ground, b[far], False)
            found = self._drawn(*ends, (draws[0], draws[1][far])) if draws else self._spread(*ends)
            parts += [(far[pairs], routes) for pairs, routes in found]
        return gathered(len(a), parts)

    def loads(self, demand: Demand, hashing: Hashing | None) -> Routes:
        """Return one route that stands for a whole matrix of flows."""
        routed = route_demand(*self._ground, demand, hashing)
        loads, latency_s = routed or (np.zeros(0), np.nan)
        links = np.flatnonzero(loads)
        return unshared(np.array([latency_s]), Sparse(0 * links, links, loads[links]))

    def _drawn(self, sources: Ends, targets: Ends, draws: Drawing) -> Iterator[tuple[Ints, Routes]]:
        every, link_s = np.arange(len(sources.end)), self._ground.network.latency_s
        for pairs, _, out, middle, down in search(sources, targets, every, draws):
            own = stack([sources.links(out, pairs), middle, targets.links(down, pairs)])
            yield pairs, unshared(np.bincount(own.row, link_s[own.column]).astype(float), own)

    def _spread(self, sources: Ends, targets: Ends) -> Iterator[tuple[Ints, Routes]]:
        """All but the first and last hop is found once for each two kinds of end, such as pods."""
        meetings, kinds = self._meetings, mixed(sources.kind) + targets.kind
        examples, meeting = classes_of(kinds)
        keys = kinds[examples].tolist()
        if len(new := examples[[key not in meetings for key in keys]]):
            for pairs, each_s, *parts in search(sources, targets, new, None):
                stores = self._splits, self._pieces, self._splits
                numbers = (to.share(part, len(pairs)).tolist() for to, part in zip(stores, parts))
                meetings.update(zip(kinds[pairs].tolist(), zip(each_s.tolist(), *numbers)))
        table = np.array([meetings.get(key, (np.nan, -1, -1, -1)) for key in keys])[meeting]
        out, middle, down = table[:, 1:].astype(np.int64).T
        taken = np.column_stack([self._hops(sources, out), middle, self._hops(targets, down)])
        yield np.arange(len(taken)), Routes(table[:, 0], stack([]), taken)

    def _hops(self, ends: Ends, split: Ints) -> Ints:
        """Return the piece that each pair takes at one end, given how it divides there."""
        pairs, row_of = classes_of(ends.end * (self._splits.count + 1) + split)
        uses = Sparse(np.arange(len(pairs)), split[pairs], np.ones(len(pairs)))
        links = ends.links(uses.times(self._splits.matrix), pairs)
        return self._pieces.share(links, len(pairs))[row_of]
