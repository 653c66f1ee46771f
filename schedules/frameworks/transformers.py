"""Hugging Face's Trainer on DDP, FSDP2 or DeepSpeed, as of transformers 5.27 and peft 0.22.

`transformers-4` loads fp32 weights, steps the foreach AdamW, and has a module for each expert.
"""

from collections.abc import Iterator
from dataclasses import replace

from schedules.frameworks import deepspeed, pytorch
from schedules.frameworks.pytorch import PYTORCH
from schedules.frameworks.statement import SOME, YES, Rule, Rules, Statement, Values
from schedules.job import Job
from schedules.stack import Framework

TRANSFORMERS_4 = replace(
    PYTORCH,
    name="transformers-4",
    costs="transformers",
    layers=replace(
        PYTORCH.layers,
        fusions=frozenset(),
        with_fused_norm=frozenset({"activation"}),  # Liger Kernel
        repeats_kv_when_unfused=True,
        grouped_gemm=False,
        loops_experts=True,
        autocasts=True,
        masks_windows=True,
        spells_out_gelu=True,
        fp32_adapters=True,
        predicts="never",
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
TRANSFORMERS = replace(
    TRANSFORMERS_4,
    name="transformers",
    layers=replace(
        TRANSFORMERS_4.layers,
        loads="16 bits",
        grouped_gemm=True,
        loops_experts=False,
        stacks_experts=True,
        counts_on_gpu=True,
        stops_early=True,
    ),
    sharding=replace(TRANSFORMERS_4.sharding, fused_optimizer=True),
)

# What the models and TrainingArguments have, whoever's data parallelism they run on.
_TRAINER: Values = {
    "training.lora": SOME,
    "training.attention": ("unfused",),
    "training.dropout": YES,
    "training.compile": YES,
    "training.recompute_layers": SOME,
    "training.fusions": ("norm", "rotary", "optimizer"),  # use_liger_kernel, and optim
}
_NATIVE: Values = {
    **{f"parallel.{key}": SOME for key in ("tp", "cp", "ep", "shard_group", "bucket_size")},
    "parallel.zero": (2, 3),
    "parallel.cp_style": ("ring", "all-gather"),
    "training.precision": ("fp16", "tf32"),
    "training.lora.base": ("nf4", "fp32"),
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


def statements(framework: Framework, losses: tuple[str, ...], *rules: Rules) -> list[Statement]:
    """What a Trainer with these losses can run: on DDP or FSDP, and on DeepSpeed."""
    trainer, rules = {**_TRAINER, "training.loss": losses}, (_checkpoint_rules, *rules)
    on_pytorch = (deepspeed.offload_rules, *rules, _fsdp_rules, pytorch.fsdp_rules)
    quantized = {"training.lora.base": ("nf4",), "training.optimizer": ("adam8bit", "muon")}
    return [
        Statement(framework, {**trainer, **_NATIVE}, rules=on_pytorch),
        Statement(
            framework.on(deepspeed.DEEPSPEED.sharding),
            {**trainer, **deepspeed.ENGINE, **quantized},
            rules=(*rules, deepspeed.engine_rules),
        ),
    ]


_LIGER = ("fused", "fused-linear")  # use_liger_kernel
STATEMENT, ON_DEEPSPEED = statements(TRANSFORMERS, _LIGER, pytorch.loss_rules)
RELEASE_4 = statements(TRANSFORMERS_4, _LIGER, pytorch.loss_rules)
