"""A recording as a workload. The recordings here are written by hand, so their steps are known."""

import gzip
import json

import pytest
from pytest import approx

import simulator
from simulator.errors import ScenarioError
from simulator.measured.recordings.reader import read_recording

H100 = "NVIDIA H100 80GB HBM3"
LINKS = {"preset": "ideal", "nic_bandwidth": "1GB/s"}
MAIN, SIDE = 7, 13


class Script:
    """A host that launches work 1 µs apart, and streams that run it as soon as they can."""

    def __init__(self, gpus=4):
        self.gpus, self.now, self.free, self.events = gpus, 0.0, {}, []

    def mark(self, name, start, category="user_annotation"):
        event = {"ph": "X", "cat": category, "name": name, "pid": 1, "tid": 1}
        self.events.append(event | {"ts": start, "dur": self.now - start})

    def call(self, name, us=1.0):
        self.now += us
        self.mark(name, self.now - us + 0.25, "cuda_runtime")
        self.events[-1] |= {"dur": us - 0.5, "args": {"correlation": len(self.events)}}
        return len(self.events)

    def kernel(self, name, us, stream=MAIN, after=None, **args):
        args["correlation"] = self.call("cudaLaunchKernel")
        start = max(self.now, self.free.get(stream, 0), self.free.get(after, 0))
        self.free[stream] = start + us
        event = {"ph": "X", "cat": "kernel", "name": name, "pid": 0, "tid": stream}
        self.events.append(event | {"ts": start, "dur": us, "args": args})

    def event(self, verb, number, stream):
        self.now += 1
        self.mark(f"event-{verb} {number} {stream}00", self.now - 1)

    def collective(self, kind, size, stream=SIDE, ranks=None, stride=1):
        start, ranks = self.now, ranks or self.gpus
        self.kernel("copy", 500, stream, after=MAIN)
        self.kernel("fill", 1, stream)
        said = {"group": str(ranks), "ranks": ranks, "stride": stride, "id": 1, "kind": kind}
        self.mark("standin " + str(said | {"bytes": size}), start)

    def inside(self, name, category, act):
        start = self.now
        self.now += 1
        act()
        self.now += 1
        self.mark(name, start, category)

    def save(self, folder, names_streams=False, **header):
        self.call("cudaDeviceSynchronize", max(self.free.values()) - self.now + 1)
        self.mark("ProfilerStep#0", 0)
        for stream in (MAIN, SIDE) * names_streams:
            self.inside(
                f"stream {stream}00", "user_annotation", lambda s=stream: self.kernel("z", 1, s)
            )
        own = {"clustersim": {"version": 1, "gpus": self.gpus, "device": H100} | header}
        (path := folder / "job.rec").write_bytes(
            gzip.compress(json.dumps(own | {"traceEvents": self.events}).encode())
        )
        return str(path)


def overlapped(how, kind="all_reduce", size=20_000_000):
    """10 ms of compute, a collective beside 10 ms more, and then 4 ms of the optimizer."""
    script = Script()

    def wait(event, stream):
        if how == "events":
            script.event("wait", event, stream)
        elif how == "sync records":
            args = {"correlation": script.call("cudaStreamWaitEvent"), "stream": stream}
            args["wait_on_cuda_event_id"] = 700 + event
            script.events.append({"cat": "cuda_sync", "name": "Stream Wait Event", "args": args})
        elif stream == MAIN:
            script.inside("standin-wait 1", "user_annotation", lambda: None)

    def record(event, stream):
        script.event("record", event, stream) if how == "events" else script.call("cudaEventRecord")

    script.kernel("gemm", 10_000)
    record(0, MAIN)
    wait(0, SIDE)
    script.collective(kind, size)
    record(1, SIDE)
    script.kernel("gemm", 10_000)
    wait(1, MAIN)
    script.inside(
        "Optimizer.step#AdamW.step", "user_annotation", lambda: script.kernel("adam", 4000)
    )
    return script


def summary(path, cluster=LINKS, **keys):
    return simulator.run({"recording": path, "cluster": cluster}, keys).summary()


def step_ms(path, cluster=LINKS, **keys):
    return approx(1000 * summary(path, cluster, **keys)["step_time_s"], abs=0.1)


@pytest.mark.parametrize("how", ["events", "sync records", "waits"])
def test_a_collective_takes_the_networks_time_beside_the_compute(tmp_path, how):
    path = overlapped(how).save(tmp_path, how == "events")
    assert step_ms(path, "ideal") == 24  # the stand-in's copies are gone
    assert step_ms(path) == 10 + 2 * 3 / 4 * 20 + 4
    assert step_ms(path, LINKS | {"gpus": 2}) == 10 + 2 * 1 / 2 * 20 + 4


