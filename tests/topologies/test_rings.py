"""Rings follow the links, whatever the order of the ranks."""

import networkx as nx
import pytest

import simulator

# The NVLinks of a DGX-1 with V100s: the pairs that have one, and those that have two.
CUBE_MESH = {1: "01 02 13 26 37 45 46 57", 2: "03 04 12 15 23 47 56 67"}


def cube_mesh():
    graph = nx.Graph()
    graph.add_nodes_from("01234567", kind="gpu", gpu="v100", forwards=True)
    for links, pairs in CUBE_MESH.items():
        graph.add_edges_from(map(tuple, pairs.split()), bandwidth=links * 25e9)
    return graph


@pytest.mark.parametrize("ranks", [None, [5, 2, 7, 0, 3, 6, 1, 4]])
@pytest.mark.parametrize("kind", ["all_reduce", "all_gather", "broadcast"])
def test_a_cube_mesh_uses_all_six_links_of_each_gpu(kind, ranks):
    assert 135e9 < simulator.collective(kind, "8GB", cube_mesh(), ranks).bus_bandwidth < 150e9


def test_a_ring_crosses_between_two_switches_once_each_way():
    graph = nx.Graph()
    graph.add_nodes_from(["even", "odd"], kind="switch")
    graph.add_edge("even", "odd", bandwidth=10e9)
    for gpu in range(6):
        graph.add_node(f"gpu{gpu}", kind="gpu", gpu="ideal")
        graph.add_edge(f"gpu{gpu}", "odd" if gpu % 2 else "even", bandwidth=100e9)
    assert simulator.collective("all_gather", "6GB", graph).bus_bandwidth == pytest.approx(10e9)


def test_ll128_is_never_chosen_over_pcie():
    def chosen(preset):
        cluster = {"preset": preset, "gpus": 16}
        sizes = (2**power for power in range(18, 28))
        return " ".join(simulator.collective("all_reduce", n, cluster).algorithm for n in sizes)

    assert "LL128" in chosen("dgx-a100")
    assert "LL128" not in chosen("pcie")
