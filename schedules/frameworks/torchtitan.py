"""torchtitan 0.2.2, which is built on PyTorch's FSDP2, DTensor and pipelining."""

from dataclasses import replace

from schedules.frameworks import pytorch
from schedules.frameworks.pytorch import PYTORCH
from schedules.frameworks.statement import EVERYTHING, SOME, YES, Statement, Values
from schedules.limits.torchtitan import rules

TORCHTITAN = replace(
    PYTORCH,
    name="torchtitan",
    layers=replace(
        PYTORCH.layers,
        # Its published runs predate the fused RMSNorm of PyTorch 2.9; `fusions: [norm]` gives that.
        fusions=frozenset(),
        loss="plain",
        chunks_head=True,
    ),
    sharding=replace(
        PYTORCH.sharding,
        separate_ends=True,
        frees_gradients=True,
        fp32_gradients=True,  # it reduces in nothing else
    ),
)

_NATIVE: Values = {
    **{f"parallel.{key}": SOME for key in ("tp", "cp", "pp", "ep", "shard_group")},
    "parallel.schedule": pytorch.NATIVE["parallel.schedule"],
    "parallel.zero": (2, 3),
    "parallel.sequence_parallel": YES,
    "parallel.cp_style": ("all-gather", "ulysses"),
    "training.overlap.tp": YES,
    "training.precision": ("mxfp8", "nvfp4"),
    "training.master_dtype": ("none",),
    "training.moment_dtype": ("bf16",),
    "training.lora": SOME,
    "training.compile": YES,
    "training.fusions": ("norm", "rotary", "optimizer"),
    "training.cuda_graphs": ("step",),
    "training.loss": ("fused", "chunked"),
    "training.recompute": ("selective",),
    "training.recompute_modules": ("norm", "activation"),
    "training.keep": EVERYTHING["training.keep"],
    "training.offload": ("optimizer", "parameters"),
    "training.dispatcher": ("deepep", "hybridep"),
}
STATEMENT = Statement(TORCHTITAN, _NATIVE, {}, (rules, pytorch.fsdp_rules))
