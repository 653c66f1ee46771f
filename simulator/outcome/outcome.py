"""One job's results, as the views and the public Result read them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from schedules.ops import AXES, Workload
from simulator.engine.inputs import NS
from simulator.engine.replay import Abort, Record
from simulator.faults.injection import Strike
from simulator.outcome.breakdown import CATEGORIES
from simulator.outcome.critical_path import CAUSES, Segment, critical_path
from simulator.outcome.links import LinkTraffic
from simulator.outcome.memory import ALLOCATOR_SLACK, RUNTIME_BYTES, MemoryCurve, memory_curve
from simulator.outcome.ranks import RankFigures, rank_figures
from simulator.outcome.timeline import Timeline, timeline_of
from simulator.scenario.resolve.setup import Setup
from topologies.hardware.gpus import Gpu
from topologies.network import Ints


@dataclass(frozen=True, eq=False)
class Outcome:
    name: str
    record: Record
    workload: Workload
    setup: Setup | None = None  # absent for a user's own op streams
    job: int = 0
    strikes: Sequence[Strike] = ()
    healthy_step_s: float | None = None  # of the same run without its faults
    alone_step_s: float | None = None  # of the same job without the others
    neighbours: tuple["Outcome", ...] = ()  # the other jobs, held by the first

    @cached_property
    def jobs(self) -> list["Outcome"]:
        """Every job on the cluster, each by itself."""
        if not self.neighbours:
            return [self]
        return [replace(self, neighbours=()), *self.neighbours]

    @property
    def abort(self) -> Abort | None:
        """An abort ends the whole replay, but not a job that had finished by then."""
        return self.record.abort if any(rank.track.left for rank in self.classes) else None

    @property
    def steps(self) -> int:
        return self.setup.scenario.steps if self.setup else 1

    @cached_property
    def classes(self) -> list[RankFigures]:
        """A rank of each class, in order of rank."""
        warmup_steps = self.setup.warmup_steps if self.setup else 0
        return list(rank_figures(self.record, self.job, warmup_steps))

    @cached_property
    def class_of(self) -> Ints:
        """Every rank's place in `classes`."""
        actors = self.record.system.actor_of[self.job]
        return actors - int(actors.min())

    @property
    def gpus(self) -> int:
        return len(self.class_of)

    @cached_property
    def span_ns(self) -> int:
        """Of all the measured steps."""
        return max(rank.end_ns - rank.start_ns for rank in self.classes)

    @property
    def step_time_s(self) -> float:
        return self.span_ns / NS / self.steps

    def breakdown_s(self, rank: RankFigures) -> dict[str, float]:
        """Of one step. After its last op, a rank is in the bubble if there is a pipeline."""
        time_ns = dict.fromkeys(CATEGORIES, 0) | rank.time_ns
        rest = "bubble" if self.workload.pipelined else "waiting"
        time_ns[rest] += self.span_ns - (rank.end_ns - rank.start_ns)
        return {category: each / NS / self.steps for category, each in time_ns.items()}

    def _mean(self, tables: list[dict[str, float]]) -> dict[str, float]:
        counts = [rank.actor.count for rank in self.classes]
        return {
            key: sum(t[key] * n for t, n in zip(tables, counts)) / self.gpus for key in tables[0]
        }

    @cached_property
    def mean_breakdown_s(self) -> dict[str, float]:
        return self._mean([self.breakdown_s(rank) for rank in self.classes])

    @property
    def mean_sent_bytes(self) -> dict[str, float]:
        mean = self._mean([rank.sent_bytes for rank in self.classes])
        return {axis: mean[axis] / self.steps for axis in AXES}

    @cached_property
    def mean_overlap_s(self) -> dict[str, dict[str, float]]:
        """By axis, for one step: the time with traffic in flight, and the part that is hidden."""
        step_ns = NS * self.steps
        return {
            axis: self._mean(
                [
                    {"traffic_s": traffic_ns / step_ns, "hidden_s": hidden_ns / step_ns}
                    for traffic_ns, hidden_ns in (rank.overlap[axis] for rank in self.classes)
                ]
            )
            for axis in AXES
        }

    @cached_property
    def critical_path(self) -> list[Segment]:
        """Through all the measured steps. An aborted job has none."""
        if self.abort:
            return []
        last = max(self.classes, key=lambda rank: max(rank.track.end, default=0))
        end_ns = max(last.track.end, default=0)
        return critical_path(self.record, last.track, end_ns - self.span_ns)

    @cached_property
    def critical_path_s(self) -> dict[str, float]:
        """By cause, for one step."""
        time_ns = dict.fromkeys(CAUSES, 0)
        for segment in self.critical_path:
            time_ns[segment.cause] += segment.end_ns - segment.start_ns
        return {cause: each / NS / self.steps for cause, each in time_ns.items()}

    @cached_property
    def fullest(self) -> RankFigures:
        """The rank with the least memory to spare."""
        return max(self.classes, key=lambda r: (sum(r.peak) - usable_bytes(r), sum(r.peak)))

    @property
    def fits(self) -> bool:
        return sum(self.fullest.peak) <= usable_bytes(self.fullest)

    @cached_property
    def links(self) -> LinkTraffic:
        return LinkTraffic(self.record)

    def figures(self, rank: int) -> RankFigures:
        return self.classes[int(self.class_of[rank])]

    def timeline(self, rank: int) -> Timeline:
        return timeline_of(self.figures(rank).track, self.record.end_ns)

    def memory(self, rank: int) -> MemoryCurve:
        return memory_curve(self.timeline(rank), self.figures(rank).actor.program.resident)


def usable_bytes(rank: RankFigures) -> float:
    return usable_on(rank.actor.gpu)


def usable_on(gpu: Gpu) -> float:
    """What it has left once the runtime has taken its share."""
    if gpu.is_ideal:
        return gpu.memory_bytes
    return gpu.memory_bytes * (1 - ALLOCATOR_SLACK) - RUNTIME_BYTES
