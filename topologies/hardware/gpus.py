"""Accelerators: datasheet figures, and how close collectives come to them.

Peaks, memory bandwidths and rated power come from stas00/ml-engineering 744d01e and
ai-dynamo/aiconfigurator 095f58a5. SMs come from jax-ml/scaling-book and vendors' datasheets.
Memory is what the driver reports, or nominal for TPUs. The exceptions are these:

- The H800 is taken as an H100. A GB200, B300 or GB300 is taken to have a B200's SMs.
- TPU v6e's figures are the scaling book's, and v7's are from Google Cloud's TPU7x page. Both count
  chips, though JAX shows a v7 chip as two devices.
- The H20's and GeForce cards' peaks (with fp32 accumulation), and some ratings, are from third
  parties' tables. Rubin's are as announced. The MI355X's three passes for tf32 are assumed.
- These datasheet figures are unchecked: all fp32 and tf32 peaks, Rubin's fp4 peak and SMs, and the
  40 GB A100, A800, GH200, A6000, RTX 3090, MI350X and PCIe versions of SXM parts.
- The memory of the B300, GB300, GH200, H20, MI325X, MI350X, MI355X and PCIe cards is unchecked
  against a device.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from math import inf
from typing import NamedTuple

from topologies.hardware.constants import CollectiveFit, collective_fit

# The law of clock against power. All three are assumed.
STATIC_POWER = 0.2  # the share of the rating that memory, links and leakage take at any clock
LOWEST_VOLTAGE = 0.7  # as a share of the voltage at the rating
LOWEST_POWER_LIMIT = 0.25  # as a share of the rating; drivers accept about this much


class Peaks(NamedTuple):
    """Each precision's dense peak, as a multiple of the 16-bit peak. It is 0 if unsupported."""

    fp32: float  # without tensor cores
    tf32: float = 0.5
    fp8: float = 0.0
    mxfp8: float = 0.0
    nvfp4: float = 0.0
    bf16: float = 1.0
    fp16: float = 1.0


@dataclass(frozen=True)
class Gpu:
    """One accelerator."""

    name: str
    flops: float  # dense 16-bit peak
    memory_bytes: float
    memory_bandwidth: float
    peaks: Peaks = Peaks(1, 1, 1, 1, 1)
    sms: int = 0  # streaming multiprocessors, which collectives borrow; 0 if they borrow none
    rated_power_w: float | None = None  # None if it is not published
    architecture: str = ""  # names the cost model's constants for its kernels
    collectives: CollectiveFit | None = None
    attention: str = "flash3"  # its best attention kernel
    compiled: bool = False  # the step is one fused program, whatever the framework
    power_limit_w: float | None = None
    announced: bool = False  # its figures are its maker's, from before any shipped

    @property
    def is_ideal(self) -> bool:
        """Whether it reaches its peaks and has no overheads."""
        return not self.architecture

    def supports(self, precision: str) -> bool:
        """Whether it can multiply matrices in this precision."""
        return bool(getattr(self.peaks, precision))

    def peak_flops(self, precision: str) -> float:
        """The dense peak. A precision that it does not support runs at the 16-bit peak."""
        return self.flops * float(getattr(self.peaks, precision) or 1)

    @property
    def clock_share(self) -> float:
        """The clock that its power limit leaves to work that would just draw its rating."""
        return self.clock_under(1.0)

    def clock_under(self, load: float) -> float:
        """The share of its clock that it sustains, under work that needs `load` times the
        switching power that its rating allows.

        Switching power is proportional to the clock times the square of the voltage. The voltage
        falls with the clock until it reaches its floor.
        """
        limit_w, rated_w = self.power_limit_w, self.rated_power_w
        allowed = min(1.0, limit_w / rated_w) if limit_w and rated_w else 1.0
        switching = (allowed - STATIC_POWER) / (1 - STATIC_POWER) / load if load else 1.0
        return min(1.0, float(switching ** (1 / 3)), switching / LOWEST_VOLTAGE**2)


_RCCL = collective_fit("cdna3")
_XLA = collective_fit("tpu")
_AMPERE = collective_fit("ampere")  # also stands for the NVIDIA GPUs that have no fit of their own
_HOPPER = collective_fit("hopper")
_BLACKWELL = collective_fit("blackwell")


def _tpu(name: str, flops: float, gib: int, bandwidth: float, fp8: float, kernels: str) -> Gpu:
    """A TPU multiplies in bf16. XLA takes three passes for tf32's accuracy, and six for fp32's."""
    peaks = Peaks(1 / 6, 1 / 3, fp8)
    return Gpu(name, flops, gib * 2**30, bandwidth, peaks, 0, None, kernels, _XLA, compiled=True)


# fmt: off
_A100 = Gpu("a100", 312e12, 85.1e9, 2039e9, Peaks(19.5 / 312),
            108, 400, "ampere", _AMPERE, "flash2")
_H100 = Gpu("h100", 989e12, 85.05e9, 3350e9, Peaks(67 / 989, fp8=2),
            132, 700, "hopper", _HOPPER)
_B200 = Gpu("b200", 2250e12, 191.5e9, 8000e9, Peaks(75 / 2250, fp8=2, mxfp8=2, nvfp4=4),
            148, 1000, "blackwell", _BLACKWELL)
