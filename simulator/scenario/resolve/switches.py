"""Refuses a fabric that cannot be built from its switches."""

from math import ceil

from simulator.errors import refuse
from simulator.scenario.schema import sections as schema
from topologies.fabrics import clos
from topologies.hardware.cluster import Cluster


def check_switches(section: schema.Fabric, cluster: Cluster) -> None:
    """Refuse planes of a dragonfly, and a `switch_ports` that is too few for some switch."""
    fabric = cluster.fabric
    if fabric.planes > 1 and fabric.kind in clos.DRAGONFLIES:
        cause = f"a {fabric.kind} has one plane"
        raise refuse("cluster.fabric.planes", cause, "remove it, or use kind: fat-tree")
    if "switch_ports" in section.given() and (needed := _ports(cluster)) > fabric.switch_ports:
        cause = f"is {fabric.switch_ports}, but a switch of this {fabric.kind} needs {needed:,}"
        fix = "raise it, or use fewer GPUs, or a lower nodes_per_leaf or nodes_per_pod"
        raise refuse("cluster.fabric.switch_ports", cause, fix)


def _ports(cluster: Cluster) -> int:
    """Return the fewest ports with which the busiest switch can be cabled."""
    per_leaf, per_pod = (min(nodes, cluster.nodes) for nodes in clos.sizes(cluster))
    inside, between = clos.ratios_of(cluster)
    kind, rails, pods = cluster.fabric.kind, clos.rails_of(cluster), ceil(cluster.nodes / per_pod)
    down = per_leaf * cluster.nics_per_node // rails
    leaves = ceil(per_pod / per_leaf) * (1 if kind in clos.SEPARATE_RAILS else rails)
    if kind == "dragonfly":
        return down + leaves - 1 + (pods > 1) * ceil(max(down / between, (pods - 1) / leaves))
    if leaves == pods == 1:
        return down
    up = ceil(down / inside)
    leaf, spine = down + up, leaves + (pods > 1) * ceil(leaves / between)
    return max(leaf, spine, leaves + ceil((pods - 1) / up) if kind == "dragonfly+" else pods)
