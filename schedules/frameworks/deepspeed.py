"""DeepSpeed, as of commit edaa722, with Megatron-DeepSpeed's layers."""

from schedules.stack import Buckets, Framework, Layers, Sharding

DEEPSPEED = Framework(
    "deepspeed",
    schedules=("1f1b",),
    most_zero_in_pipeline=1,
    layers=Layers(
        hides_input_gradient=False,
        saved_input="regather",
        fusions=frozenset(),
        fp32_adapters=True,
    ),
    sharding=Sharding(
        name="deepspeed",
        buckets=Buckets(elements=500_000_000, overshoot=False),
        overlaps_at_stage_0=False,
        updated_weights="all_gather",
        fp32_reduction_under_cp=True,
        separate_ends=True,
        fp32_gradient_copy=True,
        fp32_gradient_piece=1_000_000_000,  # its sub_group_size
        cpu_optimizer=True,
        offloads_gradients=True,
    ),
)
