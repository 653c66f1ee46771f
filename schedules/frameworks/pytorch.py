"""Plain PyTorch 2.13: DDP or FSDP2, DTensor, and torch.distributed.pipelining."""

from collections.abc import Iterator

from schedules.frameworks import deepspeed
from schedules.frameworks.statement import EVERYTHING, NO, SOME, YES, Rule, Statement, Values
from schedules.job import Job
from schedules.stack import MIB, Buckets, Framework, Layers, Sharding

PYTORCH = Framework(
    "pytorch",
    pipeline_runtime="pytorch",
    layers=Layers(
        fused_projections=False,
        hides_input_gradient=False,
        saved_input="whole",
        stages_overlapped=True,  # async TP, through symmetric memory
        pads_weights=False,
        grouped_gemm=True,
        recasts=True,
        fusions=frozenset({"norm"}),
        logits="copied",
    ),
    sharding=Sharding(
        name="pytorch",
        buckets=Buckets(25 * MIB, first_bytes=MIB),
        updated_weights="broadcast",
        keeps_root_gathered=True,
        fp32_weights=True,
        cpu_optimizer=True,
        offloads_gradients=True,
        fsdp_from_stage=2,
        packs_units=True,
        defers_in_pipeline=True,
        autocast=True,
    ),
)

# The model's code is the user's, so this is whatever torch itself has the parts for.
_LAYERS: Values = {
    "training.lora": SOME,
    "training.attention": ("unfused",),
    "training.dropout": YES,
    "training.compile": YES,
    "training.fusions": ("norm", "rotary", "optimizer"),
    "training.cuda_graphs": ("step",),
    "training.loss": ("fused", "chunked", "fused-linear"),
    "training.recompute": ("selective", "per-op"),
    "training.recompute_modules": EVERYTHING["training.recompute_modules"],
    "training.recompute_layers": SOME,
    "training.recompute_every": SOME,
    "training.capacity_factor": SOME,
}
NATIVE: Values = {
    **_LAYERS,
    **{f"parallel.{key}": SOME for key in ("tp", "cp", "pp", "ep", "expert_tp", "order")},
    **{f"parallel.{key}": SOME for key in ("shard_group", "bucket_size", "prefetch", "mtp_stage")},
    "parallel.schedule": (
        *("gpipe", "1f1b", "interleaved", "looped-bfs", "zb-h1", "zb-v", "dualpipe-v"),
        *("v-half", "v-min", "auto"),  # it loads these from a CSV
    ),
    "parallel.zero": (1, 2, 3),
    "parallel.sequence_parallel": YES,
    "parallel.cp_style": ("ring", "all-gather", "ulysses"),
    "training.overlap.dp": NO,
    "training.overlap.tp": YES,
    "training.precision": ("fp16", "tf32"),
    "training.master_dtype": ("none",),
    "training.moment_dtype": ("bf16", "fp16"),
    "training.optimizer": ("muon",),
    "training.optimizer_in_backward": YES,
    "training.offload": ("activations", "optimizer", "parameters"),
    "training.offload_layers": SOME,
}
TORCHFT: dict[str, Values] = {"torchft": {"training.sync": SOME, "training.sync.dtype": ("fp8",)}}
_PLUG_INS: dict[str, Values] = {
    **TORCHFT,
    "torchao": {
        "training.precision": ("fp8", "mxfp8", "nvfp4"),
        "training.fp8_scaling": ("row", "block"),
        "training.fp8_gather": YES,
        "training.bf16_layers": SOME,
    },
    "bitsandbytes": {"training.optimizer": ("adam8bit",), "training.lora.base": ("nf4",)},
    "DeepEP": {"training.dispatcher": ("deepep", "hybridep")},
}


def fsdp_rules(job: Job, schedule: str | None) -> Iterator[Rule]:
    """FSDP2's CPUOffloadPolicy moves the weights, their gradients and the optimizer together."""
    is_alone = len(job.offload & {"optimizer", "parameters"}) == 1
    cause = "offloads the optimizer and the weights only together"
    yield "training.offload", is_alone, cause, "list optimizer and parameters, with zero 3"


def loss_rules(job: Job, schedule: str | None) -> Iterator[Rule]:
    """A loss that is fused with the head's GEMM cannot be split by tensor parallelism."""
    is_split = job.loss == "fused-linear" and job.mesh.tp > 1
    yield "training.loss", is_split, "needs the whole vocabulary for fused-linear", "use tp 1"


def _async_tp_rules(job: Job, schedule: str | None) -> Iterator[Rule]:
    is_eager = job.sequence_parallel and "tp" in job.overlap and not job.compile
    cause = "overlaps tp only in compiled layers"
    yield "training.overlap.tp", is_eager, cause, "set training.compile: true"


STATEMENT = Statement(PYTORCH, NATIVE, _PLUG_INS, (fsdp_rules, loss_rules, _async_tp_rules))
ON_DEEPSPEED = Statement(
    PYTORCH.on(deepspeed.DEEPSPEED.sharding),
    {**_LAYERS, **deepspeed.ENGINE, "training.cuda_graphs": ()},
    _PLUG_INS,
    (loss_rules, deepspeed.engine_rules),
)
