"""MaxText: JAX compiles the whole step, and XLA schedules its collectives."""

from schedules.stack import Framework, Layers, Sharding

MAXTEXT = Framework(
    "maxtext",
    schedules=("gpipe", "looped-bfs"),
    layers=Layers(
        fused_projections=False,
        saved_input="regather",
        compiled=True,
        grouped_gemm=True,
        one_hot_dispatch=True,
        recasts=True,
        chunks_head=True,
    ),
    sharding=Sharding(
        name="maxtext",
        fsdp_from_stage=2,
        separate_ends=True,
        prefetches_experts=False,  # they are gathered on entering the block that runs them
        fp32_weights=True,
        frees_gradients=True,
    ),
)
