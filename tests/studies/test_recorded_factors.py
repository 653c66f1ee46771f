"""A recording of one rank, as `calibrate`, `programs` and the Chakra exporter take it."""

import gzip
import json

import pytest

import simulator

JOB = {
    "model": {"layers": 2, "hidden": 4096, "heads": 32, "vocab": 32000},
    "cluster": {"preset": "dgx-h100", "gpus": 2},
    "batch": {"global": 2, "micro": 1, "seq_len": 8192},
    "training": {"framework": "transformers"},
}
PLANTED = {"gemm": 1.3, "attention": 0.8, "elementwise": 1.5}
KERNELS = {"gemm": "sm90_xmma_gemm", "attention": "flash_fwd_kernel", "elementwise": "add_kernel"}
MAIN, SIDE = 7, 20


class Typical(simulator.CostModel):
    _extreme = 0.0  # a recorded GPU is not the slowest of its job's


@pytest.fixture(scope="module")
def kernels_us(tmp_path_factory):
    """The time of each kind of kernel under the planted factors, as a simulated trace has it."""
    folder = tmp_path_factory.mktemp("traces")
    alone = {"cluster.scale_up_bandwidth": "100TB/s", "calibration": PLANTED, "cost_model": Typical}
    simulator.run(JOB, alone).write_rank_traces(folder)
    events = json.loads(gzip.decompress(next(folder.glob("*.gz")).read_bytes()))["traceEvents"]
    own = [each for each in events if "shares" in each.get("args", {})]
    return {k: sum(e["dur"] * e["args"]["shares"][n] for e in own) for n, k in enumerate(KERNELS)}


def recording(path, kernels_us, host_us=4000, copy_us=100, device="NVIDIA H100 80GB HBM3"):
    """A kernel of each kind, and beside the last the stand-in's copy, which halves its speed."""
    events, free_us = [], host_us + 10

    def event(category, name, start_us, time_us, lane=1, **args):
        where = {"ph": "X", "pid": lane > 1, "tid": lane, "ts": start_us, "dur": time_us}
        events.append(where | {"cat": category, "name": name, "args": args})

    def launch(number, name, start_us, time_us, stream=MAIN):
        event("cuda_runtime", "cudaLaunchKernel", host_us + number, 0.5, correlation=number)
        event("kernel", name, start_us, time_us, stream, correlation=number)

    event("user_annotation", "ProfilerStep#1", 0, host_us + 6)
    for number, (kind, name) in enumerate(KERNELS.items(), 1):
        start_us, time_us = free_us, kernels_us[kind] + (kind == "elementwise") * copy_us / 2
        launch(number, name, start_us, time_us)
        free_us += time_us
    said = {"group": "0", "ranks": 2, "stride": 1, "id": 1, "kind": "all_reduce", "bytes": 10**9}
    event("user_annotation", f"standin {json.dumps(said)}", host_us + 3.8, 1)
    launch(4, "copy_kernel", start_us, copy_us, SIDE)
    launch(5, "scale_kernel", start_us + copy_us, 1, SIDE)
    about = {"backend": "standin", "rank": 0, "world_size": 2}
    head = {"distributedInfo": about, "deviceProperties": [{"name": device}]}
    path.write_bytes(gzip.compress(json.dumps(head | {"traceEvents": events}).encode()))
    return path


@pytest.fixture
def calibrate(cli, tmp_path, kernels_us):
    (tmp_path / "job.yaml").write_text(json.dumps(JOB))

    def call(*settings, planted=PLANTED, **recorded):
        times_us = {kind: us * planted[kind] / PLANTED[kind] for kind, us in kernels_us.items()}
        files = recording(tmp_path / "job.rec", times_us, **recorded), "--scenario"
        out = "--out", tmp_path / "calibration.yaml", "--json"
        return cli("calibrate", *files, tmp_path / "job.yaml", *out, *settings)

    return call


def test_planted_factors_are_found_and_the_stand_in_reaches_none(calibrate):
    first = json.loads(calibrate().out)
    assert {kind: first["factors"][kind] for kind in PLANTED} == pytest.approx(PLANTED, rel=0.03)
    assert first["sources"]["network"] is first["sources"]["scale_up"] is None
    assert first["factors"]["network"] == first["factors"]["scale_up"] == 1
    other = json.loads(calibrate(host_us=2000, copy_us=10_000).out)["factors"]
    halved = first["factors"] | {"launch": first["factors"]["launch"] / 2}
    assert other == pytest.approx(halved, rel=0.01)


def test_one_jobs_usual_miss_moves_no_factor(calibrate):
    usual = {"gemm": 0.96, "attention": 0.9, "elementwise": 1.08}
    factors = json.loads(calibrate(planted=usual).out)["factors"]
    assert [factors[kind] for kind in usual] == [1, 1, 1]


def test_the_time_of_sharding_is_not_taken_for_launches(calibrate):
    ended = calibrate("--set", "parallel.zero=3")
    assert json.loads(ended.out)["sources"]["launch"] is None
    assert "launch is not fitted" in ended.err


def test_another_job_is_refused(calibrate, tmp_path):
    assert "on 2 GPUs" in calibrate("--set", "cluster.gpus=1").err
    assert "A100" in calibrate(device="NVIDIA A100-SXM4-80GB").err
    assert not (tmp_path / "calibration.yaml").exists()


def test_a_recordings_programs_replay_to_its_step(tmp_path, kernels_us):
    scenario = {"recording": str(recording(tmp_path / "job.rec", kernels_us)), "steps": 2}
    scenario["cluster"] = {"preset": "dgx-h100", "gpus": 16}
    job = simulator.programs(scenario)
    step_s = simulator.run(scenario).summary()["step_time_s"]
    assert simulator.replay(job, job.cluster).summary()["step_time_s"] == step_s
    assert {op.kind for op in job[0] if op.stream != "compute"} == {"all_reduce", "compute"}
    groups = simulator.export(scenario, to="chakra")["files"]
    assert list(json.loads(groups[list(groups)[-1]]).values()) == [list(range(16))]
