"""Launches for programs around Megatron, and of models that are not plain transformers."""

import pytest

from simulator.importers.draft import leaves
from simulator.importers.megatron.launch import import_megatron
from simulator.scenario.resolve.setup import prepare

BATCH = "--seq-length 128 --max-position-embeddings 128 --micro-batch-size 1 --global-batch-size 16"
SHAPE = "--num-layers 4 --hidden-size 512 --num-attention-heads 8 --vocab-size 8192"
TORCHRUN = f"torchrun --nproc_per_node 8 pretrain_gpt.py {BATCH}"
GPT = f"{TORCHRUN} {SHAPE} --bf16"
DEEPSPEED = f"{TORCHRUN} {SHAPE} --fp16 --deepspeed"
SWIFT = "NPROC_PER_NODE=8 megatron sft --model org/own --micro_batch_size 1 --max_length 512"
SLIME = (
    "ray job submit --address=head -- python3 train_async.py --actor-num-nodes 2"
    " --actor-num-gpus-per-node 8 --tensor-model-parallel-size 2 --global-batch-size 16"
)
LLAMA = {"model": "llama3.2-1b"}


def imported(text, overrides=None):
    return import_megatron(text, "run.sh", overrides)


def has(found, expected):
    keys = dict(leaves(found.scenario, ""))
    assert {key: keys.get(key) for key in expected} == expected
    assert not found.gaps and not found.problems


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        (
            "--hybrid-override-pattern M-M-M-*-",
            {
                "model.layers": 8,
                "model.layer_types": ["mamba", "mlp"] * 3 + ["attention", "mlp"],
                "model.mamba.heads": 2 * 512 // 64,
            },
        ),
        (
            "--hybrid-layer-pattern 'MEM|E*E/E' --num-experts 4 --pipeline-model-parallel-size 2",
            {"model.layers": 6, "parallel.layer_split": [3, 3], "model.mtp_layers": 1},
        ),
        (
            "--experimental-attention-variant gated_delta_net --linear-attention-freq 2",
            {"model.layer_types": ["deltanet+mlp", "attention+mlp"], "model.deltanet.key_dim": 128},
        ),
        (
            "--num-experts 4 --moe-ffn-hidden-size 64 --moe-shared-expert-intermediate-size 96"
            " --moe-shared-expert-gate --moe-latent-size 128",
            {"model.shared_expert_ffn_hidden": 96, "model.expert_latent": 128},
        ),
        (
            "--num-experts 8 --recompute-granularity selective --recompute-modules layernorm moe",
            {"training.recompute_modules": ["norm", "moe"]},
        ),
    ],
)
def test_flags_that_change_the_layers_change_the_model(flags, expected):
    found = imported(f"{GPT} --moe-permute-fusion --moe-router-fusion {flags}")
    has(found, expected)
    assert not found.not_modelled


@pytest.mark.parametrize(
    "flags",
    [
        "--hybrid-layer-pattern MKC-",
        "--hybrid-attention-ratio 0.08 --hybrid-mlp-ratio 0.5",
        "--hybrid-override-pattern M-*- --num-experts 8",
        "--experimental-attention-variant dsv4_hybrid",
        "--heterogeneous-layers-config-path layers.json",
    ],
)
def test_layers_that_cannot_be_read_are_a_gap(flags):
    assert "model.layer_types" in imported(f"{GPT} {flags}").gaps


def test_megatron_deepspeed_has_its_own_flags_and_defaults():
    found = imported(f"{DEEPSPEED} --num-experts 16 --moe-expert-parallel-size 8")
    has(found, {"parallel.ep": 8, "model.top_k": 1, "model.dense_layers": [0, 2]})
    has(found, {"training.capacity_factor": 1, "training.attention": "unfused"})
    assert found.comments["parallel.ep"] == "--moe-expert-parallel-size"
    assert found.comments["model.top_k"] == "Megatron-DeepSpeed's default"
    own = "--num-key-value-heads 2 --ds-sequence-parallel-size 2 --use-flash-attn-v2"
    found = imported(f"{DEEPSPEED} {own} --num-experts 1 --checkpoint-activations")
    has(found, {"model.kv_heads": 2, "parallel.cp": 2, "parallel.cp_style": "ulysses"})
    has(found, {"model.experts": None, "training.attention": None, "training.recompute": "full"})
    assert not found.not_modelled


def test_a_deepspeed_config_in_a_here_document_is_read_with_its_variables():
    config = """{
      "train_batch_size": $UNSET,
      "zero_optimization": {"stage": $STAGE, "overlap_comm": true, "reduce_bucket_size": 1e6},
      "fp16": {"enabled": true}
    }"""
    script = f"FILE=ds.json\ncat <<EOT > $FILE\n{config}\nEOT\nSTAGE=3\n"
    script += f"{DEEPSPEED} --deepspeed_config=$FILE"
    found = imported(f"STAGE=2\n{script}")
    has(found, {"parallel.zero": 2, "parallel.bucket_size": 2e6, "training.overlap.dp": True})
    assert not found.not_modelled
    assert "--deepspeed_config" in imported(script).not_modelled[0]


