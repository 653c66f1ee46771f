"""Megatron-LM with Transformer Engine, modelled at commit d98e8a6; its limits are 0.21's."""

from collections.abc import Iterator

from schedules.build.loads import is_balanced, spread_matters
from schedules.frameworks.settings import SETTINGS
from schedules.frameworks.statement import EVERYTHING, NO, SOME, YES, Rule, Statement, Values
from schedules.job import Job
from schedules.kernels import QUANTIZED
from schedules.stack import Buckets, Framework, Layers, Sharding

MEGATRON = Framework(
    "megatron",
    pipeline_runtime="megatron",
    blocks_in_1f1b=True,
    layers=Layers(
        saved_input="regather",
        shards_kv_heads=True,
    ),
    sharding=Sharding(
        name="megatron",
        buckets=Buckets(elements=40_000_000, elements_per_replica=1_000_000, first_stage_only=True),
        aligns_reductions=True,
        fsdp_from_stage=2,
        rl_stage=1,  # verl and NeMo-RL turn on the distributed optimizer
        keeps_root_gathered=True,
        whole_weights_at_stage_2=True,
        fp32_gradients=True,
        fp32_gradient_copy=True,
        master_remainders=True,
        cpu_optimizer=True,
    ),
)

NATIVE: Values = {
    **{f"parallel.{key}": SOME for key in ("tp", "cp", "pp", "ep", "expert_tp", "order")},
    **{f"parallel.{key}": SOME for key in ("shard_group", "bucket_size", "mtp_stage")},
    "parallel.schedule": ("1f1b", "interleaved"),
    "parallel.zero": (1, 2, 3),
    "parallel.sequence_parallel": YES,
    "parallel.cp_style": ("ring", "all-gather", "ulysses"),
    "training.overlap.dp": NO,
    "training.overlap.weights": NO,
    "training.overlap.pp": NO,
    "training.overlap.tp": YES,
    "training.overlap.ep": YES,
    "training.precision": ("fp16", "fp8", "mxfp8", "nvfp4"),
    "training.fp8_scaling": ("block",),
    "training.fp8_gather": YES,
    "training.bf16_layers": SOME,
    "training.master_dtype": ("bf16",),
    "training.moment_dtype": ("bf16", "fp16", "fp8"),
    "training.optimizer": ("muon", "sgd"),
    "training.attention": ("unfused",),
    "training.dropout": YES,
    "training.fusions": ("norm", "rotary", "experts", "optimizer"),
    "training.cuda_graphs": ("attention", "mlp", "router", "mamba", "step"),
    "training.loss": ("fused",),
    "training.recompute": ("selective",),
    "training.recompute_modules": EVERYTHING["training.recompute_modules"],
    "training.recompute_layers": SOME,
    "training.recompute_every": SOME,
    "training.offload": ("activations", "optimizer"),
    "training.offload_layers": SOME,
    "training.dispatcher": ("all-gather", "deepep", "hybridep"),
    "training.capacity_factor": SOME,
}
_ORDERS = ("tp-cp-dp-pp", "tp-cp-pp-dp")
_PLUG_INS: dict[str, Values] = {
    "its fork, sail-sg/zero-bubble-pipeline-parallelism": {
        "parallel.schedule": ("zb-h1", "zb-h2", "zb-v", "v-half", "v-min"),
        "training.overlap.steps": YES,
    },
    "Megatron-Bridge": {"training.fp8_attention": YES},
    "Megatron-Bridge or ms-swift": {"training.lora": SOME},
}


