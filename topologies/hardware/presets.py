"""The known clusters and fabrics, and the network of each.

Rates are per direction, from stas00/ml-engineering 744d01e; the H800's are from DeepSeek
(arXiv:2505.09343), and AMD nodes' NICs are assumed. Switches and rails follow NVIDIA's DGX SuperPOD
reference architecture. "Azure" is Azure/AI-benchmarking-guide.
"""

from collections.abc import Callable, Mapping
from dataclasses import replace
from math import inf
from typing import NamedTuple

from topologies.blueprint import Blueprint
from topologies.fabrics import clos, dragonfly, torus
from topologies.hardware.cluster import Cable, Cluster, Fabric
from topologies.hardware.constants import collective_fit
from topologies.hardware.gpus import GPUS, Gpu
from topologies.hardware.servers import add_hosts, add_servers
from topologies.network import Network
from topologies.sites import joined

FABRICS: Mapping[str, Callable[[Blueprint, Cluster], None]] = {
    "rail": clos.rail,
    "fat-tree": clos.fat_tree,
    "multi-plane": clos.multi_plane,
    "rail-only": clos.rail_only,
    "dragonfly": dragonfly.dragonfly,
    "dragonfly+": dragonfly.dragonfly_plus,
    "torus": torus.torus,
}


def _scale_up(bandwidth: float, architecture: str) -> Cable:
    """Make a scale-up cable. It has no latency, because NCCL's cost of a step includes that."""
    return Cable(bandwidth, 0.0, collective_fit(architecture).scale_up_efficiency)


# A switch and its cable, from DeepSeek's latencies within a leaf and across leaves. EFA's is
# assumed, so that a 1 KiB all-reduce on two nodes lies within the published 69 to 165 µs.
HOP_LATENCY_S: Mapping[str, float] = {"infiniband": 0.45e-6, "roce": 1e-6, "efa": 10e-6}


def _infiniband(gigabits: float) -> Cable:
    return Cable(gigabits * 1e9 / 8, HOP_LATENCY_S["infiniband"], 0.97)  # published: 95% to 98%


_PCIE3 = Cable(15.75e9, 1e-6, 0.82)  # the payload share is from Azure
_PCIE4 = Cable(31.5e9, 1e-6, 0.82)
_PCIE5 = Cable(63e9, 1e-6, 0.82)
_TPU_HOST = Cable(15e9)
_UNLIMITED = Cable(inf)

_DGX_A100 = Cluster(GPUS["a100"], _scale_up(300e9, "ampere"), _infiniband(200), _PCIE4)
_DGX_H100 = Cluster(GPUS["h100"], _scale_up(450e9, "hopper"), _infiniband(400), _PCIE5)
_DGX_B200 = replace(_DGX_H100, gpu=GPUS["b200"], scale_up=_scale_up(900e9, "blackwell"))
_GB200_NVL72 = replace(
    _DGX_B200,
    gpu=GPUS["gb200"],
    host_link=Cable(225e9, 0.0, 0.89),  # two GPUs share their CPU's 450 GB/s; Azure gets 200
    gpus_per_node=4,
    nics_per_node=4,
    gpus_per_domain=72,
)
_MI300X = replace(_DGX_H100, gpu=GPUS["mi300x"], scale_up=_scale_up(448e9, "cdna3"), wiring="mesh")


# TPU links, pods and hosts are from jax-ml/scaling-book. The v7's links are taken as the v5p's. The
# v6e's and v7's host links, and their 100 Gb/s a chip between pods, are assumed.
def _tpu(
    name: str,
    link: float,
    per_host: int,
    largest_pod: tuple[int, ...],
    wraps_at: int,
    nic: float = 25e9,
    host_link: Cable = _TPU_HOST,
) -> Cluster:
    links = Cable(2 * len(largest_pod) * link, 1e-6, collective_fit("tpu").scale_up_efficiency)
    fabric = Fabric("torus", largest_pod=largest_pod, wraps_at=wraps_at)
    return Cluster(
        GPUS[name],
        links,
        Cable(nic, 5e-6),
        host_link,
        gpus_per_node=per_host,
        nics_per_node=1,
        fabric=fabric,
    )


