"""MaxText: JAX compiles the whole step, and XLA schedules its collectives."""

from schedules.frameworks.statement import EVERYTHING, SOME, YES, Statement, Values
from schedules.stack import Framework, Layers, Sharding

MAXTEXT = Framework(
    "maxtext",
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

# These are assumed from its published runs, and were not checked against a release.
_NATIVE: Values = {
    **{f"parallel.{key}": SOME for key in ("tp", "cp", "pp", "ep", "expert_tp", "order")},
    "parallel.shard_group": SOME,
    "parallel.schedule": ("gpipe", "looped-bfs"),
    "parallel.zero": (1, 3),
    "parallel.sequence_parallel": YES,
    "parallel.cp_style": ("ring", "all-gather"),
    "training.precision": ("fp16", "fp8"),
    "training.master_dtype": ("none",),
    "training.moment_dtype": ("bf16",),
    "training.optimizer": ("muon",),
    "training.attention": ("unfused",),
    "training.dropout": YES,
    "training.fusions": ("norm", "rotary", "optimizer"),
    "training.overlap.tp": YES,
    "training.recompute": ("selective",),
    "training.recompute_modules": EVERYTHING["training.recompute_modules"],
    "training.loss": ("chunked",),
    "training.keep": EVERYTHING["training.keep"],
    "training.keep_on_host": YES,
    "training.offload": ("activations", "optimizer", "parameters"),
    "training.capacity_factor": SOME,
}
STATEMENT = Statement(MAXTEXT, _NATIVE)
