"""Parts, power and cost, against published counts and sums made by hand."""

import json

import networkx as nx
import pytest
from helpers import command, profiled

import simulator
from simulator.scenario.resolve.clusters import hardware_of
from simulator.studies.parts import bill_of

PRICES = {"gpu": 30_000, "switch_port": 700, "cable": 400}


def bill(gpus=None, preset="dgx-h100", **keys):
    hardware = hardware_of(keys if "graph" in keys else {"preset": preset, "gpus": gpus, **keys})
    return bill_of(hardware, hardware.network())


@pytest.mark.parametrize(
    ("gpus", "fabric", "switches", "between_switches"),
    [
        (2048, "fat-tree", 96, 2048),  # DeepSeek, arXiv:2505.09343, table 3
        (16384, "multi-plane", 768, 16384),
        (512, "rail", 16 + 8, 512),  # NVIDIA's DGX SuperPOD reference architecture
        (4096, "rail", 128 + 128 + 64, 2 * 4096),
        (512, "rail-only", 8, 0),
        (2048, {"kind": "fat-tree", "oversubscription": 2}, 64 + 16, 1024),
        (1024, {"kind": "fat-tree", "switch_ports": 16}, 5 * 16**2 // 4, 2 * 1024),  # a k-ary tree
    ],
)
def test_switches_and_cables_match_published_counts(gpus, fabric, switches, between_switches):
    found = bill(gpus, fabric=fabric)
    assert (found["switches"], found["cables"]) == (switches, gpus + between_switches)
    assert "cost" not in found


def test_power_and_cost_are_the_sums_of_the_parts(capsys):
    prices = [f"--set=prices.{name}={price}" for name, price in PRICES.items()]
    arguments = ["topology", "dgx-h100", "--gpus=512", "--set=gpu.power_limit=500W", *prices]
    found = json.loads(command(capsys, *arguments, "--json"))
    assert found["power_w"] == pytest.approx(512 * (500 + 24.9) + 24 * 747 + 1024 * 2 * 8.5)
    assert found["cost"] == 512 * 30_000 + 24 * 64 * 700 + 1024 * 400
    assert "in all 304.1 kW 16.84M" in " ".join(command(capsys, *arguments).split())


def test_a_small_cluster_buys_only_what_it_can_use():
    assert bill(8)["power_w"] == 8 * 700
    assert bill(64)["cables_by_tier"] == {"nic": 64, "leaf-spine": 64}


def test_a_torus_has_only_cables_and_an_unrated_chip_no_power():
    found = bill(64, "tpu-v4")
    assert (found["switches"], found["cables"], found["power_w"]) == (0, 3 * 64, None)


def test_sites_add_their_long_links():
    one = bill(512)
    two = bill(1024, sites={"count": 2, "bandwidth": "3200Gb/s", "latency": "1ms"})
    assert two["cables"] == 2 * one["cables"] + 8
    assert two["switches"] == 2 * one["switches"] + 2


def test_a_graphs_trunks_and_large_switches_are_several_real_ones():
    graph = nx.Graph()
    graph.add_nodes_from("ab", kind="switch")
    graph.add_edge("a", "b", bandwidth="600Gb/s")
    for n in range(8):
        graph.add_node(f"g{n}", kind="gpu", gpu="a100")
        graph.add_node(f"n{n}", kind="nic")
        graph.add_edge(f"g{n}", f"n{n}", bandwidth="32GB/s")
        graph.add_edge(f"n{n}", "ab"[n % 2], bandwidth="200Gb/s")
    found = bill(graph=graph, prices={"cable": 10})
    assert (found["switches"], found["cables"], found["cost"]) == (2, 8 + 3, 110)
    assert bill(graph=graph, fabric={"switch_ports": 4})["switches"] == 4


def test_compare_gives_power_and_cost_where_clusters_differ(tmp_path):
    job = {
        "model": profiled(1, forward=1, backward_input=1, backward_weight=1, parameters="1M"),
        "cluster": {"preset": "dgx-h100", "gpus": 16, "prices": PRICES},
        "batch": {"global": 16},
    }
    runs = simulator.compare(job, {"cluster.fabric.kind": ["fat-tree", "rail-only"]})
    assert runs.table["cost"].tolist() == [16 * 30_400 + n * 64 * 700 for n in (1, 8)]
    runs.write_report(tmp_path / "report.html")
    for text in (repr(runs), (tmp_path / "report.html").read_text(encoding="utf-8")):
        assert "network power" in text and "531,200" in text
    assert "power_w" not in simulator.compare(job, {"batch.global": [16, 32]}).table


def test_a_price_may_be_in_thousands_but_has_no_currency():
    assert bill(8, prices={"gpu": "30k"}) == bill(8, prices={"gpu": 30_000})
    with pytest.raises(simulator.ScenarioError, match="no currency or commas"):
        bill(8, prices={"gpu": "$30,000"})
