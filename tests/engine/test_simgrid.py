"""Link sharing against SimGrid's, as tests/data/record_simgrid.py recorded it."""

import json

import networkx as nx
import pytest
from helpers import DATA

import simulator
from simulator.ops import compute, recv, send

CASES = [json.loads(line) for line in (DATA / "simgrid-flows.jsonl").read_text().splitlines()]


@pytest.mark.parametrize("case", CASES, ids=range(len(CASES)))
def test_random_flows_end_when_simgrid_ends_them(case):
    """Each flow has GPUs of its own at its two hosts, since one pair's sends would run in turn."""
    graph, programs = nx.DiGraph(), []
    graph.add_nodes_from(range(len(case["cables"]) + 1), kind="switch")
    for node, parent, up, down in case["cables"]:
        graph.add_edge(node, parent, bandwidth=up * 1e6)
        graph.add_edge(parent, node, bandwidth=down * 1e6)
    for source, target, megabytes, start_ms in case["flows"]:
        sender = len(programs)
        for rank, host in enumerate((source, target), sender):
            graph.add_node(f"gpu{rank}", kind="gpu", gpu="ideal")
            graph.add_edge(f"gpu{rank}", host, bandwidth="unlimited")
        programs += [[compute(start_ms / 1e3), send(megabytes * 1e6, sender + 1)], [recv(sender)]]
    ends_s = simulator.replay(programs, graph).ranks["end_s"][::2]
    assert list(ends_s) == pytest.approx(case["ends_s"], rel=1e-6)
