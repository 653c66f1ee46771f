"""TRL 1.21's SFTTrainer, given a model's name. It is transformers' Trainer with other defaults."""

from dataclasses import replace

from schedules.frameworks.transformers import TRANSFORMERS, statements

TRL = replace(
    TRANSFORMERS,
    name="trl",
    layers=replace(
        TRANSFORMERS.layers,
        loads="fp32",
        recompute="full",
        loss="fused-linear",
        loss_tile=(4096, 32768),
    ),
    pads_responses=True,
    takes_turns=False,
)
# It gathers a split head whole for its loss, so tensor parallelism does not rule that loss out.
STATEMENT, ON_DEEPSPEED = statements(TRL, ("fused-linear",))
