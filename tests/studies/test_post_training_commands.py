"""The commands around `run` answer for a post-training job, or say why they cannot."""

import pytest
from helpers import LLAMA, advice, refusal, step_s, summary

import simulator

JOB = {
    "model": LLAMA,
    "cluster": {"preset": "dgx-h100", "gpus": 4, "gpus_per_node": 2},
    "batch": {"global": 8, "seq_len": 256},
}
DPO = JOB | {"post_training": {"method": "dpo"}}
APART = JOB | {"post_training": {"method": "grpo", "generation": {"gpus": 2}, "prompt_len": 200}}


@pytest.mark.parametrize(("scenario", "to"), [(DPO, "megatron"), (APART, "deepspeed")])
def test_no_launch_pretrains_in_place_of_post_training(scenario, to):
    with pytest.raises(simulator.ScenarioError, match="would only pretrain"):
        simulator.export(scenario, to=to)


def test_deepspeeds_config_for_dpo_counts_pairs():
    launch = simulator.export(DPO, {"training.framework": "deepspeed"}, to="deepspeed")
    assert '"train_batch_size": 8,' in launch["text"]
    assert [each.partition(":")[0] for each in launch["unsaid"]] == ["post_training"]


def test_a_generators_gpus_fail_and_only_trained_models_are_saved():
    reliability = {"reliability": {"trials": 1, "failures": {"gpu_mtbf": "400d"}}}
    plain, dpo, grpo, ppo = (
        simulator.goodput(each | reliability, keys).summary()
        for each, keys in (
            (JOB, {}),
            (DPO, {}),
            (APART, {}),
            (APART, {"post_training.method": "ppo"}),
        )
    )
    assert (grpo["gpus"], grpo["job_mtbf_s"]) == (4, pytest.approx(100 * 86_400))
    assert plain["checkpoint_bytes"] == dpo["checkpoint_bytes"] == grpo["checkpoint_bytes"]
    assert 1.5 < ppo["checkpoint_bytes"] / plain["checkpoint_bytes"] < 2  # a critic has no logits


def test_a_searched_schedule_keeps_the_reference():
    keys = {"parallel.pp": 2, "parallel.virtual_stages": 1, "batch.global": 4}
    searched = summary(DPO, keys | {"parallel.schedule": "auto"})
    assert searched["phases_s"]["reference"] > 0
    assert searched["schedule_search"]["lower_bound_s"] <= searched["step_time_s"]
    assert searched["step_time_s"] <= step_s(DPO, keys)
    assert refusal(APART, keys | {"parallel.schedule": "auto"}).key == "parallel.schedule"


def test_advice_mends_a_generator_that_claims_too_much():
    key = "post_training.generation.memory_fraction"
    assert f"--set {key}=null" in advice(APART, {key: 1})[0]


def test_what_ifs_leave_staleness_alone_and_are_true():
    stale = {"post_training.staleness": 1, "post_training.generation.tp": 2}
    rows = simulator.run(APART, stale).what_if().dropna(subset="settings")
    assert "generator tp 1" in set(rows["change"])  # so small a model gains nothing from tp
    for row in rows.itertuples():
        assert "post_training.staleness" not in row.settings
        assert step_s(APART, stale | row.settings) == row.step_time_s


def test_megatron_offloads_what_its_launch_can_say():
    keys = {"model.mtp_layers": 1, "training.offload": ["activations"]}
    assert any("training.offload_layers" in each for each in summary(JOB, keys)["warnings"])
    launch = simulator.export(
        JOB, keys | {"training.offload_layers": LLAMA["layers"] - 1}, to="megatron"
    )
    assert launch["unsaid"] == launch["warnings"] == []


def test_a_stored_scenario_drops_idle_keys_at_once():
    idle = {"full_attention_layers": [1], "full_attention": {"kv_heads": 2}}
    model = {"preset": "deepseek-v3", "layers": 2, "experts": 16} | idle
    stored = summary(JOB | {"model": model})["scenario"]
    assert summary(stored)["scenario"] == stored
