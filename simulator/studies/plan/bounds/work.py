"""A quick bound on a pipeline: each rank's own work, the fill before it and the drain after it."""

from collections import Counter
from functools import reduce
from itertools import takewhile
from typing import NamedTuple

import numpy as np

from schedules.pipelines.actions import Action, Orders
from simulator.studies.plan.bounds.passes import HELD, Stages, least_ns
from topologies.network import Floats, Ints


class PassCounts(NamedTuple):
    """What the bound needs of a schedule's orders."""

    forwards: Floats  # by rank and stage
    warmup: Floats  # those of them that come before the rank's first backward
    first_stage: Ints  # of each rank's first action
    last_stage: Ints  # of its last, or 0 if no stage waits for that one
    backwards: list[str]  # the ways in which they are run: B, IW or both
    has_pairs: bool


def pass_counts(orders: Orders) -> PassCounts:
    """Counts what each rank does in a schedule."""
    counts = [Counter([a[:2] for step in order for a in step.actions]) for order in orders]
    stages = 1 + max(stage for each in counts for _, stage in each)
    forwards, warmup = np.zeros((2, len(orders), stages))
    for rank, (order, each) in enumerate(zip(orders, counts)):
        for stage in {stage for _, stage in each}:
            forwards[rank, stage] = each["F", stage]
        for step in takewhile(lambda step: isinstance(step, Action) and step.kind == "F", order):
            warmup[rank, step.actions[0].stage] += 1
    kinds = {kind for each in counts for kind, _ in each}
    lasts = [order[-1].actions[-1] for order in orders]
    return PassCounts(
        forwards,
        warmup,
        np.array([order[0].actions[0].stage for order in orders]),
        np.array([last.stage * (last.kind in "BI") for last in lasts]),
        [way for way in ("B", "IW") if way[0] in kinds],
        sum(each.total() for each in counts) > sum(map(len, orders)),
    )


def work_ns(counts: PassCounts, stages: Stages, hides: bool, steady: bool) -> float:
    """The least time of the busiest rank. A `steady` step overlaps others, so has no fill."""
    hides &= counts.has_pairs
    scale = float(stages.paired_scale.min()) if counts.has_pairs else 1.0
    backward = reduce(np.minimum, [stages.of(way) for way in counts.backwards])
    times_ns = least_ns(counts.forwards @ (stages.of("F") + backward), scale, hides)
    if not steady:
        handed_back = reduce(np.minimum, [stages.of(way[0]) for way in counts.backwards])
        for costs, stage in (
            (stages.of("F"), counts.first_stage),
            (handed_back, counts.last_stage),
        ):
            each_ns = least_ns(costs, scale, hides)
            times_ns = times_ns + (each_ns.cumsum() - each_ns)[stage]
    return float(times_ns.max())


def warmup_bytes(counts: PassCounts, stages: Stages, shardings: Floats) -> float:
    """What the fullest rank holds before its first backward, under the leanest sharding.

    `shardings` stacks the `WeightBytes` of each.
    """
    activations = counts.warmup @ stages.of("F")[:, HELD]
    owned, used = ((each > 0) @ stages.elements for each in (counts.forwards, counts.warmup))
    state, gathered, _ = shardings.transpose(1, 2, 0)
    return float((activations[:, None] + owned @ state + used @ gathered).max(axis=0).min())
