"""Every figure that costs money is shown with its range, and close calls are named."""

import json

import pytest
from helpers import command

import simulator
from simulator.units import format_time
from simulator.views.ranges import ODDS, span

JOB = {
    "model": {"layers": 2, "hidden": 2048, "heads": 16, "vocab": 512},
    "cluster": {"preset": "dgx-h100", "gpus": 2},
    "batch": {"global": 8, "seq_len": 2048},
    "training": {"precision": "fp8"},
}
RUN = {"reliability.tokens": "1T", "reliability.trials": 3}


def flat(text):
    return " ".join(text.split())


@pytest.fixture
def job_file(tmp_path):
    (path := tmp_path / "job.json").write_text(json.dumps(JOB))
    return path


def test_a_narrow_range_keeps_its_ends_apart():
    assert span((10.12, 10.44), format_time) == "10.1 to 10.4 s"
    assert span((9e7, 13e7), format_time) == "1,000 to 1,500 days"


def test_every_view_of_a_run_has_the_range_and_the_evidence_once(tmp_path):
    result = simulator.run(JOB)
    figures = result.summary()
    result.write_report(report := tmp_path / "report.html")
    for page in (repr(result), result._repr_html_(), report.read_text(encoding="utf-8")):
        assert span(figures["step_time_range_s"], format_time) in page
        assert flat(page).count(figures["evidence"]) == 1 and "of the fp8 peak" in flat(page)
    assert ODDS not in repr(simulator.run("classroom-1f1b"))


def test_compare_names_the_runs_that_are_too_close_to_call(tmp_path):
    runs = simulator.compare(JOB, {"calibration.launch": [1, 1.001, 5]})
    assert runs.table["too_close_to_call"].tolist() == [False, True, False]
    runs.write_report(report := tmp_path / "report.html")
    for page in (repr(runs), report.read_text(encoding="utf-8")):
        assert "Too close to call: launch 1 against launch 1.001." in flat(page)
    assert report.read_text(encoding="utf-8").count('quiet">of the fp8 peak</div>') == 3
    exact = simulator.compare(["classroom-gpipe", "classroom-1f1b"])
    assert not exact.table["too_close_to_call"].any()


def test_goodput_carries_the_steps_range_to_days_or_to_tokens():
    result = simulator.goodput(JOB, RUN)
    found = result.summary()
    steps = 1e12 / (8 * 2048)
    expected_s = [steps * step_s / found["goodput"] for step_s in found["step_time_range_s"]]
    assert found["duration_range_s"] == pytest.approx(expected_s, rel=1e-3)
    assert found["gpu_hours_range"] == pytest.approx([2 * s / 3600 for s in expected_s], rel=1e-3)
    assert f"({span(found['duration_range_s'], format_time)}) to finish" in repr(result)

    found = simulator.goodput(JOB, {"reliability": {"duration": 1e5, "failures": "none"}}).summary()
    expected = [8 * 2048 * 1e5 / step_s for step_s in reversed(found["step_time_range_s"])]
    assert found["tokens_range"] == pytest.approx(expected) and not found["duration_range_s"]


def test_goodput_gives_no_days_for_a_job_that_cannot_run():
    text = repr(simulator.goodput(JOB, RUN | {"cluster.gpu.memory": "2GB"}))
    assert text.splitlines()[2].startswith("Memory   does not fit") and "to finish" not in text


@pytest.mark.parametrize("peak_over_usable", [0.97, 1.03])
def test_a_marginal_job_is_called_so_by_every_study(peak_over_usable):
    job = JOB | {"parallel": {"tp": 1, "cp": 1, "pp": 1, "zero": 0}}
    job["batch"], job["training"] = JOB["batch"] | {"micro": 1}, {"recompute": "none"}
    peak = simulator.run(job).summary()["peak_memory_bytes"]
    memory = {"cluster.gpu.memory": round((peak / peak_over_usable + 1.3e9) / 0.94)}
    assert "Memory   marginal" in repr(simulator.goodput(job, RUN | memory))
    compared = repr(simulator.compare(job, overrides=memory))
    assert "(marginal)" in compared and "Cannot run" not in compared
    best = simulator.plan(job, memory, budget="1h", top=1, workers=1).loc[0]
    assert best["memory_verdict"] == "marginal" and (best["fits"] or "marginal" in best["why"])


def test_plan_carries_the_range_to_days_and_cost(capsys, job_file):
    fixed = ["parallel={tp: 1, cp: 1, pp: 1}", "batch.micro=4", "training.recompute=none"]
    arguments = ["plan", job_file, "--tokens", "1T", "--price", 3, "--workers", 1]
    arguments += [word for setting in fixed for word in ("--set", setting)]
    best = json.loads(command(capsys, *arguments, "--json"))[0]
    hours = [1e12 / (8 * 2048) * step_s / 3600 for step_s in best["step_time_range_s"]]
    assert best["days_range"] == pytest.approx([each / 24 for each in hours])
    assert best["cost_range"] == pytest.approx([each * 2 * 3 for each in hours])
    text = flat(command(capsys, *arguments))
    assert text.count(best["evidence"]) == 1 and "of the fp8 peak" in text
    assert f"costs {float(format(best['cost'], '.2g')):,.0f} (" in text
