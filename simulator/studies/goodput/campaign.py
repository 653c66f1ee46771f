"""A scenario's `reliability` with every choice settled: all that a trial needs."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from math import ceil, inf

from schedules.job import Job
from simulator.errors import Problem, refuse
from simulator.outcome.outcome import Outcome
from simulator.scenario.resolve.setup import Setup
from simulator.scenario.schema.reliability import Reliability
from simulator.simulation.jobs import Progress
from simulator.studies.goodput import step_times
from simulator.studies.goodput.checkpoints import Costs, best_interval_s, costs_of
from simulator.studies.goodput.hazards import (
    LLAMA3_DURATION_S,
    Components,
    Hazard,
    components_of,
    hazards_of,
)
from simulator.units import format_time


@dataclass(frozen=True, eq=False)
class Campaign:
    """Work is counted in seconds of healthy training."""

    section: Reliability
    job: Job
    seed: int
    step_s: float
    duration_s: float  # infinite if there is work to finish
    work_s: float  # infinite if there is a duration
    nodes: int
    hazards: tuple[Hazard, ...]
    costs: Costs
    asked_interval_s: float | None
    detect_s: float
    spares: float
    slowed_speed: float  # over the healthy speed, like the next
    speed_with: Callable[[int], float]  # so many replicas, under `elastic`

    @property
    def step_tokens(self) -> int:
        job = self.job
        return job.micro * job.microbatches * job.mesh.dp * job.seq_len

    @property
    def shortest_interval_s(self) -> float:
        """One step; and an upload must end before the next checkpoint begins."""
        return max(self.step_s, self.costs.upload_s)

    @cached_property
    def interval_s(self) -> float:
        asked_s = self.asked_interval_s
        if asked_s is None:
            asked_s = best_interval_s(self.costs.pause_s, sum(map(self._rollbacks, self.hazards)))
        return max(asked_s, self.shortest_interval_s)

    def _rollbacks(self, hazard: Hazard) -> float:
        """A second."""
        if hazard.effect == "slow":
            return 0.0
        if hazard.effect == "corrupt" or self.section.recovery.policy != "redundant":
            return hazard.rate_per_s
        fatal = sum(count for loss, count in hazard.losses.items() if loss.every_copy)
        return hazard.rate_per_s * fatal / sum(hazard.losses.values())

    def resized(self, dp: int) -> "Campaign":
        """With other replicas of the same step time, and failures and spares in proportion."""
        factor = dp / self.job.mesh.dp
        job = replace(self.job, mesh=replace(self.job.mesh, dp=dp))
        return replace(
            self,
            job=job,
            work_s=self.work_s / factor,
            nodes=ceil(self.nodes * factor),
            hazards=tuple(replace(h, rate_per_s=h.rate_per_s * factor) for h in self.hazards),
            costs=costs_of(self.section.checkpoint, job),
            spares=inf if self.spares == inf else round(self.spares * factor),
            speed_with=self.speed_with if factor == 1 else lambda replicas: replicas / dp,
        )


def campaign_of(
    setup: Setup, healthy: Outcome, progress: Progress
) -> tuple[Campaign, list[Problem]]:
    """With warnings."""
    section, job, step_s = setup.scenario.reliability, setup.job, healthy.step_time_s
    if not step_s:
        raise refuse("model.profile", "a step takes no time", "give the layers' times")
    components = components_of(setup, healthy.record.system.network)
    hazards = hazards_of(section, components)
    shrinker = step_times.Shrinker(setup, healthy, progress)
    slows = any(hazard.effect == "slow" for hazard in hazards)
    recovery = section.recovery
    campaign = Campaign(
        section,
        job,
        setup.scenario.seed,
        step_s,
        duration_s=section.duration or LLAMA3_DURATION_S,
        work_s=inf,
        nodes=components["node"].total(),
        hazards=hazards,
        costs=costs_of(section.checkpoint, job),
        asked_interval_s=section.checkpoint.interval,
        detect_s=setup.scenario.timeout if recovery.detect is None else recovery.detect,
        spares=inf if recovery.spares is None else recovery.spares,
        slowed_speed=min(1.0, step_s / step_times.slowed_step_s(setup, progress)) if slows else 1.0,
        speed_with=shrinker.speed,
    )
    if tokens := tokens_to_finish(setup):
        campaign = replace(campaign, duration_s=inf, work_s=tokens / campaign.step_tokens * step_s)
    doubts = [*_doubts(campaign, components, shrinker.can_shrink), *_idle_keys(campaign)]
    warnings = [doubt._replace(key=f"reliability.{doubt.key}") for doubt in doubts]
    return campaign, [*warnings, *_left_out(setup, healthy)]


def tokens_to_finish(setup: Setup) -> float | None:
    """None if there is a duration instead. An override of one replaces the file's other."""
    section = setup.scenario.reliability
    if section.tokens and section.duration:
        overridden = {"reliability.tokens", "reliability.duration"} & setup.source.overridden
        if len(overridden) != 1:
            raise refuse("reliability.tokens", "is given beside a duration", "keep one of them")
        if "reliability.duration" in overridden:
            return None
    if section.tokens and not setup.job.seq_len:
        raise refuse("reliability.tokens", "a step has no count of tokens", "set batch.seq_len")
    return section.tokens


