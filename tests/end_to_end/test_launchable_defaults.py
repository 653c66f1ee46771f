"""A key that is left out takes a value that the framework launches, and that leaves room."""

import pytest
from helpers import summary

from simulator.scenario.resolve.setup import prepare
from simulator.studies.accuracy.run_tables import published_runs

JOB = {
    "model": "llama3.2-1b",
    "cluster": {"preset": "dgx-h100", "gpus": 8},
    "batch": {"global": 16, "seq_len": 2048},
}


@pytest.mark.parametrize(
    ("framework", "keys", "zero", "schedule"),
    [
        ("deepspeed", {}, 0, "1f1b"),
        ("deepspeed", {"parallel.pp": 2}, 1, "1f1b"),  # its bf16 optimizer is sharded
        ("deepspeed", {"parallel.pp": 2, "training.precision": "fp16"}, 0, "1f1b"),
        ("deepspeed", {"training.offload": ["optimizer", "parameters"]}, 3, "1f1b"),
        ("megatron", {"training.offload": ["optimizer"]}, 1, "1f1b"),
        ("transformers", {"parallel.cp": 2}, 3, "1f1b"),
        ("trl", {"model": "qwen3-30b-a3b", "parallel.ep": 4}, 3, "1f1b"),
        ("torchtitan", {"training.lora.rank": 8}, 3, "1f1b"),
        ("torchtitan", {"model": "deepseek-v3", "parallel.pp": 2, "model.layers": 4}, 3, "1f1b"),
        ("maxtext", {"parallel.pp": 2}, 0, "gpipe"),
        ("maxtext", {"parallel.pp": 2, "parallel.virtual_stages": 2}, 0, "looped-bfs"),
    ],
)
def test_keys_that_are_left_out_draw_no_warning(framework, keys, zero, schedule):
    setup = prepare(JOB, {"training.framework": framework, **keys})
    assert (setup.job.zero, setup.pipeline.name, setup.warnings) == (zero, schedule, [])


def test_a_stage_that_is_given_is_kept_and_warned_of():
    setup = prepare(JOB, {"training.framework": "deepspeed", "parallel.pp": 2, "parallel.zero": 0})
    assert setup.job.zero == 0
    assert [problem.key for problem in setup.warnings] == ["parallel.zero"]


def test_a_searched_schedule_leaves_room_unless_it_is_given_a_limit():
    keys = {"cluster.gpus": 2, "parallel.pp": 2, "batch.global": 4, "model.layers": 4}
    keys |= {"training.framework": "pytorch", "parallel.schedule": "auto", "model.vocab": 1024}
    keys |= {"batch.seq_len": 8192, "parallel.virtual_stages": 1}
    peak = summary(JOB, keys)["peak_memory_bytes"]
    keys["cluster.gpu.memory"] = 1.3e9 + 1.12 * peak
    assert summary(JOB, keys)["memory_verdict"] == "fits"
    assert summary(JOB, keys | {"parallel.memory_limit": peak})["memory_verdict"] != "fits"


def test_an_interleaved_run_that_filled_its_gpus_is_said_to_fit():
    (run,) = (each for each in published_runs() if each.id == "dgxc-0097")
    figures = summary(run.keys)
    assert figures["fits"]
    assert figures["peak_memory_bytes"] > 70e9


def test_the_host_holds_the_worst_steps_activations():
    job = JOB | {"training": {"framework": "pytorch", "offload": ["activations"]}}
    rare = {"batch.packing": "padded", "batch.documents.lengths": [128] * 999 + [2048]}
    assert summary(job, rare)["host_memory_bytes"] == summary(job)["host_memory_bytes"]
