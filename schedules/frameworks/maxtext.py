"""MaxText: JAX compiles the whole step, and XLA schedules its collectives."""

from schedules.frameworks.framework import Framework

MAXTEXT = Framework(
    "maxtext",
    fsdp_from_stage=2,
    separate_ends=True,
    prefetches_experts=False,  # they are gathered on entering the block that runs them
    fp32_weights=True,
    frees_gradients=True,
    fused_projections=False,
    saved_input="regather",
    schedules=("gpipe", "looped-bfs"),
    compiled=True,
    grouped_gemm=True,
    one_hot_dispatch=True,
    recasts=True,
    chunks_head=True,
)
