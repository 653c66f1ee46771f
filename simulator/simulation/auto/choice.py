"""Chooses among the candidate schedules by replaying those that may be the best."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from functools import partial
from math import ceil, inf, isfinite
from typing import NamedTuple

from schedules.pipelines.registry import AUTO
from simulator.engine.choice import Progress
from simulator.engine.inputs import NS
from simulator.errors import Problem, refuse
from simulator.outcome.memory_verdict import with_room
from simulator.scenario.resolve.pipeline import SearchReport
from simulator.scenario.resolve.setup import Setup
from simulator.simulation.auto.candidates import Candidate, Candidates
from simulator.simulation.auto.trials import lasting_conditions, replayed
from simulator.simulation.placed import warn_of_long_waits
from simulator.units import format_bytes, written_bytes

_ESTIMATE_ERROR = 0.01  # by which a replay may be quicker than its estimate
_ROUNDING = 1e-6  # of the step: a pass that takes no time is searched as 1 ns
_ROUNDS = 3  # of searching again with less room, if the replay took more memory than estimated


class Tried(NamedTuple):
    """A schedule that was replayed in full."""

    setup: Setup
    step_time_s: float
    peak_bytes: int
    room_bytes: float  # the largest peak whose verdict would be `fits`

    def over_bytes(self, limit_bytes: float | None) -> float:
        return self.peak_bytes - (limit_bytes or self.room_bytes)


@dataclass
class Chooser:
    """Finds a job's best schedule for any memory limit, and replays none twice."""

    candidates: Candidates
    progress: Progress = warn_of_long_waits
    _tried: dict[int, Tried] = field(default_factory=dict)

    def tried(self, setup: Setup) -> Tried:
        if id(setup) not in self._tried:
            self.progress(f"searching for a schedule: trying {setup.pipeline.name}", None)
            outcome = replayed(setup, self.candidates.conditions)
            peak = max(sum(rank.peak) for rank in outcome.at_worst.classes)
            fullest = outcome.fullest
            room = with_room(fullest.gpu, fullest.usable_bytes) + peak - sum(fullest.peak)
            time_s = inf if outcome.abort else outcome.step_time_s
            self._tried[id(setup)] = Tried(setup, time_s, peak, room)
        return self._tried[id(setup)]

    def best(self, limit_bytes: float | None) -> tuple[Tried, SearchReport]:
        """The quickest schedule that fits. If none does, it is the one that comes nearest."""
        named = self._best_named(limit_bytes)
        chunks = named.setup.pipeline.chunks if named else 1
        self.progress("searching for a schedule", None)
        found, bound_ns = self.candidates.searched(limit_bytes, chunks)
        best, spare_bytes = named, 0.0
        for _ in range(_ROUNDS):
            best = self._quickest(found, limit_bytes, best)
            first = min(found, key=lambda each: each.least_ns, default=None)
            if not first or id(first.setup()) not in self._tried:
                break
            if (over_bytes := self.tried(first.setup()).over_bytes(limit_bytes)) <= 0:
                break
            spare_bytes = 2 * spare_bytes + over_bytes
            found, _ = self.candidates.searched(limit_bytes, chunks, spare_bytes)
        if best is None:
            leanest = map(self.tried, self.candidates.leanest())
            best = min(leanest, key=lambda each: each.over_bytes(limit_bytes))
        if bound_ns < inf and best.step_time_s * NS < bound_ns * (1 - _ROUNDING):
            bound_ns = self.candidates.compute_bound_ns  # DualPipe is outside what was searched
        limit = limit_bytes or best.room_bytes
        search = SearchReport(
            limit if isfinite(limit) else None,
            min(round(bound_ns) / NS, best.step_time_s) if isfinite(bound_ns) else None,
            named.setup.pipeline.name if named else None,
            named.step_time_s if named else None,
        )
        return best, search

    def _best_named(self, limit_bytes: float | None) -> Tried | None:
        """Orders with many chunks are long, so they are written out only if they may win."""
        within = partial(self.candidates.named_within, limit_bytes)
        usual = (each for chunks in self.candidates.usual_chunks for each in within(chunks))
        best = self._quickest(usual, limit_bytes)
        for least_ns, chunks in self.candidates.deeper():
            if self._may_beat(least_ns, best):
                best = self._quickest(within(chunks), limit_bytes, best)
        return best

    def _may_beat(self, least_ns: float, best: Tried | None) -> bool:
        """The passes of timed layers take as long in any order, so those estimates are bounds."""
        error = _ESTIMATE_ERROR if self.candidates.setup.job.model.has_shape else 0
        return not best or least_ns * (1 - error) < best.step_time_s * NS

    def _quickest(
        self, options: Iterable[Candidate], limit_bytes: float | None, best: Tried | None = None
    ) -> Tried | None:
        """On a tie the earlier one stays, so a named schedule wins against a searched one."""
        for option in sorted(options, key=lambda each: each.least_ns):
            if not self._may_beat(option.least_ns, best):
                break
            tried = self.tried(option.setup())
            is_quicker = not best or tried.step_time_s < best.step_time_s
            if is_quicker and tried.over_bytes(limit_bytes) <= 0:
                best = tried
        return best


def chooser_for(scenario: Setup, setup: Setup, progress: Progress = warn_of_long_waits) -> Chooser:
    """Make the `Chooser` for one job of a scenario."""
    progress("searching for a schedule: timing the passes", None)
    return Chooser(Candidates(setup, lasting_conditions(scenario, setup)), progress)


def with_searched_schedules(scenario: Setup, progress: Progress = warn_of_long_waits) -> Setup:
    """The scenario with a real order for each job whose schedule is `auto`."""
    jobs = [scenario, *scenario.neighbours]
    if all(each.pipeline.name != AUTO for each in jobs):
        return scenario
    with scenario.source.locating():
        first, *others = (_with_searched_schedule(scenario, n, progress) for n in range(len(jobs)))
    return replace(first, neighbours=tuple(others))


def _with_searched_schedule(scenario: Setup, job: int, progress: Progress) -> Setup:
    setup = (scenario, *scenario.neighbours)[job]
    prefix = f"jobs.{job}." * bool(scenario.scenario.jobs)
    if setup.pipeline.name != AUTO:
        return setup
    limit_bytes = setup.section.parallel.memory_limit
    chooser = chooser_for(scenario, setup, progress)
    best, search = chooser.best(limit_bytes)
    warnings = list(setup.warnings)
    if best.over_bytes(limit_bytes) > 0:
        least = format_bytes(best.peak_bytes)
        fits = "fits" if limit_bytes else "fits with room to spare"
        cause = f"no order {fits}: one microbatch at a time needs the least memory, {least}"
        if limit_bytes:
            fix = f"raise it to {written_bytes(best.peak_bytes, ceil)}, or use recomputation"
            raise refuse(f"{prefix}parallel.memory_limit", cause, fix)
        warnings.append(setup.source.locate(Problem(f"{prefix}parallel.schedule", cause)))
        best = chooser.best(best.peak_bytes)[0]  # other orders may need no more, and be quicker
    pipeline = best.setup.pipeline._replace(search=search)
    return replace(best.setup, pipeline=pipeline, warnings=warnings)
