"""What a replay on a cluster adds to the times of the ops: its links and its GPUs' memory."""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

from simulator.errors import Problem
from simulator.outcome.links import LinkTraffic
from simulator.outcome.memory import MemoryCurve, memory_curve
from simulator.outcome.memory_verdict import HostMemory, Verdict, gpu_verdict, worst
from simulator.outcome.outcome import Outcome
from simulator.outcome.ranks import RankFigures


@dataclass(frozen=True, eq=False, kw_only=True)
class SimulatedOutcome(Outcome):
    """Ops that were replayed on a cluster. Handwritten ops have this, and no more."""

    worst: Self | None = None  # the step of a run that takes the most memory, if steps differ

    @property
    def warnings(self) -> list[Problem]:
        return []

    @property
    def follows_memory(self) -> bool:
        """Whether its ops say what they take and free, so that memory has a curve and parts."""
        return True

    @property
    def knows_peak(self) -> bool:
        """Whether there is a peak of memory to judge."""
        return True

    @cached_property
    def links(self) -> LinkTraffic:
        return LinkTraffic(self.record)

    @cached_property
    def at_worst(self) -> Self:
        """The replay on which memory is judged."""
        replays = [self, self.worst] if self.worst and not self.abort else [self]
        return max(replays, key=lambda each: max(map(_fullness, each.classes)))

    @cached_property
    def fullest(self) -> RankFigures:
        """The rank that fills its GPU most, among those with the worst verdict."""
        return max(self.at_worst.classes, key=_fullness)

    @property
    def fits(self) -> bool:
        fits_gpu = sum(self.fullest.peak) <= self.fullest.usable_bytes
        return fits_gpu and self.host_memory.verdict != "over"

    @property
    def memory_verdict(self) -> Verdict:
        return worst([gpu_verdict(self.fullest), self.host_memory.verdict])

    @cached_property
    def host_memory(self) -> HostMemory:
        """The fullest node's host memory. Only a described job says what it keeps there."""
        return HostMemory()

    def memory(self, rank: int) -> MemoryCurve:
        return memory_curve(self.timeline(rank), self.figures(rank).program.resident)

    def traffic_name(self, axis: str) -> str:
        """What a sentence calls the traffic on this axis."""
        return f"traffic on {axis}"


def _fullness(rank: RankFigures) -> tuple[float, ...]:
    peak, verdict = sum(rank.peak), gpu_verdict(rank)
    is_doubtful = verdict == "over", peak > rank.usable_bytes, verdict == "marginal"
    return *is_doubtful, peak - rank.gpu.memory_bytes, peak
