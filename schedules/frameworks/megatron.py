"""Megatron-LM with Transformer Engine, as of commit d98e8a6."""

from collections.abc import Iterator

from schedules.frameworks.statement import EVERYTHING, NO, SOME, YES, Rule, Statement, Values
from schedules.job import Job
from schedules.limits.megatron import rules
from schedules.stack import Buckets, Framework, Layers, Sharding

MEGATRON = Framework(
    "megatron",
    pipeline_runtime="megatron",
    blocks_in_1f1b=True,
    schedules=("1f1b", "interleaved"),
    zero_bubble_fork="sail-sg/zero-bubble-pipeline-parallelism",
    layers=Layers(
        saved_input="regather",
        shards_kv_heads=True,
    ),
    sharding=Sharding(
        name="megatron",
        buckets=Buckets(elements=40_000_000, elements_per_replica=1_000_000, first_stage_only=True),
        aligns_reductions=True,
        fsdp_from_stage=2,
        keeps_root_gathered=True,
        defers_in_pipeline=True,
        whole_weights_at_stage_2=True,
        fp32_gradients=True,
        fp32_gradient_copy=True,
        master_remainders=True,
        cpu_optimizer=True,
    ),
)

NATIVE: Values = {
    **{f"parallel.{key}": SOME for key in ("tp", "cp", "pp", "ep", "expert_tp", "order")},
    **{f"parallel.{key}": SOME for key in ("shard_group", "bucket_size", "mtp_stage")},
    "parallel.schedule": ("1f1b", "interleaved"),
    "parallel.zero": (1, 2, 3),
    "parallel.sequence_parallel": YES,
    "parallel.cp_style": ("ring", "all-gather", "ulysses"),
    "training.overlap.dp": NO,
    "training.overlap.pp": NO,
    "training.overlap.tp": YES,
    "training.overlap.ep": YES,
    "training.precision": ("fp16", "fp8", "mxfp8", "nvfp4"),
    "training.fp8_scaling": ("block",),
    "training.fp8_gather": YES,
    "training.bf16_layers": SOME,
    "training.master_dtype": ("bf16",),
    "training.moment_dtype": ("bf16", "fp16", "fp8"),
    "training.optimizer": ("muon",),
    "training.attention": ("unfused",),
    "training.dropout": YES,
    "training.fusions": ("norm", "rotary", "experts", "optimizer"),
    "training.cuda_graphs": ("attention", "mlp", "router", "mamba", "step"),
    "training.loss": ("fused",),
    "training.recompute": ("selective",),
    "training.recompute_modules": EVERYTHING["training.recompute_modules"],
    "training.recompute_layers": SOME,
    "training.recompute_every": SOME,
    "training.offload": ("activations", "optimizer"),
    "training.offload_layers": SOME,
    "training.dispatcher": ("all-gather", "deepep", "hybridep"),
    "training.capacity_factor": SOME,
}
_PLUG_INS: dict[str, Values] = {
    "its fork sail-sg/zero-bubble-pipeline-parallelism": {
        "parallel.schedule": ("zb-h1", "zb-h2", "zb-v", "v-half", "v-min"),
        "training.overlap.steps": YES,
    },
    "Megatron-Bridge or ms-swift": {"training.lora": SOME},
}


def _rules(job: Job, schedule: str | None) -> Iterator[Rule]:
    for key, is_broken, cause, fix in rules(job, schedule):
        yield key, is_broken, f"cannot {cause}", fix


STATEMENT = Statement(MEGATRON, NATIVE, _PLUG_INS, (_rules,))
