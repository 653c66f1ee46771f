"""torchtitan 0.2.2, which is built on PyTorch's FSDP2, DTensor and pipelining."""

from dataclasses import replace

from schedules.frameworks.pytorch import PYTORCH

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
