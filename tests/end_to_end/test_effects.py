"""What the literature teaches about real clusters comes out of the simulation."""

import pytest
from helpers import recorded_rows, step_s, summary

import simulator

LLAMA_3B = {
    "layers": 32,
    "hidden": 3072,
    "heads": 32,
    "ffn_hidden": 8192,
    "vocab": 128_256,
    "gated_mlp": True,
}


def job(model, gpus, batch, *, micro=1, seq_len=4096, preset="dgx-h100", training=None, **parallel):
    return {
        "model": model,
        "cluster": {"preset": preset, "gpus": gpus},
        "batch": {"global": batch, "micro": micro, "seq_len": seq_len},
        "parallel": parallel,
        "training": training or {},
    }


def per_gpu(scenario):
    figures = summary(scenario)
    return figures["tokens_per_s"] / figures["gpus"]


def test_leaving_the_node_costs_tensor_parallelism_more_than_a_pipeline():
    """The Ultra-Scale Playbook measured losses of 43% and 14% from 8 to 16 H100s."""
    tensor = {tp: per_gpu(job(LLAMA_3B, tp, 4, micro=4, tp=tp)) for tp in (2, 4, 8, 16, 32)}
    assert list(tensor.values()) == sorted(tensor.values(), reverse=True)
    assert tensor[16] / tensor[8] < 0.75 < tensor[4] / tensor[2]
    small_head = LLAMA_3B | {"vocab": 4096}
    inside, across = (per_gpu(job(small_head, pp, 64, pp=pp)) for pp in (8, 16))
    assert across / inside > 0.8


@pytest.mark.parametrize("batch", [32, 128])
def test_tp_8_by_pp_8_is_the_best_use_of_64_a100s(batch):
    """Narayanan et al., 2021 (arXiv:2104.04473), figure 13."""
    model = {"layers": 32, "hidden": 20_480, "heads": 128, "vocab": 51_200}
    training = {"recompute": "full", "attention": "unfused", "precision": "fp16"}
    keys = {"seq_len": 2048, "preset": "dgx-a100", "training": training, "sequence_parallel": False}
    times = {tp: step_s(job(model, 64, batch, tp=tp, pp=64 // tp, **keys)) for tp in (4, 8, 16)}
    assert min(times, key=times.get) == 8


def test_throughput_a_gpu_stays_nearly_flat_as_the_model_and_the_cluster_grow():
    rates = []
    for row in recorded_rows("weak-scaling.csv"):
        measured_s = float(row.pop("measured.step_time").removesuffix("s"))
        figures = summary({key: value for key, value in row.items() if value})
        assert figures["step_time_s"] == pytest.approx(measured_s, rel=0.2)
        rates.append(figures["hfu"])
    assert max(rates) / min(rates) < 1.35


def test_data_and_pipeline_parallelism_spend_the_batch_and_tensor_parallelism_does_not():
    def bubble(gpus, **degrees):
        return summary(job(LLAMA_3B | {"vocab": 4096}, gpus, 16, **degrees))["bubble_fraction"]

    base = bubble(4, pp=4)
    assert bubble(8, pp=4) > 1.5 * base
    assert bubble(8, pp=8) > 1.5 * base
    assert bubble(8, pp=4, tp=2) == pytest.approx(base, rel=0.1)


def test_experts_are_better_divided_whole_than_by_tensor_parallelism():
    model = {"preset": "mixtral-8x7b", "layers": 4}
    assert step_s(job(model, 8, 16, ep=8)) < step_s(job(model, 8, 16, tp=8, expert_tp=8))


def test_recomputation_pays_by_making_room_for_a_batch_with_a_smaller_bubble():
    def best(recompute):
        training = {"recompute": recompute}
        keys = {"seq_len": 8192, "training": training, "pp": 8, "schedule": "gpipe"}
        runs = [summary(job("llama2-7b", 8, batch, **keys)) for batch in (4, 8, 16, 32)]
        return max(run["tokens_per_s"] for run in runs if run["fits"])

    assert best("full") > best("none")


def test_fsdp_turns_network_bound_as_tokens_fall_and_later_with_tensor_parallelism():
    def exposed(tokens_a_gpu, tp):
        model = {"preset": "llama3.1-70b", "layers": 8, "vocab": 4096}
        scenario = job(model, 64, 64 // tp, seq_len=tokens_a_gpu * tp, zero=3, tp=tp)
        scenario["cluster"]["nic_bandwidth"] = "100Gb/s"
        figures = summary(scenario)
        return figures["breakdown_s"]["dp"] / figures["step_time_s"]

    assert exposed(32_768, 1) < 0.1 < 0.7 < exposed(1024, 1)
    assert exposed(1024, 8) < exposed(1024, 1)


def test_memory_peaks_on_the_first_stage_under_1f1b():
    peaks = list(simulator.run(job("llama2-7b", 4, 16, pp=4)).ranks["peak_memory_bytes"])
    assert peaks == sorted(peaks, reverse=True)


def test_memory_peaks_early_in_the_backward_pass():
    result = simulator.run(job("llama2-7b", 8, 8, zero=3))
    backward = result.ops([0]).query("phase == 'B'")
    start_s, end_s = backward["start_s"].min(), backward["end_s"].max()
    curve = result._outcome.memory(0)
    assert 0 <= (curve.time_ns[curve.peak_index] / 1e9 - start_s) / (end_s - start_s) < 0.15
