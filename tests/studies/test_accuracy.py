"""Predictions against published runs, the scores that report them, and calibration."""

import csv
import json

import pytest
from helpers import summary
from typer.testing import CliRunner

from simulator import ScenarioError
from simulator.cli import app_of
from simulator.studies.accuracy.run_tables import PUBLISHED, read_runs
from simulator.studies.accuracy.validation import validate

# 3 ms for each of a GPU's microbatches.
HEADER = (
    "id,family,group,model.layers,model.profile.forward,cluster.preset,cluster.gpus,batch.global"
)
SMALL = {"model": "gpt2", "cluster.preset": "dgx-a100", "cluster.gpus": 8, "batch.seq_len": 1024}


def quiet(doing, done):
    pass


def table(tmp_path, *rows):
    path = tmp_path / "runs.csv"
    lines = [f"{HEADER},measured.step_time"]
    lines += [f"r{i},ours,g,1,3ms,ideal,1,{batch},{time}" for i, (batch, time) in enumerate(rows)]
    path.write_text("\n".join(lines))
    return path


def measured(tmp_path, jobs, truth):
    """A table whose times are those of a stack with these calibration factors."""
    rows = [
        job | {"measured.step_time": summary(job, {"calibration": truth})["step_time_s"]}
        for job in jobs
    ]
    with (tmp_path / "runs.csv").open("w", newline="") as file:
        writer = csv.DictWriter(file, list(rows[0]))
        writer.writeheader()
        writer.writerows(rows)
    return tmp_path / "runs.csv"


def command(*arguments):
    result = CliRunner().invoke(app_of(), [*map(str, arguments), "--json"], catch_exceptions=False)
    return json.loads(result.stdout)


def test_a_sample_of_the_published_runs_stays_close():
    def quick(run):
        batch, layers = (int(run.keys[key]) for key in ("batch.global", "model.layers"))
        degrees = [int(run.keys[f"parallel.{axis}"]) for axis in ("tp", "cp", "pp")]
        replicas = int(run.keys["cluster.gpus"]) // (degrees[0] * degrees[1] * degrees[2])
        return layers * batch / replicas / int(run.keys["batch.micro"]) < 3100

    runs = [run for run in read_runs(PUBLISHED[0]) if quick(run)]
    report = validate(runs[::3], {}, quiet)
    limits = {"dgxc": 0.06, "llm-foundry": 0.06, "zero-bubble": 0.05, "vtrain-single": 0.15}
    for family, limit in limits.items():
        assert report["families"][family]["median_error"] < limit, family
    assert report["families"]["simumax-b200"]["memory_error"] < 0.05
    assert report["families"]["zero-bubble"]["memory_error"] < 0.10
    assert report["overall"]["failed"] == 0
    assert report["overall"]["fits_right"] > 0.93


def test_scores_of_a_table_worked_by_hand(tmp_path):
    # We predict 3, 6 and 9 ms; the quickest is really the second.
    scores = command("validate", table(tmp_path, (1, "6ms"), (2, "5ms"), (3, "10ms")))["families"]
    assert scores["ours"] == pytest.approx(
        {
            "runs": 3,
            "failed": 0,
            "median_error": 0.2,
            "mean_error": 0.8 / 3,
            "p90_error": 0.44,
            "bias": -0.1,
            "memory_error": None,
            "fits_right": None,
            "groups": 1,
            "rank_correlation": 0.5,
            "pick_slowdown": 0.2,
        }
    )


def test_a_row_that_cannot_run_is_reported_with_its_line_and_the_rest_go_on(tmp_path):
    report = command("validate", table(tmp_path, (1, "3ms"), (-1, "3ms")))
    assert report["overall"]["median_error"] == 0
    assert "runs.csv:3: batch.global" in report["runs"][1]["failure"]


def test_a_spreadsheets_table_reads_the_same(tmp_path):
    path = table(tmp_path, (2, "0.0065"), (1000, "3.5s"))
    plain = command("validate", path)["overall"]
    text = path.read_text().replace(",", ";").replace("0.0065", "0,0065").replace("3.5s", "3,5 s")
    text = "Our runs;;\n\n" + text.replace(";1000;", ";1.000;").replace("\nr1", "\n;;;\nr1")
    path.write_text(text.replace("\n", "\r\n"), encoding="utf-16")
    assert command("validate", path)["overall"] == plain


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("batch.global", "batch.globl", "did you mean global"),
        ("6ms", "6GB", "runs.csv:2: measured.step_time"),
        ("6ms", '"6,000ms"', "thousands or decimals"),
        ("family", "id", "twice"),
        ("measured.", "", "no header"),
    ],
)
def test_a_faulty_table_is_refused(tmp_path, old, new, message):
    path = table(tmp_path, (1, "6ms"))
    path.write_text(path.read_text().replace(old, new))
    with pytest.raises(ScenarioError, match=message):
        read_runs(path)


def test_one_run_calibrates_and_a_scenario_can_name_the_file(tmp_path):
    job = SMALL | {"batch.global": 128, "batch.micro": 16}
    slower = dict.fromkeys(("gemm", "attention", "elementwise"), 1.3)
    report = command("calibrate", measured(tmp_path, [job], slower), "--out", tmp_path / "c.yaml")
    assert report["median_error_before"] > 0.15
    assert report["median_error_after"] < 0.005
    (tmp_path / "job.json").write_text(json.dumps(job | {"calibration": "c.yaml"}))
    truth_s = summary(job, {"calibration": slower})["step_time_s"]
    assert summary(tmp_path / "job.json")["step_time_s"] == pytest.approx(truth_s, rel=0.005)


def test_runs_of_different_shapes_tell_the_factors_apart(tmp_path):
    jobs = [
        SMALL | {"batch.global": 64, "batch.micro": 8, "batch.seq_len": s}
        for s in (1024, 4096, 32768)
    ]
    path = measured(tmp_path, jobs, {"attention": 1.6})
    factors = command("calibrate", path, "--out", tmp_path / "c.yaml")["factors"]
    assert factors["attention"] == pytest.approx(1.6, rel=0.05)
    assert factors["gemm"] < 1.15


def test_calibrate_leaves_other_files_alone(tmp_path):
    path = table(tmp_path, (1, "6ms"))
    with pytest.raises(ScenarioError, match="no record of writing it"):
        command("calibrate", path, "--out", path)
    assert path.read_text().startswith("id,")


def with_column(path, name, cell):
    header, row = path.read_text().splitlines()
    path.write_text(f"{header},{name}\n{row},{cell}")
    return path


@pytest.mark.parametrize(
    "name",
    ["date", "owner", "job_id", "commit", "method", "reference", "site", "price", "sharding"],
)
def test_an_unrelated_column_is_ignored_with_a_warning(tmp_path, name):
    plain, warnings = read_runs(table(tmp_path, (4, "12ms"))), []
    assert read_runs(with_column(plain[0].path, name, "[1.250"), warnings) == plain
    assert [name in warning.cause for warning in warnings] == [True]


@pytest.mark.parametrize("name", ["tp", "modle", "seqlen", "batch_size", "step_time", "nnodes"])
def test_a_column_that_is_near_a_key_is_refused(tmp_path, name):
    with pytest.raises(ScenarioError, match=name):
        read_runs(with_column(table(tmp_path, (4, "12ms")), name, "2"))
