"""The second bound: the longest chain of passes in a pipeline, and the activations it holds."""

from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from schedules.pipelines.actions import Orders
from simulator.studies.plan.passes import Stage, alone_ns, paired_ns, total
from topologies.network import Floats

Work = tuple[tuple[int, str], ...]  # the stage and kind of an action, or of each in a pair
_KINDS = "FBIW"


class Chart(NamedTuple):
    """A schedule's orders, laid out once for all the layouts that use them."""

    works: list[Work]  # the distinct ones
    steps: list[tuple[int, int, int, int]]  # its work, and three earlier steps that it waits for
    counts: Floats  # of each work, on each rank
    stages_of: list[list[int]]
    done: list[Floats]  # by rank: after each step, the actions so far of each stage and kind

    @property
    def stages(self) -> int:
        return 1 + max(map(max, self.stages_of))


def chart_of(orders: Orders) -> Chart:
    stages_of = [sorted({a.stage for step in order for a in step.actions}) for order in orders]
    last = max(map(max, stages_of))
    works: dict[Work, int] = {}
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
                if kind != "W" and stage != (0 if kind == "F" else last)
            ]
            if missing := [need for need in needs if need not in made]:
                waiting.setdefault(missing[0], []).append(rank)
                break
            left[rank].popleft()
            work = works.setdefault(tuple((a.stage, a.kind) for a in actions), len(works))
            a, b, *_ = *(made[need] for need in needs), 0, 0
            steps.append((work, previous[rank], a, b))
            used[rank].append(work)
            previous[rank] = len(steps)
            for kind, stage, microbatch in actions:
                if kind != "W":
                    made[kind == "F", stage, microbatch] = len(steps)
                    ready += waiting.pop((kind == "F", stage, microbatch), ())

    counts = np.array([np.bincount(each, minlength=len(works)) for each in used], float)
    done = []
    for stages, each in zip(stages_of, used):
        table = np.zeros((len(works), len(stages), len(_KINDS)), np.float32)
        for parts, number in works.items():
            for stage, kind in (part for part in parts if part[0] in stages):
                table[number, stages.index(stage), _KINDS.index(kind)] += 1
        done.append(table.reshape(len(works), -1)[each].cumsum(axis=0))
    return Chart(list(works), steps, counts, stages_of, done)


def least_ns(chart: Chart, stages: Sequence[Stage], hides: bool, steady: bool) -> float:
    """In a `steady` step, which overlaps its neighbours, only the busiest rank's work counts."""
    times_ns = []
    for work in chart.works:
        cost = total(stages[stage].costs[kind] for stage, kind in work)
        scale = min(stages[stage].paired_scale for stage, _ in work)
        times_ns.append(alone_ns(cost) if len(work) == 1 else paired_ns(cost, scale, hides))
    if steady:
        return float((chart.counts @ times_ns).max())
    ends = [0.0]
    for number, a, b, c in chart.steps:
        ends.append(max(ends[a], ends[b], ends[c]) + times_ns[number])
    return max(ends)


def activation_bytes(chart: Chart, stages: Sequence[Stage]) -> Floats:
    """The most that each rank holds between two of its passes."""
    return np.array(
        [
            (done @ [float(stages[s].costs[k].held_bytes) for s in own for k in _KINDS]).max()
            for own, done in zip(chart.stages_of, chart.done)
        ]
    )
