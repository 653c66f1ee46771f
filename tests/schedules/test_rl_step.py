"""Steps that generate their own data, against closed forms on ideal GPUs."""

from pathlib import Path
from random import Random

import pytest
from helpers import LLAMA, MOE, SEQ_LEN, exactly, ideal, on_simpy, step_s, summary
from invariants import assert_same_on_every_rank

from schedules.generation.lengths import TAIL_SIGMA
from schedules.post_training import host_work
from schedules.post_training.replicas import classes_of
from simulator import run
from simulator.outcome.summary import summary_of
from simulator.scenario.resolve.setup import prepare
from simulator.simulation.jobs import simulate

PROMPT, H100_BYTES = 16, 85.0e9
OWN, STALE = {"post_training.generation.gpus": 2}, {"post_training.staleness": 1}


def rl(gpus=4, sequences=16, responses=(8, 24, 48, 112), model=LLAMA, parallel=None, **keys):
    post = {"method": "grpo", "prompt_len": PROMPT, "responses": {"lengths": [*responses]}} | keys
    batch = {"global": sequences, "seq_len": SEQ_LEN}
    return ideal(model, gpus, **parallel or {}) | {"batch": batch, "post_training": post}


def on_h100s(overrides):
    scenario = {
        "model": "llama3.1-8b",
        "cluster": {"preset": "dgx-h100", "gpus": 8},
        "batch": {"global": 8, "seq_len": 256},
        "training": {"framework": "megatron"},
        "post_training": {"method": "grpo", "responses": {"lengths": [4]}},
    }
    return summary(scenario, overrides)


@pytest.mark.parametrize("overrides", [{}, OWN, {"steps": 3, "parallel.pp": 2}])
def test_phases_that_wait_for_one_another_add(overrides):
    found = summary(rl(method="ppo", update_batch=8), overrides)
    phases = found["phases_s"]
    assert [*phases] == ["generation", "log_probs", "reference", "critic", "update", "sync"]
    assert sum(phases.values()) == exactly(found["step_time_s"])


@pytest.mark.parametrize(
    ("bandwidth", "longer"), [("1 GB/s", "generation"), ("1 PB/s", "training")]
)
def test_one_step_stale_takes_the_longer_pool_and_then_the_sync(bandwidth, longer):
    machine = OWN | {"cluster.gpu.memory_bandwidth": bandwidth, "cluster.nic_bandwidth": "1 GB/s"}
    phases = summary(rl(), machine)["phases_s"]
    pools = {"generation": phases["generation"], "training": phases["log_probs"] + phases["update"]}
    assert max(pools, key=pools.get) == longer
    for steps in (1, 3):
        found = step_s(rl(), machine | STALE | {"steps": steps})
        assert found == exactly(pools[longer] + phases["sync"])


def test_the_longest_response_ends_generation_and_the_others_idle():
    outcome = simulate(prepare(rl(sequences=4)))
    ends_ns = sorted(outcome.figures(rank).phases[0].end_ns for rank in range(4))
    for end_ns, length in zip(ends_ns, (8, 24, 48, 112)):
        alone = summary(rl(1, 1, [length]))["phases_s"]["generation"]
        assert end_ns / 1e9 == exactly(alone)
    assert outcome.phases[0].end_ns == outcome.phases[1].start_ns == ends_ns[-1]


@pytest.mark.parametrize("gpus", [1, 20])
def test_a_batch_that_drains_reads_the_weights_once_for_each_token_of_its_longest(gpus):
    """Responses share the reading of the weights, and nothing else. Some replica has the 112."""
    machine = {"cluster.gpu.memory_bandwidth": "1 GB/s", "cluster.gpu.flops": 1e21}
    hand = [3, 5, 9, 10, 24, 112] if gpus == 1 else [112]
    hidden, kv, mlp = LLAMA["hidden"], LLAMA["hidden"] // 2, LLAMA["ffn_hidden"]
    weights = hidden * (LLAMA["layers"] * (2 * hidden + 2 * kv + 3 * mlp) + LLAMA["vocab"])

    def generation_s(gpus, lengths):
        return summary(rl(gpus, len(lengths), lengths), machine)["phases_s"]["generation"]

    shared_s = (sum(hand) - 112) * 2 * weights / 1e9
    expected_s = sum(generation_s(1, [length]) for length in hand) - shared_s
    assert generation_s(gpus, [*range(1, gpus), *hand]) == exactly(expected_s, ns=100)


@pytest.mark.parametrize(("overrides", "scores"), [({}, False), (OWN | STALE, True)])
def test_log_probs_are_skipped_only_if_the_same_weights_wrote_the_responses(overrides, scores):
    found = summary(rl(generation={"engine": "transformers"}), overrides)
    assert ("log_probs" in found["phases_s"]) == scores


