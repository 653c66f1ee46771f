"""Routes a whole matrix of flows at once, where a search for each pair would take too long.

It gives the shares that `paths` would. All the flows to one node are followed together, a batch of
such nodes at a time, so the work grows with ends × links and not with pairs × paths.
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from topologies.network import Floats, Ints, Network, TooLargeError
from topologies.sparse import ranges

MAX_ENDS = 4096
_MAX_STEPS = 200_000_000  # ends × links
_STEPS_AT_ONCE = 1_000_000


@dataclass(frozen=True, eq=False)
class Demand:
    """A traffic matrix between some nodes of the graph."""

    ends: Ints  # nodes
    flows: Floats  # to each end (a row) from each end

    def pairs(self) -> tuple[Ints, Ints, Floats]:
        """Return the source, the target and the flows of each pair that has any."""
        target, source = np.nonzero(self.flows)
        return self.ends[source], self.ends[target], self.flows[target, source]


@dataclass(frozen=True)
class Hashing:
    """The settings of ECMP. In bulk, flows divide at random with the variance of hashing."""

    seed: int
    queue_pairs: int


def route_demand(
    network: Network,
    weight: Floats,
    relays: NDArray[np.bool_],
    demand: Demand,
    hashing: Hashing | None = None,
) -> tuple[Floats, float] | None:
    """Return the flows that a traffic matrix puts on each link, and its slowest path's latency.

    Return None if some flows have no route.
    """
    usable = relays.copy()
    usable[demand.ends] = True
    links = np.flatnonzero(usable[network.source] & usable[network.target] & (weight > 0))
    if len(links) * len(demand.ends) > _MAX_STEPS:
        raise TooLargeError(f"{len(demand.ends):,} end points over {len(links):,} links")
    links = links[np.argsort(network.target[links], kind="stable")]
    number = np.cumsum(usable) - 1  # of the usable nodes among themselves
    tail, head = number[network.source[links]], number[network.target[links]]
    firsts = np.searchsorted(head, np.arange(number[-1] + 2))
    graph = _Links(tail, firsts, weight[links], network.latency_s[links])
    ends, loads, latency_s = number[demand.ends], np.zeros(len(weight)), 0.0
    batch = max(1, _STEPS_AT_ONCE // max(len(links), len(graph.first)))
    draws = (np.random.default_rng([hashing.seed, *demand.ends]), hashing) if hashing else None
    for first in range(0, len(ends), batch):
        rows = slice(first, first + batch)
        flows = np.zeros((len(ends[rows]), number[-1] + 1))
        flows[:, ends] = demand.flows[rows]
        if not (followed := _follow(graph, relays[usable], ends[rows], flows, draws)):
            return None
        loads[links] += followed[0]
        latency_s = max(latency_s, followed[1])
    return rounded(loads), latency_s


def rounded(loads: Floats) -> Floats:
    """Drop the last bits, in which sums taken in different orders differ and defeat folding."""
    mantissa, exponent = np.frexp(loads)
    return np.asarray(np.ldexp(np.round(mantissa * 2**40) / 2**40, exponent))


@dataclass(frozen=True, eq=False)
class _Links:
    """The usable links, sorted by the node at which they end."""

    tail: Ints
    first: Ints  # by node, and one more
    weight: Floats
    latency_s: Floats


def _follow(
    graph: _Links,
    relays: NDArray[np.bool_],
    targets: Ints,
    flows: Floats,
    draws: tuple["np.random.Generator", Hashing] | None,
) -> tuple[Floats, float] | None:
    """Search outwards from each target, then push the flows back along the shortest paths.

    A *slot* is one node in the search from one target: an index into the flattened `flows`.
    """
    nodes, held = flows.shape[1], flows.ravel()
    frontier = np.arange(len(targets)) * nodes + targets
    paths, seen = np.zeros(len(held)), np.zeros(len(held), bool)  # weight of those to the target
    paths[frontier], seen[frontier] = 1.0, True
    missing = np.count_nonzero(held) - np.count_nonzero(held[frontier])
    layers, slowest_s = [], np.zeros(len(held))
    while missing:
        if not len(frontier):
            return None
        node = frontier % nodes
        counts = graph.first[node + 1] - graph.first[node]
        link = ranges(graph.first[node], counts)
        far = np.repeat(frontier - node, counts) + graph.tail[link]
        new = np.flatnonzero(~seen[far])
        link, far, near = link[new], far[new], np.repeat(frontier, counts)[new]
        ways = paths[near] * graph.weight[link]
        np.add.at(paths, far, ways)
        np.maximum.at(slowest_s, far, slowest_s[near] + graph.latency_s[link])
        frontier = far[_last_of_each(far, len(held))]
        seen[frontier] = True
        missing -= np.count_nonzero(held[frontier])
        frontier = frontier[relays[frontier % nodes]]
        layers.append((link, far, near, ways / paths[far]))

    carried, latency_s = np.zeros(len(graph.tail)), float(slowest_s[held > 0].max(initial=0))
    for link, far, near, share in reversed(layers):
        if draws:  # a Dirichlet draw, which has a multinomial's mean and nearly its variance
            generator, hashing = draws
            hashed = np.maximum(held[far] * hashing.queue_pairs, 1)
            share = generator.gamma(hashed * share) + 1e-100
            share /= np.bincount(far, share)[far]
        moved = held[far] * share
        np.add.at(held, near, moved)
        carried += np.bincount(link, moved, len(carried))
    return carried, latency_s


def _last_of_each(slots: Ints, size: int) -> NDArray[np.bool_]:
    """Mark one item for each distinct slot, without sorting them."""
    owner, items = np.empty(size, np.int64), np.arange(len(slots))
    owner[slots] = items
    return np.asarray(owner[slots] == items)
