"""A recording as plain data."""

from collections import Counter
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, NamedTuple

from schedules.ops import MAIN
from simulator.measured.traces.labels import KERNEL_KINDS

Origin = Literal["stand-in", "profiler", "simulator"]


class Group(NamedTuple):
    """A process group: `size` ranks that are `stride` apart."""

    name: str
    size: int
    stride: int
    axis: str


class Collective(NamedTuple):
    """A collective, without its time. `size_bytes` is the whole buffer."""

    kind: str
    size_bytes: float
    group: Group


class Work(NamedTuple):
    """A kernel, a copy or a collective; or, with no time, a point that the host passes."""

    name: str
    stream: str = MAIN
    time_s: float = 0.0  # with no collective beside it; a collective's is the stand-in's own
    gap_s: float = 0.0  # that the GPU leaves before it
    host_s: float = 0.0  # the host's own time since the last work, without the profiler's
    needs: tuple[int, ...] = ()  # places of earlier work in its step
    shares: tuple[float, ...] = (0, 0, 0)  # of a kernel's time, by KERNEL_KINDS; a copy has none
    collective: Collective | None = None
    purpose: str = "compute"  # or recompute, optimizer
    syncs_host: bool = False  # the host launches nothing more until this has ended
    beside_standin_s: float = 0.0  # of its time, in which the stand-in copied on another stream


class Header(NamedTuple):
    """What `clustersim record` notes beside the trace. A profiler's trace has none of it."""

    step_s: float | None = None  # without the profiler
    peak_allocated_bytes: float | None = None
    peak_reserved_bytes: float | None = None
    parameters: float | None = None
    tokens: float | None = None  # that the recorded rank takes in a step


@dataclass(frozen=True, eq=False)
class Recording:
    """One rank's steps, each with its work in the order of the launches."""

    file: str
    origin: Origin
    gpus: int  # of the job
    rank: int
    device: str  # as the driver names it, or empty
    header: Header
    steps: tuple[tuple[Work, ...], ...]
    step_count: int  # a simulated trace has all its steps in one item of `steps`
    keeps_profiler: bool  # the host's times include the profiler's, as a real job's peers saw them

    @cached_property
    def work(self) -> list[Work]:
        return [work for step in self.steps for work in step]

    @cached_property
    def kernels_s(self) -> dict[str, float]:
        """The time of a step's kernels, by kind."""
        return {
            kind: sum(work.time_s * work.shares[n] for work in self.work) / self.step_count
            for n, kind in enumerate(KERNEL_KINDS)
        }

    @property
    def launches(self) -> float:
        """The number of kernels in a step."""
        return sum(any(work.shares) for work in self.work) / self.step_count

    @property
    def host_s(self) -> float:
        """The host's own time in a step, without its waits for the GPU."""
        return sum(work.host_s for work in self.work) / self.step_count

    @cached_property
    def collectives(self) -> dict[Collective, float]:
        """Each distinct collective, and how often a step makes it."""
        counts = Counter(work.collective for work in self.work if work.collective)
        return {each: count / self.step_count for each, count in counts.items()}

    @property
    def groups(self) -> list[Group]:
        return list(dict.fromkeys(each.group for each in self.collectives))
