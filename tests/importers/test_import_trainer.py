"""`import trainer`. Batches are worked out by hand, as each trainer's source does it."""

import json

import pytest

import simulator
from simulator import ScenarioError
from simulator.importers.draft import leaves
from simulator.importers.registry import import_launch

QWEN = "model_name_or_path: Qwen/Qwen3-0.6B\n"
BATCH = "per_device_train_batch_size: 2\ngradient_accumulation_steps: 3\n"
TRL = f"{QWEN}{BATCH}dataset_num_proc: 4\n"
AXOLOTL = "base_model: Qwen/Qwen3-0.6B\nsequence_len: 1024\nmicro_batch_size: 2\n"
FACTORY = f"{QWEN}{BATCH}template: qwen3\nbf16: true\n"
GRPO = f"{TRL}num_generations: 4\nmax_prompt_length: 100\nmax_completion_length: 28\n"
FSDP = "distributed_type: FSDP\nnum_processes: 16\nnum_machines: 2\nfsdp_config:\n"
ZERO = {
    "train_batch_size": "auto",
    "bf16": {"enabled": "auto"},
    "zero_optimization": {
        "stage": 2,
        "reduce_bucket_size": "auto",
        "offload_optimizer": {"device": "cpu"},
    },
}
ALL = ["q", "k", "v", "out", "mlp"]


@pytest.fixture
def imported(tmp_path):
    def read(*texts, gpus=4, **overrides):
        paths = [tmp_path / f"{number}.yaml" for number in range(len(texts))]
        for path, text in zip(paths, texts):
            path.write_text(text)
        is_launched = any("num_processes" in text for text in texts)
        given = {} if is_launched or not gpus else {"cluster.gpus": gpus}
        return simulator.import_trainer(paths, given | overrides)

    return read


def keys_of(found):
    """An import's values by the last part of their keys."""
    return {key.rpartition(".")[2]: value for key, value in leaves(found.scenario, "")}


@pytest.mark.parametrize(
    ("texts", "expected"),
    [
        (
            [f"{QWEN}block_size: 256\nbf16: true\noptim: adamw_bnb_8bit"],
            {"micro": 8, "global": 32, "seq_len": 256, "framework": "transformers", "zero": 0}
            | {"recompute": "none", "optimizer": "adam8bit"},
        ),
        (
            [TRL],
            {"global": 24, "seq_len": 1024, "framework": "trl", "recompute": "full"}
            | {"precision": "bf16", "master_dtype": "fp32", "method": None},
        ),
        ([f"{TRL}dtype: bfloat16\ngradient_checkpointing: no"], {"master_dtype": "none"}),
        ([f"{TRL}use_peft: true"], {"rank": 16, "targets": ["q", "v"], "base": "fp32"}),
        ([f"{TRL}lora_r: 4"], {"rank": None}),
        (
            [f"{TRL}use_peft: true\nload_in_4bit: true\nlora_target_modules: all-linear"],
            {"targets": ALL, "base": "nf4"},
        ),
        ([f"{TRL}beta: 0.1"], {"method": "dpo", "micro": 2, "global": 24, "reference": None}),
        ([f"{TRL}precompute_ref_log_probs: true"], {"method": "dpo", "reference": False}),
        (
            [GRPO],
            {"method": "grpo", "global": 24, "update_batch": None, "samples_per_prompt": 4}
            | {"seq_len": 128, "prompt_len": 100, "reference": False, "engine": "transformers"},
        ),
        (
            [f"{GRPO}steps_per_generation: 6\nbeta: 0.04\nuse_vllm: true"],
            {"global": 48, "update_batch": 24, "reference": True, "memory_fraction": 0.3},
        ),
        ([f"{GRPO}use_vllm: true\nvllm_enable_sleep_mode: true"], {"sleeps": True}),
        ([f"{GRPO}generation_batch_size: 96"], {"global": 96, "update_batch": 24}),
        (
            [f"{TRL}teacher_model_name_or_path: Qwen/Qwen3-8B\nlmbda: 0\nmax_length: 256"],
            {"method": "distillation", "teacher": "Qwen/Qwen3-8B", "engine": None, "seq_len": 256},
        ),
        (
            [f"{AXOLOTL}batch_size: 8\nadapter: qlora\nlora_r: 4\nlora_target_linear: true"],
            {"global": 32, "precision": "bf16", "base": "nf4", "targets": ALL, "recompute": "none"},
        ),
        (
            [f"{AXOLOTL}fsdp_config: {{reshard_after_forward: false}}\ncontext_parallel_size: 2"],
            {"zero": 2, "cp": 2, "global": 4},
        ),
        (
            [f"{AXOLOTL}plugins: [a.LigerPlugin, b.CutCrossEntropyPlugin]\nliger_rope: true"],
            {"loss": "fused-linear", "fusions": ["rotary"]},
        ),
        (
            [FACTORY],
            {"seq_len": 2048, "rank": 8, "targets": ALL, "base": "bf16", "recompute": "full"},
        ),
        (
            [f"{AXOLOTL}rl: dpo"],
            {"method": "dpo", "framework": "trl", "master_dtype": "none", "recompute": "none"},
        ),
        ([f"{FACTORY}finetuning_type: full"], {"rank": None, "master_dtype": "fp32"}),
        ([f"{FACTORY}finetuning_type: full\npure_bf16: true"], {"master_dtype": "none"}),
        ([f"{FACTORY}stage: dpo\npref_loss: simpo"], {"method": "dpo", "reference": False}),
        (
            [TRL, f"{FSDP}  fsdp_sharding_strategy: HYBRID_SHARD"],
            {"gpus": 16, "global": 96, "zero": 3, "shard_group": 8},
        ),
        (
            [f"{FSDP}  fsdp_version: 2\n  fsdp_offload_params: true", TRL],
            {"zero": 3, "offload": ["optimizer", "parameters"]},
        ),
        (
            [
                TRL,
                f"{FSDP}  fsdp_version: 2\nparallelism_config:\n  parallelism_config_tp_size: 2\n"
                "  parallelism_config_dp_replicate_size: 2\n  parallelism_config_dp_shard_size: 4",
            ],
            {"tp": 2, "shard_group": 4, "global": 48},
        ),
        (
            [
                TRL,
                "distributed_type: DEEPSPEED\nnum_processes: 2\ndeepspeed_config: {zero_stage: 3}",
            ],
            {"zero": 3, "sharding": "deepspeed", "global": 12},
        ),
        ([f"{TRL}fsdp: shard_grad_op auto_wrap"], {"zero": 2}),
        (
            [TRL, json.dumps(ZERO)],
            {"zero": 2, "offload": ["optimizer"], "bucket_size": 2 * 1024**2},
        ),
        ([f"{TRL}deepspeed: {json.dumps(ZERO)}"], {"zero": 2, "offload": ["optimizer"]}),
        (
            [TRL, '{"peft_type": "LORA", "r": 64, "target_modules": ["o_proj", "k_proj"]}'],
            {"rank": 64, "targets": ["k", "out"]},
        ),
    ],
)
def test_a_config_gives_its_job(imported, texts, expected):
    found = imported(*texts)
    assert (found.gaps, found.problems, found.not_modelled) == ({}, [], [])
    assert {key: keys_of(found).get(key) for key in expected} == expected


