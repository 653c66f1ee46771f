"""Compilers, CUDA graphs, losses, named recomputation and dispatchers."""

import pytest
from helpers import LLAMA, MOE, SEQ_LEN, activations, exactly, ideal, per_layer, step_s, summary

import simulator

h, f, kv = LLAMA["hidden"], LLAMA["ffn_hidden"], 128
ATTENTION_FLOPS, PEAK_FLOPS = 2 * SEQ_LEN**2 * h, 100e12
H100 = {"preset": "dgx-h100"}
LOGITS = 8192 * 128256
LLAMA_8B = {
    "model": {"preset": "llama3.1-8b", "layers": 1},
    "cluster": H100 | {"gpus": 1},
    "batch": {"global": 2, "seq_len": 8192},
    "training": {"framework": "pytorch", "master_dtype": "none", "recompute": "full"},
}


def peak(loss):
    return summary(LLAMA_8B, {"training.loss": loss})["peak_memory_bytes"]


def test_a_chunked_loss_saves_the_8_gib_that_torchtune_reports():
    assert (peak("plain") - peak("chunked")) / 2**30 == pytest.approx(8, rel=0.1)


def test_a_fused_loss_holds_the_logits_once_and_a_fused_linear_one_never():
    assert peak("plain") - peak("fused") == 10 * LOGITS
    assert peak("fused-linear") < peak("fused")
    ideal_s = [step_s(ideal(LLAMA), {"training.loss": each}) for each in ("plain", "fused-linear")]
    assert ideal_s[1] == exactly(ideal_s[0])  # the same FLOPs


@pytest.mark.parametrize(
    ("training", "weights", "attends", "kept"),
    [
        ({"recompute": "per-op"}, (kv + h + f) * h, 0, 2 * (4 * h + kv + f) + 32),
        ({"recompute": "full", "keep": "q,k,v"}, (h + 3 * f) * h, 1, 2 * (2 * h + 2 * kv)),
        (
            {"recompute": "full", "keep": "attention,out,mlp_out"},
            (h + 2 * kv + 2 * f) * h,
            0,
            2 * 4 * h + 32,
        ),
    ],
)
def test_kept_outputs_are_saved_and_not_computed_again(training, weights, attends, kept):
    scenario = ideal(LLAMA, training=training)
    flops = 2 * SEQ_LEN * weights + attends * ATTENTION_FLOPS
    assert per_layer(lambda s: s["breakdown_s"]["recompute"], scenario) == exactly(
        flops / PEAK_FLOPS
    )
    assert per_layer(activations, scenario) == SEQ_LEN * kept


def test_a_recomputed_mlp_keeps_only_its_input():
    scenario = ideal(LLAMA, training={"recompute": "selective", "recompute_modules": "mlp"})
    redone_s = per_layer(lambda s: s["breakdown_s"]["recompute"], scenario)
    assert redone_s == exactly(2 * SEQ_LEN * 3 * f * h / PEAK_FLOPS)
    assert (
        per_layer(activations, ideal(LLAMA)) - per_layer(activations, scenario) == SEQ_LEN * 6 * f
    )


def test_kept_outputs_and_chosen_layers_go_to_the_host():
    training = {"recompute": "full", "keep": "out", "keep_on_host": True, "offload_layers": 3}
    ops = simulator.run(ideal(LLAMA | {"layers": 8}, training=training)).ops()
    assert ops.query("kind == 'to_host'")["size_bytes"].tolist() == [2 * SEQ_LEN * h] * 3


