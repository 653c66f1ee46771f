"""The cost model: how long a job's ops take on its GPUs, and the host to launch them."""

import reprlib
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache
from math import log, log2, sqrt
from typing import Any, NamedTuple

from schedules.job import Job
from schedules.kernels import Attention, Gemm, Kernel, KernelCounts
from schedules.ops import MAIN, Block, Compute, Op, Passes, Transfer
from simulator.cost.constants import CONSTANTS, Common, Constants, KernelFit, Software
from simulator.cost.kernels import Device, ideal_s, kernel_s, peak_s
from simulator.cost.mix import kernel_counts
from topologies.collectives.plans import CollectivePlan
from topologies.hardware.gpus import GPUS, Gpu, powered_flops


class Factors(NamedTuple):
    """A user's calibration. Each multiplies a time."""

    gemm: float = 1.0
    attention: float = 1.0
    elementwise: float = 1.0
    launch: float = 1.0


@dataclass(frozen=True)
class CostModel:
    """Prices the ops of one job on one kind of GPU.

    A user's subclass, with its own `op_s` or `kernel_s`, enters as the scenario's `cost_model`.
    `prepare` fills in the fields below, and passes the result to all that need times.
    """

    gpu: Gpu = GPUS["ideal"]
    framework: str = "textbook"
    ranks: int = 1  # that keep in step with this one
    factors: Factors = Factors()
    constants: Constants = CONSTANTS
    ranks_per_host: int = 1  # that share a node's CPUs
    captured: bool = False  # the whole step is one CUDA graph
    job: Job | None = field(default=None, repr=False)  # whose kernels decide the power drawn

    def state(self) -> dict[str, Any]:
        """The model's attributes, without those that it has worked out from the others."""
        kinds = {name: type(getattr(type(self), name, None)) for name in vars(self)}
        return {name: x for name, x in vars(self).items() if kinds[name] is not cached_property}

    def replaced(self, **fields: Any) -> "CostModel":
        """A copy with other fields. A subclass keeps its attributes, whatever its `__init__`."""
        other = object.__new__(type(self))
        vars(other).update(self.state(), **fields)
        return other

    def on(self, gpu: Gpu) -> "CostModel":
        """The same model for another of the job's GPUs."""
        return self if gpu is self.gpu else self.replaced(gpu=gpu)

    def __str__(self) -> str:
        own = {k: v for k, v in self.state().items() if k not in CostModel.__dataclass_fields__}
        listed = ", ".join(f"{name}={reprlib.repr(value)}" for name, value in own.items())
        return type(self).__name__ + f"({listed})" * bool(own)

    @cached_property
    def common(self) -> Common:
        return self.constants.table(Common, "common")

    @cached_property
    def _plain_software(self) -> Software:
        """The framework's costs before any calibration."""
        return self.constants.table(Software, f"framework.{self.framework}")

    @cached_property
    def software(self) -> Software:
        plain, host = self._plain_software, 0 if self.captured else self.factors.launch
        hooks = plain.checkpointed if self.job and self.job.recompute in ("full", "per-op") else 1
        return replace(
            plain,
            gemm=plain.gemm * self.factors.gemm,
            attention=plain.attention * self.factors.attention,
            elementwise=self.factors.elementwise,
            launch_s=plain.launch_s * hooks * host,
            step_s=plain.step_s * host,
            handover_s=plain.handover_s * host,
        )

    @cached_property
    def _device(self) -> Device:
        fit = self.constants.table(KernelFit, f"gpu.{self.gpu.architecture}")
        device = Device(self.gpu, fit, self._plain_software, self.common, self.ranks_per_host)
        powered = powered_flops(self.gpu, fit.flops_per_watt)
        hottest = 1 + self.common.power_spread * self._extreme
        load = hottest * self._tensor_share(device) * self.gpu.flops / powered if powered else 1.0
        return device._replace(software=self.software, clock=self.gpu.clock_under(load))

    def _tensor_share(self, device: Device) -> float:
        """The share of the peak that the job's layers would reach at the full clock.

        Power follows it, so layers that are bound by memory or by the host keep their clock.
        """
        tensor_s = gpu_s = launches = 0.0
        for kernel, count in kernel_counts(self.job).items() if self.job else ():
            gpu_s += count * kernel_s(kernel, device)
            launches += count * self._launches(kernel)
            if isinstance(kernel, Gemm | Attention):
                tensor_s += count * peak_s(kernel, device)
        host_s = 0 if self.captured else launches * device.software.launch_s
        return tensor_s and tensor_s / max(gpu_s, host_s)

    @property
    def _is_eager(self) -> bool:
        """Whether the host launches kernel after kernel."""
        return not self.gpu.is_ideal and not self.gpu.compiled

    def is_launched(self, block: Block) -> bool:
        """Whether the host takes time over this block. A profile's times already include that."""
        ops = (instruction.op for instruction in block.instructions)
        has_kernels = any(isinstance(op, Compute) and op.kernels for op in ops)
        return self._is_eager and has_kernels

    def free_sms(self, block: Block) -> float:
        """The share of the GPU that a block's computes get, as its transfers may reserve SMs."""
        ops = (instruction.op for instruction in block.instructions)
        reserves = any(isinstance(op, Transfer) and op.on_reserved_sms for op in ops)
        if reserves and self.is_launched(block):
            return 1 - self.common.reserved_sms / self.gpu.sms
        return 1.0

    def launch_s(self, op: Op) -> float:
        """The time that the host takes to launch an op."""
        if op.captured:
            return self.software.launch_s * isinstance(op, Compute)
        if isinstance(op, Transfer):
            blocking, overlapped = self.common.blocking_launches, self.common.overlapped_launches
            return self.software.launch_s * (blocking if op.stream == MAIN else overlapped)
        kernels = op.kernels if isinstance(op, Compute) else ()
        return self.software.launch_s * sum(map(self._launches, kernels))

    def lateness_s(self, op: Transfer, members: int, plan: CollectivePlan) -> float:
        """The time for which a blocking tensor-parallel collective waits for its last member.

        A replay's ranks arrive together. Real ones do not, as each has a host of its own.
        """
        if op.axis != "tp" or op.stream != MAIN or op.times > 1 or not self._is_eager:
            return 0.0
        return self.software.lateness * log2(members) * sum(p.estimate_s for p in plan.phases)

    def _launches(self, kernel: Kernel) -> float:
        """A loop over experts runs in C++, so it costs less than as many calls from Python."""
        if isinstance(kernel, Gemm) and kernel.of_experts and kernel.launches > 1:
            return 1 + (kernel.launches - 1) * self.common.expert_launches
        return kernel.launches

    def kernel_s(self, kernel: Kernel) -> float:
        """The time of one kernel on a typical GPU."""
        return ideal_s(kernel, self.gpu) if self.gpu.is_ideal else kernel_s(kernel, self._device)

    @property
    def _extreme(self) -> float:
        """The standard deviations by which the worst of the job's GPUs lies from their mean."""
        return sqrt(2 * log(self.ranks)) * self._is_eager

    @cached_property
    def slowest_gpu(self) -> float:
        """The factor on kernels' times. GPUs differ a little, and the slowest sets the pace."""
        return 1 + self.common.speed_spread * self._extreme

    def op_s(self, op: Op) -> float:
        """The time for which an op keeps the GPU busy. A transfer's is the network's business."""
        if not isinstance(op, Compute):
            return 0.0
        if op.awaited:
            return max(0, sum(self.kernel_s(busy) - self.kernel_s(own) for busy, own in op.awaited))
        if isinstance(op, Passes):
            return self._passes_s(op)
        gaps_s = self.common.gap_s * sum(map(self._launches, op.kernels)) * self._is_eager
        return op.time_s + sum(map(self.kernel_s, op.kernels)) * self.slowest_gpu + gaps_s

    def _passes_s(self, op: Passes) -> float:
        """A CUDA graph leaves no gaps between kernels. Without one, the host launches each."""
        gpu_s = launches = 0.0
        for kernels, times in op.repeats:
            each_s, each_launches = self._totals(kernels)
            gpu_s, launches = gpu_s + times * each_s, launches + times * each_launches
        gpu_s, common = gpu_s * self.slowest_gpu, self.common
        if self.gpu.is_ideal:
            return gpu_s
        if op.captured:
            return gpu_s + op.passes * common.pass_s + op.tokens * common.token_s
        launch_s = self.constants.values["framework.transformers.launch_s"] * self.factors.launch
        return max(gpu_s + launches * common.gap_s, launches * launch_s)

    @cached_property
    def _totals(self) -> Callable[[KernelCounts], tuple[float, float]]:
        """The time and the launches of some kernels, which many of a generator's ops share."""

        @lru_cache(4096)
        def totals(kernels: KernelCounts) -> tuple[float, float]:
            return (
                sum(count * self.kernel_s(each) for each, count in kernels),
                sum(count * self._launches(each) for each, count in kernels),
            )

        return totals