def test_a_copy_on_another_stream_is_not_traffic(tmp_path):
    script = Script()
    script.kernel("gemm", 10_000)
    for number, (source, stream, name) in enumerate([(MAIN, SIDE, "copy"), (SIDE, MAIN, "gemm")]):
        script.event("record", number, source)
        script.event("wait", number, stream)
        script.kernel(name, 3000, stream, after=source)
    result = simulator.run({"recording": script.save(tmp_path, True), "cluster": LINKS})
    breakdown_s = result.summary()["breakdown_s"]
    assert (breakdown_s["compute"], breakdown_s["dp"]) == (approx(0.016, abs=1e-4), 0)
    assert set(result.ops()["kind"]) == {"compute"}


def test_a_recording_as_plain_data(tmp_path):
    recording = read_recording(tmp_path / overlapped("events").save(tmp_path, True))
    assert recording.kernels_s == approx({"gemm": 0.02, "attention": 0, "elementwise": 0.004})
    assert recording.launches == 3
    assert recording.collectives == {("all_reduce", 20_000_000, ("4", 4, 1, "dp")): 1}


def test_ddp_waits_for_its_buckets_only_after_the_backward_pass(tmp_path):
    script, node = Script(), "autograd::engine::evaluate_function: "

    def hook():
        script.collective("all_reduce", 4_000_000)
        script.inside("standin-wait 1", "user_annotation", lambda: None)

    script.inside("DistributedDataParallel.forward", "cpu_op", lambda: script.kernel("gemm", 1000))
    script.inside(node + "torch::autograd::AccumulateGrad", "cpu_op", hook)
    script.inside(node + "MmBackward0", "cpu_op", lambda: script.kernel("gemm", 5000))
    script.kernel("adam", 1000)
    assert step_ms(script.save(tmp_path)) == 1 + max(6, 5) + 1


def test_the_hosts_gaps_are_scaled_to_the_unprofiled_step(tmp_path):
    def saved(**header):
        script = Script(1)
        for _ in range(100):
            script.now += 199
            script.kernel("add", 10)
        return script.save(tmp_path, **header)

    assert step_ms(saved(), "ideal") == 20
    assert summary(saved(step_s=0.012), "ideal")["step_time_s"] == approx(0.012, rel=0.01)


def test_a_real_ranks_wait_for_its_peers_is_not_kept(tmp_path):
    script = Script()
    script.kernel("gemm", 10_000)
    said = {
        "Collective name": "allreduce",
        "In msg nelems": 10**6,
        "dtype": "Float",
        "Group size": 4,
    }
    script.kernel("ncclDevKernel_AllReduce", 90_000, SIDE, MAIN, **said)
    script.kernel("gemm", 2000)
    script.call("cudaStreamWaitEvent")
    script.kernel("adam", 1000, after=SIDE)
    script.save(tmp_path)
    trace = {"traceEvents": script.events, "distributedInfo": {"rank": 2, "world_size": 4}}
    (path := tmp_path / "rank2.json").write_text(json.dumps(trace))
    assert step_ms(path) == 10 + 6 + 1
    found = summary(path)
    assert found["fits"] is found["peak_memory_bytes"] is found["memory_verdict"] is None
    assert "does not name its GPU" in summary(path, "dgx-h100")["warnings"][0]


@pytest.mark.parametrize(
    "keys",
    [
        {"parallel.zero": 3, "training.framework": "torchtitan"},
        {"parallel.zero": 3, "training.framework": "deepspeed", "batch.seq_len": 512},
        {"parallel.tp": 4, "parallel.zero": 1},
    ],
)
def test_a_simulated_trace_predicts_a_network_eight_times_slower(tmp_path, keys):
    cluster = {"preset": "dgx-h100", "gpus": 16}
    job = {"model": {"preset": "llama3.1-8b", "layers": 3}, "cluster": cluster}
    job["batch"] = {"global": 16, "seq_len": 4096}
    slower = {"cluster.nic_bandwidth": "50Gb/s", "cluster.scale_up_bandwidth": "56.25GB/s"}
    fast = simulator.run(job, keys)
    fast.write_rank_traces(tmp_path, ranks=[5])
    expected_s = simulator.run(job, keys | slower).summary()["step_time_s"]
    assert expected_s > 1.5 * fast.summary()["step_time_s"]
    found = summary(tmp_path / "simulated-rank-5.json.gz", cluster, **slower)
    assert found["step_time_s"] == approx(expected_s, rel=0.01)


