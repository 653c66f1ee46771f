"""A plan: the search's goals in turn, each with a share of the time."""

import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from math import inf
from typing import NamedTuple

from schedules.pipelines.registry import AUTO
from simulator import units
from simulator.engine.choice import no_progress
from simulator.errors import Problem, ScenarioError, refuse
from simulator.outcome.summary import summary_of
from simulator.scenario.read.source import Overrides, Source
from simulator.scenario.resolve.setup import prepare
from simulator.scenario.schema.fields import argument
from simulator.simulation.jobs import Progress, simulate
from simulator.studies.plan.baseline import reluctance, rule_of_thumb
from simulator.studies.plan.branches import Branch
from simulator.studies.plan.costs import Terms, terms_of
from simulator.studies.plan.nearby import climbing, switching
from simulator.studies.plan.search import Found, Goal, Limits, Search, likely_bytes, ranking
from simulator.studies.plan.sizes import Size, fewest_gpus
from simulator.studies.plan.space import Space, degrees_of, space_of
from simulator.studies.plan.tree import Tree
from simulator.studies.variants import Row
from simulator.studies.workers import check_workers
from simulator.views.words import counted

MAX_TOP = 100
_BUDGET_S, _LARGE_BUDGET_S, _LARGE_GPUS = 45, 240, 1024
_NEAR = 0.98  # beyond the best, a gain must be worth a simulation
_MEMORY_STEP = 0.75  # each leaner layout is sought within this share of the last one's memory
_LEANER = 4
_LEAST_LEANER_S = 1
_SWITCHED = 3  # of the best layouts, on which the switches' other values are tried
_ROW_S = 0.02  # to write up a row, apart from its goodput


@dataclass(frozen=True, eq=False)
class Plan:
    """What a search found: the best layouts, leaner ones, and the rule of thumb's."""

    name: str
    search: Search
    terms: Terms
    best: list[Found]  # the quickest of different degrees; none if nothing fits
    leaner: list[Found]  # than the best, each slower than the one before
    baseline: Found | None
    size: Size | None  # that would do, if nothing fits
    warnings: list[Problem]
    interrupted: bool  # by Ctrl-C
    runnable: Found | None  # under `any_layout`, the best that the framework can run

    @property
    def winner(self) -> Row | None:
        """The best layout, as a scenario."""
        layout = self.search.scenario(self.best[0].overrides) if self.best else None
        return layout and {"name": self.name} | layout


class Request(NamedTuple):
    """The options of a plan, as the user gave them."""

    budget: float | str | None = None
    top: int = 5
    tokens: float | str | None = None
    price: float | None = None
    workers: int | None = None
    any_layout: bool = False
    best_only: bool = False  # no time goes on runners-up, or on layouts that need less memory
    writing_s: float = 0.0  # of the budget, that the caller needs afterwards


