"""Hugging Face's Trainer on DDP or FSDP2, with the models of transformers 5.27 and peft 0.22."""

from collections.abc import Iterator
from dataclasses import replace

from schedules.frameworks import pytorch
from schedules.frameworks.pytorch import PYTORCH
from schedules.frameworks.statement import SOME, YES, Rule, Statement, Values
from schedules.job import Job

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

# What the models and TrainingArguments have, whoever's data parallelism they run on.
_TRAINER: Values = {
    "training.lora": SOME,
    "training.lora.base": ("nf4",),
    "training.attention": ("unfused",),
    "training.dropout": YES,
    "training.compile": YES,
    "training.fusions": ("norm", "rotary", "optimizer"),  # use_liger_kernel, and optim
    "training.loss": ("fused", "fused-linear"),  # use_liger_kernel
}
_NATIVE: Values = {
    **_TRAINER,
    **{f"parallel.{key}": SOME for key in ("tp", "cp", "shard_group", "bucket_size")},
    "parallel.zero": (2, 3),
    "parallel.cp_style": ("ring", "all-gather"),
    "training.precision": ("fp16", "tf32"),
    "training.master_dtype": ("none",),
    "training.moment_dtype": ("bf16", "fp16"),
    "training.optimizer": ("adam8bit",),
    "training.offload": ("optimizer", "parameters"),
}


def _rules(job: Job, schedule: str | None) -> Iterator[Rule]:
    is_split = job.loss == "fused-linear" and job.mesh.tp > 1
    yield "training.loss", is_split, "needs the whole vocabulary for fused-linear", "use tp 1"


def _accelerate_rules(job: Job, schedule: str | None) -> Iterator[Rule]:
    cause = "has context parallelism only under FSDP"
    yield "parallel.cp", job.mesh.cp > 1 and job.zero < 2, cause, "set parallel.zero: 3"


STATEMENT = Statement(TRANSFORMERS, _NATIVE, {}, (_rules, _accelerate_rules, pytorch.fsdp_rules))
