"""Accelerators: datasheet figures, and how close collectives come to them.

docs/constants.md gives the source of every figure.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from math import inf


@dataclass(frozen=True)
class CollectiveFit:
    """Constants of the collective-time model in `topologies.collectives.phases`.

    benchmarks/fit_collectives.py fits them. Those with defaults are common to all of NCCL's GPUs.
    """

    launch_s: float  # the fixed cost of the quickest protocol
    step_scale: float  # multiplies NCCL's latency for a step inside a domain
    low_latency_rate: float  # the most that the LL protocol moves, bytes/s
    in_switch: float  # share of the scale-up rate that in-switch reduction reaches; 0 if absent
    in_switch_s: float = 9.8e-6  # the fixed cost of in-switch reduction
    tree_step_scale: float = 3.13  # a tree's network step over a ring's
    posting_s: float = 2e-6  # for the CPU to hand a message to a NIC; NCCL's figure, not fitted
    local_copy: float = 0.414  # of a step: moving a member's own piece, which shows in small groups
    pipeline_fill: float = 0.425  # of the geometric mean of latency and transfer time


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


_RCCL = CollectiveFit(8e-6, 2.0, 141e9, 0)
_XLA = CollectiveFit(1e-6, 0.0, inf, 0, posting_s=0, local_copy=0, pipeline_fill=0)
_NCCL_AMPERE = CollectiveFit(9.4e-6, 1.45, 151e9, 0)
_NCCL_HOPPER = CollectiveFit(4.5e-6, 1.39, 183e9, 0.713)
_NCCL_BLACKWELL = CollectiveFit(8.3e-6, 1.82, 369e9, 0.627)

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
