"""Branch and bound: simulate the most promising layouts, and rule out the rest by their bounds."""

import heapq
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing, nullcontext, suppress
from dataclasses import dataclass, field
from itertools import count
from math import inf
from typing import NamedTuple

from schedules.pipelines.registry import AUTO
from simulator.engine.choice import engine_within, expecting_runs
from simulator.interpreter import gc_paused
from simulator.outcome.summary import summary_of
from simulator.scenario.read.source import Overrides
from simulator.scenario.resolve.setup import prepare
from simulator.simulation.abridged import simulate_briefly
from simulator.studies.changes import local_search
from simulator.studies.plan.bounds.programs import program_bounds
from simulator.studies.plan.branches import Branch, Depth
from simulator.studies.plan.space import degrees_of
from simulator.studies.plan.switches import switched
from simulator.studies.plan.tree import Tree
from simulator.studies.variants import Row, standalone
from simulator.studies.workers import Failure, finished

Result = Row | tuple[float, int] | Failure  # a summary, or bounds that rule the layout out
_GRAPHS, _NOTABLE_WAIT = "training.cuda_graphs", 0.002  # the wait is a share of the step
_TIME_RISE, _MEMORY_RISE = 0.04, 0.1  # guesses, for each level of the tree
_AHEAD_S = 0.1  # about one simulation
_USUAL_RUNS = 20  # that a worker makes in a search
# What experts must gain by leaving an NVLink rack. It is about our error on mixtures of experts.
RACK_GAIN = 0.1


class Limits(NamedTuple):
    """A layout is of interest if it may be quicker than this, in no more than this memory."""

    time_s: float
    memory_bytes: float

    def admit(self, time_s: float, memory_bytes: float) -> bool:
        return time_s < self.time_s and memory_bytes <= self.memory_bytes


def likely_s(branch: Branch, limits: Limits) -> float:
    """A guess at the time of a branch's best layout. Trying the likely first prunes the most."""
    return branch.least_s(limits.memory_bytes) * (1 + _TIME_RISE * (Depth.LAYOUT - branch.depth))


def likely_bytes(branch: Branch, _: Limits) -> float:
    """A guess at the memory of a branch's best layout, from its bound and its depth."""
    return branch.memory_bytes * (1 + _MEMORY_RISE * (Depth.LAYOUT - branch.depth))


class Goal(NamedTuple):
    """What one phase of a search looks for, and until when."""

    doing: str
    limits: Callable[
        [Overrides], Limits
    ]  # for a branch's degrees, given the layouts simulated so far
    until_s: float  # on the monotonic clock
    promise: Callable[[Branch, Limits], float] = likely_s  # lowest first; it only orders
    among: Callable[[Branch], bool] | None = None  # the part of the tree to look in, if not all
    leaves: Sequence[Branch] | None = None  # layouts to try instead of the tree's


class Trial(NamedTuple):
    """A layout to bound, and to simulate if its bounds are within the limits."""

    scenario: Row
    limits: Limits
    deadline_s: float
    keeps_room: bool  # its memory then includes what this layout alone cannot use
    engine: str


class _OutOfTime(BaseException):
    """Ends a simulation in this process. As it is no `Exception`, it is not taken for a failure."""


@dataclass(frozen=True, eq=False)
class Found:
    """A layout that has been simulated."""

    overrides: Overrides
    summary: Row
    crosses_racks: bool = False  # its experts' all-to-alls do, though the plan could avoid that

    @property
    def ranked_s(self) -> float:
        """The time by which it is compared with other layouts."""
        return self.time_s * (1 + RACK_GAIN * self.crosses_racks)

    @property
    def time_s(self) -> float:
        return float(self.summary["step_time_s"])

    @property
    def memory_bytes(self) -> int:
        return int(self.summary["peak_memory_bytes"])


def try_layout(trial: Trial) -> Result:
    """The layout's summary, or its bounds if they already rule it out."""

    def check(doing: str = "", done: float | None = None) -> None:
        if time.monotonic() > trial.deadline_s:
            raise _OutOfTime

    setup = prepare(trial.scenario)
    bounds = program_bounds(setup, trial.limits.memory_bytes, trial.keeps_room)
    if not trial.limits.admit(*bounds):
        return bounds
    check()
    return summary_of(simulate_briefly(setup, engine=trial.engine, progress=check))


