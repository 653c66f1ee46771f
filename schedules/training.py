"""The keys of a scenario's `training` section."""

from dataclasses import dataclass
from typing import Any

from schedules import conditions as when
from schedules.keys import Condition, key
from schedules.optimizers.registry import OPTIMIZERS

_DTYPES = {
    "choices": ("bf16", "fp16", "fp8", "fp32"),
    "aliases": {"bfloat16": "bf16", "float16": "fp16", "float32": "fp32"},
}


_CHANGES_BYTES = Condition(
    lambda job: job.model.has_shape or job.precision != "fp8",
    "as fp8 on a profiled model, whose GEMMs were timed as they are",
)
_REAL_KERNELS = Condition(
    lambda job: job.attention == "unfused" or not job.on_ideal_gpu,
    "on the ideal GPU, where all fused kernels reach the peak",
    quiet=True,
)
_SHAPE_IF_SELECTIVE = Condition(
    lambda job: job.model.has_shape or job.recompute != "selective",
    "as selective on a profiled model",
    "use full",
)
_ATTENTION = when.sublayer("attention", "mla")


def _grad_dtype(known: Any) -> str:
    framework = known.framework
    dtype: str = "bf16" if known.precision == "fp8" else known.precision
    fp32_weights = framework.fp32_weights and known.zero < framework.fsdp_from_stage
    return "fp32" if fp32_weights or (framework.fp32_gradients and dtype == "bf16") else dtype


@dataclass(frozen=True, kw_only=True)
class Training:
    """A default that is a function also sees `framework`, `zero` and `gpu_attention`."""

    precision: str = key(
        "bf16",
        "of weights and activations; fp8 applies to the layers' GEMMs",
        applies=(when.WEIGHTS, _CHANGES_BYTES),
        **_DTYPES,
    )
    grad_dtype: str = key(
        _grad_dtype,
        "in which gradients are reduced (the framework's)",
        applies=(when.WEIGHTS,),
        **_DTYPES,
    )
    optimizer: str = key(
        "adam", "what updates the weights", choices=OPTIMIZERS, applies=(when.WEIGHTS,)
    )
    moment_dtype: str = key("fp32", "of Adam's moments", applies=(when.WEIGHTS,), **_DTYPES)
    attention: str = key(
        lambda known: known.gpu_attention,
        "the attention kernel (the GPU's best)",
        choices=("unfused", "flash2", "flash3"),
        aliases={"cudnn": "flash3"},
        applies=(when.SHAPE, _ATTENTION, _REAL_KERNELS),
    )
    dropout: bool = key(False, "on attention and residuals", applies=(when.SHAPE,))
    recompute: str = key(
        "none",
        "what the backward computes again",
        choices=("none", "selective", "full"),
        aliases={"false": "none"},
        applies=(_SHAPE_IF_SELECTIVE,),
    )
    recompute_modules: frozenset[str] = key(
        frozenset({"attention"}),
        "what `selective` recomputes",
        choices=("attention", "norm", "activation", "mla"),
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
    offload: frozenset[str] = key(
        frozenset(), "what is kept in host memory", choices=("activations", "optimizer")
    )
    dispatch_sync_s: float = key(
        0,
        "time that the GPU waits for the host before each expert dispatch",
        name="dispatch_sync",
        unit="time",
        applies=(when.EP,),
    )

    def recomputes(self, module: str) -> bool:
        """Whether selective recomputation runs this module's forward again."""
        return self.recompute == "selective" and module in self.recompute_modules
