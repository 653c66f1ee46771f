"""The keys of a scenario's `training` section."""

from dataclasses import dataclass
from typing import Any

from schedules.keys import key

_DTYPES = {
    "choices": ("bf16", "fp16", "fp8", "fp32"),
    "aliases": {"bfloat16": "bf16", "float16": "fp16", "float32": "fp32"},
}


def _grad_dtype(known: Any) -> str:
    framework = known.framework
    dtype: str = "bf16" if known.precision == "fp8" else known.precision
    fp32_weights = framework.fp32_weights and known.zero < framework.fsdp_from_stage
    return "fp32" if fp32_weights or (framework.fp32_gradients and dtype == "bf16") else dtype


@dataclass(frozen=True, kw_only=True)
class Training:
    """A default that is a function also sees `framework`, `zero` and `gpu_attention`."""

    precision: str = key(
        "bf16", "of weights and activations; fp8 applies to the layers' GEMMs", **_DTYPES
    )
    grad_dtype: str = key(
        _grad_dtype, "in which gradients are reduced (the framework's)", **_DTYPES
    )
    moment_dtype: str = key("fp32", "of Adam's moments", **_DTYPES)
    attention: str = key(
        lambda known: known.gpu_attention,
        "the attention kernel (the GPU's best)",
        choices=("unfused", "flash2", "flash3"),
        aliases={"cudnn": "flash3"},
    )
    dropout: bool = key(False, "on attention and residuals")
    recompute: str = key(
        "none",
        "what the backward computes again",
        choices=("none", "selective", "full"),
        aliases={"false": "none"},
    )
    recompute_modules: frozenset[str] = key(
        frozenset({"attention"}),
        "what `selective` recomputes",
        choices=("attention", "norm", "activation", "mla"),
    )
    recompute_layers: int | None = key(
        None, "how many of a stage's layers `full` applies to (all)", least=0
    )
    recompute_every: int = key(1, "`full` keeps the input of every k-th layer only")
    offload: frozenset[str] = key(
        frozenset(), "what is kept in host memory", choices=("activations", "optimizer")
    )
    dispatch_sync_s: float = key(
        0,
        "time that the GPU waits for the host before each expert dispatch",
        name="dispatch_sync",
        unit="time",
    )

    def recomputes(self, module: str) -> bool:
        """Whether selective recomputation runs this module's forward again."""
        return self.recompute == "selective" and module in self.recompute_modules
