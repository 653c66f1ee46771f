"""A closer bound on a pipeline: its longest chain of passes, and the activations that it holds."""

from collections import Counter, deque
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from schedules.pipelines.actions import Orders, ScheduleItem
from simulator.engine.longest_path import earliest_ends
from simulator.studies.plan.bounds.passes import HELD, KINDS, LAUNCHING, ROUNDING, Stages, least_ns
from topologies.network import Floats, Ints


class _Unsharded(NamedTuple):
    """Which of a rank's stages FSDP may have left unsharded after each of its steps."""

    stages: list[int]
    # The distinct cases: for each stage whether it has some weight gradients and a backward still
    # to run, and then for each whether, besides, its last pass was a backward.
    cases: Floats
    case: Ints  # by step


class PassGraph(NamedTuple):
    """A schedule's orders, laid out once for all the layouts that use them."""

    works: Ints  # the distinct steps: an action, and a second or −1; each as 4 × stage + kind
    work: Ints  # of each step of each rank, in an order in which they can run
    needs: list[list[int]]  # the earlier steps that each waits for
    works_of: list[Ints]  # each rank's, in order
    unsharded: list[_Unsharded]  # by rank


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
    spans = list(map(_unsharded, orders))
    return PassGraph(
        np.array(list(works)), np.array(work_of), steps, list(map(np.array, used)), spans
    )


def _unsharded(order: Sequence[ScheduleItem]) -> _Unsharded:
    left = Counter([stage for step in order for kind, stage, _ in step.actions if kind == "F"])
    bit = {stage: 1 << place for place, stage in enumerate(left)}
    cases: dict[tuple[int, int], int] = {}
    case, has_gradients, running, went_back = [], 0, -1, 0
    for step in order:
        for kind, stage, _ in step.actions:
            if kind == "F":
                went_back &= ~bit[stage]
            elif kind != "W":
                went_back |= bit[stage]
                left[stage] -= 1
                running &= ~bit[stage] if not left[stage] else -1
            has_gradients |= bit[stage] if kind in "BW" else 0
        reducing = has_gradients & running
        case.append(cases.setdefault((reducing, reducing & went_back), len(cases)))
    rows = [[bool(mask & each) for mask in masks for each in bit.values()] for masks in cases]
    return _Unsharded(list(bit), np.array(rows, float), np.array(case))


def path_ns(graph: PassGraph, stages: Stages, hides: bool) -> float:
    """The time of the longest chain of passes."""
    costs = stages.costs.reshape(-1, stages.costs.shape[-1])
    first, second = graph.works.T
    paired = second >= 0
    together = costs[first] + costs[second] * paired[:, None]
    # The host can launch a pass ahead of time, unless it synchronises at its start.
    syncs = [kind in ("FBI" if len(graph.works_of) > 1 else "F") for kind in KINDS]
    together[:, LAUNCHING] *= np.array(syncs)[first % len(KINDS)]
    if hides and stages.paired_scale == 1:
        # A pair either leaves its all-to-alls exposed, or computes without the SMs that they take.
        busy, launching, _, exchange = together.T[:4]
        slowed = busy * (stages.paired_slowdown * ROUNDING - 1) * paired * (launching > 0)
        busy += np.clip(slowed, 0, exchange)
    times_ns = least_ns(together, np.where(paired, stages.paired_scale, 1), paired * hides)
    return max(earliest_ends(graph.needs, times_ns[graph.work].tolist()))


def path_bytes(graph: PassGraph, stages: Stages, shardings: Floats) -> Floats:
    """The most that each rank holds, by rank and sharding. `shardings` stacks `WeightBytes`."""
    state, _, reducing, gathered = shardings.transpose(1, 0, 2) @ stages.elements.T
    changes = np.append(stages.costs[:, :, HELD], 0)[graph.works].sum(axis=1)
    # A forward's spike comes on top of what it leaves, and a backward's of what the last pass left.
    first, second = graph.works.T
    spikes, is_forward = stages.spikes.ravel()[first] * (second < 0), first % len(KINDS) == 0
    late = spikes * is_forward
    early = spikes * (first % len(KINDS) != KINDS.index("W")) * ~is_forward
    peaks = []
    for works, (own, cases, case) in zip(graph.works_of, graph.unsharded):
        spike, highest = late[works], np.zeros(len(cases))
        spike[:-1] = np.maximum(spike[:-1], early[works[1:]])
        np.maximum.at(highest, case, changes[works].cumsum() + spike)
        unsharded = np.hstack([reducing[:, own], gathered[:, own]]) @ cases.T
        peaks.append((highest + unsharded).max(axis=1) + state[:, own].sum(axis=1))
    return np.array(peaks)
