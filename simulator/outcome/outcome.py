"""One job's results, as the views and the public Result read them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from schedules.ops import AXES, Transfer, Workload
from simulator.cost.memory import usable_on
from simulator.engine.inputs import NS, to_ns
from simulator.engine.record import Abort, Record
from simulator.errors import Problem
from simulator.faults.injection import Injection, late_faults, striking
from simulator.outcome.breakdown import CATEGORIES
from simulator.outcome.critical_path import CriticalPath
from simulator.outcome.links import LinkTraffic
from simulator.outcome.memory import (
    MemoryCurve,
    memory_curve,
)
from simulator.outcome.ranks import RankFigures, rank_figures
from simulator.outcome.timeline import Timeline
from simulator.outcome.trust.estimate import Trust, trust_of
from simulator.scenario.resolve.setup import Setup
from topologies.network import Ints

_SCALAR_BYTES = 8  # the all-reduce of a gradient norm is not worth a mention
_KIND_NAMES = {"send_recv": "send and receive", "to_host": "offload", "from_host": "offload"}


@dataclass(frozen=True, eq=False)
class Outcome:
    """One job's part of a record. Each figure is worked out when it is first asked for."""

    name: str
    record: Record
    workload: Workload
    setup: Setup | None = None  # absent for a user's own op streams
    job: int = 0
    injections: Sequence[Injection] = ()
    healthy: "Outcome | None" = None  # the same run without its faults
    alone_step_s: float | None = None  # of the same job without the others
    even_step_s: float | None = None  # of the same job with even microbatches, alone and healthy
    neighbours: tuple["Outcome", ...] = ()  # the other jobs, held by the first
    traced: Sequence[int] = ()  # of a measured run: the real number of each rank
    adviser: Callable[["Outcome"], list[str]] | None = None  # finds changes that would make it fit

    @cached_property
    def memory_advice(self) -> list[str]:
        """It takes further replays, so only a single run has an adviser."""
        if self.neighbours:
            return self.jobs[0].memory_advice
        return self.adviser(self) if self.adviser else []

    @property
    def warnings(self) -> list[Problem]:
        """The scenario's own, and those about faults that came after the run had ended."""
        if self.setup is None:
            return []
        late = [] if self.job else late_faults(self.injections, self.record.end_ns)
        return [*self.setup.warnings, *map(self.setup.source.locate, late)]

    @property
    def healthy_step_s(self) -> float | None:
        return self.healthy.step_time_s if self.healthy else None

    @cached_property
    def struck(self) -> list[Injection]:
        """The faults that had an effect while this job ran, or any job if it holds them all."""
        if not self.injections or not self.setup:
            return []
        if self.neighbours:
            return striking(self.injections, 0, self.record.end_ns)
        end_ns = self.record.end_ns if self.abort else max(r.last_end_ns for r in self.classes)
        return striking(self.injections, to_ns(self.setup.scenario.start), end_ns)

    @cached_property
    def transfer_kinds(self) -> dict[str, list[str]]:
        """By axis, the kinds of transfer that the job makes, such as `all-to-all`."""
        programs = {rank.record.representative.lowered for rank in self.classes}
        ops = (op for p in programs for lowered in (p, *p.blocks) for op in lowered.ops)
        transfers = (op for op in ops if isinstance(op, Transfer))
        made = {(t.axis, t.kind) for t in transfers if t.size_bytes > _SCALAR_BYTES}
        names = {(axis, _KIND_NAMES.get(kind) or kind.replace("_", "-")) for axis, kind in made}
        kinds = {axis: sorted(name for on, name in names if on == axis) for axis in AXES}
        return {axis: own for axis, own in kinds.items() if own}

    @cached_property
    def jobs(self) -> list["Outcome"]:
        """Every job on the cluster, each by itself."""
        if not self.neighbours:
            return [self]
        return [replace(self, neighbours=()), *self.neighbours]

    @property
    def abort(self) -> Abort | None:
        """An abort ends the whole replay, but not a job that had finished by then."""
        return self.record.abort if not all(rank.finished for rank in self.classes) else None

    @property
    def steps(self) -> int:
        return self.setup.scenario.steps if self.setup else 1

    @cached_property
    def classes(self) -> list[RankFigures]:
        """A rank of each class, in order of rank."""
        warmup_steps = self.setup.warmup_steps if self.setup else 0
        return rank_figures(self.record, self.job, warmup_steps)

    @cached_property
    def class_of(self) -> Ints:
        """Every rank's place in `classes`."""
        numbers = self.record.system.class_of[self.job]
        return numbers - int(numbers.min())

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
        time_ns = {category: rank.time_ns[category] for category in CATEGORIES}
        time_ns["waiting"] += rank.time_ns["host"]
        rest = "bubble" if self.workload.pipelined else "waiting"
        time_ns[rest] += self.span_ns - (rank.end_ns - rank.start_ns)
        return {category: each / NS / self.steps for category, each in time_ns.items()}

    def _mean(self, tables: list[dict[str, float]]) -> dict[str, float]:
        counts = [rank.count for rank in self.classes]
        return {
            key: sum(t[key] * n for t, n in zip(tables, counts)) / self.gpus for key in tables[0]
        }

    @cached_property
    def mean_breakdown_s(self) -> dict[str, float]:
        return self._mean([self.breakdown_s(rank) for rank in self.classes])

    def host_wait_s(self, rank: RankFigures) -> float:
        """The part of a step's `waiting` in which the GPU waits for its own host."""
        return rank.time_ns["host"] / NS / self.steps

    @property
    def mean_host_wait_s(self) -> float:
        return self._mean([{"host": self.host_wait_s(rank)} for rank in self.classes])["host"]

    @property
    def mean_sent_bytes(self) -> dict[str, float]:
        mean = self._mean([rank.usage.sent_bytes for rank in self.classes])
        return {axis: mean[axis] / self.steps for axis in AXES}

    @cached_property
    def mean_overlap_s(self) -> dict[str, dict[str, float]]:
        """By axis, for one step: the time with traffic in flight, and the part that is hidden."""
        step_ns = NS * self.steps
        return {
            axis: self._mean(
                [
                    {"traffic_s": traffic_ns / step_ns, "hidden_s": hidden_ns / step_ns}
                    for traffic_ns, hidden_ns in (rank.usage.overlap[axis] for rank in self.classes)
                ]
            )
            for axis in AXES
        }

    @cached_property
    def critical_path(self) -> CriticalPath:
        """Through all the measured steps. An aborted job has none."""
        if self.abort:
            return CriticalPath(self.record, None)
        last = max(self.classes, key=lambda rank: rank.last_end_ns)
        return CriticalPath(self.record, last.record, last.last_end_ns - self.span_ns)

    @cached_property
    def critical_path_s(self) -> dict[str, float]:
        """By cause, for one step."""
        time_ns = self.critical_path.time_ns
        return {cause: each / NS / self.steps for cause, each in time_ns.items()}

    @cached_property
    def fullest(self) -> RankFigures:
        """The rank with the least memory to spare."""
        return max(self.classes, key=lambda r: (sum(r.peak) - usable_bytes(r), sum(r.peak)))

    @property
    def fits(self) -> bool:
        return sum(self.fullest.peak) <= usable_bytes(self.fullest)

    @cached_property
    def trust(self) -> Trust | None:
        """How far a real run's step time may differ. An aborted job has no step time."""
        if self.setup is None or self.abort:
            return None
        return trust_of(self.setup, self.mean_breakdown_s)

    @cached_property
    def links(self) -> LinkTraffic:
        return LinkTraffic(self.record)

    def figures(self, rank: int) -> RankFigures:
        return self.classes[int(self.class_of[rank])]

    def timeline(self, rank: int) -> Timeline:
        return self.figures(rank).timeline()

    def memory(self, rank: int) -> MemoryCurve:
        return memory_curve(self.timeline(rank), self.figures(rank).program.resident)


def usable_bytes(rank: RankFigures) -> float:
    """The memory that a job can use on this rank's GPU."""
    return usable_on(rank.gpu)