def test_more_shards_have_less_to_update_and_fewer_are_refused(tmp_path):
    path = overlapped("waits", "reduce_scatter").save(tmp_path, peak_allocated_bytes=10**11)
    assert step_ms(path, LINKS | {"gpus": 8}) == 10 + 7 / 8 * 20 + 4 / 2
    assert summary(path, "dgx-h100")["fits"] is False
    assert summary(path, {"preset": "dgx-h100", "gpus": 8})["fits"] is None
    with pytest.raises(ScenarioError, match="larger shards"):
        summary(path, LINKS | {"gpus": 2})


def test_inner_groups_stay_as_the_replicas_grow(tmp_path):
    script = Script()
    script.kernel("gemm", 1000)
    script.collective("all_reduce", 10**7, MAIN, ranks=2)
    script.collective("all_reduce", 10**7, MAIN, ranks=2, stride=2)
    path = script.save(tmp_path, tokens=100)
    found = summary(path, LINKS | {"gpus": 8})
    assert [found["sent_bytes"][axis] for axis in ("tp", "dp")] == approx([1e7, 1.5e7])
    assert found["tokens_per_s"] == approx(400 / found["step_time_s"])
    with pytest.raises(ScenarioError, match="a multiple of 2"):
        summary(path, LINKS | {"gpus": 7})


def test_tensor_parallelism_over_the_whole_job_is_not_taken_for_replicas(tmp_path):
    script = Script()
    script.collective("all_reduce", 10**7, MAIN)
    script.kernel("flash_fwd", 1000)
    with pytest.raises(ScenarioError, match="as in tensor parallelism"):
        summary(script.save(tmp_path), LINKS | {"gpus": 8})


def test_another_gpu_scales_the_kernels_and_says_so(tmp_path):
    path = overlapped("waits", size=8).save(tmp_path)
    own, other = summary(path, "dgx-h100"), summary(path, "dgx-a100")
    assert own["step_time_s"] == approx(0.024, rel=0.01)
    # The datasheets' ratios are 3.2 in FLOPs and 1.6 in memory bandwidth.
    assert other["breakdown_s"]["compute"] == approx(0.020 * 3.2, rel=0.2)
    assert other["breakdown_s"]["optimizer"] == approx(0.004 * 1.6, rel=0.2)
    assert "from the h100 to the a100" in other["evidence"]
    with pytest.raises(ScenarioError, match="GPU that is not known"):
        summary(overlapped("waits").save(tmp_path, device="NVIDIA T4"), "dgx-h100")


def test_the_studies_take_a_recording(tmp_path):
    path = overlapped("waits").save(tmp_path, parameters=10**9)
    scenario = {"recording": path, "cluster": LINKS}
    result = simulator.run(scenario)
    assert simulator.run(result.summary()).summary() == result.summary()
    assert result.what_if().set_index("change").step_time_s["links twice as fast"] == approx(
        0.029, rel=0.01
    )
    assert step_ms(path, faults={"kind": "straggler", "rank": 1, "slowdown": 2}) == 20 + 30 + 8
    rates = {"cluster.nic_bandwidth": ["1GB/s", "10GB/s"]}
    runs = simulator.compare(scenario, rates)
    for table in (runs.table, simulator.sweep(scenario, rates, workers=1)):
        assert table["step_time_s"].tolist() == approx([0.044, 0.024], rel=0.01)
    assert "unknown" in repr(runs) and "unknown" in repr(result)
    saves = {"failures": "none", "checkpoint": {"interval": "9min", "save": "1min"}}
    found = simulator.goodput(scenario, {"reliability": saves}).summary()
    assert (found["goodput"], found["checkpoint_bytes"]) == approx((0.9, 12e9), rel=0.001)


@pytest.mark.parametrize(
    ("kind", "header", "keys", "cause"),
    [
        ("all_reduce", {"version": 2}, {}, "format version 2"),
        ("all_reduce", {"step_s": "soon"}, {}, "for its step_s"),
        ("send", {}, {}, "as a pipeline"),
        ("all_reduce", {}, {"recording": ["a.rec", "b.rec"]}, "a recording for each stage"),
        ("all_reduce", {}, {"parallel.tp": 2}, "cannot be given with a recording"),
        ("all_to_all", {}, {"cluster.gpus": 8}, "record --gpus 8"),
    ],
)
def test_refusals(tmp_path, kind, header, keys, cause):
    with pytest.raises(ScenarioError, match=cause):
        summary(overlapped("waits", kind).save(tmp_path, **header), **keys)


def test_what_needs_a_model_is_refused():
    scenario = {"recording": "job.rec", "cluster": "dgx-h100"}
    for study in (simulator.plan, lambda each: simulator.export(each, to="megatron")):
        with pytest.raises(ScenarioError, match="has no model or layout"):
            study(scenario)
