"""Route segments that need a search. Each is found once, and again when its links change."""

from collections.abc import Sequence, Set
from functools import cache, cached_property
from hashlib import blake2b
from typing import NamedTuple

import numpy as np

from topologies.hashing import classes_of
from topologies.network import Floats, Ints, Mask, Network, TopologyError
from topologies.routing.bulk import Demand, Hashing
from topologies.routing.detours import Detours, Dragonfly
from topologies.routing.meshes import switch_groups
from topologies.routing.paths import Paths
from topologies.routing.routes import Draws, Pieces, Routes, gathered
from topologies.sparse import Sparse, stack

HASH_BUCKETS = 4093  # distinct draws between two switches under ECMP


class Rules(NamedTuple):
    """How some flows choose their paths."""

    scope: int
    is_hashed: bool
    detours: Detours


class _Batch(NamedTuple):
    """Routes that were searched for together: those of some keys, or that of one demand."""

    rules: Rules
    wanted: Ints | Demand  # a key is two nodes and a hash bucket, in one number
    segments: Ints  # a row for each route: its own segment, and its pieces' or -1

    def where(self, rows: Ints) -> "_Batch":
        wanted = self.wanted if isinstance(self.wanted, Demand) else self.wanted[rows]
        return _Batch(self.rules, wanted, self.segments[rows])


