"""Kernels against their timings on an H100, and the mechanisms that a whole step adds to them."""

from dataclasses import replace

import pytest
from helpers import exactly, summary

from schedules.kernels import Attention, Elementwise, Gemm, HostUpdate
from schedules.layers.projection import linear
from schedules.parts import kernels_of
from simulator.cost.model import CostModel
from simulator.scenario.resolve.setup import prepare
from topologies.hardware.gpus import GPUS

H100 = CostModel(GPUS["h100"], "transformers")
LARGE = Gemm(8192, 8192, 8192)
LOGITS = 16384 * 128256


def job(model="llama3.1-8b", gpus=1, seq_len=4096, preset="dgx-h100", **training):
    return {
        "model": model,
        "cluster": {"preset": preset, "gpus": gpus},
        "batch": {"global": gpus, "micro": 1, "seq_len": seq_len},
        "training": {"framework": "torchtitan"} | training,
    }


def clock(scenario, overrides=None):
    """A large GEMM's speed in this job, over its speed at the full clock."""
    costs = prepare(scenario, overrides).cost_model
    full = costs.replaced(job=None, gpu=replace(costs.gpu, power_limit_w=None))
    return full.kernel_s(LARGE) / costs.kernel_s(LARGE)


@pytest.mark.parametrize(
    ("kernel", "measured_us"),
    [
        (Gemm(4096, 14336, 4096), 609),
        (Gemm(1024, 1024, 4096), 17),
        (Gemm(8192, 9216, 8), 58),  # a LoRA adapter's, which is bound by memory
        (Gemm(16384, 768, 50257, misaligned=True), 8929),
        (Gemm(512, 1536, 2048, batch=128, one_launch=True, of_experts=True), 737),
        (Attention("flash3", 32, 4096, 4096, 0.5, 128, 128), 253),
        (Attention("flash3", 256, 2048, 2048, 0.5, 64, 64), 344),
        (Attention("flash3", 32, 4096, 4096, 0.5, 128, 128, backward=True), 870),
        (Attention("flash3", 384, 512, 512, 0.5, 64, 64, dropout=True), 110),
        (Elementwise("cast", 6 * LOGITS, counted=True), 4103),
        (Elementwise("optimizer", 14 * 8.03e9, 400, counted=True), 51564),
    ],
)
def test_a_kernel_takes_about_as_long_as_in_a_profiled_step(kernel, measured_us):
    assert H100.kernel_s(kernel) * 1e6 == pytest.approx(measured_us, rel=0.12)


@pytest.mark.parametrize(
    ("framework", "width", "is_slow"),
    [("transformers", 1001, True), ("transformers", 1000, False), ("megatron", 1001, False)],
)
def test_an_odd_weight_gets_the_slow_kernel_unless_the_framework_pads_it(framework, width, is_slow):
    part = linear(prepare(job(framework=framework)).job.context, "head", 1023, 64, {"head": width})
    gemms = [k for k in kernels_of(part.forward + part.backward) if isinstance(k, Gemm)]
    assert [each.misaligned for each in gemms] == [is_slow] * 3


def test_only_a_step_that_keeps_the_tensor_cores_busy_throttles():
    assert 0.8 < clock(job()) < 0.97
    assert clock(job(seq_len=64)) == 1  # its GEMMs only stream their weights
    assert clock(job("qwen3-0.6b", framework="transformers")) == 1


def test_the_clock_falls_with_less_power_and_with_more_gpus():
    usual = clock(job())
    assert clock(job(), {"cluster.gpu.power_limit": "500W"}) < usual
    assert clock(job(preset="pcie"), {"cluster.gpu": "h100"}) < usual  # a card of 350 W
    assert clock(job(gpus=64)) < usual


def test_a_gpu_with_a_higher_peak_is_not_starved_of_power():
    assert clock(job(), {"cluster.gpu.flops": 2 * GPUS["h100"].flops}) >= clock(job())


@pytest.mark.parametrize("tp", [2, 8])
def test_blocking_tensor_parallel_collectives_wait_longer_in_larger_groups(tp):
    def traffic_s(lateness):
        class Late(CostModel):
            software = replace(H100.software, launch_s=0, lateness=lateness)

        scenario = job(gpus=tp, framework="pytorch") | {"parallel": {"tp": tp}}
        return summary(scenario | {"cost_model": Late()})["breakdown_s"]["tp"]

    doublings = tp.bit_length() - 1
    assert traffic_s(0.1) / traffic_s(0) == pytest.approx(1 + 0.1 * doublings, rel=0.02)


def test_the_host_pays_for_each_step_once():
    def step_s(between_s, steps):
        class Slow(CostModel):
            software = replace(H100.software, step_s=between_s)

        scenario = job("qwen3-0.6b", framework="transformers")
        scenario["batch"]["global"] = 3
        return summary(scenario | {"cost_model": Slow(), "steps": steps})["step_time_s"]

    for steps in (1, 3):
        assert step_s(0.05, steps) - step_s(0, steps) == exactly(0.05)


def test_adam_on_the_cpu_takes_as_long_as_reported():
    """ZeRO-Offload's paper has one rank a node, and deepspeedai/DeepSpeed#6834 eight."""
    billion = HostUpdate(34e9)
    assert H100.kernel_s(billion) == pytest.approx(0.22, rel=0.15)
    assert replace(H100, ranks_per_host=8).kernel_s(billion) == pytest.approx(10 / 2.27, rel=0.15)
