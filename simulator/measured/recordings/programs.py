"""A recording as the program of every rank, with the cost model that prices its ops."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from schedules.kernels import Attention, Elementwise, Gemm, Kernel
from schedules.ops import MAIN, Block, Compute, Instruction, Memory, Op, Program, Transfer, Workload
from simulator.cost.model import CostModel
from simulator.measured.recordings.recording import Group, Recording, Work
from simulator.measured.recordings.resizing import Resizing
from topologies.hardware.gpus import GPUS, Gpu
from topologies.network import Ints

_LONG_S = 50e-6
# Drivers' names that are not ours, or that hold another GPU's. The first that matches counts.
_DEVICES = {r"h100.*pcie": "h100-pcie", r"a100.*40gb": "a100-40gb", r"rtx (\d+)": r"rtx\1"}


@dataclass(frozen=True, eq=False, kw_only=True)
class Launched(Op):
    """An op that the host reaches `host_s` after the one before it."""

    host_s: float = 0.0


@dataclass(frozen=True, eq=False, kw_only=True)
class RecordedKernel(Launched, Compute):
    """Its `time_s` is the recorded GPU's."""

    shares: tuple[float, ...]
    gap_s: float


@dataclass(frozen=True, eq=False, kw_only=True)
class RecordedTransfer(Launched, Transfer):
    """A collective."""


@dataclass(frozen=True, eq=False, kw_only=True)
class SideWork(RecordedTransfer):
    """A kernel or a copy beside the main stream, which is replayed as a delay in a group of one."""

    @property
    def activity(self) -> str:
        return "compute"


@dataclass(frozen=True)
class RecordedCosts(CostModel):
    """Gives ops their recorded times. Another GPU scales each kind of kernel as our model does."""

    recorded_on: Gpu | None = None

    @cached_property
    def scales(self) -> tuple[float, ...]:
        """The factors on the times of GEMMs, attention and element-wise kernels."""
        if self.recorded_on is None or self.recorded_on.is_ideal or self.gpu.is_ideal:
            return 1, 1, 1
        pairs = zip(_typical_s(self.gpu), _typical_s(self.recorded_on))
        return tuple(here_s / there_s for here_s, there_s in pairs)

    def is_launched(self, block: Block) -> bool:
        return any(self.launch_s(each.op) for each in block.instructions)

    def launch_s(self, op: Op) -> float:
        return op.host_s if isinstance(op, Launched) else 0.0

    def op_s(self, op: Op) -> float:
        if not isinstance(op, RecordedKernel):
            return super().op_s(op)
        change = sum(share * (scale - 1) for share, scale in zip(op.shares, self.scales))
        return op.gap_s + op.time_s * (1 + change)


def _typical_s(gpu: Gpu) -> list[float]:
    """The times of a kernel of each kind, as a layer 4,096 wide has them on 4,096 tokens."""
    kernels: tuple[Kernel, ...] = (
        Gemm(4096, 8192, 4096),
        Attention(gpu.attention, 32, 4096, 4096, 0.5, 128, 128, backward=True),
        Elementwise("activation", 1e8),
    )
    return list(map(CostModel(gpu, "megatron").kernel_s, kernels))


def gpu_named(device: str) -> Gpu | None:
    """The GPU that a driver's name stands for, if it is known."""
    name = device.lower()
    aliases = [found.expand(own) for p, own in _DEVICES.items() if (found := re.search(p, name))]
    words = [name, *aliases, *re.findall(r"[a-z0-9]+", name)]
    return next((GPUS[word] for word in words if word in GPUS), None)


def workload_of(recording: Recording, resizing: Resizing, repeats: int, warmup: int) -> Workload:
    """Every rank runs the recorded steps, `repeats` times, after `warmup` runs of the last."""
    groups: dict[str, Ints] = {}
    blocks = [_block(step, resizing, groups) for step in recording.steps]
    run = tuple(map(Instruction, blocks[-1:] * warmup + blocks * repeats))
    peak = Memory(buffers=round(recording.header.peak_allocated_bytes or 0))
    program = Program(run, peak, tuple(range(1, len(run) + 1)))
    return Workload((program,), np.zeros(resizing.gpus, np.int64), groups)


def _block(step: Sequence[Work], resizing: Resizing, groups: dict[str, Ints]) -> Block:
    instructions: list[Instruction] = []
    places: list[int] = []
    is_real = resizing.recording.origin != "simulator"
    for work in map(resizing.work, step):
        # The engine lets a compute run while the host is still launching it, and a kernel cannot.
        if is_real and work.stream == MAIN and min(work.host_s, work.time_s) > _LONG_S:
            instructions.append(Instruction(Launched(name="launch", host_s=work.host_s)))
            work = work._replace(host_s=0)
        places.append(len(instructions))
        op = _op(work, resizing.gpus, groups)
        instructions.append(Instruction(op, tuple(places[need] for need in work.needs)))
    return Block(name="step", instructions=tuple(instructions))


def _op(work: Work, gpus: int, groups: dict[str, Ints]) -> Op:
    name, stream, time_s, gap_s, host_s = work[:5]
    if work.collective:
        kind, size_bytes, group = work.collective
        name, delay_s = kind.replace("_", "-"), gap_s
    elif stream != MAIN:  # the engine's GPU computes on one stream
        kind, size_bytes, group, delay_s = "broadcast", 0, Group(stream, 1, 1, "dp"), time_s + gap_s
    elif time_s + gap_s:
        return RecordedKernel(
            name=name,
            time_s=time_s,
            gap_s=gap_s,
            host_s=host_s,
            shares=work.shares,
            purpose=work.purpose,
        )
    else:
        return Launched(name=name, host_s=host_s, syncs_host=work.syncs_host)
    if (role := f"{group.axis} group {group.name} of {group.size}") not in groups:
        ranks = np.arange(gpus).reshape(-1, group.size, group.stride)
        groups[role] = ranks.transpose(0, 2, 1).reshape(-1, group.size)
    return (RecordedTransfer if work.collective else SideWork)(
        name=name,
        stream=stream,
        kind=kind,
        size_bytes=size_bytes,
        role=role,
        axis=group.axis,
        delay_s=delay_s,
        host_s=host_s,
    )
