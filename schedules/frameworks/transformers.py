"""Hugging Face's Trainer on DDP or FSDP2, with the models of transformers 5.27 and peft 0.22."""

from dataclasses import replace

from schedules.frameworks.pytorch import PYTORCH

TRANSFORMERS = replace(
    PYTORCH,
    name="transformers",
    schedules=(),
    layers=replace(
        PYTORCH.layers,
        # AdamW is fused by default from PyTorch 2.8 on; `fusions: [optimizer]` gives that.
        fusions=frozenset(),
        repeats_kv_when_unfused=True,
        spells_out_gelu=True,
        fp32_adapters=True,
        loss="plain",
        logits="always copied",
    ),
    sharding=replace(
        PYTORCH.sharding,
        separate_ends=True,
        frees_gradients=True,
        accumulates_unsharded=True,
        fused_optimizer=False,
    ),
)
