"""How long kernels take on a GPU under a software stack. docs/accuracy.md explains each term."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import ceil, log, sqrt

from schedules.frameworks.registry import Software
from schedules.kernels import BYTES, Attention, Elementwise, Gemm, Kernel
from schedules.ops import Block, Compute, Op, Transfer
from topologies.hardware.gpus import Gpu, KernelFit

TILE = 128  # a GEMM's output is cut into square tiles, one for each SM at a time
FLASH_BACKWARD = 3.0  # its time over the forward's
FLASH_HALF_WIDTH = 12  # the head width at which attention would run at half the speed of a wide one
FLASH_WIDTH = 128  # at which its efficiency is quoted
LAUNCHES_PER_TRANSFER = 3.8  # the host's work for a collective, in kernel launches
RESERVED_SMS = 20  # for the all-to-alls of a paired pass, whose other kernels use only the rest
SPEED_SPREAD = 0.014  # the standard deviation of speed between GPUs


@dataclass(frozen=True)
class CostModel:
    """An ideal GPU has no fit: it reaches its peaks, whatever the software."""

    gpu: Gpu
    software: Software = Software()  # noqa: RUF009 - it is frozen
    ranks: int = 1  # that keep in step with this one

    @property
    def _is_eager(self) -> bool:
        """Whether the host launches kernel after kernel."""
        return self.gpu.kernels is not None and not self.gpu.kernels.compiled

    def block_s(self, block: Block) -> list[float]:
        """Each op's time, with any that the GPU spends waiting for the host."""
        ops = [instruction.op for instruction in block.instructions]
        times_s = self._running_s(ops)
        busy_s = sum(times_s)
        if not self._is_launched(ops):
            return times_s
        host_s = self.launching_s(ops)
        shown_s = self.software.launch_shows * host_s
        stretch = 1 + (shown_s + self.software.handover_s * block.follows_transfer) / (busy_s or 1)
        times_s = [time_s * stretch for time_s in times_s]
        if (behind_s := host_s - busy_s - shown_s) <= 0:
            return times_s
        launches = _launches_by_compute(ops)
        each_s = behind_s / sum(launches)
        return [time_s + each_s * count for time_s, count in zip(times_s, launches)]

    def host_wait_s(self, block: Block) -> float:
        """The part of a block in which the GPU has nothing to run, as launches come too slowly."""
        ops = [instruction.op for instruction in block.instructions]
        host_s = self.launching_s(ops) * self._is_launched(ops)
        return max(host_s - sum(self._running_s(ops)), self.software.launch_shows * host_s)

    def _is_launched(self, ops: Sequence[Op]) -> bool:
        return self._is_eager and any(isinstance(op, Compute) and op.kernels for op in ops)

    def _running_s(self, ops: Sequence[Op]) -> list[float]:
        reserves = any(isinstance(op, Transfer) and op.on_reserved_sms for op in ops)
        free = 1 - RESERVED_SMS / self.gpu.sms if reserves and self._is_launched(ops) else 1
        known = {op: self.op_s(op) / free for op in dict.fromkeys(ops)}
        return [known[op] for op in ops]

    def launching_s(self, ops: Sequence[Op]) -> float:
        """What the host takes to launch these ops."""
        return self.software.launch_s * _launches(ops) * self._is_eager

    def op_s(self, op: Op) -> float:
        if not isinstance(op, Compute):
            return 0.0
        kernels_s = sum(map(self._kernel_s, op.kernels))
        if self._is_eager:
            # GPUs differ a little, and the slowest of n sets the pace.
            kernels_s *= 1 + SPEED_SPREAD * sqrt(2 * log(self.ranks))
        return op.time_s + kernels_s

    def _kernel_s(self, kernel: Kernel) -> float:
        gpu, fit = self.gpu, self.gpu.kernels
        if isinstance(kernel, Elementwise):
            if fit is None or not kernel.size_bytes:
                return kernel.size_bytes / gpu.memory_bandwidth
            return fit.overhead_s + self.software.elementwise * self._stream_s(
                kernel.size_bytes, fit
            )
        if fit is None:
            return kernel.flops / gpu.flops
        if isinstance(kernel, Gemm):
            return self._gemm_s(kernel, fit)
        return (
            self._unfused_s(kernel, fit)
            if kernel.style == "unfused"
            else self._flash_s(kernel, fit)
        )

    def _stream_s(self, size_bytes: float, fit: KernelFit) -> float:
        return size_bytes / (fit.streaming * self.gpu.memory_bandwidth)

    def _gemm_s(self, gemm: Gemm, fit: KernelFit) -> float:
        m, n, k, precision, batch, added_bytes = gemm
        if not gemm.flops:
            return 0.0
        efficiency = fit.gemm_fp8 if precision == "fp8" else fit.gemm
        waves = ceil(m / TILE) * ceil(n / TILE) * max(batch, 1) / max(self.gpu.sms, 1)
        math_s = gemm.flops / (efficiency * self.gpu.peak_flops(precision))
        math_s *= (1 + fit.gemm_half_depth / k) * (ceil(waves) / waves) ** fit.wave_exponent
        size_bytes = batch * (BYTES[precision] * (m + n) * k + max(2, BYTES[precision]) * m * n)
        adding_s = self._stream_s(batch * m * n * 2 * added_bytes, fit)
        bound_s = max(self.software.gemm * math_s, self._stream_s(size_bytes, fit))
        return fit.overhead_s * min(batch, 1) + bound_s + adding_s

    def _flash_s(self, kernel: Attention, fit: KernelFit) -> float:
        efficiency = fit.flash2 / self.software.flash2 if kernel.style == "flash2" else fit.flash3
        peak = self.gpu.peak_flops(kernel.precision)
        forward_s = kernel._replace(backward=False).flops / (efficiency * peak)
        forward_s *= 1 + fit.attention_half_length / (2 * kernel.keys * kernel.visible)
        width = min(kernel.value_dim, FLASH_WIDTH)
        forward_s *= (1 + FLASH_HALF_WIDTH / width) / (1 + FLASH_HALF_WIDTH / FLASH_WIDTH)
        passes = FLASH_BACKWARD if kernel.backward else 1
        return fit.overhead_s + self.software.attention * forward_s * passes

    def _unfused_s(self, kernel: Attention, fit: KernelFit) -> float:
        """Two batched GEMMs, with the whole score matrix passing through memory between them."""
        _, heads, queries, keys, _, key_dim, value_dim, precision, dropout, backward = kernel
        scores = Gemm(queries, keys, key_dim, precision, heads)
        weighted = Gemm(queries, value_dim, keys, precision, heads)
        gemms_s = (self._gemm_s(scores, fit) + self._gemm_s(weighted, fit)) * (2 if backward else 1)
        # Softmax reads and writes the scores, and their gradient; dropout does too, with a mask.
        size_bytes = heads * queries * keys * BYTES[precision] * (2 + backward + 2.5 * dropout)
        softmax_s = 2 * fit.overhead_s + self.software.softmax * self._stream_s(size_bytes, fit)
        return gemms_s + self.software.attention * softmax_s


def _launches(ops: Sequence[Op]) -> float:
    kernels = [kernel for op in ops if isinstance(op, Compute) for kernel in op.kernels]
    transfers = sum(isinstance(op, Transfer) for op in ops)
    return sum(kernel.launches for kernel in kernels) + LAUNCHES_PER_TRANSFER * transfers


def _launches_by_compute(ops: Sequence[Op]) -> list[float]:
    """A transfer's launches hold up the compute after it, or else the last one."""
    launches, first, last = [0.0] * len(ops), 0, 0
    for index, op in enumerate(ops):
        if isinstance(op, Compute):
            launches[index], first, last = _launches(ops[first : index + 1]), index + 1, index
    launches[last] += _launches(ops[first:])
    return launches
