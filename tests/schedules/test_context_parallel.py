"""The volumes of ring, all-gather and Ulysses attention against their closed forms."""

import pytest
from helpers import LLAMA, SEQ_LEN, exactly, ideal, per_layer, summary

import simulator

b, a, g = 2, LLAMA["heads"], LLAMA["kv_heads"]
e = LLAMA["hidden"] // a
STYLES = ["ring", "all-gather", "ulysses"]


def job(style, c, t=1, **keys):
    return ideal(LLAMA, c * t, micro=b, cp=c, tp=t, cp_style=style, **keys)


def sent_a_layer(scenario):
    return summary(scenario)["sent_bytes"]["cp"] / LLAMA["layers"]


def kv_bytes(c, t=1):
    return 2 * (SEQ_LEN / c) * b * (g / t) * e * 2


@pytest.mark.parametrize(("c", "t"), [(2, 1), (4, 2), (8, 1)])
def test_a_ring_passes_keys_and_values_twice_and_their_gradients_once(c, t):
    forward, backward = c - 1, 1 + 2 * (c - 2) + 1
    assert sent_a_layer(job("ring", c, t)) == (forward + backward) * kv_bytes(c, t)


@pytest.mark.parametrize(("c", "t"), [(2, 1), (4, 2), (8, 1)])
def test_all_gather_attention_gathers_twice_and_scatters_once(c, t):
    assert sent_a_layer(job("all-gather", c, t)) == 3 * (c - 1) * kv_bytes(c, t)


@pytest.mark.parametrize(("c", "t"), [(2, 1), (2, 2), (4, 1)])
def test_ulysses_exchanges_queries_keys_values_and_output_in_both_passes(c, t):
    elements = (SEQ_LEN / c) * b * (2 * a + 2 * g) * e / t
    assert sent_a_layer(job("ulysses", c, t)) == 2 * 2 * elements * (c - 1) / c


@pytest.mark.parametrize(("c", "t"), [(8, 1), (4, 2)])
def test_ulysses_costs_as_much_with_few_key_value_heads_as_with_one_for_each_rank(c, t):
    few, repeated = job("ulysses", c, t), {"model.kv_heads": c * t}
    assert g < c * t
    assert summary(few)["sent_bytes"]["cp"] == summary(few, repeated)["sent_bytes"]["cp"]
    saved = [summary(few, each)["memory_bytes"]["activations"] for each in ({}, repeated)]
    assert saved[0] == saved[1]


@pytest.mark.parametrize("style", STYLES)
def test_every_rank_does_an_equal_share_of_the_work(style):
    whole_s = summary(job(style, 1), {"batch.seq_len": 8192})["step_time_s"]
    ranks = simulator.run(job(style, 4), {"batch.seq_len": 8192}).ranks
    assert list(ranks["compute_s"]) == exactly([whole_s / 4] * 4, ns=30)


@pytest.mark.parametrize("style", STYLES)
def test_gradients_are_reduced_over_context_and_data_ranks_together(style):
    figures = summary(ideal(LLAMA, 8, cp=4, cp_style=style))
    assert figures["sent_bytes"]["dp"] == 2 * 2 * figures["parameters"] * 7 / 8


@pytest.mark.parametrize(
    ("style", "overlaps", "hidden"),
    [
        ("ring", True, True),
        ("ring", False, False),
        ("all-gather", True, False),
        ("ulysses", True, False),
    ],
)
def test_only_a_ring_hides_its_traffic_behind_attention(style, overlaps, hidden):
    cluster = {"nic_bandwidth": 100e9, "gpu": {"flops": 1e12}}
    scenario = job(style, 4, cluster=cluster, training={"overlap": {"cp": overlaps}})
    exposed_s = per_layer(lambda figures: figures["breakdown_s"]["cp"], scenario)
    assert exposed_s == exactly(0 if hidden else sent_a_layer(scenario) / 100e9)
