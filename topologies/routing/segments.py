"""Route segments that need a search. Each is found once, and again when its links change."""

from collections.abc import Sequence, Set
from functools import cached_property
from hashlib import blake2b
from itertools import chain, islice
from random import Random
from typing import NamedTuple

import numpy as np

from topologies.network import Floats, Mask, Network, TopologyError
from topologies.routing.bulk import Demand, Hashing
from topologies.routing.detours import MINIMAL, Detours, Dragonfly
from topologies.routing.meshes import switch_groups
from topologies.routing.paths import Paths, Route, SharedPath, Shares
from topologies.sparse import Sparse, stack

ALL_PATHS = -1  # in place of an ECMP hash bucket: the segment uses all shortest paths
_BULK = -1  # in place of a segment's first node: the second numbers a demand


class Key(NamedTuple):
    """What identifies a segment: its scope, the nodes at its ends, and how it chooses paths."""

    scope: int
    a: int
    b: int
    draw: int = ALL_PATHS  # its ECMP hash bucket
    detours: Detours = MINIMAL


class Segments:
    """The segments that have been searched for, numbered from `first` on.

    `scopes` says, for each scope, which nodes pass traffic on, and whether flows are hashed.
    Latencies are those of the routes that avoid the `dead` links.
    """

    def __init__(
        self,
        network: Network,
        hashing: Hashing,
        scopes: Sequence[tuple[Mask, bool]],
        first: int,
        dead: Set[int],
    ) -> None:
        self.count = first
        self.latencies_s: list[float] = []  # a shared path's is counted in the segments that use it
        self._network, self._hashing, self._scopes = network, hashing, scopes
        self._paths = self._searchers(network.capacity)
        self._groups = switch_groups(network)
        self.dragonfly = self._dragonfly(network.capacity)
        self._dead = dead
        self._routes: dict[Key, Route] = {}  # on the healthy network
        self._numbers: dict[Key | SharedPath, int] = {}
        self._demands: dict[int, Demand] = {}  # by a digest
        self._healthy, self._listed = stack([]), 0  # the links of the first so many segments

    def of(self, key: Key) -> tuple[int, int]:
        """Return the numbers of a key's own segment and of its shared path (-1 if it has none)."""
        if key not in self._routes:
            route = self._search(self._paths, self.dragonfly, key)
            if route is None:
                raise self._no_route(key)
            self._routes[key] = route
        shared_path = self._routes[key].shared_path
        return self._number(key), self._number(shared_path) if shared_path else -1

    def of_demand(self, scope: int, demand: Demand, hashed: bool, detours: Detours) -> int:
        """Return the number of one segment that stands for a whole traffic matrix."""
        digest = blake2b(demand.ends.tobytes(), digest_size=16)
        digest.update(demand.flows.data)
        self._demands.setdefault(number := int.from_bytes(digest.digest()), demand)
        return self.of(Key(scope, _BULK, number, 0 if hashed else ALL_PATHS, detours))[0]

    def links(self, capacity: Floats | None) -> Sparse:
        """Return the matrix of segments by links, rerouted if `capacity` has changed."""
        if capacity is not None and not np.array_equal(capacity, self._network.capacity):
            shares = {part: self._shares(part) for part in self._numbers}
            return self._matrix(shares | self._rerouted(shares, capacity))
        if unlisted := list(islice(self._numbers, self._listed, None)):
            new = self._matrix({part: self._shares(part) for part in unlisted})
            self._healthy, self._listed = stack([self._healthy, new]), len(self._numbers)
        return self._healthy

    def _shares(self, part: Key | SharedPath) -> Shares:
        return part.shares if isinstance(part, SharedPath) else self._routes[part].own

    def _matrix(self, shares: dict[Key | SharedPath, Shares]) -> Sparse:
        numbers = np.fromiter(map(self._numbers.__getitem__, shares), np.int64)
        return Sparse(
            numbers.repeat(np.fromiter(map(len, shares.values()), np.int64)),
            np.fromiter(chain.from_iterable(shares.values()), np.int64),
            np.fromiter(chain.from_iterable(map(dict.values, shares.values())), float),
        )

    def _rerouted(
        self, shares: dict[Key | SharedPath, Shares], capacity: Floats
    ) -> dict[Key | SharedPath, Shares]:
        """Route the segments that cross a changed link again.

        A shared path that no longer suits all its segments is emptied, and each of them then lists
        its whole route.
        """
        changed = set(np.flatnonzero(capacity != self._network.capacity).tolist())
        affected = {part for part, links in shares.items() if not changed.isdisjoint(links)}
        affected |= {
            route.shared_path
            for key, route in self._routes.items()
            if route.shared_path and key in affected
        }
        paths = self._searchers(capacity) if affected else []
        dragonfly = self._dragonfly(capacity) if affected else None
        new: dict[Key | SharedPath, Shares] = {part: {} for part in affected}
        for key, old in self._routes.items():
            if key in affected or old.shared_path in affected:
                stays = key.draw != ALL_PATHS and capacity[list(old.own)].all()
                new[key] = (old if stays else self._search(paths, dragonfly, key) or old).whole()
        return new

    def _number(self, part: Key | SharedPath) -> int:
        if part not in self._numbers:
            self._numbers[part] = self.count
            self.count += 1
            self.latencies_s.append(self._latency_s(part) if isinstance(part, Key) else 0.0)
        return self._numbers[part]

    def _latency_s(self, key: Key) -> float:
        route = self._routes[key]
        if self._dead and not self._dead.isdisjoint(route.whole()):
            route = self._search(*self._around_the_dead, key) or route
        return route.latency_s

    @cached_property
    def _around_the_dead(self) -> tuple[list[Paths], Dragonfly | None]:
        capacity = self._network.capacity.copy()
        capacity[list(self._dead)] = 0
        return self._searchers(capacity), self._dragonfly(capacity)

    def _searchers(self, capacity: Floats) -> list[Paths]:
        """A hash knows which cables are up, but not how fast they are."""
        network = self._network
        return [
            Paths(network, network.cable_count * (capacity > 0) if hashed else capacity, relays)
            for relays, hashed in self._scopes
        ]

    def _dragonfly(self, capacity: Floats) -> Dragonfly | None:
        return Dragonfly(self._network, self._groups, capacity) if self._groups else None

    def _search(self, paths: list[Paths], dragonfly: Dragonfly | None, key: Key) -> Route | None:
        """Route by a dragonfly's rules where they apply, and else by the shortest paths."""
        scope, a, b, draw, detours = key
        if a == _BULK:
            demand, hashing = self._demands[b], None if draw == ALL_PATHS else self._hashing
            route = dragonfly.loads(demand, detours) if dragonfly else None
            return route or paths[scope].loads(demand, hashing)
        pick = None if draw == ALL_PATHS else Random(hash((self._hashing.seed, a, b, draw)))
        if not dragonfly:
            return paths[scope].route(a, b, pick)
        route = (
            dragonfly.hashed(a, b, paths[scope], pick) if pick else dragonfly.route(a, b, detours)
        )
        return route or paths[scope].route(a, b, pick)

    def _no_route(self, key: Key) -> TopologyError:
        scope, a, b, *_ = key
        if a == _BULK:
            ends, flows = self._demands[b].ends, self._demands[b].flows
            pairs = (ends[pair[::-1]].tolist() for pair in np.argwhere(flows))
            a, b = next(p for p in pairs if p[0] != p[1] and not self._paths[scope].route(*p))
        names = self._network.names
        return TopologyError(
            f"there is no route from {names[a]} to {names[b]}"
            " (a GPU passes traffic on only if it has forwards: true)"
        )
