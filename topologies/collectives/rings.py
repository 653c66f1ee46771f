"""Finds the rings of a scale-up domain whose GPUs are not all alike to each other, as NCCL does."""

from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import islice
from typing import NamedTuple

import numpy as np

from topologies.network import Network

_MOST_RINGS, _MOST_STEPS = 5040, 50_000  # enough for every ring of eight GPUs
_ROUNDS, _SHARPNESS = 200, 32  # of the balancing, which ends within about 1% of the best


class Rings(NamedTuple):
    """How rings pass through some GPUs of one domain, which are named by their place among them."""

    order: tuple[int, ...]  # of one ring, from the first GPU
    hops: tuple[tuple[int, int, float], ...] = ()  # sender, receiver, and share of the data
    rate: float = 0.0  # of all the rings together; 0 if they need more than direct links


def find_rings(network: Network, nodes: Sequence[int]) -> Rings:
    """Spread the data over the rings that direct links make, or else make one of short hops."""
    place = {node: number for number, node in enumerate(nodes)}
    links = [{place[b]: n for b, n in network.out[a].items() if b in place} for a in nodes]
    rates = tuple(tuple((b, float(network.capacity[n])) for b, n in own.items()) for own in links)
    return _direct_rings(rates) or Rings(tuple(place[n] for n in _nearest_first(network, nodes)))


@lru_cache(256)  # a cluster's nodes are mostly wired alike
def _direct_rings(rates: tuple[tuple[tuple[int, float], ...], ...]) -> Rings | None:
    """Balance the data over the rings of these links: for each GPU, its peers and their rates."""
    links, size = [dict(own) for own in rates], len(rates)
    if not (found := list(islice(_cycles(links), _MOST_RINGS))):
        return None
    found += [(0, *ring[:0:-1]) for ring in found]
    taken = [[a * size + b for a, b in zip(ring, (*ring[1:], 0))] for ring in found]
    used, ring_links = np.unique(taken, return_inverse=True)
    ring_links = ring_links.reshape(len(found), -1)
    ends = [divmod(link, size) for link in used.tolist()]
    capacity = np.minimum([links[a][b] for a, b in ends], 1e30)
    shares = np.full(len(found), 1 / len(found))
    for _ in range(_ROUNDS):  # move data away from the rings that cross the fullest links
        loads = np.bincount(ring_links.ravel(), shares.repeat(size))
        fullness = loads / capacity
        prices = ((fullness / fullness.max()) ** _SHARPNESS / capacity)[ring_links].sum(axis=1)
        shares /= np.maximum(prices / prices.max(), 1e-12) ** (1 / _SHARPNESS)
        shares /= shares.sum()
    hops = tuple((a, b, round(x, 9)) for (a, b), x in zip(ends, loads.tolist()) if x > 1e-6)
    return Rings(found[int(shares.argmax())], hops, float(1 / fullness.max()))


def _cycles(links: list[dict[int, float]]) -> Iterator[tuple[int, ...]]:
    """Yield rings that start at the first GPU and visit all, by a search of bounded length."""
    paths: list[tuple[int, ...]] = [(0,)] if all(links) else []
    for _ in range(_MOST_STEPS):
        if not paths:
            return
        path = paths.pop()
        if len(path) == len(links) and 0 in links[path[-1]]:
            yield path
        paths += [(*path, peer) for peer in sorted(links[path[-1]].keys() - path, reverse=True)]


def _nearest_first(network: Network, nodes: Sequence[int]) -> list[int]:
    """Go from each GPU to the nearest that is left, so that a ring leaves each switch only once."""
    order, left = [nodes[0]], {node: number for number, node in enumerate(nodes) if number}
    while left:
        seen, layer = {order[-1]}, {order[-1]}
        while not (reached := [node for node in layer if node in left]):
            layer = {b for a in layer for b in network.neighbours(a, "gpu", "switch")} - seen
            seen |= layer
            layer = layer or set(left)
        order.append(min(reached, key=left.__getitem__))
        del left[order[-1]]
    return order