def test_a_vllm_servers_gpus_are_added_and_take_no_batch(imported):
    texts = (
        f"{GRPO}use_vllm: true\nvllm_mode: server",
        "distributed_type: MULTI_GPU\nnum_processes: 6",
    )
    assert "post_training.generation.gpus" in imported(*texts).gaps
    scenario = imported(*texts, **{"post_training.generation.gpus": 2}).scenario
    assert (scenario["cluster"]["gpus"], scenario["batch"]["global"]) == (8, 2 * 3 * 6)


def test_a_key_of_the_model_changes_the_configs_model(imported):
    found = imported(TRL, json.dumps(ZERO), **{"model.layers": 2})
    assert found.scenario["model"] == {"preset": "Qwen/Qwen3-0.6B", "layers": 2}


def test_the_frozen_weights_comment_names_the_setting_that_chose_their_type(tmp_path):
    (path := tmp_path / "job.yaml").write_text(f"{TRL}use_peft: true\ndtype: bfloat16\n")
    found = simulator.import_trainer(path)
    assert (keys_of(found)["base"], found.comments["training.lora.base"]) == ("bf16", "dtype")


def test_the_user_names_trls_trainer(tmp_path):
    (path := tmp_path / "job.yaml").write_text(QWEN)
    assert keys_of(simulator.import_trainer(path, trainer="dpo"))["method"] == "dpo"


def test_ppos_batches(imported):
    trl = imported(f"{TRL}num_mini_batches: 3", **{"batch.seq_len": 153})
    expected = {"method": "ppo", "global": 24, "update_batch": 8, "prompt_len": 100}
    assert keys_of(trl).items() >= expected.items()
    assert any("num_ppo_epochs: 4" in each for each in trl.not_modelled)
    factory = keys_of(imported(f"{FACTORY}stage: ppo\nppo_buffer_size: 2"))
    assert (factory["global"], factory["update_batch"], factory["seq_len"]) == (48, 24, 3072)


