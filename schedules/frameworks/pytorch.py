"""Plain PyTorch 2.13: DDP or FSDP2, DTensor, and torch.distributed.pipelining."""

from schedules.stack import MIB, Buckets, Framework, Layers, Sharding

PYTORCH = Framework(
    "pytorch",
    pipeline_runtime="pytorch",
    schedules=(
        *("gpipe", "1f1b", "interleaved", "looped-bfs", "zb-h1", "zb-v", "dualpipe-v"),
        *("v-half", "v-min", "auto"),  # it loads these from a CSV
    ),
    layers=Layers(
        fused_projections=False,
        hides_input_gradient=False,
        saved_input="whole",
        stages_overlapped=True,  # async TP, through symmetric memory
        grouped_gemm=True,
        recasts=True,
        fusions=frozenset({"norm"}),
        loss="fused",  # the model's code is the user's; the published runs had a fused loss
        logits="copied",
    ),
    sharding=Sharding(
        name="pytorch",
        buckets=Buckets(25 * MIB, first_bytes=MIB),
        updated_weights="broadcast",
        keeps_root_gathered=True,
        fp32_weights=True,
        cpu_optimizer=True,
        offloads_gradients=True,
        fsdp_from_stage=2,
        defers_in_pipeline=True,
        autocast=True,
    ),
)
