"""A file of document lengths: a number on each line, a column of a table, or a JSON list."""

import json
import re
from collections.abc import Iterator
from pathlib import Path

from simulator.errors import ScenarioError, refuse_file
from simulator.scenario.read.files import read_text
from simulator.scenario.read.tables import SEPARATORS, rows_from
from simulator.units import shown

MAX_LENGTHS_BYTES = 2**26
_NAMES_LENGTH = re.compile(r"len(gth)?s?\b|tokens", re.I)
_WHOLE = re.compile(r"\+?\d{1,15}(\.0{1,2})?|\d(\.\d+)?e\+?\d{1,2}", re.I)
_GROUPED = re.compile(r"\d{1,3}([, '\u00a0\u202f_]\d{3})+")
_HAS_NUMBER = re.compile(rf"(^|[{SEPARATORS}])\W*\d[\d\W]*([eE]\+?\d+\W*)?($|[{SEPARATORS}])")
_TOTAL = re.compile(r"(grand )?(total|sum):?", re.I)
_FIX = "give one whole number of tokens on each line"


def read_lengths(path: Path) -> tuple[int, ...]:
    """The lengths in a file. Empty documents are left out, as they fill nothing."""
    text = read_text(path, MAX_LENGTHS_BYTES)
    opening = text.lstrip()[:1]
    if opening == "{":
        raise _refusal(path, 1, "holds JSON objects, which are not read")
    cells = _from_json(text, path) if opening == "[" else _from_table(text, path)
    lengths = []
    for line, cell in cells:
        if _GROUPED.fullmatch(cell):
            cell = re.sub(r"\D", "", cell)
        if not _WHOLE.fullmatch(cell) or float(cell) % 1:
            raise _refusal(path, line, f"{shown(cell)} is not a length")
        lengths.append(int(float(cell)))
    if not any(lengths):
        raise _refusal(path, 0, "has no lengths")
    return tuple(filter(None, lengths))


def _from_json(text: str, path: Path) -> Iterator[tuple[int, str]]:
    try:
        return ((0, str(each)) for each in json.loads(text))
    except (ValueError, RecursionError):
        raise _refusal(path, 0, "is not a JSON list of numbers") from None


def _from_table(text: str, path: Path) -> Iterator[tuple[int, str]]:
    """Each line's number and cell. Lines above the first number are a title or a header."""
    lines, blank = text.split("\n"), SEPARATORS + " "
    filled = [n for n, line in enumerate(lines) if line.strip(blank) and line.lstrip()[:1] != "#"]
    first = next((i for i, n in enumerate(filled) if _HAS_NUMBER.search(lines[n])), len(filled))
    header = lines[filled[first - 1]].strip() if first else ""
    rows = rows_from(lines, filled[first - 1], path) if first else iter([(0, [""])])
    header_line, names = next(rows)
    if not any(names[1:]):  # in a single column, a comma marks thousands
        own = (n for n in filled[first:] if lines[n].strip() != header)
        yield from ((n + 1, lines[n].strip().strip(blank + '"')) for n in own)
        return
    columns = [place for place, name in enumerate(names) if _NAMES_LENGTH.search(name)]
    if len(columns) != 1:
        fix = "name the one with the lengths `length`, or keep only that column"
        raise _refusal(path, header_line, f"has {len(names)} columns to choose from", fix)
    for line, cells in rows:
        if len(cells) > len(names):
            raise _refusal(path, line, "has more cells than the header", "put quotes round text")
        if not _TOTAL.fullmatch(cells[0]):
            yield line, "".join(cells[columns[0] : columns[0] + 1])


def _refusal(path: Path, line: int, cause: str, fix: str = _FIX) -> ScenarioError:
    return refuse_file(f"{path}:{line}" if line else str(path), cause, fix)
