"""Every reader gives the same answer however its file was saved, or names what is ambiguous."""

import json
import re

import networkx as nx
import pytest
from helpers import DATA, MS, exactly, ideal, profiled, refusal, step_s, summary

from simulator import ScenarioError
from simulator.cli import main
from simulator.importers.deepspeed.config import import_deepspeed
from simulator.importers.megatron.launch import import_megatron
from simulator.scenario.read.files import read_text
from simulator.scenario.read.lengths import read_lengths
from simulator.scenario.resolve.setup import prepare
from simulator.studies.accuracy.run_tables import read_runs

JOB = """\
name: Café
model: {layers: 2, hidden: 1024, heads: 8, vocab: 512}
cluster: {preset: dgx-h100, gpus: 2, nic_bandwidth: 400Gb/s}
batch: {global: 4, seq_len: 8192}
parallel:
  pp: 2
  schedule: 1f1b
training: {dropout: true}
"""
RUNS = "id,batch.global,measured.step_time,measured.fits\ncafé,1024,1.25,true\nb,8,0.5s,false\n"
SCHEDULE = "0F0,0F1,0B0,0B1\n1F0,1B0,1F1,1B1\n"
PAIR = nx.Graph([("é", "b", {"bandwidth": "8Gb/s"})])
nx.set_node_attributes(PAIR, {node: {"kind": "gpu", "gpu": "ideal"} for node in PAIR})
NODE_LINK = nx.node_link_data(PAIR, edges="edges")


def job_of(path):
    setup = prepare(path)
    job = setup.job
    return setup.name, job.seq_len, job.dropout, setup.hardware.described.nic.bandwidth


def runs_of(path):
    return [
        (run.id, int(run.keys["batch.global"]), run.measured.step_time, run.measured.fits)
        for run in read_runs(path)
    ]


def schedule_of(path):
    return step_s(ideal(profiled(2), 2, 2, pp=2, schedule=str(path)))


def graph_of(path):
    cluster = {"cluster": {"graph": str(path)}}
    return prepare(ideal(profiled(1), 2) | cluster).hardware.network().bandwidth.tolist()


def calibration_of(path):
    return summary(ideal(profiled(1)), {"calibration": str(path)})["scenario"]["calibration"][
        "gemm"
    ]


# A sample, how it is read, and what it says.
FILES = {
    "job.yaml": (JOB, job_of, ("Café", 8192, True, 50e9)),
    "runs.csv": (RUNS, runs_of, [("café", 1024, 1.25, True), ("b", 8, 0.5, False)]),
    "order.csv": (SCHEDULE, schedule_of, exactly(9 * MS)),
    "graph.json": (json.dumps(NODE_LINK, indent=1, ensure_ascii=False), graph_of, [1e9, 1e9]),
    "graph.graphml": ("\n".join(nx.generate_graphml(PAIR)), graph_of, [1e9, 1e9]),
    "factors.yaml": ("version: 1\ngemm: 1.25\nnetwork: 1\n", calibration_of, 1.25),
    "config.json": (
        '{"model_type": "gpt2",\n"n_layer": 3}',
        lambda path: prepare(ideal(str(path))).job.model.layers,
        3,
    ),
    "train.sh": (
        (DATA / "launch-llama.sh").read_text(),
        lambda path: import_megatron(read_text(path), "").scenario["batch"],
        {"micro": 1, "global": 32, "seq_len": 8192},
    ),
    "ds.json": (
        (DATA / "deepspeed-zero2.json").read_text(),
        lambda path: import_deepspeed(read_text(path), "").scenario["cluster"]["gpus"],
        16,
    ),
}
SAVINGS = {
    "byte-order mark": lambda text: text.encode("utf-8-sig"),
    "UTF-16": lambda text: text.encode("utf-16"),
    "Windows": lambda text: text.replace("\n", "\r\n").encode("cp1252"),
    "old Mac": lambda text: text.replace("\n", "\r").encode(),
    "no-break spaces": lambda text: text.replace(" ", "\xa0").encode(),
    "fenced": lambda text: f"```text\n{text}\n  ```\n".encode(),
}


def edited(folder, name, *changes):
    text = FILES[name][0]
    for old, new in zip(changes[::2], changes[1::2]):
        assert old in text
        text = text.replace(old, new)
    (folder / name).write_text(text, encoding="utf-8")
    return folder / name


@pytest.mark.parametrize("name", FILES)
def test_any_encoding_and_line_ends(name, tmp_path):
    text, read, expected = FILES[name]
    for how, save in SAVINGS.items():
        (tmp_path / name).write_bytes(save(text))
        assert read(tmp_path / name) == expected, how


@pytest.mark.parametrize("text", ["length\n5.12E+02\n1024\n", "\tlength\n0\t512\n1\t1024\n"])
def test_the_first_length_is_not_taken_for_a_header(text, tmp_path):
    (path := tmp_path / "lengths.csv").write_text(text)
    assert read_lengths(path).tolist() == [512, 1024]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_letters_beyond_ascii_are_kept(encoding, tmp_path):
    (path := tmp_path / "job.yaml").write_bytes((text := "name: Müller’s 5µs\n").encode(encoding))
    assert read_text(path) == text


@pytest.mark.parametrize(
    ("raw", "cause"),
    [
        ("a: 1".encode("utf-16-be"), "no byte-order mark"),
        ("a: 1".encode("utf-16")[:-1], "cut short"),
    ],
)
def test_damaged_utf_16_is_refused_by_cause(raw, cause, tmp_path):
    (path := tmp_path / "job.yaml").write_bytes(raw)
    with pytest.raises(ScenarioError, match=cause):
        read_text(path)


