"""Expert parallelism: volumes against closed forms, skew, and what a paired pass hides."""

import pytest
from helpers import MOE, SEQ_LEN, exactly, ideal, summary

import simulator
from simulator.scenario.resolve.setup import prepare

LAYERS, h, TOP_K, EXPERTS = (MOE[key] for key in ("layers", "hidden", "top_k", "experts"))
EXPERT_WEIGHTS = 3 * h * MOE["expert_ffn_hidden"]
COPIES_BYTES = SEQ_LEN * TOP_K * h * 2


def sent(scenario, axis="ep", overrides=None):
    return summary(scenario, overrides)["sent_bytes"][axis]


def on_nics(result, direction):
    """Expert traffic that leaves (`source`) or enters (`target`) by each NIC."""
    links = result.links.query(f"tier == 'nic' and {direction}.str.startswith('nic')")
    return list(links["ep_bytes"])


@pytest.mark.parametrize("ep", [1, 2, 8])
def test_a_layer_makes_four_all_to_alls_of_one_copy_an_expert(ep):
    scenario = ideal(MOE, 8, 3, ep=ep)
    expected = 3 * LAYERS * 4 * COPIES_BYTES * (ep - 1) / ep
    assert sent(scenario) == expected
    assert on_nics(simulator.run(scenario), "source") == pytest.approx([expected] * 8)


@pytest.mark.parametrize(
    ("overrides", "share"),
    [
        ({"training.recompute": "full"}, 6 / 4),
        ({"model.dense_layers": 1}, 1 / 2),
        ({"model.shared_experts": 2}, 1),
        ({"training.precision": "fp8"}, 1),
        (
            {
                "training.precision": "fp8",
                "training.dispatcher": "deepep",
                "cluster.gpus_per_node": 4,
            },
            1,
        ),
        ({"training.capacity_factor": 1.25}, 1.25),
        ({"training.recompute": "selective", "training.recompute_modules": "moe"}, 6 / 4),
        ({"parallel.tp": 2, "batch.global": 2}, 1 / 2),
    ],
)
def test_what_changes_the_volume(overrides, share):
    scenario = ideal(MOE, 4, ep=4)
    assert sent(scenario, "ep", overrides) == share * sent(scenario)


def test_only_hai_llm_dispatches_with_deepep_by_default_and_in_fp8():
    scenario = ideal(MOE, 4, ep=4, cluster={"gpus_per_node": 4})

    def fp8_share(framework):
        keys = {"training.framework": framework, "training.dispatcher": "deepep"}
        return sent(scenario, "ep", keys | {"training.precision": "fp8"}) / sent(
            scenario, "ep", keys
        )

    assert fp8_share("megatron") == fp8_share("torchtitan") == 1
    assert fp8_share("hai-llm") == pytest.approx((1 + 4 / 128 + 2) / 4, rel=1e-3)
    for framework, name in (("megatron", "all-to-all"), ("hai-llm", "deepep")):
        assert prepare(scenario, {"training.framework": framework}).job.dispatcher == name


def test_node_limited_routing_halves_deepseeks_network_traffic():
    """8 experts a token on 4 of 8 nodes: 3.5 copies cross the network, where 7 would."""
    scenario = ideal(MOE | {"experts": 256, "top_k": 8}, 64, ep=64, cluster={"gpus_per_node": 8})
    limited = {"model.routing": {"groups": 8, "max_groups": 4}}
    merged = limited | {"training.dispatcher": "deepep"}
    for overrides, copies in (({}, 7), (limited, 7), (merged, 3.5)):
        result = simulator.run(scenario, overrides)
        expected = LAYERS * 4 * SEQ_LEN * copies * h * 2
        assert on_nics(result, "source") == pytest.approx([expected] * 64)


def test_node_limited_traffic_stays_on_its_rail():
    model = MOE | {"routing": {"groups": 4, "max_groups": 2}}
    cluster = {"preset": "h800", "gpus_per_node": 4}
    links = simulator.run(ideal(model, 16, ep=16, cluster=cluster)).links
    by_tier = links.groupby("tier")["ep_bytes"].sum()
    assert by_tier["leaf-spine"] == 0 < by_tier["nic"]


