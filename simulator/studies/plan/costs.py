"""Days and money, from a step's time."""

from collections.abc import Iterable
from typing import NamedTuple

from simulator import units
from simulator.errors import refuse
from simulator.scenario.resolve.setup import prepare
from simulator.scenario.schema.fields import argument
from simulator.simulation.abridged import simulate_briefly
from simulator.studies.goodput.study import quick_goodput
from simulator.studies.plan.space import Space
from simulator.studies.variants import Row
from simulator.views.ranges import time_range
from simulator.views.words import counted

Prices = float | str | Iterable[float | str] | None
_HOUR_S, _DAY_S = 3600, 86_400


class Terms(NamedTuple):
    """The length of the whole run, and the price of its GPUs."""

    tokens: float | None
    price: float | None  # of one GPU for an hour


def prices_of(given: Prices, count: int) -> list[float | None]:
    """A price for each of so many plans, from one for all or one for each, as a list or `A,B`."""
    if given is None:
        return [None] * count
    each = given.split(",") if isinstance(given, str) else given
    prices: list[float | None] = [
        argument("price", units.number, price)
        for price in (each if isinstance(each, Iterable) else [each])
    ]
    if len(prices) not in (1, count):
        fix = "give one, like 2.5" + (", or one for each value" if count > 1 else "")
        raise refuse("price", f"{len(prices)} are given for {counted(count, 'plan')}", fix)
    return prices * (count // len(prices))


def terms_of(space: Space, tokens: float | str | None, price: float | None) -> Terms:
    """Checks the tokens and the price that a user gave."""
    given = space.scenario.reliability.tokens
    count = given if tokens is None else argument("tokens", units.amount, tokens)
    if count is not None and not 1 <= count <= 1e18:
        raise refuse("tokens", f"{units.shown(tokens)} is out of range", "write it like 15T")
    if count and not space.scenario.batch.seq_len:
        raise refuse("tokens", "a step has no count of tokens", "set batch.seq_len")
    if price is not None and not 0 < price <= 1e12:
        raise refuse(
            "price", f"{units.shown(price)} is out of range", "give a GPU-hour's, like 2.5"
        )
    if price and not count:
        raise refuse("price", "needs the length of the run", "give tokens too, as in --tokens 15T")
    return Terms(count, price)


def whole_run(scenario: Row, summary: Row, terms: Terms) -> Row:
    """A run's goodput, which needs a `reliability` section, and its days and cost, with ranges."""
    goodput = days = gpu_hours = cost = None
    if summary["fits"] and "reliability" in scenario:
        length = {"reliability.tokens": terms.tokens, "reliability.duration": None}
        goodput = quick_goodput(
            simulate_briefly(prepare(scenario, length if terms.tokens else None))
        )
    if summary["fits"] and terms.tokens and summary["tokens_per_s"] and goodput != 0:
        time_s = terms.tokens / summary["tokens_per_s"] / (goodput or 1)
        days = time_s / _DAY_S
        gpu_hours = summary["gpus"] * time_s / _HOUR_S
        cost = terms.price and terms.price * gpu_hours
    figures = {"days": days, "cost": cost, "gpu_hours": gpu_hours}
    ranges = {f"{name}_range": time_range(value, summary) for name, value in figures.items()}
    return {"goodput": goodput, **figures, **ranges}
