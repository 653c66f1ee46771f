"""What a calibration knows, what it keeps, and the range that it gives."""

import csv
import json

import numpy as np
import pytest
from helpers import summary
from ruamel.yaml import YAML
from typer.testing import CliRunner

import simulator
from simulator import ScenarioError
from simulator.cli import app_of
from simulator.cli.options import parse_overrides
from simulator.outcome.trust.shares import factor_shares
from simulator.scenario.resolve.setup import prepare
from simulator.scenario.schema.calibration import FACTORS
from simulator.studies.accuracy.posterior import left_out_errors, posterior

JOB = {
    "model.layers": 4,
    "model.hidden": 2048,
    "model.heads": 16,
    "model.vocab": 4096,
    "cluster.preset": "dgx-a100",
    "cluster.gpus": 2,
    "batch.global": 16,
    "batch.micro": 4,
    "batch.seq_len": 2048,
}
SLOWER = {"calibration": dict.fromkeys(FACTORS, 1.25)}


def table(path, jobs, truth):
    rows = [job | {"measured.step_time": summary(job, truth)["step_time_s"]} for job in jobs]
    with path.open("w", newline="") as file:
        writer = csv.DictWriter(file, list(rows[0]))
        writer.writeheader()
        writer.writerows(rows)
    return path


def printed(out, *arguments):
    words = ["calibrate", *map(str, arguments), "--out", str(out)]
    return CliRunner().invoke(app_of(), words, catch_exceptions=False).stdout


def calibrate(out, *paths):
    return json.loads(printed(out, *paths, "--json"))


def width(job, calibration=None):
    low, high = summary(job, {"calibration": calibration})["step_time_range_s"]
    return high / low


@pytest.fixture(scope="module")
def fitted(tmp_path_factory):
    """A calibration on one run, whose table is gone, and its report."""
    folder = tmp_path_factory.mktemp("calibration")
    runs = table(folder / "runs.csv", [JOB], SLOWER)
    report = calibrate(folder / "c.yaml", runs)
    runs.unlink()
    return folder / "c.yaml", report


def test_one_run_claims_no_error_and_tells_no_kernels_apart(fitted, tmp_path):
    path, report = fitted
    assert report["median_error_left_out"] is None
    assert {"gemm", "attention", "elementwise"} <= set(report["not_told_apart"])
    text = " ".join(printed(tmp_path / "again.yaml", path).split())
    assert "error on other runs is not known" in text
    assert "0.0%" not in text


def test_the_next_run_fits_and_joins_the_kept_measurements(fitted, tmp_path):
    path, report = fitted
    job = JOB | parse_overrides(report["next_run"]["settings"])
    assert summary(job)["fits"]
    runs = table(tmp_path / "next.csv", [job], SLOWER)
    both = calibrate(tmp_path / "both.yaml", path, runs, runs)
    assert [run["id"] for run in both["runs"]] == ["line 2", "line 2 of next.csv"]
    assert both["median_error_after"] < both["median_error_left_out"] < both["median_error_before"]
    assert width(JOB, str(tmp_path / "both.yaml")) < width(JOB, str(path))


def test_a_calibration_alone_fits_to_itself_even_if_laid_out_anew(fitted, tmp_path):
    path, report = fitted
    yaml = YAML(typ="safe", pure=True)
    yaml.default_flow_style = False
    yaml.dump(yaml.load(path), tmp_path / "sorted.yaml")
    assert prepare(JOB, {"calibration": str(tmp_path / "sorted.yaml")}).calibration.network > 1
    again = calibrate(tmp_path / "again.yaml", tmp_path / "sorted.yaml", path)
    assert (again["factors"], len(again["runs"])) == (report["factors"], 1)
    assert yaml.load(tmp_path / "again.yaml") == yaml.load(path)


def test_only_measurements_of_a_like_job_narrow_the_range(fitted, tmp_path):
    path, report = fitted
    assert width(JOB, str(path)) < width(JOB)
    (old := tmp_path / "old.yaml").write_text("version: 1\ngemm: 1.25\n")
    for by_hand in (report["factors"], str(old), {"file": str(path), "gemm": 2}):
        assert "do not narrow" in summary(JOB, {"calibration": by_hand})["evidence"]
    other = JOB | {"cluster.preset": "dgx-h100"}
    assert width(other, str(path)) > width(other)
    with pytest.raises(ScenarioError, match="keeps no measurements"):
        calibrate(tmp_path / "c.yaml", old)


