"""A cause is planted in a simulated run. `diff` must name it, and `calibrate` must measure it."""

import json

import pytest
from typer.testing import CliRunner

import simulator
from simulator.cli import app_of

MODEL = {"layers": 4, "hidden": 2048, "heads": 16, "vocab": 32000}
FSDP = {
    "model": MODEL,
    "cluster": {"preset": "dgx-h100", "gpus": 16},
    "batch": {"global": 64, "micro": 4, "seq_len": 2048},
    "parallel": {"zero": 3},
}
DDP = FSDP | {"parallel": {"zero": 0}}
PIPELINE = FSDP | {"parallel": {"tp": 2, "pp": 2, "zero": 1, "order": "tp-cp-pp-dp"}}
JOBS = pytest.mark.parametrize("job", [DDP, FSDP, PIPELINE], ids=["ddp", "fsdp", "pipeline"])


def traces_of(job, keys, folder):
    result = simulator.run(job, keys)
    result.write_rank_traces(folder)
    return result


@JOBS
@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"cluster.nic_bandwidth": "20Gb/s"}, "network: dp transfers"),
        ({"faults": [{"kind": "slow_link", "nic": 3, "bandwidth": "2%"}]}, "network: dp transfers"),
        ({"faults": [{"kind": "straggler", "rank": 9, "slowdown": 1.1}]}, "straggler: late rank 9"),
        ({"calibration.gemm": 1.5}, "GEMMs"),
        ({"calibration.attention": 3}, "attention"),
        ({"calibration.elementwise": 2}, "element-wise kernels"),
        ({"calibration.launch": 4}, "host delays"),
        ({"faults": [{"kind": "straggler", "rank": 5, "slowdown": 1.6}]}, "straggler: late rank 5"),
    ],
)
def test_the_planted_cause_comes_first_and_the_causes_add_up(job, keys, cause, tmp_path):
    slow_s = traces_of(job, keys, tmp_path).summary()["step_time_s"]
    found = simulator.diff(job, tmp_path)
    assert found["causes"][0]["cause"].partition(",")[0] == cause
    assert found["measured_step_time_s"] == pytest.approx(slow_s, abs=2e-6)
    gap_s = slow_s - found["step_time_s"]
    assert sum(each["extra_s"] for each in found["causes"]) == pytest.approx(gap_s, abs=4e-6)


@JOBS
def test_a_healthy_run_has_no_cause(job, tmp_path):
    traces_of(job, {"steps": 2}, tmp_path)
    found = simulator.diff(job, tmp_path, {"steps": 2})
    assert found["measured_step_time_s"] == pytest.approx(found["step_time_s"], abs=2e-6)
    assert {each["extra_s"] for each in found["causes"]} == {0}


@JOBS
@pytest.mark.parametrize(
    "planted",
    [{"gemm": 1.4}, {"network": 2}, {"launch": 3}, {"attention": 0.8, "elementwise": 1.5}],
)
def test_planted_factors_are_recovered_and_the_others_stay(job, planted, tmp_path):
    traces_of(job, {"calibration": planted}, tmp_path / "traces")
    (tmp_path / "job.json").write_text(json.dumps(job))
    files = [str(tmp_path / "traces"), "--scenario", str(tmp_path / "job.json")]
    arguments = ["calibrate", *files, "--out", str(tmp_path / "factors.yaml"), "--json"]
    report = json.loads(CliRunner().invoke(app_of(), arguments, catch_exceptions=False).stdout)
    found = report["factors"]
    assert {report["sources"][name] for name in planted} == {"traces"}
    assert found == pytest.approx({name: planted.get(name, 1) for name in found}, rel=0.05)
    arguments = ["calibrate", str(tmp_path / "factors.yaml"), *arguments[-3:]]
    assert (
        json.loads(CliRunner().invoke(app_of(), arguments, catch_exceptions=False).stdout) == report
    )


@JOBS
def test_our_own_traces_replay_and_name_their_straggler(job, tmp_path):
    fault = {"faults": [{"kind": "straggler", "rank": 2, "slowdown": 2}], "cluster.gpus": 8}
    slow = traces_of(job, fault, tmp_path).summary()
    trace = simulator.trace(tmp_path)
    assert trace.summary()["late_rank"] == 2
    times_s = dict(trace.what_if()[["change", "step_time_s"]].values)
    assert times_s["as recorded"] == pytest.approx(slow["step_time_s"], rel=0.02)
    assert times_s["no late rank"] == pytest.approx(slow["healthy_step_time_s"], rel=0.15)


def test_a_trace_of_another_job_or_of_part_of_a_step_is_refused(tmp_path):
    result = traces_of(FSDP, {}, tmp_path)
    with pytest.raises(simulator.ScenarioError, match="on 16 GPUs, but the scenario has 8"):
        simulator.diff(FSDP, tmp_path, {"cluster.gpus": 8})
    (warning, *_) = simulator.diff(FSDP, tmp_path, {"parallel.tp": 4})["warnings"]
    assert "collectives differ from the scenario's: tp, 0 B against" in warning
    result.write_rank_traces(tmp_path, time_s=(0, 0.01))
    with pytest.raises(simulator.ScenarioError, match="only a part"):
        simulator.diff(FSDP, tmp_path)


def test_a_log_gives_the_step_and_the_memory(tmp_path):
    line = "[titan] step: {:3}  loss:  7.1  memory: 20.00GiB(25.00%)  tps: 40,960  mfu: 30.00%\n"
    (tmp_path / "train.log").write_text("".join(line.format(10 * n) for n in range(1, 9)))
    found = simulator.diff(FSDP, tmp_path / "train.log")
    assert found["measured_step_time_s"] == pytest.approx(4 * 2048 / 40960)
    (memory,) = found["memory"]
    assert (memory["peak"], memory["measured_bytes"]) == ("reserved", 20 * 2**30)
    assert memory["simulated_bytes"] == simulator.run(FSDP).summary()["reserved_memory_bytes"]
