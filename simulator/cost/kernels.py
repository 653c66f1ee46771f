"""How long each kind of kernel takes on a real GPU. docs/accuracy.md explains each term.

A new kind is a class in `schedules.kernels`, and one function registered here.
"""

from functools import singledispatch
from math import ceil
from typing import NamedTuple

from schedules.kernels import BYTES, QUANTIZED, Attention, Elementwise, Gemm, HostUpdate, Kernel
from simulator.cost.constants import Common, KernelFit, Software
from topologies.hardware.gpus import Gpu

TILE = 128  # a GEMM's output is cut into square tiles, one for each SM at a time
FLASH_WIDTH = 128  # the head width at which attention's efficiency is quoted


class Device(NamedTuple):
    """A GPU under a framework, with the constants of both."""

    gpu: Gpu
    fit: KernelFit
    software: Software
    common: Common
    ranks_per_host: int

    def flops(self, precision: str) -> float:
        """The peak at the clock that the GPU's power limit allows."""
        return self.gpu.peak_flops(precision) * self.gpu.clock_share

    def stream_s(self, size_bytes: float) -> float:
        """The time to read or write this many bytes of the GPU's memory."""
        return size_bytes / (self.fit.streaming * self.gpu.memory_bandwidth)


def ideal_s(kernel: Kernel, gpu: Gpu) -> float:
    """A kernel's time on a GPU that reaches its peaks."""
    if isinstance(kernel, Elementwise):
        return kernel.size_bytes / gpu.memory_bandwidth
    return kernel.flops / gpu.flops


@singledispatch
def kernel_s(kernel: Kernel, device: Device) -> float:
    """A kernel's time on a real GPU, from the function that is registered for its kind."""
    raise NotImplementedError(f"no cost function is registered for {type(kernel).__name__}")


@kernel_s.register
def _elementwise_s(kernel: Elementwise, device: Device) -> float:
    if not kernel.size_bytes:
        return 0.0
    factor = device.software.counted if kernel.counted else device.software.elementwise
    streaming_s = factor * device.stream_s(kernel.size_bytes)
    return kernel.kernels * device.fit.overhead_s + streaming_s


@kernel_s.register
def _host_update_s(kernel: HostUpdate, device: Device) -> float:
    return kernel.size_bytes * device.ranks_per_host / device.common.host_bandwidth


@kernel_s.register
def _gemm_s(gemm: Gemm, device: Device) -> float:
    gpu, fit, software, common, _ = device
    m, n, k, precision, batch, added_bytes = gemm[:6]
    if not gemm.flops:
        return 0.0
    efficiency = fit.gemm_fp8 if precision in QUANTIZED else fit.gemm
    efficiency = (precision == "nvfp4" and fit.gemm_fp4) or efficiency
    efficiency *= common.row_scaled_gemm if gemm.row_scaled else 1
    efficiency /= software.experts if gemm.of_experts else 1
    waves = ceil(m / TILE) * ceil(n / TILE) * max(batch, 1) / max(gpu.sms, 1)
    math_s = gemm.flops / (efficiency * device.flops(precision))
    math_s *= (1 + fit.gemm_half_depth / k) * (ceil(waves) / waves) ** fit.wave_exponent
    size_bytes = batch * (BYTES[precision] * (m + n) * k + max(2, BYTES[precision]) * m * n)
    adding_s = device.stream_s(batch * m * n * 2 * added_bytes)
    bound_s = max(software.gemm * math_s, device.stream_s(size_bytes))
    return (
        fit.overhead_s * min(batch, 1) + bound_s * (common.scan if gemm.of_scan else 1) + adding_s
    )


@kernel_s.register
def _attention_s(kernel: Attention, device: Device) -> float:
    return _unfused_s(kernel, device) if kernel.style == "unfused" else _flash_s(kernel, device)


def _flash_s(kernel: Attention, device: Device) -> float:
    _, fit, software, common, _ = device
    if not kernel.visible:  # a ring's step in which no document spans the two ranks
        return fit.overhead_s
    efficiency = fit.flash2 / software.flash2 if kernel.style == "flash2" else fit.flash3
    peak = device.flops(kernel.precision)
    if kernel.precision == "fp8":
        shortened = (1 - common.softmax_share) * device.flops("bf16") / peak
        peak = device.flops("bf16") / (common.softmax_share + shortened)
    forward_s = kernel._replace(backward=False).flops / (efficiency * peak)
    forward_s *= 1 + fit.attention_half_length / (2 * kernel.keys * kernel.visible)
    width = min(kernel.value_dim, max(FLASH_WIDTH, fit.widest_head))
    forward_s *= (1 + fit.flash_half_width / width) / (1 + fit.flash_half_width / FLASH_WIDTH)
    passes = common.flash_backward if kernel.backward else 1
    return fit.overhead_s + software.attention * forward_s * passes


def _unfused_s(kernel: Attention, device: Device) -> float:
    """Two batched GEMMs, with the whole score matrix passing through memory between them."""
    _, heads, queries, keys, _, key_dim, value_dim, precision, dropout, backward = kernel
    scores = Gemm(queries, keys, key_dim, precision, heads)
    weighted = Gemm(queries, value_dim, keys, precision, heads)
    gemms_s = (_gemm_s(scores, device) + _gemm_s(weighted, device)) * (2 if backward else 1)
    # Softmax reads and writes the scores, and their gradient; dropout does too, with a mask.
    size_bytes = heads * queries * keys * BYTES[precision] * (2 + backward + 2.5 * dropout)
    softmax_s = 2 * device.fit.overhead_s + device.software.softmax * device.stream_s(size_bytes)
    return gemms_s + device.software.attention * softmax_s
