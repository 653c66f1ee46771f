"""torchtitan 0.5, on PyTorch's FSDP2 and pipelining, as its own recipes set it up."""

from collections.abc import Iterator
from dataclasses import replace

from schedules.frameworks import pytorch
from schedules.frameworks.pytorch import PYTORCH, TORCHFT
from schedules.frameworks.statement import (
    EVERYTHING,
    HOPPER_AND_LATER,
    SOME,
    YES,
    Rule,
    Statement,
    Values,
)
from schedules.job import Job

FSDP = replace(
    PYTORCH.sharding,
    separate_ends=True,
    frees_gradients=True,
    fp32_gradients=True,  # it reduces in fp32 unless it is told otherwise
)
TORCHTITAN = replace(
    PYTORCH,
    name="torchtitan",
    layers=replace(
        PYTORCH.layers,
        fused_projections=True,
        lora_targets=frozenset({"q", "k", "v"}),  # they are one matrix
        predicts="unpipelined",
        saved_input="always whole",
        fusions=frozenset({"norm", "rotary", "activation"}),  # the last two are compiled regions
        counts_on_gpu=True,
        fp32_expert_outputs=False,
        captures_step=True,
        # Its default policy saves the outputs of GEMMs and attention, and computes the rest again.
        recompute="selective",
        recompute_modules=frozenset({"norm", "activation"}),
        remakes_expert_gates=True,
        loss="chunked",
        chunks_head=True,
        compiles_chunks=True,
    ),
    sharding=replace(FSDP, only_fsdp=True),
)

IN_EVERY_RELEASE: Values = {
    **{f"parallel.{key}": SOME for key in ("tp", "cp", "pp", "ep", "shard_group")},
    "parallel.schedule": pytorch.NATIVE["parallel.schedule"],
    "parallel.zero": (2, 3),
    "parallel.sequence_parallel": YES,
    "training.overlap.tp": YES,
    "training.master_dtype": ("none",),
    "training.moment_dtype": ("bf16",),
    "training.fusions": ("norm", "rotary", "optimizer"),
    "training.offload": ("optimizer", "parameters"),
}
_NATIVE: Values = {
    **IN_EVERY_RELEASE,
    "parallel.cp_style": ("all-gather", "ulysses"),
    "training.precision": ("mxfp8", "nvfp4"),
    "training.lora": SOME,
    "training.cuda_graphs": ("step",),
    "training.loss": ("fused", "chunked"),
    "training.recompute": ("selective",),
    "training.recompute_modules": ("norm", "activation"),
    "training.keep": EVERYTHING["training.keep"],
    "training.dispatcher": ("deepep", "hybridep"),
}
_PLUG_INS: dict[str, Values] = {
    **TORCHFT,
    "torchtitan-0.2": {
        "parallel.expert_tp": SOME,
        "parallel.cp_style": ("ring",),
        "training.precision": ("fp8",),
        "training.fp8_scaling": ("row",),
        "training.fp8_gather": YES,
        "training.compile": YES,
        "training.recompute": ("per-op",),
        "training.recompute_layers": SOME,
    },
}


def _layout_rules(job: Job, schedule: str | None) -> Iterator[Rule]:
    mesh, model = job.mesh, job.model
    key = "parallel.shard_group" if job.zero else "parallel.zero"
    cause = "always shards the weights among context-parallel ranks"
    yield key, _shards(job) % mesh.cp, cause, "use zero 2 or 3, over a multiple of cp"
    is_tied = mesh.pp > 1 and model.tied_embeddings
    yield "parallel.pp", is_tied, "cannot pipeline a model with tied embeddings", "use pp 1"
    has_mtp = mesh.pp > 1 and model.mtp_layers
    yield "parallel.pp", has_mtp, "cannot pipeline multi-token prediction", "use pp 1"
    if model.uses("attention"):
        keys, is_ulysses = model.keys, mesh.cp > 1 and job.cp_style == "ulysses"
        heads, ranks = keys.get("kv_heads") or keys["heads"], mesh.tp * mesh.cp
        cause = f"does not repeat the {heads} key-value heads"
        yield "parallel.tp", heads % mesh.tp, cause, "use a tp that divides them"
        is_split = is_ulysses and heads % ranks and ranks % heads
        cause = f"cannot share {heads} key-value heads among {ranks} ranks"
        yield "parallel.cp_style", is_split, cause, "use all-gather"
        has_sinks = is_ulysses and keys.get("attention_sinks")
        yield "parallel.cp_style", has_sinks, "has no Ulysses for attention sinks", "use all-gather"


