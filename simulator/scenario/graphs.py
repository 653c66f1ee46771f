"""A user's own graph, checked and put in the form that routing takes."""

from typing import Any

import networkx as nx

from simulator.errors import Problem, ScenarioError, refuse
from simulator.scenario import units
from simulator.scenario.fields import choose
from topologies.cluster import Graph
from topologies.gpus import GPUS, Gpu

KINDS = ("gpu", "nic", "switch", "host")
_KEY = "cluster.graph"
_PROBLEMS_SHOWN = 10


def checked_graph(given: Any) -> Graph:
    """A copy with an edge each way for every cable, and quantities as numbers."""
    if given.is_multigraph():
        raise refuse(
            _KEY, "is a multigraph", "merge parallel cables into one edge, and add their bandwidths"
        )
    graph, problems = Graph(), []
    for node, data in given.nodes(data=True):
        try:
            graph.add_node(str(node), **_node(data))
        except ScenarioError as error:
            problems += [
                p._replace(key=_KEY, cause=f"node {node}: {p.cause}") for p in error.problems
            ]
    for a, b, data in given.edges(data=True):
        try:
            graph.add_edge(str(a), str(b), **(cable := _edge(data)))
            if not (given.is_directed() and given.has_edge(b, a)):
                graph.add_edge(str(b), str(a), **cable)
        except ScenarioError as error:
            problems += [
                p._replace(key=_KEY, cause=f"edge {a} – {b}: {p.cause}") for p in error.problems
            ]
    if len(problems) > _PROBLEMS_SHOWN:
        problems[_PROBLEMS_SHOWN:] = [
            Problem(_KEY, f"and {len(problems) - _PROBLEMS_SHOWN:,} more")
        ]
    if problems:
        raise ScenarioError(*problems)
    gpus = [node for node, data in graph.nodes(data=True) if data["kind"] == "gpu"]
    if not gpus:
        raise refuse(_KEY, "has no GPU", "give some nodes kind: gpu")
    reached = nx.descendants(graph, gpus[0]) | {gpus[0]}
    if apart := [node for node in gpus if node not in reached]:
        raise refuse(
            _KEY, f"is disconnected: no path joins {gpus[0]} and {apart[0]}", "add the missing link"
        )
    return graph


def _node(data: dict[str, Any]) -> dict[str, Any]:
    if "kind" not in data:
        raise refuse("", "has no kind", f"give it one of {', '.join(KINDS)}")
    node: dict[str, Any] = {
        name: data[name] for name in ("node", "rail", "forwards") if name in data
    }
    node["kind"] = choose(data["kind"], KINDS)
    if node["kind"] == "gpu":
        gpu = data.get("gpu", "ideal")
        node["gpu"] = gpu if isinstance(gpu, Gpu) else GPUS[choose(gpu, GPUS)]
    return node


def _edge(data: dict[str, Any]) -> dict[str, Any]:
    if "bandwidth" not in data:
        raise refuse("", "has no bandwidth", "give it one, such as 400Gb/s")
    unlimited = data["bandwidth"] == float("inf")
    bandwidth = data["bandwidth"] if unlimited else units.bytes_per_s(data["bandwidth"])
    latency_s, efficiency = (
        units.seconds(data.get("latency", 0)),
        units.share(data.get("efficiency", 1)),
    )
    if bandwidth <= 0 or not 0 <= latency_s < 1e6 or not 0 < efficiency <= 1:
        fix = "keep bandwidth above 0, latency at 0 or more, and efficiency above 0 and up to 1"
        raise refuse("", "has a value out of range", fix)
    tier = str(data.get("tier", "link"))
    return {"bandwidth": bandwidth, "latency": latency_s, "efficiency": efficiency, "tier": tier}