@dataclass(eq=False)
class Search:
    """The state of a search: the branches still to open, and the layouts simulated so far."""

    tree: Tree
    # In a steady order, and with those that are ruled out for now: another goal may want them.
    unopened: dict[Branch, None]
    found: list[Found] = field(default_factory=list)
    failures: list[tuple[Branch, Failure]] = field(default_factory=list)
    best_of: dict[tuple[int, ...], Found] = field(default_factory=dict)  # that fits, by degrees
    answered: set[str] = field(default_factory=set)  # the layouts simulated, refused or bounded
    # Those that are being tried, or were, unless memory ruled them out.
    timed: dict[str, Overrides] = field(default_factory=dict)
    # Those that memory ruled out, each with the bytes by which the tree's bound fell short.
    overfull: list[tuple[Overrides, float]] = field(default_factory=list)
    changes: int = 0  # to those two
    # For each family of layouts, the least factor by which a closer bound has exceeded the tree's.
    rises: dict[object, float] = field(default_factory=dict)

    @property
    def best(self) -> Found | None:
        return min(self.best_of.values(), key=ranking, default=None)

    def admits(self, found: Found) -> bool:
        """Whether a layout may be chosen: it fits with room, or else within the user's limit."""
        if asked := self.tree.space.scenario.parallel.memory_limit:
            return bool(found.summary["fits"]) and found.memory_bytes <= asked
        return bool(found.summary["memory_verdict"] == "fits")

    def is_new(self, overrides: Overrides) -> bool:
        return key_of(overrides) not in self.answered

    @property
    def best_s(self) -> float:
        return min((each.ranked_s for each in self.best_of.values()), default=inf)

    @property
    def bound_s(self) -> float:
        """No layout that fits is ranked as quicker than this."""
        usable = self.tree.space.limit_bytes
        doubts = [*self.unopened, *(leaf for leaf, why in self.failures if not why.refused)]
        return min([self.best_s, *(x.least_s(usable) for x in doubts if not x.lacks_room)])

    @property
    def proven(self) -> bool:
        """No layout of the tree is quicker than the best, nor is the best with another switch."""
        is_bounded = self.bound_s >= self.to_beat({}).time_s
        return is_bounded and not (self.best and self.untried_switches(self.best))

    def to_beat(self, _: Overrides) -> Limits:
        """Return the limits within which any layout would be the new best."""
        return Limits(self.tree.space.nearness * self.best_s, self.tree.space.limit_bytes)

    def expected_s(self, branch: Branch) -> float:
        """A layout's bound, raised as its family's have been. It is a guess, and proves nothing."""
        if branch.depth < Depth.LAYOUT or not self.is_new(branch.overrides):
            return branch.time_s
        return branch.time_s * self.rises.get(_family(branch.overrides), 1)

    def untried_switches(self, found: Found) -> list[Overrides]:
        """Return the layouts one switch away. CUDA graphs are only for a layout that waits."""
        waits = found.summary["breakdown_s"]["waiting"] > _NOTABLE_WAIT * found.time_s
        others = filter(self.is_new, switched(self.tree.space, found.overrides))
        return [
            x for x in others if waits or x.get(_GRAPHS) in (None, found.overrides.get(_GRAPHS))
        ]

    def scenario(self, overrides: Overrides) -> Row:
        space = self.tree.space
        chosen = {k: v for k, v in overrides.items() if k not in space.fixed and v is not None}
        if chosen.get("parallel.schedule") != AUTO:  # only a searched order has a use for it
            chosen["parallel.memory_limit"] = None
        return standalone(space.source.changed(chosen))

    def trial(self, leaf: Branch, limits: Limits, deadline_s: float, watches: bool) -> Trial:
        """A trial that `watches` the clock ends itself at the deadline."""
        space = self.tree.space
        is_default = not space.scenario.parallel.memory_limit
        keeps_room = is_default and limits.memory_bytes == space.limit_bytes
        engine, until_s = (
            engine_within(deadline_s - time.monotonic()),
            deadline_s if watches else inf,
        )
        return Trial(self.scenario(leaf.overrides), limits, until_s, keeps_room, engine)

    def run(
        self,
        goals: Iterable[Goal],
        workers: int | None,
        deadline_s: float,
        report: Callable[[str], None] = lambda doing: None,
    ) -> None:
        """Pursue the goals in turn. Each is drawn when the one before has no layout left to try."""
        sent: list[Branch] = []
        busy: set[Branch] = set()

        def trials() -> Iterator[Trial | None]:
            for goal in goals:
                for leaf in self._leaves(goal, busy, report):
                    sent.append(leaf)
                    busy.add(leaf)
                    self.timed[key_of(leaf.overrides)] = leaf.overrides
                    self.changes += 1
                    limits = goal.limits(leaf.overrides)
                    # A worker is killed at the deadline, but this process has to watch the clock.
                    yield self.trial(leaf, limits, deadline_s, watches=workers == 1)
                # The next goal depends on whether anything fits, and a local one on what is best.
                while busy and (goal.among or goal.leaves or not self.best_of):
                    self._open_ahead(min(deadline_s, time.monotonic() + _AHEAD_S))
                    yield None

        # The tree only grows, so only simulations in this process make garbage to collect.
        collection = nullcontext() if workers == 1 else gc_paused()
        results = finished(try_layout, trials(), workers, deadline_s)
        with collection, expecting_runs(_USUAL_RUNS), suppress(_OutOfTime), closing(results):
            for index, result in results:
                busy.remove(sent[index])
                self.learn(sent[index], result)

    def _open_ahead(self, until_s: float) -> None:
        """Uses a wait for the workers to open the top of the tree, which a proof will need."""
        time_s, memory_bytes = self.to_beat({})
        top = [each for each in self.unopened if each.depth <= Depth.MESH]
        for branch in sorted(top, key=lambda each: each.time_s):
            if branch.least_s(memory_bytes) < time_s and time.monotonic() < until_s:
                self._open(branch, until_s + _AHEAD_S)

    def _open(self, branch: Branch, until_s: float) -> list[Branch]:
        """Puts a branch's children in its place, unless the time runs out first."""
        children = []
        for child in branch.children() if branch.children else ():
            if time.monotonic() >= until_s:
                return []
            children.append(child)
        self.unopened |= dict.fromkeys(children)
        del self.unopened[branch]
        return children

    def learn(self, leaf: Branch, result: Result) -> None:
        key = key_of(leaf.overrides)
        if isinstance(result, Failure):
            self.failures.append((leaf, result))
        elif isinstance(result, tuple):
            bounds = max(leaf.time_s, result[0]), max(leaf.memory_bytes, result[1])
            self.unopened[Branch(leaf.overrides, [bounds], Depth.LAYOUT)] = None
            if result[0] and leaf.time_s and key not in self.answered:
                family, rise = _family(leaf.overrides), result[0] / leaf.time_s
                self.rises[family] = min(rise, self.rises.get(family, inf))
            if result[1] > self.tree.space.limit_bytes:
                self.timed.pop(key, None)
                if leaf.memory_bytes:
                    self.overfull.append((leaf.overrides, result[1] - leaf.memory_bytes))
        elif result["status"] != "ok":
            self.failures.append((leaf, Failure(result["abort"]["reason"], refused=True)))
        else:
            self.add(self.found_of(leaf.overrides, result))
        self.answered.add(key)
        self.changes += 1
        self.unopened.pop(leaf, None)  # last, so that Ctrl-C never loses a layout from the proof

    def found_of(self, overrides: Overrides, summary: Row) -> Found:
        space = self.tree.space
        is_choice = space.node_gpus < space.domain_gpus and "parallel.ep" not in space.fixed
        return Found(overrides, summary, is_choice and overrides["parallel.ep"] > space.domain_gpus)

    def add(self, found: Found) -> None:
        self.found.append(found)
        self.answered.add(key_of(found.overrides))
        rival = self.best_of.get(degrees_of(found.overrides))
        if self.admits(found) and not (rival and ranking(rival) <= ranking(found)):
            self.best_of[degrees_of(found.overrides)] = found

    def _leaves(
        self, goal: Goal, busy: set[Branch], report: Callable[[str], None]
    ) -> Iterator[Branch]:
        """The layouts within the goal's limits, most promising first. Opens branches on the way."""
        heap: list[tuple[float, int, Branch]] = []
        numbers = count()

        known: dict[object, Limits] = {}

        def limits(branch: Branch) -> Limits:
            if (key := (len(self.found), degrees_of(branch.overrides))) not in known:
                known[key] = goal.limits(branch.overrides)
            return known[key]

        def wanted(branch: Branch) -> bool:
            if goal.among and not goal.among(branch):
                return False
            time_s, memory_bytes = limits(branch)
            if branch.lacks_room and memory_bytes <= self.tree.space.limit_bytes:
                return False
            return branch.least_s(memory_bytes) < time_s

        def push(branches: Iterable[Branch]) -> None:
            for branch in branches:
                if branch not in busy and wanted(branch):
                    promise = goal.promise(branch, limits(branch))
                    heapq.heappush(heap, (promise, next(numbers), branch))

        push(self.unopened if goal.leaves is None else goal.leaves)
        while heap and time.monotonic() < goal.until_s:
            report(goal.doing)
            if not wanted(branch := heapq.heappop(heap)[-1]):  # the limits may have tightened
                continue
            if branch.children:
                push(self._open(branch, goal.until_s))
            elif self._is_simulated(branch.overrides):
                self.unopened.pop(branch, None)
            else:
                yield branch

    def _is_simulated(self, overrides: Overrides) -> bool:
        key = key_of(overrides)
        return key in self.answered and any(key_of(each.overrides) == key for each in self.found)


def _family(overrides: Overrides) -> object:
    return degrees_of(overrides), overrides["batch.micro"], overrides["parallel.zero"]


def key_of(overrides: Overrides) -> str:
    """Return a text that is equal for equal layouts, in which None is the same as no value."""
    return local_search.key_of({key: x for key, x in overrides.items() if x is not None})


def ranking(found: Found) -> tuple[float, int]:
    """The key that sorts layouts: the quickest first, and then the one with less memory."""
    return found.ranked_s, found.memory_bytes
