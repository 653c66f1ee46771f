"""The inside of a node: its GPUs, their scale-up links, its NICs and its host."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from itertools import combinations

from topologies.hardware.cluster import Cable, Cluster, Graph, connect


def add_servers(graph: Graph, cluster: Cluster) -> None:
    """Add every node's GPUs and NICs to the graph, with the links inside the node."""
    for node in range(cluster.nodes):
        names = [f"gpu{gpu}" for gpu in cluster.gpus_of(node)]
        graph.add_nodes_from(names, kind="gpu", gpu=cluster.gpu, node=node)
    if cluster.fabric.kind != "torus":
        WIRINGS[cluster.wiring](graph, cluster)
    elif cluster.has_several_pods:  # a torus needs NICs only to join them
        _add_nics(graph, cluster)


def _switched(graph: Graph, cluster: Cluster) -> None:
    """One switch stands for all the NVSwitch chips of a node, or of a rack."""
    size = cluster.gpus_per_domain or cluster.gpus_per_node
    if size > 1:
        _star(graph, cluster, "nvswitch", size)
    _add_nics(graph, cluster)


def _meshed(graph: Graph, cluster: Cluster) -> None:
    """Every pair of a node's GPUs has a link of its own, and no more than that."""
    peers = max(1, cluster.gpus_per_node - 1)
    cable = replace(cluster.scale_up, bandwidth=cluster.scale_up.bandwidth / peers)
    pairs = [
        pair for node in range(cluster.nodes) for pair in combinations(cluster.gpus_of(node), 2)
    ]
    connect(graph, [(f"gpu{a}", f"gpu{b}") for a, b in pairs], cable, "scale-up")
    _add_nics(graph, cluster)


def _pcie(graph: Graph, cluster: Cluster) -> None:
    """GPUs, NICs and the host are all attached to one PCIe switch."""
    _star(graph, cluster, "pcie", cluster.gpus_per_node)
    nics = range(cluster.nodes * cluster.nics_per_node)
    _plug_nics(graph, cluster, [(f"pcie{n // cluster.nics_per_node}", f"nic{n}") for n in nics])


WIRINGS: Mapping[str, Callable[[Graph, Cluster], None]] = {
    "switch": _switched,
    "mesh": _meshed,
    "pcie": _pcie,
}


def _star(graph: Graph, cluster: Cluster, switch: str, size: int) -> None:
    pairs = [(f"gpu{gpu}", f"{switch}{gpu // size}") for gpu in range(cluster.gpus)]
    graph.add_nodes_from(dict.fromkeys(name for _, name in pairs), kind="switch")
    connect(graph, pairs, cluster.scale_up, "scale-up")


def _add_nics(graph: Graph, cluster: Cluster) -> None:
    """Neighbouring GPUs share a NIC if there are fewer NICs, and have several if there are more."""
    gpus, nics = cluster.gpus_per_node, cluster.nics_per_node
    pairs = []
    for gpu in range(cluster.gpus):
        first = gpu * nics // gpus
        for nic in range(first, max(first + 1, (gpu + 1) * nics // gpus)):
            pairs.append((f"gpu{gpu}", f"nic{nic}"))
    _plug_nics(graph, cluster, pairs)


def _plug_nics(graph: Graph, cluster: Cluster, pairs: list[tuple[str, str]]) -> None:
    nics = range(cluster.nodes * cluster.nics_per_node)
    graph.add_nodes_from((f"nic{nic}" for nic in nics), kind="nic")
    # A faster NIC comes with a faster slot, so this link is never the narrower of the two.
    connect(
        graph, pairs, Cable(max(cluster.host_link.bandwidth, 1.25 * cluster.nic.bandwidth)), "pcie"
    )


def add_hosts(graph: Graph, cluster: Cluster) -> None:
    """Add each node's host memory, for jobs that offload to it."""
    pairs = [
        (f"pcie{node}" if f"pcie{node}" in graph else f"gpu{gpu}", f"host{node}")
        for node in range(cluster.nodes)
        for gpu in cluster.gpus_of(node)
    ]
    graph.add_nodes_from((host for _, host in pairs), kind="host")
    connect(graph, pairs, cluster.host_link, "host")
