"""DPO and distillation on ideal GPUs, against closed forms."""

import pytest
from helpers import LLAMA, MOE, MS, SEQ_LEN, exactly, ideal, profiled, summary

from schedules.build.layers import ModelLayers
from schedules.parts import weights_of
from schedules.post_training.scorers import critic_job
from simulator.scenario.resolve.setup import prepare

DPO = {"post_training.method": "dpo"}
TEACHER = LLAMA | {"layers": 5, "hidden": 512}


def distilling(teacher):
    return {"post_training": {"method": "distillation", "teacher": teacher}}


def weight_bytes(figures):
    return figures["memory_bytes"]["parameters"]


def test_dpo_trains_on_twice_the_sequences_and_adds_a_forward():
    plain, dpo = summary(ideal(LLAMA, 2, 3, micro=2)), summary(ideal(LLAMA, 2, 3), DPO)
    step_s = plain["step_time_s"]
    assert dpo["phases_s"] == {"reference": exactly(step_s / 3, 99), "update": exactly(step_s, 99)}
    assert dpo["tokens_per_s"] * dpo["step_time_s"] == pytest.approx(2 * 6 * SEQ_LEN)
    assert dpo["mfu"] == pytest.approx(1, abs=1e-3)


def test_precomputed_log_probs_leave_plain_training():
    plain = summary(ideal(LLAMA, 2, 3, micro=2))
    dpo = summary(ideal(LLAMA, 2, 3), DPO | {"post_training.reference": False})
    for figure in "step_time_s", "peak_memory_bytes", "mfu":
        assert dpo[figure] == plain[figure]


@pytest.mark.parametrize(("zero", "shards"), [(0, 1), (1, 1), (2, 1), (3, 4)])
def test_a_reference_is_sharded_only_where_the_weights_are(zero, shards):
    found = summary(ideal(LLAMA, 4, zero=zero), DPO)
    assert weight_bytes(found) == 2 * (2 * found["parameters"]) / shards


@pytest.mark.parametrize("base", ["bf16", "nf4"])
def test_under_lora_the_reference_adds_time_and_no_weights(base):
    scenario = ideal(LLAMA, training={"lora": {"base": base}})
    found, forward_s = summary(scenario, DPO), summary(ideal(LLAMA, micro=2))["step_time_s"] / 3
    assert weight_bytes(found) == weight_bytes(summary(scenario))
    assert found["phases_s"]["reference"] == exactly(forward_s, 50)


@pytest.mark.parametrize("schedule", ["gpipe", "1f1b"])
def test_a_teacher_goes_through_the_pipeline_before_the_student(schedule):
    found = summary(ideal(profiled(4), 4, 6, pp=4, schedule=schedule), distilling(profiled(8)))
    # Its last stage ends after 6 + 3 turns of 2 ms. The student's first forwards hide behind that.
    assert found["step_time_s"] == exactly(((6 + 3) * 2 + 6 * 3 + 3 * 2) * MS)


def test_a_teacher_adds_its_forward_its_weights_and_its_logits():
    student, teacher = (summary(ideal(model, 1, 2)) for model in (LLAMA, TEACHER))
    found = summary(ideal(LLAMA, 1, 2), distilling(TEACHER))
    assert found["phases_s"]["teacher"] == exactly(teacher["step_time_s"] / 3, 99)
    assert found["phases_s"]["update"] == exactly(student["step_time_s"], 99)
    assert weight_bytes(found) == 2 * (student["parameters"] + teacher["parameters"])
    assert found["mfu"] == pytest.approx(1, abs=1e-3)


def test_the_loss_holds_the_logits_of_both_models():
    wide = LLAMA | {"vocab": 65536}
    one, both = (summary(ideal(wide), keys) for keys in ({}, distilling(wide)))
    held = both["peak_memory_bytes"] - one["peak_memory_bytes"] - 2 * one["parameters"]
    assert held == pytest.approx(4 * SEQ_LEN * 65536, rel=0.01)


def test_a_dense_teacher_serves_a_student_with_experts():
    found = summary(ideal(MOE, 4, ep=4), distilling(TEACHER))
    assert found["phases_s"]["teacher"] == exactly(summary(ideal(TEACHER))["step_time_s"] / 3, 99)


def test_responses_follow_their_prompt_and_padding_is_not_counted():
    keys = DPO | {"post_training.prompt_len": 20, "post_training.responses": [44]}
    found, full = summary(ideal(LLAMA), keys), summary(ideal(LLAMA), DPO | {"batch.seq_len": 64})
    assert found["step_time_s"] == full["step_time_s"]
    assert found["tokens_per_s"] == pytest.approx(full["tokens_per_s"])


def test_a_critic_has_one_output_in_place_of_the_vocabulary():
    def elements(job):
        layers = ModelLayers(job).stage(range(2), True, True)
        return sum(w.elements * n for w, n in weights_of(x for _, x in layers).items())

    job = prepare(ideal(LLAMA)).job
    assert elements(job) - elements(critic_job(job)) == LLAMA["hidden"] * (LLAMA["vocab"] - 1)
