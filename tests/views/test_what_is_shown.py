"""Reports leave nothing out, say nothing twice, and pass nothing off as something else."""

import base64
import json
import re
import zlib
from pathlib import Path

import matplotlib
import numpy as np
import pytest
from matplotlib import pyplot as plt

import simulator
from simulator.views.data.chart import chart_of
from simulator.views.data.series import computing_share
from simulator.views.html.timeline_data import timeline_data

SMALL = {
    "model": {"preset": "gpt2", "layers": 4},
    "cluster": {"preset": "dgx-a100", "gpus": 4},
    "batch": {"global": 8, "micro": 1, "seq_len": 1024},
}
FSDP = SMALL | {"parallel": {"zero": 3}, "training": {"framework": "pytorch"}}


@pytest.fixture(autouse=True)
def no_display():
    matplotlib.use("agg")
    yield
    plt.close("all")


def titles_in(report):
    packed = re.search(r'<script type="text/plain">(.*?)</script>', report.read_text())[1]
    groups = json.loads(zlib.decompress(base64.b64decode(packed)))["groups"]
    return [group["title"] for group in groups]


def test_a_comparison_shows_every_job(tmp_path):
    def job(name, forward):
        model = {"layers": 1, "profile": {"forward": forward, "backward_input": forward}}
        return {
            "name": name,
            "model": model,
            "placement": {"gpus": 2},
            "batch": {"global": 2, "micro": 1},
        }

    jobs = [job("a", "1ms"), job("b", "5ms")]
    scenario = {"cluster": {"preset": "ideal", "gpus": 4}, "jobs": jobs}
    runs = simulator.compare(scenario, {"cluster.gpus": [4, 8]})
    steps_s = {each["name"]: each["step_time_s"] for each in runs.table["jobs"][1]}
    assert steps_s == pytest.approx({"a": 0.002, "b": 0.010})
    assert re.search(r"gpus 8: b +10 ms", repr(runs))
    runs.write_report(tmp_path / "report.html")
    assert titles_in(tmp_path / "report.html") == [f"gpus {n}: {x}" for n in (4, 8) for x in "ab"]
    assert [ax.get_title("left") for ax in runs.plot_timeline()] == [
        "gpus 4: 2 jobs",
        "gpus 8: 2 jobs",
    ]


def test_a_diff_with_a_log_says_that_its_timeline_is_simulated(tmp_path, cli):
    line = "[titan] step: {:3}  loss:  7.1  memory: 20.00GiB(25.00%)  tps: 40,960  mfu: 30.00%\n"
    (tmp_path / "train.log").write_text("".join(line.format(10 * n) for n in range(1, 9)))
    (tmp_path / "job.json").write_text(json.dumps(FSDP))
    cli("diff", tmp_path / "job.json", tmp_path / "train.log", "--out", tmp_path / "out")
    (title,) = titles_in(tmp_path / "out/report.html")
    assert title.startswith("simulated, not measured")


@pytest.mark.parametrize("name", ["gpipe", "interleaved", "fsdp"])
def test_a_copied_classroom_scenario_has_no_warning(tmp_path, name):
    (shipped,) = Path(__file__).parents[2].glob(f"scenarios/classroom-{name}.yaml")
    (tmp_path / "mine.yaml").write_text(shipped.read_text())
    assert simulator.run(tmp_path / "mine.yaml").summary()["warnings"] == []


def test_a_tooltip_says_that_a_dispatch_is_an_all_to_all():
    experts = SMALL | {"model": {"preset": "mixtral-8x7b", "layers": 1}, "parallel": {"ep": 4}}
    rows = timeline_data(simulator.run(experts)._outcome)["groups"][0]["rows"]
    (detail,) = {op[1] for row in rows for op in row["ops"] if op[0] == "dispatch"}
    assert re.fullmatch(r"all-to-all of [\d.]+ MB on ep", detail)


@pytest.mark.parametrize("pixels", [1e5, 500])
def test_copies_between_layers_neither_look_like_forwards_nor_repeat_a_number(pixels):
    row = chart_of(simulator.run(FSDP)._outcome, [0], pixels=pixels).rows[0]
    assert [text + box.kind[0] for text, box in row.drawing.captions] == ["0f", "0b", "1f", "1b"]
    kinds = {bar.kind for bar in row.drawing.bars}
    assert "other compute" in kinds and "compute" not in kinds


def test_phases_are_named_and_a_hosts_work_is_not_a_gpus_computing():
    result = simulator.run("grpo-qwen3-8b", {"model.layers": 2})
    row = chart_of(result._outcome, [0], pixels=1e4).rows[1]
    bar = max((x for x in row.drawing.bars if x.kind == "host"), key=lambda x: x.end_s - x.start_s)
    assert computing_share(result._outcome, np.array(bar[:2]), [0]) == pytest.approx([0], abs=1e-6)
    for ax in (result.plot_utilization(), result.plot_timeline()):
        assert {"generation", "weight sync"} <= {text.get_text() for text in ax.texts}


def test_a_plan_lists_each_layout_once_on_a_line_of_its_own(tmp_path, cli):
    fixed = {"parallel": {"pp": 1, "cp": 1, "zero": 1}, "training": {"recompute": "none"}}
    (tmp_path / "job.json").write_text(json.dumps(SMALL | fixed))
    text = cli("plan", tmp_path / "job.json", "--workers", 1, "--budget", "1h").out
    listed = re.findall(r"^#(\d+) (?:tp|dp) \d.*?\n?.*?\d\.\d\d×", text, re.MULTILINE)
    assert len(listed) == len(set(listed)) == len(re.findall(r"\d\.\d\d×", text)) > 1
    assert re.search(r"Rule of thumb[^#]*#\d", text)
