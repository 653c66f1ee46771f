"""One run from start to end, on SimPy: the job is a process, and so is each repair."""

from collections import Counter
from collections.abc import Generator, Iterator
from dataclasses import dataclass, field
from itertools import accumulate
from math import gamma, inf
from random import Random
from typing import Any, NamedTuple, TypeVar

import simpy

from simulator.studies.goodput.failure_modes import FailureMode, Loss
from simulator.studies.goodput.segment import Segment
from simulator.studies.goodput.spares import Repair, pool_of
from simulator.studies.goodput.training_run import TrainingRun

LOSSES = (
    "checkpoints",
    "rework",
    "corruption",
    "detect",
    "spares",
    "restart",
    "load",
    "slowdown",
    "fewer_replicas",
)
MAX_RESTARTS_WITHOUT_PROGRESS = 1_000  # in a row, before a trial gives up
MAX_INCIDENTS = 100_000  # in one trial

T = TypeVar("T")
Process = Generator[simpy.Event, Any, T]


@dataclass
class Trial:
    """The outcome of one simulated run. `work_s` and the lost times sum to `duration_s`."""

    status: str = "ok"  # or no_progress, or cut_short
    duration_s: float = 0.0
    work_s: float = 0.0
    incidents: int = 0
    lost_s: dict[str, float] = field(default_factory=lambda: dict.fromkeys(LOSSES, 0.0))
    interruptions: Counter[str] = field(default_factory=Counter)
    curve: list[tuple[float, float]] = field(default_factory=list)  # of work against time

    @property
    def goodput(self) -> float:
        return self.work_s / self.duration_s if self.duration_s else 0.0


class _Incident(NamedTuple):
    mode: FailureMode
    loss: Loss


class _Undetected(NamedTuple):
    """A slowdown or a corruption that nobody has seen yet."""

    noticed_s: float = inf
    incident: _Incident | None = None


class _EndedError(Exception):
    """Leaves the job's process from however deep it is."""


def run_trial(run: TrainingRun, number: int, keeps_curve: bool = False) -> Trial:
    """Simulate one whole run. The seed and the trial's `number` decide its failures."""
    job = _Job(run, Random(f"{run.seed} trial {number}"), keeps_curve)
    job.env.run(job.env.process(job.process()))
    return job.trial


def _incidents(run: TrainingRun, random: Random) -> Iterator[tuple[float, _Incident]]:
    """Yield random incidents, each with the time that the whole job runs before it strikes."""
    rates = {
        (number, loss): mode.rate_per_s * count / sum(mode.losses.values())
        for number, mode in enumerate(run.failure_modes)
        for loss, count in mode.losses.items()
    }
    incidents = [_Incident(run.failure_modes[number], loss) for number, loss in rates]
    totals = list(accumulate(rates.values()))
    shape = run.section.failures.weibull_shape
    scale_s = 1 / totals[-1] / gamma(1 + 1 / shape)
    # The run begins at a random point of a gap, or a short one would see too many failures.
    gap_s = random.random() * scale_s * random.gammavariate(1 + 1 / shape, 1) ** (1 / shape)
    while True:
        yield gap_s, random.choices(incidents, cum_weights=totals)[0]
        gap_s = random.weibullvariate(scale_s, shape)


