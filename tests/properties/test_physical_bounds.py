"""No collective beats its slowest path's latency or its narrowest cut, as networkx finds them."""

from itertools import combinations, product
from random import Random

import networkx as nx
import pytest

import simulator
from simulator.engine.fold import traffic
from topologies.collectives.plans import KINDS

WAYS = [(kind, None) for kind in KINDS] + [
    *product(["all_reduce"], ["ring", "tree", "in-switch", "hierarchical"]),
    *product(["all_gather", "reduce_scatter"], ["ring", "pat", "hierarchical"]),
]


def random_graph(random):
    """Nodes with a switch or a partial mesh inside, on a few switches that are linked at random."""
    graph = nx.Graph()

    def link(*ends):
        latency = random.choice([0, 1e-6, 1e-6, 1e-6, 1e-3, 0.03])
        graph.add_edge(*ends, bandwidth=random.choice([1e9, 25e9, 25e9, 300e9]), latency=latency)

    switches = [f"switch{n}" for n in range(random.randint(1, 4))]
    graph.add_nodes_from(switches, kind="switch")
    for n, (a, b) in enumerate(combinations(switches, 2)):
        if switches.index(b) == switches.index(a) + 1 or n % 2:
            link(a, b)
    width, inside = random.choice([1, 2, 4]), random.choice(["switch", "mesh", "flat"])
    for node in range(random.randint(2, 5 if width < 4 else 2)):
        gpus = [f"gpu{node}.{n}" for n in range(width)]
        graph.add_nodes_from(gpus, kind="gpu", gpu="h100", forwards=inside == "mesh")
        for n, gpu in enumerate(gpus):
            if inside == "flat":
                link(gpu, random.choice(switches))
                continue
            graph.add_node(f"nic{gpu}", kind="nic")
            link(gpu, f"nic{gpu}"), link(f"nic{gpu}", random.choice(switches))
            if inside == "switch":
                graph.add_node(f"nvswitch{node}", kind="switch")
                link(gpu, f"nvswitch{node}")
            elif n:
                link(gpu, gpus[n - 1]), link(gpu, random.choice(gpus[:n]))
    return graph


def assert_bounded(graph, random):
    gpus = [name for name, kind in graph.nodes(data="kind") if kind == "gpu"]
    ranks = random.sample(range(len(gpus)), min(len(gpus), random.randint(2, 10)))
    members, n = [gpus[rank] for rank in ranks], len(ranks)
    far = {a: nx.single_source_dijkstra_path_length(graph, a, weight="latency") for a in members}
    cuts = {b: nx.minimum_cut(graph, members[0], b, "bandwidth") for b in members[1:]}
    for (kind, algorithm), size in product(WAYS, (1e3, 1e10)):
        try:
            time_s = simulator.collective(kind, size, graph, ranks, algorithm=algorithm).time_s
        except simulator.ScenarioError as refusal:
            assert "cannot run this" in str(refusal)
            continue
        sources = members[:1] if kind in ("broadcast", "reduce", "send_recv") else members
        targets = members[1:2] if kind == "send_recv" else members[1:]
        least_s = [far[a][b] for a in sources for b in targets]
        for rate, (side, _) in (cuts[b] for b in targets):
            near = len(side & set(members))
            most, pairs = max(near, n - near) / n, near * (n - near) / n**2
            share = {"all_gather": most, "reduce_scatter": most, "all_to_all": pairs}.get(kind, 1)
            least_s.append(size * share / rate)
        assert time_s >= max(least_s) * (1 - 1e-5), (kind, algorithm, size, ranks)


@pytest.mark.parametrize("seed", range(10))
def test_on_random_graphs(seed):
    assert_bounded(random_graph(Random(seed)), Random(seed))


@pytest.mark.parametrize("preset", ["dgx-h100", "mi300x", "pcie", "tpu-v5e"])
def test_on_presets(preset):
    assert_bounded(simulator.topology({"preset": preset, "gpus": 16}), Random(preset))


@pytest.mark.parametrize("in_bulk", [False, True])
def test_two_sites_pay_for_each_crossing_and_no_more(in_bulk, monkeypatch):
    monkeypatch.setattr(traffic, "_most_paired", lambda *_: 0 if in_bulk else 10**6)
    fabric = {"kind": "fat-tree", "nodes_per_leaf": 2}
    graph = nx.Graph(simulator.topology({"preset": "dgx-a100", "gpus": 32, "fabric": fabric}))
    graph.remove_nodes_from([name for name in graph if name.startswith("spine")])
    graph.add_edge("leaf0", "leaf1", bandwidth="400Gb/s", latency="20ms")
    # A ring crosses twice, and an all-reduce goes round it twice.
    for kind, crossings in {"all_to_all": 1, "broadcast": 1, "all_gather": 2}.items():
        time_s = simulator.collective(kind, "1KB", graph).time_s
        assert time_s == pytest.approx(crossings * 0.02, rel=0.02)
    time_s = simulator.collective("all_reduce", "1KB", graph, algorithm="ring").time_s
    assert time_s == pytest.approx(0.08, rel=0.02)


def test_a_flow_that_is_spread_waits_for_its_slowest_path():
    graph = nx.Graph()
    graph.add_nodes_from("ab", kind="gpu", gpu="ideal")
    graph.add_nodes_from("xy", kind="switch")
    for end, (switch, latency) in product("ab", {"x": 0.001, "y": 0.005}.items()):
        graph.add_edge(end, switch, bandwidth=1e12, latency=latency)
    assert simulator.collective("send_recv", 8, graph).time_s == pytest.approx(0.01)
