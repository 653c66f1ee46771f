"""Shortest paths between many pairs of nodes at once, and how each flow divides among them.

A path's weight is the product of its links' capacities, so a link at a quarter of its rate draws a
quarter of its usual traffic. Under a hash, a link's count of cables stands in for its capacity.

Nodes with the same neighbours, such as a pod's leaves, share their search. Everything between the
first and the last hop is then found once for each pair of pods.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from topologies.hashing import classes_of, hashed, sums
from topologies.network import Floats, Ints, Mask, Network
from topologies.routing.bulk import Demand, Hashing, route_demand
from topologies.routing.routes import Draws, Routes, gathered, in_pieces, unshared
from topologies.sparse import Sparse, ranges, stack

_MEETINGS_AT_ONCE = 512  # bounds the memory of long searches, as on a torus


class _Choices(NamedTuple):
    """Some groups of options, each with a weight."""

    first: Ints  # by group, and one more
    weight: Floats
    total: Floats  # by group

    @classmethod
    def of(cls, group: Ints, weight: Floats, groups: int) -> "_Choices":
        """The options must be in the order of their groups."""
        return cls(_firsts(group, groups), weight, np.bincount(group, weight, groups).astype(float))

    def divide(self, flows: Sparse, draws: tuple[Draws, Ints] | None) -> Sparse:
        """Turn flows by groups into flows by options: all of them, or one that is drawn."""
        row, group, share = flows
        first = self.first[group]
        counts = self.first[group + 1] - first
        if draws:
            free, shares = counts > 1, self.weight / self.total.repeat(np.diff(self.first))
            first[free] = draws[0].pick(draws[1][row[free]], first[free], counts[free], shares)
            return Sparse(row, first, share)
        option = ranges(first, counts)
        parts = self.weight[option] * (share / self.total[group]).repeat(counts)
        parts[(counts == 1).repeat(counts)] = share[counts == 1]
        return Sparse(row.repeat(counts), option, parts)


class _Layer(NamedTuple):
    """The nodes at one distance in each of some searches, and the steps that lead to each."""

    search: Ints
    node: Ints
    latency_s: Floats  # of the slowest of the paths to it
    steps: _Choices  # whose totals are the weights of those paths
    link: Ints  # by step
    earlier: Ints  # by step: a place in the layer before


class Paths:
    """Finds routes by searching from both ends, through the nodes for which `relays` is true."""

    def __init__(self, network: Network, capacity: Floats, relays: Mask) -> None:
        widest = capacity.max(initial=1.0, where=np.isfinite(capacity))
        self.network, self.relays = network, relays
        self.weight = np.minimum(capacity / widest, 1.0)

    def routes(self, a: Ints, b: Ints, draws: tuple[Draws, Ints] | None = None) -> Routes:
        """Route a flow from each of `a` to its `b`.

        It spreads over all shortest paths, or takes one by its stream of the `draws`.
        """
        return gathered(len(a), self._routes(a, b, draws))

    def loads(self, demand: Demand, hashing: Hashing | None) -> Routes:
        """Return one route that stands for a whole matrix of flows."""
        routed = route_demand(self.network, self.weight, self.relays, demand, hashing)
        loads, latency_s = routed or (np.zeros(0), np.nan)
        links = np.flatnonzero(loads)
        return unshared(np.array([latency_s]), Sparse(0 * links, links, loads[links]))

    def steps(self, nodes: Ints, outward: bool) -> tuple[Ints, Ints, Ints]:
        """Return the live links out of or into these nodes that have a relay at their other end.

        Each comes as its node's place in `nodes`, the link, and the relay.
        """
        place, link = self.network.links_from(nodes)
        other = self.network.target[link]
        link = link if outward else self.network.back[link]
        kept = np.flatnonzero(self.relays[other] & (self.weight[link] > 0))
        return place[kept], link[kept], other[kept]

    def _routes(
        self, a: Ints, b: Ints, draws: tuple[Draws, Ints] | None
    ) -> Iterator[tuple[Ints, Routes]]:
        network = self.network
        link = network.link_between(a, b)
        is_direct = (link >= 0) & (self.weight[link] > 0)
        link, own = link[is_direct], np.arange(np.count_nonzero(is_direct))
        direct = unshared(network.latency_s[link], Sparse(own, link, np.ones(len(link))))
        yield np.flatnonzero(is_direct), direct
        if not len(far := np.flatnonzero(~is_direct)):
            return
        sources, targets = _Ends(self, a[far], True), _Ends(self, b[far], False)
        kinds = sources.search * len(far) + targets.search
        order = np.argsort(kinds, kind="stable")
        firsts = np.flatnonzero(np.diff(kinds[order], prepend=-1))
        for some in np.split(order, firsts[_MEETINGS_AT_ONCE::_MEETINGS_AT_ONCE]):
            ends = _Search(sources, some), _Search(targets, some)
            for met, routes in _meet(*ends, draws and (draws[0], draws[1][far[some]])):
                yield far[some[met]], routes


class _Ends:
    """The sources, or the targets, of some pairs. Those with like first hops share a search."""

    def __init__(self, paths: Paths, nodes: Ints, outward: bool) -> None:
        self.paths, self.outward = paths, outward
        firsts, self.end = classes_of(nodes)
        end, self.link, self.relay = paths.steps(nodes[firsts], outward)
        self.first = _firsts(end, len(firsts))
        hop = np.arange(len(end)) - self.first[end]
        hops = hashed(hop, self.relay, paths.weight[self.link], paths.network.latency_s[self.link])
        examples, search = classes_of(sums(end, hops, len(firsts)))
        self.search = examples[search[self.end]]  # by pair: the first end that is like its own


class _Search:
    """Breadth-first searches from one end of some pairs, as deep as they have been needed."""

    def __init__(self, ends: _Ends, pairs: Ints) -> None:
        self.paths, self._ends, self.end = ends.paths, ends, ends.end[pairs]
        firsts, self.of_pair = classes_of(ends.search[pairs])
        self.count, examples = len(firsts), ends.search[pairs[firsts]]
        counts = ends.first[examples + 1] - ends.first[examples]
        hop, search = ranges(ends.first[examples], counts), np.arange(self.count).repeat(counts)
        link, each = ends.link[hop], np.arange(len(hop))
        steps = _Choices.of(each, self.paths.weight[link], len(hop))
        latency_s = self.paths.network.latency_s[link]
        self.layers = [_Layer(search, ends.relay[hop], latency_s, steps, link, each)]

    def slots(self, search: Ints, node: Ints) -> Ints:
        """Return a number for each node in its search."""
        return search * len(self.paths.relays) + node

    def deepen(self, wanted: Ints) -> None:
        """Add a layer to these searches."""
        last, network, outward = self.layers[-1], self.paths.network, self._ends.outward
        places = np.flatnonzero(np.isin(last.search, wanted))
        place, link, node = self.paths.steps(last.node[places], outward)
        earlier = places[place]
        seen = np.concatenate([self.slots(each.search, each.node) for each in self.layers])
        firsts, later = classes_of(np.append(seen, self.slots(last.search[earlier], node)))
        firsts, later = firsts[len(seen) :] - len(seen), later[len(seen) :] - len(seen)
        new = np.flatnonzero(later >= 0)
        # A node's steps are in the order of its own links, which a hash's draw depends on.
        own = network.back[link[new]] if outward else link[new]
        new = new[np.argsort(later[new] * len(network.source) + own, kind="stable")]
        search, node = last.search[earlier[firsts]], node[firsts]
        earlier, link, later = earlier[new], link[new], later[new]
        latency_s = np.zeros(len(node))
        np.maximum.at(latency_s, later, last.latency_s[earlier] + network.latency_s[link])
        steps = _Choices.of(later, last.steps.total[earlier] * self.paths.weight[link], len(node))
        self.layers.append(_Layer(search, node, latency_s, steps, link, earlier))

    def retrace(self, flows: Sparse, draws: tuple[Draws, Ints] | None) -> tuple[Sparse, Sparse]:
        """Follow flows from the last layer back. Return them by links, and by the first layer."""
        crossed = []
        for layer in self.layers[:0:-1]:
            row, step, share = layer.steps.divide(flows, draws)
            crossed.append(Sparse(row, layer.link[step], share))
            flows = Sparse(row, layer.earlier[step], share)
            flows = flows if draws else flows.summed()
        return stack(crossed), flows

    def hops(self, flows: Sparse, pairs: Ints, rows: Ints) -> Sparse:
        """Return each pair's first hops, given its row of the flows by the first layer."""
        first = _firsts(flows.row, int(rows.max()) + 1)
        counts = first[rows + 1] - first[rows]
        _, place, share = flows.where(ranges(first[rows], counts))
        own = self._ends.first[self.end[pairs]]
        shift = own - _firsts(self.layers[0].search, self.count)[self.of_pair[pairs]]
        link = self._ends.link[place + shift.repeat(counts)]
        return Sparse(np.arange(len(pairs)).repeat(counts), link, share)


