"""The inside of each host, from a preset or from a GPU matrix, and the fabric around them."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import combinations
from typing import NamedTuple

import networkx as nx

from simulator.errors import refuse
from simulator.importers.cluster.fabric import DegradedLink, Fabric, Findings, Nic, tier_between
from simulator.importers.cluster.gpu_matrix import GpuMatrix
from simulator.importers.cluster.hostlists import some
from topologies.graphs import Graph, connect
from topologies.hardware.cluster import Cable, Cluster

# One NVLink's rate each way, from NVIDIA's datasheets. It doubled with the fifth generation.
NVLINK_BANDWIDTH, NVLINK5_BANDWIDTH = 25e9, 50e9


class Inside(NamedTuple):
    """The links between one node's GPUs."""

    links: list[tuple[str, str, Cable]]  # from a GPU to another, or to `nvswitch` or `pcie`
    forwards: bool = False  # GPUs pass traffic on between those that have no link


def preset_inside(cluster: Cluster) -> Inside:
    """Wire a node as its preset does."""
    gpus = [f"gpu{gpu}" for gpu in range(cluster.gpus_per_node)]
    if cluster.wiring == "mesh":
        share = cluster.scale_up.bandwidth / max(1, len(gpus) - 1)
        cable = replace(cluster.scale_up, bandwidth=share)
        return Inside([(a, b, cable) for a, b in combinations(gpus, 2)])
    if (cluster.gpus_per_domain or len(gpus)) == 1:
        return Inside([])
    switch = "pcie" if cluster.wiring == "pcie" else "nvswitch"
    return Inside([(gpu, switch, cluster.scale_up) for gpu in gpus])


def matrix_inside(matrix: GpuMatrix, cluster: Cluster, findings: Findings) -> Inside:
    """Wire a node as its matrix says, at the rates of the cluster's GPU."""
    fifth = cluster.gpu.architecture.startswith("blackwell")
    rate = NVLINK5_BANDWIDTH if fifth else NVLINK_BANDWIDTH
    most = round(min(cluster.scale_up.bandwidth, 1e15) / rate) * (cluster.wiring == "switch")
    counts = matrix.links_of_gpus(most)
    if max(counts) > most:
        cause = f"the matrix gives a GPU {max(counts)} NVLinks, but the preset has {most}"
        raise refuse("cluster", cause, "set the cluster.preset or cluster.gpu of that node")
    if any(counts):
        findings.assumed.append(f"An NVLink carries {rate / 1e9:g} GB/s each way.")

    def nvlinks(count: int) -> Cable:
        return replace(cluster.scale_up, bandwidth=count * rate)

    if matrix.is_switched(most):
        findings.assumed.append(f"NV{max(counts)} counts all of a GPU's links, to an NVSwitch.")
        findings.degraded_links.extend(
            DegradedLink(
                source=f"GPU{gpu} of every host",
                target="NVSwitch",
                speed=f"NV{count}",
                bandwidth=count * rate,
                usual_bandwidth=max(counts) * rate,
            )
            for gpu, count in enumerate(counts)
            if count < max(counts)
        )
        return Inside([(f"gpu{gpu}", "nvswitch", nvlinks(n)) for gpu, n in enumerate(counts)])

    pairs = list(combinations(range(matrix.gpus), 2))
    linked = [(a, b) for a, b in pairs if matrix.nvlinks[a][b]]
    links = [(f"gpu{a}", f"gpu{b}", nvlinks(matrix.nvlinks[a][b])) for a, b in linked]
    if len(linked) == len(pairs):
        return Inside(links)
    if all(counts) and nx.is_connected(nx.Graph(linked)):
        findings.assumed.append("Traffic between GPUs with no NVLink passes through a third.")
        return Inside(links, forwards=True)
    findings.assumed.append(
        "Not all GPUs are joined by NVLink. They and the NICs share one PCIe switch, with no cost"
        " for crossing between CPU sockets."
    )
    pcie = cluster.scale_up if cluster.wiring == "pcie" else cluster.host_link
    return Inside(links + [(f"gpu{gpu}", "pcie", pcie) for gpu in range(matrix.gpus)])


def cluster_graph(
    fabric: Fabric, cluster: Cluster, matrix: GpuMatrix | None, findings: Findings
) -> Graph:
    """Build the graph. A host's parts are named after it, as in node01/gpu0."""
    inside = matrix_inside(matrix, cluster, findings) if matrix else preset_inside(cluster)
    racks = _racks(fabric, cluster, findings)
    rails = _rails(fabric.hosts)
    graph, unmatched, slots = Graph(), [], max(map(len, rails.values()))
    for host, nics in fabric.hosts.items():
        _add_gpus(graph, host, cluster, inside, racks.get(host, host))
        if not (pairs := matrix and _nearest_nics(matrix, nics)):
            pairs = _nics_in_order(cluster.gpus_per_node, rails[host], slots)
            unmatched.append(host)
        _add_nics(graph, host, cluster, nics, rails[host], pairs)
    if unmatched and not any(other == "pcie" for _, other, _ in inside.links):
        which = f" The matrix does not match the NICs of {some(unmatched)}." * bool(matrix)
        findings.assumed.append(f"GPUs take a host's NICs in the order of their names.{which}")
    graph.add_nodes_from(fabric.levels, kind="switch")
    for (a, b), bandwidth in fabric.trunks.items():
        tier = tier_between(fabric.levels[a], fabric.levels[b])
        connect(graph, [(a, b)], replace(cluster.nic, bandwidth=bandwidth), tier)
    return graph