def test_compiling_gains_what_torchtitan_measured():
    """16% on Llama 3 8B under per-op recomputation (its benchmarks of December 2024)."""
    gpu = {"memory": "95GiB", "memory_bandwidth": "2400GB/s", "power_limit": "500W"}
    cluster = {"preset": "dgx-h100", "gpus": 8, "gpu": gpu}
    batch = {"global": 16, "micro": 2, "seq_len": 8192}
    scenario = LLAMA_8B | {"model": "llama3.1-8b", "cluster": cluster, "batch": batch}
    scenario["training"] = {
        "framework": "torchtitan-0.2",
        "recompute": "per-op",
        "attention": "flash2",
    }
    eager, compiled = (summary(scenario, {"training.compile": on}) for on in (False, True))
    assert eager["step_time_s"] / compiled["step_time_s"] == pytest.approx(1.16, abs=0.06)
    assert compiled["peak_memory_bytes"] < eager["peak_memory_bytes"]


def test_cuda_graphs_remove_the_wait_for_the_host_within_their_scope():
    scenario = ideal(LLAMA | {"layers": 8}, cluster=H100, training={"framework": "megatron"})
    scopes = ([], ["attention"], ["attention", "mlp"], ["step"])
    times = [summary(scenario, {"training.cuda_graphs": each})["breakdown_s"] for each in scopes]
    waits_s = [each["waiting"] for each in times]
    assert waits_s[0] > waits_s[1] > waits_s[2] > waits_s[3] == 0
    assert [each["compute"] for each in times] == [exactly(times[0]["compute"], 100)] * 4


def test_the_all_gather_dispatcher_sends_every_token_to_every_rank():
    scenario = ideal(MOE, 4, ep=4, training={"dispatcher": "all-gather"})
    assert per_layer(lambda s: s["sent_bytes"]["ep"], scenario) == 4 * 3 * SEQ_LEN * h * 2


def test_only_the_dispatcher_decides_whether_copies_are_merged():
    """8 of 128 experts on 2 nodes: a token reaches the other node, or sends 4 copies there."""
    model = MOE | {"experts": 128, "top_k": 8}

    def network_bytes(dispatcher, **routing):
        scenario = ideal(model | {"routing": routing}, 16, ep=16, cluster={"gpus_per_node": 8})
        links = simulator.run(scenario, {"training.dispatcher": dispatcher}).links
        return links.query("source == 'gpu0' and tier == 'pcie'")["ep_bytes"].sum()

    every_copy = network_bytes("all-to-all")
    assert network_bytes("all-to-all", groups=128, max_groups=127) == pytest.approx(every_copy)
    assert network_bytes("deepep") == pytest.approx(every_copy / 4, rel=0.01)


def test_expert_traffic_overlaps_without_a_pipeline():
    scenario = ideal(MOE, 4, 8, ep=4, cluster={"nic_bandwidth": "100GB/s"})
    blocking, paired = (summary(scenario, {"training.overlap.ep": on}) for on in (False, True))
    assert blocking["overlap"]["ep"]["hidden_s"] == 0 < paired["overlap"]["ep"]["hidden_s"]
    assert paired["step_time_s"] < blocking["step_time_s"] and not paired["warnings"]


def test_megatron_shards_key_value_weights_beyond_their_heads():
    def weights(framework):
        scenario = ideal(LLAMA, 8, 2, tp=8, training={"framework": framework})
        return per_layer(lambda s: s["memory_bytes"]["parameters"], scenario) / 2

    assert weights("textbook") - weights("megatron") == 2 * h * (kv / 4 - kv / 8)


@pytest.mark.parametrize(("split", "stage"), [([2, 1, 1], None), ([2, 2, 0], 1)])
def test_multi_token_prediction_holds_its_own_table_on_its_stage(split, stage):
    scenario = ideal(LLAMA | {"layers": 4}, 3, 3, pp=3, layer_split=split)
    predicting = {"model.mtp_layers": 1, "parallel.mtp_stage": stage}
    without, with_it = (
        simulator.run(scenario, x).ranks["parameters_bytes"] for x in ({}, predicting)
    )
    layer = 2 * h * h + 2 * kv * h + 3 * f * h + 2 * h
    added = [0, 0, h]  # the norm before its use of the head
    added[stage or 2] += layer + LLAMA["vocab"] * h + 2 * h * h + 2 * h
    assert ((with_it - without) / 2).tolist() == added
