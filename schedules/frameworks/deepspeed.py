"""DeepSpeed, as of commit edaa722, with Megatron-DeepSpeed's layers."""

from collections.abc import Iterator

from schedules.frameworks.statement import NO, SOME, YES, Rule, Statement, Values
from schedules.job import Job
from schedules.limits.deepspeed import rules
from schedules.stack import Buckets, Framework, Layers, Sharding

DEEPSPEED = Framework(
    "deepspeed",
    schedules=("1f1b",),
    most_zero_in_pipeline=1,
    layers=Layers(
        hides_input_gradient=False,
        saved_input="regather",
        fusions=frozenset(),
        fp32_adapters=True,
    ),
    sharding=Sharding(
        name="deepspeed",
        buckets=Buckets(elements=500_000_000, overshoot=False),
        overlaps_at_stage_0=False,
        updated_weights="all_gather",
        fp32_reduction_under_cp=True,
        separate_ends=True,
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
}
# The rest is set in the training script, as Megatron-DeepSpeed's flags do.
_NATIVE: Values = {
    **ENGINE,
    "parallel.pp": SOME,
    "parallel.expert_tp": SOME,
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
    "Transformer Engine": {"training.precision": ("fp8",)},
}


def _pipeline_rules(job: Job, schedule: str | None) -> Iterator[Rule]:
    cause = f"cannot run ZeRO-{job.zero} under a pipeline"
    yield "parallel.zero", job.mesh.pp > 1 and job.zero > 1, cause, "use 1, or pp 1"


STATEMENT = Statement(DEEPSPEED, _NATIVE, _PLUG_INS, (rules, _pipeline_rules))
