"""One run from start to end, on SimPy: the job is a process, and so is each repair."""

from collections import Counter
from collections.abc import Generator, Iterator
from dataclasses import dataclass, field
from itertools import accumulate
from math import gamma, inf
from random import Random
from typing import Any, NamedTuple, TypeVar

import simpy

from simulator.studies.goodput.campaign import Campaign
from simulator.studies.goodput.hazards import Hazard, Loss
from simulator.studies.goodput.segment import Stint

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
MAX_FRUITLESS = 1_000  # interruptions in a row that gain nothing, before a trial gives up
MAX_INCIDENTS = 100_000  # in one trial

T = TypeVar("T")
Process = Generator[simpy.Event, Any, T]


@dataclass
class Trial:
    """`work_s` and the lost times sum to `duration_s`."""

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
    hazard: Hazard
    loss: Loss


class _Latent(NamedTuple):
    """A slowdown or a corruption that nobody has seen yet."""

    noticed_s: float = inf
    incident: _Incident | None = None


class _EndedError(Exception):
    """Leaves the job's process from however deep it is."""


def run_trial(campaign: Campaign, number: int, keeps_curve: bool = False) -> Trial:
    job = _Job(campaign, Random(f"{campaign.seed} trial {number}"), keeps_curve)
    job.env.run(job.env.process(job.live()))
    return job.trial


def _incidents(campaign: Campaign, random: Random) -> Iterator[tuple[float, _Incident]]:
    """Each with its gap from the last, in time for which the whole job is exposed."""
    rates = {
        (number, loss): hazard.rate_per_s * count / sum(hazard.losses.values())
        for number, hazard in enumerate(campaign.hazards)
        for loss, count in hazard.losses.items()
    }
    incidents = [_Incident(campaign.hazards[number], loss) for number, loss in rates]
    totals = list(accumulate(rates.values()))
    shape = campaign.section.failures.weibull_shape
    scale_s = 1 / totals[-1] / gamma(1 + 1 / shape)
    # The run begins at a random point of a gap, or a short one would see too many failures.
    gap_s = random.random() * scale_s * random.gammavariate(1 + 1 / shape, 1) ** (1 / shape)
    while True:
        yield gap_s, random.choices(incidents, cum_weights=totals)[0]
        gap_s = random.weibullvariate(scale_s, shape)


