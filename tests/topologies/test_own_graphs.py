"""A user's own graph is a cluster like any other."""

import json

import networkx as nx
import pytest
from helpers import GB, GPT, exactly, ideal, profiled, refusal, summary

import simulator
from simulator.ops import collective
from simulator.scenario.read.graph_files import write_graph


def star(*gpus, **cable):
    graph = nx.Graph()
    graph.add_node("hub", kind="switch")
    for name, gpu in zip("abcdefgh", gpus):
        graph.add_node(name, kind="gpu", gpu=gpu)
        graph.add_edge(name, "hub", **{"bandwidth": "8Gb/s"} | cable)
    return graph


def on(graph, model=GPT):
    return ideal(model, 4) | {"cluster": {"graph": graph}}


@pytest.mark.parametrize("form", ["python", "graphml", "json"])
@pytest.mark.parametrize(
    "cluster",
    [
        {"preset": "dgx-h100", "gpus_per_node": 4, "gpu": {"flops": "500T", "memory": "20GB"}},
        {"preset": "mi300x", "fabric": {"kind": "multi-plane", "nodes_per_leaf": 1}},
        {"preset": "pcie"},
        {"preset": "tpu-v5e", "fabric": {"shape": "2x4"}},
        {"preset": "ideal"},
    ],
    ids=lambda cluster: cluster["preset"],
)
def test_a_presets_graph_gives_the_presets_answer(cluster, form, tmp_path):
    scenario = ideal(GPT, 16, 2, tp=2, pp=2, cluster=cluster)
    graph = simulator.topology(scenario["cluster"])
    if form != "python":
        write_graph(graph, graph := tmp_path / f"cluster.{form}")
    own, preset = summary(scenario | {"cluster": {"graph": graph}}), summary(scenario)
    assert own["warnings"] == []
    for key in ("step_time_s", "usable_memory_bytes", "busiest_link"):
        assert own[key] == preset[key]


@pytest.mark.parametrize("edges", ["edges", "links"])
def test_files_that_networkx_writes_are_read_beside_their_scenario(edges, tmp_path):
    graph = star(*["ideal"] * 4, latency="1ms")
    (tmp_path / "g.json").write_text(json.dumps(nx.node_link_data(graph, edges=edges)))
    nx.write_graphml(graph, tmp_path / "g.graphml")
    for name in ("g.json", "g.graphml"):
        assert simulator.collective("all_gather", GB, tmp_path / name).time_s == exactly(0.756)
        (tmp_path / "job.json").write_text(json.dumps(on(name)))
        assert summary(tmp_path / "job.json")["step_time_s"] == summary(on(graph))["step_time_s"]


def test_mixed_gpus_each_keep_their_own_speed_and_memory():
    graph = star(*["ideal"] * 4, bandwidth="unlimited")
    even = simulator.run(on(graph))
    graph.nodes["c"].update(flops="50 TFLOP/s", memory="1MB")
    ranks = simulator.run(on(graph)).ranks
    busy_s = even.ranks["busy_s"][0]
    assert list(ranks["busy_s"]) == exactly([busy_s, busy_s, 2 * busy_s, busy_s], ns=100)
    assert list(ranks["fits"]) == [True, True, False, True]
    busy_s = simulator.run(on(star("h100", "h100", "a100", "a100"))).ranks["busy_s"]
    assert busy_s[0] == busy_s[1] < busy_s[2] == busy_s[3]


def test_one_groups_slow_nic_leaves_the_other_groups_alone():
    def dp_s(graph):
        scenario = ideal(profiled(2, parameters="1B"), 4, 2, pp=2) | {"cluster": {"graph": graph}}
        ops = simulator.run(scenario).ops([3]).query("kind == 'all_reduce' and size_bytes > 1e6")
        return (ops["end_s"] - ops["start_s"]).sum()

    graph = simulator.topology({"preset": "dgx-h100", "gpus": 4, "gpus_per_node": 1})
    before_s = dp_s(graph)
    graph.edges["nic0", "leaf0"]["bandwidth"] /= 4
    assert dp_s(graph) == exactly(before_s)


def test_gpus_pass_traffic_on_only_if_told_to():
    ring = nx.cycle_graph(4)
    nx.set_edge_attributes(ring, "1GB/s", "bandwidth")
    nx.set_node_attributes(ring, {n: {"kind": "gpu", "gpu": "ideal"} for n in ring})
    assert simulator.collective("all_gather", GB, ring).time_s == exactly(0.75 / 2)  # both ways
    with pytest.raises(simulator.ScenarioError, match=r"no route from 0 to 2.*forwards"):
        simulator.collective("all_to_all", GB, ring)
    nx.set_node_attributes(ring, True, "forwards")
    assert simulator.collective("all_to_all", GB, ring).time_s == exactly(0.5)


