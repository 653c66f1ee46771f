"""Networks to and from networkx graphs. A run on a preset needs neither, and never imports this."""

from typing import TYPE_CHECKING, TypeAlias

import networkx as nx
import numpy as np

from topologies.hardware.cluster import Cable
from topologies.network import Network

if TYPE_CHECKING:
    Graph: TypeAlias = nx.DiGraph[str]
else:
    Graph = nx.DiGraph


def connect(graph: Graph, pairs: list[tuple[str, str]], cable: Cable, tier: str) -> None:
    """Lay a cable, as an edge each way, between each pair of nodes."""
    graph.add_edges_from(
        (edge for a, b in pairs for edge in ((a, b), (b, a))),
        bandwidth=cable.bandwidth,
        latency=cable.latency_s,
        efficiency=cable.efficiency,
        tier=tier,
    )


def network_of(graph: Graph) -> Network:
    """Number a checked graph's nodes and links, in the graph's order."""
    number = {name: node for node, name in enumerate(graph)}
    nodes = [data for _, data in graph.nodes(data=True)]
    names = dict.fromkeys(name for data in nodes for name in data if name != "kind")
    edges = list(graph.edges(data=True))
    links = {(a, b): link for link, (a, b, _) in enumerate(edges)}
    tiers: dict[str, int] = {}
    tier = [tiers.setdefault(data["tier"], len(tiers)) for _, _, data in edges]
    return Network(
        names=list(graph),
        kinds=np.array([data["kind"] for data in nodes]),
        attributes={n: np.fromiter((data.get(n) for data in nodes), object) for n in names},
        source=np.array([number[a] for a, _, _ in edges], np.int64),
        target=np.array([number[b] for _, b, _ in edges], np.int64),
        back=np.array([links[b, a] for a, b, _ in edges], np.int64),
        bandwidth=np.array([data["bandwidth"] for _, _, data in edges], float),
        efficiency=np.array([data["efficiency"] for _, _, data in edges], float),
        cable_latency_s=np.array([data["latency"] for _, _, data in edges], float),
        tier=np.array(tier, np.int64),
        tier_names=tuple(tiers),
    )


def graph_of(network: Network) -> Graph:
    """Return a new graph of a network, with an edge each way for every cable."""
    graph, names = Graph(), list(network.names)
    columns = {"kind": network.kinds, **network.attributes}
    for name, *values in zip(names, *(column.tolist() for column in columns.values())):
        graph.add_node(name, **{key: v for key, v in zip(columns, values) if v is not None})
    links = network.bandwidth, network.cable_latency_s, network.efficiency, network.tiers
    graph.add_edges_from(
        (names[a], names[b], {"bandwidth": rate, "latency": s, "efficiency": share, "tier": tier})
        for a, b, rate, s, share, tier in zip(
            *(column.tolist() for column in (network.source, network.target, *links))
        )
    )
    return graph