def planned(source: Source, request: Request, progress: Progress = no_progress) -> Plan:
    """Searches for the quickest layout of a scenario's model that fits its cluster.

    Ctrl-C ends the search, and is passed on only if nothing that fits has been found.
    """
    start_s = time.monotonic()
    if request.top not in range(1, MAX_TOP + 1):
        raise refuse("top", f"{units.shown(request.top)} is out of range", f"use 1 to {MAX_TOP}")
    check_workers(request.workers)
    space, warnings, top = space_of(source), [], int(request.top)
    if space.scenario.faults:
        warnings.append(
            source.locate(Problem("faults", "is left out: a plan is for a healthy step"))
        )
        space = space_of(source.changed({"faults": None}))
    if searches_order := space.scenario.parallel.schedule == AUTO:
        space = space_of(space.source.changed({"parallel.schedule": None}))
        if space.generates:
            searches_order, cause = False, "auto is left out, as the job generates"
            warnings.append(source.locate(Problem("parallel.schedule", cause)))
        elif not (searches_order := request.any_layout or space.offers("parallel.schedule", AUTO)):
            name = space.plain.job.framework.name
            cause = f"auto is left out: {name} cannot load a searched order"
            fix = "use torchtitan, or plan with --any-layout"
            warnings.append(source.locate(Problem("parallel.schedule", cause, fix)))
    terms = terms_of(space, request.tokens, request.price)
    usual_s = _LARGE_BUDGET_S if len(space.plain.gpus) > _LARGE_GPUS else _BUDGET_S
    budget_s = seconds_of(request.budget) or usual_s

    def report(doing: str) -> None:
        spent = min(1.0, (time.monotonic() - start_s) / budget_s)
        progress(f"{doing}; {len(search.found):,} simulated", spent)

    progress("trying the rule of thumb", None)
    search = _search_of(space)
    baseline = runnable = size = None
    interrupted, end_s = False, start_s + budget_s
    try:
        baseline = rule_of_thumb(search, start_s + budget_s / 2)
        end_s -= min(budget_s / 3, _writing_s(space, request, time.monotonic() - start_s))
        if request.any_layout and space.is_limited:
            half_s = (time.monotonic() + end_s) / 2
            search.run(_goals(search, 0, half_s), request.workers, half_s, report)
            wider = _search_of(replace(space, any_layout=True))
            for found in search.found:
                wider.add(found)
            search = wider
        goals = _goals(search, 0 if request.best_only else top, end_s, request.budget is None)
        search.run(goals, request.workers, end_s, report)
        if searches_order and search.best_of:
            _search_order(search, progress)
    except KeyboardInterrupt:
        if not search.best_of:
            raise
        interrupted = True
    if not search.best_of:
        _check_searched(search, space, budget_s)
        # A job that probably fits does not call for a larger cluster, unless the user set a limit.
        is_marginal = any(each.summary["fits"] for each in search.found)
        try:
            if space.scenario.parallel.memory_limit or not is_marginal:
                size = fewest_gpus(search.tree.space, end_s, progress)
        except KeyboardInterrupt:
            interrupted = True
    if search.tree.space.any_layout:  # the wider search may have found a better one that can run
        fitting = sorted((each for each in search.found if search.admits(each)), key=ranking)
        runnable = next((each for each in fitting if space.allows(each.overrides)), None)
    if failed := [each.reason for _, each in search.failures]:
        cause = f"{counted(len(failed), 'layout')} could not be simulated: {failed[0]}"
        warnings.append(Problem("", cause))
    if interrupted:
        warnings.append(Problem("", "the search was interrupted, so this is its best so far"))
    best = sorted(search.best_of.values(), key=ranking)[:top]
    name = str(source.data.get("name", source.name))
    leaner = _leaner(search)
    return Plan(name, search, terms, best, leaner, baseline, size, warnings, interrupted, runnable)


def _search_of(space: Space) -> Search:
    """Roots are priced in this order, so the likeliest come first."""
    tree = Tree(space)
    roots = sorted(tree.roots(), key=lambda root: reluctance(space, root.overrides))
    return Search(tree, dict.fromkeys(roots))


def _search_order(search: Search, progress: Progress) -> None:
    """Adds the best layout again, with `schedule: auto`."""
    overrides = min(search.best_of.values(), key=ranking).overrides
    if overrides["parallel.pp"] > 1:
        overrides = overrides | {"parallel.schedule": AUTO, "parallel.virtual_stages": None}
        outcome = simulate(prepare(search.scenario(overrides)), progress=progress)
        search.add(search.found_of(overrides, summary_of(outcome)))


def _writing_s(space: Space, request: Request, simulation_s: float) -> float:
    """What to keep of the budget for the rows. Goodput simulates each row's step again."""
    rows = 1 if request.best_only else request.top + _LEANER + 1
    return request.writing_s + rows * (_ROW_S + simulation_s * ("reliability" in space.source.data))


def seconds_of(given: float | str | None) -> float | None:
    """Checks the budget that a user gave."""
    if given is None:
        return None
    if not 0 < (budget_s := argument("budget", units.seconds, given)) <= units.MAX_TIME_S:
        raise refuse("budget", f"{units.shown(given)} is out of range", "give a time, like 2min")
    return budget_s


