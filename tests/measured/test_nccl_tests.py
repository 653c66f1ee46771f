"""Reading nccl-tests' output, setting it beside the prediction, and calibrating from it."""

import json

import pytest
from helpers import summary

from simulator import ScenarioError
from simulator.measured.nccl_tests import read_nccl_tests
from simulator.scenario.resolve.setup import prepare
from simulator.simulation.collectives import time_collective

HALF = "time algbw busbw #wrong"
NEW = f"redop root {HALF} {HALF}"
OLD = "time algbw busbw error time algbw busbw error"
JOB = {
    "model": "gpt2",
    "cluster": {"preset": "dgx-a100", "gpus": 16},
    "batch": {"global": 128, "micro": 8, "seq_len": 1024},
}


def output(heading, rows, program=None, hosts=(2, 2), groups=1, gpu="Some GPU"):
    names = [f"host{n}" for n, count in enumerate(hosts) for _ in range(count)]
    lines = [f"# Collective test starting: {program}_perf"] if program else []
    lines += ["# nThread 1 nGpus 1 minBytes 8", "host0:1:1 [0] NCCL INFO TOKEN=secret"]
    lines += [
        f"#  Rank {n:2} Group {n % groups:2} Pid 7 on {name} device  0 [0x10] {gpu}"
        for n, name in enumerate(names)
    ]
    lines += [f"#   size  count  type  {heading}", *rows, "# Avg bus bandwidth : 1"]
    return "".join(f" 0: {line}\n" for line in lines)


def simulated(factor, hosts=(8, 8), slow=None, scale_up=1, gpu="NVIDIA A100-SXM4-80GB"):
    """An all-reduce on links slowed by the factor, with one size three times slower still."""
    hardware = prepare(JOB, {"calibration": {"network": factor, "scale_up": scale_up}}).hardware
    gpus = [gpu for node, count in zip(hardware.nodes, hosts) for gpu in node[:count]]
    rows = []
    for size in (2**power for power in range(20, 33, 2)):
        time_s = time_collective("all_reduce", size, hardware, gpus).time_s
        half = f"{time_s * (3e6 if size == slow else 1e6):.1f} 1.00 1.00 0"
        rows.append(f"{size} {size // 4} float sum -1 {half} {half}")
    return output(NEW, rows, "all_reduce", hosts, gpu=gpu)


@pytest.fixture
def written(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "job.json").write_text(json.dumps(JOB))

    def write(text, name="nccl.log"):
        (path := tmp_path / name).write_text(text)
        return path

    return write


@pytest.mark.parametrize(
    ("heading", "cells", "kinds"),
    [
        (OLD, "250000 float 2000 2.0 1.5 N/A 9 9 9 N/A", "all_gather"),
        (f"redop {OLD}", "1000000 float sum 2000 2.0 3.0 N/A 9 9 9 N/A", "all_reduce"),
        (f"redop {OLD}", "250000 float sum 2e+03 2.0 1.5 2e-07 9 9 9 2e-07", "reduce_scatter"),
        (f"redop {OLD}", "250000 float     2000 2.0 1.5 0e+00 9 9 9 N/A", "all_to_all"),
        (f"root {OLD}", "1000000 float 0 2000 2.0 2.0 0e+00 9 9 9 0e+00", "broadcast"),
        (NEW, "2000000 half sum 0 2000 2.0 2.0 0 9 9 9 0", "reduce"),
        (NEW, "500000 double sum -1 2000 2.0 2.0 0 9 9 9 N/A", "send_recv"),
        (NEW, "250000 float none 0 2000 2.0 1.5 0 9 9 9 0", "gather scatter"),
        (NEW, "250000 float none -1 2000 2.0 1.5 N/A 9 9 9 N/A", "all_gather all_to_all"),
        (
            f"{NEW} timestamp",
            "1000000 float sum -1 2000 2.0 3.0 0 9 9 9 0 2026-01-01 10:00:00",
            "all_reduce",
        ),
        (
            NEW.replace("time", "cputime"),
            "1000000 float sum -1 7.5 2.00 3.00 0 9 9 9 0",
            "all_reduce",
        ),
        (
            NEW.replace("#wrong", "#wrong min max p99 cv%"),
            "250000 float none -1 2000 2.0 1.5 0 1 2 3 4 9 9 9 N/A 1 2 3 4",
            "all_to_all",
        ),
    ],
)
def test_each_layout_gives_the_time_and_the_collective(written, heading, cells, kinds):
    (test,) = read_nccl_tests(written(output(heading, [f"0 {cells}", f"4000000 {cells}"])))
    assert (test.kinds, test.ranks_per_host) == (tuple(kinds.split()), (2, 2))
    assert test.times_s == ((4_000_000, pytest.approx(0.002)),)
    assert not test.notes


def test_several_tests_with_groups_broken_rows_and_wrong_values(written):
    rows = ["64 16 float sum -1host0:1 NCCL INFO x", "128 32 float sum -1 5.0 0 0 3 5.0 0 0 0"]
    text = output(NEW, rows, "all_reduce", (4, 4), groups=4) + output(NEW, rows, "alltoall")
    first, second = read_nccl_tests(written(text))
    assert (first.ranks_per_host, first.times_s) == ((1, 1), ((128, 5e-6),))
    assert [len(first.notes), len(second.notes), second.kinds] == [3, 2, ("all_to_all",)]


