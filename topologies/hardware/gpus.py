"""Accelerators: datasheet figures, and how close collectives come to them.

docs/constants.md gives the source of every figure.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from math import inf

from topologies.hardware.constants import CollectiveFit, collective_fit


@dataclass(frozen=True)
class Gpu:
    """One accelerator."""

    name: str
    flops: float  # dense 16-bit peak
    memory_bytes: float
    memory_bandwidth: float
    sms: int = 0  # streaming multiprocessors, which collectives borrow; 0 if they borrow none
    has_fp8: bool = False
    attention: str = "flash3"  # its best attention kernel
    architecture: str = ""  # names the cost model's constants for its kernels
    collectives: CollectiveFit | None = None
    compiled: bool = False  # the step is one fused program, whatever the framework

    @property
    def is_ideal(self) -> bool:
        """Whether it reaches its peaks and has no overheads."""
        return not self.architecture

    def peak_flops(self, precision: str) -> float:
        """The dense peak. fp32 means TF32, at half the 16-bit rate."""
        if precision == "fp8" and self.has_fp8:
            return 2 * self.flops
        return self.flops / 2 if precision == "fp32" and not self.is_ideal else self.flops


_RCCL = collective_fit("cdna3")
_XLA = collective_fit("tpu")
_NCCL_AMPERE = collective_fit("ampere")
_NCCL_HOPPER = collective_fit("hopper")
_NCCL_BLACKWELL = collective_fit("blackwell")

_A100 = Gpu("a100", 312e12, 85.1e9, 2039e9, 108, False, "flash2", "ampere", _NCCL_AMPERE)
_H100 = Gpu("h100", 989e12, 85.05e9, 3350e9, 132, True, "flash3", "hopper", _NCCL_HOPPER)
_B200 = Gpu("b200", 2250e12, 191.5e9, 8000e9, 148, True, "flash3", "blackwell", _NCCL_BLACKWELL)

GPUS: Mapping[str, Gpu] = {
    gpu.name: gpu
    for gpu in (
        _A100,
        replace(_A100, name="a100-40gb", memory_bytes=42.5e9, memory_bandwidth=1555e9),
        _H100,
        replace(_H100, name="h200", memory_bytes=150.1e9, memory_bandwidth=4800e9),
        replace(_H100, name="h800", memory_bytes=84.94e9),
        _B200,
        replace(_B200, name="gb200", flops=2500e12, memory_bytes=198.7e9),
        Gpu("mi300x", 1307e12, 206.1e9, 5300e9, 304, True, "flash2", "cdna3", _RCCL),
        Gpu(
            "tpu-v4",
            275e12,
            32 * 2**30,
            1200e9,
            architecture="tpu",
            compiled=True,
            collectives=_XLA,
        ),
        Gpu(
            "tpu-v5e",
            197e12,
            16 * 2**30,
            820e9,
            architecture="tpu",
            compiled=True,
            collectives=_XLA,
        ),
        Gpu(
            "tpu-v5p",
            459e12,
            95 * 2**30,
            2760e9,
            architecture="tpu",
            compiled=True,
            collectives=_XLA,
        ),
        Gpu("ideal", 100e12, inf, inf),
    )
}
