"""The keys of a scenario's `training` section. docs/models.md says how they are modelled."""

from dataclasses import dataclass
from typing import Any

from schedules import conditions as when
from schedules.kernels import BYTES, QUANTIZED
from schedules.keys import Condition, key
from schedules.optimizers.registry import OPTIMIZERS

_ALIASES = {"bfloat16": "bf16", "float16": "fp16", "float32": "fp32"}
_DTYPES = {"choices": ("bf16", "fp16", "fp8", "fp32"), "aliases": _ALIASES}

_WIRE_BYTES = {"fp32": 4, "bf16": 2, "fp16": 2, "fp8": 1, "int8": 1, "fp4": 0.5}
OUTER_STATE_BYTES = 8  # DiLoCo's last common weights and their momentum, in fp32

_TIMED_AS_THEY_ARE = Condition(
    lambda job: job.model.has_shape or job.precision not in QUANTIZED,
    "on a profiled model, whose GEMMs were timed as they are",
    quiet=True,
)
_REAL_KERNELS = Condition(
    lambda job: job.attention == "unfused" or not job.on_ideal_gpu,
    "on the ideal GPU, where all fused kernels reach the peak",
    quiet=True,
)
_SHAPE_TO_SELECT = Condition(
    lambda job: job.model.has_shape or job.recompute in ("none", "full"),
    "on a profiled model, whose layers have no parts to choose from",
    "use full",
    quiet=True,
)
_ATTENTION = when.sublayer("attention", "mla", "dsa")
_EXPERTS = when.sublayer("experts", otherwise="without model.experts")
_FP8 = Condition(lambda job: job.precision == "fp8", "unless precision is fp8")
_QUANTIZED = Condition(lambda job: job.precision in QUANTIZED, "without fp8, mxfp8 or nvfp4")
_UNFUSED = Condition(
    lambda job: not job.framework.layers.fuses_all,
    "under a framework whose kernels are fused already",
)
_LAUNCHED = Condition(
    lambda job: job.framework.real and not job.framework.layers.compiled and not job.on_ideal_gpu,
    "where the host launches no kernels one by one",
)
_HAS_MASTER = Condition(lambda job: job.activation_dtype != "fp32", "on fp32 weights", quiet=True)
_SIZED_MOMENTS = Condition(lambda job: job.optimizer != "adam8bit", "under adam8bit", quiet=True)
_UNPACKED = Condition(lambda job: not job.lora or job.lora.base != "nf4", "on nf4 weights")
_CHUNKED = Condition(lambda job: job.loss == "chunked", "without loss: chunked")
_KEEPS = Condition(lambda job: job.keep, "without training.keep")
_SITES = Condition(lambda job: job.sites > 1, "unless the job spans cluster.sites")
_PERIODIC = Condition(
    lambda job: job.diloco,
    "with every: 1, which is plain data parallelism",
    "raise training.sync.every",
    quiet=True,
)
_OFFLOADS = Condition(
    lambda job: "activations" in job.offload or (job.offloads_kept and job.model.has_shape),
    "unless activations are offloaded",
)


def activation_dtype_of(precision: str) -> str:
    """The dtype of activations. A quantized precision applies only to the operands of GEMMs."""
    return "bf16" if precision in QUANTIZED else "fp32" if precision == "tf32" else precision


def _master_dtype(known: Any) -> str:
    sharding = known.framework.sharding
    if known.framework.layers.loads == "16 bits" and sharding.fp32_weights:
        # accelerate upcasts the weights under FSDP, and peft its adapters. fp16 needs fp32 ones.
        is_upcast = known.zero >= sharding.fsdp_from_stage or known.given.get("lora") is not None
        return "none" if known.precision == "bf16" and not is_upcast else "fp32"
    # Megatron takes 16-bit moments only in its precision-aware optimizer, which stores the master
    # copy as the 16 bits that the weight lacks.
    is_precision_aware = known.given.get("moment_dtype") not in (None, "fp32")
    return "bf16" if sharding.master_remainders and is_precision_aware else "fp32"


def _lora_base(known: Any) -> str:
    stack = known.framework  # DeepSpeed casts the whole model to 16 bits
    is_fp32 = stack.layers.loads == "fp32" and stack.sharding.fp32_weights
    return "fp32" if is_fp32 and known.master_dtype == "fp32" else "bf16"


def _grad_dtype(known: Any) -> str:
    sharding, dtype = known.framework.sharding, activation_dtype_of(known.precision)
    if known.master_dtype == "none" or (sharding.fp32_weights and known.master_dtype == "bf16"):
        return dtype
    fp32_weights = sharding.fp32_weights and known.zero < sharding.fsdp_from_stage
    return "fp32" if fp32_weights or (sharding.fp32_gradients and dtype == "bf16") else dtype


