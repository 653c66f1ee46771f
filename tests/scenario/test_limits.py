"""Past a limit comes a refusal with a fix, before the work. Odd values and names do no harm."""

import json
import math
import re
import xml.etree.ElementTree as ET
from io import StringIO
from pathlib import Path

import networkx as nx
import pytest
from helpers import GPT, MOE, ideal, profiled, refusal, summary
from matplotlib import pyplot as plt

import simulator
from simulator import units
from simulator.importers import flags
from simulator.importers.shell import words as shell_words
from simulator.scenario.read import graphs, source, yaml_text
from simulator.scenario.read.files import written_whole
from simulator.scenario.resolve import job_size
from simulator.scenario.resolve.hardware import Hardware
from simulator.scenario.resolve.setup import prepare
from simulator.scenario.schema import sections as schema
from simulator.simulation import placed, size
from simulator.studies.sweep.study import MAX_POINTS

H100 = {"preset": "dgx-h100"}
JITTER = {"faults": [{"kind": "jitter", "sigma": "2%"}]}
LONG = ideal(profiled(4), 4096, 8000, pp=2)
FLAPS = [{"kind": "link_down", "nic": 0, "at": n, "until": n + 0.5} for n in range(600)]
ALIASES = "a0: &a0 [x, x, x]\n" + "".join(
    f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}, *a{n}]\n" for n in range(15)
)


@pytest.fixture
def no_work(monkeypatch):
    """Op streams and the network are what take time and memory."""
    monkeypatch.setattr(placed, "build_workload", lambda *_: pytest.fail("wrote op streams"))
    monkeypatch.setattr(Hardware, "router", lambda *_, **__: pytest.fail("built the network"))