def _racks(fabric: Fabric, cluster: Cluster, findings: Findings) -> dict[str, str]:
    """Each host's rack, where one NVSwitch joins several hosts."""
    size = (cluster.gpus_per_domain or 0) // cluster.gpus_per_node
    if size < 2:
        return {}
    if fabric.blocks:
        findings.assumed.append("Each of Slurm's blocks is one NVLink domain.")
        return dict(fabric.blocks)
    findings.assumed.append(f"Every {size} hosts in turn form one NVLink domain.")
    return {host: f"rack{number // size}" for number, host in enumerate(fabric.hosts)}


def _add_gpus(graph: Graph, host: str, cluster: Cluster, inside: Inside, rack: str) -> None:
    gpus = [f"{host}/gpu{gpu}" for gpu in range(cluster.gpus_per_node)]
    forwards = {"forwards": True} if inside.forwards else {}
    graph.add_nodes_from(gpus, kind="gpu", gpu=cluster.gpu, node=host, **forwards)
    for gpu, other, cable in inside.links:
        name = f"{rack if other == 'nvswitch' else host}/{other}"
        if name not in graph:
            graph.add_node(name, kind="switch")
        connect(graph, [(f"{host}/{gpu}", name)], cable, "scale-up")
    graph.add_node(memory := f"{host}/host", kind="host")
    owners = [f"{host}/pcie"] if f"{host}/pcie" in graph else gpus
    connect(graph, [(owner, memory) for owner in owners], cluster.host_link, "host")


def _rails(hosts: Mapping[str, Sequence[Nic]]) -> dict[str, list[int]]:
    """Each NIC's rail. In a host that lacks one, the others keep the rails of a whole host's."""
    devices = {host: tuple(nic.device for nic in nics) for host, nics in hosts.items()}
    usual = [names for names, _ in Counter(devices.values()).most_common(8)]
    rails = {}
    for host, own in devices.items():
        whole = max((names for names in (own, *usual) if set(own) <= set(names)), key=len)
        rails[host] = [whole.index(device) for device in own]
    return rails


def _nics_in_order(gpus: int, rails: Sequence[int], slots: int) -> list[tuple[int, int]]:
    """Pair GPUs with NICs as a preset does. A GPU whose NIC is missing takes the next one."""
    slots = slots if rails[-1] >= len(rails) else len(rails)
    pairs = []
    for gpu in range(gpus):
        first = gpu * slots // gpus
        for slot in range(first, max(first + 1, (gpu + 1) * slots // gpus)):
            pairs.append((gpu, min(range(len(rails)), key=lambda n: abs(rails[n] - slot))))
    return pairs


def _nearest_nics(matrix: GpuMatrix, nics: Sequence[Nic]) -> list[tuple[int, int]]:
    """Pair each GPU with its nearest NIC, matching NICs by name, or else by their order."""
    names = [_device(nic.device) for nic in nics]
    if not set(names) <= matrix.nics.keys():
        names = matrix.compute_nics()
    if len(names) != len(nics):
        return []
    return [(gpu, names.index(name)) for gpu, name in enumerate(matrix.nearest(names))]


def _device(name: str) -> str:
    """Mellanox's driver describes the device mlx5_0 as HCA-1."""
    return f"mlx5_{int(found[1]) - 1}" if (found := re.fullmatch(r"HCA-(\d{1,3})", name)) else name


def _add_nics(
    graph: Graph,
    host: str,
    cluster: Cluster,
    nics: Sequence[Nic],
    rails: Sequence[int],
    pairs: list[tuple[int, int]],
) -> None:
    on_rails = len({nic.switch for nic in nics}) > 1
    for number, (nic, rail) in enumerate(zip(nics, rails)):
        name = f"{host}/{nic.device}"
        graph.add_node(name, kind="nic", **({"rail": rail} if on_rails else {}))
        connect(graph, [(name, nic.switch)], replace(cluster.nic, bandwidth=nic.bandwidth), "nic")
        owners = [f"{host}/gpu{gpu}" for gpu, chosen in pairs if chosen == number]
        if f"{host}/pcie" in graph:
            owners = [f"{host}/pcie"]
        # As in a preset, the slot is never narrower than the NIC in it.
        slot = Cable(max(cluster.host_link.bandwidth, 1.25 * nic.bandwidth))
        connect(graph, [(owner, name) for owner in owners], slot, "pcie")