def _reduce_dtype(known: Any) -> str:
    in_fp32 = known.framework.sharding.fp32_reduction_under_cp and known.mesh.cp > 1
    return "fp32" if in_fp32 else str(known.grad_dtype)


def _cuda_graphs(known: Any) -> frozenset[str]:
    return frozenset(["step"] * (known.framework.layers.captures_step and known.mesh.ep == 1))


def _moment_dtype(known: Any) -> str:
    return activation_dtype_of(known.precision) if known.master_dtype == "none" else "fp32"


@dataclass(frozen=True, kw_only=True)
class Lora:
    """Low-rank adapters on frozen weights (Hu et al., arXiv:2106.09685). Defaults are peft's."""

    rank: int = key(8, "each adapter's rank")
    targets: frozenset[str] = key(
        lambda known: known.framework.layers.lora_targets,
        "the projections that get adapters (q, v; under torchtitan, k too)",
        choices=("q", "k", "v", "out", "mlp"),
        aliases={"qproj": "q", "kproj": "k", "vproj": "v", "o": "out", "oproj": "out"},
    )
    base: str = key(
        _lora_base,
        "the frozen weights' type, nf4 for QLoRA (bf16; under trl, fp32)",
        choices=("bf16", "nf4", "fp32"),
    )


@dataclass(frozen=True, kw_only=True)
class Sync:
    """DiLoCo: each site trains by itself, and the sites average their progress now and then."""

    every: int = key(1, "steps between synchronisations; 1 is plain data parallelism (1)")
    fragments: int = key(1, "pieces of the model that are sent in turn", applies=(_PERIODIC,))
    delay: int = key(0, "steps for which one may stay in flight", least=0, applies=(_PERIODIC,))
    dtype: str = key(
        "fp32", "on the wire", choices=tuple(_WIRE_BYTES), aliases=_ALIASES, applies=(_PERIODIC,)
    )

    @property
    def interval(self) -> int:
        """The steps from one fragment to the next."""
        return self.every // self.fragments

    @property
    def wire_bytes(self) -> float:
        return _WIRE_BYTES[self.dtype]