@pytest.mark.parametrize(("packing", "expected"), [("true", "packed"), ("false", "padded")])
def test_documents_are_packed_or_padded_as_the_config_says(imported, packing, expected):
    found = imported(f"{TRL}packing: {packing}", **{"batch.documents.median": 200})
    assert keys_of(found)["packing"] == expected


def test_named_files_are_found_from_the_configs_folder(imported, tmp_path):
    (tmp_path / "ds.json").write_text(json.dumps(ZERO))
    (tmp_path / "saved").mkdir()
    (tmp_path / "saved/adapter_config.json").write_text('{"peft_type": "LORA", "r": 2}')
    found = keys_of(imported(f"{FACTORY}deepspeed: configs/ds.json\nadapter_name_or_path: saved"))
    assert (found["zero"], found["rank"]) == (2, 2)


def test_an_import_runs_as_the_job_typed_by_hand(imported):
    typed = {
        "model": "qwen3-0.6b",
        "cluster": {"preset": "dgx-h100", "gpus": 4},
        "batch": {"global": 8, "micro": 2, "seq_len": 1024},
        "training": {"framework": "transformers"},
    }
    ours, theirs = (simulator.run(each).summary() for each in (imported(AXOLOTL).scenario, typed))
    assert ours["step_time_s"] == theirs["step_time_s"]


@pytest.mark.parametrize(
    ("texts", "key"),
    [
        ([f"{FACTORY}deepspeed: ds_z3.json"], "parallel.zero"),
        ([TRL.replace("Qwen/Qwen3-0.6B", "someone/Qwen3-0.6B")], "model"),
        ([f"{TRL}max_length: null"], "batch.seq_len"),
        ([f"{TRL}optim: adafactor"], "training.optimizer"),
        ([f"{FACTORY}use_galore: true"], "training.optimizer"),
        ([f"{FACTORY}quantization_bit: 8"], "training.lora.base"),
        ([f"{FACTORY}lora_target: in_proj"], "training.lora.targets"),
        ([f"{FACTORY}lora_target: layers.3.q_proj"], "training.lora.targets"),
        ([f"{TRL}num_generations: 4"], "post_training.prompt_len"),
        ([f"{QWEN}block_size: 256"], "training.precision"),
        ([TRL, json.dumps(ZERO | {"gradient_accumulation_steps": 5})], "batch.global"),
        ([f"{FSDP}  fsdp_version: 2"], "batch.micro"),
    ],
)
def test_what_the_files_do_not_settle_is_a_gap(imported, texts, key):
    assert key in imported(*texts).gaps


def test_unknown_arguments_are_warned_of_and_secrets_are_not_copied(imported):
    found = imported(f"{TRL}learning_rate: 1e-5\nnew_trick: 3\nuse_dora: true\nmy_api_key: hush")
    assert found.not_modelled == ["new_trick: 3", "use_dora: true"]
    assert "learning_rate" in found.ignored and "hush" not in repr(found)


@pytest.mark.parametrize(
    ("texts", "message"),
    [
        ([f"{FACTORY}stage: kto"], "0.yaml:6: stage.*kto"),
        ([f"{FACTORY}finetuning_type: freeze"], "freeze is not simulated"),
        ([f"{AXOLOTL}unfrozen_parameters: [lm_head]"], "only some of the weights"),
        ([f"{AXOLOTL}gradient_acumulation_steps: 2"], "did you mean gradient_accumulation_steps"),
        ([f"{AXOLOTL}gradient_accumulation_steps: 0"], "0.yaml:4.*out of range"),
        ([f"{AXOLOTL}gradient_checkpointing: maybe"], "neither true nor false"),
        ([f"{TRL}fsdp: true", json.dumps(ZERO)], "both FSDP and DeepSpeed"),
        (["distributed_type: XLA"], "XLA is not simulated"),
        ([TRL, AXOLOTL], "second trainer config"),
        ([json.dumps(ZERO)], "import deepspeed"),
        (["colour: blue"], "is not a config of"),
        ([""], "is empty"),
    ],
)
def test_a_job_that_cannot_be_read_is_refused_by_cause(imported, texts, message):
    with pytest.raises(ScenarioError, match=message):
        imported(*texts)


@pytest.mark.parametrize("text", [TRL, AXOLOTL, FACTORY, FSDP])
def test_other_commands_point_here(text, tmp_path):
    (path := tmp_path / "job.yaml").write_text(text)
    with pytest.raises(ScenarioError, match="import trainer"):
        simulator.run(path)
    for kind in ("megatron", "deepspeed"):
        with pytest.raises(ScenarioError, match="import trainer"):
            import_launch(kind, text, "job.yaml")