@pytest.mark.parametrize("ep", [2, 8])
def test_experts_are_divided_and_their_gradients_reduced_among_their_own_replicas(ep):
    figures = summary(ideal(MOE, 8, ep=ep))
    experts = LAYERS * EXPERTS * EXPERT_WEIGHTS
    dense, replicas = figures["parameters"] - experts, 8 // ep
    assert figures["memory_bytes"]["parameters"] == 2 * (dense + experts / ep)
    elements = 2 * dense * 7 / 8 + 2 * experts / ep * (replicas - 1) / replicas
    assert figures["sent_bytes"]["dp"] == 2 * elements
    sharded = summary(ideal(MOE, 8, ep=ep, zero=1))["memory_bytes"]["optimizer"]
    assert sharded == 12 * (dense + experts) / 8


def test_tensor_parallelism_within_experts_gathers_and_scatters_their_tokens():
    scenario = ideal(MOE, 8, ep=2, expert_tp=4)
    assert sent(scenario, "tp") == LAYERS * 4 * (4 - 1) * COPIES_BYTES
    assert summary(scenario)["step_time_s"] == exactly(summary(ideal(MOE, 8))["step_time_s"])


def skewed(skew, seed=0):
    model = MOE | {"layers": 1, "routing": {"skew": skew}}
    return simulator.run(ideal(model, 16, micro=15, ep=16), {"seed": seed})


def test_the_hot_experts_rank_computes_receives_and_holds_more():
    even, result = skewed(1), skewed(3)
    hot = result.ranks["compute_s"].idxmax()
    loads = [3 if rank == hot else 13 / 15 for rank in range(16)]
    tokens = 15 * SEQ_LEN * TOP_K

    more = result.ranks - even.ranks.drop(columns="fits")
    work_s = 6 * tokens * EXPERT_WEIGHTS / 100e12
    assert list(more["compute_s"]) == exactly([(load - 1) * work_s for load in loads])
    kept = tokens * (2 * h + 6 * MOE["expert_ffn_hidden"])
    assert list(more["activations_bytes"]) == pytest.approx([(x - 1) * kept for x in loads])

    # Twice a rank's experts receive tokens, and twice its own tokens come back from the others.
    flow = tokens * h * 2 / 16
    received = [2 * 15 * load * flow + 2 * (16 - load) * flow for load in loads]
    assert on_nics(result, "target") == pytest.approx(received)


def test_everyone_waits_for_the_hot_expert():
    even, result = skewed(1).summary(), skewed(3).summary()
    work_s = 6 * 15 * SEQ_LEN * TOP_K * EXPERT_WEIGHTS / 100e12
    assert result["step_time_s"] - even["step_time_s"] == exactly(2 * work_s)
    assert result["breakdown_s"]["waiting"] == exactly(2 * work_s)
    assert result["sent_bytes"] == even["sent_bytes"]


def test_the_seed_chooses_the_hot_expert():
    hot = [skewed(2, seed).ranks["compute_s"].idxmax() for seed in (0, 0, 1, 2, 3)]
    assert hot[0] == hot[1] and len(set(hot)) > 1


def test_the_host_sync_is_paid_before_each_forward_dispatch():
    plain, synced = (
        summary(ideal(MOE, 4, 3, ep=4), {"training.dispatch_sync": delay}) for delay in (0, "1ms")
    )
    assert synced["step_time_s"] - plain["step_time_s"] == exactly(3 * LAYERS * 1e-3)


@pytest.mark.parametrize("schedule", ["dualpipe", "dualpipe-v", "interleaved"])
def test_paired_passes_hide_all_to_alls_until_the_link_is_too_slow(schedule):
    def run(bandwidth, overlaps):
        cluster = {"nic_bandwidth": bandwidth, "gpu": {"flops": 1e12}}
        training = {"overlap": {"ep": overlaps}}
        model = MOE | {"layers": 16}
        return summary(
            ideal(model, 8, 32, pp=2, ep=4, schedule=schedule, cluster=cluster, training=training)
        )

    paired, alone = run(10e9, True), run(10e9, False)
    assert paired["sent_bytes"] == alone["sent_bytes"]
    assert paired["breakdown_s"]["compute"] == exactly(alone["breakdown_s"]["compute"], ns=2000)
    assert alone["breakdown_s"]["ep"] >= alone["sent_bytes"]["ep"] / 10e9 * 0.999
    assert paired["breakdown_s"]["ep"] < 0.3 * alone["breakdown_s"]["ep"]
    starved = run(0.1e9, True)
    assert starved["step_time_s"] > starved["sent_bytes"]["ep"] / 0.1e9


def test_each_op_of_a_layer_is_named_for_what_it_does():
    ops = simulator.run(ideal(MOE | {"layers": 1}, 4, ep=4)).ops([0])
    forward = ops.query("layer == 0 and phase == 'F'")["name"].tolist()
    assert forward == ["attention", "router", "dispatch", "experts", "combine", "experts"]
