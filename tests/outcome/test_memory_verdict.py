"""The reserved peak and the verdict on memory, against published runs and in every view."""

import re
from statistics import median

import pandas as pd
import pytest
from helpers import DATA, advice, command, ideal, profiled, summary

import simulator
from simulator.studies.accuracy.run_tables import PUBLISHED, read_runs
from simulator.studies.accuracy.validation import validate

USABLE = (100e9 - 1.3e9) / 1.125  # when nothing stays from step to step


def holding(size_bytes, preset="dgx-h100"):
    """One layer that saves this much, on a GPU of 100 GB."""
    cluster = {"preset": preset, "gpu": {"memory": "100GB"}}
    return ideal(profiled(1, saved=round(size_bytes)), cluster=cluster)


@pytest.mark.parametrize(
    ("share", "verdict"), [(0.94, "fits"), (0.96, "marginal"), (1.07, "marginal"), (1.09, "over")]
)
def test_a_peak_near_the_limit_is_marginal_on_either_side(share, verdict):
    figures = summary(holding(share * USABLE))
    assert (figures["memory_verdict"], figures["fits"]) == (verdict, share < 1)
    assert bool(advice(holding(share * USABLE))) == (verdict != "fits")


@pytest.mark.parametrize(("size_bytes", "verdict"), [(100e9, "fits"), (100e9 + 1, "over")])
def test_the_ideal_gpu_is_never_marginal(size_bytes, verdict):
    assert summary(holding(size_bytes, "ideal"))["memory_verdict"] == verdict


@pytest.mark.parametrize(
    ("preset", "peak", "reserved"),
    [
        ("dgx-h100", 40e9, 50e9),
        ("dgx-h100", 90e9, 98.7e9),
        ("dgx-h100", 120e9, 120e9),
        ("ideal", 40e9, 40e9),
        ("tpu-v5p", 40e9, 40e9),
    ],
)
def test_the_allocator_reserves_more_until_the_gpu_is_full(preset, peak, reserved):
    assert summary(holding(peak, preset))["reserved_memory_bytes"] == reserved


def test_a_job_that_ran_out_of_memory_near_the_limit_is_not_said_to_fit():
    # github.com/hiyouga/LlamaFactory/issues/4133
    job = {
        "model": {"preset": "llama2-7b", "vocab": 151936, "qkv_bias": True},
        "cluster": {"preset": "dgx-a100-40gb", "gpus": 8},
        "batch": {"global": 8, "seq_len": 512},
        "parallel": {"zero": 2},
        "training": {"framework": "deepspeed", "precision": "fp16", "recompute": "full"},
    }
    assert summary(job)["memory_verdict"] in ("marginal", "over")


@pytest.mark.parametrize(
    ("peak", "line"),
    [
        (40e9, "fits: peak 40.0 GB of 87.7 GB usable"),
        (86e9, "marginal: probably fits; peak 86.0 GB of 87.7 GB usable"),
        (90e9, "marginal: probably does not fit; peak 90.0 GB of 87.7 GB usable"),
        (99e9, "does not fit: peak 99.0 GB of 87.7 GB usable"),
    ],
)
def test_the_verdict_is_one_line(peak, line):
    assert f"Memory  {line}" in repr(simulator.run(holding(peak))).splitlines()


@pytest.mark.parametrize("preset", ["gb300-nvl72", "tpu-v5p"])
def test_a_peak_beyond_the_gpus_memory_is_never_marginal(preset):
    job = holding(0, preset) | {"model": profiled(1, saved=100_100_000_000)}
    assert summary(job)["memory_verdict"] == "over"


def test_pipelines_and_further_communicators_leave_less_memory():
    job = {
        "model": "llama3.1-8b",
        "cluster": {"preset": "dgx-a100", "gpus": 8},
        "batch": {"global": 8, "seq_len": 512},
    }
    one, two, piped = (
        summary(job, {"model": {"preset": "llama3.1-8b", "layers": 2}, "parallel": layout})
        for layout in ({"zero": 3}, {"zero": 3, "tp": 2}, {"zero": 3, "pp": 2})
    )
    assert one["usable_memory_bytes"] > two["usable_memory_bytes"] > piped["usable_memory_bytes"]
    # Fujii et al. (arXiv:2411.06465) saw no pipeline fail below 80% of the GPU's memory.
    assert piped["usable_memory_bytes"] > 0.8 * 85.1e9


