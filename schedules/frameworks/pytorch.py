"""Plain PyTorch 2.13: DDP or FSDP2, DTensor, and torch.distributed.pipelining."""

from schedules.frameworks.framework import MIB, Buckets, Framework

PYTORCH = Framework(
    "pytorch",
    buckets=Buckets(25 * MIB, first_bytes=MIB),
    fsdp_from_stage=2,
    keeps_root_gathered=True,
    defers_in_pipeline=True,
    fp32_weights=True,
    fused_projections=False,
    hides_input_gradient=False,
    saved_input="whole",
    pipeline_runtime="pytorch",
    logit_bytes=2,
)
