"""Files stored when `transformers` and `torchtitan` named older releases keep their meaning."""

import json

import pytest
from helpers import LLAMA, summary

from simulator.scenario.resolve.setup import prepare
from simulator.studies.accuracy.calibration_file import read_measurements

NAMES = pytest.mark.parametrize(
    ("bare", "meant"), [("transformers", "transformers-4"), ("torchtitan", "torchtitan-0.2")]
)


def job(framework):
    keys = {"model": LLAMA, "batch": {"global": 2, "seq_len": 128}, "parallel": {"zero": 3}}
    return keys | {"cluster": {"preset": "dgx-h100", "gpus": 2}, "training.framework": framework}


def unstamped(stored):
    return {name: value for name, value in stored.items() if name != "release"}


@NAMES
def test_a_summary_runs_the_job_that_it_stored(bare, meant, tmp_path):
    then, now, path = summary(job(meant)), summary(job(bare)), tmp_path / "summary.json"
    path.write_text(json.dumps(unstamped(then)).replace(f'"{meant}"', f'"{bare}"'))
    assert summary(path) == then
    assert prepare(path, {"training.framework": bare}).job.framework.name == bare
    assert summary(now) == now


@NAMES
def test_each_job_of_a_shared_cluster_is_renamed(bare, meant):
    one = {name: value for name, value in job(bare).items() if name != "cluster"}
    one |= {"training": {"framework": one.pop("training.framework")}, "placement": {"gpus": 1}}
    shared = {"cluster": job(bare)["cluster"], "jobs": [one | {"name": x} for x in (bare, "b")]}
    setup = prepare({"step_time_s": 1.0, "scenario": shared})
    assert [each.job.framework.name for each in (setup, *setup.neighbours)] == [meant] * 2
    assert setup.name == bare


@NAMES
def test_a_calibration_vouches_for_the_release_that_it_measured(bare, meant, tmp_path):
    stack = {"gpu": "h100", "framework": bare, "features": [], "runs": 3}
    basis = {"factors": [1] * 5, "covariance": [[0] * 5] * 5, "scatter": 0.02}
    basis["stacks"] = [stack | {"least_gpus": 2, "most_gpus": 2}]
    step = {"kind": "step", "id": "a", "step_time_s": 1}
    step["scenario"] = {"training": {"framework": bare}}
    path = tmp_path / "calibration.yaml"
    for stamp, covered, other in (
        ({}, meant, bare),
        ({"release": "0.3.0"}, bare, meant),
    ):
        lines = ["version: 2", f"basis: {json.dumps(basis | stamp)}", "measurements:"]
        path.write_text("\n".join([*lines, f"- {json.dumps(step)}\n"]))
        first, second = (summary(job(x), {"calibration.file": str(path)}) for x in (covered, other))
        assert "on 3 runs" in first["evidence"]
        assert "on 3 runs" not in second["evidence"]
        assert summary(first)["evidence"] == first["evidence"]
        assert read_measurements(path)[0].scenario["training"]["framework"] == covered