def _meet(
    near: _Search, far: _Search, draws: tuple[Draws, Ints] | None
) -> Iterator[tuple[Ints, Routes]]:
    """Deepen the two searches in turn, and yield the pairs that meet at each depth."""
    examples, meeting = classes_of(near.of_pair * far.count + far.of_pair)
    a, b, waiting = near.of_pair[examples], far.of_pair[examples], np.arange(len(examples))
    while len(waiting):
        out, back = near.layers[-1], far.layers[-1]
        first = _firsts(out.search, near.count)
        counts = np.diff(first)[a[waiting]]
        row, here = waiting.repeat(counts), ranges(first[a[waiting]], counts)
        slots = far.slots(back.search, back.node), far.slots(b[row], out.node[here])
        there = classes_of(np.concatenate(slots))[1][len(back.node) :]
        row, here, there = (each[there < len(back.node)] for each in (row, here, there))
        has_met = np.bincount(row, minlength=len(a)) > 0
        if len(pairs := np.flatnonzero(has_met[meeting])):
            middle = _Choices.of(row, out.steps.total[here] * back.steps.total[there], len(a))
            latency_s = np.zeros(len(a))
            np.maximum.at(latency_s, row, out.latency_s[here] + back.latency_s[there])
            sides, met = ((near, here), (far, there)), meeting[pairs]
            if draws:
                yield pairs, _drawn(sides, middle, pairs, met, (draws[0], draws[1][pairs]))
            else:
                yield pairs, _spread(sides, middle, pairs, met, latency_s[met])
        waiting = waiting[~has_met[waiting] & (counts > 0) & np.isin(b[waiting], back.search)]
        if len(waiting):
            side, searches = (near, a) if len(near.layers) <= len(far.layers) else (far, b)
            side.deepen(searches[waiting])


