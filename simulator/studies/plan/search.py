"""Branch and bound: simulate the most promising layouts, and rule out the rest by their bounds."""

import heapq
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass, field, replace
from itertools import count
from math import inf
from typing import NamedTuple

from simulator.outcome.summary import summary_of
from simulator.scenario.setup import prepare
from simulator.simulation import simulate
from simulator.studies.plan.programs import program_bounds
from simulator.studies.plan.space import MESH_KEYS
from simulator.studies.plan.tree import Branch, Tree
from simulator.studies.variants import Row, standalone, varied
from simulator.studies.workers import Failure, finished

# By depth, how far above its bound a branch's best layout usually is. It sets only the order.
_USUAL_SLACK = (1.0, 1.12, 1.1, 1.05, 1.03)


class Limits(NamedTuple):
    """A layout is of interest if it may be quicker than this, in no more than this memory."""

    time_s: float
    memory_bytes: float

    def admit(self, time_s: float, memory_bytes: float) -> bool:
        return time_s < self.time_s and memory_bytes <= self.memory_bytes


class Goal(NamedTuple):
    doing: str
    limits: Callable[[Row], Limits]  # for a branch's settings, given all that is known so far
    until_s: float  # on the monotonic clock
    by_memory: bool = False


class Trial(NamedTuple):
    scenario: Row
    limits: Limits


@dataclass(frozen=True, eq=False)
class Found:
    settings: Row
    summary: Row

    @property
    def time_s(self) -> float:
        return float(self.summary["step_time_s"])

    @property
    def memory_bytes(self) -> int:
        return int(self.summary["peak_memory_bytes"])

    @property
    def fits(self) -> bool:
        return bool(self.summary["fits"])


def degrees_of(settings: Row) -> tuple[int, ...]:
    return tuple(settings[key] for key in MESH_KEYS)


def try_layout(trial: Trial) -> Row | tuple[float, int]:
    """Its summary, or else the bounds that rule it out."""
    setup = prepare(trial.scenario)
    bounds = program_bounds(setup)
    return summary_of(simulate(setup)) if trial.limits.admit(*bounds) else bounds


@dataclass(eq=False)
class Search:
    tree: Tree
    # In a steady order, and with those that are ruled out for now: another goal may want them.
    unopened: dict[Branch, None]
    found: list[Found] = field(default_factory=list)
    failures: list[Failure] = field(default_factory=list)
    best_of: dict[tuple[int, ...], Found] = field(default_factory=dict)  # that fits, by degrees
    _slack: dict[object, float] = field(default_factory=dict)

    @property
    def best_s(self) -> float:
        return min((each.time_s for each in self.best_of.values()), default=inf)

    @property
    def bound_s(self) -> float:
        """No layout that fits is quicker than this."""
        usable = self.tree.space.usable_bytes
        return min([self.best_s, *(b.time_s for b in self.unopened if b.memory_bytes <= usable)])

    def scenario(self, settings: Row) -> Row:
        space = self.tree.space
        chosen = {k: v for k, v in settings.items() if k not in space.fixed and v is not None}
        return standalone(varied(space.source, chosen))

    def run(
        self,
        goals: Iterable[Goal],
        workers: int | None,
        deadline_s: float,
        report: Callable[[str], None] = lambda doing: None,
    ) -> None:
        sent: list[Branch] = []
        busy: set[Branch] = set()

        def trials() -> Iterator[Trial]:
            for goal in goals:
                for leaf in self._leaves(goal, busy, report):
                    sent.append(leaf)
                    busy.add(leaf)
                    yield Trial(self.scenario(leaf.settings), goal.limits(leaf.settings))

        with closing(finished(try_layout, trials(), workers, deadline_s)) as results:
            for index, result in results:
                self.learn(sent[index], result)

    def learn(self, leaf: Branch, result: Row | tuple[float, int] | Failure) -> None:
        if isinstance(result, Failure):
            self.failures.append(result)
            if result.refused:  # otherwise it is still in doubt, and the best is not proven
                self.unopened.pop(leaf, None)
            return
        self.unopened.pop(leaf, None)
        if isinstance(result, tuple):
            time_s, memory_bytes = max(leaf.time_s, result[0]), max(leaf.memory_bytes, result[1])
            self.unopened[replace(leaf, time_s=time_s, memory_bytes=memory_bytes, depth=5)] = None
        elif result["status"] == "ok":
            self.found.append(found := Found(leaf.settings, result))
            time_s, rival = found.time_s, self.best_of.get(degrees_of(leaf.settings))
            if found.fits and not (rival and ranking(rival) <= ranking(found)):
                self.best_of[degrees_of(leaf.settings)] = found
        else:
            return
        if leaf.time_s and leaf.depth == 4:
            family = _family(leaf)
            self._slack[family] = min(self._slack.get(family, inf), time_s / leaf.time_s)

    def _promise(self, branch: Branch, goal: Goal) -> float:
        """Layouts that shard alike over the same mesh miss their bounds by about as much."""
        if goal.by_memory:
            return branch.memory_bytes * (1 + 0.1 * (4 - branch.depth))
        if branch.depth == 5:
            return branch.time_s * 1.02
        usual = _USUAL_SLACK[branch.depth]
        return branch.time_s * (
            self._slack.get(_family(branch), usual) if branch.depth == 4 else usual
        )

    def _leaves(
        self, goal: Goal, busy: set[Branch], report: Callable[[str], None]
    ) -> Iterator[Branch]:
        heap: list[tuple[float, int, Branch]] = []
        numbers = count()

        def wanted(branch: Branch) -> bool:
            return goal.limits(branch.settings).admit(branch.time_s, branch.memory_bytes)

        def push(branch: Branch) -> None:
            if wanted(branch):
                heapq.heappush(heap, (self._promise(branch, goal), next(numbers), branch))

        for branch in self.unopened:
            if branch not in busy:
                push(branch)
        while heap and time.monotonic() < goal.until_s:
            report(goal.doing)
            promise, _, branch = heapq.heappop(heap)
            if self._promise(branch, goal) > promise:
                push(branch)
            elif wanted(branch) and branch.children:
                del self.unopened[branch]
                for child in branch.children():
                    self.unopened[child] = None
                    push(child)
            elif wanted(branch):
                yield branch


def ranking(found: Found) -> tuple[float, int]:
    return found.time_s, found.memory_bytes


def _family(leaf: Branch) -> object:
    settings = leaf.settings
    return degrees_of(settings), settings["parallel.zero"], settings["parallel.shard_group"]
