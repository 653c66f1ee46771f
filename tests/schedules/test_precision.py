"""Quantized precisions: the bytes that they move and save, and their published gains."""

import pytest
from helpers import LLAMA, SEQ_LEN, activations, ideal, per_layer, refusal, step_s

h, f, kv = LLAMA["hidden"], LLAMA["ffn_hidden"], 128
N = 2 * h * h + 2 * kv * h + 3 * f * h
TITAN = {
    "model": {"preset": "llama3.1-8b", "layers": 8},
    "cluster": {"preset": "dgx-h100", "gpus": 8},
    "batch": {"global": 16, "micro": 2, "seq_len": 8192},
    "parallel": {"zero": 3},
    "training": {"framework": "torchtitan-0.2", "compile": True, "loss": "fused"},
}


@pytest.mark.parametrize(("precision", "size"), [("fp8", 1), ("mxfp8", 33 / 32), ("nvfp4", 9 / 16)])
def test_gemms_save_their_inputs_and_fsdp_gathers_matrices_at_the_formats_size(precision, size):
    plain, low = (ideal(LLAMA, training={"precision": each}) for each in ("bf16", precision))
    inputs = 3 * h + f  # of qkv, out, gate and up, and down
    saved = SEQ_LEN * ((size - 2) * inputs + 2 * h)  # attention now saves its own output
    assert per_layer(activations, low) - per_layer(activations, plain) == saved
    gathers = ideal(LLAMA, 2, zero=3, training={"precision": precision, "fp8_gather": True})
    sent = per_layer(lambda s: s["sent_bytes"]["dp"], gathers)
    assert sent == (2 * (size * N + 4 * h) + 2 * (N + 2 * h)) / 2


def test_the_recipes_rank_as_torchao_measured():
    """Over compiled bf16, it reports 25-29% with one scale a tensor, and 4-10% with one a row."""
    deep = {"model.layers": 32}

    def gain(**training):
        keys = {f"training.{key}": value for key, value in training.items()}
        return step_s(TITAN, deep) / step_s(TITAN, deep | {"training.precision": "fp8"} | keys) - 1

    assert 0.2 < gain(fp8_gather=True) < 0.45
    assert 0 < gain(fp8_scaling="row") < 0.15
    assert gain(fp8_gather=True) > gain() > gain(fp8_scaling="block") > gain(fp8_scaling="row")
    assert gain(compile=False) < 0  # its eager casts cost more than fp8 saves


def test_each_last_layer_in_bf16_costs_the_same_and_all_of_them_make_it_bf16():
    times_s = [
        step_s(TITAN, {"cluster.gpus": 1, "training.precision": "fp8", "training.bf16_layers": n})
        for n in (0, 4, 8)
    ]
    assert times_s[2] == step_s(TITAN, {"cluster.gpus": 1})
    # All layers share one clock, which follows their mix, so the sum is not exactly linear.
    assert times_s[1] == pytest.approx((times_s[0] + times_s[2]) / 2, rel=3e-3)


def test_fp8_attention_gains_less_than_its_peak_would():
    long = {
        "batch.seq_len": 2**17,
        "batch.micro": 1,
        "batch.global": 8,
        "training.precision": "fp8",
    }
    gain = step_s(TITAN, long) / step_s(TITAN, long | {"training.fp8_attention": True})
    assert 1.15 < gain < 4 / 3


def test_tf32_is_quicker_than_fp32_and_a_power_limit_slows_gemms():
    assert step_s(TITAN, {"training.precision": "fp32"}) > 4 * step_s(
        TITAN, {"training.precision": "tf32"}
    )
    assert 1.05 < step_s(TITAN, {"cluster.gpu.power_limit": "500W"}) / step_s(TITAN) < 1.2


def test_a_precision_that_the_chip_lacks_is_refused():
    assert "has no nvfp4" in refusal(TITAN, {"training.precision": "nvfp4"}).cause
