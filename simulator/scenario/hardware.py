"""The `cluster` section as a description that the graph builders take."""

from dataclasses import replace
from math import inf

from simulator.errors import Problem, refuse
from simulator.scenario import schema
from topologies import clos
from topologies.cluster import Cluster, Fabric
from topologies.gpus import GPUS, Gpu
from topologies.presets import CLUSTERS

_FASTEST_NIC = 200e9  # bytes/s; anything faster was probably meant in bits


def resolve_cluster(section: schema.Cluster, warnings: list[Problem]) -> Cluster:
    if section.preset is None:
        raise refuse("cluster.preset", "is missing", f"use one of {', '.join(CLUSTERS)}")
    if section.gpus is None:
        raise refuse("cluster.gpus", "is missing", "add it, as in {preset: dgx-h100, gpus: 64}")
    preset = CLUSTERS[section.preset]
    per_node = section.gpus_per_node or preset.gpus_per_node
    nics = max(1, per_node * preset.nics_per_node // preset.gpus_per_node)
    cluster = replace(
        preset,
        gpu=_gpu(section.gpu, preset.gpu),
        gpus=section.gpus,
        gpus_per_node=per_node,
        nics_per_node=section.nics_per_node or nics,
        nic=replace(preset.nic, bandwidth=section.nic_bandwidth or preset.nic.bandwidth),
        scale_up=replace(
            preset.scale_up, bandwidth=section.scale_up_bandwidth or preset.scale_up.bandwidth
        ),
    )
    cluster = replace(cluster, fabric=_fabric(section.fabric, cluster, section.preset == "ideal"))
    warnings += _doubts(section, cluster)
    return cluster


def _gpu(section: schema.Gpu, default: Gpu) -> Gpu:
    gpu = GPUS[section.name] if section.name else default
    return replace(
        gpu,
        flops=section.flops or gpu.flops,
        memory_bytes=section.memory or gpu.memory_bytes,
        memory_bandwidth=section.memory_bandwidth or gpu.memory_bandwidth,
    )


def _fabric(section: schema.Fabric, cluster: Cluster, ideal: bool) -> Fabric:
    ratios = tuple(section.oversubscription or ())
    if len(ratios) > 2:
        cause = f"has {len(ratios)} ratios, but only leaves and spines have uplinks"
        raise refuse("cluster.fabric.oversubscription", cause, "give one or two")
    # Unless it is given a hierarchy, the ideal cluster is one switch.
    one_switch = ideal and not (section.oversubscription or section.nodes_per_pod)
    return Fabric(
        section.kind or cluster.fabric.kind,
        ratios,
        section.nodes_per_leaf or (cluster.nodes if one_switch else cluster.fabric.nodes_per_leaf),
        section.nodes_per_pod or cluster.fabric.nodes_per_pod,
    )


def _doubts(section: schema.Cluster, cluster: Cluster) -> list[Problem]:
    doubts = []
    if _FASTEST_NIC < cluster.nic.bandwidth < inf and cluster.gpu.kernels:
        gigabytes = f"{cluster.nic.bandwidth / 1e9:g}"
        cause = f"{gigabytes}GB/s is in bytes, and faster than any NIC"
        doubts.append(Problem("cluster.nic_bandwidth", cause, f"for bits, write {gigabytes}Gb/s"))
    if section.scale_up_bandwidth and cluster.gpus_per_node == 1:
        cause = "has no effect with one GPU a node"
        doubts.append(Problem("cluster.scale_up_bandwidth", cause, "set cluster.gpus_per_node"))
    per_leaf, per_pod = clos.sizes(cluster)
    ratios, key = cluster.fabric.oversubscription, "cluster.fabric.oversubscription"
    if max(ratios, default=1) > 1 and cluster.nodes <= per_leaf:
        cause = f"has no effect: all {cluster.nodes} nodes are under the same leaves"
        doubts.append(Problem(key, cause, "lower cluster.fabric.nodes_per_leaf"))
    elif ratios and cluster.nodes <= per_pod and not clos.top_tier_is_leaves(cluster.fabric):
        cause = f"{ratios[-1]:g} between pods has no effect: all nodes are in one pod"
        doubts.append(Problem(key, cause, "lower cluster.fabric.nodes_per_pod"))
    return doubts
