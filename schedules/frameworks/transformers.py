"""Hugging Face's Trainer on DDP, FSDP2 or DeepSpeed, as of transformers 5.27 and peft 0.22."""

from collections.abc import Iterator
from dataclasses import replace

from schedules.frameworks import deepspeed, pytorch
from schedules.frameworks.pytorch import PYTORCH
from schedules.frameworks.statement import SOME, YES, Rule, Statement, Values
from schedules.job import Job

TRANSFORMERS = replace(
    PYTORCH,
    name="transformers",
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
    "training.recompute_layers": SOME,
    "training.fusions": ("norm", "rotary", "optimizer"),  # use_liger_kernel, and optim
    "training.loss": ("fused", "fused-linear"),  # use_liger_kernel
}
_NATIVE: Values = {
    **_TRAINER,
    **{f"parallel.{key}": SOME for key in ("tp", "cp", "ep", "shard_group", "bucket_size")},
    "parallel.zero": (2, 3),
    "parallel.cp_style": ("ring", "all-gather"),
    "training.precision": ("fp16", "tf32"),
    "training.master_dtype": ("none",),
    "training.moment_dtype": ("bf16", "fp16"),
    "training.optimizer": ("adam8bit",),
    "training.offload": ("activations", "optimizer", "parameters"),
}


def _checkpoint_rules(job: Job, schedule: str | None) -> Iterator[Rule]:
    """`activation_checkpointing_kwargs` has `every_n_layers`."""
    if job.recompute == "full" and job.recompute_layers:
        layers = job.model.layers
        is_odd = all(job.recompute_layers != -(-layers // n) for n in range(1, layers + 1))
        fix = f"use {-(-layers // 2)}, which is every second"
        yield "training.recompute_layers", is_odd, "recomputes every n-th layer only", fix


def _fsdp_rules(job: Job, schedule: str | None) -> Iterator[Rule]:
    """These are from accelerate's state.py, and transformers' DistributedConfig."""
    mesh, shards = job.mesh, job.mesh.shards(False) if job.gathers_weights else 1
    cause = "has context parallelism only under FSDP"
    yield "parallel.cp", mesh.cp > 1 and job.zero < 2, cause, "set parallel.zero: 3"
    is_odd = mesh.ep > 1 and (mesh.ep % mesh.tp or shards * mesh.tp % mesh.ep)
    cause = "needs ep to be a multiple of tp that divides tp × FSDP's shards"
    yield "parallel.ep", is_odd, cause, "set parallel.zero: 3, or change ep"


_RULES = (_checkpoint_rules, pytorch.loss_rules)
_OWN_RULES = (deepspeed.offload_rules, *_RULES, _fsdp_rules, pytorch.fsdp_rules)
STATEMENT = Statement(TRANSFORMERS, _NATIVE, rules=_OWN_RULES)
ON_DEEPSPEED = Statement(
    TRANSFORMERS.on(deepspeed.DEEPSPEED.sharding),
    {**_TRAINER, **deepspeed.ENGINE, "training.optimizer": ("adam8bit", "muon")},
    rules=(*_RULES, deepspeed.engine_rules),
)
RELEASE_4 = Statement(
    replace(TRANSFORMERS, name="transformers-4", costs="transformers"), _NATIVE, rules=_OWN_RULES
)
