"""The `cluster` section as hardware: a preset's description, or a user's own graph."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from math import inf, prod
from typing import TYPE_CHECKING

from simulator.errors import Problem, idle, refuse
from simulator.scenario.read.source import Source
from simulator.scenario.resolve import job_size
from simulator.scenario.resolve.hardware_warnings import cluster_warnings, reduces_in_switch
from simulator.scenario.resolve.racks import segment_gpus
from simulator.scenario.resolve.sites import at_every_site, one_site
from simulator.scenario.resolve.switches import check_switches
from simulator.scenario.schema import sections as schema
from simulator.scenario.schema.chips import check_power_limit
from topologies.fabrics import clos, torus
from topologies.hardware.cluster import Cluster, Fabric
from topologies.hardware.gpus import GPUS, PCIE_PARTS, Gpu
from topologies.hardware.hosts import is_card, usual_host_bytes
from topologies.hardware.presets import CLUSTERS, build_network, with_gpu
from topologies.network import Ints, Network
from topologies.routing.router import Router, Routing

if TYPE_CHECKING:
    from topologies.graphs import Graph


@dataclass(frozen=True, eq=False)
class Hardware:
    """A cluster and how it is routed. A preset's network is built only when it is needed."""

    described: Cluster | Network
    routing: Routing
    section: schema.Cluster

    @cached_property
    def nodes(self) -> list[list[int]]:
        """The GPUs of each node."""
        cluster = self.described
        if isinstance(cluster, Cluster):
            gpus, size = list(range(cluster.gpus)), cluster.gpus_per_node
            return [gpus[first : first + size] for first in gpus[::size]]
        nodes: dict[object, list[int]] = {}
        named = cluster.attribute("node", None)[cluster.gpu_nodes]
        for gpu, (name, domain) in enumerate(zip(named, cluster.domain.tolist())):
            nodes.setdefault((domain,) if name is None else name, []).append(gpu)
        return list(nodes.values())

    @property
    def gpus(self) -> int:
        return sum(map(len, self.nodes))

    def gpu(self, index: int) -> Gpu:
        cluster = self.described
        return (
            cluster.gpu
            if isinstance(cluster, Cluster)
            else cluster.gpu_types[int(cluster.gpu_type[index])]
        )

    @cached_property
    def host_bytes(self) -> float:
        """The host memory of a node. By default it is that of the GPU's usual server."""
        cluster = self.described
        if self.section.host_memory:
            return self.section.host_memory
        if isinstance(cluster, Cluster):
            return usual_host_bytes(cluster.gpu, cluster.wiring == "pcie")
        stated: list[float] = list(filter(None, cluster.attribute("memory", None)))
        return min(stated, default=usual_host_bytes(self.gpu(0), is_card(self.gpu(0))))

    def sites_of(self, gpus: Ints) -> Ints:
        """The site of each of these GPUs."""
        cluster = self.described
        return gpus // cluster.site_gpus if isinstance(cluster, Cluster) else cluster.site[gpus]

    def spans_domains(self, groups: Ints) -> bool:
        """Whether any of these groups, a row of GPUs each, needs more than scale-up links."""
        cluster = self.described
        if isinstance(cluster, Cluster):
            pod = prod(cluster.fabric.shape) if cluster.fabric.shape else None
            size = pod or cluster.gpus_per_domain or cluster.gpus_per_node
            domains = groups - groups % cluster.site_gpus % size  # as their first GPUs
        else:
            domains = cluster.domain[groups]
        return bool((domains != domains[:, :1]).any())

    def network(self, hosts: bool = False) -> Network:
        """Return the numbered graph. A preset's has host nodes only if `hosts` is true."""
        cluster = self.described
        return build_network(cluster, hosts) if isinstance(cluster, Cluster) else cluster

    def portable_graph(self) -> "Graph":
        """Return a new graph, with hosts, whose attributes GraphML and JSON can hold."""
        from simulator.scenario.read.graphs import portable
        from topologies.graphs import graph_of

        graph = graph_of(self.network(hosts=True))
        if not isinstance(self.described, Cluster):
            return portable(graph)
        for _, data in graph.nodes(data=True):
            if data["kind"] == "host" and self.host_bytes < inf:
                data["memory"] = self.host_bytes
            if data["kind"] == "switch":
                data["pooled"] = True
        return portable(graph)

    def router(self, hosts: bool = False) -> Router:
        if isinstance(self.described, Cluster):
            return _cached_router(self.described, hosts, self.routing)
        return Router(self.described, self.routing)