def test_a_calibration_with_one_factor_for_all_links_keeps_its_answers(tmp_path):
    job = JOB | {"cluster.gpus": 16, "parallel.tp": 2, "batch.global": 32}
    stack = {"gpu": "a100", "framework": "megatron", "features": [], "runs": 3}
    basis = {"factors": [1, 1, 1, 1, 2], "covariance": (0.01 * np.eye(5)).tolist(), "scatter": 0.03}
    basis["stacks"] = [stack | {"least_gpus": 16, "most_gpus": 16}]
    (old := tmp_path / "old.yaml").write_text(f"version: 2\nnetwork: 2\nbasis: {json.dumps(basis)}")
    stored = summary(job, {"calibration": str(old)})
    both = summary(job, {"calibration": {"network": 2, "scale_up": 2}})
    assert stored["step_time_s"] == both["step_time_s"]
    assert stored["step_time_s"] > summary(job, {"calibration.network": 2})["step_time_s"]
    assert "from your calibration on 3 runs" in stored["evidence"]
    del both["release"], both["scenario"]["calibration"]["scale_up"]  # as a summary was then
    assert summary(both)["step_time_s"] == stored["step_time_s"]


def test_a_summary_runs_again_to_the_same_range(fitted):
    first = summary(JOB, {"calibration": str(fitted[0])})
    assert summary(first)["step_time_range_s"] == first["step_time_range_s"]


def test_a_job_that_leans_on_an_unmeasured_network_keeps_a_wide_range(fitted):
    job = JOB | {"cluster.gpus": 16, "batch.micro": 1, "cluster.nic_bandwidth": "10Gb/s"}
    assert width(job, str(fitted[0])) > 1.2 * width(JOB, str(fitted[0]))
    assert "network factor" in summary(job, {"calibration": str(fitted[0])})["evidence"]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"kind": "step"', '"kind": 3', "measurements.0 is not one of"),
        ('"step_time_s": ', '"step_time_s": -', "measurements.0.step_time_s"),
        ('"layers": 4', '"layers": "many"', "model.layers"),
    ],
)
def test_a_damaged_measurement_is_refused_but_the_factors_open(fitted, tmp_path, old, new, message):
    (path := tmp_path / "damaged.yaml").write_text(fitted[0].read_text().replace(old, new))
    assert prepare(JOB, {"calibration": str(path)}).calibration.gemm > 1
    with pytest.raises(ScenarioError, match=f"damaged.yaml.*{message}"):
        calibrate(tmp_path / "c.yaml", path)


def test_one_run_on_slow_nics_leaves_the_order_of_two_layouts_open(tmp_path):
    llama = {"model": "llama3.3-70b", "cluster.preset": "dgx-h100", "cluster.gpus": 64}
    llama |= {"batch.global": 64, "batch.seq_len": 8192}
    sharded = llama | {"parallel.tp": 4, "parallel.zero": 3}
    piped = llama | {"parallel.tp": 8, "parallel.pp": 2, "parallel.zero": 1}
    truth = {"cluster.nic_bandwidth": "240Gb/s"}
    report = calibrate(tmp_path / "c.yaml", table(tmp_path / "runs.csv", [sharded], truth))
    assert report["median_error_before"] > 0.1
    assert report["median_error_after"] < 0.01
    assert {"gemm", "network"} <= set(report["not_told_apart"])
    assert report["factors"]["network"] > 1.3 * report["factors"]["gemm"]
    (low, high), (other_low, other_high) = (
        summary(job, {"calibration": str(tmp_path / "c.yaml")})["step_time_range_s"]
        for job in (sharded, piped)
    )
    assert max(low, other_low) < min(high, other_high)
    both = simulator.compare([sharded, piped], overrides={"calibration": str(tmp_path / "c.yaml")})
    assert both.table["too_close_to_call"].any()


def test_the_shares_are_the_slopes_of_a_replay():
    plain = summary(JOB)
    slopes = [
        (summary(JOB, {f"calibration.{name}": 1.2})["step_time_s"] / plain["step_time_s"] - 1) / 0.2
        for name in FACTORS
    ]
    assert factor_shares(prepare(JOB), plain["breakdown_s"]) == pytest.approx(slopes, abs=0.03)


def test_runs_that_contradict_each_other_are_said_to(tmp_path):
    quick, slow = table(tmp_path / "a.csv", [JOB], {}), tmp_path / "b.csv"
    table(slow, [JOB], {"calibration": dict.fromkeys(FACTORS, 2)})
    assert "do not explain these runs" in printed(tmp_path / "c.yaml", quick, slow)


def test_the_evidence_says_when_a_job_is_far_larger_than_the_measured_ones(fitted):
    same, larger = (
        summary(JOB, {"calibration": str(fitted[0]), "cluster.gpus": gpus})["evidence"]
        for gpus in (2, 4)
    )
    assert "None ran on more than 2 of" in larger and "None ran" not in same


def test_an_odd_run_moves_little_and_shows_when_left_out():
    shares = np.tile([0.7, 0.1, 0.1, 0, 0.1, 0], (4, 1))
    misses = np.log([1.2, 1.2, 1.2, 2.4])
    assert shares[0] @ posterior(shares, misses).factors == pytest.approx(1.2, rel=0.02)
    assert left_out_errors(shares, misses)[-1] == pytest.approx(-0.5, abs=0.01)
