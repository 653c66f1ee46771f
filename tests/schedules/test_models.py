"""Parameter counts against published ones, and FLOPs against their closed forms."""

import pytest
from helpers import GPT, LLAMA, MOE, SEQ_LEN, exactly, ideal, per_layer, recorded_rows, summary

IDEAL_FLOPS = 100e12


def compute_s(figures):
    return figures["breakdown_s"]["compute"]


@pytest.mark.parametrize("row", recorded_rows("parameters.csv"), ids=lambda row: row["model"])
def test_presets_have_their_published_parameter_counts(row):
    assert summary(ideal(row["model"]))["parameters"] == int(row["parameters"])


def test_padding_the_vocabulary_adds_no_parameters():
    model = GPT | {"vocab": 509}
    assert summary(ideal(model, 4, tp=4))["parameters"] == summary(ideal(model))["parameters"]


def test_a_gpt_takes_six_flops_a_weight_and_token_and_causal_attention():
    layers, h, tokens = GPT["layers"], GPT["hidden"], 4 * SEQ_LEN
    flops = 6 * tokens * (12 * layers * h * h + GPT["vocab"] * h + layers * SEQ_LEN * h)
    figures = summary(ideal(GPT, micro=4))
    assert figures["step_time_s"] == exactly(flops / IDEAL_FLOPS, ns=20)
    assert figures["tokens_per_s"] == pytest.approx(tokens / figures["step_time_s"])
    assert figures["mfu"] == figures["hfu"] == pytest.approx(1, rel=1e-3)


def test_a_token_pays_only_for_the_experts_that_it_uses():
    dense = LLAMA | {"ffn_hidden": (MOE["top_k"] + 1) * MOE["expert_ffn_hidden"]}
    sparse_s, dense_s = (
        per_layer(compute_s, ideal(model, micro=64))
        for model in (MOE | {"shared_experts": 1}, dense)
    )
    router = 6 * 64 * SEQ_LEN * MOE["hidden"] * MOE["experts"]
    assert sparse_s - dense_s == exactly(router / IDEAL_FLOPS)


def test_a_sliding_window_skips_the_scores_beyond_it():
    whole_s, windowed_s = (
        per_layer(compute_s, ideal(LLAMA | {"sliding_window": w}, micro=64)) for w in (0, 32)
    )
    skipped = 64 * (SEQ_LEN - 32) ** 2 / 2
    assert whole_s - windowed_s == exactly(3 * 4 * skipped * LLAMA["hidden"] / IDEAL_FLOPS)