@lru_cache(maxsize=2)
def _cached_router(cluster: Cluster, hosts: bool, routing: Routing) -> Router:
    """Build a router, which is cached with its routes for the next run on the same cluster."""
    return Router(build_network(cluster, hosts), routing)


def resolve_hardware(
    section: schema.Cluster,
    seed: int,
    source: Source,
    warnings: list[Problem],
    layouts: Sequence[schema.Parallel] = (),
) -> Hardware:
    """Turn the `cluster` section into hardware, and warn of its keys that have no effect.

    The jobs' `layouts` decide how much of each rack they are given.
    """
    fabric = section.fabric
    hashed = fabric.routing == "ecmp"
    routing = Routing(
        fabric.routing,
        section.collective_algorithm,
        fabric.queue_pairs,
        seed * hashed,
        fabric.lossless,
    )
    if fabric.queue_pairs > 1 and not hashed:
        warnings.append(idle("cluster.fabric.queue_pairs", "without routing: ecmp"))
    if not fabric.lossless and not hashed:
        warnings.append(idle("cluster.fabric.lossless", "without routing: ecmp"))
    if section.graph is None:
        section = one_site(section, warnings)
        cluster = _cluster(section, layouts)
        warnings += cluster_warnings(section, cluster)
        return Hardware(at_every_site(cluster, section.sites), routing, section)
    given = [*section.given(), *(f"fabric.{name}" for name in fabric.given())]
    usable = (
        "graph",
        "gpus",
        "host_memory",
        "collective_algorithm",
        "prices",
        "fabric",
        "fabric.switch_ports",
        "fabric.routing",
        "fabric.queue_pairs",
        "fabric.lossless",
    )
    if unusable := [name for name in given if name not in usable]:
        raise refuse(
            f"cluster.{unusable[0]}",
            "cannot change a graph of your own",
            "remove the key (in an override, set it to null), and edit the graph instead",
        )
    from simulator.scenario.read.graphs import own_graph
    from topologies.graphs import network_of

    network = network_of(own_graph(section.graph, source, warnings))
    hardware = Hardware(network, routing, section)
    types = hardware.network().gpu_types
    if section.collective_algorithm == "in-switch" and not any(map(reduces_in_switch, types)):
        reason = ": these GPUs' switches cannot reduce"
        warnings.append(idle("cluster.collective_algorithm", reason))
    if section.gpus not in (None, hardware.gpus):
        cause = f"is {section.gpus}, but the graph has {hardware.gpus}"
        raise refuse("cluster.gpus", cause, "to use only some, set placement.gpus")
    return hardware


