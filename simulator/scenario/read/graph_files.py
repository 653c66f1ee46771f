"""GraphML and node-link JSON files as networkx graphs."""

import json
import re
from collections import Counter
from math import isfinite
from pathlib import Path
from typing import Any
from xml.etree.ElementTree import ParseError

import networkx as nx

from simulator.errors import Problem, ScenarioError
from simulator.scenario.read.files import parse_json, read_text
from simulator.scenario.read.source import MAX_GRAPH_BYTES
from topologies.graphs import Graph


def read_graph(given: Path | dict[str, Any]) -> Any:
    """Read a networkx graph from a file, or from node-link data that a scenario holds."""
    where = str(given) if isinstance(given, Path) else ""
    text = read_text(given, MAX_GRAPH_BYTES).strip() if isinstance(given, Path) else ""
    fix = "save it with networkx's write_graphml or node_link_data"
    try:
        if text.startswith("<"):
            return _graphml(text)
        if where and not text.startswith("{"):
            raise ValueError("it is neither GraphML nor node-link JSON" if text else "it is empty")
        return _node_link(parse_json(text, where) if where else given)
    except ScenarioError:
        raise
    except KeyError as error:
        cause = f"is not a graph: it lacks {error}"
    except (
        ParseError,
        nx.NetworkXError,
        ValueError,
        TypeError,
        AttributeError,
        RecursionError,
    ) as error:
        cause = f"is not a graph: {error}"
    raise ScenarioError(Problem("" if where else "cluster.graph", cause, fix, where))


def write_graph(graph: Graph, path: Path) -> None:
    """Write a graph as node-link JSON if the name ends in .json, and otherwise as GraphML."""
    if path.suffix.lower() != ".json":
        nx.write_graphml(graph, path)
        return
    path.write_text(json.dumps(node_link_data(graph), indent=1) + "\n", encoding="utf-8")


def node_link_data(graph: Graph) -> Any:
    """Return a graph as node-link data that strict JSON can hold."""
    data = nx.node_link_data(graph, edges="edges")
    for edge in data["edges"]:
        if not isfinite(edge["bandwidth"]):  # JSON has no infinity
            edge["bandwidth"] = "unlimited"
    return data


def _graphml(text: str) -> Any:
    if "<!ENTITY" in text:
        raise ValueError("it defines XML entities")
    graph = nx.parse_graphml(re.sub(r"\A<\?xml[^>]*>", "", text))  # the text is decoded already
    for _, data in graph.nodes(data=True):
        data.update(graph.graph.get("node_default", {}) | data)
    for *_, data in graph.edges(data=True):
        data.update(graph.graph.get("edge_default", {}) | data)
    return graph


def _node_link(data: Any) -> Any:
    """Networkx would let the last of two nodes or edges of one name stand for both."""
    names = Counter(repr(node["id"]) for node in data["nodes"] if "id" in node)
    if twice := [name for name, count in names.items() if count > 1]:
        raise ValueError(f"the node {twice[0][:60]} is given twice")
    edges = "links" if "links" in data else "edges"
    return nx.node_link_graph(data | {"multigraph": True}, edges=edges)
