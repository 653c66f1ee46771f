"""The public functions. docs/api.md is their manual."""

from collections.abc import Mapping
from typing import Any

import networkx as nx
import numpy as np

from simulator.engine.inputs import Conditions, Placed
from simulator.handwritten import Programs, workload_of
from simulator.outcome.outcome import Outcome
from simulator.result import Result
from simulator.scenario import schema
from simulator.scenario.fields import validated
from simulator.scenario.graphs import checked_graph
from simulator.scenario.hardware import resolve_cluster
from simulator.scenario.setup import prepare
from simulator.scenario.source import Given, Overrides, load
from simulator.simulation import run_jobs, simulate
from topologies.cluster import Graph
from topologies.network import Network
from topologies.presets import build_graph
from topologies.routing import Router, Routing


def run(scenario: Given, overrides: Overrides = None, *, fold: bool = True) -> Result:
    """Simulate a scenario: a shipped one's name, a path, or a mapping.

    `overrides` sets dotted keys. With `fold=False` every rank is replayed, for the same answer.

    >>> run("classroom-gpipe", {"batch.global": 4}).summary()["step_time_s"]
    0.021
    """
    return Result(simulate(prepare(scenario, overrides), fold))


def topology(cluster: Mapping[str, Any]) -> Graph:
    """The networkx graph of a scenario's `cluster` section, to look at or to edit.

    >>> topology({"preset": "dgx-h100", "gpus": 16}).edges["nic3", "leaf3"]["bandwidth"]
    50000000000.0
    """
    section = validated(schema.Scenario, load({"cluster": cluster}).data).cluster
    return build_graph(resolve_cluster(section, []))


_graph_of = topology


def replay(programs: Programs, topology: Graph | Mapping[str, Any]) -> Result:
    """Replay your own op streams on a networkx graph, or on a `cluster` section.

    `programs` has a list of ops for each rank; rank i runs on the graph's i-th GPU.

    >>> from simulator.ops import recv, send
    >>> cluster = {"preset": "ideal", "gpus": 2, "nic_bandwidth": "1GB/s"}
    >>> replay([[send("2GB", to=1)], [recv(0)]], cluster).summary()["step_time_s"]
    2.0
    """
    graph = checked_graph(topology) if isinstance(topology, nx.Graph) else _graph_of(topology)
    router = Router(Network(graph), Routing())
    workload = workload_of(programs, len(router.network.gpu_nodes))
    jobs = [Placed(workload, np.arange(len(workload.programs)))]
    return Result(Outcome("replay", run_jobs(router, jobs, Conditions()), workload))