_Sides = tuple[tuple[_Search, Ints], ...]  # each end's search, and the middle's places in it


def _spread(sides: _Sides, middle: _Choices, pairs: Ints, met: Ints, latency_s: Floats) -> Routes:
    """Route over all the paths. Pairs share their meeting's middle, and their end's hops."""
    examples, row_of = classes_of(met)
    rows = np.arange(len(examples))
    row, option, share = middle.divide(Sparse(rows, met[examples], np.ones(len(rows))), None)
    crossed, hops = [], []
    for search, places in sides:
        links, flows = search.retrace(Sparse(row, places[option], share), None)
        # Meetings that divide a flow alike at one end give it the same hops.
        alike = classes_of(sums(flows.row, hashed(flows.column, flows.value), len(rows)))[1]
        some, taken = classes_of(search.end[pairs] * len(rows) + alike[row_of])
        crossed.append(links)
        hops.append((taken, search.hops(flows, pairs[some], row_of[some])))
    return in_pieces(latency_s, [hops[0], (row_of, stack(crossed)), hops[1]])


def _drawn(
    sides: _Sides, middle: _Choices, pairs: Ints, met: Ints, draws: tuple[Draws, Ints]
) -> Routes:
    """Route each pair over one path."""
    rows, parts = np.arange(len(pairs)), []
    _, option, share = middle.divide(Sparse(rows, met, np.ones(len(rows))), draws)
    for search, places in sides:
        links, flows = search.retrace(Sparse(rows, places[option], share), draws)
        parts += [links, search.hops(flows, pairs, rows)]
    own = stack(parts)
    latency_s = np.bincount(own.row, search.paths.network.latency_s[own.column]).astype(float)
    return unshared(latency_s, own)


def _firsts(group: Ints, groups: int) -> Ints:
    """Return where each group starts among items sorted by group, and where the last one ends."""
    return np.append(0, np.bincount(group, minlength=groups).cumsum())
