"""The Megatron-LM flags for a job's `training` keys."""

from collections.abc import Collection, Iterator

from schedules.job import Job
from schedules.kernels import QUANTIZED
from simulator.exporters.megatron.layout import uses_fsdp
from simulator.exporters.megatron.model import Flag
from simulator.importers.megatron.training import RECOMPUTED

_DISPATCHERS = {"all-to-all": "alltoall", "all-gather": "allgather"}
# What a model must have for Megatron to take each of these.
_RECOMPUTED_IN = {"activation": ("experts",), "mla": ("mla", "dsa"), "moe": ("experts",)}
_RECOMPUTED_IN |= {"shared_experts": ("experts",)}
_GRAPHS = {
    "attention": (("attn",), ("attention", "mla", "dsa", "deltanet")),
    "mlp": (("mlp",), ("mlp",)),
    "router": (("moe_router", "moe_preprocess"), ("experts",)),
    "mamba": (("mamba",), ("mamba",)),
}


def precision_flags(job: Job, refused: Collection[str]) -> Iterator[Flag]:
    """The dtypes of the weights, the GEMMs and the gradients."""
    if job.activation_dtype != "fp32":
        yield (job.activation_dtype,)
    gathers = job.fp8_gather and job.zero and "training.fp8_gather" not in refused
    if job.precision == "nvfp4":
        yield "fp4-format", "e2m1"
        yield "fp4-recipe", "nvfp4"
    elif job.precision in QUANTIZED:
        recipe = "blockwise" if job.fp8_scaling == "block" else "tensorwise"
        recipe = "mxfp8" if job.precision == "mxfp8" else recipe
        recipe = "delayed" if gathers and "optimizer" in job.offload else recipe
        yield "fp8-format", "e4m3" if recipe in ("blockwise", "mxfp8") else "hybrid"
        yield "fp8-recipe", recipe
    if job.precision in QUANTIZED:
        if gathers:
            yield ("fp4-param-gather" if job.precision == "nvfp4" else "fp8-param-gather",)
        if job.bf16_layers:
            yield ("first-last-layers-bf16",)
            yield "num-layers-at-start-in-bf16", 0
            yield "num-layers-at-end-in-bf16", min(job.bf16_layers, job.model.layers // job.mesh.pp)
    on_wire = job.grad_dtype
    if uses_fsdp(job, refused) and job.grad_dtype != "fp8":
        yield "megatron-fsdp-main-grads-dtype", job.grad_dtype
        if job.reduce_dtype not in (job.grad_dtype, "fp8"):
            on_wire = job.reduce_dtype
            yield "megatron-fsdp-grad-comm-dtype", on_wire
    all_in_fp32 = job.grad_dtype == on_wire == "fp32"
    if job.activation_dtype == "bf16" and not all_in_fp32:
        yield ("grad-reduce-in-bf16",)
    elif job.activation_dtype == "fp16" and all_in_fp32:
        yield ("accumulate-allreduce-grads-in-fp32",)


def optimizer_flags(job: Job) -> Iterator[Flag]:
    """The optimizer, the dtypes of its state, and where that is kept."""
    if job.optimizer in ("muon", "sgd"):
        yield "optimizer", job.optimizer
        return
    if not job.zero:  # all that follows is in the distributed optimizer
        return
    offloads = "optimizer" in job.offload
    moments = "fp8" if job.optimizer == "adam8bit" else job.moment_dtype
    is_short = job.master_dtype != "fp32" and job.activation_dtype != "fp32"
    if offloads or is_short or moments != "fp32":
        yield ("use-precision-aware-optimizer",)
    if is_short and (offloads or job.activation_dtype != "bf16"):  # else it keeps remainders
        yield "main-params-dtype", "fp16"
    if moments != "fp32":
        yield "exp-avg-dtype", moments
        yield "exp-avg-sq-dtype", moments
    if offloads:
        yield ("optimizer-cpu-offload",)


def kernel_flags(job: Job, gpu_attention: str, refused: Collection[str]) -> Iterator[Flag]:
    """Attention, dropout, the loss and CUDA graphs."""
    if job.attention == "unfused":
        yield "attention-backend", "unfused"
    elif job.attention != gpu_attention:
        yield "attention-backend", "flash"
        yield "flash-attention-version", job.attention[-1]
    yield "hidden-dropout", 0.1 * job.dropout
    yield "attention-dropout", 0.1 * job.dropout
    if job.loss != "plain":
        yield ("cross-entropy-loss-fusion",)
        yield "cross-entropy-fusion-impl", "te"
    if "training.cuda_graphs" in refused:
        return
    scopes = [
        scope
        for name, (names, kinds) in _GRAPHS.items()
        if name in job.cuda_graphs and any(map(job.model.uses, kinds))
        for scope in names
    ]
    if "step" in job.cuda_graphs:
        yield "cuda-graph-impl", "full_iteration"
        yield ("no-check-for-nan-in-loss-and-grad",)  # which would read from the GPU
    elif scopes:
        yield "cuda-graph-impl", "transformer_engine"
        yield "cuda-graph-modules", *scopes


def memory_flags(job: Job, refused: Collection[str]) -> Iterator[Flag]:
    """Which activations are computed again, or offloaded."""
    modules = [
        flag
        for flag, name in RECOMPUTED.items()
        if name in job.recompute_modules
        and (name not in _RECOMPUTED_IN or any(map(job.model.uses, _RECOMPUTED_IN[name])))
    ]
    if job.recompute == "full" and job.recompute_layers != 0:
        yield "recompute-granularity", "full"
        yield "recompute-method", "block" if job.recompute_layers else "uniform"
        yield "recompute-num-layers", job.recompute_layers or job.recompute_every
    elif job.recompute in ("selective", "per-op") and modules:
        yield "recompute-granularity", "selective"
        yield "recompute-modules", *modules
    if "activations" in job.offload and "training.offload" not in refused:
        most = job.model.layers - 1  # the last layer's are needed at once
        if layers := most if job.offload_layers is None else min(job.offload_layers, most):
            yield "cpu-offloading-num-layers", layers


def dispatch_flags(job: Job) -> Iterator[Flag]:
    """How tokens reach their experts, and the experts' kernels."""
    name = job.dispatcher if job.mesh.ep > 1 else "all-to-all"
    yield "moe-token-dispatcher-type", _DISPATCHERS.get(name, "flex")
    if name not in _DISPATCHERS:
        yield "moe-flex-dispatcher-backend", name
        yield "moe-router-dtype", "fp32"  # the only dtype of probabilities that they send
    if job.capacity_factor:
        yield "moe-expert-capacity-factor", job.capacity_factor
        if name != "deepep":  # which cannot pad
            yield ("moe-pad-expert-input-to-capacity",)
    yield ("moe-grouped-gemm",)
    yield ("moe-permute-fusion",)
    yield ("moe-router-fusion",)
    if job.fuses("experts") and job.mesh.expert_tp == 1:
        yield ("use-transformer-engine-op-fuser",)
