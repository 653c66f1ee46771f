"""Streams the lines of a log, which may be large and may hold colours or stray bytes."""

import io
import json
import re
from collections.abc import Iterator
from pathlib import Path

from simulator.scenario.read.files import unreadable

MAX_LINE = 2**16  # a longer one comes in pieces
NUMBER = r"\d{1,15}(?:\.\d{1,20})?(?:[eE][-+]?\d{1,2})?"  # a pattern, for finite numbers only
COUNT = r"\d{1,3}(?:,\d{3}){1,4}|\d{1,15}"
_UNITS_S = {"d": 86400, "h": 3600, "m": 60, "s": 1}
_COLOUR = re.compile(r"\x1b\[[0-9;]*[A-Za-z]")


def pattern(text: str) -> re.Pattern[str]:
    """Compile a pattern in which a space stands for any run of blanks."""
    return re.compile(text.replace(" ", r"\s+"))


def last_count(wanted: re.Pattern[str], lines: list[str]) -> int | None:
    """Return the last whole number that a pattern finds."""
    found = next(filter(None, map(wanted.search, reversed(lines))), None)
    return int(found[1].replace(",", "")) if found else None


def seconds(text: str) -> float:
    """Read a duration as logs print it.

    >>> seconds("01:05"), seconds("1 day, 0:00:02"), seconds("1h 0m 3s")
    (65.0, 86402.0, 3603.0)
    """
    named = [float(x) * _UNITS_S[unit] for x, unit in re.findall(rf"({NUMBER})\s*([dhms])", text)]
    clock = re.search(r"\d+(?::\d+){1,2}", text)
    parts = reversed(clock[0].split(":")) if clock else ()
    return float(sum(named) + sum(int(x) * 60**place for place, x in enumerate(parts)))


def lines_of(path: Path) -> Iterator[str]:
    """Yield each line without its colours. Each redrawing of a progress bar is a line."""
    try:
        with path.open("rb") as file:
            # `read_text` would hold the whole log. Three bytes show any byte-order mark.
            encoding = json.detect_encoding(file.peek(3)[:3])
            with io.TextIOWrapper(file, encoding, "replace") as text:
                while line := text.readline(MAX_LINE):
                    yield _COLOUR.sub("", line).replace("\xa0", " ")
    except OSError as error:
        raise unreadable(path, error) from None