def _goals(search: Search, top: int, end_s: float, may_end_early: bool = False) -> Iterator[Goal]:
    """The quickest comes first, and also gets whatever time the others leave. `top` may be 0."""
    usable, start_s = search.tree.space.limit_bytes, time.monotonic()

    def after(share: float) -> float:
        """Return the moment when this share of the remaining time has passed."""
        return (1 - share) * time.monotonic() + share * end_s

    def unproven(doing: str, limits: Callable[[Overrides], Limits], share: float) -> Goal:
        def is_likely(branch: Branch) -> bool:
            expected_s = search.expected_s(branch)
            return expected_s == branch.time_s or expected_s < limits(branch.overrides).time_s

        return Goal(doing, limits, after(share), among=is_likely)

    def runner_up(overrides: Overrides) -> Limits:
        times_s = sorted(each.ranked_s for each in search.best_of.values())
        rival = search.best_of.get(degrees_of(overrides))
        return Limits(
            _NEAR * min([*times_s[top - 1 : top], rival.time_s if rival else inf]), usable
        )

    def within(memory_bytes: float, share: float) -> Goal:
        def limits(_: Overrides) -> Limits:
            times_s = [each.time_s for each in search.found if each.memory_bytes <= memory_bytes]
            return Limits(_NEAR * min([*times_s, 2 * search.best_s]), memory_bytes)

        return unproven("trading time for memory", limits, share)

    def leanest(_: Overrides) -> Limits:
        return Limits(inf, 0.9 * min((each.memory_bytes for each in search.found), default=inf))

    yield from climbing(search, after(0.8))
    yield Goal("seeking the quickest", search.to_beat, after(0.5))
    if search.best_of and top:
        yield unproven("seeking the runners-up", runner_up, 0.25)
    yield from switching(search, _SWITCHED, after(0.5))
    if may_end_early and search.proven:  # leaner layouts would take all the time that there is
        now_s = time.monotonic()
        end_s = min(end_s, now_s + max(_LEAST_LEANER_S, (now_s - start_s) / 4))
    if search.best_of and top and not search.tree.space.generates:  # a cache fills what is freed
        memory_bytes: float = min(search.best_of.values(), key=ranking).memory_bytes
        for left in range(_LEANER if memory_bytes else 0, 0, -1):
            memory_bytes *= _MEMORY_STEP
            yield within(memory_bytes, 1 / (left if search.proven else left + _LEANER))
    for until_s in (after(0.9), end_s):  # a late winner still has its switches tried
        yield Goal("proving the quickest", search.to_beat, until_s, among=lambda _: True)
        yield from switching(search, 1, end_s)
    if not search.best_of:
        yield Goal("seeking the least memory", leanest, after(0.25), likely_bytes)


def _check_searched(search: Search, space: Space, budget_s: float) -> None:
    """Refuse, unless it is memory that stands in the way."""
    if search.found and search.bound_s == inf:
        return
    if search.failures:
        raise refuse("", f"no layout could be simulated: {search.failures[0][1].reason}")
    if search.unopened:
        cause = f"{units.format_time(budget_s)} ran out before a layout that fits was found"
        raise refuse("budget", cause, "give it longer, or set some keys, such as parallel.tp")
    try:
        prepare(space.source)  # which says why, and what would do
    except ScenarioError as error:
        lead = f"no layout uses all {len(space.plain.gpus):,} GPUs; with the open keys at default, "
        raise ScenarioError(*(p._replace(cause=lead + p.cause) for p in error.problems)) from None
    raise refuse(
        "parallel", "no layout has the keys that are set", "leave more of them to the plan"
    )


def _leaner(search: Search) -> list[Found]:
    """Return the layouts that none beats in both time and memory, a tenth or more apart."""
    front: list[Found] = []
    for each in sorted((each for each in search.found if search.admits(each)), key=ranking):
        if not front or each.memory_bytes < 0.9 * front[-1].memory_bytes:
            front.append(each)
    return [each for each in front[1:] if each.time_s <= 2 * front[0].time_s]