def _expert_rules(job: Job, schedule: str | None) -> Iterator[Rule]:
    if not job.model.uses("experts"):
        return
    mesh = job.mesh
    yield "parallel.ep", mesh.ep < mesh.tp, "needs ep to be at least tp", "raise ep, or lower tp"
    if mesh.ep == 1:
        return
    cause = "captures a step under ep only where HybridEP may drop tokens"
    is_captured = "step" in job.cuda_graphs and job.dispatcher == "hybridep"
    yield "training.cuda_graphs", is_captured, cause, "remove it"
    region = _shards(job) * mesh.tp
    cause = f"takes ep from the ranks that share one copy of the weights, here {region}"
    yield "parallel.ep", region % mesh.ep, cause, "use zero 2 or 3, over more ranks"


def _training_rules(job: Job, schedule: str | None) -> Iterator[Rule]:
    usual = TORCHTITAN.layers.recompute_modules
    is_other = job.recompute == "selective" and job.recompute_modules != usual
    cause, fix = "selects only the norms and activations", "remove recompute_modules"
    yield "training.recompute", is_other, cause, fix
    is_alone = job.mesh.tp > 1 and "tp" in job.overlap and not job.sequence_parallel
    cause = "overlaps tp only with sequence parallelism"
    yield "training.overlap.tp", is_alone, cause, "turn that on"
    is_split = job.offload - {"activations"} and job.mesh.tp * job.mesh.cp > 1
    yield "training.offload", is_split, "cannot offload under tp or cp", "remove it"


def _kernel_rules(job: Job, schedule: str | None) -> Iterator[Rule]:
    is_older = job.attention == "flash2" and job.gpu_architecture in HOPPER_AND_LATER
    yield "training.attention", is_older, "picks this GPU's best attention kernel", "remove it"
    lists = {"keep": job.keep if job.recompute == "full" else frozenset[str]()}
    lists["lora.targets"] = job.lora.targets if job.lora else frozenset()
    for key, names in lists.items():
        is_part = len(names & {"q", "k", "v"}) in (1, 2)
        yield f"training.{key}", is_part, "has one matrix for q, k and v", "list all three"


def _dtype_rules(job: Job, schedule: str | None) -> Iterator[Rule]:
    """It is told only the dtypes in which weights are stored and used, and gradients reduced."""
    is_pure = job.master_dtype == "none"
    can_reduce = ("fp32",) if job.activation_dtype == "fp32" else ("fp32", "bf16")
    key = "reduce_dtype" if is_pure or job.reduce_dtype != job.grad_dtype else "grad_dtype"
    cause = f"cannot reduce these gradients in {job.reduce_dtype}"
    yield f"training.{key}", job.reduce_dtype not in can_reduce, cause, "use fp32"
    kept = job.activation_dtype if is_pure else job.reduce_dtype
    yield "training.grad_dtype", job.grad_dtype != kept, f"keeps them in {kept} here", f"use {kept}"
    is_wider = is_pure and job.moment_dtype != job.activation_dtype
    cause = "has fp32 moments only beside fp32 weights"
    yield "training.moment_dtype", is_wider, cause, "remove it"


def _shards(job: Job) -> int:
    return job.mesh.shards(False) if job.zero else 1


RULES_OF_EVERY_RELEASE = (_layout_rules, _dtype_rules, pytorch.fsdp_rules)
_RULES = (*RULES_OF_EVERY_RELEASE, _expert_rules, _training_rules, _kernel_rules)
STATEMENT = Statement(TORCHTITAN, _NATIVE, _PLUG_INS, _RULES, release="0.5")
