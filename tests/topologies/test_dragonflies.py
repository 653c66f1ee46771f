"""Minimal routes and detours on dragonflies, against closed forms and a packet simulator."""

from itertools import combinations

import networkx as nx
import numpy as np
import pytest
from helpers import GB

import simulator
from simulator.ops import recv, send
from simulator.scenario.resolve.clusters import hardware_of
from topologies.routing.bulk import Demand
from topologies.routing.detours import Detours, Dragonfly
from topologies.routing.meshes import switch_groups
from topologies.routing.routes import Pieces

MIB = 2**20


def own_dragonfly(routing):
    """Build htsim's dragonfly, without tiers: 9 groups of 4 switches, each with 2 hosts."""
    graph = nx.Graph()
    graph.add_nodes_from((f"gpu{n}" for n in range(72)), kind="gpu", gpu="ideal")
    graph.add_nodes_from((f"nic{n}" for n in range(72)), kind="nic")
    graph.add_nodes_from(range(36), kind="switch")
    cables = [(f"nic{n}", n // 2) for n in range(72)]
    cables += [(a, b) for a, b in combinations(range(36), 2) if a // 4 == b // 4]
    cables += [(4 * g + (h - 1) // 2, 4 * h + g // 2) for g, h in combinations(range(9), 2)]
    graph.add_edges_from(cables, bandwidth="100Gb/s", latency="0.1us", efficiency=4096 / 4160)
    graph.add_edges_from(((f"gpu{n}", f"nic{n}") for n in range(72)), bandwidth="10Tb/s")
    return {"graph": graph, "fabric": {"routing": routing}}


def sent(cluster, pairs, size):
    programs = {}
    for a, b in pairs:
        programs.setdefault(a, []).append(send(size, b, stream="out"))
        programs.setdefault(b, []).append(recv(a, stream="in"))
    return simulator.replay(programs, cluster)


@pytest.mark.parametrize(
    ("routing", "shift_s", "all_to_all_s"),
    [("ecmp", 744e-6, 408e-6), ("valiant", 190e-6, 822e-6), ("adaptive", 190e-6, 408e-6)],
)
def test_each_routing_takes_the_time_that_packets_do(routing, shift_s, all_to_all_s):
    """The times are htsim's, under minimal and Valiant routing. Adaptive gets the better one."""
    cluster = own_dragonfly(routing)
    shifted = sent(cluster, [(n, (n + 8) % 72) for n in range(72)], MIB)
    assert shifted.summary()["step_time_s"] == pytest.approx(shift_s, rel=0.2)
    exchange = simulator.collective("all_to_all", 72 * 65536, cluster)
    assert exchange.time_s == pytest.approx(all_to_all_s, rel=0.2)


@pytest.mark.parametrize("routing", ["ecmp", "adaptive"])
def test_a_lone_flow_crosses_no_third_group(routing):
    for target in range(16, 72, 6):
        links = sent(own_dragonfly(routing), [(0, target)], GB).links.query("bytes > 0")
        assert {int(n) // 4 for n in links["source"] if n.isdigit()} == {0, target // 8}


def built(kind, **fabric):
    """Describe 5 groups of 16 GPUs, with 4 global cables between each two."""
    fabric |= {"kind": kind, "nodes_per_leaf": 4, "nodes_per_pod": 16}
    return {"preset": "ideal", "gpus": 80, "nic_bandwidth": "1GB/s", "fabric": fabric}


@pytest.mark.parametrize("kind", ["dragonfly", "dragonfly+"])
def test_two_busy_groups_borrow_the_links_of_idle_ones(kind):
    """A group sends 16 × 16 / 32 GB, over 4 cables on minimal routes and at best over all 16."""
    time_s = simulator.collective("all_to_all", GB, built(kind), range(32)).time_s
    assert 31 / 32 <= time_s < 1.2
    assert simulator.collective("all_to_all", GB, built(kind, routing="ecmp"), range(32)).time_s > 2


def test_two_busy_switches_borrow_the_links_of_their_group():
    cluster = built("dragonfly") | {"gpus": 16}
    time_s = sent(cluster, [(n, n + 4) for n in range(4)], GB).summary()["step_time_s"]
    assert time_s == pytest.approx(1, rel=0.12)  # and 2 s over their own two cables


@pytest.mark.parametrize("kind", ["dragonfly", "dragonfly+"])
def test_flows_are_conserved_and_avoid_dead_links_in_pairs_as_in_bulk(kind):
    network, rng = hardware_of(built(kind)).network(), np.random.default_rng(0)
    groups = switch_groups(network)
    dead = np.isin(network.source, groups[0]) & np.isin(network.target, groups[1])
    capacity = network.capacity * ~dead * rng.uniform(0.5, 1, len(dead))
    routes = Dragonfly(network, groups, capacity, pieces := Pieces())
    ends = np.array([network.number[f"leaf{n}"] for n in range(20)])
    demand, detours = Demand(ends, rng.random((20, 20)) * (1 - np.eye(20))), Detours(0.3, 0.6)

    a, b, flows = demand.pairs()
    bulk = np.bincount(*routes.loads(demand, detours).whole(pieces)[1:], len(dead))
    pair, link, share = routes.routes(a, b, detours).whole(pieces)
    pairs = np.bincount(link, flows[pair] * share, len(dead))
    np.testing.assert_allclose(bulk, pairs, atol=1e-9)
    assert not bulk[dead].any()
    gained = np.bincount(network.target, bulk) - np.bincount(network.source, bulk)
    expected = np.bincount(ends, demand.flows.sum(axis=1) - demand.flows.sum(axis=0), len(gained))
    np.testing.assert_allclose(gained, expected, atol=1e-9)


@pytest.mark.parametrize(
    ("fabric", "switch"),
    [({"kind": "dragonfly"}, None), ({"kind": "dragonfly+"}, "spine0"), ({"planes": 2}, "leaf0")],
)
def test_a_job_outlives_a_fault_and_folds_exactly(fabric, switch):
    fault = {"kind": "switch_down", "switch": switch}
    scenario = {
        "model": {"preset": "llama3.1-8b", "layers": 2},
        "cluster": {"preset": "dgx-h100", "gpus": 24, "gpus_per_node": 2},
        "batch": {"global": 24, "seq_len": 512},
        "faults": [fault if switch else {"kind": "link_down", "link": ["leaf0", "leaf1"]}],
    }
    scenario["cluster"]["fabric"] = fabric | {"nodes_per_leaf": 1, "nodes_per_pod": 4}
    folded, whole = (simulator.run(scenario, fold=fold).summary() for fold in (True, False))
    assert folded["status"] == "ok"
    assert folded["step_time_s"] == pytest.approx(whole["step_time_s"], rel=1e-9)
