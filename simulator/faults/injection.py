"""A scenario's `faults`, checked, as the periods that the engine replays."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from math import inf
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from simulator.engine.inputs import Conditions, Period, to_ns
from simulator.errors import Problem, ScenarioError, idle, refuse, suggest
from simulator.faults.kinds import KINDS, Effect
from simulator.faults.targets import Targets
from simulator.scenario.resolve.setup import Setup
from simulator.scenario.schema.faults import Fault
from simulator.scenario.schema.fields import choose
from topologies.network import Floats, Network

if TYPE_CHECKING:
    from simulator.measured.recordings.setup import RecordedSetup

_SLOWEST = 1e-6  # the least speed under many stragglers, which keeps the clock within 64 bits
_NAMED = 3
_COMMON_KEYS = {"kind", "at", "until", "job"}


class Injection(NamedTuple):
    """A fault of the scenario, with its effect on this cluster."""

    fault: Fault
    effect: Effect


def injections_of(setup: "Setup | RecordedSetup", network: Network | None) -> list[Injection]:
    """Checks the scenario's faults and finds their effects. Without a network it only checks."""
    setups: list[Setup | RecordedSetup] = [setup, *setup.neighbours]
    injections, problems = [], []
    steps = setup.steps + max(each.warmup_steps for each in setups)
    for number, fault in enumerate(setup.scenario.faults):
        try:
            if fault.job >= len(setups):
                raise refuse("job", f"there is no job {fault.job}", f"use 0 to {len(setups) - 1}")
            effect, gpus = _checked(fault), setups[fault.job].gpus
            if network is not None:
                targets = Targets(network, gpus, steps, (setup.scenario.seed, number))
                found = effect(fault, targets)
                slack = None if found.jitter is None else _slack(setups[fault.job], targets)
                injections.append(Injection(fault, replace(found, slack=slack)))
        except ScenarioError as error:
            problems += [
                p._replace(key=f"faults.{number}.{p.key or 'kind'}") for p in error.problems
            ]
    if problems:
        raise ScenarioError(*problems)
    return injections


def _slack(setup: "Setup | RecordedSetup", targets: Targets) -> Floats | None:
    """How much quicker each GPU is in each step than the slowest healthy one. NaN for other jobs'.

    The cost model runs every GPU at the slowest one's pace. Jitter must use up this slack before it
    slows a GPU, or stragglers would be counted twice.
    """
    costs = setup.cost_model
    if not isinstance(setup, Setup) or costs.slowest_gpu == 1 or not setup.job.model.has_shape:
        return None
    slack = np.full((len(targets.network.gpu_nodes), targets.steps), np.nan)
    # The same draws for every fault of the job, and apart from the faults' own.
    random = np.random.default_rng(np.random.SeedSequence(targets.seed[0], spawn_key=(0,)))
    draws = random.standard_normal((targets.steps, len(targets.gpus))).T
    slack[list(targets.gpus)] = costs.slowest_gpu * np.exp(costs.common.speed_spread * draws)
    return slack


def _checked(fault: Fault) -> Callable[[Fault, Targets], Effect]:
    kind = choose(fault.kind, KINDS)
    effect, needed = KINDS[kind]
    given = {name for name, value in fault.given().items() if value != []} - _COMMON_KEYS
    allowed = needed.replace("|", " ").split()
    if extra := sorted(given - set(allowed)):
        raise refuse(extra[0], f"means nothing to a {kind}", suggest(extra[0], allowed))
    for options in (need.split("|") for need in needed.split()):
        if len(given.intersection(options)) != 1:
            raise refuse(options[0], f"a {kind} needs {' or '.join(options)}", "give one")
    if fault.until is not None and fault.until <= fault.at:
        raise refuse(
            "until", "is not after `at`", "give the time at which the fault ends, not its length"
        )
    return effect


def conditions_of(injections: Sequence[Injection], timeout_s: float) -> Conditions:
    """Cuts time into periods at each start and end of a fault, and combines their effects."""
    spans = [(to_ns(f.at), inf if f.until is None else to_ns(f.until)) for f, _ in injections]
    periods = []
    for start_ns in sorted({0, *(int(time) for span in spans for time in span if time < inf)}):
        speeds: dict[int, float] = {}
        capacities: dict[int, float] = {}
        jitter = slack = None
        for (_, effect), (at_ns, until_ns) in zip(injections, spans):
            if at_ns <= start_ns < until_ns:
                speeds |= {g: s * speeds.get(g, 1) for g, s in effect.gpu_speed.items()}
                capacities |= {
                    k: min(c, capacities.get(k, inf)) for k, c in effect.link_capacity.items()
                }
                if effect.jitter is not None:
                    jitter = effect.jitter if jitter is None else jitter * effect.jitter
                if effect.slack is not None:
                    slack = effect.slack if slack is None else np.fmax(slack, effect.slack)
        if jitter is not None and slack is not None:
            jitter = np.where(np.isnan(slack), jitter, np.minimum(jitter * slack, 1))
        speeds = {gpu: speed and max(speed, _SLOWEST) for gpu, speed in speeds.items()}
        periods.append(Period(start_ns, capacities, speeds, jitter))
    return Conditions(tuple(periods), to_ns(timeout_s))


def striking(injections: Sequence[Injection], start_ns: int, end_ns: int) -> list[Injection]:
    """The faults that slow or stop something between these times."""
    return [
        Injection(fault, effect)
        for fault, effect in injections
        if effect.slows_gpus or effect.link_capacity
        if to_ns(fault.at) < end_ns and (fault.until is None or to_ns(fault.until) > start_ns)
    ]


def named(injections: Sequence[Injection]) -> str:
    """The labels of the first few faults, and how many more there are."""
    labels = list(dict.fromkeys(effect.label for _, effect in injections))
    if len(labels) > _NAMED:
        labels[_NAMED - 1 :] = [f"{len(labels) - _NAMED + 1:,} more"]
    return "; ".join(labels)


def late_faults(injections: Sequence[Injection], end_ns: int) -> list[Problem]:
    """A warning for each fault that begins after the run has ended."""
    return [
        idle(f"faults.{number}.at", ": the run has ended by then", "raise `steps`")
        for number, (fault, _) in enumerate(injections)
        if to_ns(fault.at) >= end_ns
    ]
