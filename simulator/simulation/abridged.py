"""Replays a long job with fewer microbatches or steps, and adds those that repeat."""

from collections.abc import Callable
from dataclasses import fields, replace
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np

from schedules.pipelines.periods import shortened
from schedules.pipelines.registry import SCHEDULES
from simulator.engine.steady import PERIODS_NEEDED, repeat_in
from simulator.interpreter import gc_paused
from simulator.outcome.abridged import AbridgedOutcome
from simulator.outcome.described import DescribedOutcome
from simulator.outcome.ranks import RankFigures
from simulator.scenario.resolve.pipeline import named_orders
from simulator.scenario.resolve.setup import Setup
from simulator.simulation.jobs import simulate
from simulator.simulation.placed import warn_of_long_waits
from topologies.network import Ints

# The length of each short replay that is tried, and how many times longer the whole must be. One
# that finds no steady state is time lost.
_ATTEMPTS = ((1, 2), (3, 5))


class _Short(NamedTuple):
    """A setup that lacks some periods in each of its parts that repeat."""

    setup: Setup
    gain: float
    left_out: int
    # For each such part and each pipeline rank: the passes that open the periods, counted from 0.
    marks: list[list[Ints]]


def simulate_briefly(setup: Setup, **options: Any) -> DescribedOutcome:
    """Gives the figures that `simulate` would. Only the outcome's `whole` must hold every op."""
    whole = partial(simulate, setup, **options)
    job = setup.job
    changes = any(f.at or f.until is not None or f.sigma for f in setup.scenario.faults)
    if changes or setup.neighbours or job.data or job.post_training or job.diloco:
        return whole()
    # Whoever shows the progress has stopped by the time that a timeline is asked for.
    later = cache(partial(whole, progress=warn_of_long_waits))
    with gc_paused():
        for length, least_gain in _ATTEMPTS:
            kept = length * PERIODS_NEEDED
            ways = filter(None, (_fewer_microbatches(setup, kept), _fewer_steps(setup, kept)))
            short = max(ways, key=lambda way: way.gain, default=None)
            if not short or short.gain < least_gain:
                break
            if found := _abridged(setup, short, simulate(short.setup, **options), later):
                return found
    return whole()


def _fewer_microbatches(setup: Setup, kept: int) -> _Short | None:
    job, pipeline = setup.job, setup.pipeline
    if pipeline.name not in SCHEDULES or job.microbatches < 2 * kept:
        return None
    if setup.scenario.faults and job.mesh.dp > 1 and job.zero < 2:
        return None  # nothing in a step holds the other replicas to the pace of a slow one
    group = setup.section.parallel.microbatch_group
    generate = partial(named_orders, pipeline.name, pipeline.chunks, group, job)
    kept += job.mesh.pp // 8  # a deeper pipeline takes longer to settle
    if not (short := shortened(pipeline.orders, generate, job.microbatches, kept)):
        return None
    marks = [
        [step * len(order) + np.array(own) for order, own in zip(short.orders, short.marks)]
        for step in range(setup.warmup_steps + setup.steps)
    ]
    fewer = replace(setup, pipeline=pipeline._replace(orders=short.orders))
    return _Short(fewer, job.microbatches / short.microbatches, short.left_out, marks)


def _fewer_steps(setup: Setup, kept: int) -> _Short | None:
    if setup.pipeline.name not in SCHEDULES:
        return None
    steps = setup.warmup_steps + np.arange(kept)
    marks = [steps * len(order) for order in setup.pipeline.orders]
    fewer = replace(setup, scenario=setup.scenario.model_copy(update={"steps": len(steps)}))
    return _Short(fewer, setup.steps / len(steps), setup.steps - len(steps), [marks])


def _abridged(
    setup: Setup, short: _Short, outcome: DescribedOutcome, whole: Callable[[], DescribedOutcome]
) -> AbridgedOutcome | None:
    """The outcome with its repeats, or None if some part of it reached no steady state."""
    if outcome.abort:
        return None
    healthy = outcome.healthy and _abridged(
        setup, short, outcome.healthy, lambda: whole().healthy or whole()
    )
    if outcome.healthy and not healthy:
        return None
    stage = outcome.coordinates["pp"]
    passes = [(_first_instructions(rank), stage[rank.rank]) for rank in outcome.classes]
    repeats = []
    for part in short.marks:
        marks = [firsts[part[own]] for firsts, own in passes]
        if not (repeat := repeat_in(outcome.record, marks, short.left_out)):
            return None
        repeats.append(repeat)
    same = {field.name: getattr(outcome, field.name) for field in fields(outcome)}
    same |= {"setup": setup, "steps": setup.steps, "healthy": healthy}
    return AbridgedOutcome(**same, short=outcome, repeats=repeats, replay_whole=whole)


def _first_instructions(rank: RankFigures) -> Ints:
    """The first block of each of the rank's passes."""
    lowered = rank.record.representative.lowered
    blocks = np.flatnonzero(lowered.block >= 0)
    return blocks.compress(np.diff(lowered.labels.step[blocks], prepend=-1) != 0)
