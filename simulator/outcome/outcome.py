"""What every source of ops tells about one job: when each of its ops ran."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np

from schedules.ops import AXES, Transfer
from simulator.engine.inputs import NS, Placed
from simulator.engine.record import Abort, Record
from simulator.faults.injection import Injection, striking
from simulator.outcome.breakdown import CATEGORIES
from simulator.outcome.critical_path import CriticalPath
from simulator.outcome.phases import PhaseSpan, job_spans
from simulator.outcome.ranks import RankFigures, rank_figures
from simulator.outcome.tail import Writing, generates, writings
from simulator.outcome.timeline import Timeline
from topologies.network import Ints

Figures = dict[str, float]
_SCALAR_BYTES = 8  # the all-reduce of a gradient norm is not worth a mention
_KIND_NAMES = {"send_recv": "send and receive", "to_host": "offload", "from_host": "offload"}


@dataclass(frozen=True, eq=False)
class Outcome:
    """One job's part of a record. Each figure is worked out when it is first asked for.

    A source that knows more is a subclass, so what it cannot know is not there to be asked for.
    """

    name: str
    record: Record
    placed: Placed
    _: KW_ONLY
    job: int = 0
    steps: int = 1
    warmup_steps: int = 0  # which come first, and are not measured
    injections: Sequence[Injection] = ()
    healthy: Self | None = None  # the same run without its faults
    alone_step_s: float | None = None  # of the same job without the others
    even_step_s: float | None = None  # of the same job with even microbatches, alone and healthy
    # Replays on other data, each with its share of a run's steps. Figures are then their mean.
    draws: tuple[tuple[float, Self], ...] = ()
    neighbours: tuple[Self, ...] = ()  # the other jobs, held by the first

    @property
    def whole(self) -> Self:
        """The outcome whose record holds every op. An `AbridgedOutcome` must replay it first."""
        return self

    @property
    def title(self) -> str:
        """The heading of a view that shows this job with its neighbours."""
        return self.name

    @property
    def rank_numbers(self) -> Sequence[int]:
        """The number by which the user knows each rank."""
        return range(self.gpus)

    @property
    def late_rank(self) -> int | None:
        """The rank for which the others wait most. Only a trace names one."""
        return None

    @property
    def stages(self) -> Ints:
        """The ranks, in a row for each rank of the pipeline."""
        return np.arange(self.gpus)[None]

    @property
    def coordinates(self) -> dict[str, Ints]:
        """Every rank's place on each axis of parallelism that is known."""
        return {}

    @property
    def microbatches(self) -> int:
        """How many microbatches a step has, or 0 if its ops are not grouped into passes."""
        return 0

    @property
    def healthy_step_s(self) -> float | None:
        return self.healthy.step_time_s if self.healthy else None

    @cached_property
    def struck(self) -> list[Injection]:
        """The faults that had an effect while this job ran, or any job if it holds them all."""
        if not self.injections:
            return []
        if self.neighbours:
            return striking(self.injections, 0, self.record.end_ns)
        end_ns = self.record.end_ns if self.abort else max(r.last_end_ns for r in self.classes)
        return striking(self.injections, self.placed.start_ns, end_ns)

    @cached_property
    def transfer_kinds(self) -> dict[str, list[str]]:
        """The kinds of transfer that the job makes on each axis, such as `all-to-all`."""
        programs = {rank.record.representative.lowered for rank in self.classes}
        ops = (op for p in programs for lowered in (p, *p.blocks) for op in lowered.ops)
        transfers = (op for op in ops if isinstance(op, Transfer))
        made = {(t.axis, t.kind) for t in transfers if t.size_bytes > _SCALAR_BYTES}
        names = {(axis, _KIND_NAMES.get(kind) or kind.replace("_", "-")) for axis, kind in made}
        kinds = {axis: sorted(name for on, name in names if on == axis) for axis in AXES}
        return {axis: own for axis, own in kinds.items() if own}

    @cached_property
    def jobs(self) -> list[Self]:
        """Every job on the cluster, each by itself."""
        if not self.neighbours:
            return [self]
        return [replace(self, neighbours=()), *self.neighbours]

    @property
    def abort(self) -> Abort | None:
        """An abort ends the whole replay, but not a job that had finished by then."""
        return self.record.abort if not all(rank.finished for rank in self.classes) else None

    @cached_property
    def classes(self) -> list[RankFigures]:
        """A rank of each class, in order of rank."""
        return rank_figures(self.record, self.job, self.warmup_steps)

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
        """The length of all the measured steps."""
        return max(rank.end_ns - rank.start_ns for rank in self.classes)

    def _over_draws(self, figure: Callable[[Self], Figures]) -> Figures:
        return _weighted([(share, figure(draw)) for share, draw in self.draws or [(1, self)]])

    def _a_step(self, rank: RankFigures, total: Callable[[Self, RankFigures], Figures]) -> Figures:
        """A class's totals for one step. Other draws divide its ranks into other classes."""
        if not self.draws:
            return {key: each / self.steps for key, each in total(self, rank).items()}

        def in_draw(draw: Self) -> Figures:
            own = [(1, rank)]
            if draw.class_of is not self.class_of:
                members = draw.class_of[self.class_of == self.class_of[rank.rank]]
                own = [(n, draw.classes[c]) for c, n in Counter(members.tolist()).items()]
            totals = _weighted([(count, total(draw, each)) for count, each in own])
            return {key: each / draw.steps for key, each in totals.items()}

        return self._over_draws(in_draw)

    @cached_property
    def step_time_s(self) -> float:
        return self._over_draws(lambda draw: {"step": draw.span_ns / NS / draw.steps})["step"]

    @cached_property
    def phases(self) -> list[PhaseSpan]:
        """When the job as a whole ran each named phase of its measured steps."""
        spans = job_spans(rank.phases for rank in self.classes)
        return [span for span in spans if span.step >= self.warmup_steps]

    @cached_property
    def phases_s(self) -> dict[str, float]:
        """Each named phase's time in a step. Plain training names none."""
        names = [*dict.fromkeys(span.name for span in reversed(self.phases))][::-1]  # as they end

        def in_draw(draw: Self) -> Figures:
            spans_ns = Counter[str]()
            for span in draw.phases:
                spans_ns[span.name] += span.end_ns - span.start_ns
            return {name: spans_ns[name] / NS / draw.steps for name in names}

        return self._over_draws(in_draw)

    @cached_property
    def pools(self) -> list[list[RankFigures]]:
        """The classes of ranks, with those that generate apart from any that do not."""
        pools = [[r for r in self.classes if generates(r) == does] for does in (True, False)]
        return list(filter(None, pools))

    @cached_property
    def writings(self) -> dict[int, list[Writing]]:
        """How each class that generates does so in each step, by its rank."""
        return writings(self.record, self.classes)

    def tail_s(self, rank: RankFigures) -> float:
        """The time in a step for which a rank is idle behind the longest response."""
        own = [w for w in self.writings.get(rank.rank, ()) if w.step >= self.warmup_steps]
        return sum(each.idle_until_ns - each.done_ns for each in own) / NS / self.steps

    @cached_property
    def mean_tail_s(self) -> float:
        return self._mean([{"tail": self.tail_s(rank)} for rank in self.classes])["tail"]

    def breakdown_s(self, rank: RankFigures) -> dict[str, float]:
        """Where a rank's step goes. In a pipeline, the time after its last op is bubble."""
        return self._a_step(rank, Outcome._times_s)

    def _times_s(self, rank: RankFigures) -> Figures:
        time_ns = {category: rank.time_ns[category] for category in CATEGORIES}
        time_ns["waiting"] += rank.time_ns["host"] + rank.time_ns["experts"]
        rest = "bubble" if self.placed.workload.pipelined else "waiting"
        time_ns[rest] += self.span_ns - (rank.end_ns - rank.start_ns)
        return {category: each / NS for category, each in time_ns.items()}

    def _mean(self, tables: list[dict[str, float]]) -> dict[str, float]:
        return _weighted([(rank.count, table) for rank, table in zip(self.classes, tables)])

    @cached_property
    def mean_breakdown_s(self) -> dict[str, float]:
        return self._mean([self.breakdown_s(rank) for rank in self.classes])

    def host_wait_s(self, rank: RankFigures) -> float:
        """The part of a step's `waiting` in which the GPU waits for its own host."""
        return self._a_step(rank, lambda _, each: {"host": each.time_ns["host"] / NS})["host"]

    @property
    def mean_host_wait_s(self) -> float:
        return self._mean([{"host": self.host_wait_s(rank)} for rank in self.classes])["host"]

    @property
    def mean_expert_wait_s(self) -> float:
        """The part of a step's `waiting` that is for the busiest expert rank."""

        def wait_s(_: Self, rank: RankFigures) -> Figures:
            return {"experts": rank.time_ns["experts"] / NS}

        return self._mean([self._a_step(rank, wait_s) for rank in self.classes])["experts"]

    def sent_bytes(self, rank: RankFigures) -> dict[str, float]:
        """What a rank sends in a step, on each axis."""
        return self._a_step(rank, lambda _, each: {a: each.usage.sent_bytes[a] for a in AXES})

    @property
    def mean_sent_bytes(self) -> dict[str, float]:
        return self._mean([self.sent_bytes(rank) for rank in self.classes])

    def recompute_flops(self, rank: RankFigures) -> float:
        """The FLOPs that a rank does a second time in a step."""
        return self._a_step(rank, lambda _, each: {"redone": each.usage.recompute_flops})["redone"]

    @cached_property
    def mean_overlap_s(self) -> dict[str, dict[str, float]]:
        """Each axis's time in a step with traffic in flight, and the part that is hidden."""

        def mean_s(axis: str) -> Figures:
            def overlap_s(_: Self, rank: RankFigures) -> Figures:
                traffic_ns, hidden_ns = rank.usage.overlap[axis]
                return {"traffic_s": traffic_ns / NS, "hidden_s": hidden_ns / NS}

            return self._mean([self._a_step(rank, overlap_s) for rank in self.classes])

        return {axis: mean_s(axis) for axis in AXES}

    @cached_property
    def critical_path(self) -> CriticalPath:
        """The path runs through all the measured steps. An aborted job has none."""
        if self.abort:
            return CriticalPath(self.record, None)
        last = max(self.classes, key=lambda rank: rank.last_end_ns)
        return CriticalPath(self.record, last.record, last.last_end_ns - self.span_ns)

    @cached_property
    def critical_path_s(self) -> dict[str, float]:
        """One step's time on the critical path, by cause."""
        return self._over_draws(
            lambda draw: {c: ns / NS / draw.steps for c, ns in draw.critical_path.time_ns.items()}
        )

    def figures(self, rank: int) -> RankFigures:
        return self.classes[int(self.class_of[rank])]

    def timeline(self, rank: int) -> Timeline:
        return self.figures(rank).timeline()


def _weighted(tables: Sequence[tuple[float, Figures]]) -> Figures:
    """The mean of tables, each with its weight."""
    if len(tables) == 1:
        return tables[0][1]
    whole = sum(weight for weight, _ in tables)
    return {key: sum(w * table[key] for w, table in tables) / whole for key in tables[0][1]}
