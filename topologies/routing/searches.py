"""Breadth-first searches from both ends of many pairs of nodes at once, until they meet.

Nodes with the same neighbours, such as a pod's leaves, share their search.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from topologies.hashing import classes_of, hashed, sums
from topologies.network import Floats, Ints, Mask, Network
from topologies.routing.routes import Draws
from topologies.sparse import Sparse, ranges, stack

Drawing = tuple[Draws, Ints]  # and the stream of each pair

_MEETINGS_AT_ONCE = 512  # bounds the memory of long searches, as on a torus


class Ground(NamedTuple):
    """What a search may cross: links that have a weight, and nodes that pass traffic on."""

    network: Network
    weight: Floats
    relays: Mask

    def steps(self, nodes: Ints, outward: bool) -> tuple[Ints, Ints, Ints]:
        """Return the live links out of or into these nodes that have a relay at their other end.

        Each comes as its node's place in `nodes`, the link, and the relay.
        """
        place, link = self.network.links_from(nodes)
        other = self.network.target[link]
        link = link if outward else self.network.back[link]
        kept = np.flatnonzero(self.relays[other] & (self.weight[link] > 0))
        return place[kept], link[kept], other[kept]


class Ends:
    """The sources, or the targets, of some pairs, with each one's hops to its relays."""

    def __init__(self, ground: Ground, nodes: Ints, outward: bool) -> None:
        self.ground, self.outward = ground, outward
        firsts, self.end = classes_of(nodes)  # each pair's, among the distinct ones
        end, self.link, self.relay = ground.steps(nodes[firsts], outward)
        self.first = _firsts(end, len(firsts))
        hop, latency_s = np.arange(len(end)) - self.first[end], ground.network.latency_s[self.link]
        hops = hashed(hop, self.relay, ground.weight[self.link], latency_s)
        self.kind = sums(end, hops, len(firsts))[self.end]  # by pair; like ends have one kind

    def links(self, hops: Sparse, pairs: Ints) -> Sparse:
        """Turn a row of hops for each of these pairs into its end's own links."""
        return hops._replace(column=self.link[self.first[self.end[pairs]][hops.row] + hops.column])


class Found(NamedTuple):
    """The paths of some pairs, with a row of each matrix for each pair."""

    pairs: Ints
    latency_s: Floats  # of the slowest shortest path
    out: Sparse  # by the source's hops
    middle: Sparse  # by links
    down: Sparse  # by the target's hops


def search(sources: Ends, targets: Ends, pairs: Ints, draws: Drawing | None) -> Iterator[Found]:
    """Find the paths of these pairs, some at a time. Those that have none are left out."""
    kinds = classes_of(sources.kind[pairs])[1] * len(pairs) + classes_of(targets.kind[pairs])[1]
    order = np.argsort(kinds, kind="stable")
    firsts = np.flatnonzero(np.diff(kinds[order], prepend=-1))
    for some in np.split(pairs[order], firsts[_MEETINGS_AT_ONCE::_MEETINGS_AT_ONCE]):
        yield from _meet(_Search(sources, some), _Search(targets, some), some, draws)


class _Choices(NamedTuple):
    """Some groups of options, each with a weight."""

    first: Ints  # by group, and one more
    weight: Floats
    total: Floats  # by group

    @classmethod
    def of(cls, group: Ints, weight: Floats, groups: int) -> "_Choices":
        """The options must be in the order of their groups."""
        return cls(_firsts(group, groups), weight, np.bincount(group, weight, groups).astype(float))

    def divide(self, flows: Sparse, draws: Drawing | None) -> Sparse:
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


class _Search:
    """Breadth-first searches from one end of some pairs, as deep as they have been needed."""

    def __init__(self, ends: Ends, pairs: Ints) -> None:
        self.ground, self._outward = ends.ground, ends.outward
        firsts, self.of_pair = classes_of(ends.kind[pairs])
        self.count, examples = len(firsts), ends.end[pairs[firsts]]
        counts = ends.first[examples + 1] - ends.first[examples]
        hop, search = ranges(ends.first[examples], counts), np.arange(self.count).repeat(counts)
        link, each = ends.link[hop], np.arange(len(hop))
        steps = _Choices.of(each, self.ground.weight[link], len(hop))
        latency_s = self.ground.network.latency_s[link]
        self.layers = [_Layer(search, ends.relay[hop], latency_s, steps, link, each)]
        self._hop = hop - ends.first[examples][search]  # of each node of the first layer

    def slots(self, search: Ints, node: Ints) -> Ints:
        """Return a number for each node in its search."""
        return search * len(self.ground.relays) + node

    def deepen(self, wanted: Ints) -> None:
        """Add a layer to these searches."""
        last, network, outward = self.layers[-1], self.ground.network, self._outward
        places = np.flatnonzero(np.isin(last.search, wanted))
        place, link, node = self.ground.steps(last.node[places], outward)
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
        steps = _Choices.of(later, last.steps.total[earlier] * self.ground.weight[link], len(node))
        self.layers.append(_Layer(search, node, latency_s, steps, link, earlier))

    def retrace(self, flows: Sparse, draws: Drawing | None) -> tuple[Sparse, Sparse]:
        """Follow flows from the last layer back. Return them by links, and by the end's hops."""
        crossed = []
        for layer in self.layers[:0:-1]:
            row, step, share = layer.steps.divide(flows, draws)
            crossed.append(Sparse(row, layer.link[step], share))
            flows = Sparse(row, layer.earlier[step], share)
            flows = flows if draws else flows.summed()
        return stack(crossed), flows._replace(column=self._hop[flows.column])


def _meet(near: _Search, far: _Search, pairs: Ints, draws: Drawing | None) -> Iterator[Found]:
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
        if len(met := np.flatnonzero(has_met[meeting])):
            middle = _Choices.of(row, out.steps.total[here] * back.steps.total[there], len(a))
            latency_s = np.zeros(len(a))
            np.maximum.at(latency_s, row, out.latency_s[here] + back.latency_s[there])
            streams = (draws[0], draws[1][pairs[met]]) if draws else None
            flows = Sparse(np.arange(len(met)), meeting[met], np.ones(len(met)))
            flow, option, share = middle.divide(flows, streams)
            ahead, first_hops = near.retrace(Sparse(flow, here[option], share), streams)
            behind, last_hops = far.retrace(Sparse(flow, there[option], share), streams)
            links = stack([ahead, behind])
            yield Found(pairs[met], latency_s[meeting[met]], first_hops, links, last_hops)
        waiting = waiting[~has_met[waiting] & (counts > 0) & np.isin(b[waiting], back.search)]
        if len(waiting):
            side, searches = (near, a) if len(near.layers) <= len(far.layers) else (far, b)
            side.deepen(searches[waiting])


def _firsts(group: Ints, groups: int) -> Ints:
    """Return where each group starts among items sorted by group, and where the last one ends."""
    return np.append(0, np.bincount(group, minlength=groups).cumsum())