def _layout_limits(job: Job, schedule: str | None) -> Iterator[Rule]:
    mesh, has_experts = job.mesh, job.model.uses("experts")
    is_blocking = schedule == "interleaved" and mesh.pp == 2 and "pp" not in job.overlap
    cause = "cannot interleave two ranks without overlapping their transfers"
    yield "training.overlap.pp", is_blocking, cause, "set it to true"

    is_overlapped = schedule == "1f1b" and mesh.pp > 1 and "pp" in job.overlap
    cause = "cannot overlap a pipeline's transfers without interleaving"
    yield "training.overlap.pp", is_overlapped, cause, "remove it, or use interleaved"

    is_whole = has_experts and mesh.tp > 1 and not job.sequence_parallel
    cause = "cannot train experts under tp without sequence parallelism"
    yield "parallel.sequence_parallel", is_whole, cause, "set it to true"

    has_biases = has_experts and mesh.expert_tp > 1 and job.model.keys["mlp_bias"]
    cause = "cannot split experts that have biases"
    yield "parallel.expert_tp", has_biases, cause, "use 1"

    is_muon = job.zero > 1 and job.optimizer == "muon"
    cause = "cannot run Muon under its FSDP"
    yield "parallel.zero", is_muon, cause, "use 1"

    is_offloaded = "activations" in job.offload and (mesh.pp > 1 or job.recompute != "none")
    cause = "cannot offload whole layers' activations under a pipeline or with recomputation"
    yield "training.offload", is_offloaded, cause, "remove activations"

    most = job.model.layers - 1
    is_all = job.offload_layers is None or job.offload_layers > most
    is_all &= "activations" in job.offload and job.model.mtp_layers > 0
    cause = "cannot offload the last layer's activations, or those of multi-token prediction"
    yield "training.offload_layers", is_all and not is_offloaded, cause, f"use {most}"

    is_sgd = "optimizer" in job.offload and job.optimizer == "sgd"
    yield "training.offload", is_sgd, "cannot offload SGD", "remove optimizer, or use Adam"

    is_unsharded = "optimizer" in job.offload and not job.zero
    cause = "cannot offload an optimizer that is not sharded"
    yield "training.offload", is_unsharded, cause, "set parallel.zero: 1"

    can_delay = job.precision == "fp8" and job.fp8_scaling == "tensor" and not job.bf16_layers
    can_delay &= not (job.recomputes("norm") or job.recomputes("activation"))
    is_gathered = job.fp8_gather and "optimizer" in job.offload and not can_delay
    cause = (
        "cannot gather quantized weights from an offloaded optimizer, except under delayed scaling"
    )
    yield "training.fp8_gather", is_gathered, cause, "remove it"

    # These two are from its parallel_state.py.
    is_across = mesh.pp > 1 and mesh.order[-1] != "pp"
    is_outside = has_experts and is_across and mesh.replicas(True) != mesh.dp
    cause = "cannot put dp outside pp, unless experts have as many replicas as dp"
    yield "parallel.order", is_outside, cause, "remove it"

    copies = mesh.cp * mesh.dp // mesh.shards(False)
    is_uneven = has_experts and job.zero and mesh.replicas(True) % copies
    cause = (
        "cannot keep more copies of the optimizer's state than the experts' replicas divide into"
    )
    yield "parallel.shard_group", is_uneven, cause, "use a larger group, or remove it"

    is_other = all(mesh.used(mesh.order) != mesh.used(order.split("-")) for order in _ORDERS)
    yield "parallel.order", is_other, "cannot put the axes so", f"use {' or '.join(_ORDERS)}"

    if "dp" not in job.overlap and mesh.replicas(False) > 1:
        cause, fix = "cannot run its FSDP without overlap", "set training.overlap.dp: true"
        yield "training.overlap.dp", job.gathers_weights, cause, fix
        yield "parallel.bucket_size", job.bucket_bytes, "cannot make buckets without overlap", fix


