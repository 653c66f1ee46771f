"""LoRA, optimizers and ZeRO-Offload against closed forms and published figures."""

import pytest
from helpers import GB, LLAMA, SEQ_LEN, exactly, ideal, per_layer, refusal, step_s, summary

import simulator

h, f, kv = LLAMA["hidden"], LLAMA["ffn_hidden"], 128
MATRICES = [(h, h), (kv, h), (kv, h), (h, h), (f, h), (f, h), (h, f)]  # q, k, v, out and the MLP
N = sum(m * n for m, n in MATRICES)
ATTENTION_FLOPS = 2 * SEQ_LEN**2 * h  # causal, forward
PEAK_FLOPS = 100e12
EVERYWHERE = {"rank": 4, "targets": ["q", "k", "v", "out", "mlp"]}
ADAPTERS = sum(4 * (m + n) for m, n in MATRICES)


def state_of_a_layer(training, gpus=1, **parallel):
    scenario = ideal(LLAMA, gpus, 2, training=training, **parallel)
    kinds = ("parameters", "gradients", "optimizer")
    return [per_layer(lambda s, k=kind: s["memory_bytes"][k], scenario) for kind in kinds]


def test_frozen_matrices_cost_four_flops_a_weight_and_adapters_six():
    flops = SEQ_LEN * (4 * N + 6 * ADAPTERS) + 3 * ATTENTION_FLOPS
    time_s = per_layer(lambda s: s["step_time_s"], ideal(LLAMA, training={"lora": EVERYWHERE}))
    assert time_s == exactly(flops / PEAK_FLOPS)


def test_only_adapters_have_gradients_and_optimizer_state():
    weights = 2 * (N + 2 * h + ADAPTERS)
    assert state_of_a_layer({"lora": EVERYWHERE}) == [weights, 2 * ADAPTERS, 12 * ADAPTERS]


def test_qlora_stores_the_matrices_in_about_half_a_byte():
    weights, _, _ = state_of_a_layer({"lora": EVERYWHERE | {"base": "nf4"}})
    assert weights - 2 * (2 * h + ADAPTERS) == pytest.approx(N * 4.127 / 8, rel=1e-3)  # the paper's


@pytest.mark.parametrize(("zero", "frozen_gathers"), [(0, 0), (3, 2)])
def test_fsdp_gathers_frozen_weights_and_reduces_only_adapters(zero, frozen_gathers):
    scenario = ideal(LLAMA, 4, zero=zero, training={"lora": EVERYWHERE})
    elements = frozen_gathers * (N + 2 * h) + (3 if zero else 2) * ADAPTERS
    assert per_layer(lambda s: s["sent_bytes"]["dp"], scenario) == 2 * elements * 3 / 4


@pytest.mark.parametrize(
    ("training", "each"),
    [
        ({"master_dtype": "none"}, [2, 2, 4]),
        ({"optimizer": "adam8bit"}, [2, 2, 4 + 2 + 8 / 256]),
        ({"framework": "deepspeed", "master_dtype": "bf16", "moment_dtype": "bf16"}, [2, 2, 6]),
        ({"framework": "megatron", "grad_dtype": "bf16", "moment_dtype": "bf16"}, [2, 2, 6]),
        ({"framework": "transformers-4"}, [4, 4, 8]),
        ({"framework": "transformers"}, [2, 2, 4]),
    ],
)
def test_bytes_for_each_parameter(training, each):
    assert state_of_a_layer(training) == pytest.approx([x * (N + 2 * h) for x in each])


@pytest.mark.parametrize(("gpus", "zero"), [(1, 0), (4, 1)])
def test_muon_keeps_one_moment_and_shares_out_its_newton_schulz_rounds(gpus, zero):
    scenario = ideal(LLAMA, gpus, zero=zero, training={"optimizer": "muon"})
    fused = [(h + 2 * kv, h), (h, h), (2 * f, h), (h, f)]
    flops = 5 * sum(4 * min(shape) ** 2 * max(shape) + 2 * min(shape) ** 3 for shape in fused)
    time_s = per_layer(lambda s: s["breakdown_s"]["optimizer"], scenario)
    assert time_s == exactly(flops / gpus / PEAK_FLOPS)
    assert state_of_a_layer({"optimizer": "muon"}, gpus, zero=zero)[2] == (8 * N + 24 * h) / gpus
    sent = per_layer(lambda s: s["sent_bytes"]["dp"], scenario)
    assert sent == 2 * (3 * N + 4 * h) * (gpus - 1) / gpus  # one more gather than ZeRO-1's