@pytest.mark.parametrize(
    ("scenario", "key", "said"),
    [
        (ideal(GPT, 262_145), "cluster.gpus", "262,144"),
        (ideal(profiled(10_001)), "model.layers", "10,000"),
        (ideal(profiled(1000), 1, 4001), "batch.global", "4,000,000 layer passes"),
        (ideal(profiled(4)) | {"steps": 10**6 + 1}, "steps", "4,000,000 layer passes"),
        (ideal(profiled(4), 2, 250_001, pp=2, schedule="zb-v"), "batch.global", "stage passes"),
        (ideal(GPT | {"layers": 2000}, 64, cp=64), "parallel.cp", "ring steps"),
        (ideal(GPT, 2048, cluster={"nics_per_node": 1024}), "cluster.nics_per_node", "NICs"),
        (
            ideal(GPT, 4096, cluster={"preset": "mi300x", "gpus_per_node": 1024}),
            "cluster.gpus_per_node",
            "cables",
        ),
        (ideal(GPT) | {"jobs": [{}] * 1025}, "jobs", "1,024"),
        (ideal(GPT) | {"faults": JITTER["faults"] * 1025}, "faults", "1,024"),
        (ideal(GPT, 16_384) | {"faults": FLAPS}, "faults", "1,199 times"),
        (ideal(GPT) | {"faults": [{"kind": "stragler"}]}, "faults.0.kind", "straggler"),
        (LONG | JITTER, "", "60,000,000"),
        (ideal(GPT) | {"placement": {"nodes": range(10**12)}}, "", "10,000,000 values"),
        (
            ideal(profiled(1), 1, 10**5, schedule=[[f"{n}F0" for n in range(11)]]),
            "parallel.schedule",
            "stage passes",
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_oversized_job_is_refused_before_the_work(scenario, key, said, no_work):
    problem = refusal(scenario)
    assert problem.key == key and said in str(problem) and problem.fix


def test_the_ops_inside_passes_count_too(monkeypatch):
    monkeypatch.setattr(size, "MAX_SIMPY_OPS", 100)
    monkeypatch.setattr(size, "MAX_OPS", 100)
    assert summary(ideal(GPT, 2, cp=2))["status"] == "ok"
    assert "over the limit of 100" in refusal(ideal(GPT, 16, cp=16)).cause


def test_the_largest_cluster_is_accepted():
    setup = prepare("llama3-405b", {"cluster.gpus": 262_144, "batch.global": 32_768})
    assert len(setup.gpus) == 262_144


def test_a_graph_has_the_limit_on_gpus_too(monkeypatch):
    monkeypatch.setattr(graphs, "MAX_GPUS", 2)
    graph = nx.Graph()
    graph.add_nodes_from("abc", kind="gpu", gpu="h100")
    assert "3 GPUs are over" in refusal(ideal(GPT) | {"cluster": {"graph": graph}}).cause


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("#" * (256 * 1024 + 1), "262,144 bytes"),
        ("a: " + "[" * 100_000, "20 deep"),
        ("- " * 2000, "20 deep"),
        ("a: &a [*a]", "20 deep"),
        ("a: [" + "1," * 100_000, "20,000 values"),
        (ALIASES, "20,000 values"),
    ],
    ids=range(6),
)
def test_an_oversized_file_is_refused(text, said, tmp_path):
    (tmp_path / "job.yaml").write_text(text)
    problem = refusal(tmp_path / "job.yaml")
    assert said in problem.cause and problem.fix and "job.yaml" in problem.where


def test_a_summary_larger_than_a_scenario_may_be_still_runs(tmp_path):
    jobs = ideal(profiled(1), 1, cluster={"gpus": 100}) | {"jobs": [{"placement.gpus": 1}] * 100}
    first = summary(jobs)
    (tmp_path / "summary.json").write_text(json.dumps(first, indent=2))
    assert (tmp_path / "summary.json").stat().st_size > 256 * 1024
    assert summary(tmp_path / "summary.json") == first


def test_a_flood_of_errors_is_cut_short(tmp_path):
    (tmp_path / "job.yaml").write_text("".join(f"k{n}: 1\nk{n}: 2\n" for n in range(200)))
    with pytest.raises(simulator.ScenarioError, match="150 more") as caught:
        prepare(tmp_path / "job.yaml")
    assert len(caught.value.problems) < 110


def test_the_manual_states_the_limits():
    text = (Path(__file__).parents[2] / "docs" / "limits.md").read_text(encoding="utf-8")
    stated = {int(number.replace(",", "")) for number in re.findall(r"\d[\d,]*", text)}
    modules = flags, shell_words, job_size, schema, size, source, yaml_text
    limits = [each for module in modules for each in vars(module).items() if each[0][:4] == "MAX_"]
    coded = {x // 2**20 if name.endswith("_BYTES") else x for name, x in limits}
    assert coded | {MAX_POINTS} <= stated


@pytest.mark.parametrize(
    ("scenario", "said"),
    [
        (ideal(GPT | {"hidden": 2**20}, cluster={"gpu": {"flops": 1e6}}), "100 years"),
        (ideal(MOE | {"experts": 2**53}, cluster=H100), "100 years"),
        (ideal(GPT | {"learned_positions": 2**53}), "100 PB"),
        (ideal(profiled(10, saved=1e15), 1, 1000, schedule="gpipe"), "100 PB"),
    ],
    ids=range(4),
)
def test_what_would_overflow_is_refused(scenario, said):
    assert said in refusal(scenario).cause


@pytest.mark.parametrize(
    "key",
    [
        *("cluster.gpus", "cluster.nic_bandwidth", "cluster.gpu.flops", "cluster.gpu.memory"),
        *("batch.micro", "parallel.pp", "parallel.bucket_size", "model.hidden", "steps"),
        *("timeout", "calibration.gemm", "reliability.duration", "reliability.failures.job_mtbf"),
    ],
)
def test_zero_negative_and_unbounded_quantities(key):
    for value in (0, -1, math.nan, math.inf, "NaN", "-inf", "1e999"):
        problem = refusal(ideal(GPT), {key: value})
        assert problem.key == key and problem.fix, value


@pytest.mark.parametrize(
    ("parse", "text"),
    [(units.seconds, "1e308d"), (units.size_bytes, "1e308GiB"), (units.amount, "1e308T")],
)
def test_a_unit_cannot_make_a_quantity_infinite(parse, text):
    with pytest.raises(simulator.ScenarioError, match="too large"):
        parse(text)


@pytest.mark.parametrize(
    "scenario",
    [
        ideal({"layers": 1, "profile": {"parameters": 1}}, 2),
        ideal(GPT, 2) | {"faults": [{"kind": "gpu_down", "rank": 0}]},
    ],
    ids=["takes no time", "never starts"],
)
def test_a_step_with_nothing_to_divide_by_has_no_nan(scenario):
    result = simulator.run(scenario)
    json.dumps(result.summary(), allow_nan=False)
    assert not any(table.isna().any().any() for table in (result.ranks, result.links))


def test_a_file_that_fails_halfway_leaves_the_old_one(tmp_path):
    (tmp_path / "summary.json").write_text("old")
    refused = pytest.raises(simulator.ScenarioError, match="no space left")
    with refused, written_whole(tmp_path / "summary.json") as partial:
        partial.write_text("half")
        raise OSError(28, "No space left on device")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]


def test_a_name_stays_text_in_a_plot_and_its_svg():
    name = r"$\frac{a$ <b> & $x$"
    plt.switch_backend("agg")
    figure = simulator.run("classroom-ddp", {"name": name}).plot_timeline().figure
    with plt.rc_context({"svg.fonttype": "none"}):
        figure.savefig(svg := StringIO(), format="svg")
    plt.close(figure)
    assert any(name in text for text in ET.fromstring(svg.getvalue()).itertext())
