"""What a fine-tuner is told: the MFU, the checkpoint's size, and the job in words."""

import pytest
from helpers import LLAMA, SEQ_LEN, ideal, summary

import simulator

LORA = {"rank": 4, "targets": ["q", "out"]}
ADAPTERS = 2 * 2 * 2 * 4 * 256  # layers × targets × matrices × rank × hidden
MATRICES = 2 * 256 * (256 + 128 + 128 + 256 + 3 * 704)  # of the layers


def test_under_lora_frozen_matrices_cost_four_flops_a_token_and_not_six():
    full, tuned = (summary(ideal(LLAMA, training=each)) for each in ({}, {"lora": LORA}))
    ratio = tuned["mfu"] * tuned["step_time_s"] / (full["mfu"] * full["step_time_s"])
    frozen, attention = MATRICES + 512 * 256, 2 * 6 * SEQ_LEN * 256
    expected = (4 * frozen + 6 * ADAPTERS + attention) / (6 * frozen + attention)
    assert ratio == pytest.approx(expected, rel=1e-3)
    assert tuned["parameters"] == full["parameters"] and tuned["mfu"] <= 1.001


@pytest.mark.parametrize(
    ("training", "size_bytes"),
    [
        ({}, lambda n: 14 * n),
        ({"framework": "pytorch"}, lambda n: 12 * n),
        ({"master_dtype": "none"}, lambda n: 6 * n),
        ({"optimizer": "adam8bit"}, lambda n: (8 + 8 / 256) * n),
        ({"optimizer": "muon"}, lambda n: 14 * n - 4 * MATRICES),
        ({"framework": "transformers", "lora": LORA}, lambda n: 12 * ADAPTERS),
    ],
)
def test_a_checkpoint_holds_what_is_trained_and_its_optimizers_state(training, size_bytes):
    job = ideal(LLAMA, training=training, cluster={"preset": "dgx-h100"})
    found = simulator.goodput(job, {"reliability.failures": "none"}).summary()
    assert found["checkpoint_bytes"] == pytest.approx(size_bytes(summary(job)["parameters"]))


def test_the_terminal_and_the_report_name_how_the_job_trains(tmp_path):
    training = {"framework": "torchtitan-0.2", "precision": "fp8", "compile": True}
    training |= {"lora": LORA, "optimizer": "adam8bit", "dispatcher": "deepep"}
    model = LLAMA | {"experts": 4, "top_k": 2}
    result = simulator.run(ideal(model, 2, training=training, cluster={"preset": "dgx-h100"}, ep=2))
    result.write_report(tmp_path / "report.html")
    for text in (repr(result), (tmp_path / "report.html").read_text()):
        for words in ("LoRA of rank 4", "8-bit Adam", "compiled", "deepep", "of the fp8 peak"):
            assert words in " ".join(text.split())
