"""What newcomers write: it is read as they meant it, or the message leads to what they meant."""

import json
import subprocess
import sys

import pytest
from helpers import LLAMA, MOE, SEQ_LEN, ideal, profiled, refusal, step_s, summary

import simulator
from simulator.actions import B, F
from simulator.ops import collective, compute

TWO_STAGES = ideal(profiled(2), 2, pp=2)
CLUSTER = {"preset": "ideal", "gpus": 2}


@pytest.mark.parametrize(
    ("key", "value", "fix"),
    [
        ("parallel.tensor_parallel", 2, "parallel.tp?"),
        ("parallel.pipeline_model_parallel_size", 2, "parallel.pp?"),
        ("parallel.fsdp", 8, "parallel.zero?"),
        ("batch.global_batch_size", 8, "batch.global?"),
        ("cluster.nodes", 2, "cluster.gpus: the nodes times"),
        ("cluster.preset", "h100", "dgx-h100?"),
        ("parallel.schedule", "ScheduleGPipe", "gpipe?"),
        ("model", "acme/Unheard-Of-9B", "config.json"),
        ("cluster.gpu.memory", 80, "80GiB"),
        ("parallel.bucket_size", 25, "25MB"),
        ("cluster.nic_bandwidth", 400, "400Gb/s"),
        ("batch.seq_len", "8k", "plain digits"),
        ("training.overlap", False, "its keys are dp, weights, tp"),
    ],
)
def test_the_fix_leads_to_what_was_meant(key, value, fix):
    assert fix in refusal(ideal(LLAMA), {key: value}).fix


@pytest.mark.parametrize("nothing", ["none", False])
def test_none_is_an_empty_list(nothing):
    keys = ("training.offload", "faults", "cluster.fabric.oversubscription")
    assert summary(ideal(LLAMA), dict.fromkeys(keys, nothing)) == summary(ideal(LLAMA))


def test_a_comment_in_another_style_is_told_ours(tmp_path):
    (tmp_path / "job.yaml").write_text('// mine\n{\n"model": "gpt2"\n}')
    assert "with #" in refusal(tmp_path / "job.yaml").fix


def test_json_escapes_beyond_16_bits_are_one_character(tmp_path):
    (tmp_path / "job.json").write_text(json.dumps(TWO_STAGES | {"name": "🚀"}))
    assert summary(tmp_path / "job.json")["name"] == "🚀"


def test_a_scenarios_text_is_not_its_name():
    assert "mapping" in refusal("model: gpt2\ncluster: ideal").fix


@pytest.mark.parametrize(
    ("model", "words"),
    [
        (LLAMA | {"dense_layers": 1}, "no effect without model.experts"),
        (LLAMA | {"full_attention_layers": [1]}, "no effect without model.sliding_window"),
        (MOE | {"dense_layers": [2]}, "there is no layer 2"),
    ],
)
def test_lists_of_layers_that_do_nothing_get_a_warning(model, words):
    (warning,) = summary(ideal(model))["warnings"]
    assert words in warning


def test_times_beyond_the_clock_are_refused():
    assert refusal(ideal(profiled(4, forward=1e9), 1, 8)).key == "model.profile"
    with pytest.raises(simulator.ScenarioError, match="a bare number is in seconds"):
        simulator.replay([[compute(1e12)]], CLUSTER)


@pytest.mark.parametrize(
    "text",
    [
        "rank 0,0F0,0B0\nrank 1,1F0,1B0\n",
        ",0,1\n0,0F0,0B0\n1,1F0,1B0\n",
        "0F0 0B0\n1F0 1B0\n",
        "```\n0F0,0B0\n# the last stage\n1F0,1B0\n```\n",
    ],
)
def test_schedule_files_as_people_write_them(tmp_path, text):
    (tmp_path / "order.csv").write_text(text)
    assert step_s(TWO_STAGES, {"parallel.schedule": tmp_path / "order.csv"}) == step_s(TWO_STAGES)


def test_a_row_labelled_with_another_rank_is_refused(tmp_path):
    (tmp_path / "order.csv").write_text("rank 1,1F0,1B0\nrank 0,0F0,0B0\n")
    assert "rank 1" in refusal(TWO_STAGES, {"parallel.schedule": tmp_path / "order.csv"}).cause


@pytest.mark.parametrize(
    "orders", [{1: [F(1, 0), B(1, 0)], 0: [F(0, 0), B(0, 0)]}, ["0F0 0B0", "1F0,1B0"]]
)
def test_a_schedule_function_may_return_a_mapping_or_text(orders):
    assert step_s(TWO_STAGES, {"parallel.schedule": lambda *_: orders}) == step_s(TWO_STAGES)


def test_a_flat_list_of_actions_is_told_to_give_one_a_rank():
    problem = refusal(TWO_STAGES, {"parallel.schedule": lambda *_: [F(0, 0), B(0, 0)]})
    assert "a rank's list" in problem.cause


def test_programs_may_come_from_a_generator():
    result = simulator.replay(([compute("1s")] for _ in range(2)), CLUSTER)
    assert result.summary()["gpus"] == 2


def test_a_group_listed_in_two_orders_is_named():
    programs = [[collective("all_reduce", 8, ranks)] for ranks in ([0, 1], [1, 0])]
    with pytest.raises(simulator.ScenarioError, match="same order"):
        simulator.replay(programs, CLUSTER)


@pytest.mark.parametrize(
    ("scenario", "key"),
    [
        (ideal({"preset": "mixtral-8x7b", "layers": 1, "ffn_hidden": 64}), "model.ffn_hidden"),
        (ideal(MOE | {"routing": {"groups": 4}}), "model.routing.groups"),
        (ideal(LLAMA) | {"calibration": {"gemm": 2}}, "calibration.gemm"),
        (ideal(LLAMA, 1, 32 * SEQ_LEN), "batch.global"),
    ],
)
def test_a_key_that_cannot_mean_what_it_seems_to_draws_a_warning(scenario, key):
    (warning,) = summary(scenario)["warnings"]
    assert key in warning


def test_a_bare_graph_is_a_cluster():
    graph = simulator.topology({"preset": "dgx-h100", "gpus": 2})
    bare, keyed = (summary(ideal(LLAMA, 2) | {"cluster": c}) for c in (graph, {"graph": graph}))
    assert bare == keyed


def test_a_module_that_hides_one_of_ours_is_named(tmp_path):
    (tmp_path / "schedules.py").touch()
    command = [sys.executable, "-c", "import simulator; simulator.run"]
    errors = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True).stderr
    assert "schedules.py hides" in errors
