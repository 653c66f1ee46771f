"""A key that is accepted changes the simulation, or draws a warning."""

import pytest
from helpers import LLAMA, MLA, ideal, profiled, summary

import simulator

H100 = {"preset": "dgx-h100"}
MEGATRON = {"framework": "megatron"}
SLOW = {"nic_bandwidth": "1GB/s"}
MAMBA = {"layers": 2, "hidden": 256, "vocab": 512, "layer_types": "mamba", "mamba": {"heads": 8}}
JOBS = {
    "classroom": "classroom-1f1b",
    "profiled": ideal(profiled(4, parameters=10**7, saved="1MB"), 2, 2, cluster=SLOW),
    "one GPU": ideal(LLAMA, 1, 2, cluster=H100, training=MEGATRON),
    "latent": ideal(LLAMA | {"mla": MLA, "kv_heads": 8}, 1, 2),
    "mamba": ideal(MAMBA, 1, 2, cluster=H100, training=MEGATRON),
}
CHANGES = {
    "model.profile.paired": "1ms",
    "model.profile.output": "1MB",
    "model.kv_heads": 2,
    "model.head_dim": 16,
    "model.qk_norm": True,
    "model.ffn_hidden": 128,
    "model.top_k": 2,
    "model.shared_expert_ffn_hidden": 64,
    "model.routing.skew": 2,
    "model.full_attention_layers": [0],
    "model.mamba.heads": 16,
    "cluster.gpu.flops": "50 TFLOP/s",
    "cluster.gpu.memory_bandwidth": "1TB/s",
    "parallel.zero": 1,
    "parallel.shard_group": 1,
    "parallel.bucket_size": "1MB",
    "parallel.prefetch": 2,
    "parallel.sequence_parallel": True,
    "parallel.cp_style": "ulysses",
    "parallel.order": "pp-dp-cp-tp",
    "training.precision": "fp8",
    "training.grad_dtype": "fp8",
    "training.moment_dtype": "bf16",
    "training.attention": "flash2",
    "training.dropout": True,
    "training.recompute": "selective",
    "training.recompute_every": 2,
    "training.offload": ["optimizer"],
    "training.dispatch_sync": "1ms",
    "training.overlap.dp": False,
    "training.overlap.tp": True,
    "training.overlap.cp": False,
    "training.overlap.weights": False,
    "training.overlap.ep": True,
}


def figures(found):
    return {key: value for key, value in found.items() if key not in ("scenario", "warnings")}


@pytest.mark.parametrize("job", JOBS)
def test_a_key_changes_the_result_or_is_warned_of_but_not_both(job):
    plain, wrong = summary(JOBS[job]), []
    assert plain["warnings"] == []
    for key, value in CHANGES.items():
        try:
            changed = summary(JOBS[job], {key: value})
        except simulator.ScenarioError:
            continue
        warned = any("no effect" in warning for warning in changed["warnings"])
        if warned != (figures(changed) == figures(plain)):
            wrong.append((key, changed["warnings"]))
    assert wrong == []


def test_a_default_that_is_spelled_out_draws_no_warning():
    stored = summary("classroom-1f1b")["scenario"]
    assert stored["training"]["precision"] == "bf16"
    assert summary(stored)["warnings"] == []