class _Job:
    def __init__(self, campaign: Campaign, random: Random, keeps_curve: bool) -> None:
        self.env, self.trial = simpy.Environment(), Trial()
        self._campaign, self._recovery = campaign, campaign.section.recovery
        self._keeps_curve = keeps_curve
        self._incidents = _incidents(campaign, random)
        self._next: _Incident | None
        self._gap_s, self._next = next(self._incidents) if campaign.hazards else (inf, None)
        self._working_nodes = campaign.nodes + campaign.spares
        self._repaired = self.env.event()
        self._speed = self._exposure = 1.0  # both are less on fewer replicas
        self._saved_s = 0.0  # the work in the last checkpoint
        self._clean_s = 0.0  # and in the last one before a corruption
        self._slowdown = self._corruption = _Latent()
        self._stint: Stint | None = None

    def live(self) -> Process[None]:
        trial, best_s, fruitless = self.trial, 0.0, 0
        try:
            self._mark()
            failure = None  # one that strikes while it loads
            while fruitless < MAX_FRUITLESS:
                yield from self._recover(failure or (yield from self._train()))
                fruitless = 0 if trial.work_s > best_s else fruitless + 1
                best_s = max(best_s, trial.work_s)
                failure = yield from self._expose("load", self._campaign.costs.load_s)
            trial.status = "no_progress"
        except _EndedError:
            if self._corruption.incident:
                self._roll_back(self._clean_s, "corruption")
        trial.duration_s = self.env.now

    def _train(self) -> Process[_Incident | None]:
        """Until something interrupts it; None if it has stopped to take nodes back."""
        env, campaign, costs = self.env, self._campaign, self._campaign.costs
        work_s, interval_s = self.trial.work_s, campaign.interval_s
        lead_s = min(work_s - self._saved_s, interval_s)
        cycle = interval_s, costs.pause_s, costs.upload_s
        self._stint = stint = Stint(
            env.now - lead_s, lead_s, work_s, *cycle, self._speed, campaign.slowed_speed
        )
        self._mark()
        regrow_s = inf
        try:
            while True:
                if self._slowdown.incident:
                    stint.slowed_from_s = min(stint.slowed_from_s, stint.trained_s(env.now))
                if self._speed < 1:
                    regrow_s = min(regrow_s, env.now + self._patience_s())
                done_s = stint.reaches_s(campaign.work_s)
                noticed_s = min(self._slowdown.noticed_s, self._corruption.noticed_s)
                stop_s = min(done_s, regrow_s, noticed_s)
                incident = yield from self._pass(stop_s, wakes=self._speed < 1)
                if incident and not self._hides(incident):
                    return incident
                if not incident and env.now >= stop_s:
                    break
        finally:
            self._settle(stint)
        if self._corruption.incident and env.now >= min(done_s, self._corruption.noticed_s):
            return self._corruption.incident  # a finished model is checked
        if env.now >= done_s:
            raise _EndedError
        # A planned stop saves first.
        if failure := (yield from self._expose("checkpoints", costs.pause_s + costs.upload_s)):
            return failure
        self._saved_s = self.trial.work_s
        return self._slowdown.incident if env.now >= self._slowdown.noticed_s else None

    def _settle(self, stint: Stint) -> None:
        trial, now_s, self._stint = self.trial, self.env.now, None
        trained_s = max(stint.trained_s(now_s), stint.lead_s)
        trial.work_s = stint.work_s(trained_s)
        self._saved_s = stint.saved_s(now_s) or self._saved_s
        slowed_s = max(0.0, trained_s - stint.slowed_from_s)
        trial.lost_s["checkpoints"] += max(0.0, now_s - stint.origin_s - trained_s)
        trial.lost_s["fewer_replicas"] += (trained_s - stint.lead_s) * (1 - stint.speed)
        trial.lost_s["slowdown"] += slowed_s * stint.speed * (1 - stint.slowed_speed)
        self._mark()

    def _recover(self, incident: _Incident | None) -> Process[None]:
        env, campaign, trial = self.env, self._campaign, self.trial
        if incident:
            hazard, loss = incident
            trial.interruptions[hazard.cause] += 1
            if loss.nodes and campaign.spares < inf:
                nodes = min(loss.nodes, campaign.nodes, self._working_nodes)
                self._working_nodes -= nodes
                env.process(self._repair(nodes))
            if hazard.effect == "slow":
                self._slowdown = _Latent()
            elif hazard.effect == "corrupt":
                self._corruption, self._saved_s = _Latent(), self._clean_s
                self._roll_back(self._clean_s, "corruption")
            else:
                kept_s = self._saved_s
                if self._recovery.policy == "redundant" and not loss.every_copy:
                    kept_s = max(kept_s, trial.work_s - trial.work_s % campaign.step_s)
                self._roll_back(kept_s, "rework")
                yield from self._idle("detect", campaign.detect_s)
        while not (speed := self._possible_speed()):
            yield from self._idle("spares", inf)
        self._speed, self._exposure = speed, self._replicas() / campaign.job.mesh.dp
        yield from self._idle("restart", self._recovery.restart)

    def _roll_back(self, to_s: float, cause: str) -> None:
        self.trial.lost_s[cause] += max(0.0, self.trial.work_s - to_s)
        self.trial.work_s = to_s
        self._mark()

    def _repair(self, nodes: float) -> Process[None]:
        yield self.env.timeout(self._recovery.repair)
        self._working_nodes += nodes
        repaired, self._repaired = self._repaired, self.env.event()
        repaired.succeed()

    def _replicas(self) -> int:
        nodes, dp = self._campaign.nodes, self._campaign.job.mesh.dp
        return int(min(self._working_nodes, nodes)) * dp // nodes

    def _possible_speed(self) -> float:
        if self._working_nodes >= self._campaign.nodes:
            return 1.0
        is_elastic = self._recovery.policy == "elastic"
        return self._campaign.speed_with(self._replicas()) if is_elastic else 0.0

    def _patience_s(self) -> float:
        """Regrowing is free at the next failure, so wait until that has cost as much as a stop."""
        costs, better = self._campaign.costs, self._possible_speed()
        stop_s = costs.pause_s + costs.upload_s + self._recovery.restart + costs.load_s
        return stop_s / (1 - self._speed / better) if better > self._speed else inf

    def _hides(self, incident: _Incident) -> bool:
        """Takes in a slowdown or a corruption. A second of its kind is cured with the first."""
        section, now_s, effect = self._campaign.section, self.env.now, incident.hazard.effect
        if effect == "slow" and not self._slowdown.incident:
            self._slowdown = _Latent(now_s + section.slowdowns.noticed_after, incident)
        if effect == "corrupt" and not self._corruption.incident:
            self._corruption = _Latent(now_s + section.corruption.noticed_after, incident)
            self._clean_s = (self._stint and self._stint.saved_s(now_s)) or self._saved_s
        return effect in ("slow", "corrupt")

    def _expose(self, cause: str, time_s: float) -> Process[_Incident | None]:
        """Lose this time, unless a failure comes first."""
        began_s = self.env.now
        try:
            while incident := (yield from self._pass(began_s + time_s)):
                if not self._hides(incident):
                    return incident
            return None
        finally:
            self.trial.lost_s[cause] += self.env.now - began_s

    def _pass(self, until_s: float, wakes: bool = False) -> Process[_Incident | None]:
        """Wait with the job exposed, and give the incident that ends the wait early."""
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

    def _mark(self) -> None:
        if self._keeps_curve:
            self.trial.curve.append((self.env.now, self.trial.work_s))
