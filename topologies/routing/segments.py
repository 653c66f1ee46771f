"""The legs that need a search: each is found once, numbered, and found again when links change."""

from collections.abc import Callable, Sequence
from hashlib import blake2b
from random import Random
from typing import NamedTuple

import numpy as np

from topologies.network import Floats, Network, TopologyError
from topologies.routing.bulk import Demand, Hashing
from topologies.routing.paths import Paths, Shares, Trunk, Way
from topologies.sparse import Sparse

SPREAD = -1  # in place of a draw: the leg uses all shortest paths
_BULK = -1  # in place of a leg's first node: the second numbers a demand


class Key(NamedTuple):
    side: int
    a: int
    b: int
    draw: int = SPREAD


class Segments:
    """Numbers from `first` on. `relays` says, for each side, which nodes pass traffic on."""

    def __init__(
        self,
        network: Network,
        hashing: Hashing,
        relays: Sequence[Callable[[int], bool]],
        first: int,
    ) -> None:
        self.count = first
        self._network, self._hashing, self._relays = network, hashing, relays
        self._paths = self._searchers(network.capacity)
        self._ways: dict[Key, Way] = {}  # on the healthy network
        self._numbers: dict[Key | Trunk, int] = {}
        self._demands: dict[int, Demand] = {}  # by a digest

    def of(self, key: Key) -> tuple[int, int]:
        """The number of its own leg, and that of its trunk or else -1. A flow takes both."""
        if key not in self._ways:
            way = self._search(self._paths, key)
            if way is None:
                raise self._no_route(key)
            self._ways[key] = way
        trunk = self._ways[key].trunk
        return self._number(key), self._number(trunk) if trunk else -1

    def of_demand(self, side: int, demand: Demand, hashed: bool) -> int:
        digest = blake2b(demand.ends.tobytes(), digest_size=16)
        digest.update(demand.flows.data)
        self._demands.setdefault(number := int.from_bytes(digest.digest()), demand)
        return self.of(Key(side, _BULK, number, 0 if hashed else SPREAD))[0]

    def links(self, capacity: Floats | None) -> Sparse:
        shares = {
            part: part.shares if isinstance(part, Trunk) else self._ways[part].own
            for part in self._numbers
        }
        if capacity is not None:
            shares |= self._rerouted(shares, capacity)
        return Sparse(
            np.repeat([*self._numbers.values()], [*map(len, shares.values())]).astype(np.int64),
            np.array([link for segment in shares.values() for link in segment], np.int64),
            np.array([share for segment in shares.values() for share in segment.values()], float),
        )

    def _rerouted(
        self, shares: dict[Key | Trunk, Shares], capacity: Floats
    ) -> dict[Key | Trunk, Shares]:
        """A trunk that no longer suits all its legs is emptied, and each of them goes whole."""
        changed = set(np.flatnonzero(capacity != self._network.capacity).tolist())
        struck = {part for part, links in shares.items() if not changed.isdisjoint(links)}
        struck |= {way.trunk for key, way in self._ways.items() if way.trunk and key in struck}
        paths = self._searchers(capacity) if struck else []
        new: dict[Key | Trunk, Shares] = {part: {} for part in struck}
        for key, old in self._ways.items():
            if key in struck or old.trunk in struck:
                stays = key.draw != SPREAD and capacity[list(old.own)].all()  # hashes ignore speed
                new[key] = (old if stays else self._search(paths, key) or old).whole()
        return new

    def _number(self, part: Key | Trunk) -> int:
        if part not in self._numbers:
            self._numbers[part] = self.count
            self.count += 1
        return self._numbers[part]

    def _searchers(self, capacity: Floats) -> list[Paths]:
        return [Paths(self._network, capacity, relays) for relays in self._relays]

    def _search(self, paths: list[Paths], key: Key) -> Way | None:
        side, a, b, draw = key
        if a == _BULK:
            return paths[side].loads(self._demands[b], None if draw == SPREAD else self._hashing)
        pick = None if draw == SPREAD else Random(hash((self._hashing.seed, a, b, draw)))
        return paths[side].way(a, b, pick)

    def _no_route(self, key: Key) -> TopologyError:
        side, a, b, _ = key
        if a == _BULK:
            ends, flows = self._demands[b].ends, self._demands[b].flows
            pairs = (ends[pair[::-1]].tolist() for pair in np.argwhere(flows))
            a, b = next(p for p in pairs if p[0] != p[1] and not self._paths[side].way(*p))
        names = self._network.names
        return TopologyError(
            f"there is no route from {names[a]} to {names[b]}"
            " (a GPU passes traffic on only if it has forwards: true)"
        )