CLUSTERS: Mapping[str, Cluster] = {
    "dgx-a100": _DGX_A100,
    "dgx-a100-40gb": replace(_DGX_A100, gpu=GPUS["a100-40gb"]),
    "dgx-h100": _DGX_H100,
    "dgx-h200": replace(_DGX_H100, gpu=GPUS["h200"]),
    "h800": replace(_DGX_H100, gpu=GPUS["h800"], scale_up=_scale_up(200e9, "hopper")),
    "dgx-b200": _DGX_B200,
    "dgx-b300": replace(_DGX_B200, gpu=GPUS["b300"], nic=_infiniband(800)),
    "gb200-nvl72": _GB200_NVL72,
    "gb300-nvl72": replace(_GB200_NVL72, gpu=GPUS["gb300"], nic=_infiniband(800)),
    "mi300x": _MI300X,
    "mi325x": replace(_MI300X, gpu=GPUS["mi325x"]),
    "mi355x": replace(_MI300X, gpu=GPUS["mi355x"], scale_up=_scale_up(7 * 76.5e9, "cdna3")),
    "pcie": Cluster(
        GPUS["a100"],
        _PCIE4,
        Cable(12.5e9, 1e-6, 0.95),  # assumed, as in a typical server
        _PCIE4,
        nics_per_node=1,
        wiring="pcie",
        fabric=Fabric("fat-tree"),
    ),
    "tpu-v4": _tpu("tpu-v4", 45e9, 4, (16, 16, 16), 4),
    "tpu-v5e": _tpu("tpu-v5e", 45e9, 8, (16, 16), 16),
    "tpu-v5p": _tpu("tpu-v5p", 90e9, 4, (16, 20, 28), 4),
    "tpu-v6e": _tpu("tpu-v6e", 90e9, 8, (16, 16), 16, 100e9, _PCIE4),
    "tpu-v7": _tpu("tpu-v7", 90e9, 4, (16, 24, 24), 4, 50e9, _PCIE5),
    "ideal": Cluster(
        GPUS["ideal"],
        _UNLIMITED,
        _UNLIMITED,
        _UNLIMITED,
        gpus_per_node=1,
        nics_per_node=1,
        fabric=Fabric("fat-tree"),
    ),
}


class OwnLinks(NamedTuple):
    """The links of a GPU that has no preset, and is not connected as the presets' GPUs are."""

    wiring: str
    scale_up: Cable
    host_link: Cable


# GeForce cards have no peer-to-peer copies, so NCCL stages data in the host. The share is assumed.
_THROUGH_HOST = 0.6
OWN_LINKS: Mapping[str, OwnLinks] = {
    "v100": OwnLinks("switch", _scale_up(150e9, "ampere"), _PCIE3),
    "a800": OwnLinks("switch", _scale_up(200e9, "ampere"), _PCIE4),
    "gh200": OwnLinks("mesh", _DGX_H100.scale_up, Cable(450e9, 0.0, 0.89)),
    "rubin": OwnLinks("switch", _scale_up(1800e9, "blackwell"), Cable(450e9, 0.0, 0.89)),
    "mi350x": OwnLinks("mesh", CLUSTERS["mi355x"].scale_up, _PCIE5),
    "h100-pcie": OwnLinks("pcie", _PCIE5, _PCIE5),
    "a6000": OwnLinks("pcie", _PCIE4, _PCIE4),
    "rtx3090": OwnLinks("pcie", replace(_PCIE4, efficiency=_THROUGH_HOST), _PCIE4),
    "l40s": OwnLinks("pcie", _PCIE4, _PCIE4),
    "rtx4090": OwnLinks("pcie", replace(_PCIE4, efficiency=_THROUGH_HOST), _PCIE4),
    "rtx5090": OwnLinks("pcie", replace(_PCIE5, efficiency=_THROUGH_HOST), _PCIE5),
}


def with_gpu(preset: Cluster, gpu: Gpu) -> Cluster:
    """Put a GPU into a preset's nodes. One of `OWN_LINKS` brings its links, and keeps the NICs."""
    own = OWN_LINKS.get(gpu.name)
    if own is None or preset.gpu.is_ideal:
        return replace(preset, gpu=gpu)
    if preset.wiring == "pcie" and own.wiring != "pcie":  # the PCIe version of an NVLink GPU
        slot = min(own.host_link, _PCIE5, key=lambda cable: cable.bandwidth)
        own = OwnLinks("pcie", slot, slot)
    # Only a chip with the preset's generation of NVLink, or a later one, can fill its racks.
    fills_rack = own.wiring == "switch" and own.scale_up.bandwidth >= preset.scale_up.bandwidth
    rack = preset.gpus_per_domain if fills_rack else None
    fabric = Fabric("fat-tree") if preset.fabric.kind == "torus" else preset.fabric
    return replace(preset, gpu=gpu, gpus_per_domain=rack, fabric=fabric, **own._asdict())


def build_network(cluster: Cluster, hosts: bool = False) -> Network:
    """Build the cluster's network. It has a node for each host's memory only if `hosts` is true."""
    blueprint = Blueprint()
    site = replace(cluster, gpus=cluster.site_gpus)
    add_servers(blueprint, site)
    FABRICS[cluster.fabric.kind](blueprint, site)
    if cluster.sites.count > 1:
        blueprint = joined(blueprint, cluster.sites, site.nodes)
    if hosts:
        add_hosts(blueprint, cluster)
    return blueprint.network()
