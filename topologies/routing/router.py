"""Routes many flows at once.

A route is a few *segments*: from a GPU to its first switch, which is its *port*, between two ports,
and down to the other GPU. Each segment is searched for once however many flows take it, so a job's
traffic is two small sparse matrices: flows by segments, and segments by links.
"""

from collections.abc import Set
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from topologies.network import Floats, Ints, Network, TopologyError
from topologies.routing.bulk import Demand, Hashing
from topologies.routing.detours import MINIMAL, Detours
from topologies.routing.packets import sustained_share
from topologies.routing.segments import HASH_BUCKETS, Rules, Segments
from topologies.sparse import Sparse, stack

INSIDE, ACROSS = 0, 1  # a flow stays in its scale-up domain, or leaves by a NIC


@dataclass(frozen=True)
class Routing:
    """How a cluster's network is used."""

    kind: str = "adaptive"  # spreads a flow over equal paths; `ecmp` hashes it onto one
    algorithm: str | None = None  # for collectives, in place of the quickest
    queue_pairs: int = 1
    seed: int = 0
    lossless: bool = True

    @property
    def pauses(self) -> bool:
        """Whether congestion spreads by pauses, as on plain RoCE, which hashes and never drops."""
        return self.kind == "ecmp" and self.lossless


class Router:
    """Finds the route segments that flows take, and the links that those segments cross."""

    def __init__(self, network: Network, routing: Routing, dead: Set[int] = frozenset()) -> None:
        """With `dead` links, a flow's latency is that of its way round them."""
        self.network = network
        self.routing = routing
        self._gpus = gpus = len(network.gpu_nodes)
        self._searched_nics = network.kinds == "nic"  # less those inside a first or last segment
        # Segments 0 to 4 * gpus: up and down for each GPU, inside its domain and across.
        self.port = np.zeros((2, gpus), np.int64)
        self.nic = np.full(gpus, -1)
        self._access = self._walk_to_ports()
        segment, link, _ = self._access
        access_s = np.bincount(segment, network.latency_s[link], 4 * gpus).astype(float)
        self.rail, self._relay = self._rails()
        hashing = Hashing(routing.seed, routing.queue_pairs)
        self._flat = "nic" not in network.kinds and not network.coords.size
        relays = (network.kinds == "switch") | network.forwards
        scopes = (
            (relays, self._hashes(INSIDE)),
            (relays | self._searched_nics, self._hashes(ACROSS)),
        )
        self._searched = Segments(network, hashing, scopes, self._access, access_s, dead)
        self.sustained = sustained_share(network, routing.kind)

    def route(self, source: Ints, target: Ints, detours: Detours = MINIMAL) -> Sparse:
        """Return the matrix of flows by segments, for a flow from each source to its target GPU."""
        domain, sender = self.network.domain, self.sender(source, self.rail[target])
        across, parts = domain[source] != domain[target], []
        for scope, taken, a, b, ways in (
            (INSIDE, ~across & (source != target), source, target, detours),
            (INSIDE, across & (sender != source), source, sender, MINIMAL),
            (ACROSS, across, sender, target, detours),
        ):
            if len(flow := np.flatnonzero(taken)):
                parts += self._segments(scope, flow, a[flow], b[flow], ways)
        return stack(parts)

    @property
    def can_detour(self) -> bool:
        return self._searched.healthy.dragonfly is not None and self.routing.kind != "ecmp"

    def detours(self, source: Ints, target: Ints, flows: Floats) -> Detours:
        """Return the detours that suit these flows between GPUs, when all of them run at once."""
        network, scope = self.network, INSIDE if self._flat else ACROSS
        far = (source != target) & (self._flat | (network.domain[source] != network.domain[target]))
        source, target, flows = self.sender(source, self.rail[target])[far], target[far], flows[far]
        _, segment, load = stack([self.up(scope, source, flows), self.down(scope, target, flows)])
        access = np.bincount(segment, load, 4 * self._gpus)[self._access.row]
        busy = np.bincount(self._access.column, access, len(network.capacity)) / network.capacity
        return self._detours(self.port[scope, source], self.port[scope, target], flows, busy.max())

    def _detours(self, a: Ints, b: Ints, flows: Floats, floor: float) -> Detours:
        dragonfly = self._searched.healthy.dragonfly
        if dragonfly and self.routing.kind == "adaptive":
            return dragonfly.detours(a, b, flows, floor)
        return dragonfly.valiant if dragonfly else MINIMAL

    def sender(self, source: Ints, rail: Ints) -> Ints:
        """Return the GPU whose NIC sends each flow.

        As with NCCL's PXN, traffic for another rail first hops to the GPU of its own node on that
        rail.
        """
        relay = self._relay[source, rail]
        return np.where((self.rail[source] != rail) & (relay >= 0), relay, source)

    @property
    def has_node_off_a_rail(self) -> bool:
        """Whether some GPU has no neighbour that could pass its traffic to some rail."""
        return bool((self._relay[:, 1:] < 0).any())

    def up(self, scope: int, gpus: Ints, flows: Floats) -> Sparse:
        """Put `flows` on the segment from each GPU to its port, with a row for each GPU."""
        return Sparse(np.arange(len(gpus)), 2 * scope * self._gpus + gpus, flows)

    def down(self, scope: int, gpus: Ints, flows: Floats) -> Sparse:
        """Put `flows` on the segment from each GPU's port to the GPU, with a row for each GPU."""
        return Sparse(np.arange(len(gpus)), (2 * scope + 1) * self._gpus + gpus, flows)

    def between(self, scope: int, demand: Demand) -> Sparse:
        """One segment that stands for all these flows between ports."""
        if len(demand.ends) == 1:
            return stack([])
        detours = self._detours(*demand.pairs(), 0.0) if self.can_detour else MINIMAL
        segment = self._searched.of_demand(Rules(scope, self._hashes(scope), detours), demand)
        return Sparse(np.zeros(1, np.int64), np.array([segment]), np.ones(1))

    def route_host(self, gpus: Ints, to_host: bool) -> Sparse:
        """Return the matrix of flows by segments, for a copy between each GPU and its host."""
        network, nodes = self.network, self.network.gpu_nodes[gpus]
        host = np.append(network.target, -1)[self._first_link_to("host")]
        links = np.flatnonzero(((network.kinds == "switch") & (host >= 0))[network.target])[::-1]
        beyond = np.full(len(host), -1)  # the host of a node's first switch that has one
        beyond[network.source[links]] = host[network.target[links]]
        hosts = np.where(host[nodes] >= 0, host[nodes], beyond[nodes])
        if (hosts < 0).any():
            name = network.names[nodes[np.argmax(hosts < 0)]]
            raise TopologyError(f"{name} has no link to a node of kind host")
        ends = (nodes, hosts) if to_host else (hosts, nodes)
        segments = self._searched.of(Rules(INSIDE, False, MINIMAL), *ends)
        return _taking(np.arange(len(gpus)), segments, 1.0)

    def latency_s(self, routes: Sparse, flows: int) -> Floats:
        """Return each flow's latency on the wires, given the matrix of flows by segments."""
        segments_s = routes.value * self._searched.latency_s[routes.column]
        return np.bincount(routes.row, segments_s, flows).astype(float)

    @property
    def segment_count(self) -> int:
        return self._searched.healthy.pieces.count

    def links(self, capacity: Floats | None = None) -> Sparse:
        """Return the matrix of segments by links, for every segment given out so far.

        With `capacity`, segments that cross a changed link are routed again. One that has no other
        route stays on its dead link, and stalls there.
        """
        return self._searched.links(capacity)

    def _hashes(self, scope: int) -> bool:
        """Scale-up links never hash. In a graph without NICs, the switches are the fabric."""
        return self.routing.kind == "ecmp" and (scope == ACROSS or self._flat)

    def _segments(
        self, scope: int, flow: Ints, source: Ints, target: Ints, detours: Detours
    ) -> list[Sparse]:
        ones = np.ones(len(flow))
        access = self.up(scope, source, ones), self.down(scope, target, ones)
        parts = [each._replace(row=flow) for each in access]
        a, b = self.port[scope][source], self.port[scope][target]
        if not len(far := np.flatnonzero(a != b)):
            return parts
        rules = Rules(scope, self._hashes(scope), detours)
        pairs = self.routing.queue_pairs if rules.is_hashed else 1
        for pair in range(pairs):
            bucket: Ints | int = 0
            if rules.is_hashed:
                bucket = _bucket((source[far] * self._gpus + target[far]) * pairs + pair)
            segments = self._searched.of(rules, a[far], b[far], bucket)
            parts.append(_taking(flow[far], segments, 1 / pairs))
        return parts

    def _first_link_to(self, *kinds: str, only: bool = False) -> Ints:
        """Return each node's first link to a node of these kinds, or its `only` one, or -1."""
        network = self.network
        links = np.flatnonzero(np.isin(network.kinds, kinds)[network.target])[::-1]
        first, source = np.full(len(network.kinds), -1), network.source[links]
        first[source] = links
        if only:
            first[source[1:][source[1:] == source[:-1]]] = -1
        return first

    def _walk_to_ports(self) -> Sparse:
        """Follow each GPU's links for as long as there is no choice: that node is its port."""
        network, nodes, link_to = self.network, self.network.gpu_nodes, self._first_link_to
        ends = np.append(network.target, -1)  # so that no link leads to no node
        near = link_to("gpu", "switch", only=True)[nodes]
        inside = np.where((network.kinds == "switch")[ends[near]], near, -1)
        self.nic[:], to_nic = ends[link_to("nic")[nodes]], link_to("nic", only=True)[nodes]
        beyond = np.where(to_nic >= 0, link_to("switch", "nic", only=True)[self.nic], -1)
        passes = beyond >= 0
        needed = ends[network.links_from(nodes[~passes])[1]]  # some GPU must search through
        self._searched_nics[self.nic[passes]] = False
        self._searched_nics[needed] = network.kinds[needed] == "nic"
        # A NIC that is split over planes is a port itself, so that NICs alike share their searches.
        split = (to_nic >= 0) & (link_to("switch")[self.nic] >= 0)
        leaves = np.where(passes | split, to_nic, np.where(self.nic < 0, inside, -1))
        self.port[:] = nodes
        parts = []
        for scope, links in ((INSIDE, inside), (ACROSS, leaves), (ACROSS, beyond)):
            gpus = np.flatnonzero(links >= 0)
            up = links[gpus]
            self.port[scope, gpus], ones = ends[up], np.ones(len(gpus))
            parts.append(Sparse(self.up(scope, gpus, ones).column, up, ones))
            parts.append(Sparse(self.down(scope, gpus, ones).column, network.back[up], ones))
        return stack(parts)

    def _rails(self) -> tuple[Ints, Ints]:
        """Each GPU's rail (0 for none), and for each GPU and rail the neighbour that is on it."""
        network = self.network
        if "rail" not in network.attributes:
            return np.zeros(self._gpus, np.int64), np.full((self._gpus, 1), -1)
        rails = np.where(self.nic >= 0, network.attribute("rail", None)[self.nic], np.array(None))
        rail = _numbered(np.append(np.array([None]), rails))[1:]
        server = _numbered(network.attribute("node", None)[network.gpu_nodes])
        home = np.unique(network.domain * self._gpus + server, return_inverse=True)[1]
        on_rail = np.full((home.max() + 1, rail.max() + 1), -1)
        on_rail[home, rail] = np.arange(self._gpus)
        on_rail[:, 0] = -1
        return rail, on_rail[home]


def _taking(flow: Ints, segments: Ints, share: float) -> Sparse:
    """Return flows by segments, given a row of segments, or of -1, for each flow."""
    taken = np.flatnonzero(segments >= 0)
    return Sparse(
        flow[taken // segments.shape[1]], segments.take(taken), np.full(len(taken), share)
    )


def _numbered(labels: NDArray[Any]) -> Ints:
    """Number the distinct labels as they first appear."""
    numbers = {label: number for number, label in enumerate(dict.fromkeys(labels.tolist()))}
    return np.fromiter(map(numbers.__getitem__, labels.tolist()), np.int64)


def _bucket(flow: Ints) -> Ints:
    """Scrambled first, or flows at a regular stride could all fall into one bucket."""
    scrambled = flow.astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15) >> np.uint64(32)
    return scrambled.astype(np.int64) % HASH_BUCKETS
