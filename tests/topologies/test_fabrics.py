"""What each fabric does to traffic, and how routes are chosen on it."""

from math import prod
from statistics import mean

import networkx as nx
import numpy as np
import pytest
from helpers import GB, exactly

import simulator
from simulator.engine.fold import traffic
from simulator.ops import collective, recv, send
from simulator.scenario.resolve.clusters import hardware_of
from topologies.collectives.groups import topologies_of
from topologies.collectives.patterns import AllToAll
from topologies.graphs import graph_of
from topologies.routing import all_to_all as exchanges
from topologies.sparse import stack


def ideal(gpus, **fabric):
    return {"preset": "ideal", "gpus": gpus, "nic_bandwidth": "1GB/s", "fabric": fabric}


def links_used(cluster, source, target):
    links = simulator.replay({source: [send(GB, target)], target: [recv(source)]}, cluster).links
    return nx.from_pandas_edgelist(links.query("bytes > 0"), create_using=nx.DiGraph)


def path(cluster, source, target):
    return list(nx.topological_sort(links_used(cluster, source, target)))


def bus_gb(kind, cluster, ranks=None):
    return simulator.collective(kind, "16GiB", cluster, ranks).bus_bandwidth / GB


def test_nvl72_joins_trays_by_nvlink_and_racks_by_each_gpus_nic():
    cluster = {"preset": "gb200-nvl72", "gpus": 144}
    assert simulator.topology(cluster).nodes["gpu71"]["node"] == 17
    assert path(cluster, 0, 71) == ["gpu0", "nvswitch0", "gpu71"]
    assert path(cluster, 0, 72) == ["gpu0", "nic0", "leaf0", "nic72", "gpu72"]


def test_on_the_mi300x_mesh_a_pair_has_a_seventh_of_the_links():
    cluster = {"preset": "mi300x", "gpus": 8}
    assert path(cluster, 0, 5) == ["gpu0", "gpu5"]
    assert bus_gb("send_recv", cluster) < 64
    assert bus_gb("all_gather", cluster) > 6 * bus_gb("all_gather", cluster, [0, 1])


def test_pcie_servers_share_one_ethernet_nic():
    cluster = {"preset": "pcie", "gpus": 16}
    assert path(cluster, 3, 12) == ["gpu3", "pcie0", "nic0", "leaf0", "nic1", "pcie1", "gpu12"]
    assert 11 < bus_gb("all_gather", cluster) < 12.5 < bus_gb("all_reduce", cluster, range(8)) < 31


@pytest.mark.parametrize("kind", ["rail", "multi-plane"])
def test_traffic_for_another_rail_hops_over_nvlink_first(kind):
    cluster = {"preset": "dgx-h100", "gpus": 16, "fabric": kind}
    assert path(cluster, 0, 11) == ["gpu0", "nvswitch0", "gpu3", "nic3", "leaf3", "nic11", "gpu11"]
    assert path(cluster | {"fabric": "fat-tree"}, 0, 11)[:3] == ["gpu0", "nic0", "leaf0"]


def test_part_of_a_node_that_cannot_reach_a_plane_is_told_so():
    cluster = {"preset": "dgx-h100", "gpus": 12, "fabric": "multi-plane"}
    with pytest.raises(simulator.ScenarioError, match="give the cluster whole nodes"):
        path(cluster, 8, 7)
    assert path(cluster | {"gpus": 16}, 8, 7)[:3] == ["gpu8", "nvswitch1", "gpu15"]


def test_planes_never_meet_and_lose_nothing_by_it():
    """DeepSeek measured the same step time on both (arXiv:2505.09343)."""
    planes, rails = (
        {"preset": "h800", "gpus": 64, "fabric": {"kind": kind, "nodes_per_leaf": 4}}
        for kind in ("multi-plane", "rail")
    )
    graph = simulator.topology(planes)
    graph.remove_nodes_from([node for node in graph if node.startswith(("gpu", "nvs", "host"))])
    assert nx.number_strongly_connected_components(graph) == 8
    for kind in ("all_to_all", "all_reduce"):
        assert bus_gb(kind, planes) == pytest.approx(bus_gb(kind, rails), rel=1e-3)


@pytest.mark.parametrize(
    ("preset", "shape", "wraps"),
    [
        ("tpu-v4", (4, 4, 8), True),
        ("tpu-v5p", (2, 4, 4), False),
        ("tpu-v5e", (16, 16), True),
        ("tpu-v5e", (4, 8), False),
    ],
)
def test_a_tpu_slice_is_a_grid_that_wraps_only_when_whole(preset, shape, wraps):
    graph = simulator.topology({"preset": preset, "gpus": prod(shape), "fabric": {"shape": shape}})
    graph.remove_nodes_from([node for node, kind in graph.nodes("kind") if kind == "host"])
    names = {node: tuple(map(int, coords.split("x"))) for node, coords in graph.nodes("coords")}
    grid = nx.grid_graph(shape[::-1], periodic=wraps).to_directed()
    assert set(nx.relabel_nodes(graph, names).edges) == set(grid.edges)


