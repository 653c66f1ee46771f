"""How long each kind of kernel takes on a real GPU.

A new kind is a class in `schedules.kernels`, and one function registered here.
"""

from functools import singledispatch
from math import ceil, inf
from typing import NamedTuple

from schedules.kernels import (
    BYTES,
    QUANTIZED,
    Attention,
    CacheRead,
    Elementwise,
    Gemm,
    HostUpdate,
    Kernel,
)
from simulator.cost.constants import Common, KernelFit, Software
from topologies.hardware.gpus import Gpu

TILE = 128  # a GEMM's output is cut into square tiles, one for each SM at a time
FLASH_WIDTH = 128  # the head width at which attention's efficiency is quoted
# The kinds of element-wise kernel that are slower than plain streaming, with the constant for each.
_ACCESS = {"norm": "norm", "loss": "loss", "optimizer": "optimizer"}
_ACCESS |= dict.fromkeys(("rotary", "copy", "bias", "permute", "embedding"), "strided")


class Device(NamedTuple):
    """A GPU under a framework, with the constants of both."""

    gpu: Gpu
    fit: KernelFit
    software: Software
    common: Common
    ranks_per_host: int = 1
    clock: float = 1.0  # the share of the full clock that its power allows

    def flops(self, precision: str) -> float:
        """The peak at the clock that the GPU sustains."""
        return self.gpu.peak_flops(precision) * self.clock

    def stream_s(self, size_bytes: float) -> float:
        """The time to read or write this many bytes of the GPU's memory."""
        return size_bytes / (self.fit.streaming * self.gpu.memory_bandwidth)


def ideal_s(kernel: Kernel, gpu: Gpu) -> float:
    """A kernel's time on a GPU that reaches its peaks."""
    if isinstance(kernel, Elementwise):
        return kernel.size_bytes / gpu.memory_bandwidth
    if isinstance(kernel, CacheRead):
        return max(kernel.size_bytes / gpu.memory_bandwidth, kernel.flops / gpu.flops)
    return kernel.flops / gpu.flops


def peak_s(kernel: Gemm | Attention, device: Device) -> float:
    """A kernel's time at the peak of its precision. Attention's softmax gains nothing from fp8."""
    time_s = kernel.flops / device.flops(kernel.precision)
    if isinstance(kernel, Attention) and kernel.precision == "fp8":
        share = device.common.softmax_share
        return (1 - share) * time_s + share * kernel.flops / device.flops("bf16")
    return time_s


@singledispatch
def kernel_s(kernel: Kernel, device: Device) -> float:
    """A kernel's time on a real GPU, from the function that is registered for its kind."""
    raise NotImplementedError(f"no cost function is registered for {type(kernel).__name__}")


@kernel_s.register
def _elementwise_s(kernel: Elementwise, device: Device) -> float:
    if not kernel.size_bytes:
        return 0.0
    factor = device.software.elementwise * (1 if kernel.counted else device.common.uncounted)
    if kernel.indexed is None and kernel.kind in _ACCESS:
        factor *= getattr(device.common, _ACCESS[kernel.kind])
    indexing_s = (kernel.indexed or 0) * device.common.indexing_s / (device.gpu.sms or inf)
    streaming_s = factor * (device.stream_s(kernel.size_bytes) + indexing_s)
    return kernel.kernels * device.common.small_kernel_s + streaming_s


@kernel_s.register
def _cache_read_s(kernel: CacheRead, device: Device) -> float:
    # The few queries that share a key fill a whole tile, which a chip as weak as the H20 feels.
    rows = TILE if device.gpu.attention == "flash3" else TILE // 2
    flops = max(kernel.flops, rows * kernel.size_bytes)
    math_s = flops / (device.fit.flash3 * device.flops("bf16"))
    return kernel.launches * device.fit.overhead_s + max(math_s, device.stream_s(kernel.size_bytes))


@kernel_s.register
def _host_update_s(kernel: HostUpdate, device: Device) -> float:
    bandwidth = device.common.host_bandwidth
    bandwidth *= device.common.shared_host if device.ranks_per_host > 1 else 1
    return kernel.size_bytes * device.ranks_per_host / bandwidth


