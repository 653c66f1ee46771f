"""Warnings about `cluster` keys that have no effect, or whose unit looks wrong."""

from collections.abc import Iterator
from math import inf, prod

from simulator.errors import Problem, idle
from simulator.scenario.schema import sections as schema
from simulator.scenario.schema.chips import power_limit_warnings
from topologies.fabrics import clos
from topologies.hardware.cluster import Cluster
from topologies.hardware.gpus import Gpu
from topologies.hardware.presets import CLUSTERS

_FASTEST_NIC = 200e9  # bytes/s; anything faster was probably meant in bits


def reduces_in_switch(gpu: Gpu) -> bool:
    """Tell whether this GPU's scale-up switch can do reductions (NVLS)."""
    return bool(gpu.collectives and gpu.collectives.in_switch)


def cluster_warnings(section: schema.Cluster, cluster: Cluster) -> Iterator[Problem]:
    """Yield a warning for each doubtful key of a preset's `cluster` section."""
    fabric = cluster.fabric
    yield from power_limit_warnings(cluster.gpu, "cluster.gpu.power_limit")
    if cluster.gpu.announced:
        cause = f"the {cluster.gpu.name} is only announced: its figures are its maker's claims"
        yield Problem("cluster.gpu", cause)
    if cluster.wiring == "pcie" and CLUSTERS[str(section.preset)].wiring != "pcie":
        cause = (
            f"the {cluster.gpu.name} has only PCIe, which joins a node's GPUs in place of the links"
            f" of {section.preset}"
        )
        yield Problem("cluster.gpu", cause, "use preset: pcie, and give the node's NICs")
    if _FASTEST_NIC < cluster.nic.bandwidth < inf and not cluster.gpu.is_ideal:
        gigabytes = f"{cluster.nic.bandwidth / 1e9:g}"
        cause = f"{gigabytes}GB/s is in bytes, and faster than any NIC"
        yield Problem("cluster.nic_bandwidth", cause, f"for bits, write {gigabytes}Gb/s")
    alone = (cluster.gpus_per_domain or cluster.gpus_per_node) == 1 and not fabric.shape
    if section.scale_up_bandwidth and alone:
        reason = "with one GPU a node"
        yield idle("cluster.scale_up_bandwidth", reason, "set cluster.gpus_per_node")
    if section.gpus_per_domain and fabric.shape:
        yield idle("cluster.gpus_per_domain", "on a torus", "set cluster.fabric.shape")
    if section.collective_algorithm == "in-switch" and not reduces_in_switch(cluster.gpu):
        yield idle("cluster.collective_algorithm", f": {cluster.gpu.name} switches cannot reduce")
    per_leaf, per_pod = clos.sizes(cluster)
    if prod(fabric.shape) == cluster.gpus and fabric.shape:
        unused = ["fabric.routing"] * (section.fabric.routing == "ecmp")
        of_switches = ("nodes_per_leaf", "nodes_per_pod", "switch_ports", "planes")
        unused += [f"fabric.{k}" for k in section.fabric.given() if k in of_switches]
        unused += ["nics_per_node"] * bool(section.nics_per_node)
        unused += ["nic_bandwidth"] * bool(section.nic_bandwidth and not cluster.gpu.is_ideal)
        for name in unused:
            yield idle(f"cluster.{name}", "on a torus of one pod")
    ratios, key = fabric.oversubscription, "cluster.fabric.oversubscription"
    if max(ratios, default=1) == 1:
        return
    if prod(fabric.shape) == cluster.gpus:
        yield idle(key, "on a torus of one pod")
    elif cluster.nodes <= per_leaf:
        reason = f": all {cluster.nodes} nodes are under the same leaves"
        yield idle(key, reason, "lower cluster.fabric.nodes_per_leaf")
    elif ratios[-1] > 1 and cluster.nodes <= per_pod and not clos.top_tier_is_leaves(fabric):
        fix, item = "lower cluster.fabric.nodes_per_pod", f"{ratios[-1]:g} between pods"
        yield idle(key, ": all nodes are in one pod", fix, item)