def test_rings_run_both_ways_on_every_axis_that_a_group_spans():
    pod = {"preset": "tpu-v5e", "gpus": 256}
    assert bus_gb("all_gather", pod) == pytest.approx(4 * 45, rel=0.01)
    assert bus_gb("all_gather", pod, range(16)) == pytest.approx(2 * 45, rel=0.01)
    assert bus_gb("all_gather", pod, range(0, 256, 16)) == pytest.approx(2 * 45, rel=0.01)
    assert bus_gb("all_gather", pod, range(8)) == pytest.approx(45, rel=0.01)


@pytest.mark.parametrize(
    ("preset", "chips", "links"),
    [("tpu-v5p", 192, 6), ("tpu-v7", 256, 6), ("tpu-v7", 384, 6), ("tpu-v6e", 256, 4)],
)
def test_a_slice_of_the_default_shape_gathers_over_all_its_links(preset, chips, links):
    timing = simulator.collective("all_gather", "8GB", {"preset": preset, "gpus": chips})
    assert timing.bus_bandwidth == pytest.approx(links * 90 * GB, rel=0.01)


def test_pods_are_joined_by_their_hosts_nics():
    pods = {"preset": "tpu-v5e", "gpus": 512}
    # Two phases on the torus, and one in which a host's NIC carries the pieces of its 8 chips.
    time_s = 2 * 255 / 256 * 16 / (4 * 45) + 8 * 16 / 256 / 25
    assert simulator.collective("all_reduce", "16GB", pods).time_s == pytest.approx(time_s, 0.01)


def test_a_torus_suits_rings_and_a_fat_tree_an_all_to_all():
    """With the same bandwidth a GPU. On a k × k torus the mean flow crosses k / 2 links."""
    torus, tree = ideal(256, kind="torus", shape="16x16"), ideal(256, nodes_per_leaf=16)
    assert bus_gb("all_reduce", torus) == pytest.approx(bus_gb("all_reduce", tree))
    assert simulator.collective("all_to_all", GB, tree).time_s == exactly(255 / 256)
    assert simulator.collective("all_to_all", GB, torus).time_s == exactly(8)


def hashed_loads(queue_pairs, seed):
    """Return the loads on the 32 uplinks of a leaf whose 32 GPUs each send to another leaf."""
    cluster = ideal(64, nodes_per_leaf=32, routing="ecmp", queue_pairs=queue_pairs)
    router = hardware_of(cluster, {"seed": seed}).router()
    _, link, share = router.route(np.arange(32), np.arange(32, 64)).times(router.links())
    network = router.network
    uplinks = [network.out[network.number["leaf0"]][network.number[f"spine{s}"]] for s in range(32)]
    return np.bincount(link, share, len(network.tiers))[uplinks]


@pytest.mark.parametrize(
    ("queue_pairs", "carried", "slowest"), [(1, 0.64, 3.5), (4, 0.81, 2.2), (16, 0.90, 1.55)]
)
def test_hashed_flows_collide_as_balls_thrown_into_bins(queue_pairs, carried, slowest):
    loads = [hashed_loads(queue_pairs, seed) for seed in range(60)]
    assert mean(np.minimum(each, 1).mean() for each in loads) == pytest.approx(carried, abs=0.03)
    assert mean(each.max() for each in loads) == pytest.approx(slowest, rel=0.12)


def test_collisions_slow_transfers_that_adaptive_routing_spreads():
    programs = [[send(GB, 32 + rank)] for rank in range(32)] + [[recv(rank)] for rank in range(32)]

    def time_s(**routing):
        result = simulator.replay(programs, ideal(64, nodes_per_leaf=32, **routing))
        return result.summary()["step_time_s"]

    assert time_s() == exactly(1)
    assert time_s(routing="ecmp") == exactly(hashed_loads(1, 0).max())
    assert 1 < time_s(routing="ecmp", queue_pairs=16) < time_s(routing="ecmp")
    assert list(hashed_loads(1, 0)) != list(hashed_loads(1, 1))


def exchange_loads(cluster, pattern, in_bulk, monkeypatch, weak_link=False):
    monkeypatch.setattr(traffic, "_most_paired", lambda *_: 0 if in_bulk else 10**6)
    monkeypatch.setattr(exchanges, "_PAIRED_DOMAIN", 4)
    router = hardware_of(cluster).router()
    gpus = np.random.default_rng(0).permutation(cluster["gpus"])[None, 3:]
    segments, _ = traffic.route_pattern(router, pattern, topologies_of(router, gpus)[0][0], gpus)
    capacity = router.network.capacity.copy()
    capacity[-1] /= 1 + 3 * weak_link
    _, link, flows = stack(segments).times(router.links(capacity))
    return np.bincount(link, flows, len(capacity))