def test_running_further_ahead_divides_a_tail_that_is_bound_by_reading_weights():
    """A pass costs the same for any batch, so k steps' responses take as long as one step's."""
    machine = OWN | {"cluster.gpu.memory_bandwidth": "1 GB/s"}
    scenario = rl(sequences=2, responses=[8], prompt_len=1)
    one, three = (
        summary(scenario, machine | {"post_training.staleness": k})["phases_s"]["generation"]
        for k in (1, 3)
    )
    assert three == pytest.approx(one / 3, rel=0.05)


@pytest.mark.parametrize("updates", [1, 4])
def test_the_trainer_works_on_the_real_tokens_once_each(updates):
    found = summary(rl(responses=[32 - PROMPT], update_batch=16 // updates, reference=True))
    plain = summary(ideal(LLAMA, 4, 4), {"batch.seq_len": 32})
    assert found["phases_s"]["update"] == exactly(plain["step_time_s"], 200)
    for name in ("log_probs", "reference"):
        assert found["phases_s"][name] == exactly(plain["step_time_s"] / 3, 200)
    assert found["sent_bytes"]["dp"] == pytest.approx(updates * plain["sent_bytes"]["dp"])
    assert found["tokens_per_s"] * found["step_time_s"] == pytest.approx(16 * 32)


def test_padding_trains_on_the_longest_and_packing_on_each_length():
    def plain_s(length, sequences):
        return step_s(ideal(LLAMA, 1, sequences), {"batch.seq_len": length})

    scenario = rl(1, 4, [16, 80])
    packed = summary(scenario)["phases_s"]["update"]
    padded = summary(scenario, {"batch.packing": "padded"})["phases_s"]["update"]
    assert packed == exactly(plain_s(32, 2) + plain_s(96, 2), 200)
    assert padded == exactly(plain_s(96, 4), 200)


def test_a_replica_with_one_long_sequence_holds_up_the_update():
    found = summary(rl(4, 4, [8, 8, 8, 112]))["phases_s"]["update"]
    assert found == pytest.approx(step_s(ideal(LLAMA, 4)), rel=0.05)


@pytest.mark.parametrize("parallel", [{}, {"zero": 3}, {"tp": 2}])
def test_the_whole_model_crosses_to_a_separate_pool(parallel):
    """Only the NICs are slow, and each pool has a node with two."""
    cluster = {"cluster.gpus_per_node": 2, "cluster.nic_bandwidth": "1 GB/s"}
    found = summary(rl(parallel=parallel, generation={"gpus": 2, "tp": 2}), cluster)
    assert found["phases_s"]["sync"] == pytest.approx(2 * found["parameters"] / 2e9, rel=1e-3)


def test_oversampling_generates_more_and_trains_on_as_many():
    machine = {"cluster.gpu.memory_bandwidth": "1 GB/s"}
    one, larger, dapo = (
        summary(rl(sequences=count, responses=[8], oversampling=times), machine)["phases_s"]
        for count, times in ((16, 1), (48, 1), (16, 3))
    )
    assert dapo["generation"] == larger["generation"] > one["generation"]
    assert dapo["update"] == exactly(one["update"])


def test_the_reference_waits_on_the_host_except_under_trl():
    def added(framework):
        keys = {"training.framework": framework, "cluster.gpus": 16}
        keys |= {"parallel.zero": 3 if framework == "trl" else 1}
        keys |= {"post_training.generation": {"gpus": 8, "tp": 8, "memory_fraction": 0.1}}
        found = [on_h100s(keys | {"post_training.reference": x}) for x in (False, True)]
        names = "peak_memory_bytes", "host_memory_bytes"
        return [(found[1][name] - found[0][name]) / found[0]["parameters"] for name in names]

    assert added("megatron") == pytest.approx([0, 8 * 2], abs=0.01)
    assert added("trl")[0] >= 2 / 8 and added("trl")[1] == 0


def test_swaps_count_in_the_update_and_the_sync_is_as_short_as_verl_times_it():
    kept, parked = (
        on_h100s({"parallel.tp": 4, "post_training.generation.memory_fraction": share})["phases_s"]
        for share in (0.4, 0.8)
    )
    assert parked["sync"] == pytest.approx(kept["sync"], abs=0.01) and 0.9 < kept["sync"] < 3.1
    assert parked["update"] - kept["update"] > 12e9 / 64e9  # a rank's state, at PCIe's peak


def test_trl_can_put_its_generator_to_sleep_but_never_parks_its_trainer():
    keys = {"training.framework": "trl", "parallel.zero": 3, "batch.global": 64, "batch.micro": 8}
    keys |= {"batch.seq_len": 8192, "post_training.responses": None, "training.recompute": "none"}
    plain = on_h100s(keys | {"post_training": None})["peak_memory_bytes"]
    asleep = on_h100s(keys | {"post_training.generation.sleeps": True})
    assert asleep["peak_memory_bytes"] == pytest.approx(plain, rel=0.01)
    assert asleep["host_memory_bytes"] == 0


def test_the_hosts_work_is_waiting_in_its_own_phase(monkeypatch):
    keys = {"parallel.tp": 2, "post_training.prompt_len": 96}
    before = on_h100s(keys)
    monkeypatch.setattr(host_work, "BATCH_TOKEN_S", host_work.BATCH_TOKEN_S + 1)
    after = on_h100s(keys)  # each replica has two sequences of 100 tokens
    for name in ("log_probs", "update"):
        assert after["phases_s"][name] - before["phases_s"][name] == pytest.approx(200, abs=0.2)
    waited_s = after["breakdown_s"]["waiting"] - before["breakdown_s"]["waiting"]
    assert waited_s == pytest.approx(400, abs=0.4)


def test_on_shared_gpus_the_cache_and_the_activations_take_turns():
    kept = on_h100s({"parallel.tp": 8})
    assert kept["peak_memory_bytes"] == pytest.approx(0.9 * H100_BYTES, rel=0.01)
    assert (kept["memory_verdict"], kept["host_memory_bytes"]) == ("fits", 0)


def test_a_trainer_that_leaves_too_little_parks_its_optimizer_on_the_host():
    found = on_h100s(
        {"parallel.tp": 4, "parallel.zero": 1, "post_training.generation.memory_fraction": 0.8}
    )
    weights = found["parameters"]
    assert found["host_memory_bytes"] == pytest.approx(12 * weights, rel=0.01)
    assert found["peak_memory_bytes"] == pytest.approx(0.8 * H100_BYTES + 2 * weights / 4, rel=0.01)
    assert "optimizer's state to the host" in found["assumptions"][-1]


def test_trl_keeps_its_generator_awake_beside_the_trainer():
    keys = {"training.framework": "trl", "parallel.zero": 3}
    usual, less = (
        on_h100s(keys | more) for more in ({}, {"post_training.generation.memory_fraction": 0.25})
    )
    plain = on_h100s(keys | {"post_training": None, "batch.seq_len": 132})["peak_memory_bytes"]
    assert usual["peak_memory_bytes"] == pytest.approx(plain + 0.3 * H100_BYTES, rel=0.01)
    assert usual["peak_memory_bytes"] - less["peak_memory_bytes"] == pytest.approx(
        0.05 * H100_BYTES, rel=0.01
    )


def test_a_report_names_the_cache_that_stays_beside_the_activations():
    for framework, is_named in (("trl", True), ("textbook", False)):
        report = str(run(rl(), {"training.framework": framework, "cluster.gpu.memory": "1 GB"}))
        assert ("activations, KV cache" in report) == is_named


def test_classes_of_replica_keep_the_slowest_and_about_all_the_tokens():
    draw = Random(0).lognormvariate
    hands = [tuple(round(draw(7, 0.8)) for _ in range(32)) for _ in range(128)]
    kept, class_of = classes_of(hands, 4)
    assert len(kept) == 4 and max(hands, key=max) in kept and max(hands, key=sum) in kept
    assert sum(sum(kept[n]) for n in class_of) == pytest.approx(sum(map(sum, hands)), rel=0.05)


@pytest.mark.parametrize(
    "overrides",
    [
        {"parallel.tp": 2, "post_training.generation.tp": 4, "steps": 2},
        {"parallel.pp": 2, "post_training.generation.gpus": 8, "post_training.staleness": 2},
        {"parallel.ep": 4, "faults": [{"kind": "straggler", "rank": 11, "slowdown": 2}]},
    ],
)
def test_folding_and_the_choice_of_replay_change_nothing(overrides):
    pytest.importorskip("numba")
    scenario = rl(16, 32, model=MOE, update_batch=16) | {
        "cluster": {"preset": "dgx-h100", "gpus": 16}
    }
    setup = prepare(scenario, overrides)
    plain, folded = on_simpy(setup, False, False), simulate(setup, engine="compiled")
    assert_same_on_every_rank(folded, plain)
    assert summary_of(folded)["phases_s"] == summary_of(plain)["phases_s"]


def test_the_manual_states_the_tail_that_is_assumed():
    page = Path(__file__).parents[2] / "docs" / "post-training.md"
    assert f"sigma {TAIL_SIGMA:g}," in page.read_text(encoding="utf-8")
