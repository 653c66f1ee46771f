"""DeepSpeed, as of commit edaa722, with Megatron's layers for tensor parallelism."""

from schedules.frameworks.framework import Buckets, Framework

DEEPSPEED = Framework(
    "deepspeed",
    buckets=Buckets(elements=500_000_000, overshoot=False),
    reduces_in_full=True,
    fp32_gradient_copy=True,
    saved_input="regather",
)