class _Job:
    def __init__(self, run: TrainingRun, random: Random, keeps_curve: bool) -> None:
        self.env, self.trial = simpy.Environment(), Trial()
        self._campaign, self._recovery = run, run.section.recovery
        self._keeps_curve = keeps_curve
        self._incidents = _incidents(run, random)
        self._next: _Incident | None
        self._gap_s, self._next = next(self._incidents) if run.failure_modes else (inf, None)
        self._pool = pool_of(run, random)
        self._repaired = self.env.event()
        self._speed = self._exposure = 1.0  # both are less on fewer replicas
        self._saved_s = 0.0  # the work in the last checkpoint
        self._clean_s = 0.0  # and in the last one before a corruption
        self._slowdown = self._corruption = _Undetected()
        self._segment: Segment | None = None

    def process(self) -> Process[None]:
        trial, best_s, stalled = self.trial, 0.0, 0
        try:
            self._record_progress()
            failure = None  # one that strikes while it loads
            while stalled < MAX_RESTARTS_WITHOUT_PROGRESS:
                yield from self._recover(failure or (yield from self._train()))
                stalled = 0 if trial.work_s > best_s else stalled + 1
                best_s = max(best_s, trial.work_s)
                failure = yield from self._lose_unless_failure("load", self._campaign.costs.load_s)
            trial.status = "no_progress"
        except _EndedError:
            if self._corruption.incident:
                self._roll_back(self._clean_s, "corruption")
        trial.duration_s = self.env.now

    def _train(self) -> Process[_Incident | None]:
        """Train until an incident, and return it. Return None after a stop to take nodes back."""
        env, run, costs = self.env, self._campaign, self._campaign.costs
        work_s, interval_s = self.trial.work_s, run.interval_s
        lead_s = min(work_s - self._saved_s, interval_s)
        cycle = interval_s, costs.pause_s, costs.upload_s
        self._segment = segment = Segment(
            env.now - lead_s, lead_s, work_s, *cycle, self._speed, run.slowed_speed
        )
        self._record_progress()
        regrow_s = inf
        try:
            while True:
                if self._slowdown.incident:
                    segment.slowed_from_s = min(segment.slowed_from_s, segment.trained_s(env.now))
                if self._speed < 1:
                    regrow_s = min(regrow_s, env.now + self._regrow_delay_s())
                done_s = segment.reaches_s(run.work_s)
                noticed_s = min(self._slowdown.noticed_s, self._corruption.noticed_s)
                stop_s = min(done_s, regrow_s, noticed_s)
                incident = yield from self._wait_for_incident(stop_s, wakes=self._speed < 1)
                if incident and not self._goes_undetected(incident):
                    return incident
                if not incident and env.now >= stop_s:
                    break
        finally:
            self._close_segment(segment)
        if self._corruption.incident and env.now >= min(done_s, self._corruption.noticed_s):
            return self._corruption.incident  # a finished model is checked
        if env.now >= done_s:
            raise _EndedError
        # A planned stop saves first.
        if failure := (
            yield from self._lose_unless_failure("checkpoints", costs.pause_s + costs.upload_s)
        ):
            return failure
        self._saved_s = self.trial.work_s
        return self._slowdown.incident if env.now >= self._slowdown.noticed_s else None

    def _close_segment(self, segment: Segment) -> None:
        trial, now_s, self._segment = self.trial, self.env.now, None
        trained_s = max(segment.trained_s(now_s), segment.lead_s)
        trial.work_s = segment.work_s(trained_s)
        self._saved_s = segment.saved_s(now_s) or self._saved_s
        slowed_s = max(0.0, trained_s - segment.slowed_from_s)
        trial.lost_s["checkpoints"] += max(0.0, now_s - segment.origin_s - trained_s)
        trial.lost_s["fewer_replicas"] += (trained_s - segment.lead_s) * (1 - segment.speed)
        trial.lost_s["slowdown"] += slowed_s * segment.speed * (1 - segment.slowed_speed)
        self._record_progress()

    def _recover(self, incident: _Incident | None) -> Process[None]:
        env, run, trial = self.env, self._campaign, self.trial
        if incident:
            mode, loss = incident
            trial.interruptions[mode.cause] += 1
            if loss.nodes and run.spares < inf:
                env.process(self._repair(self._pool.fail(loss)))
            if mode.effect == "slow":
                self._slowdown = _Undetected()
            elif mode.effect == "corrupt":
                self._corruption, self._saved_s = _Undetected(), self._clean_s
                self._roll_back(self._clean_s, "corruption")
            else:
                kept_s = self._saved_s
                if self._recovery.policy == "redundant" and not loss.every_copy:
                    kept_s = max(kept_s, trial.work_s - trial.work_s % run.step_s)
                self._roll_back(kept_s, "rework")
                yield from self._idle("detect", run.detect_s)
        while not (speed := self._possible_speed()):
            yield from self._idle("spares", inf)
        self._pool.place()
        self._speed, self._exposure = speed, self._replicas() / run.job.mesh.dp
        yield from self._idle("restart", self._recovery.restart)

    def _roll_back(self, to_s: float, cause: str) -> None:
        self.trial.lost_s[cause] += max(0.0, self.trial.work_s - to_s)
        self.trial.work_s = to_s
        self._record_progress()

    def _repair(self, repairs: list[Repair]) -> Process[None]:
        yield self.env.timeout(self._recovery.repair)
        for repair in repairs:
            repair()
        repaired, self._repaired = self._repaired, self.env.event()
        repaired.succeed()

    def _replicas(self) -> int:
        nodes, dp = self._campaign.nodes, self._campaign.job.mesh.dp
        return self._pool.usable_nodes() * dp // nodes

    def _possible_speed(self) -> float:
        if self._pool.usable_nodes() >= self._campaign.nodes:
            return 1.0
        is_elastic = self._recovery.policy == "elastic"
        return self._campaign.speed_with(self._replicas()) if is_elastic else 0.0

    def _regrow_delay_s(self) -> float:
        """How long to wait before stopping to take repaired nodes back.

        That is free at the next failure, so the job waits until running small has cost as much as a
        stop.
        """
        costs, better = self._campaign.costs, self._possible_speed()
        stop_s = costs.pause_s + costs.upload_s + self._recovery.restart + costs.load_s
        return stop_s / (1 - self._speed / better) if better > self._speed else inf

    def _goes_undetected(self, incident: _Incident) -> bool:
        """Record a slowdown or a corruption, and tell whether the incident was one.

        A second of the same kind is cured together with the first.
        """
        section, now_s, effect = self._campaign.section, self.env.now, incident.mode.effect
        if effect == "slow" and not self._slowdown.incident:
            self._slowdown = _Undetected(now_s + section.slowdowns.noticed_after, incident)
        if effect == "corrupt" and not self._corruption.incident:
            self._corruption = _Undetected(now_s + section.corruption.noticed_after, incident)
            self._clean_s = (self._segment and self._segment.saved_s(now_s)) or self._saved_s
        return effect in ("slow", "corrupt")

    def _lose_unless_failure(self, cause: str, time_s: float) -> Process[_Incident | None]:
        """Lose this time, unless a failure comes first."""
        began_s = self.env.now
        try:
            while incident := (yield from self._wait_for_incident(began_s + time_s)):
                if not self._goes_undetected(incident):
                    return incident
            return None
        finally:
            self.trial.lost_s[cause] += self.env.now - began_s

    def _wait_for_incident(self, until_s: float, wakes: bool = False) -> Process[_Incident | None]:
        """Wait while failures can strike, and return the incident that ends the wait early."""
        began_s = self.env.now
        strikes_in_s, lasts_s = self._gap_s / self._exposure, max(0.0, until_s - began_s)
        ran_out = yield from self._wait(min(strikes_in_s, lasts_s), wakes)
        if not ran_out or lasts_s <= strikes_in_s:
            self._gap_s = max(0.0, self._gap_s - (self.env.now - began_s) * self._exposure)
            return None
        self.trial.incidents += 1
        if self.trial.incidents >= MAX_INCIDENTS:
            self.trial.status = "cut_short"
            raise _EndedError
        incident = self._next
        self._gap_s, self._next = next(self._incidents)
        return incident

    def _idle(self, cause: str, time_s: float) -> Process[None]:
        """Lose this time, in which nothing fails. An endless wait ends with the next repair."""
        began_s = self.env.now
        try:
            yield from self._wait(time_s, wakes=time_s == inf)
        finally:
            self.trial.lost_s[cause] += self.env.now - began_s

    def _wait(self, time_s: float, wakes: bool) -> Process[bool]:
        """Whether all of the time passed. With `wakes`, a repair ends the wait."""
        left_s = max(0.0, self._campaign.duration_s - self.env.now)
        timer = self.env.timeout(min(time_s, left_s))
        yield timer | self._repaired if wakes else timer
        if timer.processed and left_s <= time_s:
            raise _EndedError
        return timer.processed

    def _record_progress(self) -> None:
        if self._keeps_curve:
            self.trial.curve.append((self.env.now, self.trial.work_s))
