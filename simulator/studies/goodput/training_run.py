"""A whole training run: the scenario's `reliability` section with every default filled in."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from math import ceil, inf

from simulator.errors import Problem, idle, refuse
from simulator.measured.recordings.setup import RecordedSetup
from simulator.scenario.resolve.setup import Setup
from simulator.scenario.schema.reliability import Reliability
from simulator.simulation.jobs import Progress
from simulator.simulation.sources import AnyOutcome, AnySetup
from simulator.studies.goodput import step_times
from simulator.studies.goodput.checkpoints import (
    CheckpointCosts,
    best_interval_s,
    costs_of,
    gives_bandwidth,
)
from simulator.studies.goodput.extent import Extent, extent_of
from simulator.studies.goodput.failure_modes import (
    LLAMA3_DURATION_S,
    Components,
    FailureMode,
    components_of,
    failure_modes_of,
)
from simulator.studies.goodput.racks import Rack, racks_of, resized
from simulator.units import format_time


@dataclass(frozen=True, eq=False)
class TrainingRun:
    """Everything that a trial needs. Work is counted in seconds of healthy training."""

    section: Reliability
    job: Extent
    seed: int
    step_s: float
    duration_s: float  # infinite if there is work to finish
    work_s: float  # infinite if there is a duration
    nodes: int
    racks: tuple[Rack, ...]  # empty on plain nodes
    failure_modes: tuple[FailureMode, ...]
    costs: CheckpointCosts
    asked_interval_s: float | None
    detect_s: float
    spares: float
    slowed_speed: float  # during a slowdown, as a share of the healthy speed
    speed_with: Callable[[int], float]  # the same with so many replicas, under `elastic`

    @property
    def step_tokens(self) -> int:
        return self.job.step_tokens

    @property
    def shortest_interval_s(self) -> float:
        """Checkpoints are at least a step apart, and an upload ends before the next begins."""
        return max(self.step_s, self.costs.upload_s)

    @cached_property
    def interval_s(self) -> float:
        asked_s = self.asked_interval_s
        if asked_s is None:
            asked_s = best_interval_s(
                self.costs.pause_s, sum(map(self._rollbacks_per_s, self.failure_modes))
            )
        return max(asked_s, self.shortest_interval_s)

    def _rollbacks_per_s(self, mode: FailureMode) -> float:
        """How often this failure mode sends the job back to a checkpoint."""
        if mode.effect == "slow":
            return 0.0
        if mode.effect == "corrupt" or self.section.recovery.policy != "redundant":
            return mode.rate_per_s
        fatal = sum(count for loss, count in mode.losses.items() if loss.every_copy)
        return mode.rate_per_s * fatal / sum(mode.losses.values())

    @property
    def assumed(self) -> list[str]:
        """The keys under `reliability` that the result rests on, and that were left at default."""
        checkpoint, recovery = self.section.checkpoint, self.section.recovery
        fails, is_derived = bool(self.failure_modes), not gives_bandwidth(checkpoint)
        saves = self.interval_s < inf
        racks_fail = any(loss.is_rack for mode in self.failure_modes for loss in mode.losses)
        matters = {
            "failures": not self.section.failures.given(),
            "failures.rack_mtbf": racks_fail and not self.section.failures.rack_mtbf,
            "checkpoint.save": saves and is_derived and checkpoint.save is None,
            "checkpoint.stall": saves and checkpoint.asynchronous and checkpoint.stall is None,
            "checkpoint.load": fails and is_derived and checkpoint.load is None,
            "recovery.detect": fails and recovery.detect is None,
            "recovery.restart": fails and "restart" not in recovery.given(),
        }
        return [f"reliability.{key}" for key, is_assumed in matters.items() if is_assumed]

    def resized(self, dp: int) -> "TrainingRun":
        """Return the run with `dp` replicas. The step time stays, and failures and spares scale."""
        factor = dp / self.job.mesh.dp
        job, nodes = self.job.resized(dp), ceil(self.nodes * factor)
        return replace(
            self,
            job=job,
            work_s=self.work_s / factor,
            nodes=nodes,
            racks=self.racks if factor == 1 else resized(self.racks, nodes),
            failure_modes=tuple(
                replace(h, rate_per_s=h.rate_per_s * factor) for h in self.failure_modes
            ),
            costs=costs_of(self.section.checkpoint, job),
            spares=inf if self.spares == inf else round(self.spares * factor),
            speed_with=self.speed_with if factor == 1 else lambda replicas: replicas / dp,
        )


def training_run_of(
    setup: AnySetup, healthy: AnyOutcome, progress: Progress
) -> tuple[TrainingRun, list[Problem]]:
    """Build the training run from a scenario and its healthy step, and return it with warnings."""
    section, job, step_s = setup.scenario.reliability, extent_of(setup), healthy.step_time_s
    if not step_s:
        raise refuse("model.profile", "a step takes no time", "give the layers' times")
    post = setup.job.post_training if isinstance(setup, Setup) else None
    if post and post.generation and section.recovery.policy == "elastic":
        cause = "elastic is not modelled for a job that generates"
        raise refuse("reliability.recovery.policy", cause, "remove it")
    network = healthy.record.system.network
    by_nodes = racks_of(setup, network)
    components, racks = components_of(setup, network, by_nodes), tuple(by_nodes.values())
    failure_modes = failure_modes_of(section, components, racks)
    elastic = step_times.ElasticSpeeds(setup, healthy, progress)
    slows = any(mode.effect == "slow" for mode in failure_modes)
    recovery = section.recovery
    run = TrainingRun(
        section,
        job,
        setup.scenario.seed,
        step_s,
        duration_s=section.duration or LLAMA3_DURATION_S,
        work_s=inf,
        nodes=components["node"].total(),
        racks=racks,
        failure_modes=failure_modes,
        costs=costs_of(section.checkpoint, job),
        asked_interval_s=section.checkpoint.interval,
        detect_s=setup.scenario.timeout if recovery.detect is None else recovery.detect,
        spares=inf if recovery.spares is None else recovery.spares,
        slowed_speed=min(1.0, step_s / step_times.slowed_step_s(setup, progress)) if slows else 1.0,
        speed_with=elastic.speed,
    )
    if tokens := tokens_to_finish(setup):
        run = replace(run, duration_s=inf, work_s=tokens / run.step_tokens * step_s)
    found = [*_warnings(run, components, elastic.can_shrink), *_keys_without_effect(run)]
    warnings = [problem._replace(key=f"reliability.{problem.key}") for problem in found]
    return run, [*warnings, *_not_simulated(setup, healthy)]


def tokens_to_finish(setup: AnySetup) -> float | None:
    """Return the tokens to train on, or None if the run has a fixed duration instead.

    If the file sets one of the two and an override sets the other, the override wins.
    """
    section = setup.scenario.reliability
    if section.tokens and section.duration:
        overridden = {"reliability.tokens", "reliability.duration"} & setup.source.overridden
        if len(overridden) != 1:
            raise refuse("reliability.tokens", "is given beside a duration", "keep one of them")
        if "reliability.duration" in overridden:
            return None
    if section.tokens and not extent_of(setup).step_tokens:
        fix = "give a duration instead" if isinstance(setup, RecordedSetup) else "set batch.seq_len"
        raise refuse("reliability.tokens", "a step has no count of tokens", fix)
    return section.tokens


def _warnings(run: TrainingRun, components: Components, can_shrink: bool) -> Iterator[Problem]:
    section, mesh = run.section, run.job.mesh
    policy, key = section.recovery.policy, "recovery.policy"
    if policy == "elastic" and (not can_shrink or run.nodes == 1):
        reason = ": the job has no replica that it can do without"
        yield idle(key, reason, "give it more data parallelism", policy)
    elif policy == "elastic" and run.spares == inf:
        reason = "while spares are unlimited"
        yield idle(key, reason, "set reliability.recovery.spares", policy)
    if policy == "redundant" and all(loss.every_copy for loss in components["node"]):
        cause = "redundant cannot replace a lost node: no other holds the same part of the model"
        yield Problem(key, cause, "spread the replicas over several nodes")
    elif (
        policy == "redundant" and run.job.is_sharded and mesh.shards(False) == mesh.replicas(False)
    ):
        cause = "ZeRO leaves no replica of the state, so a peer is assumed to keep a copy for free"
        yield Problem(key, cause, "parallel.shard_group makes real replicas")
    for kind, name in (("nic", "NICs"), ("switch", "leaf switches"), ("rack", "racks")):
        if getattr(section.failures, f"{kind}_mtbf") and not components[kind]:
            yield idle(f"failures.{kind}_mtbf", f": the job has no {name}")
    if run.racks and 0 < run.spares < (used := max(run.racks).used):
        reason = f": nodes outside the job's racks help only as a whole rack, of {used}"
        yield idle(
            "recovery.spares", reason, f"give a multiple of {used}, or use less of each rack"
        )
    asked_s, least_s = run.asked_interval_s, run.shortest_interval_s
    if asked_s is not None and asked_s < least_s:
        what = "a step" if least_s == run.step_s else "the upload"
        cause = f"is shorter than {what}, and is raised to {format_time(least_s)}"
        yield Problem("checkpoint.interval", cause)
    if not run.costs.size_bytes and section.checkpoint.save is None:
        cause = "is not given, and the model has no parameters, so a checkpoint takes no time"
        yield Problem("checkpoint.save", cause, "set it, or model.profile.parameters")


def _keys_without_effect(run: TrainingRun) -> Iterator[Problem]:
    section, effects = run.section, {mode.effect for mode in run.failure_modes}
    timed = None not in (section.checkpoint.save, section.checkpoint.load)
    rules = (
        ("slow" not in effects, "without an MTBF", "slowdowns", "fault noticed_after"),
        ("corrupt" not in effects, "without an MTBF", "corruption", "noticed_after"),
        (not effects, "when nothing fails", "failures", "weibull_shape"),
        (run.spares == inf, "while spares are unlimited", "recovery", "repair"),
        (not section.checkpoint.asynchronous, "unless it is asynchronous", "checkpoint", "stall"),
        (timed, "beside save and load", "checkpoint", "storage_bandwidth bandwidth_per_gpu"),
    )
    for is_idle, reason, table, names in rules:
        for name in names.split():
            if is_idle and name in getattr(section, table).given():
                yield idle(f"{table}.{name}", reason)


def _not_simulated(setup: AnySetup, healthy: AnyOutcome) -> Iterator[Problem]:
    if (verdict := healthy.knows_peak and healthy.memory_verdict) == "marginal":
        yield Problem("", "the job is marginal in memory", "`clustersim run` says what would help")
    elif verdict == "over":
        yield Problem("", "the job does not fit in memory", "`clustersim run` says what would")
    if setup.scenario.faults:
        fix = "to make one recur, put it under reliability.slowdowns.fault"
        yield idle("faults", "on a whole run, which uses the healthy step", fix)
    if setup.neighbours:
        yield Problem("jobs", "only the first job is followed, at its step time beside the others")
