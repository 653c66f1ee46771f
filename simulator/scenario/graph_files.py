"""GraphML and node-link JSON files as networkx graphs."""

import json
import re
from pathlib import Path
from typing import Any
from xml.etree.ElementTree import ParseError

import networkx as nx

from simulator.errors import Problem, ScenarioError
from simulator.scenario.files import read_text

MAX_GRAPH_BYTES = 2**28


def read_graph(path: Path) -> Any:
    text = read_text(path, MAX_GRAPH_BYTES).strip()
    where, fix = str(path), "save it with networkx's write_graphml or node_link_data"
    try:
        return _graphml(text) if text.startswith("<") else _node_link(json.loads(text))
    except json.JSONDecodeError as error:
        where, cause = f"{path}:{error.lineno}", f"is neither GraphML nor JSON: {error.msg}"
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
    raise ScenarioError(Problem("", cause, fix, where))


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
    return nx.node_link_graph(data, edges="links" if "links" in data else "edges")