def _cluster(section: schema.Cluster, layouts: Sequence[schema.Parallel]) -> Cluster:
    if section.preset is None:
        raise refuse("cluster.preset", "is missing", f"use one of {', '.join(CLUSTERS)}")
    if section.gpus is None:
        raise refuse("cluster.gpus", "is missing", "add it, as in {preset: dgx-h100, gpus: 64}")
    preset = CLUSTERS[section.preset]
    preset = with_gpu(preset, _gpu(section.gpu, preset))
    per_node = section.gpus_per_node or preset.gpus_per_node
    nics = max(1, per_node * preset.nics_per_node // preset.gpus_per_node)
    rack = preset.gpus_per_domain
    domain = section.gpus_per_domain or (
        rack and segment_gpus(rack, per_node, section.gpus, layouts)
    )
    if domain and (domain % per_node or preset.wiring != "switch"):
        cause = (
            f"{domain} GPUs under one switch cannot be made of this preset's nodes of {per_node}"
        )
        raise refuse(
            "cluster.gpus_per_domain", cause, "use whole nodes of a preset with NVSwitches"
        )
    scale_up = section.scale_up_bandwidth or preset.scale_up.bandwidth
    if scale_up == inf and section.fabric.kind == "torus":
        scale_up = section.nic_bandwidth or inf  # the same bandwidth a GPU as on the ideal switch
    cluster = replace(
        preset,
        gpus=section.gpus,
        gpus_per_node=per_node,
        gpus_per_domain=domain,
        nics_per_node=section.nics_per_node or nics,
        nic=replace(preset.nic, bandwidth=section.nic_bandwidth or preset.nic.bandwidth),
        scale_up=replace(preset.scale_up, bandwidth=scale_up),
    )
    cluster = replace(cluster, fabric=_fabric(section.fabric, cluster, section.preset == "ideal"))
    job_size.check_cables(cluster)
    check_switches(section.fabric, cluster)
    return _with_latency(cluster, section.fabric.latency)


def _with_latency(cluster: Cluster, hop_s: float | None) -> Cluster:
    """A fabric's cables are like its NICs', but a torus's are the chips' own links."""
    if hop_s is None:
        return cluster
    if cluster.fabric.kind == "torus":
        return replace(cluster, scale_up=replace(cluster.scale_up, latency_s=hop_s))
    return replace(cluster, nic=replace(cluster.nic, latency_s=hop_s))


def _gpu(section: schema.Gpu, preset: Cluster) -> Gpu:
    gpu = GPUS[section.name] if section.name else preset.gpu
    if preset.wiring == "pcie":
        gpu = PCIE_PARTS.get(gpu.name, gpu)
    gpu = replace(
        gpu,
        flops=section.flops or gpu.flops,
        memory_bytes=section.memory or gpu.memory_bytes,
        memory_bandwidth=section.memory_bandwidth or gpu.memory_bandwidth,
        power_limit_w=section.power_limit,
    )
    check_power_limit(gpu, "cluster.gpu.power_limit")
    return gpu


def _fabric(section: schema.Fabric, cluster: Cluster, ideal: bool) -> Fabric:
    kind, ratios = section.kind or cluster.fabric.kind, tuple(section.oversubscription or ())
    if len(ratios) > 2:
        cause = f"has {len(ratios)} ratios, but only leaves and spines have uplinks"
        raise refuse("cluster.fabric.oversubscription", cause, "give one or two")
    if section.shape and kind != "torus":
        raise refuse("cluster.fabric.shape", f"a {kind} fabric has no shape", "set kind: torus")
    if section.nodes_per_pod and kind == "multi-plane":
        raise refuse(
            "cluster.fabric.nodes_per_pod", "planes have two tiers, and no pods", "remove it"
        )
    # Unless it is given a hierarchy, the ideal cluster is one switch.
    tiered = ratios or section.nodes_per_pod or "switch_ports" in section.given()
    one_switch = ideal and not (tiered or kind in clos.DRAGONFLIES)
    return replace(
        cluster.fabric,
        kind=kind,
        oversubscription=ratios,
        nodes_per_leaf=section.nodes_per_leaf or (cluster.nodes if one_switch else None),
        nodes_per_pod=section.nodes_per_pod,
        switch_ports=section.switch_ports,
        planes=section.planes,
        shape=_pod_shape(tuple(section.shape or ()), cluster) if kind == "torus" else (),
    )


def _pod_shape(shape: tuple[int, ...], cluster: Cluster) -> tuple[int, ...]:
    largest, key = cluster.fabric.largest_pod, "cluster.fabric.shape"
    usual = torus.default_shape(cluster.gpus, largest, cluster.fabric.wraps_at)
    if largest and len(shape) == len(largest) + 1 and prod(shape) == cluster.gpus:
        shape = shape[1:]  # the first number counts the pods
    fix = f"use {'x'.join(map(str, usual))}"
    if len(shape) > len(usual) or (largest and prod(shape) > prod(largest)):
        raise refuse(key, f"is more than one pod of {cluster.gpu.name} can be", fix)
    if cluster.gpus % prod(shape):
        raise refuse(key, f"pods of {prod(shape)} do not divide {cluster.gpus} GPUs", fix)
    return shape or usual
