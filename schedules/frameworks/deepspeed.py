"""DeepSpeed, as of commit edaa722, with Megatron-DeepSpeed's layers."""

from schedules.frameworks.framework import Buckets, Framework

DEEPSPEED = Framework(
    "deepspeed",
    buckets=Buckets(elements=500_000_000, overshoot=False),
    overlaps_at_stage_0=False,
    updated_weights="all_gather",
    fp32_reduction_under_cp=True,
    separate_ends=True,
    fp32_gradient_copy=True,
    fp32_gradient_piece=1_000_000_000,  # its sub_group_size
    cpu_optimizer=True,
    offloads_gradients=True,
    hides_input_gradient=False,
    saved_input="regather",
    schedules=("1f1b",),
    most_zero_in_pipeline=1,
    fusions=frozenset({"optimizer"}),
    fp32_adapters=True,
)
