"""The buyer's table: a plan for each value of some keys, ranked by time and cost under failures."""

import time
from collections.abc import Iterable
from itertools import product
from typing import NamedTuple

from simulator.engine.choice import no_progress
from simulator.errors import ScenarioError, refuse
from simulator.outcome.trust.ranking import too_close
from simulator.outcome.trust.traits import traits_of
from simulator.scenario.read.source import Source
from simulator.scenario.resolve.setup import prepare
from simulator.simulation.jobs import Progress
from simulator.studies.plan.costs import Prices, prices_of
from simulator.studies.plan.rows import best_row, refused_row
from simulator.studies.plan.study import Plan, Request, planned, seconds_of
from simulator.studies.variants import Row, Vary, check_keys, grid_of
from simulator.studies.workers import Failure
from simulator.views.words import value_words

MOST_CHOICES = 24
_OPTIONS = {"top", "workers", "tokens", "price"}  # a mistake in one is not a value's doing
_NOT_SEARCHED = Failure("interrupted before a layout that fits was found", refused=False)


class Choice(NamedTuple):
    """One value of each varied key, with its plan unless it has none."""

    plan: Plan | None
    row: Row


class Choices(NamedTuple):
    """The rows of the buyer's table, in the order of the values."""

    name: str
    each: list[Choice]
    interrupted: bool


def planned_for_each(
    source: Source,
    vary: Vary,
    request: Request,
    price: Prices = None,
    progress: Progress = no_progress,
) -> Choices:
    """Plans for each combination of the values. A budget that is given is for all of them."""
    start_s, budget_s = time.monotonic(), seconds_of(request.budget)
    grid = grid_of(vary, MOST_CHOICES, "vary fewer values")
    check_keys(source, grid)
    points = [dict(zip(grid, values)) for values in product(*grid.values())]
    prices = prices_of(price, len(points))
    if "reliability" not in source.data:
        source = source.changed({"reliability.failures": "llama3"})
    if budget_s:  # the caller writes every row's files at the end
        budget_s -= min(budget_s / 3, request.writing_s * len(points))
    choices, interrupted = list[Choice](), False
    for number, (point, rate) in enumerate(zip(points, prices)):
        name = ", ".join(map(value_words, point.values()))
        left_s = budget_s and max(1e-6, start_s + budget_s - time.monotonic())
        share_s = left_s and left_s / (len(points) - number)
        own = request._replace(budget=share_s, price=rate, best_only=True, writing_s=0)

        def report(doing: str, done: float | None, name: str = name, n: int = number) -> None:
            progress(f"{name}: {doing}", (n + (done or 0)) / len(points))

        plan, row = None, refused_row(_NOT_SEARCHED)
        try:
            if not interrupted:
                found = planned(source.changed(point), own, report)
                plan, row, interrupted = found, best_row(found), found.interrupted
        except ScenarioError as error:
            if any(problem.key in _OPTIONS for problem in error.problems):
                raise
            row = refused_row(Failure(str(error), refused=True))
        except KeyboardInterrupt:
            if not choices:
                raise
            interrupted = True
        choices.append(Choice(plan, {"name": name, **point, "price": rate} | row | point))
    if not any(each.plan for each in choices) and len({x.row["reason"] for x in choices}) == 1:
        raise refuse("", choices[0].row["reason"])
    _rank(choices, "", [_token_s(each.row) for each in choices])
    _rank(choices, "cost_", [each.row["cost"] for each in choices])
    return Choices(str(source.data.get("name", source.name)), choices, interrupted)


def _token_s(row: Row) -> float | None:
    """The time for a token, with failures; or for a step, if it has no count of tokens."""
    if not row["fits"] or not row["goodput"]:
        return None
    healthy_s = 1 / row["tokens_per_s"] if row["tokens_per_s"] else row["step_time_s"]
    return float(row["days"] or healthy_s / row["goodput"])


def _rank(choices: list[Choice], prefix: str, figures: Iterable[float | None]) -> None:
    """Gives each row its ratio to the least figure, and says whether that decides anything."""
    ranked = []
    for (plan, row), figure in zip(choices, figures):
        row |= {f"{prefix}vs_best": None, f"{prefix}too_close_to_call": False}
        if figure and plan and plan.winner:
            ranked.append((figure, row, traits_of(prepare(plan.winner))))
    ranked.sort(key=lambda each: each[0])
    for place, (figure, row, traits) in enumerate(ranked):
        least, _, best = ranked[0]
        row[f"{prefix}vs_best"] = figure / least
        if place and row["step_time_range_s"]:
            row[f"{prefix}too_close_to_call"] = too_close(traits, best, figure / least)