@dataclass(frozen=True, kw_only=True)
class Training:
    """A default that is a function also sees the arguments of `job.training_values`."""

    # Precision
    precision: str = key(
        "bf16",
        "the type of weights and activations, or, below 16 bits, of the layers' GEMMs",
        choices=("bf16", "fp16", "fp32", "tf32", *QUANTIZED),
        aliases=_ALIASES,
        applies=(when.WEIGHTS, _TIMED_AS_THEY_ARE),
    )
    fp8_scaling: str = key(
        "tensor",
        "what each fp8 scale covers",
        choices=("tensor", "row", "block"),
        aliases={"tensorwise": "tensor", "rowwise": "row", "blockwise": "block"},
        applies=(when.SHAPE, _FP8),
    )
    fp8_gather: bool = key(
        False,
        "ZeRO gathers the layers' weights quantized",
        applies=(when.SHAPE, _QUANTIZED, when.ZERO, _UNPACKED),
    )
    fp8_attention: bool = key(
        False, "attention's GEMMs run in fp8 too", applies=(when.SHAPE, _QUANTIZED, _ATTENTION)
    )
    bf16_layers: int = key(
        0, "how many last layers stay in bf16", least=0, applies=(when.SHAPE, _QUANTIZED)
    )

    # Model state
    master_dtype: str = key(
        _master_dtype,
        "the optimizer's copy of the weights (fp32; under megatron, bf16 with 16-bit moments;"
        " under transformers, none without FSDP, DeepSpeed or LoRA)",
        choices=("fp32", "bf16", "none"),
        aliases={**_ALIASES, "false": "none"},
        applies=(when.WEIGHTS, _HAS_MASTER),
    )
    grad_dtype: str = key(
        _grad_dtype,
        "how gradients are reduced, and kept unless the weights are fp32 (the framework's)",
        applies=(when.WEIGHTS,),
        **_DTYPES,
    )
    reduce_dtype: str = key(
        _reduce_dtype,
        "how they are reduced, if that differs (grad_dtype)",
        applies=(when.WEIGHTS, when.REPLICAS),
        **_DTYPES,
    )
    optimizer: str = key(
        "adam",
        "what updates the weights",
        choices=OPTIMIZERS,
        aliases={"adamw": "adam", "adamw8bit": "adam8bit"},
        applies=(when.WEIGHTS,),
    )
    moment_dtype: str = key(
        _moment_dtype,
        "the optimizer's moments (fp32, or the weights' without a master copy)",
        applies=(when.WEIGHTS, _SIZED_MOMENTS),
        **_DTYPES,
    )
    optimizer_in_backward: bool = key(
        False, "each layer's gradient is applied and freed at once", applies=(when.WEIGHTS,)
    )
    lora: Lora | None = key(None, "train low-rank adapters, and freeze all other weights")

    # Kernels
    attention: str = key(
        lambda known: known.gpu_attention,
        "the attention kernel (the GPU's best)",
        choices=("unfused", "flash2", "flash3"),
        aliases={"cudnn": "flash3"},
        applies=(when.SHAPE, _ATTENTION, _REAL_KERNELS),
    )
    dropout: bool = key(False, "on attention and residuals", applies=(when.SHAPE,))
    compile: bool = key(False, "torch.compile on each layer", applies=(when.SHAPE, _UNFUSED))
    fusions: frozenset[str] = key(
        frozenset(),
        "fused kernels beyond the framework's own",
        choices=("norm", "rotary", "experts", "optimizer"),
    )
    cuda_graphs: frozenset[str] = key(
        _cuda_graphs,
        "what is replayed from CUDA graphs (none; under torchtitan without ep, step)",
        choices=("attention", "mlp", "router", "mamba", "step"),
        applies=(when.SHAPE, _LAUNCHED),
    )
    loss: str = key(
        lambda known: known.framework.layers.loss,
        "how the head's logits become the loss (the framework's)",
        choices=("plain", "fused", "chunked", "fused-linear"),
        applies=(when.SHAPE,),
    )
    loss_chunks: int = key(8, "pieces of a chunked loss", applies=(when.SHAPE, _CHUNKED))

    # Recomputation and offload
    recompute: str = key(
        lambda known: known.framework.layers.recompute,
        "what the backward computes again (the framework's)",
        choices=("none", "selective", "per-op", "full"),
        aliases={"false": "none"},
        applies=(_SHAPE_TO_SELECT,),
    )
    recompute_modules: frozenset[str] = key(
        lambda known: known.framework.layers.recompute_modules,
        "what `selective` recomputes (attention; under torchtitan, norm and activation)",
        choices=("attention", "norm", "activation", "mla", "mlp", "moe", "shared_experts"),
        applies=(when.SELECTIVE, when.quiet(when.SHAPE)),
    )
    recompute_layers: int | None = key(
        None,
        "how many of a stage's layers `full` applies to (all)",
        least=0,
        applies=(when.FULL_RECOMPUTE,),
    )
    recompute_every: int = key(
        1, "`full` keeps the input of every k-th layer only", applies=(when.FULL_RECOMPUTE,)
    )
    keep: frozenset[str] = key(
        frozenset(),
        "outputs that `full` keeps, and does not compute again",
        choices=("q", "k", "v", "attention", "out", "mlp_out"),
        applies=(when.SHAPE, when.FULL_RECOMPUTE),
    )
    keep_on_host: bool = key(
        False,
        "those outputs wait in host memory",
        applies=(when.SHAPE, when.FULL_RECOMPUTE, _KEEPS),
    )
    offload: frozenset[str] = key(
        frozenset(),
        "what is kept in host memory",
        choices=("activations", "optimizer", "parameters"),
    )
    offload_layers: int | None = key(
        None,
        "how many of a stage's layers offload activations (all)",
        least=0,
        applies=(_OFFLOADS,),
    )

    # Experts
    dispatcher: str = key(
        lambda known: known.framework.layers.dispatcher,
        "how tokens reach their experts (all-to-all; deepep under hai-llm)",
        choices=("all-to-all", "all-gather", "deepep", "hybridep"),
        applies=(_EXPERTS, when.EP),
    )
    capacity_factor: float | None = key(
        None,
        "each expert is padded or cut to this multiple of the mean load (no limit)",
        least=0.01,
        most=1000,
        applies=(_EXPERTS,),
    )
    dispatch_sync_s: float = key(
        0,
        "a further wait for the host before each dispatch",
        name="dispatch_sync",
        unit="time",
        applies=(when.EP,),
    )

    # Sites
    sync: Sync | None = key(
        None, "DiLoCo: the sites synchronise only now and then", applies=(when.WEIGHTS, _SITES)
    )

    @property
    def activation_dtype(self) -> str:
        return activation_dtype_of(self.precision)

    @property
    def element_bytes(self) -> int:
        return int(BYTES[self.activation_dtype])

    @property
    def offloads_kept(self) -> bool:
        """Whether some outputs that `full` keeps wait in host memory."""
        return self.keep_on_host and bool(self.keep) and self.recompute == "full"

    @property
    def uses_host_memory(self) -> bool:
        return bool(self.offload or self.offloads_kept)

    def recomputes(self, module: str) -> bool:
        """Whether selective recomputation runs this module's forward again."""
        return self.recompute == "selective" and module in self.recompute_modules
