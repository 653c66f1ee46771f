"""The inside of a node: its GPUs, their scale-up links, its NICs and its host."""

from collections.abc import Callable, Mapping
from dataclasses import replace

import numpy as np

from topologies.blueprint import Blueprint
from topologies.hardware.cluster import Cable, Cluster
from topologies.network import Ints
from topologies.sparse import ranges


def add_servers(blueprint: Blueprint, cluster: Cluster) -> None:
    """Add every node's GPUs and NICs, with the links inside the node."""
    gpus = blueprint.add("gpu", "gpu", numbers := np.arange(cluster.gpus))
    blueprint.describe(gpus, gpu=cluster.gpu, node=numbers // cluster.gpus_per_node)
    if cluster.fabric.kind != "torus":
        WIRINGS[cluster.wiring](blueprint, cluster)
    elif cluster.has_several_pods:  # a torus needs NICs only to join them
        _add_nics(blueprint, cluster)


def _switched(blueprint: Blueprint, cluster: Cluster) -> None:
    """One switch stands for all the NVSwitch chips of a node, or of a rack."""
    size = cluster.gpus_per_domain or cluster.gpus_per_node
    if size > 1:
        _star(blueprint, cluster, "nvswitch", size)
    _add_nics(blueprint, cluster)


def _meshed(blueprint: Blueprint, cluster: Cluster) -> None:
    """Every pair of a node's GPUs has a link of its own, and no more than that."""
    size, gpus = cluster.gpus_per_node, blueprint.by_number["gpu"]
    cable = replace(cluster.scale_up, bandwidth=cluster.scale_up.bandwidth / max(1, size - 1))
    firsts = np.arange(0, cluster.gpus, size)[:, None]
    a, b = (firsts + places for places in np.triu_indices(min(size, cluster.gpus), 1))
    blueprint.connect(gpus[a[b < cluster.gpus]], gpus[b[b < cluster.gpus]], cable, "scale-up")
    _add_nics(blueprint, cluster)


def _pcie(blueprint: Blueprint, cluster: Cluster) -> None:
    """GPUs, NICs and the host are all attached to one PCIe switch."""
    _star(blueprint, cluster, "pcie", cluster.gpus_per_node)
    switches = blueprint.by_number["pcie"].repeat(cluster.nics_per_node)
    _plug_nics(blueprint, cluster, switches, np.arange(len(switches)))


WIRINGS: Mapping[str, Callable[[Blueprint, Cluster], None]] = {
    "switch": _switched,
    "mesh": _meshed,
    "pcie": _pcie,
}


def _star(blueprint: Blueprint, cluster: Cluster, stem: str, size: int) -> None:
    switches = blueprint.add(stem, "switch", np.arange(cluster.gpus) // size)
    blueprint.connect(blueprint.by_number["gpu"], switches, cluster.scale_up, "scale-up")


def _add_nics(blueprint: Blueprint, cluster: Cluster) -> None:
    """Neighbouring GPUs share a NIC if there are fewer NICs, and have several if there are more."""
    firsts = np.arange(cluster.gpus + 1) * cluster.nics_per_node // cluster.gpus_per_node
    counts = np.maximum(1, np.diff(firsts))
    gpus = blueprint.by_number["gpu"].repeat(counts)
    _plug_nics(blueprint, cluster, gpus, ranges(firsts[:-1], counts))


def _plug_nics(blueprint: Blueprint, cluster: Cluster, owners: Ints, numbers: Ints) -> None:
    nics = blueprint.add("nic", "nic", np.arange(cluster.nodes * cluster.nics_per_node))
    # A faster NIC comes with a faster slot, so this link is never the narrower of the two.
    slot = Cable(max(cluster.host_link.bandwidth, 1.25 * cluster.nic.bandwidth))
    blueprint.connect(owners, nics[numbers], slot, "pcie")


def add_hosts(blueprint: Blueprint, cluster: Cluster) -> None:
    """Add each node's host memory, for jobs that offload to it."""
    hosts = blueprint.add("host", "host", np.arange(cluster.nodes))
    if (owners := blueprint.by_number.get("pcie")) is None:
        owners = blueprint.by_number["gpu"]
        hosts = hosts[np.arange(cluster.gpus) // cluster.gpus_per_node]
    blueprint.connect(owners, hosts, cluster.host_link, "host")
