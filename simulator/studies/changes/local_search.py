"""The local search: try the neighbours of the best variants of a job, until none is left."""

from collections.abc import Callable, Iterable, Iterator
from heapq import nsmallest
from typing import Any, NamedTuple, TypeVar

from simulator.scenario.read.source import Overrides

Variant = TypeVar("Variant")


class Neighbour(NamedTuple):
    """A variant that is one move away from a known one."""

    overrides: Overrides
    guess: float = 0.0  # of the objective, which orders the trials
    origin: Any = None  # whatever the caller needs to learn from the trial


def local_search(
    known: Callable[[], Iterable[Variant]],
    objective: Callable[[Variant], Any],
    neighbours: Callable[[Variant], Iterable[Neighbour]],
    few: int = 1,
) -> Iterator[list[Neighbour]]:
    """Yield the most promising neighbours of the few variants with the lowest objective.

    The caller tries them, and `known` then includes them. Equal guesses come together, so that they
    can be tried in parallel. No neighbour comes twice.

    >>> tried = [{"x": 0}]
    >>> def either_side(point):
    ...     return [Neighbour({"x": point["x"] + step}) for step in (-1, 1)]
    >>> for batch in local_search(lambda: tried, lambda point: abs(point["x"] - 2), either_side):
    ...     tried += [each.overrides for each in batch]
    >>> max(point["x"] for point in tried)
    3
    """
    seen: set[str] = set()
    while True:
        around = [each for best in nsmallest(few, known(), objective) for each in neighbours(best)]
        fresh = {key: each for each in around if (key := key_of(each.overrides)) not in seen}
        if not fresh:
            return
        least = min(each.guess for each in fresh.values())
        batch = {key: each for key, each in fresh.items() if each.guess == least}
        seen |= batch.keys()
        yield list(batch.values())


def key_of(overrides: Overrides) -> str:
    """Return a text that is equal for equal overrides."""
    return str(sorted(overrides.items()))
