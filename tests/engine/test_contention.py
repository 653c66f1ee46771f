"""Transfers share links max-min fairly, on the routes that the graph gives."""

import networkx as nx
import pytest
from helpers import GB, exactly

import simulator
from simulator.ops import collective, compute, recv, send


def switch(gpus, **fabric):
    return {"preset": "ideal", "gpus": gpus, "nic_bandwidth": "1GB/s", "fabric": fabric}


def replay_sends(topology, *transfers):
    """Each (sender, receiver, GB) starts at time 0, on a stream of its own."""
    programs = {}
    for number, (sender, receiver, gigabytes) in enumerate(transfers):
        programs.setdefault(sender, []).append(send(gigabytes * GB, receiver, stream=f"s{number}"))
        programs.setdefault(receiver, []).append(recv(sender, stream=f"s{number}"))
    return simulator.replay(programs, topology)


def ends_s(topology, *transfers):
    result = replay_sends(topology, *transfers)
    return [
        result.ops([sender]).query(f"stream == 's{number}'")["end_s"].item()
        for number, (sender, _, _) in enumerate(transfers)
    ]


def test_two_transfers_on_one_link_take_twice_as_long():
    assert ends_s(switch(3), (0, 2, 1)) == exactly([1])
    assert ends_s(switch(3), (0, 2, 1), (1, 2, 1)) == exactly([2, 2])
    assert ends_s(switch(3), (0, 1, 1), (0, 2, 1)) == exactly([2, 2])


def test_separate_links_and_opposite_directions_do_not_contend():
    assert ends_s(switch(4), (0, 1, 1), (1, 0, 1), (2, 3, 1)) == exactly([1, 1, 1])


def test_a_transfer_speeds_up_when_its_rival_ends():
    assert ends_s(switch(3), (0, 2, 1), (1, 2, 3)) == exactly([2, 4])


def test_a_transfer_slows_down_when_a_rival_starts():
    programs = [
        [send(2 * GB, 2)],
        [compute(1), send(2 * GB, 2)],
        [recv(0, stream="a"), recv(1, stream="b")],
    ]
    assert list(simulator.replay(programs, switch(3)).ranks["end_s"]) == exactly([3, 4, 4])


def test_what_one_transfer_cannot_use_goes_to_the_other():
    """Three into rank 3 get a third each, which leaves two thirds of rank 0's link."""
    ends = ends_s(switch(5), (0, 3, 1), (1, 3, 1), (2, 3, 1), (0, 4, 1))
    assert ends == exactly([3, 3, 3, 1.5])


def test_a_collective_starts_when_its_last_member_arrives():
    programs = [[compute(delay_s), collective("all_reduce", GB)] for delay_s in (1, 1, 5, 1)]
    ranks = simulator.replay(programs, switch(4)).ranks
    assert list(ranks["end_s"]) == exactly([6.5] * 4)
    assert list(ranks["waiting_s"]) == exactly([4, 4, 0, 4])
    assert list(ranks["dp_s"]) == exactly([1.5] * 4)


def test_a_ring_moves_at_the_pace_of_its_slowest_hop():
    graph = simulator.topology(switch(4))
    graph.edges["nic2", "leaf0"]["bandwidth"] /= 4
    result = simulator.replay([[collective("all_reduce", GB)]] * 4, graph)
    assert list(result.ranks["end_s"]) == exactly([4 * 1.5] * 4)


@pytest.mark.parametrize("ratio", [1, 2, 4])
def test_an_oversubscribed_spine_slows_the_traffic_that_crosses_it_and_no_other(ratio):
    cluster = switch(12, nodes_per_leaf=4, oversubscription=ratio)
    crossing = [(rank, rank + 4, 1) for rank in range(4)]
    local = [(8, 9, 1), (10, 11, 1)]
    assert ends_s(cluster, *crossing, *local) == exactly([ratio] * 4 + [1, 1])


def test_traffic_within_a_leaf_is_untouched_by_its_full_uplinks():
    cluster = switch(8, nodes_per_leaf=4, oversubscription=4)
    assert ends_s(cluster, (0, 4, 1), (1, 5, 1), (2, 3, 1)) == exactly([2, 2, 1])


def test_an_oversubscribed_core_slows_only_the_traffic_between_pods():
    cluster = switch(8, nodes_per_leaf=2, nodes_per_pod=4, oversubscription=4)
    assert ends_s(cluster, *[(rank, rank + 4, 1) for rank in range(4)]) == exactly([4] * 4)
    assert ends_s(cluster, *[(rank, rank ^ 2, 1) for rank in range(8)]) == exactly([1] * 8)


