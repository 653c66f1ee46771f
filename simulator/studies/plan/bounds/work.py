"""A quick bound on a pipeline: each rank's own work, the fill before it and the drain after it."""

from collections import Counter
from functools import lru_cache, reduce
from itertools import takewhile
from typing import NamedTuple

import numpy as np

from schedules.pipelines.actions import Action, Orders
from simulator.studies.plan.bounds.passes import (
    HELD,
    KINDS,
    LAUNCHING,
    Stages,
    least_ns,
    main_stream_ns,
)
from simulator.studies.plan.bounds.traffic import Traffic, busy_ns
from topologies.network import Floats, Ints


class PassCounts(NamedTuple):
    """What the bound needs of a schedule's orders."""

    forwards: Floats  # by rank and stage
    # At two moments, by rank and stage. The first is before the rank's first backward, and the
    # second is once each of its stages has made some weight gradients.
    in_flight: Floats  # microbatches between their forward and their backward
    # By rank and stage, 1 if: it holds the stage; the stage has run a forward by the first moment;
    # it has a backward still to run at the second.
    has_stage: Floats
    first_stage: Ints  # of each rank's first action
    last_stage: Ints  # of its last, or 0 if no stage waits for that one
    backwards: tuple[str, ...]  # the ways in which they are run: B, IW or both
    has_pairs: bool


def pass_counts(orders: Orders) -> PassCounts:
    """Counts what each rank does in a schedule."""
    counts = [Counter([a[:2] for step in order for a in step.actions]) for order in orders]
    stages = 1 + max(stage for each in counts for _, stage in each)
    forwards, warmup, steady, reducing = np.zeros((4, len(orders), stages))
    for rank, (order, each) in enumerate(zip(orders, counts)):
        own = {stage for _, stage in each}
        for step in takewhile(lambda step: isinstance(step, Action) and step.kind == "F", order):
            warmup[rank, step.actions[0].stage] += 1
        done, without = Counter[tuple[str, int]](), set(own)
        for step in order:
            if not without:
                break
            for kind, stage, _ in step.actions:
                done[kind, stage] += 1
                if kind in "BW":
                    without.discard(stage)
        for stage in own:
            backwards = done["B", stage] + done["I", stage]
            forwards[rank, stage] = each["F", stage]
            steady[rank, stage] = done["F", stage] - backwards
            reducing[rank, stage] = backwards < each["F", stage]
    kinds = {kind for each in counts for kind, _ in each}
    lasts = [order[-1].actions[-1] for order in orders]
    return PassCounts(
        forwards,
        np.array([warmup, steady]),
        np.sign([forwards, warmup, reducing]),
        np.array([order[0].actions[0].stage for order in orders]),
        np.array([last.stage * (last.kind in "BI") for last in lasts]),
        tuple(way for way in ("B", "IW") if way[0] in kinds),
        sum(each.total() for each in counts) > sum(map(len, orders)),
    )


def repeated(counts: PassCounts, times: float) -> PassCounts:
    """The counts for so many times the microbatches, from those for two a pipeline rank.

    By then a named schedule has reached its steady state, unless it runs all its forwards first.
    """
    in_flight = counts.in_flight.copy()
    if np.array_equal(in_flight[0], counts.forwards):
        in_flight[0] *= times
    return counts._replace(forwards=counts.forwards * times, in_flight=in_flight)


def work_ns(
    counts: PassCounts, stages: Stages, traffic: Traffic, hides: bool, steady: bool
) -> Floats:
    """The least time of the busiest rank, under each sharding.

    A `steady` step overlaps others, so has no fill.
    """
    hides &= counts.has_pairs
    scale = stages.paired_scale if counts.has_pairs else 1.0
    whole_pass, fill_ns, drain_ns = _stage_times(stages, counts.backwards, scale, hides)
    costs, elements = counts.forwards @ whole_pass, counts.forwards @ stages.inner_elements
    if counts.has_pairs:  # the reductions of a pair come after the whole of it
        elements = elements - counts.has_stage[0] @ stages.inner_elements
    times_ns = busy_ns(traffic, elements, counts.has_pairs, *main_stream_ns(costs, scale, hides))
    times_ns = np.maximum(times_ns, least_ns(costs, scale, hides)[:, None])
    if not steady:
        times_ns += (fill_ns[counts.first_stage] + drain_ns[counts.last_stage])[:, None]
    return np.asarray(times_ns.max(axis=0))


def gathering_ns(counts: PassCounts, stages: Stages, traffic: Traffic, hides: bool) -> Floats:
    """The least time if a rank's warm-up lasts as long as the all-gathers that it waits for."""
    hides &= counts.has_pairs
    scale, warmup = stages.paired_scale if counts.has_pairs else 1.0, counts.in_flight[0]
    whole_pass, _, drain_ns = _stage_times(stages, counts.backwards, scale, hides)
    rest = counts.forwards @ whole_pass - warmup @ stages.of("F")
    rest[:, LAUNCHING] = 0  # the host may have got ahead meanwhile
    rest_ns = least_ns(rest, scale, hides) + drain_ns[counts.last_stage]
    return np.asarray((traffic.forward @ (warmup @ stages.inner_elements).T + rest_ns).max(axis=1))


@lru_cache(128)  # the schedules of one layout share these
def _stage_times(
    stages: Stages, backwards: tuple[str, ...], scale: float, hides: bool
) -> tuple[Floats, Floats, Floats]:
    """Each stage's costs, a microbatch's time to reach it, and its gradient's time back."""
    backward = reduce(np.minimum, [stages.of(way) for way in backwards])
    handed_back = reduce(np.minimum, [stages.of(way[0]) for way in backwards])
    there_ns, back_ns = (least_ns(costs, scale, hides) for costs in (stages.of("F"), handed_back))
    return stages.of("F") + backward, there_ns.cumsum() - there_ns, back_ns.cumsum() - back_ns


def least_bytes(counts: PassCounts, stages: Stages, shardings: Floats) -> Floats:
    """What each rank holds at either of the two moments that are counted, by rank and sharding.

    `shardings` stacks `WeightBytes`.
    """
    activations = counts.in_flight @ stages.costs[:, KINDS.index("F"), HELD]
    weights = counts.has_stage @ stages.elements @ shardings[:, :3].transpose(1, 2, 0)
    return np.asarray((weights[0] + weights[1:] + activations[:, :, None]).max(axis=0))