def test_a_deepspeed_config_that_was_not_read_is_warned_of_by_later_runs():
    found = imported(f"{DEEPSPEED} --deepspeed_config ds.json")
    assert any("deepspeed_config" in str(each) for each in prepare(found.scenario).warnings)


def test_ms_swift_has_its_own_defaults_and_switches_that_take_false():
    expected = {"cluster.gpus": 8, "batch.seq_len": 512, "batch.global": 16, "parallel.zero": 1}
    expected |= {"training.precision": "bf16", "training.attention": None}
    has(imported(SWIFT, LLAMA), expected | {"training.recompute": "selective"})
    off = "--use_distributed_optimizer false --sequence_parallel false --torch_dtype float16"
    found = imported(f"{SWIFT} {off} --tensor_model_parallel_size 2", LLAMA)
    has(found, {"parallel.zero": 0, "parallel.sequence_parallel": False})
    has(found, {"training.precision": "fp16"})


def test_ms_swift_takes_the_model_from_a_known_name_or_leaves_one_gap():
    assert list(imported(SWIFT).gaps) == ["model"]
    found = imported(SWIFT.replace("org/own", "Qwen/Qwen2.5-0.5B-Instruct"))
    assert prepare(found.scenario).job.model.hidden == 896


@pytest.mark.parametrize(
    ("flags", "rank", "targets"),
    [
        ("--tuner_type lora --lora_rank 16", 16, ["q", "k", "v", "out", "mlp"]),
        ("--train_type lora --target_modules linear_qkv", 8, ["q", "k", "v"]),
        ("--tuner_type full --lora_rank 16", None, None),
    ],
)
def test_lora_is_not_full_training(flags, rank, targets):
    expected = {"training.lora.rank": rank, "training.lora.targets": targets}
    has(imported(f"{SWIFT} {flags}", LLAMA), expected)


def test_slime_trains_in_bf16_with_a_sharded_optimizer():
    found = imported(SLIME, LLAMA | {"batch.seq_len": 512})
    has(found, {"cluster.gpus": 16, "training.precision": "bf16", "parallel.zero": 1})
    assert any("rollouts" in note for note in found.not_modelled)


def test_the_defaults_of_an_unknown_launcher_are_gaps():
    text = f"torchrun --nproc_per_node 8 finetune.py {BATCH}"
    gaps = {"training.precision", "parallel.zero", "training.recompute", "training.dropout"}
    found = imported(text, LLAMA)
    assert {key for key, why in found.gaps.items() if "follows" not in why} == gaps
    found = imported(f"{text} --bf16 true --use_distributed_optimizer false", LLAMA)
    assert found.gaps.keys() == {"training.recompute", "training.dropout"}


def test_flash_attention_without_a_16_bit_precision_is_a_gap():
    assert "training.precision" in imported(f"{TORCHRUN} {SHAPE} --attention-backend flash").gaps


@pytest.mark.parametrize("key", ["model", "model.preset"])
def test_the_layout_is_read_against_a_model_that_the_user_sets(key):
    layout = "--tensor-model-parallel-size 2 --expert-model-parallel-size 2 --mtp-num-layers 1"
    layout += " --pipeline-model-parallel-size 2 --decoder-first-pipeline-num-layers 15"
    found = imported(f"{TORCHRUN} --bf16 --sequence-parallel {layout}", {key: "mixtral-8x7b"})
    has(found, {"parallel.expert_tp": 2, "parallel.layer_split": [15, 17], "model.mtp_layers": 1})
    assert prepare(found.scenario).job.model.gated_mlp


@pytest.mark.parametrize(
    ("script", "is_warned"),
    [
        (f"source moe.sh; {GPT} $MOE", True),
        (f"source moe.sh; {GPT} --lr 1 ${{MOE[@]}}", True),
        (f"{GPT} $(cat moe.txt)", True),
        (f'{GPT} $MOE "$@"', False),
        (f"source env.sh; {GPT} --save $CHECKPOINTS", False),
        (f"source venv/bin/activate; {GPT} $MOE", False),
    ],
)
def test_every_run_warns_of_flags_that_could_not_be_seen(script, is_warned):
    warnings = prepare(imported(script).scenario).warnings
    assert ["any flags" in str(each) for each in warnings] == [True] * is_warned


def test_flags_of_unfused_attention_matter_only_to_it():
    flags = "--attention-softmax-in-fp32 --no-masked-softmax-fusion"
    assert not imported(f"{GPT} {flags} --no-query-key-layer-scaling --profile").not_modelled
    assert imported(f"{GPT} {flags} --attention-backend unfused").not_modelled == flags.split()
