"""Leaf, spine and core switches: rail-optimised fabrics, fat trees and planes."""

from dataclasses import replace
from math import ceil

from topologies.hardware.cluster import Cluster, Fabric, Graph, connect

RADIX = 64  # ports of a switch; a leaf turns half of them to the nodes


def rail(graph: Graph, cluster: Cluster) -> None:
    """Add a rail-optimised fabric: NIC i of every node goes to a leaf of rail i."""
    _clos(graph, cluster, rails=cluster.nics_per_node)


def fat_tree(graph: Graph, cluster: Cluster) -> None:
    """Add a fat tree in which all the NICs of a node go to one leaf."""
    _clos(graph, cluster, rails=1)


def multi_plane(graph: Graph, cluster: Cluster) -> None:
    """Add a separate two-tier fat tree for each rail, as in DeepSeek's cluster."""
    _clos(graph, cluster, rails=cluster.nics_per_node, planes=cluster.nics_per_node)


def sizes(cluster: Cluster) -> tuple[int, int]:
    """Return the nodes under a leaf and in a pod: as given, or as `RADIX` ports allow."""
    fabric = cluster.fabric
    rails = cluster.nics_per_node if fabric.kind in ("rail", "multi-plane") else 1
    per_leaf = fabric.nodes_per_leaf or max(1, RADIX // 2 * rails // cluster.nics_per_node)
    if fabric.nodes_per_pod:
        return min(per_leaf, fabric.nodes_per_pod), fabric.nodes_per_pod
    if ceil(cluster.nodes / per_leaf) * rails <= RADIX or fabric.kind == "multi-plane":
        return per_leaf, cluster.nodes
    return per_leaf, max(1, RADIX // 2 // rails) * per_leaf


def top_tier_is_leaves(fabric: Fabric) -> bool:
    """Tell whether, in a fabric of one pod, a lone oversubscription ratio applies to the leaves.

    If the fabric sets a pod size, that ratio applies between pods instead.
    """
    return len(fabric.oversubscription) == 1 and not fabric.nodes_per_pod


def _clos(graph: Graph, cluster: Cluster, rails: int, planes: int = 1) -> None:
    per_leaf, per_pod = sizes(cluster)
    nics = cluster.nics_per_node
    leaves_per_pod = ceil(per_pod / per_leaf) * rails
    pods: dict[int, dict[str, None]] = {}
    cables = []
    for nic in range(cluster.nodes * nics):
        pod, node = divmod(nic // nics, per_pod)
        leaf = f"leaf{pod * leaves_per_pod + node // per_leaf * rails + nic % rails}"
        pods.setdefault(pod * planes + nic % planes, {})[leaf] = None
        cables.append((f"nic{nic}", leaf))
        if rails > 1:
            graph.nodes[f"nic{nic}"]["rail"] = nic % rails
    graph.add_nodes_from((leaf for leaves in pods.values() for leaf in leaves), kind="switch")
    connect(graph, cables, cluster.nic, "nic")
    one_pod = len(pods) == planes  # spines join a plane's leaves just as they do a pod's
    if one_pod and len(pods[0]) == 1:
        return

    ratios = (1.0, 1.0, *cluster.fabric.oversubscription)
    leaf_ratio, spine_ratio = ratios[-2:]
    if one_pod and top_tier_is_leaves(cluster.fabric):
        leaf_ratio = spine_ratio
    uplinks = per_leaf * nics / rails / leaf_ratio
    spines = max(1, round(uplinks))
    uplink = replace(cluster.nic, bandwidth=cluster.nic.bandwidth * uplinks / spines)
    graph.add_nodes_from((f"spine{s}" for s in range(len(pods) * spines)), kind="switch")
    for pod, leaves in pods.items():
        pairs = [(leaf, f"spine{pod * spines + s}") for leaf in leaves for s in range(spines)]
        connect(graph, pairs, uplink, "leaf-spine")
    if one_pod:
        return

    # Spine s of every pod meets the others at its own set of cores, over bundles of cables.
    cables_up = leaves_per_pod / spine_ratio
    cores = max(1, min(ceil(len(pods) * cables_up / RADIX), int(cables_up)))
    graph.add_nodes_from((f"core{c}" for c in range(spines * cores)), kind="switch")
    pairs = [
        (f"spine{s}", f"core{s % spines * cores + c}")
        for s in range(len(pods) * spines)
        for c in range(cores)
    ]
    bundle = replace(uplink, bandwidth=uplink.bandwidth * cables_up / cores)
    connect(graph, pairs, bundle, "spine-core")
