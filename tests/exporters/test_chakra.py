"""Chakra traces, read back with MLCommons' own reader."""

import json
import shutil
from collections import defaultdict
from dataclasses import replace
from io import BytesIO

import networkx as nx
import pytest
from chakra.schema.protobuf import et_def_pb2 as schema
from chakra.src.third_party.utils.protolib import decodeMessage

import simulator
from simulator.engine import system
from simulator.exporters import chakra

CLUSTER = {"preset": "dgx-h100", "gpus": 8}
MODEL = {"layers": 4, "hidden": 512, "heads": 8, "vocab": 1024}
BATCH = {"global": 8, "micro": 1, "seq_len": 512}
LARGE = {"model": MODEL | {"hidden": 4096}, "batch": BATCH | {"seq_len": 8192}}  # GPU-bound
UNEVEN = {"documents": {"median": 100, "sigma": 1.5}, "packing": "padded"}
JOBS = {
    "pipeline": {"parallel": {"tp": 2, "pp": 2}, "training": {"framework": "megatron"}},
    "fsdp": LARGE | {"parallel": {"zero": 3, "cp": 2}, "training": {"framework": "torchtitan-0.2"}},
    "experts": {
        "model": MODEL | {"experts": 8, "top_k": 2},
        "batch": BATCH | UNEVEN,
        "parallel": {"ep": 4, "pp": 2},
    },
}


def nodes_in(data):
    file, nodes = BytesIO(data), []
    assert decodeMessage(file, metadata := schema.GlobalMetadata()) and metadata.version
    while decodeMessage(file, node := schema.Node()):
        nodes.append((node, {a.name: getattr(a, a.WhichOneof("value")) for a in node.attr}))
    return nodes


def step_us(files):
    """Match every transfer across ranks, and return the longest path if transfers take no time."""
    groups = json.loads(next(data for name, data in files.items() if name.endswith(".json")))
    graph, meetings = nx.DiGraph(), defaultdict(list)
    for name in (name for name in files if name.endswith(".et")):
        rank, counts, place = int(name.split(".")[-2]), defaultdict(int), {}
        for node, attrs in nodes_in(files[name]):
            key = rank, node.id
            if node.type == schema.COMM_COLL_NODE:
                counts[group := attrs["pg_name"]] += 1
                key = "collective", group, counts[group]
                meetings[key].append((rank, attrs["comm_type"], attrs["comm_size"]))
            elif node.type in (schema.COMM_SEND_NODE, schema.COMM_RECV_NODE):
                key = "pair", attrs["comm_src"], attrs["comm_dst"], attrs["comm_tag"]
                assert rank == key[1 if node.type == schema.COMM_SEND_NODE else 2]
                meetings[key].append((rank, None, attrs["comm_size"]))
            assert place.setdefault(node.id, key) is key
            graph.add_edge(key, "end", weight=node.duration_micros)
            for need in node.data_deps:
                graph.add_edge(place[need], key, weight=graph[place[need]]["end"]["weight"])
    assert meetings
    for (kind, *key), met in meetings.items():
        ranks, types, sizes = zip(*met)
        assert sorted(ranks) == sorted(key[:2] if kind == "pair" else groups[key[0]])
        assert len(set(types)) == len(set(sizes)) == 1
    assert nx.is_directed_acyclic_graph(graph)
    return nx.dag_longest_path_length(graph)


@pytest.mark.parametrize("name", JOBS)
def test_the_dependencies_give_our_step_on_free_links(name, monkeypatch):
    plan_of = system.plan_of  # even links of any speed leave NCCL's latencies
    monkeypatch.setattr(system, "plan_of", lambda *of: replace(plan_of(*of), phases=(), sms=0))
    scenario = {"model": MODEL, "batch": BATCH, "cluster": CLUSTER} | JOBS[name]
    expected_us = simulator.run(scenario)._outcome.span_ns / 1000
    files = simulator.export(scenario, to="chakra")["files"]
    assert step_us(files) == pytest.approx(expected_us, rel=0.0005)


def test_rounding_does_not_drift():
    profile = {"forward": "1.4us", "backward_input": "0.4us", "backward_weight": "0us"}
    model = {"layers": 100, "profile": profile | {"parameters": 1000}}
    scenario = {"model": model, "cluster": {"preset": "ideal", "gpus": 2}, "batch": {"global": 2}}
    assert step_us(simulator.export(scenario, to="chakra")["files"]) == 180


def test_a_collectives_size_is_one_ranks_input():
    whole = {op.kind: op.size_bytes for op in simulator.programs("classroom-fsdp")[0]}
    files = simulator.export("classroom-fsdp", to="chakra")["files"]
    sizes = {
        a.get("comm_type"): a.get("comm_size") for _, a in nodes_in(next(iter(files.values())))
    }
    assert sizes[schema.ALL_GATHER] * (len(files) - 1) == whole["all_gather"]
    assert sizes[schema.REDUCE_SCATTER] == whole["reduce_scatter"]


def test_the_command_replaces_only_its_own_files(cli, tmp_path):
    def export(*more):
        named = "--set", "name=../my job*"
        return cli("export", "classroom-ddp", "--to", "chakra", "--out", tmp_path, *named, *more)

    assert export().status == export("--set", "cluster.gpus=2").status == 0
    files = {path.name: path.read_bytes() for path in tmp_path.glob("[!.]*")}
    assert sorted(files) == ["my-job.0.et", "my-job.1.et", "my-job.groups.json"]
    assert step_us(files)
    (tmp_path / "my-job.1.et").write_text("mine")
    assert "--force" in export().err and (tmp_path / "my-job.1.et").read_text() == "mine"


def test_what_cannot_be_written_is_refused_by_cause(cli, tmp_path, monkeypatch):
    command = "export", "classroom-ddp", "--to", "chakra", "--out", tmp_path / "new"
    assert "add --out" in cli(*command[:4]).err
    assert "only for --to chakra" in cli(*command[:2], *command[4:]).err
    nearly_full = shutil.disk_usage(tmp_path)._replace(free=2000)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: nearly_full)
    assert "half of the 2.0 kB" in " ".join(cli(*command).err.split())
    monkeypatch.setattr(chakra, "find_spec", lambda _: None)
    assert "clustersim[chakra]" in cli(*command).err
    assert not (tmp_path / "new").exists()