_B300 = Gpu("b300", 2250e12, 288.4e9, 7700e9, _B200.peaks._replace(nvfp4=6),
            148, 1100, "blackwell-ultra", _BLACKWELL)
_MI300X = Gpu("mi300x", 1307e12, 206.1e9, 5300e9, Peaks(163.4 / 1307, fp8=2),
              304, 750, "cdna3", _RCCL, "flash2")
_MI355X = Gpu("mi355x", 2500e12, 309.2e9, 8000e9, Peaks(157.3 / 2500, tf32=1 / 3, fp8=2, mxfp8=2),
              256, 1400, "cdna4", _RCCL)
_H100_PCIE = Gpu("h100-pcie", 756e12, 85.05e9, 2000e9, Peaks(51.2 / 756, fp8=2),
                 114, 350, "hopper", _HOPPER)

GPUS: Mapping[str, Gpu] = {gpu.name: gpu for gpu in (
    Gpu("v100", 125e12, 34.09e9, 900e9, Peaks(15.7 / 125, tf32=0, bf16=0),
        80, 300, "volta", _AMPERE, "unfused"),
    _A100,
    replace(_A100, name="a100-40gb", memory_bytes=42.5e9, memory_bandwidth=1555e9),
    replace(_A100, name="a800"),
    _H100,
    _H100_PCIE,
    replace(_H100, name="gh200", memory_bytes=102.0e9, memory_bandwidth=4000e9),
    replace(_H100, name="h200", memory_bytes=150.1e9, memory_bandwidth=4800e9),
    replace(_H100, name="h800", memory_bytes=84.94e9),
    Gpu("h20", 148e12, 102.0e9, 4000e9, Peaks(44 / 148, fp8=2),
        78, 400, "h20", _HOPPER),
    _B200,
    replace(_B200, name="gb200", flops=2500e12, memory_bytes=198.7e9, rated_power_w=1200),
    _B300,
    replace(_B300, name="gb300", flops=2500e12, memory_bytes=298.0e9, memory_bandwidth=8000e9,
            rated_power_w=1400),
    Gpu("rubin", 4000e12, 288e9, 22e12, Peaks(130 / 4000, fp8=4.375, mxfp8=4.375, nvfp4=8.75),
        224, None, "blackwell-ultra", _BLACKWELL, announced=True),
    Gpu("a6000", 154.8e12, 51.0e9, 768e9, Peaks(0.25),
        84, 300, "l40s", _AMPERE, "flash2"),
    Gpu("l40s", 362e12, 47.7e9, 864e9, Peaks(91.6 / 362, fp8=2),
        142, 350, "l40s", _AMPERE, "flash2"),
    Gpu("rtx3090", 71e12, 25.4e9, 936e9, Peaks(0.5),
        82, 350, "geforce", _AMPERE, "flash2"),
    Gpu("rtx4090", 165e12, 25.4e9, 1008e9, Peaks(0.5, fp8=2),
        128, 450, "geforce", _AMPERE, "flash2"),
    Gpu("rtx5090", 210e12, 33.7e9, 1792e9, Peaks(0.5, fp8=2, mxfp8=2, nvfp4=8),
        170, 575, "geforce", _AMPERE, "flash2"),
    _MI300X,
    replace(_MI300X, name="mi325x", memory_bytes=274.9e9, memory_bandwidth=6000e9,
            rated_power_w=1000, architecture="mi325x"),
    replace(_MI355X, name="mi350x", flops=2300e12, rated_power_w=1000),
    _MI355X,
    _tpu("tpu-v4", 275e12, 32, 1200e9, 0, "tpu"),
    _tpu("tpu-v5e", 197e12, 16, 820e9, 0, "tpu"),
    _tpu("tpu-v5p", 459e12, 95, 2760e9, 0, "tpu"),
    _tpu("tpu-v6e", 918e12, 32, 1640e9, 1, "tpu-256"),
    _tpu("tpu-v7", 2307e12, 192, 7380e9, 2, "tpu-256"),
    Gpu("ideal", 100e12, inf, inf),
)}

# The PCIe cards that are sold under the name of an SXM module.
PCIE_PARTS: Mapping[str, Gpu] = {
    "v100": replace(GPUS["v100"], flops=112e12, rated_power_w=250),
    "a100": replace(_A100, memory_bandwidth=1935e9, rated_power_w=300),
    "a100-40gb": replace(GPUS["a100-40gb"], rated_power_w=250),
    "a800": replace(GPUS["a800"], memory_bandwidth=1935e9, rated_power_w=300),
    "h100": _H100_PCIE,
    "h800": replace(_H100_PCIE, name="h800"),
    "h200": replace(GPUS["h200"], flops=835e12, rated_power_w=600),
}
# fmt: on


def powered_flops(gpu: Gpu, flops_per_watt: float) -> float:
    """The FLOP/s that its rated power feeds at the full clock, or 0 if that is not known.

    A GPU whose peak was changed is taken to be that much more efficient, and not starved of power.
    """
    parts = (each for each in (GPUS.get(gpu.name), PCIE_PARTS.get(gpu.name)) if each)
    shipped = next((each for each in parts if each.rated_power_w == gpu.rated_power_w), gpu)
    return flops_per_watt * (gpu.rated_power_w or 0) * gpu.flops / shipped.flops
