"""Leaf, spine and core switches: rail-optimised fabrics, fat trees and planes."""

from dataclasses import replace
from math import ceil
from typing import NamedTuple

import numpy as np

from topologies.blueprint import Blueprint
from topologies.hardware.cluster import Cable, Cluster, Fabric
from topologies.network import Ints, in_order

DRAGONFLIES = ("dragonfly", "dragonfly+")
SEPARATE_RAILS = ("multi-plane", "rail-only")  # no switch joins two rails


class Spines(NamedTuple):
    """The spines of a fabric, which are numbered tree by tree and pod by pod."""

    trees: int  # networks that never meet
    pods: int  # in each tree
    per_pod: int
    cable: Cable  # to a leaf
    cables_up: float  # from each spine


def rail(blueprint: Blueprint, cluster: Cluster) -> None:
    """Add a rail-optimised fabric: NIC i of every node goes to a leaf of rail i."""
    _clos(blueprint, cluster)


def rail_only(blueprint: Blueprint, cluster: Cluster) -> None:
    """Add rails that no switch joins. Each is one switch, or a tree if it needs more ports."""
    _clos(blueprint, cluster)


def fat_tree(blueprint: Blueprint, cluster: Cluster) -> None:
    """Add a fat tree in which all the NICs of a node go to one leaf."""
    _clos(blueprint, cluster)


def multi_plane(blueprint: Blueprint, cluster: Cluster) -> None:
    """Add a separate two-tier fat tree for each rail, as in DeepSeek's cluster."""
    _clos(blueprint, cluster)


def rails_of(cluster: Cluster) -> int:
    """Return the number of leaves over which a node's NICs are spread, in each plane."""
    return cluster.nics_per_node if cluster.fabric.kind in ("rail", *SEPARATE_RAILS) else 1


def sizes(cluster: Cluster) -> tuple[int, int]:
    """Return the nodes under a leaf and in a pod: as given, or as the switches' ports allow."""
    fabric, rails, nodes = cluster.fabric, rails_of(cluster), cluster.nodes
    ports = fabric.switch_ports
    down = ports // (4 if fabric.kind == "dragonfly" else 2)
    if fabric.kind == "rail-only" and nodes <= ports and not fabric.nodes_per_pod:
        down = ports  # a rail's only switch needs no uplinks
    per_leaf = fabric.nodes_per_leaf or max(1, down * rails // cluster.nics_per_node)
    if fabric.nodes_per_pod:
        return min(per_leaf, fabric.nodes_per_pod), fabric.nodes_per_pod
    leaves, joined = ceil(nodes / per_leaf), 1 if fabric.kind in SEPARATE_RAILS else rails
    if fabric.kind in DRAGONFLIES:  # the fewest groups, of equal size
        return per_leaf, ceil(leaves / ceil(leaves / (ports // 2))) * per_leaf
    if leaves * joined <= ports or fabric.kind == "multi-plane":
        return per_leaf, nodes
    return per_leaf, max(1, ports // 2 // joined) * per_leaf


def top_tier_is_leaves(fabric: Fabric) -> bool:
    """Tell whether, in a fabric of one pod, a lone oversubscription ratio applies to the leaves.

    If the fabric sets a pod size, or is a dragonfly, that ratio applies between pods instead.
    """
    between_pods = fabric.nodes_per_pod or fabric.kind in DRAGONFLIES
    return len(fabric.oversubscription) == 1 and not between_pods


def ratios_of(cluster: Cluster) -> tuple[float, float]:
    """Return the oversubscription inside a pod, and that between pods."""
    inside, between = (1.0, 1.0, *cluster.fabric.oversubscription)[-2:]
    one_pod = cluster.nodes <= sizes(cluster)[1]
    return between if one_pod and top_tier_is_leaves(cluster.fabric) else inside, between


def nic_cable(cluster: Cluster) -> Cable:
    """Return the cable from a NIC to the leaf of one plane."""
    return replace(cluster.nic, bandwidth=cluster.nic.bandwidth / cluster.fabric.planes)


def add_leaves(blueprint: Blueprint, cluster: Cluster) -> tuple[Ints, Ints, Ints]:
    """Add the leaves with their NICs' cables, and return them with each one's tree and pod."""
    per_leaf, per_pod = sizes(cluster)
    nics, rails, fabric = cluster.nics_per_node, rails_of(cluster), cluster.fabric
    apart = rails if fabric.kind in SEPARATE_RAILS else 1
    leaves_per_pod = ceil(per_pod / per_leaf) * rails
    leaves_per_plane = ceil(cluster.nodes / per_pod) * leaves_per_pod
    plane, nic = np.divmod(np.arange(fabric.planes * cluster.nodes * nics), cluster.nodes * nics)
    pod, node = np.divmod(nic // nics, per_pod)
    leaf = plane * leaves_per_plane + pod * leaves_per_pod + node // per_leaf * rails + nic % rails
    tree = plane * apart + nic % apart
    order = np.argsort(in_order(tree * (pod[-1] + 1) + pod)[1], kind="stable")  # pod by pod
    blueprint.add("leaf", "switch", leaf[order])
    leaf, nodes = blueprint.by_number["leaf"][leaf], blueprint.by_number["nic"]
    blueprint.connect(nodes[nic], leaf, nic_cable(cluster), "nic")
    if rails > 1:
        blueprint.describe(nodes, rail=np.arange(len(nodes)) % rails)
    leaves, first = np.unique(leaf, return_index=True)
    return leaves, tree[first], pod[first]


def add_pods(blueprint: Blueprint, cluster: Cluster) -> Spines | None:
    """Add the leaves, and the spines of each pod. Return the spines, unless one pod is all."""
    leaves, tree, pod = add_leaves(blueprint, cluster)
    trees, count = int(tree.max()) + 1, int(pod.max()) + 1
    if count == 1 and len(leaves) == trees:
        return None
    per_leaf, per_pod = sizes(cluster)
    rails, cable = rails_of(cluster), nic_cable(cluster)
    leaf_ratio, spine_ratio = ratios_of(cluster)
    uplinks = per_leaf * cluster.nics_per_node / rails / leaf_ratio
    spines = max(1, round(uplinks))
    uplink = replace(cable, bandwidth=cable.bandwidth * uplinks / spines)
    nodes = blueprint.add("spine", "switch", np.arange(trees * count * spines))
    above = nodes.reshape(trees, count, spines)[tree, pod]
    blueprint.connect(leaves[:, None], above, uplink, "leaf-spine")
    below = ceil(per_pod / per_leaf) * rails * cluster.fabric.planes // trees
    return Spines(trees, count, spines, uplink, below / spine_ratio) if count > 1 else None


def _clos(blueprint: Blueprint, cluster: Cluster) -> None:
    if not (spines := add_pods(blueprint, cluster)):
        return
    # Spine s of every pod meets the others at its own set of cores, over bundles of cables.
    trees, pods, per_pod, uplink, cables_up = spines
    cores = max(1, min(ceil(pods * cables_up / cluster.fabric.switch_ports), int(cables_up)))
    above = blueprint.add("core", "switch", np.arange(trees * per_pod * cores))
    below = blueprint.by_number["spine"].reshape(trees, pods, per_pod, 1)
    bundle = replace(uplink, bandwidth=uplink.bandwidth * cables_up / cores)
    blueprint.connect(below, above.reshape(trees, 1, per_pod, cores), bundle, "spine-core")
