"""Dragonflies: groups of switches, with global cables straight from each group to every other."""

from math import ceil

import numpy as np

from topologies.blueprint import Blueprint
from topologies.fabrics import clos
from topologies.hardware.cluster import Cable, Cluster
from topologies.network import Ints
from topologies.sparse import Sparse, ranges

LOCAL, GLOBAL = "local", "global"  # the tiers by which routing knows the groups


def dragonfly(blueprint: Blueprint, cluster: Cluster) -> None:
    """Add a dragonfly: groups of fully meshed leaves, each with a global cable for each NIC."""
    clos.add_leaves(blueprint, cluster)
    per_leaf, per_group = clos.sizes(cluster)
    groups, size = ceil(cluster.nodes / per_group), ceil(min(per_group, cluster.nodes) / per_leaf)
    nics, (local_ratio, global_ratio) = per_leaf * cluster.nics_per_node, clos.ratios_of(cluster)
    # The last group is whole too, since its leaves hold its global cables.
    leaves = blueprint.add("leaf", "switch", np.arange(groups * size)).reshape(groups, size)
    a, b = np.triu_indices(size, 1)
    # A balanced dragonfly has about two local cables for each NIC, so a small group has bundles.
    bundle = max(1, (2 * nics - 1) // max(1, size - 1)) / local_ratio
    blueprint.connect(leaves[:, a], leaves[:, b], cluster.nic, LOCAL, bundle)
    _join_groups(blueprint, leaves, size * nics / global_ratio, cluster.nic)


def dragonfly_plus(blueprint: Blueprint, cluster: Cluster) -> None:
    """Add a dragonfly+: groups of leaves and spines, whose spines hold the global cables."""
    if spines := clos.add_pods(blueprint, cluster):
        ports = spines.per_pod * spines.cables_up
        nodes = blueprint.by_number["spine"][: spines.pods * spines.per_pod]
        _join_groups(blueprint, nodes.reshape(spines.pods, -1), ports, spines.cable)


def global_cables(groups: int, size: int, ports: int) -> Sparse:
    """Count the cables between switches, where each group of `size` has `ports` global ports.

    Every group is cabled alike, and its cables to one other group lie on different switches.
    """
    each, spare = divmod(ports, groups - 1)
    counts = [0] + [
        each + (2 * min(ahead, groups - ahead) <= spare or (2 * ahead == groups and spare % 2))
        for ahead in range(1, groups)
    ]
    first, (a, b) = np.cumsum([0, *counts]), np.triu_indices(groups, 1)
    cables = np.array(counts)[b - a]
    here = (a * size).repeat(cables) + ranges(first[b - a], cables) % size
    there = (b * size).repeat(cables) + ranges(first[groups - b + a], cables) % size
    _, firsts, bundles = np.unique(here * groups * size + there, True, return_counts=True)
    return Sparse(here[firsts], there[firsts], bundles.astype(float)).where(firsts.argsort())


def _join_groups(blueprint: Blueprint, switches: Ints, ports: float, cable: Cable) -> None:
    """Lay the global cables. `switches` has a row for each group."""
    groups, size = switches.shape
    if groups == 1:
        return
    whole = max(round(ports), groups - 1)  # too few ports are split, so that every pair has one
    a, b, count = global_cables(groups, size, whole)
    blueprint.connect(switches.flat[a], switches.flat[b], cable, GLOBAL, count * ports / whole)
