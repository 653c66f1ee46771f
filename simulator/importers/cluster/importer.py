"""Turns the files that describe a cluster into its graph."""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

from simulator.errors import refuse, refuse_file
from simulator.importers.cluster import gpu_matrix, ibnetdiscover, slurm
from simulator.importers.cluster.fabric import Fabric, Findings, without_idle_leaves
from simulator.importers.cluster.gpu_matrix import GpuMatrix
from simulator.importers.cluster.hostlists import expand, natural, some
from simulator.importers.cluster.infiniband import host_of, infiniband_fabric
from simulator.importers.cluster.nodes import cluster_graph
from simulator.scenario.read.graphs import portable
from simulator.scenario.read.source import Overrides, load
from simulator.scenario.resolve.clusters import cluster_overrides, hardware_of
from simulator.scenario.resolve.job_size import check_cables
from simulator.scenario.schema import sections as schema
from simulator.scenario.schema.fields import argument, validated
from topologies.graphs import Graph
from topologies.hardware.cluster import Cluster
from topologies.hardware.presets import CLUSTERS

MAX_FILE_BYTES = 64 * 2**20
CABLES, SLURM, MATRIX = "ibnetdiscover's output", "Slurm's topology", "nvidia-smi's matrix"
_FORMATS: Mapping[str, Callable[[str], bool]] = {
    CABLES: ibnetdiscover.is_ibnetdiscover,
    SLURM: slurm.is_slurm,
    MATRIX: gpu_matrix.is_gpu_matrix,
}
# A terminal's colours and underlining. Pasting often drops the escape character alone.
_STYLE = re.compile(r"(?:\x1b|\^\[)?\[[0-9;]++m")
_NODE_KEYS = ("preset", "gpu", "gpus_per_node", "gpus_per_domain", "scale_up_bandwidth")
_FABRIC_KEYS = ("nics_per_node", "nic_bandwidth", "fabric.oversubscription")
# The keys that each kind of file settles.
_SETTLED = {
    CABLES: ("gpus", *_FABRIC_KEYS),
    SLURM: ("gpus",),
    MATRIX: ("gpus_per_node", "scale_up_bandwidth"),
}
# The commonest node whose GPUs have each number of NVLinks.
_BY_NVLINKS: Mapping[int | None, Mapping[str, Any]] = {
    0: {"preset": "pcie"},
    6: {"preset": "dgx-a100", "gpu": {"name": "v100"}, "nic_bandwidth": "100Gb/s"},
    8: {"preset": "h800"},
    12: {"preset": "dgx-a100"},
}


@dataclass(frozen=True)
class ImportedCluster:
    """A cluster's graph, and what was found on the way to it."""

    graph: Graph
    _hosts: list[str]
    _findings: Findings

    def summary(self) -> dict[str, Any]:
        """The report that `clustersim import cluster --json` prints."""
        kinds = [data["kind"] for _, data in self.graph.nodes(data=True)]
        counts = {"gpus": kinds.count("gpu"), "nics": kinds.count("nic")}
        return counts | {"hosts": list(self._hosts)} | asdict(self._findings)


def import_cluster(
    files: Iterable[tuple[str, str]], overrides: Overrides | None = None, hosts: str | None = None
) -> ImportedCluster:
    """Build a graph from files, each given as its text and its name. `hosts` is a hostlist."""
    texts, findings = _by_format(files), Findings()
    wanted = None if hosts is None else argument("hosts", expand, str(hosts))
    if wanted == []:
        raise refuse("hosts", "names no host", "write it like node[01-08]")
    matrix = gpu_matrix.read_matrix(*texts[MATRIX]) if MATRIX in texts else None
    cluster = _node(cluster_overrides(overrides or {}), list(texts), matrix, findings)
    groups = slurm.read_groups(*texts[SLURM], findings) if SLURM in texts else []
    if CABLES in texts:
        fabric = _cabled(*texts[CABLES], groups, wanted, findings)
    else:
        fabric = _uncabled(groups, cluster, matrix, wanted, findings)
    if (gpus := len(fabric.hosts) * cluster.gpus_per_node) > schema.MAX_GPUS:
        cause = f"their {gpus:,} GPUs are over the limit of {schema.MAX_GPUS:,}"
        raise refuse("hosts", cause, "choose some with --hosts")
    check_cables(replace(cluster, gpus=gpus))
    graph = portable(
        cluster_graph(without_idle_leaves(fabric, findings), cluster, matrix, findings)
    )
    return ImportedCluster(graph, list(fabric.hosts), findings)


def _by_format(files: Iterable[tuple[str, str]]) -> dict[str, tuple[str, str]]:
    texts: dict[str, tuple[str, str]] = {}
    for styled, name in files:
        text = _STYLE.sub("", styled.replace("\x1b[m", ""))
        kinds = [kind for kind, matches in _FORMATS.items() if matches(text)]
        if not kinds:
            cause = "is not a description of a cluster" if text.strip() else "is empty"
            fix = "give Slurm's topology, or the output of ibnetdiscover or nvidia-smi topo -m"
            raise refuse_file(name, cause, fix)
        for kind in kinds:
            if kind in texts:
                raise refuse_file(
                    name, f"is {kind}, and so is {texts[kind][1]}", "give one of them"
                )
            texts[kind] = (text, name)
    if not texts:
        raise refuse("files", "none is given", "give at least one")
    return texts