def test_editing_the_graph_changes_the_answer():
    graph = simulator.topology(switch(4, nodes_per_leaf=2))
    across = [(0, 2, 1), (1, 3, 1)]
    assert ends_s(graph, *across) == exactly([1, 1])
    graph.remove_node("spine1")
    assert ends_s(graph, *across) == exactly([2, 2])
    graph.add_edge("leaf0", "leaf1", bandwidth="1.6GB/s", latency="1ms")
    assert ends_s(graph, *across) == exactly([1.251, 1.251])


def test_a_flow_splits_over_equal_paths_by_their_capacity():
    graph = simulator.topology(switch(4, nodes_per_leaf=2))
    graph.edges["leaf0", "spine1"]["bandwidth"] = 0.25 * GB
    assert ends_s(graph, (0, 2, 1), (1, 3, 1)) == exactly([2 / 1.25] * 2)


def test_a_graph_drawn_by_hand():
    graph = nx.Graph()
    graph.add_nodes_from("abcd", kind="gpu", gpu="ideal")
    graph.add_nodes_from(["left", "right"], kind="switch")
    graph.add_edges_from(zip("abcd", ["left", "left", "right", "right"]), bandwidth="80Gb/s")
    graph.add_edge("left", "right", bandwidth="1GB/s", latency="5ms")
    assert ends_s(graph, (0, 2, 1), (1, 3, 1)) == exactly([2.005, 2.005])
    assert ends_s(graph, (0, 1, 1)) == exactly([0.1])


def test_the_links_table_counts_what_each_direction_carried():
    links = replay_sends(switch(3), (0, 2, 1), (1, 2, 3)).links.set_index(["source", "target"])
    edges = [("nic0", "leaf0"), ("nic1", "leaf0"), ("leaf0", "nic2"), ("nic2", "leaf0")]
    assert list(links.loc[edges, "bytes"]) == pytest.approx([GB, 3 * GB, 4 * GB, 0])
    assert list(links.loc[edges, "utilization"]) == pytest.approx([0.25, 0.75, 1, 0])


@pytest.mark.parametrize("kind", ["rail", "fat-tree"])
@pytest.mark.parametrize("per_node", [1, 2, 8])
def test_a_ring_uses_the_nic_of_every_gpu_in_it(kind, per_node):
    cluster = switch(32, kind=kind) | {"gpus_per_node": 8}
    members = [8 * node + gpu for node in range(4) for gpu in range(per_node)]
    result = simulator.replay({rank: [collective("all_reduce", GB)] for rank in members}, cluster)
    each = 2 * (len(members) - 1) / len(members) / per_node
    assert result.summary()["step_time_s"] == exactly(each)
    sent = result.links.query("tier == 'nic' and source.str.startswith('nic') and bytes > 0")
    assert dict(zip(sent["source"], sent["bytes"])) == pytest.approx(
        {f"nic{rank}": each * GB for rank in members}
    )


def test_rings_on_rails_stay_off_the_spines():
    result = simulator.replay(
        [[collective("all_reduce", GB)]] * 32, {"preset": "dgx-h100", "gpus": 32}
    )
    by_tier = result.links.groupby("tier")["bytes"].sum()
    assert by_tier["leaf-spine"] == 0 < by_tier["nic"]


def test_a_ring_hardly_grows_with_n_but_gathering_to_one_rank_grows_linearly():
    for n in (4, 16):
        others = range(1, n)
        root = [recv(r) for r in others] + [send(GB, r) for r in others]
        star = simulator.replay([root] + [[send(GB, 0), recv(0)]] * (n - 1), switch(n))
        ring = simulator.replay([[collective("all_reduce", GB)]] * n, switch(n))
        assert star.summary()["step_time_s"] == exactly(2 * (n - 1))
        assert 1.5 <= ring.summary()["step_time_s"] < 2


def test_an_all_to_all_is_bound_by_the_bisection():
    def time_s(ratio):
        cluster = switch(8, nodes_per_leaf=4, oversubscription=ratio)
        result = simulator.replay([[collective("all_to_all", 8 * GB)]] * 8, cluster)
        return result.summary()["step_time_s"]

    assert [time_s(1), time_s(4)] == exactly([7, 4 * 4], ns=30)


def test_a_collective_slows_the_compute_beside_it_and_a_send_does_not():
    def compute_s(*transfers):
        programs = [[transfer, compute("1ms")] for transfer in transfers]
        ops = simulator.replay(programs, {"preset": "dgx-h100", "gpus": 2}).ops([0])
        return ops.query("kind == 'compute'")["end_s"].item()

    assert compute_s(send(10 * GB, 1, stream="pp"), recv(0, stream="pp")) == exactly(1e-3)
    assert 1.05e-3 < compute_s(*[collective("all_reduce", 10 * GB, stream="dp")] * 2) < 1.4e-3
