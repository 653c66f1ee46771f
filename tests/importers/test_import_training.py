"""The `training` keys of an import, as DeepSpeed 0.20 and megatron-core 0.16 read their files."""

import json

import pytest
from helpers import summary

import simulator
from simulator.importers.deepspeed.config import import_deepspeed
from simulator.importers.megatron.launch import import_megatron
from simulator.scenario.resolve.setup import prepare

BF16 = {"train_micro_batch_size_per_gpu": 1, "bf16": {"enabled": True}}
SHORT_MASTER = {"enabled": True, "bf16_master_weights_and_grads": True}
FP32_KEPT = {"data_types": {"grad_accum_dtype": "fp32"}}
CPU = {"device": "cpu"}
LAUNCH = """torchrun --nproc_per_node 8 pretrain_gpt.py --num-layers 4 --hidden-size 256
 --num-attention-heads 8 --vocab-size 1024 --seq-length 128 --max-position-embeddings 128
 --micro-batch-size 1 --global-batch-size 32 --bf16""".replace("\n", "")
MOE = "--num-experts 8 --expert-model-parallel-size 4 --moe-permute-fusion --moe-router-fusion"
FLEX = f"{MOE} --moe-token-dispatcher-type flex"
FP8 = "--fp8-format hybrid"
AWARE = "--use-distributed-optimizer --use-precision-aware-optimizer"
GRAPHS = "--cuda-graph-impl transformer_engine"


def deepspeed(zero, config=None, overrides=None):
    text = json.dumps(BF16 | {"zero_optimization": zero} | (config or {}))
    rest = {"model": "gpt2", "batch.seq_len": 16, "cluster.gpus": 4} | (overrides or {})
    return import_deepspeed(text, "ds.json", rest)


def megatron(flags):
    return import_megatron(f"{LAUNCH} {flags}", "run.sh")


def state_bytes(imported):
    figures = summary(imported.scenario)
    held = sum(figures["memory_bytes"][name] for name in ("parameters", "gradients", "optimizer"))
    return held / figures["parameters"]


@pytest.mark.parametrize(
    ("zero", "each"),
    [
        ({"stage": 3, "offload_optimizer": CPU}, 2 / 4),  # as DeepSpeed's own estimator gives
        ({"stage": 3, "offload_optimizer": CPU, "offload_param": CPU}, 0),
        ({"stage": 3, "cpu_offload": True, "cpu_offload_param": True}, 0),
        ({"stage": 2, "offload_optimizer": CPU, "offload_param": CPU}, 2),
    ],
)
def test_offload_leaves_at_most_the_weights_on_the_gpu(zero, each):
    assert state_bytes(deepspeed(zero)) == pytest.approx(each, abs=1e-3)


def test_zero_2_needs_no_more_memory_without_overlap():
    plain, overlapped = (
        summary(deepspeed({"stage": 2, "overlap_comm": on}, None, {"model": "gemma2-9b"}).scenario)
        for on in (False, True)
    )
    assert plain["peak_memory_bytes"] <= overlapped["peak_memory_bytes"]


@pytest.mark.parametrize(
    ("config", "kept", "reduced"),
    [
        ({}, "bf16", "bf16"),
        (FP32_KEPT, "fp32", "bf16"),
        ({"communication_data_type": "fp32"}, "bf16", "fp32"),
        (FP32_KEPT | {"communication_data_type": "fp16"}, "fp32", "fp16"),
        ({"sequence_parallel_size": 2, "communication_data_type": "bf16"}, "bf16", "fp32"),
        (
            {"sequence_parallel_size": 2, "seq_parallel_communication_data_type": "bf16"},
            "bf16",
            "bf16",
        ),
    ],
)
def test_gradients_are_kept_and_reduced_in_independent_dtypes(config, kept, reduced):
    job = prepare(deepspeed({"stage": 2}, config).scenario).job
    assert (job.grad_dtype, job.reduce_dtype) == (kept, reduced)


@pytest.mark.parametrize(
    ("config", "each"),
    [
        ({}, 20),
        ({"bf16": SHORT_MASTER}, 14),
        ({"bf16": SHORT_MASTER | {"bf16_optimizer_states": True}}, 10),
        ({"bf16": {}, "fp16": {"enabled": True, "fp16_master_weights_and_grads": True}}, 14),
        ({"fp16": {"enabled": False, "fp16_master_weights_and_grads": True}}, 20),
    ],
)
def test_16_bit_master_weights_and_moments_shrink_the_state(config, each):
    # The 20 are weights and gradients in 16 bits and again in fp32, and two fp32 moments.
    found = deepspeed({"stage": 1}, config, {"cluster.gpus": 1})
    assert state_bytes(found) == pytest.approx(each)


