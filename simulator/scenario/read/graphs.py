"""A user's own graph, checked and put in the form that routing takes."""

import re
from collections import Counter
from collections.abc import Iterator
from contextlib import AbstractContextManager
from dataclasses import replace
from itertools import chain
from typing import Any

import networkx as nx

from simulator import units
from simulator.errors import Problem, ScenarioError, collecting, escaped, refuse, restating, suggest
from simulator.scenario.read.graph_files import read_graph
from simulator.scenario.read.source import Source
from simulator.scenario.schema.chips import check_power_limit, gpu_name, power_limit_warnings
from simulator.scenario.schema.fields import choose, flag
from simulator.scenario.schema.sections import MAX_GPUS
from topologies.graphs import Graph
from topologies.hardware.gpus import GPUS

KINDS = ("gpu", "nic", "switch", "host")
_KEY = "cluster.graph"
_PROBLEMS_SHOWN = 10
# Attributes that change a GPU's figures: the field of each, and how it is read.
_GPU_FIGURES = {
    "flops": ("flops", units.flops),
    "memory": ("memory_bytes", units.size_bytes),
    "memory_bandwidth": ("memory_bandwidth", units.bytes_per_s),
    "power_limit": ("power_limit_w", units.watts),
}
_NODE_NAMES = {
    "kind",
    "gpu",
    "node",
    "rail",
    "pooled",
    "forwards",
    "coords",
    "periods",
    *_GPU_FIGURES,
}
_NODE_NAMES |= {"site", "flow_limit"}
_EDGE_NAMES = {"bandwidth", "latency", "efficiency", "tier"}
_DECORATIONS = {"id", "key", "label", "name", "x", "y", "pos", "color", "shape_type"}  # of editors
_SLOWEST_LINK = 1e5  # bytes/s; anything slower has probably lost its unit


def own_graph(given: Any, source: Source, warnings: list[Problem]) -> Graph:
    """Read and check a user's graph, from a file's path, node-link data or a networkx graph."""
    read = given
    if not isinstance(given, nx.Graph):
        read = read_graph(given if isinstance(given, dict) else source.file(_KEY, given))
    read = _with_safe_names(read)
    graph = _checked(read)
    _check_coords(graph)
    warnings += _warnings(read, graph)
    return graph


def _with_safe_names(given: Any) -> Any:
    """Return the graph with the control characters in its nodes' names spelled out."""
    taken, renamed = set(map(str, given)), {}
    for node in given:
        if (name := escaped(str(node))) != str(node):
            while name in taken:
                name += "'"
            taken.add(name)
            renamed[node] = name
    return nx.relabel_nodes(given, renamed) if renamed else given


def _warnings(given: Any, graph: Graph) -> Iterator[Problem]:
    nodes = ((f"node {node}", data, _NODE_NAMES) for node, data in given.nodes(data=True))
    edges = ((f"edge {a} – {b}", data, _EDGE_NAMES) for a, b, data in given.edges(data=True))
    unknown: dict[str, Problem] = {}
    for owner, data, known in chain(nodes, edges):
        for name in sorted(_lowered(data).keys() - known - _DECORATIONS - unknown.keys()):
            cause = f"{owner}: the attribute {units.shown(name)} is ignored"
            unknown[name] = Problem(_KEY, cause, suggest(name, sorted(known)))
    yield from list(unknown.values())[:_PROBLEMS_SHOWN]
    gpus = dict.fromkeys(data["gpu"] for _, data in graph.nodes(data=True) if "gpu" in data)
    for gpu in list(gpus)[:_PROBLEMS_SHOWN]:
        yield from power_limit_warnings(gpu, _KEY)
    if limits := [data["flow_limit"] for _, data in graph.nodes(data=True) if "flow_limit" in data]:
        if len({data.get("site", 0) for _, data in graph.nodes(data=True) if "gpu" in data}) == 1:
            cause = "flow_limit has no effect, as all the GPUs are at one site"
            yield Problem(_KEY, cause, "give each GPU its site")
        elif (limit := min(limits)) < _SLOWEST_LINK:
            cause = f"flow_limit: a bare {limit:g} is in bytes a second"
            yield Problem(_KEY, cause, f"write its unit, as in {limit:g}Gb/s")
    for a, b, cable in graph.edges(data=True):
        if (bandwidth := cable["bandwidth"]) < _SLOWEST_LINK:
            cause = f"edge {a} – {b}: a bare {bandwidth:g} is in bytes a second"
            yield Problem(_KEY, cause, f"write its unit, as in {bandwidth:g}Gb/s")
            return


def _check_coords(graph: Graph) -> None:
    """Either every GPU has a place on the same axes, or none has."""
    gpus = {node: data for node, data in graph.nodes(data=True) if data["kind"] == "gpu"}
    axes = max(len(data.get(name, ())) for data in gpus.values() for name in ("coords", "periods"))
    for node, data in gpus.items():
        if axes and {len(data.get(name, ())) for name in ("coords", "periods")} != {axes}:
            cause = f"node {node}: on a torus of {axes} axes it needs coords and periods for each"
            raise refuse(_KEY, cause, "write them like coords: 0x3 and periods: 4x4")