@pytest.mark.parametrize("name", FILES)
@pytest.mark.parametrize("contents", [b"", b"PK\x03\x04\0\0\x81"], ids=["empty", "zipped"])
def test_an_empty_or_binary_file_is_refused(name, contents, tmp_path):
    (tmp_path / name).write_bytes(contents)
    with pytest.raises(ScenarioError, match="fix: "):
        FILES[name][1](tmp_path / name)


@pytest.mark.parametrize(
    "changes",
    [
        ("job.yaml", "1f1b", "1F1B", "dgx-h100", "DGX-H100", "batch", "Batch", "true", "yes"),
        ("job.yaml", "8192", "8_192", "pp: 2", 'pp: "2"', "400Gb/s", "400 Gbps", "true", "True"),
        ("job.yaml", "8192", "8.192e3", "400Gb/s", "5e10"),
        ("runs.csv", ",", ";", "1.25", "1,25", "0.5s", "0,5 s", "1024", "1.024"),
        ("runs.csv", ",", "\t", "1.25", "1.250", "1024", "1,024", "true", "TRUE"),
        ("runs.csv", "1.25", '"1,25"', "0.5s", "500ms", "1024", "1 024"),
        ("runs.csv", "id,", "Our runs, in May\n\nID,", "\nb,", "\n,,,\nb,", "_time", " Time"),
        ("order.csv", ",", ";", "F", "f", "0f0", "Our order\n\n0f0"),
        ("order.csv", ",", '","', "\n1", '"\n\n"1', "0F0", '"0F0', "1B1", '1B1"'),
        ("graph.json", '"kind": "gpu"', '"Kind": "GPU"', "8Gb/s", "8 Gbps", "edges", "links"),
        ("graph.graphml", "8Gb/s", "1e9", ">ideal", ">Ideal"),
        ("factors.yaml", "version", "Version", "gemm: 1.25", 'GEMM: "1.25"', "network: 1", "a:"),
    ],
    ids=lambda changes: changes[0],
)
def test_other_spellings(changes, tmp_path):
    _, read, expected = FILES[changes[0]]
    assert read(edited(tmp_path, *changes)) == expected


@pytest.mark.parametrize(
    ("changes", "said"),
    [
        (("job.yaml", "400Gb/s", "400gb/s"), "bits or bytes"),
        (("job.yaml", "training", "parallel.pp: 2\ntraining"), "twice"),
        (("job.yaml", "  pp: 2", "  pp: 2\n  PP: 1"), "twice"),
        (("job.yaml", "global: 4", "global: 4,096"), "'096' is read as a key .* no comma"),
        (("job.yaml", "dropout: true", "dropout:true"), "space after the colon"),
        (("runs.csv", "1.25", '"1,250"'), "thousands or decimals"),
        (("runs.csv", "id,", "run.remarks,"), "run: .* move its text to `notes`"),
        (("runs.csv", "global", "globl", "1.25", "n/a"), "did you mean global.*n/a"),
        (("graph.json", '"id": "b"', '"id": "é"'), "'é' is given twice"),
        (("graph.json", '"edges": [', '"edges": [{"source": "b", "target": "é"},'), "given twice"),
        (("graph.json", '"bandwidth"', '"bandwidth": 1, "bandwidth"'), "bandwidth: is given twice"),
        (("graph.json", '"target": "b"', '"target": "B"'), "node B: .* the edge that names it"),
        (("factors.yaml", "network", "GEMM"), "twice"),
        (("config.json", "3", "null"), "n_layer should be .* mend that value"),
    ],
    ids=lambda value: value[0] if isinstance(value, tuple) else "",
)
def test_what_is_unclear_is_named(changes, said, tmp_path):
    with pytest.raises(ScenarioError, match=re.compile(said, re.S)):
        FILES[changes[0]][1](edited(tmp_path, *changes))


def test_a_nic_in_gigabytes_is_doubted(tmp_path):
    (warning,) = prepare(edited(tmp_path, "job.yaml", "400Gb/s", "400GB/s")).warnings
    assert "bytes" in warning.cause and "400Gb/s" in warning.fix


@pytest.mark.parametrize(
    ("changes", "lines"),
    [
        (("heads: 8", "heads: 7", "Gb/s", "GB", "  pp: 2", "  pp: 2\n  pp: 2"), [2, 3, 7]),
        (("dropout", "dropuot", "pp: 2", "pp: 3", "name: Café", "steps: 0"), [1, 6, 8]),
    ],
)
def test_a_files_errors_come_together(changes, lines, tmp_path):
    with pytest.raises(ScenarioError) as caught:
        prepare(edited(tmp_path, "job.yaml", *changes))
    assert sorted(int(p.where.rpartition(":")[2]) for p in caught.value.problems) == lines


def test_a_name_keeps_its_joiners_and_loses_control_codes():
    assert prepare("classroom-ddp", {"name": "👩\u200d🔬\x1b!"}).name == "👩\u200d🔬 !"


def test_a_command_line_may_be_pasted_with_its_fence_and_prompt(capsys):
    with pytest.raises(SystemExit):
        main(["import", "megatron", "```sh\n  $ python train.py --num-layers 3\n```", "--json"])
    assert json.loads(capsys.readouterr().out)["scenario"]["model"]["layers"] == 3


def test_an_empty_value_in_a_list_is_called_so():
    assert "an empty value" in refusal("classroom-ddp", {"placement.nodes": [0, None]}).cause