TIERS = {"nodes_per_leaf": 2, "nodes_per_pod": 4, "oversubscription": [2, 3]}


@pytest.mark.parametrize("pattern", [AllToAll(), AllToAll(2, 3.5), AllToAll(2, 3.5, reverse=True)])
@pytest.mark.parametrize(
    "cluster",
    [
        {"preset": "dgx-h100", "gpus": 76, "fabric": TIERS},
        {"preset": "dgx-h100", "gpus": 48, "nics_per_node": 16, "fabric": TIERS},
        {"preset": "dgx-a100", "gpus": 48, "nics_per_node": 2, "fabric": "multi-plane"},
        {"preset": "gb200-nvl72", "gpus": 48, "gpus_per_domain": 12, "fabric": TIERS},
        {"preset": "mi300x", "gpus": 40, "fabric": TIERS | {"kind": "fat-tree"}},
        {"preset": "pcie", "gpus": 40, "fabric": TIERS},
        {"preset": "tpu-v5e", "gpus": 32, "fabric": {"shape": "4x4"}},
    ],
    ids=lambda cluster: cluster["preset"],
)
def test_an_all_to_all_summed_in_bulk_loads_the_links_as_its_pairs_do(
    cluster, pattern, monkeypatch
):
    bulk, pairs = (exchange_loads(cluster, pattern, b, monkeypatch, True) for b in (True, False))
    np.testing.assert_allclose(bulk, pairs, rtol=1e-9, atol=1e-9)


def test_hashing_in_bulk_is_as_uneven_as_hashing_each_flow(monkeypatch):
    cluster = ideal(128, nodes_per_leaf=16, routing="ecmp")
    uplinks = np.array(hardware_of(cluster).network().tiers) == "leaf-spine"
    even = exchange_loads(ideal(128, nodes_per_leaf=16), AllToAll(), True, monkeypatch)[uplinks]
    for in_bulk in (True, False):
        loads = exchange_loads(cluster, AllToAll(), in_bulk, monkeypatch)[uplinks]
        assert loads.sum() == pytest.approx(even.sum())
        assert (loads - even).var() == pytest.approx(even.mean() * 15 / 16, rel=0.25)


def test_a_large_all_to_all_is_bound_by_the_core():
    cluster = ideal(2048, nodes_per_leaf=32, nodes_per_pod=512, oversubscription=4)
    result = simulator.collective("all_to_all", GB, cluster)
    assert result.time_s == pytest.approx(3 / 4 * 4, rel=1e-7)
    assert result.limiting_tier == "spine-core"


def test_an_all_to_all_too_large_to_route_is_refused(monkeypatch):
    monkeypatch.setattr(exchanges, "MAX_ENDS", 32)
    with pytest.raises(simulator.ScenarioError, match="among 64 GPUs is too large"):
        simulator.replay([[collective("all_to_all", GB)]] * 64, {"preset": "tpu-v4", "gpus": 64})


@pytest.mark.parametrize("seed", range(6))
def test_flows_divide_over_networkxs_shortest_paths_by_their_capacities(seed):
    fabric = {"nodes_per_leaf": 3, "nodes_per_pod": 9, "oversubscription": 2}
    router = hardware_of(ideal(22, **fabric)).router()
    network, rng = router.network, np.random.default_rng(seed)
    number = network.number
    links = {(a, b): network.out[number[a]][number[b]] for a, b in graph_of(network).edges}
    capacity = network.capacity.copy()
    upper = [link for ends, link in links.items() if "spine" in "".join(ends)]
    capacity[rng.choice(upper, seed, replace=False)] *= rng.choice([0, 0.3], seed)
    alive = nx.DiGraph([ends for ends, link in links.items() if capacity[link]])

    source, target = np.nonzero(1 - np.eye(22))
    flow, link, share = router.route(source, target).times(router.links(capacity))
    for which, (a, b) in enumerate(zip(source, target)):
        expected = np.zeros(len(capacity))
        for path in nx.all_shortest_paths(alive, f"gpu{a}", f"gpu{b}"):
            crossed = [links[ends] for ends in nx.utils.pairwise(path)]
            expected[crossed] += capacity[crossed[1:-1]].prod()  # between the NICs
        found = np.bincount(link[flow == which], share[flow == which], len(capacity))
        assert np.allclose(found, expected / expected.max())


@pytest.mark.parametrize("spelling", ["dragonflyplus", "Dragonfly-Plus"])
def test_the_plus_of_a_dragonfly_may_be_spelled_out(spelling):
    cluster = {"preset": "dgx-h100", "gpus": 64}
    kinds = spelling, "dragonfly+"
    spelled, signed = (simulator.topology(cluster | {"fabric": {"kind": kind}}) for kind in kinds)
    assert list(spelled.edges) == list(signed.edges)
