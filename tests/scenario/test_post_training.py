"""The `post_training` keys: what is refused, what has no effect, and what is stored."""

import pytest
from helpers import LLAMA, ideal, profiled, refusal

from simulator.scenario.read.source import load
from simulator.scenario.resolve.setup import prepare
from simulator.scenario.resolve.spelled_out import resolved_scenario
from simulator.studies.plan.space import space_of

JOB = ideal(LLAMA, 8, 6)


@pytest.mark.parametrize(
    ("keys", "key", "words"),
    [
        ({"method": None, "prompt_len": 5}, "method", "is missing"),
        ({"prompt_len": 128}, "prompt_len", "no room"),
        ({"responses": {"mean": 65}}, "responses.mean", "over the 64 tokens"),
        ({"responses": {"mean": 5, "sigma": 1}}, "responses", "a mean and other lengths"),
        ({"responses": {"median": 5}}, "responses", "no sigma"),
        ({"samples_per_prompt": 5}, "samples_per_prompt", "does not divide"),
        ({"update_batch": 32}, "update_batch", "use 16 or 24"),
        ({"update_batch": 12}, "update_batch", "dp × micro = 8 × 1"),
        ({"generation": {"gpus": 8}}, "generation.gpus", "leaves none"),
        ({"generation": {"gpus": 2, "tp": 4}}, "generation.tp", "the 2 GPUs"),
        ({"generation": {"gpus": 6, "tp": 3}}, "generation.tp", "8 attention heads"),
        ({"generation": {"ep": 2}}, "generation.ep", "no experts"),
        ({"generation": {"engine": "transformers", "tp": 2}}, "generation.tp", "a whole model"),
        ({"method": "distillation"}, "teacher", "is missing"),
        ({"method": "distillation", "teacher": "llama3.1-8b"}, "teacher", "vocabulary"),
        ({"method": "distillation", "teacher": "lama"}, "teacher", "neither a preset"),
        ({"method": "distillation", "teacher": profiled(2)}, "teacher", "a profile"),
    ],
)
def test_what_cannot_run_is_refused_by_its_key(keys, key, words):
    problem = refusal(JOB | {"post_training": {"method": "grpo"} | keys})
    assert problem.key == f"post_training.{key}"
    assert words in str(problem)


@pytest.mark.parametrize(
    ("framework", "share", "words"),
    [("trl", None, "0.3, which is TRL's default,"), ("megatron", 0.2, "0.2 gives vLLM 17.0 GB")],
)
def test_a_share_of_memory_that_cannot_hold_the_generators_weights_is_refused(
    framework, share, words
):
    """Qwen3 14B has 29.5 GB of weights, which is 35% of an H100."""
    scenario = {
        "model": "qwen3-14b",
        "cluster": {"preset": "dgx-h100", "gpus": 2},
        "batch": {"global": 2, "seq_len": 64},
        "training": {"framework": framework},
        "post_training": {"method": "grpo", "generation": {"memory_fraction": share}},
    }
    problem = refusal(scenario)
    assert problem.key == "post_training.generation.memory_fraction"
    assert words in problem.cause
    offered = float(problem.fix.split()[5].rstrip(","))
    assert 0.35 < offered < 0.4
    for change in ({"memory_fraction": offered}, {"memory_fraction": share, "tp": 2}):
        prepare(scenario | {"post_training": {"method": "grpo", "generation": change}})
    space = space_of(load(scenario))  # a plan may still choose the tp that makes room
    assert [bool(space.job({"post_training.generation.tp": tp})) for tp in (1, 2)] == [False, True]


def test_a_teacher_must_fit_the_students_layout():
    keys = {"post_training.method": "distillation"}
    narrow = keys | {"post_training.teacher": LLAMA | {"heads": 2, "kv_heads": 2}}
    assert "for the teacher" in refusal(ideal(LLAMA, 4, tp=4), narrow).cause
    shallow = keys | {"post_training.teacher": LLAMA | {"layers": 1}}
    assert "2 stages" in refusal(ideal(LLAMA, 2, 2, pp=2), shallow).cause


@pytest.mark.parametrize(
    ("method", "key", "value"),
    [
        ("dpo", "generation", {"gpus": 4}),
        ("dpo", "update_batch", 8),
        ("dpo", "prompt_len", 8),
        ("dpo", "teacher", LLAMA),
        ("grpo", "staleness", 1),
    ],
)
def test_a_key_that_the_method_does_not_use_draws_a_warning(method, key, value):
    setup = prepare(JOB | {"post_training": {"method": method, key: value}})
    assert [(w.key, w.kind) for w in setup.warnings] == [(f"post_training.{key}", "idle")]
    assert setup.job == prepare(JOB | {"post_training": method}).job or key == "prompt_len"


def test_the_trainer_has_the_gpus_that_the_generator_leaves():
    setup = prepare(JOB, {"post_training.method": "ppo", "post_training.generation.gpus": 2})
    assert (setup.job.mesh.dp, len(setup.gpus)) == (6, 8)


@pytest.mark.parametrize(
    "keys",
    [
        {"method": "dpo", "responses": [10, 50]},
        {"method": "distillation", "teacher": LLAMA | {"layers": 3}},
        {"method": "ppo", "responses": {"mean": 20}, "generation": {"gpus": 4}, "staleness": 1},
    ],
)
def test_the_stored_scenario_describes_the_same_job(keys):
    setup = prepare(JOB | {"post_training": keys})
    again = prepare(resolved_scenario(setup))
    assert (again.job, again.warnings) == (setup.job, [])
