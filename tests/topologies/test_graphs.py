"""The graph builders against the published shapes of clusters."""

from collections import Counter

import networkx as nx
import pytest
from helpers import GB

import simulator

META = {"kind": "fat-tree", "nodes_per_leaf": 2, "nodes_per_pod": 384, "oversubscription": 7}


def h100s(gpus, **fabric):
    return simulator.topology({"preset": "dgx-h100", "gpus": gpus, "fabric": fabric})


def family(node):
    return node.rstrip("0123456789")


def census(graph):
    return Counter(map(family, graph))


def towards(graph, node, other_family):
    """The bandwidth from a node to all its neighbours of one family."""
    return sum(e["bandwidth"] for other, e in graph[node].items() if family(other) == other_family)


def switches_between(graph, a, b):
    fabric = nx.restricted_view(graph, [n for n in graph if family(n) == "gpu"], [])
    return [family(node) for node in nx.shortest_path(fabric, f"nic{a}", f"nic{b}")[1:-1]]


@pytest.mark.parametrize(
    ("preset", "nvlink_gb", "nic_gb"),
    [
        ("dgx-a100", 300, 25),
        ("dgx-h100", 450, 50),
        ("dgx-h200", 450, 50),
        ("h800", 200, 50),
        ("dgx-b200", 900, 50),
    ],
)
def test_presets_have_their_data_sheets_rates_each_way(preset, nvlink_gb, nic_gb):
    graph = simulator.topology({"preset": preset, "gpus": 16})
    for gpu in range(16):
        assert towards(graph, f"gpu{gpu}", "nvswitch") == nvlink_gb * GB
        assert towards(graph, f"nic{gpu}", "leaf") == nic_gb * GB
        assert graph.has_edge(f"gpu{gpu}", f"nic{gpu}")
    assert all(graph.edges[b, a] == cable for a, b, cable in graph.edges(data=True))


def test_a_superpod_of_128_nodes_has_32_leaves_and_two_tiers():
    graph = h100s(1024)
    counts = census(graph)
    assert (counts["gpu"], counts["nic"], counts["leaf"], counts["core"]) == (1024, 1024, 32, 0)
    assert switches_between(graph, 3, 31 * 8 + 3) == ["leaf"]
    assert switches_between(graph, 3, 4) == ["leaf", "spine", "leaf"]
    assert switches_between(graph, 3, 32 * 8 + 3) == ["leaf", "spine", "leaf"]


def test_a_fat_tree_puts_a_whole_node_on_one_leaf():
    graph = h100s(64, kind="fat-tree")
    assert switches_between(graph, 0, 31) == ["leaf"]
    assert switches_between(graph, 0, 32) == ["leaf", "spine", "leaf"]


@pytest.mark.parametrize("kind", ["rail", "fat-tree"])
def test_64_port_switches_need_a_third_tier_beyond_2048_gpus(kind):
    assert census(h100s(2048, kind=kind))["core"] == 0
    graph = h100s(4096, kind=kind)
    assert switches_between(graph, 0, 4095) == ["leaf", "spine", "core", "spine", "leaf"]
    for node in graph:
        if family(node) in ("leaf", "spine", "core"):
            assert sum(edge["bandwidth"] for edge in graph[node].values()) <= 64 * 50 * GB
        if family(node) == "spine":
            assert towards(graph, node, "core") == towards(graph, node, "leaf")


@pytest.mark.parametrize("kind", ["rail", "fat-tree"])
@pytest.mark.parametrize("ratio", [1, 1.5, 3, 64])
def test_oversubscription_is_a_leafs_bandwidth_down_over_up(kind, ratio):
    graph = h100s(128, kind=kind, nodes_per_leaf=4, oversubscription=ratio)
    for leaf in (node for node in graph if family(node) == "leaf"):
        assert towards(graph, leaf, "nic") / towards(graph, leaf, "spine") == pytest.approx(ratio)


def test_each_tier_may_have_a_ratio_of_its_own():
    graph = h100s(256, kind="fat-tree", nodes_per_leaf=2, nodes_per_pod=8, oversubscription=[2, 3])
    assert towards(graph, "leaf0", "nic") / towards(graph, "leaf0", "spine") == pytest.approx(2)
    assert towards(graph, "spine0", "leaf") / towards(graph, "spine0", "core") == pytest.approx(3)


def test_metas_cluster_has_full_bisection_in_a_pod_and_a_seventh_between_pods():
    """Llama 3 (arXiv:2407.21783), 3.3.1: racks of 16 GPUs, pods of 3,072. The last is part full."""
    graph = h100s(3072 + 1024, **META)
    assert census(graph)["leaf"] == 192 + 64
    assert switches_between(graph, 0, 15) == ["leaf"]
    assert switches_between(graph, 0, 3071) == ["leaf", "spine", "leaf"]
    assert switches_between(graph, 0, 3072) == ["leaf", "spine", "core", "spine", "leaf"]
    for leaf in ("leaf0", "leaf255"):
        assert towards(graph, leaf, "nic") == towards(graph, leaf, "spine") == 16 * 50 * GB
        spines = [node for node in graph[leaf] if family(node) == "spine"]
        out_of_pod = sum(towards(graph, spine, "core") for spine in spines)
        assert out_of_pod == pytest.approx(3072 * 50 * GB / 7)


@pytest.mark.parametrize("kind", ["rail", "fat-tree"])
@pytest.mark.parametrize("gpus", [1, 3, 12, 44, 100])
def test_partly_filled_nodes_leaves_and_pods_are_connected(kind, gpus):
    graph = h100s(gpus, kind=kind, nodes_per_leaf=2, nodes_per_pod=5)
    assert census(graph)["gpu"] == gpus
    assert nx.is_strongly_connected(graph)


def test_gpus_share_nics_where_there_are_fewer():
    graph = simulator.topology({"preset": "dgx-a100", "gpus": 16, "nics_per_node": 2})
    nics = [node for gpu in range(16) for node in graph[f"gpu{gpu}"] if family(node) == "nic"]
    assert nics == [f"nic{gpu // 4}" for gpu in range(16)]


def test_the_ideal_cluster_is_one_switch_without_latency():
    graph = simulator.topology({"preset": "ideal", "gpus": 200})
    assert census(graph) == {"gpu": 200, "nic": 200, "leaf": 1, "host": 200}
    assert {latency for _, _, latency in graph.edges(data="latency")} == {0}
