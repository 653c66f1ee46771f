"""The figures of each simulated rank, read from the record when they are first asked for."""

from collections.abc import Callable, Iterator, Sequence
from functools import cached_property, lru_cache

from schedules.ops import Memory
from simulator import forks
from simulator.cost.memory import unfragmented_on, usable_on
from simulator.engine.record import RankRecord, Record
from simulator.outcome.breakdown import Span, Totals, breakdowns
from simulator.outcome.phases import PhaseSpan, rank_spans
from simulator.outcome.timeline import Expansion, Timeline, timeline_of
from simulator.outcome.usage import Usage, usages

_WORTH_SHARING = 2**20  # instructions of all ranks; fewer are read before a second process helps


class _Job:
    """What the ranks of one job work out together."""

    def __init__(self, record: Record, job: int, warmup_steps: int) -> None:
        self.record = record
        self.ranks = [rank for rank in record.ranks if rank.representative.job == job]
        skipped = warmup_steps * all(rank.finished for rank in self.ranks)
        self.spans = [_span(record, rank, skipped) for rank in self.ranks]
        # Expansions are large, and ranks that share a program mostly come one after the other.
        self.expansion: Callable[..., Expansion] = lru_cache(2)(Expansion)
        self._usages: dict[int, Usage] = {}
        self._breakdowns: dict[int, Totals] = {}

    def usage(self, number: int) -> Usage:
        if number not in self._usages:
            self._usages = dict(self._usages_of(range(len(self.ranks))))
        return self._usages[number]

    def breakdown(self, number: int) -> Totals:
        if number not in self._breakdowns:
            self._breakdowns = self._breakdowns_of(range(len(self.ranks)))
        return self._breakdowns[number]

    def read(self, progress: Callable[[float], None]) -> None:
        """Reads both for every rank. A copy of the process may read the later half."""
        count = own = len(self.ranks)
        size = sum(len(rank.representative.lowered) for rank in self.ranks)
        if forks.is_allowed and count > 1 and size >= _WORTH_SHARING:
            own = count // 2

        def read_own() -> None:
            for done, (number, usage) in enumerate(self._usages_of(range(own))):
                progress(done / own)
                self._usages[number] = usage
            self._breakdowns |= self._breakdowns_of(range(own))

        def read_rest() -> tuple[dict[int, Usage], dict[int, Totals]]:
            return dict(self._usages_of(range(own, count))), self._breakdowns_of(range(own, count))

        for rest, totals in forks.on_two_cores([read_rest] * (own < count), read_own):
            self._usages |= rest
            self._breakdowns |= totals

    def _usages_of(self, numbers: range) -> Iterator[tuple[int, Usage]]:
        ranks, firsts = [self.ranks[n] for n in numbers], [self.spans[n].first for n in numbers]
        return ((numbers[n], usage) for n, usage in usages(self.record, ranks, firsts))

    def _breakdowns_of(self, numbers: range) -> dict[int, Totals]:
        ranks, spans = [self.ranks[n] for n in numbers], [self.spans[n] for n in numbers]
        return dict(zip(numbers, breakdowns(self.record, ranks, spans)))


class RankFigures:
    """The figures of one class of ranks over the measured steps, without any warm-up step."""

    def __init__(self, job: _Job, number: int) -> None:
        self._job, self._number = job, number
        self.record = record = job.ranks[number]
        self.finished, self.died_ns = record.finished, record.died_ns
        own = record.representative
        self.rank, self.count, self.gpu, self.program = own.rank, own.count, own.gpu, own.program
        _, self.start_ns, self.end_ns = job.spans[number]

    @property
    def time_ns(self) -> Totals:
        """The rank's time from its start to its end, by category."""
        return self._job.breakdown(self._number)

    @property
    def last_end_ns(self) -> int:
        """When the last of its ops to end did so, on any stream."""
        return int(self._job.record.program_times(self.record).end_ns.max(initial=0))

    @cached_property
    def phases(self) -> list[PhaseSpan]:
        """When it ran each named phase, in all steps. It idles between them."""
        return rank_spans(self._job.record, self.record)

    @property
    def peak(self) -> Memory:
        return self.usage.peak

    @property
    def peaks_in_generation(self) -> bool:
        """Whether its peak is a generator's cache, which is one allocation of a known size."""
        return 0 < sum(self.peak) <= self.program.claimed_bytes

    @property
    def usable_bytes(self) -> float:
        """The highest peak that its GPU has room for."""
        if self.peaks_in_generation:
            return unfragmented_on(self.gpu)
        axes = self.record.representative.lowered.axes
        return usable_on(self.gpu, sum(self.program.resident), axes, self.program.chunks)

    def timeline(self) -> Timeline:
        expansion = self._job.expansion(self.record.representative.lowered)
        return timeline_of(self._job.record, self.record, expansion)

    @property
    def usage(self) -> Usage:
        return self._job.usage(self._number)


def rank_figures(record: Record, job: int, warmup_steps: int) -> list[RankFigures]:
    """The figures of each of the job's representative ranks."""
    shared = _Job(record, job, warmup_steps)
    return [RankFigures(shared, number) for number in range(len(shared.ranks))]


def read_all(ranks: Sequence[RankFigures], progress: Callable[[float], None]) -> None:
    """Works out now what every summary needs of one job's ranks."""
    ranks[0]._job.read(progress)


def _span(record: Record, rank: RankRecord, warmup_steps: int) -> Span:
    start_ns, ends_ns = rank.representative.start_ns, record.program_times(rank).end_ns
    if warmup_steps:
        first = rank.representative.program.step_ends[warmup_steps - 1]
        return Span(first, int(ends_ns[first - 1]), int(ends_ns[-1]))
    end_ns = int(ends_ns.max(initial=0)) if rank.finished else record.end_ns
    return Span(0, start_ns, max(end_ns, start_ns))