def test_reserved_peaks_match_torchtitans_logs_and_nvidia_smi():
    smi = dict(
        re.findall(r"(?m)^(hf-\S+?),.*nvidia-smi showed (\S+) GiB", PUBLISHED[1].read_text())
    )
    runs = {run.id: run for run in read_runs(PUBLISHED[1])}
    logged = [runs[f"torchtitan-000{n}"] for n in (1, 2, 7)]
    for row in validate(logged, {}, lambda *_: None)["runs"]:
        assert row["memory_error"] == pytest.approx(0, abs=0.06)
        assert row["peak_memory_bytes"] < 0.9 * row["measured_reserved_memory_bytes"]
    watched = [runs[f"hf-finetune-00{n:02}"] for n in (1, 5, 11, 15)]
    errors = [
        (row["reserved_memory_bytes"] + 1.3e9) / (float(smi[row["id"]]) * 2**30) - 1
        for row in validate(watched, {}, lambda *_: None)["runs"]
    ]
    assert median(map(abs, errors)) < 0.06


def test_every_view_says_marginal_and_not_yes_or_no(tmp_path):
    job = holding(0.97 * USABLE)
    result, runs = simulator.run(job), simulator.compare([job])
    assert "marginal: probably fits" in repr(result)
    assert "To leave more room" in repr(result) and "(marginal)" in repr(runs)
    for shown in (result, runs):
        shown.write_report(page := tmp_path / "report.html")
        assert '"doubtful">marginal<' in page.read_text() and ">fits<" not in page.read_text()
    assert runs.table.loc[0, "reserved_memory_bytes"] == 98.7e9


def test_a_sweep_counts_marginal_points(capsys, tmp_path):
    (path := tmp_path / "job.json").write_text(str(holding(1)).replace("'", '"'))
    vary = "model.profile.saved=1GB,90GB,200GB"
    out = command(
        capsys, "sweep", path, "--vary", vary, "--workers", 1, "--out", tmp_path / "s.csv"
    )
    assert "1 ok, 1 marginal in memory, 1 too large for memory" in out


def test_a_sweep_table_without_the_verdict_is_still_plotted():
    written = pd.read_csv(DATA / "sweep-1.csv")
    assert simulator.plot_sweep(written).lines[0].get_ydata()[0] == 0.021


def test_tables_are_scored_apart_and_together(tmp_path):
    header = "family,model.layers,model.profile.forward,cluster.preset,cluster.gpus,batch.global"
    runs = []
    for name, measured in (("old", "3ms"), ("new", "6ms")):
        path = tmp_path / f"{name}.csv"
        path.write_text(f"{header},measured.step_time\n{name},1,3ms,ideal,1,1,{measured}")
        runs += read_runs(path)
    report = validate(runs, {}, lambda *_: None)
    apart = {name: each["mean_of_family_medians"] for name, each in report["tables"].items()}
    assert apart == pytest.approx({"old.csv": 0, "new.csv": 0.5})
    assert report["overall"]["mean_of_family_medians"] == pytest.approx(0.25)


def test_the_peak_is_the_highest_though_a_light_stage_has_less_usable_memory():
    model = {"layers": 4, "hidden": 1536, "heads": 24, "vocab": 1001, "experts": 24, "top_k": 2}
    scenario = {
        "model": model | {"layer_types": ["attention", "attention+experts"]},
        "cluster": {"preset": "dgx-a100", "gpus": 8},
        "batch": {"global": 8, "seq_len": 768},
        "parallel": {"pp": 4, "ep": 2, "layer_split": "even"},
    }
    figures = simulator.run(scenario).summary()
    assert figures["peak_memory_bytes"] >= 16 * figures["parameters"] / 8  # the mean rank's state
