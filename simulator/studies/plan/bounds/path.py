"""A closer bound on a pipeline: its longest chain of passes, and the activations that it holds."""

from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from schedules.pipelines.actions import Orders, ScheduleItem
from simulator.engine.longest_path import earliest_ends
from simulator.studies.plan.bounds.passes import HELD, KINDS, LAUNCHING, Stages, least_ns
from simulator.studies.plan.bounds.weights import WeightBytes
from topologies.network import Ints


class PassGraph(NamedTuple):
    """A schedule's orders, laid out once for all the layouts that use them."""

    works: Ints  # the distinct steps: an action, and a second or −1; each as 4 × stage + kind
    work: Ints  # of each step of each rank, in an order in which they can run
    needs: list[list[int]]  # the earlier steps that each waits for
    works_of: list[Ints]  # each rank's, in order
    backward_spans: list[dict[int, slice]]  # by rank and stage


def pass_graph(orders: Orders, stages: int) -> PassGraph:
    """The passes of a schedule, with what each waits for."""
    works: dict[tuple[int, ...], int] = {}
    work_of: list[int] = []
    steps: list[list[int]] = []
    made: dict[tuple[bool, int, int], int] = {}  # the step that makes each message
    waiting: dict[tuple[bool, int, int], list[int]] = {}
    left, previous = list(map(deque, orders)), [list[int]() for _ in orders]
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
            sources = [made.get(need, -1) for need in needs]
            if -1 in sources:
                waiting.setdefault(needs[sources.index(-1)], []).append(rank)
                break
            left[rank].popleft()
            parts = [len(KINDS) * stage + KINDS.index(kind) for kind, stage, _ in actions]
            work = works.setdefault((*parts, -1)[:2], len(works))
            work_of.append(work)
            steps.append(previous[rank] + sources)
            used[rank].append(work)
            previous[rank] = [len(steps) - 1]
            for kind, stage, microbatch in actions:
                if kind != "W":
                    made[kind == "F", stage, microbatch] = len(steps) - 1
                    ready += waiting.pop((kind == "F", stage, microbatch), ())
    spans = list(map(_backward_spans, orders))
    return PassGraph(
        np.array(list(works)), np.array(work_of), steps, list(map(np.array, used)), spans
    )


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


def path_ns(graph: PassGraph, stages: Stages, hides: bool) -> float:
    """The time of the longest chain of passes."""
    costs = stages.costs.reshape(-1, stages.costs.shape[-1])
    first, second = graph.works.T
    paired = second >= 0
    scales = np.minimum(*(stages.paired_scale[each // len(KINDS)] for each in (first, second)))
    together = costs[first] + costs[second] * paired[:, None]
    # The host can launch a pass ahead of time, unless it synchronises at its start.
    syncing = [KINDS.index(kind) for kind in ("FBI" if len(graph.works_of) > 1 else "F")]
    together[:, LAUNCHING] *= np.isin(first % len(KINDS), syncing)
    times_ns = least_ns(together, np.where(paired, scales, 1), paired * hides)
    return max(earliest_ends(graph.needs, times_ns[graph.work].tolist()))


def path_bytes(graph: PassGraph, stages: Stages, weights: WeightBytes) -> float:
    """The most that any rank holds between two of its passes."""
    state, unsharded = stages.elements @ weights.state, stages.elements @ weights.between_backwards
    changes = np.append(stages.costs[:, :, HELD], 0)[graph.works].sum(axis=1)
    peaks = []
    for works, spans in zip(graph.works_of, graph.backward_spans):
        held = changes[works].cumsum()
        for stage, span in spans.items():
            held[span] += unsharded[stage]
        peaks.append(held.max() + state[list(spans)].sum())
    return float(max(peaks))