class Segments:
    """The segments that have been given out: those of `links` and `latency_s`, and searched ones.

    `scopes` says, for each scope, which nodes pass traffic on, and whether flows are hashed.
    Latencies are those of the routes that avoid the `dead` links.
    """

    def __init__(
        self,
        network: Network,
        hashing: Hashing,
        scopes: Sequence[tuple[Mask, bool]],
        links: Sparse,
        latency_s: Floats,
        dead: Set[int],
    ) -> None:
        self.latency_s = latency_s  # by segment; a route's own segment has all of the route's
        self._network, self._dead = network, list(dead)
        self.healthy = _Searcher(network, hashing, scopes, switch_groups(network), network.capacity)
        self._pieces = self.healthy.pieces
        self._pieces.add(links, len(latency_s))
        self._batches: list[_Batch] = []
        self._known: dict[Rules, tuple[Ints, Ints]] = {}  # keys in order, and their segments
        self._demands: dict[tuple[Rules, bytes], int] = {}

    def of(self, rules: Rules, a: Ints, b: Ints, bucket: Ints | int = 0) -> Ints:
        """Return a row for each pair of nodes: its own segment, and three shared ones or -1."""
        asked = np.asarray((a * len(self._network.names) + b) * HASH_BUCKETS + bucket, np.int64)
        firsts, key_of = classes_of(asked)
        asked = asked[firsts]
        keys, segments = self._known.get(rules, (asked[:0], np.zeros((0, 4), np.int64)))
        if len(new := np.sort(asked[np.append(keys, -1)[keys.searchsorted(asked)] != asked])):
            at = keys.searchsorted(new)
            segments = np.insert(segments, at, self._add(rules, new), axis=0)
            self._known[rules] = keys, segments = np.insert(keys, at, new), segments
        return segments.take(keys.searchsorted(asked)[key_of], axis=0)

    def of_demand(self, rules: Rules, demand: Demand) -> int:
        """Return the number of one segment that stands for a whole traffic matrix."""
        digest = blake2b(demand.ends.tobytes(), digest_size=16)
        digest.update(demand.flows.data)
        if (key := (rules, digest.digest())) not in self._demands:
            self._demands[key] = int(self._add(rules, demand)[0, 0])
        return self._demands[key]

    def links(self, capacity: Floats | None) -> Sparse:
        """Return the matrix of segments by links, rerouted if `capacity` has changed."""
        if capacity is None or np.array_equal(capacity, self._network.capacity):
            return self._pieces.matrix
        return self._rerouted(self._pieces.matrix, capacity)

    def _add(self, rules: Rules, wanted: Ints | Demand) -> Ints:
        """Search the healthy network, and number the segments that are new."""
        routes = self.healthy.search(rules, wanted)
        if routes.is_lost.any():
            raise self._no_route(rules, wanted, routes)
        latency_s, own, taken = routes
        segments = np.column_stack([self._pieces.add(own, len(latency_s)), taken])
        self._batches.append(batch := _Batch(rules, wanted, segments))
        if self._dead:
            row, link, _ = routes.whole(self._pieces)
            if len(cut := np.unique(row[np.isin(link, self._dead)])):
                around_s = self._around_the_dead.search(*batch.where(cut)[:2]).latency_s
                latency_s[cut] = np.where(np.isnan(around_s), latency_s[cut], around_s)
        shared_s = np.zeros(segments[0, 0] - len(self.latency_s))
        self.latency_s = np.concatenate([self.latency_s, shared_s, latency_s])
        return segments

    def _rerouted(self, links: Sparse, capacity: Floats) -> Sparse:
        """Search again for the routes that cross a changed link. A hash moves only off a dead one.

        Their segments are emptied. What a route then needs of those, it lists in its own.
        """

        def crossing(marked: Mask) -> Mask:
            crossed = np.bincount(links.row[marked[links.column]], None, self._pieces.count + 1)
            return crossed > 0

        changed, dead = crossing(capacity != self._network.capacity), crossing(capacity == 0)
        searcher, parts = self.healthy.on(capacity), []
        emptied, stayed = np.zeros_like(changed), []
        for batch in self._batches:
            moves = np.asarray((dead if batch.rules.is_hashed else changed)[batch.segments].any(1))
            if len(rows := np.flatnonzero(moves)):
                routes = searcher.search(*batch.where(rows)[:2])
                moves[rows[routes.is_lost]] = False
                whole = routes.whole(searcher.pieces)
                parts.append(whole._replace(row=batch.segments[rows[whole.row], 0]))
                emptied[batch.segments[moves]] = True
            stayed.append(batch.segments[~moves])
        emptied[-1] = False  # that is no segment
        for segments in stayed:
            row, place = np.nonzero(emptied[segments])
            if len(row):
                lost = Sparse(segments[row, 0], segments[row, place], np.ones(len(row)))
                parts.append(lost.times(links.where(emptied[links.row])))
        return stack([links.where(~emptied[links.row]), *parts])

    @cached_property
    def _around_the_dead(self) -> "_Searcher":
        capacity = self._network.capacity.copy()
        capacity[self._dead] = 0
        return self.healthy.on(capacity)

    def _no_route(self, rules: Rules, wanted: Ints | Demand, routes: Routes) -> TopologyError:
        names = self._network.names
        if isinstance(wanted, Demand):
            a, b, _ = wanted.pairs()
            routes = self.healthy.paths(rules.scope).routes(a, b)
        else:
            a, b = np.divmod(wanted // HASH_BUCKETS, len(names))
        lost = np.argmax(routes.is_lost & (a != b))
        return TopologyError(
            f"there is no route from {names[a[lost]]} to {names[b[lost]]}"
            " (a GPU passes traffic on only if it has forwards: true)"
        )


class _Searcher:
    """Routes by a dragonfly's rules where they apply, and else by the shortest paths."""

    def __init__(
        self,
        network: Network,
        hashing: Hashing,
        scopes: Sequence[tuple[Mask, bool]],
        groups: list[list[int]],
        capacity: Floats,
    ) -> None:
        self._network, self._hashing, self._scopes = network, hashing, scopes
        self._groups, self._capacity = groups, capacity
        self.pieces = Pieces()
        self.dragonfly = Dragonfly(network, groups, capacity, self.pieces) if groups else None
        self.paths = cache(self._paths)

    def on(self, capacity: Floats) -> "_Searcher":
        return _Searcher(self._network, self._hashing, self._scopes, self._groups, capacity)

    def search(self, rules: Rules, wanted: Ints | Demand) -> Routes:
        paths, dragonfly = self.paths(rules.scope), self.dragonfly
        if isinstance(wanted, Demand):
            found = dragonfly.loads(wanted, rules.detours) if dragonfly else None
            return found or paths.loads(wanted, self._hashing if rules.is_hashed else None)
        ends, bucket = np.divmod(wanted, HASH_BUCKETS)
        a, b = np.divmod(ends, len(self._network.names))
        draws, rest, parts = None, np.arange(len(a)), []
        if rules.is_hashed:
            keys = zip(a.tolist(), b.tolist(), bucket.tolist())
            draws = Draws([hash((self._hashing.seed, *key)) for key in keys])
        if dragonfly:
            routes = (
                dragonfly.hashed(a, b, paths, draws)
                if draws
                else dragonfly.routes(a, b, rules.detours)
            )
            parts, rest = [(rest, routes)], np.flatnonzero(routes.is_lost)
        parts.append((rest, paths.routes(a[rest], b[rest], (draws, rest) if draws else None)))
        return gathered(len(a), parts)

    def _paths(self, scope: int) -> Paths:
        """A hash knows which cables are up, but not how fast they are."""
        (relays, is_hashed), network = self._scopes[scope], self._network
        weight = network.cable_count * (self._capacity > 0) if is_hashed else self._capacity
        return Paths(network, weight, relays, self.pieces)
