"""The middle of a long schedule repeats, so the orders for fewer microbatches can stand for it."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from operator import eq
from typing import NamedTuple

import numpy as np

from schedules.pipelines.actions import Action, Orders, ScheduleError, ScheduleItem


class Shortened(NamedTuple):
    """Orders that lack some periods of the whole ones, and nothing else."""

    orders: Orders
    microbatches: int
    left_out: int  # periods
    marks: list[range]  # by rank: the position at which each period of its order begins


def shortened(
    orders: Orders, generate: Callable[[int], Orders], microbatches: int, kept: int
) -> Shortened | None:
    """The orders with about `kept` periods. `generate` gives those of any count of microbatches.

    Only kinds and stages are compared, as a named schedule runs microbatches in rising order.
    """
    texts = list(map(_spelled, orders))
    third = len(texts[0]) // 3
    items = texts[0].find(texts[0][third : 2 * third], third + 1) - third
    if items <= 0:
        return None
    forwards = [
        sum(action.kind == "F" for item in part for action in item.actions)
        for part in (orders[0][third : third + items], orders[0])
    ]
    each, uneven = divmod(forwards[0] * microbatches, forwards[1])  # microbatches a period
    if uneven or not each:
        return None
    middles = [_repeating(text, items) for text in texts]
    spelled = list(zip(texts, middles))
    most = min(map(len, middles)) // items - kept
    # Some schedules keep their form only for counts that differ by a multiple of the ranks.
    for left_out in dict.fromkeys(n for n in (most, most - most % len(orders)) if n > 0):
        cut, count = left_out * items, microbatches - left_out * each
        with suppress(ScheduleError):
            short = generate(count)
            wanted = (text[: own.start] + text[own.start + cut :] for text, own in spelled)
            if all(map(eq, map(_spelled, short), wanted)):
                marks = [range(own.start, own.stop - cut, items) for own in middles]
                return Shortened(short, count, left_out, marks)
    return None


def _spelled(order: Sequence[ScheduleItem]) -> str:
    """A character for each item, which is the same for items that differ only in microbatch."""
    numbers: dict[object, str] = {}
    kinds = [
        item[:2] if type(item) is Action else tuple(a[:2] for a in item.actions) for item in order
    ]
    for kind in dict.fromkeys(kinds):
        numbers[kind] = chr(len(numbers))
    return "".join(map(numbers.__getitem__, kinds))


def _repeating(text: str, period: int) -> range:
    """The longest part around the middle that has this period."""
    letters = np.frombuffer(text.encode("utf-32-le", "surrogatepass"), np.uint32)
    breaks = np.flatnonzero(np.r_[True, letters[period:] != letters[:-period], True]) - 1
    after = int(breaks[:-1].searchsorted((len(text) - period) // 2))
    return range(breaks[after - 1] + 1, breaks[after] + period)
