"""What lies around Megatron's flags: other programs' YAML, the environment, and absent flags."""

import pytest
from helpers import summary

import simulator
from simulator.importers.megatron.launch import import_megatron

LAUNCH = """torchrun --nproc_per_node 8 --nnodes 2 pretrain_gpt.py --num-layers 4 --hidden-size 1024
 --num-attention-heads 8 --seq-length 512 --max-position-embeddings 512 --vocab-size 1024
 --micro-batch-size 1 --global-batch-size 32 --bf16""".replace("\n", "")
SHAPE = "num_layers: 2\nhidden_size: 64\nnum_attention_heads: 4\nmicro_batch_size: 1\n"
REST = {"model": "gpt2", "cluster.gpus": 8, "batch.seq_len": 64}
FUSER = "--num-experts 8 --use-transformer-engine-op-fuser"


def imported(flags="", before=""):
    return import_megatron(f"{before}\n{LAUNCH} {flags}", "run.sh")


@pytest.mark.parametrize(
    ("program", "text"),
    [
        ("axolotl", "base_model: a/b\nmicro_batch_size: 4\ndeepspeed: zero3.json"),
        ("LLaMA-Factory", "finetuning_type: full\ntensor_model_parallel_size: 2"),
        ("Primus", "modules: {pre_trainer: {overrides: {micro_batch_size: 2}}}"),
        ("NeMo", "trainer: {devices: 8}\nmodel: {hidden_size: 64, num_attention_heads: 4}"),
        ("MaxText", "base_emb_dim: 64\nglobal_batch_size: 8"),
    ],
)
def test_another_programs_config_is_refused_by_name(program, text):
    with pytest.raises(simulator.ScenarioError, match=program):
        import_megatron(text, "job.yaml", REST)


@pytest.mark.parametrize(
    "text", ["micro_batch_size: 2\ndeepspeed: z.json", f"{SHAPE}gradient_checkpointing: true"]
)
def test_an_unknown_programs_config_gets_gaps_and_no_defaults(text):
    gaps = import_megatron(text, "job.yaml", REST).gaps
    assert {"batch.global", "parallel.zero", "parallel.tp", "training.recompute"} <= set(gaps)


def test_keys_set_to_false_take_effect_or_are_listed():
    off = ("share_embeddings_and_output_weights", "fp8_wgrad", "apply_rope_fusion", "swiglu")
    found = import_megatron(SHAPE + "".join(f"{key}: false\n" for key in off), "job.yaml")
    assert found.scenario["model"]["tied_embeddings"] is False
    assert sorted(found.not_modelled) == ["--fp8-wgrad false", "--no-apply-rope-fusion"]


def test_the_environment_chooses_attention_and_fused_experts():
    def training(flags, before):
        return imported(flags, before).scenario["training"]

    assert training("", "export NVTE_FLASH_ATTN=0 NVTE_FUSED_ATTN=0")["attention"] == "unfused"
    assert "attention" not in training("", "export NVTE_FUSED_ATTN=0")
    assert "training.attention" in imported("", "export NVTE_FLASH_ATTN=$(cat on)").gaps
    assert training(FUSER, "export NVTE_CUTEDSL_FUSED_GROUPED_MLP=1")["fusions"] == ["experts"]
    assert "fusions" not in training(FUSER, "")


def test_variables_that_change_the_network_are_listed_and_harmless_ones_are_not():
    before = "export NCCL_DEBUG=INFO NCCL_P2P_DISABLE=0 NCCL_IB_DISABLE=1 NCCL_PROTO=LL EDITOR=vi"
    assert sorted(imported("", before).not_modelled) == ["NCCL_IB_DISABLE=1", "NCCL_PROTO=LL"]


def test_nccls_algorithm_is_taken_if_it_names_one():
    one, several = (imported("", f"export NCCL_ALGO={names}") for names in ("Tree", "Ring,Tree"))
    assert (one.scenario["cluster"]["collective_algorithm"], one.not_modelled) == ("tree", [])
    assert several.not_modelled == ["NCCL_ALGO=Ring,Tree"]


def test_sgd_keeps_one_fp32_moment_fewer_than_adam():
    adam, sgd = (summary(imported(f"--optimizer {name}").scenario) for name in ("adam", "sgd"))
    saved = adam["memory_bytes"]["optimizer"] - sgd["memory_bytes"]["optimizer"]
    assert saved == 4 * adam["parameters"]


def test_gathers_of_weights_overlap_only_when_asked_to():
    flags = "--use-distributed-optimizer --overlap-grad-reduce --ddp-bucket-size 4000000"
    blocking, hidden = (
        summary(imported(flags + x).scenario) for x in ("", " --overlap-param-gather")
    )
    assert blocking["step_time_s"] > hidden["step_time_s"]
    assert blocking["sent_bytes"] == hidden["sent_bytes"]


@pytest.mark.parametrize(
    ("flags", "gap"),
    [
        ("--optimizer soap", "training.optimizer"),
        ("--use-checkpoint-args", "model.gated_mlp"),
        ("--yaml-cfg job.yaml", "parallel.tp"),
    ],
)
def test_no_default_stands_in_for_what_cannot_be_followed(flags, gap):
    assert gap in imported(flags).gaps


def test_the_vocabulary_is_padded_to_the_size_that_is_asked_for():
    assert imported("--pad-vocab-size-to 2048").scenario["model"]["vocab"] == 2048