@kernel_s.register
def _gemm_s(gemm: Gemm, device: Device) -> float:
    gpu, fit, software, common = device[:4]
    m, n, k, precision, batch, added_bytes = gemm[:6]
    if not gemm.flops:
        return 0.0
    # A loop runs its products one after another, or a few at once on streams of their own.
    streams = software.expert_streams if gemm.of_experts else 1
    together = max(1, batch if gemm.one_launch else min(batch, streams))
    tile = TILE / 2 if precision == "fp32" else TILE
    waves = ceil(m / tile) * ceil(n / tile) * together / max(gpu.sms, 1)
    math_s = peak_s(gemm, device) / _gemm_share(gemm, device)
    half_depth = fit.gemm_half_depth * gpu.peak_flops(precision) / gpu.flops
    math_s *= (1 + half_depth / k) * (ceil(waves) / waves) ** fit.wave_exponent
    if gemm.of_experts and gemm.one_launch:
        math_s *= software.experts * (1 + common.ragged_rows / min(m, k))
    elif gemm.of_experts and precision == "fp32":  # as much of each last tile is wasted
        math_s *= 1 + common.ragged_rows * tile / TILE / min(m, k)
    size_bytes = batch * (BYTES[precision] * (m + n) * k + max(2, BYTES[precision]) * m * n)
    adding_s = device.stream_s(batch * m * n * 2 * added_bytes)
    less_s, more_s = sorted((software.gemm * math_s, device.stream_s(size_bytes)))
    power = common.roofline_power
    bound_s: float = more_s * (1 + (less_s / more_s) ** power) ** (1 / power)
    bound_s *= common.scan if gemm.of_scan else 1
    return fit.overhead_s * batch / together + bound_s + adding_s


def _gemm_share(gemm: Gemm, device: Device) -> float:
    """The share of its precision's peak that the kernel for this GEMM reaches on large sizes."""
    fit, common = device.fit, device.common
    if gemm.precision == "fp32" and device.gpu.sms:
        return common.fp32_gemm
    share = fit.gemm_fp8 if gemm.precision in QUANTIZED else fit.gemm
    share = (gemm.precision == "nvfp4" and fit.gemm_fp4) or share
    share *= common.row_scaled_gemm if gemm.row_scaled else 1
    if gemm.misaligned:  # an old kernel runs, which newer tensor cores do not speed up
        return min(share / 2, common.misaligned_flops / device.gpu.flops)
    return share


@kernel_s.register
def _attention_s(kernel: Attention, device: Device) -> float:
    return _unfused_s(kernel, device) if kernel.style == "unfused" else _flash_s(kernel, device)


def _flash_s(kernel: Attention, device: Device) -> float:
    fit, software, common = device.fit, device.software, device.common
    if not kernel.visible:  # a ring's step in which no document spans the two ranks
        return fit.overhead_s
    efficiency = fit.flash2 / software.flash2 if kernel.style == "flash2" else fit.flash3
    forward_s = peak_s(kernel._replace(backward=False), device) / efficiency
    forward_s *= 1 + fit.attention_half_length / (2 * kernel.keys * kernel.visible)
    tiles = kernel.heads * ceil(kernel.queries / TILE)
    forward_s *= 1 + common.attention_tail * device.gpu.sms / tiles
    width = min(kernel.value_dim, max(FLASH_WIDTH, fit.widest_head))
    forward_s *= (1 + fit.flash_half_width / width) / (1 + fit.flash_half_width / FLASH_WIDTH)
    passes = (
        common.flash_backward if kernel.backward else 1
    ) + common.flash_dropout * kernel.dropout
    # A backward also sums the output times its gradient, and rounds the queries' gradient.
    elements = kernel.heads * kernel.queries * kernel.key_dim * kernel.backward
    around_s = device.stream_s(common.flash_bytes * elements)
    return fit.overhead_s + software.attention * (forward_s * passes + around_s)


def _unfused_s(kernel: Attention, device: Device) -> float:
    """Two batched GEMMs, with the whole score matrix passing through memory between them."""
    _, heads, queries, keys, _, key_dim, value_dim, precision, dropout, backward = kernel
    scores = Gemm(queries, keys, key_dim, precision, heads, one_launch=True)
    weighted = Gemm(queries, value_dim, keys, precision, heads, one_launch=True)
    gemms_s = (_gemm_s(scores, device) + _gemm_s(weighted, device)) * (2 if backward else 1)
    # Softmax reads and writes the scores, and their gradient; dropout does too, with a mask.
    size_bytes = heads * queries * keys * BYTES[precision] * (2 + backward + 2.5 * dropout)
    softmax_s = 2 * device.fit.overhead_s + device.software.softmax * device.stream_s(size_bytes)
    return gemms_s + device.software.attention * softmax_s
