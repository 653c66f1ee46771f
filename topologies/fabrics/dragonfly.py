"""Dragonflies: groups of switches, with global cables straight from each group to every other."""

from collections import Counter
from dataclasses import replace
from itertools import accumulate, combinations
from math import ceil

from topologies.fabrics import clos
from topologies.hardware.cluster import Cable, Cluster, Graph, connect

LOCAL, GLOBAL = "local", "global"  # the tiers by which routing knows the groups


def dragonfly(graph: Graph, cluster: Cluster) -> None:
    """Add a dragonfly: groups of fully meshed leaves, each with a global cable for each NIC."""
    clos.add_leaves(graph, cluster)
    per_leaf, per_group = clos.sizes(cluster)
    groups, size = ceil(cluster.nodes / per_group), ceil(min(per_group, cluster.nodes) / per_leaf)
    nics, (local_ratio, global_ratio) = per_leaf * cluster.nics_per_node, clos.ratios_of(cluster)
    # The last group is whole too, since its leaves hold its global cables.
    graph.add_nodes_from((f"leaf{n}" for n in range(groups * size)), kind="switch")
    pairs = [
        (f"leaf{group * size + a}", f"leaf{group * size + b}")
        for group in range(groups)
        for a, b in combinations(range(size), 2)
    ]
    # A balanced dragonfly has about two local cables for each NIC, so a small group has bundles.
    bundle = max(1, (2 * nics - 1) // max(1, size - 1)) / local_ratio
    connect(graph, pairs, _times(cluster.nic, bundle), LOCAL)
    _join_groups(graph, "leaf", groups, size, size * nics / global_ratio, cluster.nic)


def dragonfly_plus(graph: Graph, cluster: Cluster) -> None:
    """Add a dragonfly+: groups of leaves and spines, whose spines hold the global cables."""
    if spines := clos.add_pods(graph, cluster):
        ports = spines.per_pod * spines.cables_up
        _join_groups(graph, "spine", spines.pods, spines.per_pod, ports, spines.cable)


def global_cables(groups: int, size: int, ports: int) -> Counter[tuple[int, int]]:
    """Count the cables between switches, where each group of `size` has `ports` global ports.

    Every group is cabled alike, and its cables to one other group lie on different switches.
    """
    each, spare = divmod(ports, groups - 1)
    counts = [0] + [
        each + (2 * min(ahead, groups - ahead) <= spare or (2 * ahead == groups and spare % 2))
        for ahead in range(1, groups)
    ]
    first = [0, *accumulate(counts)]
    return Counter(
        (a * size + (first[b - a] + n) % size, b * size + (first[groups - b + a] + n) % size)
        for a, b in combinations(range(groups), 2)
        for n in range(counts[b - a])
    )


def _join_groups(
    graph: Graph, switch: str, groups: int, size: int, ports: float, cable: Cable
) -> None:
    if groups == 1:
        return
    whole = max(round(ports), groups - 1)  # too few ports are split, so that every pair has one
    for (a, b), count in global_cables(groups, size, whole).items():
        bundle = _times(cable, count * ports / whole)
        connect(graph, [(f"{switch}{a}", f"{switch}{b}")], bundle, GLOBAL)


def _times(cable: Cable, count: float) -> Cable:
    return replace(cable, bandwidth=cable.bandwidth * count)