def test_a_graph_without_nics_can_be_hashed_too():
    graph = nx.complete_bipartite_graph(["left", "right"], ["up0", "up1", "up2"])
    nx.set_node_attributes(graph, "switch", "kind")
    nx.set_edge_attributes(graph, "1GB/s", "bandwidth")
    graph.add_nodes_from("ab", kind="gpu", gpu="ideal")
    graph.add_edges_from([("a", "left"), ("b", "right")], bandwidth="unlimited")
    for routing, time_s in (("adaptive", 1 / 3), ("ecmp", 1)):
        cluster = {"graph": graph, "fabric": {"routing": routing}}
        result = simulator.replay([[collective("broadcast", GB)]] * 2, cluster)
        assert result.summary()["step_time_s"] == exactly(time_s)


@pytest.mark.parametrize(
    ("damage", "said"),
    [
        (lambda g: g.nodes["b"].pop("kind"), "node b: has no kind"),
        (lambda g: g.nodes["b"].pop("gpu"), "node b: has no gpu type"),
        (lambda g: g.nodes["b"].update(gpu="h1000"), "node b: 'h1000' is not known"),
        (lambda g: g.nodes["b"].update(memory=0), "node b: has a GPU figure"),
        (lambda g: g.nodes["a"].update(coords="0x1"), "node a: on a torus"),
        (lambda g: g.edges["c", "hub"].pop("bandwidth"), "edge hub – c: has no bandwidth"),
        (lambda g: g.edges["c", "hub"].update(bandwidth="fast"), "edge hub – c: 'fast'"),
        (lambda g: g.edges["c", "hub"].update(latency=-1), "edge hub – c: has a value out"),
        (lambda g: g.add_edge("d", "d", bandwidth=GB), "edge d – d: is a loop"),
        (lambda g: g.remove_edge("d", "hub"), "no path joins a and d"),
        (lambda g: g.remove_nodes_from("abcd"), "has no GPU"),
    ],
)
def test_a_faulty_graph_is_refused_by_node_or_edge(damage, said):
    damage(graph := star(*["h100"] * 4))
    problem = refusal(on(graph))
    assert problem.key == "cluster.graph" and said in problem.cause and problem.fix


@pytest.mark.parametrize(
    "text", ["", "{", "[]", '{"nodes": 3, "edges": []}', '{"nodes": []}', "<graphml>", "<a/>"]
)
def test_a_file_that_is_no_graph_is_refused_by_its_path(text, tmp_path):
    (path := tmp_path / "graph").write_text(text)
    assert refusal(on(path)).where.startswith(str(path))


def test_keys_and_attributes_that_would_do_nothing_are_pointed_out():
    graph = star(*["h100"] * 4, latncy="1us", bandwidth=400)
    misspelt, bare = summary(on(graph))["warnings"]
    assert "did you mean latency?" in misspelt and "400Gb/s" in bare
    assert refusal(on(graph), {"cluster.nics_per_node": 2}).key == "cluster.nics_per_node"
    assert "the graph has 4" in refusal(on(graph), {"cluster.gpus": 8}).cause


@pytest.mark.parametrize("offload", [{}, {"training.offload": "optimizer"}])
@pytest.mark.parametrize("preset", ["dgx-h100", "pcie", "tpu-v4"])
def test_a_presets_graph_gives_the_presets_summary_with_and_without_offload(preset, offload):
    cluster = {"preset": preset, "gpus": 16}
    job = ideal(GPT, 16, tp=2)
    ours = summary(job | {"cluster": {"graph": simulator.topology(cluster)}}, offload)
    theirs = summary(job | {"cluster": cluster}, offload)
    assert ours | {"scenario": None} == theirs | {"scenario": None}


def test_control_characters_in_a_graph_are_spelled_out(tmp_path, cli):
    graph = star(*["h100"] * 4, tier="t\x07", **{"odd\x1b": 1})
    graph.nodes["c"]["node"] = "n\x00"
    graph = nx.relabel_nodes(graph, {"hub": "hub\x1b[2J", "a": "a\n", "b": "a\\n"})
    (given := tmp_path / "g.json").write_text(json.dumps(nx.node_link_data(graph, edges="edges")))
    ended = cli("topology", given, "--out", tmp_path / "g.graphml")
    assert ended.status == 0 and (ended.out + ended.err).replace("\n", "").isprintable()
    assert list(nx.read_graphml(tmp_path / "g.graphml")) == [
        "hub\\x1b[2J",
        "a\\n'",
        "a\\n",
        "c",
        "d",
    ]

    fault = {"kind": "slow_link", "link": ["c", "hub\\x1b[2J"], "bandwidth": "10%"}
    slowed = summary(on(graph) | {"faults": [fault]})
    assert slowed["step_time_s"] > summary(on(graph))["step_time_s"]
    del graph.nodes["hub\x1b[2J"]["kind"]
    assert "node hub\\x1b[2J: has no kind" in str(refusal(on(graph)))
