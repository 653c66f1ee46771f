"""Uneven loads of experts, against sampling and closed forms."""

import numpy as np
import pytest
from helpers import MOE, exactly, ideal, summary

import simulator
from schedules.build.loads import spread_load
from schedules.documents import RUN_STEPS
from simulator.scenario.resolve.setup import prepare

REAL = {
    "model": {"preset": "qwen3-30b-a3b", "layers": 2},
    "cluster": {"preset": "dgx-h100", "gpus": 16},
    "batch": {"global": 16, "seq_len": 4096},
    "parallel": {"ep": 16},
}
FORCED = {"model.routing.spread": 0}


def load(ep, spread, keys=None, **model):
    model = MOE | {"routing": {"spread": spread}} | model
    return spread_load(prepare(ideal(model, ep, ep=ep), keys).job)


@pytest.mark.parametrize(("ep", "spread"), [(2, 0.5), (4, 1), (16, 0.2), (16, 0.3)])
def test_the_busiest_and_the_worst_loads_are_those_of_sampled_experts(ep, spread):
    size = (RUN_STEPS, MOE["layers"], ep, MOE["experts"] // ep)
    drawn = np.random.default_rng(0).gamma(spread**-2, size=size).sum(axis=3)
    drawn /= drawn.mean(axis=2, keepdims=True)
    found, recomputed = load(ep, spread), load(ep, spread, {"training.recompute": "full"})
    assert found.busiest == pytest.approx(drawn.max(axis=2).mean(), rel=0.03)
    assert found.saved == pytest.approx(drawn.mean(axis=1).max(), rel=0.08)
    assert recomputed.saved == pytest.approx(drawn.max(), rel=0.12)


@pytest.mark.parametrize("top_k", [4, 8, 16])
def test_no_expert_gets_a_token_twice(top_k):
    found = load(16, 3, top_k=top_k)
    assert 1 <= found.busiest <= found.saved == 16 / top_k


def test_ranks_wait_for_the_busiest_ones_flops_and_do_no_more_work():
    scenario = ideal(MOE, 4, 4, ep=4)
    even, uneven = (summary(scenario, {"model.routing.spread": cv}) for cv in (0, 1))
    wider = summary(scenario, {"model.expert_ffn_hidden": 2 * MOE["expert_ffn_hidden"]})
    experts_s = wider["breakdown_s"]["compute"] - even["breakdown_s"]["compute"]
    waiting_s = (load(4, 1).busiest - 1) * experts_s
    assert uneven["breakdown_s"]["waiting"] == pytest.approx(waiting_s, rel=0.01)
    assert uneven["breakdown_s"]["compute"] == exactly(even["breakdown_s"]["compute"], 100)
    assert even["breakdown_s"]["waiting"] == 0
    assert uneven["peak_memory_bytes"] > even["peak_memory_bytes"]


@pytest.mark.parametrize("dispatcher", ["all-to-all", "deepep"])
def test_a_real_job_is_assumed_uneven_and_folds_as_the_balanced_one_does(dispatcher):
    keys = {"training.dispatcher": dispatcher, "training.recompute": "full"}
    usual, forced = summary(REAL, keys), summary(REAL, keys | FORCED)
    assert usual["step_time_s"] > forced["step_time_s"]
    assert usual["breakdown_s"]["ep"] > forced["breakdown_s"]["ep"]
    assert usual["sent_bytes"] == pytest.approx(forced["sent_bytes"])
    assert usual["hfu"] / usual["mfu"] == pytest.approx(forced["hfu"] / forced["mfu"])
    assert usual["simulated_ranks"] == forced["simulated_ranks"]
    assert "Routing is assumed to be uneven" in " ".join(usual["explanation"])
    assert "Routing is taken to be balanced" in " ".join(forced["explanation"])


def test_a_summary_from_before_that_default_keeps_its_even_loads():
    stored = summary(REAL)
    assert summary(stored) == stored
    del stored["release"]
    assert summary(stored)["step_time_s"] == summary(REAL, FORCED)["step_time_s"]


@pytest.mark.parametrize("keys", [{}, FORCED])
def test_a_launch_forces_balance_only_if_its_scenario_does(keys):
    launch = simulator.export(REAL, keys, to="megatron")
    assert ("--moe-router-force-load-balancing" in launch["text"]) == bool(keys)
    assert launch["unsaid"] == []
