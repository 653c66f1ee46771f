"""torchtitan's TOML, command lines and recipes. Its saved JSON is tested with the export."""

import json
import tomllib

import pytest

from simulator.errors import ScenarioError
from simulator.importers.draft import leaves
from simulator.importers.torchtitan.job import import_torchtitan

TOML = """
[model]
name = "llama3"
flavor = "8B"
[training]
local_batch_size = 4
seq_len = 4096
[activation_checkpoint]
mode = "full"
"""
RECIPE = """
from torchtitan_recipes.models.llama3 import llama3_8b

LENGTH = 4 * 1024

def mine():
    config = llama3_8b(seq_len=LENGTH)
    config.parallelism.tensor_parallel_degree = 2
    {}
    return config
"""


def read(text, **variables):
    imported = import_torchtitan(text, "any name", {"cluster.gpus": 16}, variables)
    return dict(leaves(imported.scenario, "")), imported


def launched(flags):
    script = f"cat > a.toml <<'END'{TOML}END\n"
    script += f"torchrun --nproc_per_node 8 -m torchtitan.train --job.config_file a.toml {flags}"
    return read(script)


def test_toml_and_its_json_are_the_same_job():
    keys, imported = read(TOML)
    assert (keys["model.preset"], keys["batch.global"], keys["parallel.zero"]) == (
        "llama3.1-8b", 64, 3,
    )  # fmt: skip
    assert not (imported.gaps or imported.not_modelled or imported.problems)
    assert read(json.dumps(tomllib.loads(TOML)))[0] == keys == launched("")[0]


def test_absent_keys_take_torchtitans_defaults():
    keys, _ = read('[model]\nflavor = "8B"')
    assert (keys["batch.micro"], keys["batch.seq_len"]) == (8, 2048)
    assert (keys["training.recompute"], keys["training.recompute_layers"]) == ("full", 16)


def test_the_world_size_is_a_gap_unless_it_is_given():
    assert import_torchtitan(TOML, "a").gaps.keys() == {"cluster.gpus", "batch.global"}
    script = f"cat > a.toml <<'END'{TOML}END\nNGPU=4 CONFIG_FILE=a.toml ./run_train.sh"
    assert import_torchtitan(script, "a").scenario["cluster"]["gpus"] == 4


@pytest.mark.parametrize(
    ("flags", "key", "value"),
    [
        ("--training.seq-len=512", "batch.seq_len", 512),
        ("--training.tensor_parallel_degree 2", "parallel.tp", 2),  # as it was named in 2024
        ("--compile.enable", "training.compile", True),
        ("--compile.enable --compile.no-enable", "training.compile", None),
        ("--parallelism.fsdp_reshard_after_forward never", "parallel.zero", 2),
        ("--parallelism.data_parallel_replicate_degree 2", "parallel.shard_group", 8),
        ("--parallelism.data_parallel_replicate_degree 16", "parallel.zero", 0),
        ("--parallelism.tensor_parallel_degree 16", "training.precision", "fp32"),
        ("--parallelism.context_parallel_degree 2", "parallel.cp_style", "all-gather"),
        ("--parallelism.pipeline_parallel_degree 4", "parallel.layer_split", [8, 9, 8, 7]),
        ("--model.converters quantize.linear.float8", "training.precision", "fp8"),
        ("--training.dtype bfloat16", "training.master_dtype", "none"),
    ],
)
def test_flags_override_the_file(flags, key, value):
    assert launched(flags)[0].get(key) == value


@pytest.mark.parametrize(
    ("flags", "key"),
    [
        ("--model.flavor 9B", "model.preset"),
        ("--training.seq_len $LENGTH", "batch.seq_len"),
        ("--activation_checkpoint.mode memory_budget", "training.recompute"),
        ("--job.config_file elsewhere.toml", "parallel.tp"),
    ],
)
def test_what_is_unknown_is_a_gap(flags, key):
    assert key in launched(flags)[1].gaps


@pytest.mark.parametrize(
    "flags",
    ["--debug.deterministic", "--fault_tolerance.enable", "--optimizer.implementation foreach"],
)
def test_what_is_not_simulated_is_warned_of(flags):
    assert len(launched(flags)[1].not_modelled) == 1


def test_a_recipe_is_read_alone_or_through_its_launch(tmp_path):
    keys, imported = read(RECIPE.format(""))
    assert (keys["batch.seq_len"], keys["batch.global"], keys["parallel.tp"]) == (4096, 8, 2)
    assert not (imported.gaps or imported.not_modelled or imported.problems)
    (tmp_path / "own.py").write_text(RECIPE.format(""))
    command = (
        "torchrun --nnodes 2 --nproc_per_node 8 -m torchtitan.train --module own --config mine"
    )
    scenario = import_torchtitan(command, str(tmp_path / "run")).scenario
    assert scenario | {"name": "any name"} == imported.scenario


@pytest.mark.parametrize(
    "line",
    [
        "if big(): config.model.max_context_length = 8",
        "change(config)",
        "other = change(config)",
        "config.model = elsewhere()",
        "config.model_spec = model_registry('70B')",  # as 0.3 named its model
    ],
)
def test_a_recipe_that_is_not_followed_is_refused_with_the_way_to_resolve_it(line):
    with pytest.raises(ScenarioError, match="--print-config"):
        read(RECIPE.format(line))


@pytest.mark.parametrize(
    ("line", "key"),
    [
        ("config.model.max_context_length = open('x', 'w')", "batch.seq_len"),
        ("config.training = elsewhere()", "batch.micro"),
        ("config.precision = elsewhere()", "training.precision"),
        ("config.model.vocab_size = 1000", "model.preset"),
        ("config.activation_remat = elsewhere()", "training.recompute"),
    ],
)
def test_a_value_that_is_not_followed_is_a_gap(line, key):
    assert key in read(RECIPE.format(line))[1].gaps


def test_forced_balance_is_read():
    assert "model.routing.spread" not in read(TOML)[0]
    assert read(f"{TOML}\n[debug]\nmoe_force_load_balance = true")[0]["model.routing.spread"] == 0


def test_each_form_names_its_release():
    assert read(TOML)[0]["training.framework"] == "torchtitan-0.2"
    assert read(RECIPE.format(""))[0]["training.framework"] == "torchtitan"


def test_an_unset_variable_is_to_be_given():
    assert any("--var" in each for each in launched("--training.seq_len $LENGTH")[1].unresolved)


@pytest.mark.parametrize(
    "text",
    [
        "",
        "ls",
        "{}",
        '{"training": ',
        "[model]\nname =",
        TOML.replace("4096", "-1"),
        RECIPE + "(",
        '{"__class__": "Trainer.Config", "a": 1, "a.b": 2}',
        '{"__class__": "FluxTrainer.Config"}',
    ],
)
def test_bad_input_is_refused(text):
    with pytest.raises(ScenarioError):
        read(text)
