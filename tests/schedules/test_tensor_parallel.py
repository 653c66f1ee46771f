"""Tensor and sequence parallelism against Narayanan et al., 2021 (arXiv:2104.04473)."""

import pytest
from helpers import GPT, SEQ_LEN, exactly, ideal, per_layer, summary

BSH = 2 * SEQ_LEN * GPT["hidden"]


def elements_sent(figures):
    return figures["sent_bytes"]["tp"] / 2


@pytest.mark.parametrize("t", [2, 4, 8])
@pytest.mark.parametrize("sequence_parallel", [False, True])
def test_a_layer_sends_as_much_as_four_all_reduces(t, sequence_parallel):
    scenario = ideal(GPT, t, 3, micro=2, tp=t, sequence_parallel=sequence_parallel)
    assert per_layer(elements_sent, scenario) == 3 * 8 * BSH * (t - 1) / t


def test_full_recomputation_repeats_the_two_of_the_forward():
    scenario = ideal(GPT, 4, micro=2, tp=4, training={"recompute": "full"})
    assert per_layer(elements_sent, scenario) == 12 * BSH * 3 / 4


@pytest.mark.parametrize("t", [2, 8])
def test_compute_is_divided_evenly(t):
    whole, split = (summary(ideal(GPT, n, micro=64, tp=n))["step_time_s"] for n in (1, t))
    assert split == exactly(whole / t, ns=30)


@pytest.mark.parametrize(("sequence_parallel", "share"), [(False, 1), (True, 1 / 4)])
def test_sequence_parallelism_divides_what_a_stage_hands_on(sequence_parallel, share):
    scenario = ideal(GPT, 8, micro=2, tp=4, pp=2, sequence_parallel=sequence_parallel)
    assert summary(scenario)["sent_bytes"]["pp"] == 2 * BSH * share


def test_forward_all_reduces_are_exposed_and_backward_ones_hide_behind_weight_gradients():
    cluster = {"nic_bandwidth": 1e12, "gpu": {"flops": 1e12}}
    scenario = ideal(GPT, 4, micro=2, tp=4, sequence_parallel=False, cluster=cluster)
    all_reduce_s = 2 * 2 * BSH * 3 / 4 / 1e12
    assert per_layer(lambda x: x["breakdown_s"]["tp"], scenario) == exactly(2 * all_reduce_s)


def test_overlap_hides_sequence_parallel_traffic_and_changes_no_volume():
    cluster = {"nic_bandwidth": 1e12, "gpu": {"flops": 1e12}}
    scenario = ideal(GPT, 4, micro=2, tp=4, cluster=cluster)
    plain, overlapped = (summary(scenario, {"training.overlap.tp": on}) for on in (False, True))
    assert overlapped["sent_bytes"] == plain["sent_bytes"]
    assert overlapped["breakdown_s"]["compute"] == exactly(plain["breakdown_s"]["compute"], ns=30)
    assert (
        per_layer(lambda x: x["breakdown_s"]["tp"], scenario | {"training.overlap.tp": True}) == 0
    )
