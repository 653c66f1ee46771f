"""Megatron-LM with Transformer Engine, as of commit d98e8a6."""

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
