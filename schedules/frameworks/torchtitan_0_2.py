"""torchtitan 0.2.2, the last release that took TOML. The published runs were made with its like."""

from dataclasses import replace

from schedules.frameworks import pytorch, torchtitan
from schedules.frameworks.statement import SOME, YES, Statement, Values

TORCHTITAN_0_2 = replace(
    pytorch.PYTORCH,
    name="torchtitan-0.2",
    costs="torchtitan",
    layers=replace(
        pytorch.PYTORCH.layers,
        # Its published runs predate the fused RMSNorm of PyTorch 2.9; `fusions: [norm]` gives that.
        fusions=frozenset(),
        predicts="never",
        complex_rotary=True,
        loss="plain",
        chunks_head=True,
    ),
    sharding=replace(torchtitan.FSDP, widens_at_reduction=True),
)
_NATIVE: Values = {
    **torchtitan.IN_EVERY_RELEASE,
    "parallel.expert_tp": SOME,
    "parallel.cp_style": ("ring", "all-gather"),
    "training.precision": ("fp8", "mxfp8"),
    "training.fp8_scaling": ("row",),
    "training.fp8_gather": YES,
    "training.overlap.ep": YES,
    "training.optimizer_in_backward": YES,
    "training.compile": YES,
    "training.loss": ("fused",),
    "training.recompute": ("per-op",),
    "training.recompute_layers": SOME,
    "training.dispatcher": ("deepep",),
}
STATEMENT = Statement(TORCHTITAN_0_2, _NATIVE, pytorch.TORCHFT, torchtitan.RULES_OF_EVERY_RELEASE)