def test_deepspeeds_bf16_optimizer_is_sharded_at_stage_0_only_in_its_pipeline_engine():
    """runtime/engine.py's `_do_optimizer_sanity_check` picks it under `pipeline_parallelism`."""
    piped = {"pipeline": {"stages": 2}}
    for found in (deepspeed({"stage": 0}, piped), megatron("--deepspeed --zero-stage 0")):
        assert found.scenario["parallel"]["zero"] == 1
        assert not found.scenario["training"]["overlap"]["dp"]
        assert any("parallel.zero=0" in note for note in found.assumed)
    in_fp16 = deepspeed({"stage": 0}, piped | {"bf16": {}, "fp16": {"enabled": True}})
    for found in (
        in_fp16,
        deepspeed({"stage": 0}),
        deepspeed({}, piped, {"parallel.zero": 0}),
        megatron(""),
    ):
        assert found.scenario["parallel"]["zero"] == 0


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        (
            f"{MOE} --moe-shared-expert-intermediate-size 1024 --moe-layer-freq 2"
            " --recompute-granularity selective --recompute-modules moe mlp shared_experts",
            {"recompute_modules": {"moe", "mlp", "shared_experts"}},
        ),
        (f"{MOE} --moe-layer-recompute", {"recompute_modules": {"attention", "moe"}}),
        (MOE, {"dispatcher": "all-to-all"}),
        (MOE + " --moe-token-dispatcher-type allgather", {"dispatcher": "all-gather"}),
        (
            f"{MOE} --moe-token-dispatcher-type alltoall --moe-router-num-groups 4"
            " --moe-router-group-topk 2",
            {"dispatcher": "all-to-all"},
        ),
        (FLEX, {"dispatcher": "deepep"}),
        (f"{FLEX} --moe-enable-deepep", {"dispatcher": "deepep"}),
        (f"{FLEX} --moe-flex-dispatcher-backend hybridep", {"dispatcher": "hybridep"}),
        (
            f"{MOE} --moe-expert-capacity-factor 1.5 --moe-pad-expert-input-to-capacity",
            {"capacity_factor": 1.5},
        ),
        (f"{MOE} --moe-expert-capacity-factor 0.5", {"capacity_factor": 0.5}),
        (AWARE, {"master_dtype": "bf16", "moment_dtype": "fp32"}),
        (f"{AWARE} --exp-avg-dtype bf16 --exp-avg-sq-dtype bf16", {"moment_dtype": "bf16"}),
        (FP8, {"precision": "fp8", "fp8_scaling": "tensor", "fp8_gather": False}),
        (f"{FP8} --fp8-recipe blockwise", {"precision": "fp8", "fp8_scaling": "block"}),
        (f"{FP8} --fp8-recipe mxfp8", {"precision": "mxfp8"}),
        ("--fp8-recipe mxfp8", {"precision": "bf16"}),
        ("--fp4-format e2m1 --first-last-layers-bf16", {"precision": "nvfp4", "bf16_layers": 2}),
        (f"{FP8} --use-distributed-optimizer --fp8-param-gather", {"fp8_gather": True}),
        (GRAPHS, {"cuda_graphs": {"attention", "mlp"}}),
        (
            f"{MOE} {GRAPHS} --cuda-graph-scope attn moe_router moe_preprocess",
            {"cuda_graphs": {"attention", "router"}},
        ),
        ("--cuda-graph-impl local --cuda-graph-scope full_iteration", {"cuda_graphs": {"step"}}),
        ("--cuda-graph-scope attn", {"cuda_graphs": set()}),
        ("--cross-entropy-loss-fusion --cross-entropy-fusion-impl te", {"loss": "fused"}),
        ("--cpu-offloading-num-layers 2", {"offload": {"activations"}, "offload_layers": 2}),
        (f"{AWARE} --optimizer-cpu-offload", {"offload": {"optimizer"}}),
        ("--optimizer muon --muon-momentum 0.9", {"optimizer": "muon", "zero": 0}),
        ("--optimizer dist_muon", {"optimizer": "muon", "zero": 1}),
        (f"{FLEX} --overlap-moe-expert-parallel-comm", {"overlap": {"ep"}}),
        (
            "--pipeline-model-parallel-size 2 --mtp-num-layers 1"
            " --pipeline-model-parallel-layout 'Ett|tt|m|L'",
            {"mtp_stage": 2},
        ),
        (
            "--pipeline-model-parallel-size 2 --mtp-num-layers 1"
            " --pipeline-model-parallel-layout 'Ett|ttmL'",
            {"mtp_stage": None},
        ),
    ],
)
def test_megatrons_flags_reach_the_job_and_leave_nothing_unsaid(flags, expected):
    found = megatron(flags)
    setup = prepare(found.scenario)
    actual = {name: getattr(setup.job, name) for name in expected}
    if "overlap" in actual:
        actual["overlap"] &= {"ep"}
    assert actual == expected
    assert (found.not_modelled, setup.warnings) == ([], [])


@pytest.mark.parametrize(
    ("flags", "said"),
    [
        (f"{MOE} --moe-expert-capacity-factor 1.5", "without padding"),
        (f"{AWARE} --optimizer-cpu-offload --optimizer-offload-fraction 0.5", "simulated as 1"),
        (f"{MOE} {GRAPHS} --cuda-graph-scope moe", "only routers"),
        ("--num-experts 8 --moe-router-fusion", "no --moe-permute-fusion"),
        ("--cross-entropy-fusion-impl liger", "simulated as native"),
        ("--log-params-norm --timing-log-level 0", "--log-params-norm"),
    ],
)
def test_what_is_only_approximated_is_listed(flags, said):
    (note,) = megatron(flags).not_modelled
    assert said in note


def test_deepep_without_the_flex_dispatcher_is_refused_as_megatron_refuses_it():
    with pytest.raises(simulator.ScenarioError, match="needs the flex dispatcher"):
        megatron(f"{MOE} --moe-token-dispatcher-type alltoall --moe-enable-deepep")


def test_fp8_attention_is_read_and_said_to_need_megatron_bridge():
    """megatron-core 0.21 has it in its config class, and keeps it out of its parser."""
    setup = prepare(megatron(f"{FP8} --fp8-dot-product-attention").scenario)
    (warning,) = setup.warnings
    assert setup.job.fp8_attention and "Megatron-Bridge" in warning.fix