def _training_limits(job: Job, schedule: str | None) -> Iterator[Rule]:
    mesh, has_experts, dtype = job.mesh, job.model.uses("experts"), job.activation_dtype
    is_dense = job.recomputes("activation") and not has_experts
    cause = "cannot recompute a dense MLP's activation alone"
    yield "training.recompute_modules", is_dense, cause, "list mlp, or remove activation"

    is_partial = job.recompute == "full" and job.recompute_layers and job.recompute_every > 1
    cause = "cannot checkpoint several layers together in only part of a stage"
    yield "training.recompute_every", is_partial, cause, "remove it, or recompute_layers"

    is_too_many = job.precision in QUANTIZED and job.bf16_layers > job.model.layers // mesh.pp
    cause = "cannot keep more layers in bf16 than a pipeline rank has"
    yield "training.bf16_layers", is_too_many, cause, f"use at most {job.model.layers // mesh.pp}"

    if not job.gathers_weights:
        cause, fix = f"cannot keep {job.grad_dtype} gradients of {dtype} weights", "remove it"
        yield "training.grad_dtype", job.grad_dtype not in ("fp32", dtype), cause, fix
        is_cast = job.reduce_dtype != job.grad_dtype and mesh.replicas(False) > 1
        cause = "cannot cast gradients for their reduction, except under its FSDP"
        yield "training.reduce_dtype", is_cast, cause, fix

    is_whole_copy = dtype == "bf16" and job.master_dtype == "fp32" and job.moment_dtype != "fp32"
    cause = "cannot keep a whole fp32 master copy beside shortened moments"
    yield "training.master_dtype", is_whole_copy, cause, "remove it"

    is_short = (job.master_dtype != "fp32" and dtype != "fp32") or job.moment_dtype != "fp32"
    is_unsupported = is_short and (not job.zero or job.optimizer in ("muon", "sgd"))
    cause = "cannot shorten the optimizer's state, except under a sharded Adam"
    key = "training.moment_dtype" if job.moment_dtype != "fp32" else "training.master_dtype"
    yield key, is_unsupported, cause, "use fp32, or Adam with parallel.zero: 1"

    if has_experts and "experts" in job.fusions:
        key, fix = "training.fusions", "remove experts"
        yield key, not job.fuses("experts"), "has fused experts only on Blackwell", fix
        yield key, mesh.expert_tp > 1, "cannot fuse experts that expert_tp splits", fix

    dispatcher = SETTINGS["training.dispatcher"].value(job, schedule)
    is_padded = job.capacity_factor and dispatcher == "deepep"
    cause = "cannot pad experts to a capacity under DeepEP"
    yield "training.capacity_factor", is_padded, cause, "remove it, or use another dispatcher"

    if "ep" in job.overlap and schedule in ("1f1b", "interleaved"):
        obstacles = {
            "without expert parallelism": mesh.ep == 1,
            "with these layers recomputed": job.recompute == "full" or job.recomputes("moe"),
            "under the all-gather dispatcher": job.dispatcher == "all-gather",
            "in fp32": job.activation_dtype == "fp32",
            "in a model with Mamba layers": job.model.uses("mamba"),
            "with several MTP modules": job.model.mtp_layers > 1,
        }
        for when, holds in obstacles.items():
            cause = f"cannot overlap all-to-alls {when}"
            yield "training.overlap.ep", holds, cause, "set it to false"

    graphs = job.cuda_graphs
    by_layer = graphs and "step" not in graphs
    recomputed = {name for name in ("attention", "mlp", "moe") if job.recomputes(name)}
    obstacles_to_graphs = {
        "parts of layers that are recomputed whole": by_layer and job.recompute == "full",
        "parts of layers whose activations are offloaded": by_layer
        and "activations" in job.offload,
        "the router of a recomputed expert layer": "router" in graphs and job.recomputes("moe"),
        "dropout that is recomputed": job.dropout and recomputed and graphs & {"step", *recomputed},
    }
    for what, is_there in obstacles_to_graphs.items():
        yield "training.cuda_graphs", is_there, f"cannot capture {what}", "remove one of them"
    # Without a capacity, HybridEP reads the tokens' counts on the host to size its buffers.
    is_uneven = dispatcher == "hybridep" and spread_matters(job) and not is_balanced(job)
    cause, fix = "cannot capture a step whose experts' loads are uneven", "set a capacity_factor"
    yield "training.cuda_graphs", "step" in graphs and is_uneven, cause, f"remove step, or {fix}"


def _rules(job: Job, schedule: str | None) -> Iterator[Rule]:
    """These are from its `validate_args`, its configs' own checks and its expert layer."""
    if job.model.has_shape:
        yield from _layout_limits(job, schedule)
        yield from _training_limits(job, schedule)


STATEMENT = Statement(MEGATRON, NATIVE, _PLUG_INS, (_rules,))