def _doubts(campaign: Campaign, components: Components, can_shrink: bool) -> Iterator[Problem]:
    section, mesh = campaign.section, campaign.job.mesh
    policy, key = section.recovery.policy, "recovery.policy"
    if policy == "elastic" and (not can_shrink or campaign.nodes == 1):
        cause = "elastic has no effect: the job has no replica that it can do without"
        yield Problem(key, cause, "give it more data parallelism")
    elif policy == "elastic" and campaign.spares == inf:
        cause = "elastic has no effect while spares are unlimited"
        yield Problem(key, cause, "set reliability.recovery.spares")
    if policy == "redundant" and all(loss.every_copy for loss in components["node"]):
        cause = "redundant cannot replace a lost node: no other holds the same part of the model"
        yield Problem(key, cause, "spread the replicas over several nodes")
    elif policy == "redundant" and campaign.job.zero and mesh.shards(False) == mesh.replicas(False):
        cause = "ZeRO leaves no replica of the state, so a peer is assumed to keep a copy for free"
        yield Problem(key, cause, "parallel.shard_group makes real replicas")
    for kind, name in (("nic", "NICs"), ("switch", "leaf switches")):
        if getattr(section.failures, f"{kind}_mtbf") and not components[kind]:
            yield Problem(f"failures.{kind}_mtbf", f"has no effect: the job has no {name}")
    asked_s, least_s = campaign.asked_interval_s, campaign.shortest_interval_s
    if asked_s is not None and asked_s < least_s:
        what = "a step" if least_s == campaign.step_s else "the upload"
        cause = f"is shorter than {what}, and is raised to {format_time(least_s)}"
        yield Problem("checkpoint.interval", cause)
    if not campaign.costs.size_bytes and section.checkpoint.save is None:
        cause = "is not given, and the model has no parameters, so a checkpoint takes no time"
        yield Problem("checkpoint.save", cause, "set it, or model.profile.parameters")


def _idle_keys(campaign: Campaign) -> Iterator[Problem]:
    section, effects = campaign.section, {hazard.effect for hazard in campaign.hazards}
    timed = None not in (section.checkpoint.save, section.checkpoint.load)
    rules = (
        ("slow" not in effects, "without an MTBF", "slowdowns", "fault noticed_after"),
        ("corrupt" not in effects, "without an MTBF", "corruption", "noticed_after"),
        (not effects, "when nothing fails", "failures", "weibull_shape"),
        (campaign.spares == inf, "while spares are unlimited", "recovery", "repair"),
        (not section.checkpoint.asynchronous, "unless it is asynchronous", "checkpoint", "stall"),
        (timed, "beside save and load", "checkpoint", "storage_bandwidth bandwidth_per_gpu"),
    )
    for is_idle, reason, table, names in rules:
        for name in names.split():
            if is_idle and name in getattr(section, table).given():
                yield Problem(f"{table}.{name}", f"has no effect {reason}")


def _left_out(setup: Setup, healthy: Outcome) -> Iterator[Problem]:
    if not healthy.fits:
        yield Problem("", "the job does not fit in memory", "`clustersim run` says what would")
    if setup.scenario.faults:
        fix = "to make one recur, put it under reliability.slowdowns.fault"
        yield Problem("faults", "has no effect on a whole run, which uses the healthy step", fix)
    if setup.neighbours:
        yield Problem("jobs", "only the first job is followed, at its step time beside the others")
