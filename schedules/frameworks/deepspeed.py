"""DeepSpeed with Megatron-DeepSpeed's layers, modelled at edaa722; its limits are 0.20.4's."""

from collections.abc import Iterator

from schedules.frameworks.statement import NO, SOME, YES, Rule, Statement, Values
from schedules.job import Job
from schedules.stack import Buckets, Framework, Layers, Sharding

DEEPSPEED = Framework(
    "deepspeed",
    layers=Layers(
        hides_input_gradient=False,
        saved_input="regather",
        fusions=frozenset(),
        fp32_adapters=True,
        predicts="never",
        loops_experts=True,
    ),
    sharding=Sharding(
        name="deepspeed",
        buckets=Buckets(elements=500_000_000, overshoot=False),
        overlaps_at_stage_0=False,
        updated_weights="all_gather",
        fp32_reduction_under_cp=True,
        separate_ends=True,
        gathers_modules=True,
        fp32_gradient_copy=True,
        fp32_gradient_piece=1_000_000_000,  # its sub_group_size
        cpu_optimizer=True,
        offloads_gradients=True,
    ),
)

# What its config says, whoever's layers it runs.
ENGINE: Values = {
    **{f"parallel.{key}": SOME for key in ("tp", "cp", "ep", "bucket_size")},
    "parallel.zero": (1, 2, 3),
    "parallel.cp_style": ("ulysses",),
    "training.overlap.dp": NO,
    "training.precision": ("fp16",),
    "training.master_dtype": ("bf16",),
    "training.moment_dtype": ("bf16",),
    "training.optimizer": ("muon",),
    "training.offload": ("activations", "optimizer", "parameters"),
    "training.dispatcher": ("deepep",),
}
# The rest is set in the training script, as Megatron-DeepSpeed's flags do.
_NATIVE: Values = {
    **ENGINE,
    "parallel.pp": SOME,
    "parallel.schedule": ("1f1b",),
    "parallel.sequence_parallel": YES,
    "training.attention": ("unfused",),
    "training.dropout": YES,
    "training.compile": YES,
    "training.fusions": ("norm", "rotary", "optimizer"),
    "training.recompute": ("selective",),
    "training.recompute_modules": ("attention",),
    "training.recompute_layers": SOME,
    "training.recompute_every": SOME,
    "training.capacity_factor": SOME,
    "training.lora": SOME,
}
_PLUG_INS: dict[str, Values] = {
    "Liger Kernel": {"training.loss": ("fused", "fused-linear")},
    "bitsandbytes": {"training.optimizer": ("adam8bit",), "training.lora.base": ("nf4",)},
    "Megatron-DeepSpeed's own experts": {"parallel.expert_tp": SOME},
    "Transformer Engine": {"training.precision": ("fp8",)},
}


def offload_rules(job: Job, schedule: str | None) -> Iterator[Rule]:
    """Its activation checkpointing can offload what it keeps, and so can Hugging Face's."""
    is_more = "activations" in job.offload and job.recompute != "full"
    cause = "offloads only the inputs of recomputed layers"
    yield "training.offload", is_more, cause, "set training.recompute: full"


def engine_rules(job: Job, schedule: str | None) -> Iterator[Rule]:
    """These are from runtime/config.py, runtime/engine.py and AutoEP's checks."""
    mesh, dtype = job.mesh, job.activation_dtype
    cause = f"cannot run ZeRO-{job.zero} under a pipeline"
    yield "parallel.zero", mesh.pp > 1 and job.zero > 1, cause, "use 1, or pp 1"
    is_sharded = mesh.pp > 1 and mesh.replicas(False) > 1 and dtype == "bf16" and not job.zero
    yield "parallel.zero", is_sharded, "shards the optimizer of a pipeline in bf16", "use 1"
    is_both = mesh.cp > 1 and mesh.tp > 1
    yield "parallel.cp", is_both, "cannot run Ulysses beside AutoTP", "use tp 1 or cp 1"
    yield from offload_rules(job, schedule)
    if mesh.ep > 1 and mesh.tp > 1:
        yield "parallel.ep", mesh.pp > 1, "cannot pipeline AutoEP with AutoTP", "use tp 1 or pp 1"
        is_out = "parameters" in job.offload or ("optimizer" in job.offload and job.zero < 3)
        cause = "offloads only ZeRO-3's optimizer under AutoEP with AutoTP"
        yield "training.offload", is_out, cause, "use tp 1"
    is_both = mesh.ep > 1 and mesh.cp > 1 and job.zero == 3
    yield "parallel.ep", is_both, "cannot run AutoEP with Ulysses at ZeRO-3", "use zero 2 or cp 1"
    if not job.model.has_weights:
        return
    is_short = job.master_dtype != "fp32" and dtype != "fp32"
    needs_zero = {
        "training.offload": ("optimizer" in job.offload, "offloads the optimizer"),
        "training.master_dtype": (is_short, "keeps a 16-bit master copy"),
        "training.grad_dtype": (job.grad_dtype != dtype, f"accumulates in {job.grad_dtype}"),
    }
    for key, (is_asked, what) in needs_zero.items():
        yield key, is_asked and not job.zero, f"{what} only under ZeRO", "set parallel.zero: 1"
    is_on_gpu = is_short and job.zero and "optimizer" not in job.offload
    cause = "keeps a 16-bit master copy on the GPU only beside bf16 moments"
    fix = "set training.moment_dtype: bf16, or offload the optimizer"
    yield "training.master_dtype", is_on_gpu and job.moment_dtype != "bf16", cause, fix
    is_alone = job.moment_dtype == "bf16" and not (is_short and dtype == "bf16")
    cause = "keeps bf16 moments only beside bf16 weights and a bf16 master copy"
    yield "training.moment_dtype", is_alone, cause, "set training.master_dtype: bf16"


STATEMENT = Statement(DEEPSPEED, _NATIVE, _PLUG_INS, (engine_rules,))
