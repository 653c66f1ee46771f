"""What a fine-tuner is told: the MFU, the checkpoint's size, the job in words, and the advice."""

import re

import pytest
from helpers import LLAMA, SEQ_LEN, ideal, summary

import simulator

LORA = {"rank": 4, "targets": ["q", "out"]}
ADAPTERS = 2 * 2 * 2 * 4 * 256  # layers × targets × matrices × rank × hidden
MATRICES = 2 * 256 * (256 + 128 + 128 + 256 + 3 * 704)  # of the layers
TUNED = {
    "model": {"preset": "llama3.1-8b", "layers": 4},
    "cluster": {"preset": "dgx-a100", "gpus": 2, "gpu": {"memory": "4GB"}},
    "batch": {"global": 2, "seq_len": 8192},
    "parallel": {"zero": 3},
    "training": {"framework": "transformers", "recompute": "full"},
}
EIGHT = {"cluster.gpus": 8, "batch.global": 8}
# Words of a tip, and the change that follows it.
FOLLOWED = {
    r"(training\.\w+): \[(.*?)\]": lambda key, items: {key: items.split(", ")},
    r"((?:training|parallel|batch)\.[\w.]+): ([\w-]+)": lambda key, value: {key: value},
    "loss_chunks": lambda: {"training.loss_chunks": 32},
    "tp or cp": lambda: {"parallel.cp": 2, "batch.global": 1},
    "with a smaller batch.global": lambda: {"batch.micro": 1, "batch.global": 2},
    "more GPUs": lambda: {"cluster.gpus": 4, "batch.global": 4, "parallel.zero": 3},
}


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
    training = {"framework": "torchtitan", "precision": "fp8", "compile": True}
    training |= {"lora": LORA, "optimizer": "adam8bit", "dispatcher": "deepep"}
    model = LLAMA | {"experts": 4, "top_k": 2}
    result = simulator.run(ideal(model, 2, training=training, cluster={"preset": "dgx-h100"}, ep=2))
    result.write_report(tmp_path / "report.html")
    for text in (repr(result), (tmp_path / "report.html").read_text()):
        for words in ("LoRA of rank 4", "8-bit Adam", "compiled", "deepep", "of the fp8 peak"):
            assert words in " ".join(text.split())


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({}, "training.loss: fused-linear"),
        ({"training.framework": "torchtitan"}, "training.loss: chunked"),
        ({"training.lora.rank": 8, "training.loss": "fused-linear"}, ""),
        ({"batch.seq_len": 128}, "training.optimizer: adam8bit"),
        ({"batch.seq_len": 128, "training.optimizer_in_backward": True}, ""),
        ({"batch.seq_len": 128, "batch.global": 8}, ""),
        ({"batch.micro": 2, "batch.global": 4, "training.loss": "fused-linear"}, ""),
        ({"training.framework": "megatron", "batch.seq_len": 128, "parallel.zero": 1} | EIGHT, ""),
        ({"training.framework": "deepspeed", "training.offload": "optimizer"}, ""),
    ],
)
def test_each_tip_is_new_to_the_job_draws_no_warning_and_frees_memory(changes, expected):
    before = summary(TUNED, changes)
    assert any(tip.startswith(expected) for tip in before["memory_advice"][:2])
    for tip in before["memory_advice"]:
        change = next(
            follow(*found.groups())
            for words, follow in FOLLOWED.items()
            if (found := re.search(words, tip))
        )
        if "cluster.gpus" in change:
            change |= {key: 2 * changes.get(key, 2) for key in EIGHT}
        after = summary(TUNED, changes | change)
        assert after["peak_memory_bytes"] < before["peak_memory_bytes"], tip
        assert not after["warnings"], tip