def test_json_is_read_without_its_environment(written):
    half = {"time": 2000.0, "alg_bw": 2.0, "bus_bw": 1.0, "nwrong": None}
    result = {"size": 4000000, "count": 500000, "type": "float", "out_of_place": half}
    data = {
        "args": ["./build/all_gather_perf"],
        "env": ["TOKEN=secret"],
        "config": {"devices": [{"hostname": "a"}, {"hostname": "b"}]},
        "results": [result],
    }
    (test,) = read_nccl_tests(written(json.dumps(data)))
    assert (test.kinds, test.ranks_per_host) == (("all_gather",), (1, 1))
    assert test.times_s == ((4000000, 0.002),)
    assert "secret" not in repr(test)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (output(NEW, ["host1: Test NCCL failure x.cu:1"]), "failed before it timed"),
        (output(NEW, ["8 2 float sum -1 5 0 0 0 5 0 0 0"], hosts=()), "Rank lines"),
        ('{"results": [3]}', "not in the form"),
        ("", "no timings"),
    ],
    ids=range(4),
)
def test_refusals_give_the_reason(written, text, message):
    with pytest.raises(ScenarioError, match=message):
        read_nccl_tests(written(text))


def test_collective_flags_the_size_that_falls_short(cli, written):
    path = written(simulated(1, hosts=(2, 2), slow=2**26))
    command = ("collective", "all_reduce", "--cluster", "dgx-a100", "--measured", path)
    rows = json.loads(cli(*command, "--json").out)
    assert [row["size_bytes"] for row in rows if row["falls_short"]] == [2**26]
    assert rows[-1]["measured_bus_bandwidth"] == pytest.approx(rows[-1]["bus_bandwidth"], rel=1e-3)
    assert cli(*command).out.count("falls short") == 1
    assert "the cluster has 1 × 8" in cli(*command, "--gpus", 8).err
    assert "only of all_reduce" in cli("collective", "broadcast", *command[2:]).err


@pytest.mark.parametrize("scenario", ["job.json", "dgx-a100"])
@pytest.mark.parametrize("planted", [1.2, 2.5])
def test_a_planted_network_factor_is_recovered_alone(cli, written, scenario, planted):
    path = written(simulated(planted, (2, 2), slow=2**26))
    report = json.loads(cli("calibrate", path, "--scenario", scenario, "--json").out)
    assert report["factors"].pop("network") == pytest.approx(planted, rel=0.01)
    assert set(report["factors"].values()) == {1}
    assert (report["sources"]["network"], report["sources"]["gemm"]) == ("nccl-tests", None)
    path.unlink()
    again = json.loads(cli("calibrate", "calibration.yaml", "--json").out)
    assert again["collectives"] == report["collectives"]


def test_each_tier_is_fitted_from_the_tests_that_cross_it(cli, written):
    nics = written(simulated(1.7, (1, 1)), "nics.log")
    ended = cli("calibrate", nics, "--scenario", "dgx-a100")
    assert "left 7 idle" in ended.err
    one_node = JOB | {"cluster": {"preset": "dgx-a100", "gpus": 8}, "parallel": {"tp": 4}}
    calibrated = summary(one_node, {"calibration": "calibration.yaml"})
    assert calibrated["step_time_s"] == summary(one_node)["step_time_s"]
    nvlink = written(simulated(1, (8,), scale_up=1.3), "nvlink.log")
    factors = json.loads(cli("calibrate", nics, nvlink, "--scenario", "dgx-a100", "--json").out)[
        "factors"
    ]
    assert (factors["network"], factors["scale_up"]) == pytest.approx((1.7, 1.3), rel=0.01)


@pytest.mark.parametrize(
    ("name", "said"),
    [
        ("NVIDIA H100 80GB HBM3", "H100"),
        ("NVIDIA A100 80GB PCIe", "A100 PCIe"),
        ("NVIDIA GeForce RTX 4090", "RTX4090"),
        ("NVIDIA A10G", "A10G"),
        ("AMD Instinct MI300X", "MI300X"),
    ],
)
def test_a_log_of_another_gpu_is_warned_of_and_never_calibrated_to(cli, written, name, said):
    path = written(simulated(1, gpu=name))
    compared = cli("collective", "all_reduce", "--cluster", "dgx-a100", "--measured", path)
    assert compared.out and f"ran on {said} GPUs" in compared.err
    assert f"ran on {said} GPUs" in cli("calibrate", path, "--scenario", "dgx-a100").err
    assert not path.with_name("calibration.yaml").exists()


def test_timings_above_the_line_rate_are_warned_of(cli, written):
    path = written(simulated(1))
    slow = ("--set", "cluster.nic_bandwidth=1GB/s")
    assert "faster than any factor" in cli("calibrate", path, "--scenario", "job.json", *slow).err


def test_a_log_fits_the_kernels_while_the_network_is_held(cli, written):
    truth = dict.fromkeys(("gemm", "attention", "elementwise", "launch"), 1.3) | {"network": 3}
    step_ms = 1000 * summary(JOB, {"calibration": truth})["step_time_s"]
    line = "iteration {}/ 9 | elapsed time per iteration (ms): {:.1f} |\n"
    log = written("".join(line.format(n, step_ms * (n > 1 or 9)) for n in range(1, 6)), "run.log")
    assert "add --scenario" in cli("calibrate", log).err
    ended = cli("calibrate", log, written(simulated(3)), "--scenario", "job.json")
    assert ended.out.count("step times") == 5
    stored = dict(
        row.split(": ") for row in log.with_name("calibration.yaml").read_text().splitlines()[2:7]
    )
    assert {name: float(x) for name, x in stored.items()} == pytest.approx(truth, rel=0.05)