def _node(
    settings: dict[str, Any], kinds: Sequence[str], matrix: GpuMatrix | None, findings: Findings
) -> Cluster:
    """The preset with the user's changes, for all that the files do not say."""
    given = _checked(settings, kinds)
    section: dict[str, Any] = {"gpus": 1}
    if not given.preset:
        section |= _likeliest_node(given.gpu.name, matrix)
    if matrix:
        section["gpus_per_node"] = matrix.gpus
        if matrix.nics:
            section["nics_per_node"] = len(matrix.compute_nics())
    cluster = hardware_of(section, settings).described
    if not isinstance(cluster, Cluster) or cluster.fabric.kind == "torus":
        raise refuse("cluster.preset", "is a torus, which has no switches", "use a GPU's preset")
    if given.gpus and cluster.gpus % cluster.gpus_per_node:
        raise refuse("cluster.gpus", f"is not whole nodes of {cluster.gpus_per_node}", "round it")
    preset = given.preset or section["preset"]
    findings.assumed.append(
        f"Every host has {cluster.gpus_per_node} × {cluster.gpu.name}, and is like a node of"
        f" {preset} in all that the files do not say. Set cluster.preset or cluster.gpu if not."
    )
    return cluster


def _likeliest_node(gpu: str | None, matrix: GpuMatrix | None) -> Mapping[str, Any]:
    """The keys of the node that has this GPU, or else as many NVLinks as the matrix."""
    links = max(matrix.links_of_gpus()) if matrix else None
    own = [name for name, preset in CLUSTERS.items() if preset.gpu.name == gpu]
    if own and links != 0:
        return {"preset": own[0]}
    return _BY_NVLINKS.get(links, {"preset": "dgx-h100"})


def _checked(settings: dict[str, Any], kinds: Sequence[str]) -> schema.Cluster:
    """The cluster's keys that the user set. Those that could not change the graph are refused."""
    source = load({"cluster": {}}, settings)
    with source.locating():
        section = validated(schema.Scenario, source.data).cluster
    given = [key for key in section.given() if key != "fabric"]
    given += [f"fabric.{key}" for key in section.fabric.given()]
    fix = "set it in the scenario that uses the graph, or edit the graph"
    if "seed" in source.data:
        raise refuse("seed", "is not kept in a graph", "set it in the scenario")
    for key in given:
        if key not in ("gpus", *_NODE_KEYS, *_FABRIC_KEYS):
            raise refuse(f"cluster.{key}", "has no effect on an imported graph", fix)
        if by := [kind for kind in kinds if key in _SETTLED[kind]]:
            instead = "choose hosts with --hosts" if key == "gpus" else "edit the graph instead"
            raise refuse(f"cluster.{key}", f"is settled by {by[0]}", instead)
    return section


def _cabled(
    text: str,
    name: str,
    groups: Sequence[slurm.Group],
    wanted: list[str] | None,
    findings: Findings,
) -> Fabric:
    """The fabric of ibnetdiscover. Slurm's topology, if given, says which hosts run jobs."""
    links = ibnetdiscover.read_links(text, name, findings)
    if groups:
        findings.assumed.append("Slurm's topology gives the hosts, and ibnetdiscover the cables.")
    if groups and not wanted:
        listed = sorted({host for group in groups for host in group.nodes}, key=natural)
        cabled = {host_of(link.a.description) for link in links if link.a.kind == "adapter"}
        if not (wanted := [host for host in listed if host in cabled]):
            cause = f"has none of the hosts in Slurm's topology: {some(listed)}"
            raise refuse_file(name, cause, "give files of one cluster, or only one of these two")
        if absent := [host for host in listed if host not in cabled]:
            findings.left_out.append(f"Slurm's hosts that no adapter names: {some(absent)}.")
    blocks = {host: group.name for group in groups if group.is_block for host in group.nodes}
    return replace(infiniband_fabric(links, name, wanted, findings), blocks=blocks)


def _uncabled(
    groups: Sequence[slurm.Group],
    cluster: Cluster,
    matrix: GpuMatrix | None,
    wanted: list[str] | None,
    findings: Findings,
) -> Fabric:
    """The fabric of Slurm's topology or, with only a matrix, of one switch."""
    if not groups:
        if wanted:
            raise refuse("hosts", f"{MATRIX} names no hosts", "set cluster.gpus instead")
        groups = [slurm.Group("leaf0", [f"node{n}" for n in range(cluster.nodes)], [])]
        findings.assumed.append(
            "No file describes the fabric, so one switch joins the hosts. Set cluster.gpus to"
            " change their number."
        )
    findings.assumed.append(
        f"NICs: {cluster.nics_per_node} a host, of {cluster.nic.bandwidth * 8 / 1e9:g} Gb/s each."
        " Set cluster.nics_per_node or cluster.nic_bandwidth if not."
    )
    if matrix and (far := [nic for nic in matrix.nics if nic not in matrix.compute_nics()]):
        findings.left_out.append(f"NICs of the matrix that no GPU would choose: {some(far)}.")
    fabric = slurm.slurm_fabric(groups, cluster, wanted, findings)
    if fabric.trunks:
        ratios = " and ".join(f"{ratio:g}:1" for ratio in cluster.fabric.oversubscription or (1,))
        findings.assumed.append(
            f"Oversubscription is {ratios}, since Slurm's topology counts no cables. Set"
            " cluster.fabric.oversubscription if not."
        )
    return fabric
