"""The figures of a whole run, from a replay that left out repeats of its steady state."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from simulator.engine.inputs import NS
from simulator.engine.record import Record
from simulator.engine.steady import Repeat, in_whole_run, with_all_traffic
from simulator.outcome.breakdown import Span, Totals, breakdowns
from simulator.outcome.critical_path import CAUSES, CriticalPath
from simulator.outcome.described import DescribedOutcome
from simulator.outcome.links import LinkTraffic
from simulator.outcome.ranks import RankFigures
from simulator.outcome.timeline import Timeline
from simulator.outcome.usage import Usage, with_repeat


@dataclass(frozen=True, eq=False, kw_only=True)
class AbridgedOutcome(DescribedOutcome):
    """Its figures are the whole run's, but its record and programs are short: draw `whole`."""

    short: DescribedOutcome
    repeats: Sequence[Repeat]
    replay_whole: Callable[[], DescribedOutcome]

    @cached_property
    def whole(self) -> DescribedOutcome:  # type: ignore[override]
        return replace(self.replay_whole(), adviser=lambda _: self.memory_advice)

    @cached_property
    def _measured(self) -> Sequence[Repeat]:
        """The repeats that are not in a warm-up step."""
        since_ns = max(rank.start_ns for rank in self.short.classes)
        return [repeat for repeat in self.repeats if repeat.start_ns >= since_ns]

    @cached_property
    def classes(self) -> list[RankFigures]:
        totals = [dict(rank.time_ns) for rank in self.short.classes]
        for repeat in self._measured:
            since_first = _breakdowns_from(self.record, [own.start for own in repeat.instructions])
            since_next = _breakdowns_from(self.record, [own.stop for own in repeat.instructions])
            for own, first, following in zip(totals, since_first, since_next):
                for category in own:
                    own[category] += repeat.times * (first[category] - following[category])
        return [
            _WholeRank(rank, time_ns, self.repeats, self._measured)
            for rank, time_ns in zip(self.short.classes, totals)
        ]

    @cached_property
    def links(self) -> LinkTraffic:
        return LinkTraffic(with_all_traffic(self.record, self.repeats))

    def timeline(self, rank: int) -> Timeline:
        return self.whole.timeline(rank)

    @cached_property
    def critical_path(self) -> CriticalPath:
        return self.whole.critical_path

    @cached_property
    def critical_path_s(self) -> dict[str, float]:
        """The path repeats too if it leaves a period where it entered it, and else is searched."""
        path = self.short.critical_path
        _, op, cause, start_ns, end_ns, rank = path.segments
        totals_ns = np.array(list(path.time_ns.values()))
        for repeat in self._measured:
            span_ns = repeat.start_ns, repeat.end_ns
            a, b = end_ns.searchsorted(span_ns)
            if (op[a], rank[a], start_ns[a] + repeat.period_ns) != (op[b], rank[b], start_ns[b]):
                return self.whole.critical_path_s
            np.add.at(totals_ns, cause[a:b], repeat.times * (end_ns - start_ns)[a:b])
        return {name: ns / NS / self.steps for name, ns in zip(CAUSES, totals_ns.tolist())}


def _breakdowns_from(record: Record, firsts: Sequence[int]) -> list[Totals]:
    """Where each rank's time goes from this instruction of its main stream on."""
    spans = []
    for rank, first in zip(record.ranks, firsts):
        on_main, ends_ns = rank.representative.lowered.on_main, record.program_times(rank).end_ns
        spans.append(Span(first, int(ends_ns[:first][on_main[:first]][-1]), int(ends_ns[-1])))
    return breakdowns(record, record.ranks, spans)


class _WholeRank(RankFigures):
    """A rank of the short replay, with the repeats added."""

    def __init__(
        self,
        short: RankFigures,
        time_ns: Totals,
        repeats: Sequence[Repeat],
        measured: Sequence[Repeat],
    ) -> None:
        super().__init__(short._job, short._number)
        self._short, self._time_ns = short, time_ns
        self._repeats, self._measured = repeats, measured
        self.start_ns, self.end_ns = (
            in_whole_run(t, repeats) for t in (self.start_ns, self.end_ns)
        )

    @property
    def time_ns(self) -> Totals:
        return self._time_ns

    @property
    def last_end_ns(self) -> int:
        return in_whole_run(self._short.last_end_ns, self._repeats)

    @cached_property
    def usage(self) -> Usage:
        usage, timeline = self._short.usage, self._short.timeline()
        for repeat in self._measured:
            usage = with_repeat(usage, timeline, self.record, repeat)
        return usage
