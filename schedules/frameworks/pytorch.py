"""Plain PyTorch 2.13: DDP or FSDP2, DTensor, and torch.distributed.pipelining."""

from schedules.frameworks.framework import MIB, Buckets, Framework

PYTORCH = Framework(
    "pytorch",
    buckets=Buckets(25 * MIB, first_bytes=MIB),
    updated_weights="broadcast",
    keeps_root_gathered=True,
    fp32_weights=True,
    cpu_optimizer=True,
    offloads_gradients=True,
    fused_projections=False,
    hides_input_gradient=False,
    saved_input="whole",
    stages_overlapped=True,  # async TP, through symmetric memory
    grouped_gemm=True,
    recasts=True,
    fsdp_from_stage=2,
    defers_in_pipeline=True,
    autocast=True,
    pipeline_runtime="pytorch",
    schedules=(
        *("gpipe", "1f1b", "interleaved", "looped-bfs", "zb-h1", "zb-v", "dualpipe-v"),
        *("v-half", "v-min", "auto"),  # it loads these from a CSV
    ),
    fusions=frozenset({"norm", "optimizer"}),
    loss="fused",  # the model's code is the user's; the published runs had a fused loss
    logits="copied",
)
