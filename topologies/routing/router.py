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

from topologies.network import Floats, Ints, Mask, Network, TopologyError
from topologies.routing.bulk import Demand, Hashing
from topologies.routing.detours import MINIMAL, Detours
from topologies.routing.packets import sustained_share
from topologies.routing.segments import ALL_PATHS, Key, Segments
from topologies.sparse import Sparse, stack

INSIDE, ACROSS = 0, 1  # a flow stays in its scale-up domain, or leaves by a NIC
_HASH_BUCKETS = 4093  # distinct draws between two switches under ECMP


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
        self._latency_s = np.bincount(segment, network.latency_s[link], 4 * gpus).astype(float)
        self.rail, self._relay = self._rails()
        hashing = Hashing(routing.seed, routing.queue_pairs)
        self._flat = "nic" not in network.kinds and not network.coords.size
        relays = (network.kinds == "switch") | network.forwards
        scopes = (
            (relays, self._hashes(INSIDE)),
            (relays | self._searched_nics, self._hashes(ACROSS)),
        )
        self._searched = Segments(network, hashing, scopes, 4 * gpus, dead)
        self.sustained = sustained_share(network, routing.kind)

    def route(self, source: Ints, target: Ints, detours: Detours = MINIMAL) -> Sparse:
        """Return the matrix of flows by segments, for a flow from each source to its target GPU."""
        flow = np.arange(len(source))
        domain = self.network.domain
        across = domain[source] != domain[target]
        sender = self.sender(source, self.rail[target])
        hops = across & (sender != source)
        inside = ~across & (source != target)
        return stack(
            [
                *self._segments(INSIDE, flow[inside], source[inside], target[inside], detours),
                *self._segments(INSIDE, flow[hops], source[hops], sender[hops], MINIMAL),
                *self._segments(ACROSS, flow[across], sender[across], target[across], detours),
            ]
        )

    @property
    def can_detour(self) -> bool:
        return self._searched.dragonfly is not None and self.routing.kind != "ecmp"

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
        dragonfly = self._searched.dragonfly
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
        segment = self._searched.of_demand(scope, demand, self._hashes(scope), detours)
        return Sparse(np.zeros(1, np.int64), np.array([segment]), np.ones(1))

    def route_host(self, gpus: Ints, to_host: bool) -> Sparse:
        """Return the matrix of flows by segments, for a copy between each GPU and its host."""
        network, keys = self.network, []
        for gpu in gpus.tolist():
            node = int(network.gpu_nodes[gpu])
            near = [node, *network.neighbours(node, "switch")]
            hosts = [host for other in near for host in network.neighbours(other, "host")]
            if not hosts:
                raise TopologyError(f"{network.names[node]} has no link to a node of kind host")
            a, b = (node, hosts[0]) if to_host else (hosts[0], node)
            keys.append(Key(INSIDE, a, b))
        flow = np.arange(len(keys))
        return stack(self._searched_segments(keys, flow, flow, 1.0))

    def latency_s(self, routes: Sparse, flows: int) -> Floats:
        """Return each flow's latency on the wires, given the matrix of flows by segments."""
        if new := self._searched.latencies_s[len(self._latency_s) - 4 * self._gpus :]:
            self._latency_s = np.append(self._latency_s, new)
        segments_s = routes.value * self._latency_s[routes.column]
        return np.bincount(routes.row, segments_s, flows).astype(float)

    @property
    def segment_count(self) -> int:
        return self._searched.count

    def links(self, capacity: Floats | None = None) -> Sparse:
        """Return the matrix of segments by links, for every segment given out so far.

        With `capacity`, segments that cross a changed link are routed again. One that has no other
        route stays on its dead link, and stalls there.
        """
        return stack([self._access, self._searched.links(capacity)])

    def _hashes(self, scope: int) -> bool:
        """Scale-up links never hash. In a graph without NICs, the switches are the fabric."""
        return self.routing.kind == "ecmp" and (scope == ACROSS or self._flat)

    def _segments(
        self, scope: int, flow: Ints, source: Ints, target: Ints, detours: Detours
    ) -> list[Sparse]:
        ones = np.ones(len(flow))
        access = self.up(scope, source, ones), self.down(scope, target, ones)
        parts = [each._replace(row=flow) for each in access]
        far = self.port[scope, source] != self.port[scope, target]
        flow, source, target = flow[far], source[far], target[far]
        nodes = len(self.network.names)
        ends = self.port[scope, source] * nodes + self.port[scope, target]
        hashed = self._hashes(scope)
        pairs = self.routing.queue_pairs if hashed else 1
        for pair in range(pairs):
            draw = np.full(len(flow), ALL_PATHS)
            if hashed:
                draw = _bucket((source * self._gpus + target) * pairs + pair)
            packed = ends * (_HASH_BUCKETS + 1) + draw + 1
            distinct, inverse = np.unique(packed, return_inverse=True)
            both, bucket = np.divmod(distinct, _HASH_BUCKETS + 1)
            columns = (both // nodes).tolist(), (both % nodes).tolist(), (bucket - 1).tolist()
            keys = [Key(scope, a, b, bucket, detours) for a, b, bucket in zip(*columns)]
            parts += self._searched_segments(keys, inverse, flow, 1 / pairs)
        return parts

    def _searched_segments(
        self, keys: list[Key], key_of: Ints, flow: Ints, share: float
    ) -> list[Sparse]:
        """Flows by segments, where each flow takes the searched segments of one key."""
        segments = np.array([self._searched.of(key) for key in keys], np.int64).reshape(-1, 2)
        return [
            Sparse(flow, segment, np.full(len(flow), share)).where(segment >= 0)
            for segment in segments[key_of].T
        ]

    def _walk_to_ports(self) -> Sparse:
        """Follow each GPU's links for as long as there is no choice: that node is its port."""
        network, nodes = self.network, self.network.gpu_nodes
        source, target, kinds = network.source, network.target, network.kinds
        is_gpu, is_switch, is_nic = ((kinds == kind)[target] for kind in ("gpu", "switch", "nic"))

        def only(chosen: Mask) -> tuple[Ints, Ints]:
            """Return each node's first chosen link, and its only chosen link; -1 for none."""
            first, links = np.full(len(kinds), -1), np.flatnonzero(chosen)[::-1]
            first[source[links]] = links
            return first, np.where(np.bincount(source[links], minlength=len(kinds)) == 1, first, -1)

        near = only(is_gpu | is_switch)[1][nodes]
        inside = np.where((near >= 0) & is_switch[near], near, -1) if len(target) else near
        first_nic, to_nic = (links[nodes] for links in only(is_nic))
        ends = np.append(target, -1)  # so that no link leads to no node
        self.nic[:] = ends[first_nic]
        beyond = np.where(to_nic >= 0, only(is_switch | is_nic)[1][self.nic], -1)
        passes = beyond >= 0
        needed = target[is_nic & np.isin(source, nodes[~passes])]  # some GPU must search through
        self._searched_nics[self.nic[passes]] = False
        self._searched_nics[needed] = True
        # A NIC that is split over planes is a port itself, so that NICs alike share their searches.
        split = (to_nic >= 0) & (only(is_switch)[0][self.nic] >= 0)
        leaves = np.where(passes | split, to_nic, np.where(first_nic < 0, inside, -1))
        self.port[:] = nodes
        parts = []
        for scope, links in ((INSIDE, inside), (ACROSS, leaves), (ACROSS, beyond)):
            gpus = np.flatnonzero(links >= 0)
            up = links[gpus]
            self.port[scope, gpus], ones = target[up], np.ones(len(gpus))
            parts.append(Sparse(self.up(scope, gpus, ones).column, up, ones))
            parts.append(Sparse(self.down(scope, gpus, ones).column, network.back[up], ones))
        return stack(parts)

    def _rails(self) -> tuple[Ints, Ints]:
        """Each GPU's rail (0 for none), and for each GPU and rail the neighbour that is on it."""
        network = self.network
        rails = np.where(self.nic >= 0, network.attribute("rail", None)[self.nic], np.array(None))
        rail = _numbered(np.append(np.array([None]), rails))[1:]
        server = _numbered(network.attribute("node", None)[network.gpu_nodes])
        home = np.unique(network.domain * self._gpus + server, return_inverse=True)[1]
        on_rail = np.full((home.max() + 1, rail.max() + 1), -1)
        on_rail[home, rail] = np.arange(self._gpus)
        on_rail[:, 0] = -1
        return rail, on_rail[home]


def _numbered(labels: NDArray[Any]) -> Ints:
    """Number the distinct labels as they first appear."""
    numbers = {label: number for number, label in enumerate(dict.fromkeys(labels.tolist()))}
    return np.fromiter(map(numbers.__getitem__, labels.tolist()), np.int64)


def _bucket(flow: Ints) -> Ints:
    """Scrambled first, or flows at a regular stride could all fall into one bucket."""
    scrambled = flow.astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15) >> np.uint64(32)
    return scrambled.astype(np.int64) % _HASH_BUCKETS
