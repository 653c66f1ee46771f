"""A cluster graph as numbered nodes and links, which is what routing works on."""

from collections.abc import Iterable
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from topologies.hardware.cluster import Graph
from topologies.hardware.gpus import Gpu

Ints = NDArray[np.int64]
Floats = NDArray[np.float64]

PACKET_BYTES = 4096  # the largest payload on InfiniBand and RoCE
_QUEUED_PACKETS = 2  # ahead of each on a link between switches, as in an M/D/1 queue at 80% load


class TopologyError(ValueError):
    """A graph that cannot carry the job."""


class TooLargeError(ValueError):
    """Traffic that would take too long to route."""


class Network:
    """A cluster's graph as arrays.

    Nodes and links are numbered in the graph's order. GPUs also have a numbering of their own.
    """

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.names = list(graph)
        self.number = number = {name: i for i, name in enumerate(self.names)}
        self.attributes: list[dict[str, Any]] = [data for _, data in graph.nodes(data=True)]
        self.kinds: list[str] = [data["kind"] for data in self.attributes]

        self.out: list[dict[int, int]] = []  # by node: neighbour -> link
        edges: list[dict[str, Any]] = []
        for _, neighbours in graph.adjacency():
            self.out.append({number[b]: len(edges) + i for i, b in enumerate(neighbours)})
            edges.extend(neighbours.values())
        self.source = np.repeat(np.arange(len(self.out)), [len(links) for links in self.out])
        self.target = np.array([b for links in self.out for b in links], dtype=np.int64)
        self.bandwidth = np.array([edge["bandwidth"] for edge in edges], dtype=float)
        self.capacity = self.bandwidth * [edge.get("efficiency", 1.0) for edge in edges]
        self.latency_s = np.array([edge.get("latency", 0.0) for edge in edges], dtype=float)
        self.tiers: list[str] = [edge.get("tier", "link") for edge in edges]

        self.gpu_nodes = [node for node, kind in enumerate(self.kinds) if kind == "gpu"]
        self.gpu_types, self.gpu_type = self._gpu_types()
        self.domain = self._domains()
        if all(gpu.is_ideal for gpu in self.gpu_types):  # NCCL's fitted latencies hold this wait
            self.latency_s += self._forwarding_s()
        places = [self.attributes[node].get("coords", ()) for node in self.gpu_nodes]
        regular = len(set(map(len, places))) == 1
        self.coords = np.array(places if regular else [()] * len(places), dtype=np.int64)

    @cached_property
    def site(self) -> Ints:
        """Each GPU's site."""
        return np.array([self.attributes[node].get("site", 0) for node in self.gpu_nodes], np.int64)

    @cached_property
    def flow_limit(self) -> float:
        """The most that one flow gets between sites, in bytes/s."""
        return float(min(data.get("flow_limit", np.inf) for data in self.attributes))

    @cached_property
    def cable_count(self) -> Floats:
        """The parallel cables for which each link stands: one, unless it is wider than any NIC."""
        kinds, rates = np.array(self.kinds), np.minimum(self.bandwidth, 1e30)
        access = kinds[self.source] == ("nic" if "nic" in self.kinds else "gpu")
        cable = rates[access & (kinds[self.target] != "gpu")].max(initial=0) or np.inf
        return np.asarray(np.maximum(rates / cable, 1.0))

    @cached_property
    def gpu_class(self) -> Ints:
        """Each GPU's class: a number that it shares with GPUs of the same type and link rates."""
        nodes, finite = len(self.names), np.minimum(self.capacity, 1e30)
        kind = np.array(self.kinds)[self.target]
        out = np.bincount(self.source, finite * (kind != "host"), nodes)
        via_nics = np.bincount(self.source, out[self.target] * (kind == "nic"), nodes)
        rows = np.column_stack([self.gpu_type, out[self.gpu_nodes], via_nics[self.gpu_nodes]])
        # On a torus only the links limit a collective, so a chip on its edge is like any other.
        rows = rows[:, :1] if self.coords.size else rows
        return np.unique(rows, axis=0, return_inverse=True)[1].ravel()

    @cached_property
    def is_irregular(self) -> NDArray[np.bool_]:
        """Whether each GPU's domain is other than one switch, an even full mesh or a torus."""
        nodes, kind = np.array(self.gpu_nodes), np.array(self.kinds)[self.target]

        def total(values: Any) -> Floats:
            return np.bincount(self.source, values, len(self.names)).astype(float)

        peers, switches = total(kind == "gpu"), total(kind == "switch")
        tiered = total((kind == "switch") & (switches[self.target] > 0))
        star = (peers == 0) & (switches <= 1) & (tiered == 0)
        rates = np.minimum(self.capacity, 1e30) * (kind == "gpu")
        mean = total(rates) / np.maximum(peers, 1)
        uneven = total((kind == "gpu") & ~np.isclose(rates, mean[self.source]))
        is_full = peers[nodes] == np.bincount(self.domain)[self.domain] - 1
        regular = star[nodes] | (is_full & (switches + uneven == 0)[nodes])
        return np.isin(self.domain, self.domain[~regular]) & (self.coords.size == 0)

    def neighbours(self, node: int, *kinds: str) -> list[int]:
        """Return the nodes of these kinds to which a node is linked."""
        return [other for other in self.out[node] if self.kinds[other] in kinds]

    def link_name(self, link: int) -> str:
        return f"{self.names[self.source[link]]} → {self.names[self.target[link]]}"

    def cables(self, pairs: Iterable[tuple[int, int]]) -> list[int]:
        """The links, both ways, between each pair of nodes."""
        return [link for a, b in pairs for link in (self.out[a][b], self.out[b][a])]

    def _forwarding_s(self) -> Floats:
        """A switch takes in a whole packet before it passes it on. An ideal pipe has no packets."""
        is_switch = np.array(self.kinds) == "switch"
        packets = is_switch[self.target] * (1 + _QUEUED_PACKETS * is_switch[self.source])
        return np.where(self.capacity < self.bandwidth, packets * PACKET_BYTES / self.capacity, 0.0)

    def _gpu_types(self) -> tuple[list[Gpu], Ints]:
        given = [self.attributes[node]["gpu"] for node in self.gpu_nodes]
        distinct = {id(gpu): gpu for gpu in given}
        types = list(dict.fromkeys(distinct.values()))
        index = {key: types.index(gpu) for key, gpu in distinct.items()}
        return types, np.array([index[id(gpu)] for gpu in given], dtype=np.int64)

    def _domains(self) -> Ints:
        """Find each GPU's scale-up domain: the GPUs that it reaches without a NIC."""
        domain: dict[int, int] = {}
        for first in self.gpu_nodes:
            frontier = [] if first in domain else [first]
            domain.setdefault(first, first)
            while frontier:
                for other in self.out[frontier.pop()]:
                    if other not in domain and self.kinds[other] in ("gpu", "switch"):
                        domain[other] = first
                        frontier.append(other)
        return np.array([domain[node] for node in self.gpu_nodes], dtype=np.int64)
