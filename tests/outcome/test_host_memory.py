"""What jobs keep in host memory, against closed forms, and its part in the verdict."""

import random

import pytest
from helpers import advice, summary

import simulator

SMALL = {"preset": "llama3.1-8b", "layers": 4}
BOTH = ["optimizer", "parameters"]


def job(gpus=8, zero=3, **training):
    return {
        "model": SMALL,
        "cluster": {"preset": "dgx-h100", "gpus": gpus},
        "batch": {"global": 16, "micro": 1, "seq_len": 1024},
        "parallel": {"zero": zero},
        "training": {"framework": "deepspeed", "recompute": "full", **training},
    }


@pytest.mark.parametrize(
    ("scenario", "bytes_a_parameter"),
    [
        (job(), 0),
        (job(offload=["optimizer"]), 16),  # as DeepSpeed's estimator, without its safety factor
        (job(zero=2, offload=["optimizer"]), 16),
        (job(offload=BOTH), 18),
        (job(16, offload=BOTH), 9),
        (job(framework="torchtitan", offload=BOTH), 16),  # fp32 weights, gradients and moments
    ],
)
def test_offloaded_state_is_on_the_host(scenario, bytes_a_parameter):
    figures = summary(scenario)
    expected = bytes_a_parameter * figures["parameters"]
    assert figures["host_memory_bytes"] == pytest.approx(expected, rel=1e-6)


def test_offloaded_activations_count_at_their_peak_and_not_for_every_microbatch():
    figures = summary(job(offload=["activations"]), {"model.layers": 12})
    layer_inputs = figures["host_memory_bytes"] / (8 * 1024 * 4096 * 2)
    assert layer_inputs in (10, 11, 12)  # the last are needed again too soon to be sent


def test_a_full_fine_tune_of_70b_does_not_fit_one_gaming_card():
    keys = {"model": "llama3.1-70b", "cluster": {"preset": "pcie", "gpu": "rtx4090", "gpus": 1}}
    scenario = job(offload=BOTH) | keys | {"batch": {"global": 1, "seq_len": 256}}
    figures = simulator.compare([scenario]).table.loc[0]
    assert (figures["fits"], figures["memory_verdict"]) == (False, "over")
    assert figures["reason"].startswith("does not fit: host 1.3 TB of")


def test_advice_finds_room_for_a_host_that_is_too_full():
    scenario = job(offload=BOTH)
    scenario["cluster"]["host_memory"] = "20GB"
    assert summary(scenario)["memory_verdict"] == "over"
    assert advice(scenario)[0].startswith("Fits")


def test_a_graph_of_ones_own_has_host_memory():
    scenario = job(offload=BOTH)
    graph = simulator.topology(scenario["cluster"])
    graph.nodes["host0"]["memory"] = "1TB"
    assert summary(scenario | {"cluster": {"graph": graph}})["host_capacity_bytes"] == 1e12
    del graph.nodes["host0"]["memory"]
    assert summary(scenario | {"cluster": {"graph": graph}})["host_capacity_bytes"] == 2**41
    assert not summary(scenario | {"cluster": {"graph": graph, "host_memory": "30GB"}})["fits"]


def test_jobs_on_one_node_share_its_host():
    alone = job(4, offload=BOTH)
    held = summary(alone)["host_memory_bytes"]
    cluster = alone.pop("cluster") | {"gpus": 8, "host_memory": 1.5 * held}
    both = summary({"cluster": cluster, "jobs": [alone | {"placement": {"gpus": 4}}] * 2})
    assert [(x["host_memory_bytes"], x["fits"]) for x in both["jobs"]] == [(2 * held, False)] * 2


def test_a_plan_does_not_choose_what_the_hosts_cannot_hold():
    scenario = job(offload=BOTH) | {"parallel": {"tp": 1, "cp": 1, "pp": 1}}
    scenario["cluster"]["host_memory"] = "25GB"
    (row,) = simulator.plan(scenario, workers=1).to_dict("records")
    assert not row["fits"] and row["fewest_gpus"] == 16


@pytest.mark.parametrize("seed", range(12))
def test_no_rank_holds_less_than_its_share_of_the_weights(seed):
    choose = random.Random(seed).choice
    offload = choose([[], ["optimizer"], BOTH, [*BOTH, "activations"]])
    gpus, zero = choose([1, 2, 8, 16]), 3 if "parameters" in offload else choose([1, 2, 3])
    lora = choose([{}, {"lora": {"rank": 8}}])
    framework = choose(["deepspeed", "pytorch", "transformers", "megatron"])
    figures = summary(job(gpus, zero, offload=offload, framework=framework, **lora))
    held = figures["memory_bytes"]["parameters"] + figures["host_memory_bytes"] / min(gpus, 8)
    assert held >= 0.999 * 2 * figures["parameters"] / gpus


def test_rates_for_each_gpu_are_the_jobs_over_its_gpus():
    figures = summary(job())
    assert figures["tokens_per_s_per_gpu"] == pytest.approx(2 * 1024 / figures["step_time_s"])
    assert figures["flops_per_s_per_gpu"] == pytest.approx(figures["mfu"] * 989e12)