def _checked(given: Any) -> Graph:
    """A copy with an edge each way for every cable, and quantities as numbers."""
    graph, problems = Graph(), list[Problem]()
    if len(set(map(str, given))) < len(given):
        name = Counter(map(str, given)).most_common(1)[0][0]
        raise refuse(_KEY, f"node {name}: is named both by a number and by text", "use one of them")
    for node, data in given.nodes(data=True):
        with collecting(problems), _about(f"node {node}"):
            graph.add_node(str(node), **_node(_lowered(data)))
    for a, b, data in given.edges(data=True):
        with collecting(problems), _about(f"edge {a} – {b}"):
            if a == b or given.number_of_edges(a, b) > 1:
                fix = "merge parallel cables into one edge, with the sum of their bandwidths"
                raise refuse("", "is a loop, or is given twice", fix)
            graph.add_edge(str(a), str(b), **(cable := _edge(_lowered(data))))
            if not (given.is_directed() and given.has_edge(b, a)):
                graph.add_edge(str(b), str(a), **cable)
    if (more := len(problems) - _PROBLEMS_SHOWN) > 0:
        problems[_PROBLEMS_SHOWN:] = [Problem(_KEY, f"and {more:,} more")]
    if problems:
        raise ScenarioError(*problems)
    gpus = [node for node, data in graph.nodes(data=True) if data["kind"] == "gpu"]
    if not gpus:
        raise refuse(_KEY, "has no GPU", "give some nodes kind: gpu")
    if len(gpus) > MAX_GPUS:
        cause = f"its {len(gpus):,} GPUs are over the limit of {MAX_GPUS:,}"
        raise refuse(_KEY, cause, "keep the part that the job uses")
    reached = nx.descendants(graph, gpus[0]) | {gpus[0]}
    if apart := [node for node in gpus if node not in reached]:
        raise refuse(
            _KEY, f"is disconnected: no path joins {gpus[0]} and {apart[0]}", "add the missing link"
        )
    return graph


def _about(part: str) -> AbstractContextManager[None]:
    return restating(lambda problem: problem._replace(key=_KEY, cause=f"{part}: {problem.cause}"))


def _lowered(data: dict[Any, Any]) -> dict[str, Any]:
    """Lower-case the attributes' names, and drop the empty values that editors write."""
    pairs = ((name, v.strip() if isinstance(v, str) else v) for name, v in data.items())
    return {str(name).strip().lower(): v for name, v in pairs if v is not None and str(v)}


def _node(data: dict[str, Any]) -> dict[str, Any]:
    if "kind" not in data:
        edge = "" if data else ", or mend the edge that names it"
        raise refuse("", "has no kind", f"give it one of {', '.join(KINDS)}{edge}")
    node: dict[str, Any] = {n: escaped(str(data[n])) for n in ("node", "rail") if n in data}
    node["kind"] = choose(data["kind"], KINDS)
    if "site" in data:
        node["site"] = units.whole(data["site"])
        if not 0 <= node["site"] < MAX_GPUS:
            raise refuse("", "has a site that is out of range", "number the sites from 0")
    if "flow_limit" in data:
        node["flow_limit"] = units.bytes_per_s(data["flow_limit"])
        if node["flow_limit"] < 1:
            raise refuse("", "has a flow_limit that is not above zero", "remove or mend it")
    if "pooled" in data:
        node["pooled"] = flag(data["pooled"])
    if node["kind"] == "host" and "memory" in data:
        node["memory"] = units.size_bytes(data["memory"])
        if node["memory"] < 1:
            raise refuse("", "has a memory that is not above zero", "remove or mend it")
    if node["kind"] == "gpu":
        if "gpu" not in data:
            raise refuse("", "has no gpu type", f"give it gpu: one of {', '.join(GPUS)}")
        changes: dict[str, Any] = {
            f: read(data[n]) for n, (f, read) in _GPU_FIGURES.items() if n in data
        }
        if min(changes.values(), default=1) < 1:
            raise refuse("", "has a GPU figure that is not above zero", "remove or mend it")
        gpu = GPUS[gpu_name(data["gpu"], "the node's flops, memory and memory_bandwidth")]
        node["gpu"] = replace(gpu, **changes) if changes else gpu
        check_power_limit(node["gpu"], "")
        node["forwards"] = flag(data.get("forwards", False))
        for name in data.keys() & {"coords", "periods"}:
            node[name] = tuple(map(int, re.findall(r"\d{1,6}", str(data[name]))))
    return node


def _edge(data: dict[str, Any]) -> dict[str, Any]:
    if "bandwidth" not in data:
        raise refuse("", "has no bandwidth", "give it one, such as 400Gb/s")
    unlimited = str(data["bandwidth"]).lower() in ("inf", "infinity", "unlimited")
    bandwidth = float("inf") if unlimited else units.bytes_per_s(data["bandwidth"])
    latency_s = units.seconds(data.get("latency", 0))
    efficiency = units.share(data.get("efficiency", 1))
    if bandwidth <= 0 or not 0 <= latency_s < 1e6 or not 0 < efficiency <= 1:
        fix = "keep bandwidth above 0, latency at 0 or more, and efficiency above 0 and up to 1"
        raise refuse("", "has a value out of range", fix)
    tier = escaped(str(data.get("tier", "link")))
    return {"bandwidth": bandwidth, "latency": latency_s, "efficiency": efficiency, "tier": tier}


def portable(graph: Graph) -> Graph:
    """Spell a built graph's attributes in text and numbers, which GraphML and JSON can hold."""
    for _, data in graph.nodes(data=True):
        if gpu := data.get("gpu"):
            base = GPUS[gpu.name]
            data["gpu"] = gpu.name
            for name, (field, _) in _GPU_FIGURES.items():
                if getattr(gpu, field) != getattr(base, field):
                    data[name] = getattr(gpu, field)
        for name in data.keys() & {"coords", "periods"}:
            data[name] = "x".join(map(str, data[name]))
    return graph
