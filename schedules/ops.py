"""Ops, and the programs that are made of them.

An op says what to do and on which stream. An `Issue` puts it in a program, behind the op before it
on that stream and behind any earlier issues that it names, as CUDA streams and events do. Groups
and peers are named by role, so all ranks that do the same work share one program.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from operator import add
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from schedules.kernels import Kernel, KernelCounts
from schedules.pipelines.actions import ScheduleItem

MAIN = "compute"  # the stream that computes; a transfer put on it blocks
AXES = ("tp", "cp", "ep", "pp", "dp")


class Memory(NamedTuple):
    """Bytes, by category."""

    parameters: int = 0
    gradients: int = 0
    optimizer: int = 0
    activations: int = 0
    buffers: int = 0

    def plus(self, other: "Memory") -> "Memory":
        return Memory(*map(add, self, other))


NOTHING = Memory()


@dataclass(frozen=True, eq=False, kw_only=True)
class Op:
    """Takes memory when it is reached and frees memory when it ends. A bare Op takes no time."""

    name: str
    stream: str = MAIN
    takes: Memory = NOTHING
    frees: Memory = NOTHING
    syncs_host: bool = False  # in a block: the host launches nothing more until this op has ended
    captured: bool = False  # it is replayed from a CUDA graph, so the host launches it as a whole

    def but(self, **changes: Any) -> Self:
        """A copy with other fields, in a fifth of the time that `dataclasses.replace` takes."""
        other = object.__new__(type(self))
        other.__dict__.update(self.__dict__, **changes)
        return other


@dataclass(frozen=True, eq=False, kw_only=True)
class Compute(Op):
    kernels: tuple[Kernel, ...] = ()
    time_s: float = 0.0  # beyond the kernels' own
    purpose: str = "compute"  # or recompute, optimizer; or host, for which the GPU only waits
    workspace_bytes: int = 0  # held only while it runs
    # The busiest expert rank's kernels, each with this rank's. The op waits out the difference.
    awaited: tuple[tuple[Kernel, Kernel], ...] = ()


@dataclass(frozen=True, eq=False, kw_only=True)
class Passes(Compute):
    """A generator's forward passes, one after another, with its host's work between them."""

    repeats: tuple[tuple[KernelCounts, float], ...]  # what they run, and how often
    passes: int
    tokens: float  # that they draw


class Exchange(NamedTuple):
    """How an all-to-all departs from even traffic, as in the traffic pattern `AllToAll`."""

    hot: int = 0
    hot_load: float = 1.0
    limit: tuple[float, int, int] | None = None
    reverse: bool = False
    pace: float = 1.0


@dataclass(frozen=True, eq=False, kw_only=True)
class Transfer(Op):
    """A collective, one end of a `send_recv`, or a copy `to_host` or `from_host`.

    `size_bytes` is the whole buffer, as nccl-tests counts it.
    """

    kind: str
    size_bytes: float
    role: str
    axis: str
    receives: bool = False  # this is the receiving end of a send_recv
    exchange: Exchange | None = None
    on_reserved_sms: bool = False  # its block sets SMs aside for it throughout
    delay_s: float = 0.0  # spent in the host before the data moves
    times: int = 1  # it stands for this many in turn, which share its bytes and each pay a latency

    @property
    def activity(self) -> str:
        """What its time counts as."""
        return self.axis

    @property
    def is_collective(self) -> bool:
        return self.kind not in ("send_recv", "to_host", "from_host")

    @property
    def across_stages(self) -> bool:
        """Whether a wait for its peers is part of the pipeline's bubble."""
        return self.axis == "pp" or self.role.startswith("pp")


class Instruction(NamedTuple):
    """One use of an op. Inside a block, `layer` counts from the block's own."""

    op: Op
    after: tuple[int, ...] = ()
    step: ScheduleItem | None = None
    phase: str = ""  # F, B, I or W, or R for a recomputed forward
    layer: int | None = None


@dataclass(frozen=True, eq=False, kw_only=True)
class Block(Op):
    """A self-contained run of ops, such as a pass through a stage. It ends when they all have."""

    instructions: tuple[Instruction, ...]
    follows_transfer: bool = False  # it opens a pass in a pipeline


class InstructionList:
    """A list of issues under construction."""

    def __init__(self) -> None:
        self.instructions: list[Instruction] = []
        self._last_main: tuple[int, ...] = ()

    def add(
        self,
        op: Op,
        after: Iterable[int] = (),
        step: ScheduleItem | None = None,
        phase: str = "",
        layer: int | None = None,
    ) -> int:
        index = len(self.instructions)
        # This is Instruction(...) at half the cost, and a long pipeline has 100,000s.
        self.instructions.append(tuple.__new__(Instruction, (op, tuple(after), step, phase, layer)))
        if op.stream == MAIN:
            self._last_main = (index,)
        return index

    def here(self) -> tuple[int, ...]:
        """What another stream must wait for, to start where the main stream has got to."""
        return self._last_main


class PhaseOps(NamedTuple):
    """Where one run of a named phase lies in a program."""

    name: str
    step: int
    place: int  # in the step's list of phases
    instructions: slice


@dataclass(frozen=True, eq=False)
class Program:
    instructions: tuple[Instruction, ...]
    resident: Memory = NOTHING  # held from start to end
    step_ends: tuple[int, ...] = ()  # the number of issues up to the end of each training step
    host_bytes: int = 0  # the most that it keeps in host memory
    chunks: int = 1  # the pipeline stages that it runs
    # In a program without blocks: the host's time to launch each instruction, or None if it waits
    # for no launch.
    launch_s: tuple[float | None, ...] = ()
    phases: tuple[PhaseOps, ...] = ()  # in order, where its steps have named phases
    claimed_bytes: int = 0  # all that it holds while a generator's cache fills its GPU


@dataclass(frozen=True, eq=False)
class Workload:
    """Every rank's program, and who plays each role.

    `groups[role]` has a row of ranks for each group; for a send_recv, the sender and the receiver.
    """

    programs: tuple[Program, ...]
    program_of: NDArray[np.int64]
    groups: Mapping[str, NDArray[np.int64]]
    pipelined: bool = False
    notes: tuple[str, ...] = ()  # sentences that say what was assumed in writing it
