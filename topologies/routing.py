"""Routes for many flows at once.

A route is a few *legs*: from a GPU to its first switch, between two switches, and down to the other
GPU. Each leg is searched once however many flows take it, so a job's traffic is two small sparse
matrices: flows by legs, and legs by links.
"""

from dataclasses import dataclass
from hashlib import blake2b
from random import Random

import numpy as np

from topologies.network import Floats, Ints, Network, TopologyError
from topologies.paths import Paths
from topologies.sparse import Sparse, stack
from topologies.spreading import Demand, Hashing

INSIDE, ACROSS = 0, 1  # a flow stays in its scale-up domain, or leaves by a NIC
_HASH_BUCKETS = 4093  # distinct draws between two switches under ECMP
_SPREAD = -1  # in place of a draw: the leg uses all shortest paths
_BULK = -1  # in place of a leg's first node: the second numbers a demand


@dataclass(frozen=True)
class Routing:
    """How a cluster's network is used."""

    kind: str = "adaptive"  # spreads a flow over equal paths; `ecmp` hashes it onto one
    algorithm: str | None = None  # for collectives, in place of the quickest
    queue_pairs: int = 1
    seed: int = 0


class Router:
    """Gives flows their legs, and legs their links."""

    def __init__(self, network: Network, routing: Routing) -> None:
        self.network = network
        self.routing = routing
        self._gpus = gpus = len(network.gpu_nodes)
        self._passed: set[int] = set()  # NICs that lie inside a first or last leg
        self._searched: dict[tuple[int, int, int, int], int] = {}  # (side, a, b, draw) -> leg
        self._shares: list[dict[int, float]] = []  # of the searched legs, on the healthy network
        self._demands: dict[int, Demand] = {}  # by a digest
        # Legs 0 to 4 * gpus: up and down for each GPU, inside its domain and across.
        self.port = np.zeros((2, gpus), np.int64)
        self.nic = np.full(gpus, -1)
        self._access = self._walk_to_ports()
        self.rail, self._relay = self._rails()
        self._paths = self._searchers(network.capacity)
        self._flat = "nic" not in network.kinds and not network.coords.size

    def route(self, source: Ints, target: Ints) -> Sparse:
        """Flows by legs, for flows between these GPUs."""
        flow = np.arange(len(source))
        domain = self.network.domain
        across = domain[source] != domain[target]
        sender = self.sender(source, self.rail[target])
        hops = across & (sender != source)
        inside = ~across & (source != target)
        return stack(
            [
                *self._legs(INSIDE, flow[inside], source[inside], target[inside]),
                *self._legs(INSIDE, flow[hops], source[hops], sender[hops]),
                *self._legs(ACROSS, flow[across], sender[across], target[across]),
            ]
        )

    def sender(self, source: Ints, rail: Ints) -> Ints:
        """PXN: traffic for another rail first hops to the GPU of its own node on that rail."""
        relay = self._relay[source, rail]
        return np.where((self.rail[source] != rail) & (relay >= 0), relay, source)

    def up(self, side: int, gpus: Ints, flows: Floats) -> Sparse:
        """So many flows on the leg from each GPU to its port, a row each."""
        return Sparse(np.arange(len(gpus)), 2 * side * self._gpus + gpus, flows)

    def down(self, side: int, gpus: Ints, flows: Floats) -> Sparse:
        return Sparse(np.arange(len(gpus)), (2 * side + 1) * self._gpus + gpus, flows)

    def between(self, side: int, demand: Demand) -> Sparse:
        """One leg that stands for all these flows between ports."""
        if len(demand.ends) == 1:
            return stack([])
        digest = blake2b(demand.ends.tobytes(), digest_size=16)
        digest.update(demand.flows.data)
        self._demands.setdefault(number := int.from_bytes(digest.digest()), demand)
        leg = self._leg((side, _BULK, number, 0 if self._hashes(side) else _SPREAD))
        return Sparse(np.zeros(1, np.int64), np.array([leg]), np.ones(1))

    def route_host(self, gpus: Ints, to_host: bool) -> Sparse:
        """Flows by legs, for a copy between each of these GPUs and its host."""
        network, legs = self.network, []
        for gpu in gpus.tolist():
            node = network.gpu_nodes[gpu]
            near = [node, *network.neighbours(node, "switch")]
            hosts = [host for other in near for host in network.neighbours(other, "host")]
            if not hosts:
                raise TopologyError(f"{network.names[node]} has no link to a node of kind host")
            a, b = (node, hosts[0]) if to_host else (hosts[0], node)
            legs.append(self._leg((INSIDE, a, b, _SPREAD)))
        return Sparse(np.arange(len(legs)), np.array(legs, np.int64), np.ones(len(legs)))

    @property
    def leg_count(self) -> int:
        return 4 * self._gpus + len(self._shares)

    def links(self, capacity: Floats | None = None) -> Sparse:
        """Legs by links, for every leg given out so far.

        With `capacity`, legs that cross a changed link are routed again. One that has no other way
        stays on its dead link, and stalls there.
        """
        shares = self._shares
        if capacity is not None:
            changed = set(np.flatnonzero(capacity != self.network.capacity).tolist())
            paths = self._searchers(capacity)
            shares = [
                old if changed.isdisjoint(old) else self._reroute(paths, key, old, capacity)
                for key, old in zip(self._searched, shares)
            ]
        legs = np.arange(4 * self._gpus, self.leg_count)
        searched = Sparse(
            np.repeat(legs, [len(leg) for leg in shares]),
            np.array([link for leg in shares for link in leg], np.int64),
            np.array([share for leg in shares for share in leg.values()], float),
        )
        return stack([self._access, searched])

    def _reroute(
        self, paths: list[Paths], key: tuple[int, ...], old: dict[int, float], capacity: Floats
    ) -> dict[int, float]:
        if key[3] != _SPREAD and capacity[list(old)].all():
            return old  # a hash takes no notice of a slow link
        return self._search(paths, key) or old

    def _search(self, paths: list[Paths], key: tuple[int, ...]) -> dict[int, float] | None:
        side, a, b, draw = key
        if a == _BULK:
            hashing = Hashing(self.routing.seed, self.routing.queue_pairs)
            return paths[side].loads(self._demands[b], None if draw == _SPREAD else hashing)
        pick = None if draw == _SPREAD else Random(hash((self.routing.seed, a, b, draw)))
        return paths[side].shares(a, b, pick)

    def _leg(self, key: tuple[int, int, int, int]) -> int:
        if key not in self._searched:
            shares = self._search(self._paths, key)
            if shares is None:
                raise self._no_route(*key[:3])
            self._searched[key] = self.leg_count
            self._shares.append(shares)
        return self._searched[key]

    def _no_route(self, side: int, a: int, b: int) -> TopologyError:
        if a == _BULK:
            ends, flows = self._demands[b].ends, self._demands[b].flows
            pairs = (ends[pair[::-1]].tolist() for pair in np.argwhere(flows))
            a, b = next(p for p in pairs if p[0] != p[1] and not self._paths[side].shares(*p))
        names = self.network.names
        return TopologyError(
            f"there is no route from {names[a]} to {names[b]}"
            " (a GPU passes traffic on only if it has forwards: true)"
        )

    def _hashes(self, side: int) -> bool:
        """Scale-up links never hash. In a graph without NICs, the switches are the fabric."""
        return self.routing.kind == "ecmp" and (side == ACROSS or self._flat)

    def _legs(self, side: int, flow: Ints, source: Ints, target: Ints) -> list[Sparse]:
        ones = np.ones(len(flow))
        parts = [
            Sparse(flow, 2 * side * self._gpus + source, ones),
            Sparse(flow, (2 * side + 1) * self._gpus + target, ones),
        ]
        far = self.port[side, source] != self.port[side, target]
        flow, source, target = flow[far], source[far], target[far]
        nodes = len(self.network.names)
        ends = self.port[side, source] * nodes + self.port[side, target]
        hashed = self._hashes(side)
        pairs = self.routing.queue_pairs if hashed else 1
        for pair in range(pairs):
            draw = np.full(len(flow), _SPREAD)
            if hashed:
                draw = _bucket((source * self._gpus + target) * pairs + pair)
            keys, inverse = np.unique(ends * (_HASH_BUCKETS + 1) + draw + 1, return_inverse=True)
            legs = []
            for key in keys.tolist():
                both, bucket = divmod(key, _HASH_BUCKETS + 1)
                legs.append(self._leg((side, both // nodes, both % nodes, bucket - 1)))
            share = np.full(len(flow), 1 / pairs)
            parts.append(Sparse(flow, np.array(legs, np.int64)[inverse], share))
        return parts

    def _walk_to_ports(self) -> Sparse:
        """Follow each GPU's links for as long as there is no choice: that node is its port."""
        network, out = self.network, self.network.out
        legs, links = [], []
        needed = set()  # NICs that some GPU must search through
        for gpu, node in enumerate(network.gpu_nodes):
            near = network.neighbours(node, "gpu", "switch")
            nics = network.neighbours(node, "nic")
            inside = near if len(near) == 1 and network.kinds[near[0]] == "switch" else []
            across = [] if nics else inside
            if len(nics) == 1 and len(beyond := network.neighbours(nics[0], "switch", "nic")) == 1:
                across = [nics[0], beyond[0]]
                self._passed.add(nics[0])
            else:
                needed.update(nics)
            if nics:
                self.nic[gpu] = nics[0]
            for side, chain in enumerate((inside, across)):
                here = node
                for there in chain:
                    legs += [2 * side * self._gpus + gpu, (2 * side + 1) * self._gpus + gpu]
                    links += [out[here][there], out[there][here]]
                    here = there
                self.port[side, gpu] = here
        self._passed -= needed
        return Sparse(np.array(legs, np.int64), np.array(links, np.int64), np.ones(len(legs)))

    def _rails(self) -> tuple[Ints, Ints]:
        """Each GPU's rail (0 for none), and for each GPU and rail the neighbour that is on it."""
        network = self.network
        rails = [network.attributes[nic].get("rail") if nic >= 0 else None for nic in self.nic]
        numbers = {rail: i for i, rail in enumerate(dict.fromkeys([None, *rails]))}
        rail = np.array([numbers[r] for r in rails], np.int64)
        homes: dict[tuple[int, object], int] = {}
        home = np.array(
            [
                homes.setdefault((domain, network.attributes[node].get("node")), len(homes))
                for node, domain in zip(network.gpu_nodes, network.domain.tolist())
            ]
        )
        on_rail = np.full((len(homes), len(numbers)), -1)
        on_rail[home, rail] = np.arange(self._gpus)
        on_rail[:, 0] = -1
        return rail, on_rail[home]

    def _searchers(self, capacity: Floats) -> list[Paths]:
        kinds, attributes = self.network.kinds, self.network.attributes

        def inside(node: int) -> bool:
            return kinds[node] == "switch" or bool(attributes[node].get("forwards"))

        def across(node: int) -> bool:
            return inside(node) or (kinds[node] == "nic" and node not in self._passed)

        return [Paths(self.network, capacity, relays) for relays in (inside, across)]


def _bucket(flow: Ints) -> Ints:
    """Scrambled first, or flows at a regular stride could all fall into one bucket."""
    scrambled = flow.astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15) >> np.uint64(32)
    return scrambled.astype(np.int64) % _HASH_BUCKETS
