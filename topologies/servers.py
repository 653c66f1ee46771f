"""The inside of a node: its GPUs, their scale-up links, its NICs and its host."""

from topologies.cluster import Cable, Cluster, Graph, connect


def add_servers(graph: Graph, cluster: Cluster) -> None:
    """Add every node. One switch stands for all of a node's NVSwitch chips."""
    for node in range(cluster.nodes):
        names = [f"gpu{gpu}" for gpu in cluster.gpus_of(node)]
        graph.add_nodes_from(names, kind="gpu", gpu=cluster.gpu, node=node)
    if cluster.gpus_per_node > 1:
        pairs = [(f"gpu{g}", f"nvswitch{g // cluster.gpus_per_node}") for g in range(cluster.gpus)]
        graph.add_nodes_from((switch for _, switch in pairs), kind="switch")
        connect(graph, pairs, cluster.scale_up, "scale-up")
    _add_nics(graph, cluster)


def _add_nics(graph: Graph, cluster: Cluster) -> None:
    gpus, nics = cluster.gpus_per_node, cluster.nics_per_node
    graph.add_nodes_from((f"nic{nic}" for nic in range(cluster.nodes * nics)), kind="nic")
    pairs = []
    for gpu in range(cluster.gpus):
        first = gpu * nics // gpus
        for nic in range(first, max(first + 1, (gpu + 1) * nics // gpus)):
            pairs.append((f"gpu{gpu}", f"nic{nic}"))
    # A faster NIC comes with a faster slot, so this link is never the narrower of the two.
    slot = Cable(max(cluster.host_link.bandwidth, 1.25 * cluster.nic.bandwidth))
    connect(graph, pairs, slot, "pcie")


def add_hosts(graph: Graph, cluster: Cluster) -> None:
    """Add each node's host memory, for jobs that offload to it."""
    pairs = [(f"gpu{g}", f"host{g // cluster.gpus_per_node}") for g in range(cluster.gpus)]
    graph.add_nodes_from((host for _, host in pairs), kind="host")
    connect(graph, pairs, cluster.host_link, "host")
