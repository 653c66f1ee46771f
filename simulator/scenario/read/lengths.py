"""A file of document lengths: a number on each line, a column of a table, or a JSON list."""

import csv
import json
import re
from collections.abc import Iterator
from pathlib import Path

from simulator.errors import ScenarioError, refuse_file
from simulator.scenario.read.files import read_text
from simulator.units import shown

MAX_LENGTHS_BYTES = 2**26
_NAMES_LENGTH = re.compile(r"len(gth)?s?\b|tokens", re.I)
_WHOLE = re.compile(r"\+?\d{1,15}(\.0{1,2})?|\d(\.\d+)?e\+?\d{1,2}", re.I)
_GROUPED = re.compile(r"\d{1,3}([, '\u00a0\u202f_]\d{3})+")
_TOTAL = re.compile(r"(grand )?(total|sum):?", re.I)
_FIX = "give one whole number of tokens on each line"


def read_lengths(path: Path) -> tuple[int, ...]:
    """The lengths in a file. Empty documents are left out, as they fill nothing."""
    text = read_text(path, MAX_LENGTHS_BYTES).strip()
    if text.startswith("{"):
        raise _refusal(path, 1, "holds JSON objects, which are not read")
    cells = _from_json(text, path) if text.startswith("[") else _from_table(text, path)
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
    lines = [(n, line.strip()) for n, line in enumerate(text.split("\n"), 1)]
    lines = [(n, line) for n, line in lines if line.strip(",;\t|") and not line.startswith("#")]
    first = next(
        (
            i
            for i, (_, line) in enumerate(lines)
            if re.search(r"(^|[,;\t|])\W*\d[\d\W]*($|[,;\t|])", line)
        ),
        len(lines),
    )
    header = lines[first - 1][1] if first else ""
    separator = max(",;\t|", key=header.count)
    names = [name.strip() for name in next(csv.reader([header], delimiter=separator), [])]
    if sum(map(bool, names)) <= 1 and not any(names[1:]):
        yield from ((n, line.strip(',;\t|" ')) for n, line in lines[first:] if line != header)
        return
    columns = [place for place, name in enumerate(names) if _NAMES_LENGTH.search(name)]
    if len(columns) != 1:
        fix = "name the one with the lengths `length`, or keep only that column"
        raise _refusal(path, lines[first - 1][0], f"has {len(names)} columns to choose from", fix)
    rows = csv.reader((line + "\n" for _, line in lines[first:]), delimiter=separator)
    try:
        for row in rows:
            number, cells = lines[first + rows.line_num - 1][0], [cell.strip() for cell in row]
            if len(cells) > len(names):
                fix = "put quotes round text"
                raise _refusal(path, number, "has more cells than the header", fix)
            if cells != names and not _TOTAL.fullmatch(cells[0]):
                yield number, "".join(cells[columns[0] : columns[0] + 1])
    except csv.Error:
        number = lines[first + rows.line_num - 1][0]
        raise _refusal(
            path, number, "has a cell too long to read", "keep only the lengths"
        ) from None


def _refusal(path: Path, line: int, cause: str, fix: str = _FIX) -> ScenarioError:
    return refuse_file(f"{path}:{line}" if line else str(path), cause, fix)
