"""Figures rounded to what is known of them, and their ranges in words."""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from simulator.units import format_count, format_time

Row = Mapping[str, Any]  # a summary, or a row of a table
Range = Sequence[float]  # low and high
Shown = Callable[[float], str]

ODDS = "for 4 real runs in 5"
_NUMBER = re.compile(r"[\d,.]+(e[+-]\d+)?")
_NARROW = 1.15  # a range within this ratio needs a third digit
_MOST_EVIDENCE = 3


def rounded(text: str, digits: int) -> str:
    """Round the number in a formatted figure to so many significant digits.

    >>> rounded("494,155", 2), rounded("52.0 days", 2), rounded("1.234M", 3)
    ('490,000', '52 days', '1.23M')
    """

    def shorter(number: re.Match[str]) -> str:
        value = float(f"{float(number[0].replace(',', '')):.{digits}g}")
        return f"{value:,.12g}"

    return _NUMBER.sub(shorter, text, count=1)


def _digits(ends: Range) -> int:
    return 3 if ends[1] < _NARROW * ends[0] else 2


def span(ends: Range | None, shown: Shown, between: str = " to ") -> str:
    """Write a range, with its unit once. Where there is none, the text is empty.

    >>> span((12.31, 17.2), format_time), span((0.91, 1.26), format_time)
    ('12 to 17 s', '910 ms to 1.3 s')
    """
    if not ends:
        return ""
    low, high = (estimate(end, ends, shown) for end in ends)
    number, _, unit = low.partition(" ")
    return (number if unit == high.partition(" ")[2] else low) + between + high


def estimate(value: float, ends: Range | None, shown: Shown) -> str:
    """Write a figure with no more digits than its range has.

    >>> estimate(0.998, (0.9, 1.4), format_time)
    '1 s'
    """
    if not ends:
        return shown(value)
    if value < 1:  # rounding may carry it into the next unit
        value = float(f"{value:.{_digits(ends)}g}")
    return rounded(shown(value), _digits(ends))


def with_range(value: float, ends: Range | None, shown: Shown, unit: str = "") -> str:
    """Write a figure, followed by its range if it has one.

    >>> with_range(494_155, (431_000, 612_000), format_count, " GPU-hours")
    '490,000 GPU-hours (430,000 to 610,000)'
    """
    return estimate(value, ends, shown) + unit + (f" ({span(ends, shown)})" if ends else "")


def amount(value: float) -> str:
    """Write a cost, or a count of days or GPU-hours, which may be small."""
    return format_count(value) if value >= 100 else f"{value:.3g}"


def time_range(value: float | None, row: Row) -> tuple[float, float] | None:
    """The range of a figure that grows with the row's step time, such as days or cost."""
    if value is None or not (ends := row["step_time_range_s"]):
        return None
    return value * ends[0] / row["step_time_s"], value * ends[1] / row["step_time_s"]


def rate_range(value: float | None, row: Row) -> tuple[float, float] | None:
    """The range of a figure that falls as the row's step time grows, such as tokens a second."""
    if value is None or not (ends := row["step_time_range_s"]):
        return None
    return value * row["step_time_s"] / ends[1], value * row["step_time_s"] / ends[0]


def step_span(row: Row, between: str = " to ") -> str:
    """The range of a row's step time, in words."""
    return span(row["step_time_range_s"], format_time, between)


def tokens_span(row: Row) -> str:
    """The range of a row's tokens a second, in words."""
    return span(rate_range(row["tokens_per_s"], row), format_count)


def tokens_per_s(row: Row) -> str:
    """A row's tokens a second. A prediction keeps the three digits that comparing needs."""
    text = format_count(row["tokens_per_s"]) if row["tokens_per_s"] else ""
    return rounded(text, 3) if row["step_time_range_s"] else text


def evidence_of(named_rows: Iterable[tuple[str, Row]]) -> list[str]:
    """The evidence for these rows' ranges, each text once. If they differ, each names its rows."""
    names: dict[str, list[str]] = {}
    for name, row in named_rows:
        if row["step_time_range_s"]:
            names.setdefault(row["evidence"], []).append(name)
    if len(names) == 1:
        return list(names)
    lines = [
        first + f" and {len(rest):,} more" * bool(rest) + f": {evidence}"
        for evidence, (first, *rest) in names.items()
    ]
    more = ["--json has the evidence for the others."] * (len(lines) > _MOST_EVIDENCE)
    return lines[:_MOST_EVIDENCE] + more
