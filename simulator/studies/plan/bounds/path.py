"""A closer bound on a pipeline: its longest chain of passes, and the activations that it holds."""

from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from schedules.pipelines.actions import Orders, ScheduleItem
from simulator.studies.plan.bounds.passes import HELD, KINDS, Stages, least_ns
from simulator.studies.plan.bounds.weights import WeightBytes
from topologies.network import Ints


class Chart(NamedTuple):
    """A schedule's orders, laid out once for all the layouts that use them."""

    works: Ints  # the distinct steps: an action, and a second or −1; each as 4 × stage + kind
    steps: list[tuple[int, int, int, int]]  # its work, and three earlier steps that it waits for
    works_of: list[Ints]  # each rank's, in order
    backward_spans: list[dict[int, slice]]  # by rank and stage


def chart_of(orders: Orders, stages: int) -> Chart:
    works: dict[tuple[int, ...], int] = {}
    steps: list[tuple[int, int, int, int]] = []
    made: dict[tuple[bool, int, int], int] = {}  # steps count from 1, and 0 is the start
    waiting: dict[tuple[bool, int, int], list[int]] = {}
    left, previous = list(map(deque, orders)), [0] * len(orders)
    used: list[list[int]] = [[] for _ in orders]
    ready = list(range(len(orders)))
    while ready:
        rank = ready.pop()
        while left[rank]:
            actions = left[rank][0].actions
            needs = [
                (kind == "F", stage - 1 if kind == "F" else stage + 1, microbatch)
                for kind, stage, microbatch in actions
                if kind != "W" and stage != (0 if kind == "F" else stages - 1)
            ]
            sources = [*map(made.get, needs), 0, 0]
            if None in sources:
                waiting.setdefault(needs[sources.index(None)], []).append(rank)
                break
            left[rank].popleft()
            parts = [len(KINDS) * stage + KINDS.index(kind) for kind, stage, _ in actions]
            work = works.setdefault((*parts, -1)[:2], len(works))
            steps.append((work, previous[rank], sources[0] or 0, sources[1] or 0))
            used[rank].append(work)
            previous[rank] = len(steps)
            for kind, stage, microbatch in actions:
                if kind != "W":
                    made[kind == "F", stage, microbatch] = len(steps)
                    ready += waiting.pop((kind == "F", stage, microbatch), ())
    spans = list(map(_backward_spans, orders))
    return Chart(np.array(list(works)), steps, list(map(np.array, used)), spans)


def _backward_spans(order: Sequence[ScheduleItem]) -> dict[int, slice]:
    """The steps after which a stage has some weight gradients, and a backward still to run."""
    first: dict[int, int] = {}
    last: dict[int, int] = {}
    for position, step in enumerate(order):
        for kind, stage, _ in step.actions:
            if kind in "BW":
                first.setdefault(stage, position)
            if kind in "BI":
                last[stage] = position
    return {stage: slice(first[stage], last[stage]) for stage in first}


def chart_ns(chart: Chart, stages: Stages, hides: bool) -> float:
    costs = stages.costs.reshape(-1, stages.costs.shape[-1])
    first, second = chart.works.T
    paired = second >= 0
    scales = np.minimum(*(stages.paired_scale[each // len(KINDS)] for each in (first, second)))
    together = costs[first] + costs[second] * paired[:, None]
    times_ns = least_ns(together, np.where(paired, scales, 1), paired * hides).tolist()
    ends = [0.0]
    for work, a, b, c in chart.steps:  # the hottest loop of a plan, so without a call to max
        start, other = ends[a], ends[b] if not c or ends[b] > ends[c] else ends[c]
        ends.append((start if start > other else other) + times_ns[work])
    return max(ends)


def chart_bytes(chart: Chart, stages: Stages, weights: WeightBytes) -> float:
    """The most that any rank holds between two of its passes."""
    state, unsharded = stages.elements @ weights.state, stages.elements @ weights.between_backwards
    changes = np.append(stages.costs[:, :, HELD], 0)[chart.works].sum(axis=1)
    peaks = []
    for works, spans in zip(chart.works_of, chart.backward_spans):
        held = changes[works].cumsum()
        for stage, span in spans.items():
            held[span] += unsharded[stage]
        peaks.append(held.max() + state[list(spans)].sum())
    return float(max(peaks))
