"""Recomputation and offloading: what they free, and what they cost."""

import pytest
from helpers import GPT, MS, activations, exactly, ideal, per_layer, profiled, step_s, summary

import simulator

MB = 10**6
PCIE_5 = 63e9  # bytes/s each way, over 16 lanes


def recomputing(model, **training):
    return summary(ideal(model, training={"recompute": "full"} | training))


def test_full_recomputation_adds_a_third_to_the_layers():
    scenario = ideal(GPT, micro=64, training={"recompute": "full"})
    compute_s, again_s = (
        per_layer(lambda x, key=key: x["breakdown_s"][key], scenario)
        for key in ("compute", "recompute")
    )
    assert again_s == exactly(compute_s / 3)
    assert recomputing(profiled(5))["step_time_s"] == exactly(5 * 4 * MS)


def test_recomputation_lowers_mfu_and_not_hfu():
    figures = summary(ideal(GPT, micro=64, training={"recompute": "full"}))
    useful = figures["breakdown_s"]["compute"] / figures["step_time_s"]
    assert (figures["mfu"], figures["hfu"]) == pytest.approx((useful, 1), rel=1e-4)


def test_keeping_every_kth_input_is_least_at_the_square_root():
    model = profiled(36, saved=MB, output=MB)
    kept = {k: activations(recomputing(model, recompute_every=k)) for k in (1, 2, 4, 6, 9, 18, 36)}
    assert kept == {k: (36 // k + k) * MB for k in kept}
    assert min(kept, key=kept.get) == 6


@pytest.mark.parametrize("k", [2, 5, 7])
def test_each_layer_is_recomputed_once_whatever_k(k):
    figures = recomputing(profiled(7), recompute_every=k)
    assert figures["breakdown_s"]["recompute"] == exactly(7 * MS)


@pytest.mark.parametrize("n", [0, 1, 3, 7])
def test_recomputing_some_layers_trades_them_one_by_one(n):
    figures = recomputing(profiled(8, saved=10 * MB, output=MB), recompute_layers=n)
    assert figures["step_time_s"] == exactly((24 + n) * MS)
    assert activations(figures) == (n + 10 * (8 - n)) * MB


def test_recompute_layers_counts_within_each_stage():
    training = {"recompute": "full", "recompute_layers": 3}
    ranks = simulator.run(ideal(profiled(8), 2, 2, pp=2, training=training)).ranks
    assert list(ranks["recompute_s"]) == exactly([2 * 3 * MS] * 2)


def test_memory_peaks_where_the_forward_turns_into_the_backward():
    result = simulator.run(ideal(profiled(8, saved=MB)))
    curve = result._outcome.memory(0)
    at_peak = curve.held_bytes.sum(axis=1) == 8 * MB
    assert curve.time_ns[at_peak].tolist() == [7_000_000]  # the last layer's forward starts
    assert curve.time_ns[curve.peak_index + 1] == 10_000_000  # and its backward ends


def on_h100(model, offload, gpus=1):
    scenario = ideal(model, gpus, training={"offload": offload}, cluster={"preset": "dgx-h100"})
    return simulator.run(scenario)


def host_bytes(result):
    links = result.links.query("tier == 'host'")
    leaving = links["source"].str.startswith("gpu")
    return links[leaving]["bytes"].sum(), links[~leaving]["bytes"].sum()


def test_offloaded_activations_hide_behind_layers_that_outlast_their_copies():
    model = profiled(16, saved=10 * MB)
    result = on_h100(model, ["activations"])
    assert result.summary()["step_time_s"] == on_h100(model, []).summary()["step_time_s"]
    assert activations(result.summary()) <= 3 * 10 * MB
    out, back = host_bytes(result)
    assert out == pytest.approx(back) and 13 * 10 * MB <= round(out) <= 16 * 10 * MB


def test_larger_activations_make_the_host_link_the_bottleneck():
    result = on_h100(profiled(16, saved=1000 * MB), ["activations"])
    line_rate_s = sum(host_bytes(result)) / PCIE_5
    assert line_rate_s < result.summary()["step_time_s"] < 1.5 * line_rate_s


def test_offloaded_optimizer_state_crosses_the_host_link_once_each_way():
    model = profiled(4, parameters=100e6)
    result, kept = on_h100(model, ["optimizer"]), on_h100(model, []).summary()
    assert host_bytes(result) == pytest.approx((12 * 400e6, 12 * 400e6))
    assert kept["memory_bytes"]["optimizer"] == 12 * 400e6
    assert result.summary()["memory_bytes"]["optimizer"] <= 12 * 400e6 / 4
    assert result.summary()["step_time_s"] > 12 * 400e6 / PCIE_5


def test_offloading_is_free_on_the_ideal_cluster():
    scenario = ideal(profiled(8, saved=MB, parameters=1e6), 2)
    offloaded_s = step_s(scenario, {"training.offload": ["activations", "optimizer"]})
    assert offloaded_s == exactly(step_s(scenario))
