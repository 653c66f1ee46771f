"""The cost model: how long a job's ops take on its GPUs, and the host to launch them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from math import log, sqrt
from typing import NamedTuple

from schedules.ops import Block, Compute, Op, Transfer
from simulator.cost.constants import CONSTANTS, Common, Constants, KernelFit, Software
from simulator.cost.kernels import Device, ideal_s, kernel_s
from topologies.hardware.gpus import GPUS, Gpu


class Factors(NamedTuple):
    """A user's calibration. Each multiplies a time."""

    gemm: float = 1.0
    attention: float = 1.0
    elementwise: float = 1.0
    launch: float = 1.0


@dataclass(frozen=True)
class CostModel:
    """Prices the ops of one job on one kind of GPU.

    A scenario's is made once, in `prepare`, and passed to all that need times. A subclass with its
    own `op_s` puts other times, such as measured ones, in place of the predicted.
    """

    gpu: Gpu = GPUS["ideal"]
    framework: str = "textbook"
    ranks: int = 1  # that keep in step with this one
    factors: Factors = Factors()
    constants: Constants = CONSTANTS

    def on(self, gpu: Gpu) -> "CostModel":
        """The same model for another of the job's GPUs."""
        return self if gpu is self.gpu else replace(self, gpu=gpu)

    @cached_property
    def common(self) -> Common:
        return self.constants.table(Common, "common")

    @cached_property
    def software(self) -> Software:
        plain = self.constants.table(Software, f"framework.{self.framework}")
        return replace(
            plain,
            gemm=plain.gemm * self.factors.gemm,
            attention=plain.attention * self.factors.attention,
            elementwise=plain.elementwise * self.factors.elementwise,
            launch_s=plain.launch_s * self.factors.launch,
            handover_s=plain.handover_s * self.factors.launch,
        )

    @cached_property
    def _device(self) -> Device:
        fit = self.constants.table(KernelFit, f"gpu.{self.gpu.architecture}")
        return Device(self.gpu, fit, self.software, self.common)

    @property
    def _is_eager(self) -> bool:
        """Whether the host launches kernel after kernel."""
        return not self.gpu.is_ideal and not self.gpu.compiled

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
        launches = self._launches_by_compute(ops)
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
        free = (
            1 - self.common.reserved_sms / self.gpu.sms
            if reserves and self._is_launched(ops)
            else 1
        )
        known = {op: self.op_s(op) / free for op in dict.fromkeys(ops)}
        return [known[op] for op in ops]

    def launching_s(self, ops: Sequence[Op]) -> float:
        """What the host takes to launch these ops."""
        return self.software.launch_s * self._launches(ops) * self._is_eager

    def op_s(self, op: Op) -> float:
        """The time for which an op keeps the GPU busy. A transfer's is the network's business."""
        if not isinstance(op, Compute):
            return 0.0
        if self.gpu.is_ideal:
            return op.time_s + sum(ideal_s(kernel, self.gpu) for kernel in op.kernels)
        kernels_s = sum(kernel_s(kernel, self._device) for kernel in op.kernels)
        if self._is_eager:
            # GPUs differ a little, and the slowest of n sets the pace.
            kernels_s *= 1 + self.common.speed_spread * sqrt(2 * log(self.ranks))
        return op.time_s + kernels_s

    def _launches(self, ops: Sequence[Op]) -> float:
        kernels = [kernel for op in ops if isinstance(op, Compute) for kernel in op.kernels]
        transfers = sum(isinstance(op, Transfer) for op in ops)
        return (
            sum(kernel.launches for kernel in kernels)
            + self.common.launches_per_transfer * transfers
        )

    def _launches_by_compute(self, ops: Sequence[Op]) -> list[float]:
        """A transfer's launches hold up the compute after it, or else the last one."""
        launches, first, last = [0.0] * len(ops), 0, 0
        for index, op in enumerate(ops):
            if isinstance(op, Compute):
                launches[index], first, last = (
                    self._launches(ops[first : index + 1]),
                    index + 1,
                    index,
                )
        launches[last] += self._launches(ops[first:])
        return launches
