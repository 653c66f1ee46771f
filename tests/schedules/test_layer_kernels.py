"""Our kernels against the operators that transformers dispatches, and against an H100's steps."""

import json
from pathlib import Path
from statistics import median

import pytest

from schedules.build.layers import ModelLayers
from schedules.kernels import Attention, Elementwise, Gemm
from schedules.parts import kernels_of
from schedules.policies.model_state import state_bytes
from simulator.scenario.huggingface.reader import read_config
from simulator.scenario.read.source import load
from simulator.scenario.resolve.setup import prepare
from simulator.studies.accuracy.run_tables import PUBLISHED, read_runs
from simulator.studies.accuracy.validation import predicted

RECORDS = Path(__file__).parents[1] / "data/layer-kernels.jsonl"
ROWS = [json.loads(line) for line in RECORDS.read_text().splitlines()]
MOE = {"preset": "qwen3-30b-a3b", "layers": 1}
# The embedding's backward is one operator and 20 kernels. Attention's is one and four, in 4 layers.
FURTHER_KERNELS = 19 + 4 * 3


def job_of(model, seq_len=512, gpus=1, zero=0, **training):
    scenario = {
        "model": model,
        "cluster": {"preset": "dgx-h100", "gpus": gpus},
        "batch": {"global": gpus, "micro": 1, "seq_len": seq_len},
        "parallel": {"zero": zero},
        "training": {"framework": "transformers", **training},
    }
    return prepare(load(scenario)).job


def kernels(job):
    """All that one microbatch runs."""
    found = []
    for _, layer in ModelLayers(job).stage(range(job.model.layers), True, True):
        for part in layer.parts:
            again = part.recomputed if job.recompute == "full" and not layer.is_end else ()
            found += kernels_of(part.forward + again + part.backward)
    return found


@pytest.mark.parametrize("row", ROWS, ids=lambda row: f"{row['preset']} {row['training']}")
def test_launches_bytes_and_flops_are_those_that_transformers_dispatches(row):
    model = json.loads(json.dumps(dict(read_config(row["config"]).keys)))
    ours = kernels(job_of(model, row["seq_len"], **row["training"]))
    launches = sum(kernel.launches for kernel in ours) - FURTHER_KERNELS
    size_bytes = sum(kernel.size_bytes for kernel in ours if isinstance(kernel, Elementwise))
    flops = sum(kernel.flops for kernel in ours if isinstance(kernel, Gemm))
    assert launches == pytest.approx(row["operators"], rel=0.12)
    assert size_bytes == pytest.approx(row["elementwise_bytes"], rel=0.15)
    assert flops == pytest.approx(row["gemm_flops"], rel=0.01)


def test_steps_and_peaks_are_those_measured_on_an_h100():
    pairs = [(predicted((run, {})), run.measured) for run in read_runs(PUBLISHED[-1])]
    steps = [abs(ours["step_time_s"] / theirs.step_time - 1) for ours, theirs in pairs]
    assert median(steps) < 0.05 and max(steps) < 0.15
    for ours, theirs in pairs:
        assert ours["peak_memory_bytes"] == pytest.approx(theirs.peak_memory, rel=0.02)


@pytest.mark.parametrize(("master", "precision"), [("none", "bf16"), ("fp32", "fp32")])
def test_stacked_experts_run_in_the_dtype_of_their_weights(master, precision):
    products = [k for k in kernels(job_of(MOE, master_dtype=master)) if isinstance(k, Gemm)]
    assert {k.precision for k in products if k.of_experts} == {precision}
    assert {k.precision for k in products if not k.of_experts} == {"bf16"}


def test_a_loop_launches_for_each_expert_and_zero_3_for_each_of_their_modules():
    def launches(**keys):
        return sum(kernel.launches for kernel in kernels(job_of(MOE, gpus=8, **keys)))

    assert launches() < 500
    # Each of 128 experts has three GEMMs and nine other operators in 4.57's forward alone.
    assert launches(framework="transformers-4") > 128 * 12 * 3
    hooks = launches(framework="deepspeed", zero=3) - launches(framework="deepspeed", zero=2)
    assert hooks > 128 * 3 * 2


@pytest.mark.parametrize(("attention", "visible"), [("flash3", 1), ("flash2", 1 / 4 - 1 / 32)])
def test_pytorchs_attention_skips_nothing_under_a_window(attention, visible):
    job = job_of({"preset": "mistral-7b-v0.1", "layers": 1}, 16384, attention=attention)
    assert {k.visible for k in kernels(job) if isinstance(k, Attention)} == {visible}


def test_autocast_keeps_no_copy_of_experts_that_run_in_fp32():
    job = job_of(MOE, master_dtype="fp32")
    ((_, layer),) = ModelLayers(job).stage(range(1), False, False)
    copies = {w.expert: state_bytes(job, w).buffers for w in layer.weights}
    assert copies == {True: 0, False: 2}