@pytest.mark.parametrize(("gpus", "zero"), [(1, 0), (4, 3)])
def test_the_update_inside_the_backward_holds_few_gradients(gpus, zero):
    deep = ideal(LLAMA | {"layers": 16}, gpus, zero=zero, cluster={"preset": "dgx-h100"})
    deep["batch"]["seq_len"] = 8
    usual, inside = (simulator.run(deep, {"training.optimizer_in_backward": x}) for x in (0, 1))
    saved = usual.summary()["peak_memory_bytes"] - inside.summary()["peak_memory_bytes"]
    assert saved > 0.75 * usual.summary()["memory_bytes"]["gradients"]
    ops = inside.ops([0])
    assert (
        ops.query("kind == 'optimizer'")["start_s"].min() < ops.query("phase == 'B'")["end_s"].max()
    )
    problem = refusal(deep, {"training.optimizer_in_backward": True, "batch.global": 2 * gpus})
    assert "accumulate" in problem.cause


def offloaded(model, gpus, offload, zero=3):
    return {
        "model": model,
        "cluster": {"preset": "dgx-a100", "gpus": gpus},
        "batch": {"global": gpus, "seq_len": 16},
        "parallel": {"zero": zero},
        "training": {"framework": "deepspeed", "offload": offload, "recompute": "full"},
    }


@pytest.mark.parametrize(
    ("offload", "state_gb"), [("optimizer", 3.9), ("optimizer,parameters", 0.5)]
)
def test_zero_offload_leaves_what_deepspeeds_own_estimator_says(offload, state_gb):
    figures = summary(offloaded("llama2-7b", 4, offload))
    assert figures["memory_bytes"]["gradients"] == figures["memory_bytes"]["optimizer"] == 0
    assert state_gb <= figures["peak_memory_bytes"] / GB < state_gb + 2  # with gathers and buckets


def test_adam_on_the_cpu_takes_what_the_zero_offload_paper_measured():
    """Its table 4 has 0.22 s for each billion parameters. Each gradient and weight crosses once."""
    result = simulator.run(offloaded("llama2-7b", 1, "optimizer", zero=2))
    figures, ops = result.summary(), result.ops()
    billions = figures["parameters"] / 1e9
    assert figures["breakdown_s"]["optimizer"] == pytest.approx(0.22 * billions, rel=0.15)
    moved = ops.groupby("kind")["size_bytes"].sum() / figures["parameters"]
    assert (moved["to_host"], moved["from_host"]) == pytest.approx((4, 2))


def test_offloaded_parameters_cross_the_host_link_for_each_pass():
    scenario = offloaded("llama2-7b", 4, "optimizer,parameters")
    ops = simulator.run(scenario).ops([0])
    shard_bytes = 2 * summary(scenario)["parameters"] / 4
    assert ops.query("kind == 'from_host'")["size_bytes"].sum() == pytest.approx(2 * shard_bytes)
    assert refusal(scenario, {"parallel.zero": 2}).fix == "set parallel.zero: 3"


def test_zero_2_without_overlap_reduces_each_bucket_as_it_fills():
    scenario = offloaded("llama2-7b", 8, [], zero=2)
    hidden, blocking = (summary(scenario, {"training.overlap.dp": on}) for on in (True, False))
    assert blocking["peak_memory_bytes"] <= hidden["peak_memory_bytes"]
    assert blocking["overlap"]["dp"]["hidden_s"] == 0 < hidden["overlap"]["dp"]["hidden_s"]


def test_gradients_travel_in_the_reduce_dtype_and_stay_in_their_own():
    plain, wide = (summary(ideal(LLAMA, 4), {"training.reduce_dtype": x}) for x in ("bf16", "fp32"))
    assert wide["sent_bytes"]["dp"] == 2 * plain["sent_bytes"]["dp"]
    assert wide["memory_bytes"] == plain["memory_bytes"]


def test_pytorchs_zero_1_all_reduces_and_then_broadcasts():
    ops = simulator.run(ideal(LLAMA, 4, zero=1, training={"framework": "pytorch"})).ops([0])
    assert set(ops.query("axis == 'dp'")["kind"]) == {"all_reduce", "broadcast"}


@pytest.mark.parametrize(
    ("framework", "parallel", "words"),
    [
        ("deepspeed", {"zero": 3}, "cannot run ZeRO-3 under a pipeline"),
        ("megatron", {"schedule": "dualpipe"}, "megatron cannot run dualpipe"),
        ("transformers", {}, "has no pipeline"),
    ],
)
def test_a_layout_that_the_framework_cannot_run_is_warned_of(framework, parallel, words):
    scenario = ideal(LLAMA, 4, 4, pp=2, training={"framework": framework}, **parallel)
    (warning,) = summary(scenario)["warnings"]
    assert words in warning and step_s(scenario) > 0
