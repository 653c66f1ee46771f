"""How long kernels take on a GPU. docs/models.md explains each term."""

from math import ceil

from schedules.kernels import BYTES, Attention, Elementwise, Gemm, Kernel
from schedules.ops import Compute
from topologies.gpus import Gpu, KernelFit

TILE = 128  # a GEMM's output is cut into square tiles, one for each SM at a time
FLASH_BACKWARD = 3.0  # its time over the forward's


def compute_s(op: Compute, gpu: Gpu) -> float:
    return op.time_s + sum(kernel_s(kernel, gpu) for kernel in op.kernels)


def kernel_s(kernel: Kernel, gpu: Gpu) -> float:
    fit = gpu.kernels
    if isinstance(kernel, Elementwise):
        if fit is None or not kernel.size_bytes:
            return kernel.size_bytes / gpu.memory_bandwidth
        return fit.overhead_s + kernel.size_bytes / (fit.streaming * gpu.memory_bandwidth)
    if fit is None:
        return kernel.flops / gpu.flops
    if isinstance(kernel, Gemm):
        return _gemm_s(kernel, gpu, fit)
    return _unfused_s(kernel, gpu) if kernel.style == "unfused" else _flash_s(kernel, gpu, fit)


def _gemm_s(gemm: Gemm, gpu: Gpu, fit: KernelFit) -> float:
    m, n, k, precision, count = gemm
    if not gemm.flops:
        return 0.0
    efficiency = fit.gemm_fp8 if precision == "fp8" else fit.gemm
    waves = ceil(m / TILE) * ceil(n / TILE) * max(count, 1) / max(gpu.sms, 1)
    idle = (ceil(waves) / waves) ** fit.wave_exponent
    math_s = gemm.flops / (efficiency * gpu.peak_flops(precision))
    math_s *= (1 + fit.gemm_half_depth / k) * idle
    size_bytes = count * (BYTES[precision] * (m + n) * k + max(2, BYTES[precision]) * m * n)
    memory_s = size_bytes / (fit.streaming * gpu.memory_bandwidth)
    return fit.overhead_s * min(count, 1) + max(math_s, memory_s)


def _flash_s(kernel: Attention, gpu: Gpu, fit: KernelFit) -> float:
    efficiency = fit.flash2 if kernel.style == "flash2" else fit.flash3
    span = 2 * kernel.keys * kernel.visible
    forward_s = kernel._replace(backward=False).flops / (
        efficiency * gpu.peak_flops(kernel.precision)
    )
    forward_s *= 1 + fit.attention_half_length / span
    return fit.overhead_s + forward_s * (FLASH_BACKWARD if kernel.backward else 1)


def _unfused_s(kernel: Attention, gpu: Gpu) -> float:
    """Two batched GEMMs, with the whole score matrix passing through memory between them."""
    _, heads, queries, keys, _, key_dim, value_dim, precision, dropout, backward = kernel
    scores_bytes = heads * queries * keys * BYTES[precision]
    kernels: list[Kernel] = [
        Gemm(queries, keys, key_dim, precision, heads),
        Gemm(queries, value_dim, keys, precision, heads),
    ]
    if backward:
        kernels *= 2
    kernels.append(Elementwise((3 if backward else 2) * scores_bytes))  # softmax
    if dropout:
        kernels.append(Elementwise(2.5 * scores_bytes))
    return sum(kernel_s(each, gpu) for each in kernels)
