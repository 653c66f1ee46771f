"""A file of document lengths: a number on each line, a column of a table, or a JSON list."""

import json
import re
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from schedules.documents import Ints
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
# Bare numbers to the end of the file: one on each line, or a JSON list.
_BARE_LINES = re.compile(r"(?:[ \t]*+\d{0,15}+[ \t]*+\n)*+[ \t]*+\d{0,15}+\s*+", re.A)
_BARE_LIST = re.compile(r"\s*+\[((?:\s*+\d{1,15}+\s*+,)*+\s*+\d{1,15}+)\s*+\]\s*+", re.A)
_FIRST_BARE_LINE = re.compile(r"^[ \t]*+\d++[ \t]*+\n", re.A | re.M)
_FIX = "give one whole number of tokens on each line"


def read_lengths(path: Path) -> Ints:
    """The lengths in a file. Empty documents are left out, as they fill nothing."""
    text = read_text(path, MAX_LENGTHS_BYTES)
    # A corpus has millions of lengths, so NumPy reads those that need no second look.
    if listed := _BARE_LIST.fullmatch(text):
        lengths = np.fromstring(listed[1], np.int64, sep=",")
    else:
        first, bare = _FIRST_BARE_LINE.search(text), "0"
        if first and _BARE_LINES.fullmatch(text, first.end()) and _is_column(text[: first.end()]):
            text, bare = text[: first.end()], text[first.end() :] + " 0"
        checked = np.fromiter(_checked(text, path), np.int64)
        lengths = np.append(checked, np.fromstring(bare, np.int64, sep=" "))
    if not lengths.any():
        raise _refusal(path, 0, "has no lengths")
    return lengths if lengths.all() else lengths[lengths > 0]


def _checked(text: str, path: Path) -> Iterator[int]:
    opening = text.lstrip()[:1]
    if opening == "{":
        raise _refusal(path, 1, "holds JSON objects, which are not read")
    for line, cell in _from_json(text, path) if opening == "[" else _from_table(text, path):
        yield int(cell) if cell.isdecimal() and len(cell) <= 15 else _length(cell, path, line)


def _length(cell: str, path: Path, line: int) -> int:
    if _GROUPED.fullmatch(cell):
        cell = re.sub(r"\D", "", cell)
    if not _WHOLE.fullmatch(cell) or float(cell) % 1 or float(cell) >= 1e15:
        raise _refusal(path, line, f"{shown(cell)} is not a length")
    return int(float(cell))


def _is_column(opening: str) -> bool:
    """Whether nothing in a file's first lines makes it a table or JSON."""
    lines = (line for line in opening.split("\n") if not line.lstrip().startswith("#"))
    return not any(mark in line for line in lines for mark in SEPARATORS + "[")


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
        is_named = first > 1 and _NAMES_LENGTH.fullmatch(
            lines[filled[first - 2]].strip(blank + '"')
        )
        if is_named and not _NAMES_LENGTH.search(header):  # then it is a first value, and no header
            raise _refusal(path, header_line, f"{shown(header)} is not a length")
        own = (n for n in filled[first:] if lines[n].strip() != header)
        yield from ((n + 1, lines[n].strip().strip(blank + '"')) for n in own)
        return
    columns = [place for place, name in enumerate(names) if _NAMES_LENGTH.search(name)]
    if len(columns) != 1:
        fix = "name the one with the lengths `length`, or keep only that column"
        raise _refusal(path, header_line, f"has {len(names)} columns to choose from", fix)
    column = columns[0]
    for line, cells in rows:
        if len(cells) > len(names):
            raise _refusal(path, line, "has more cells than the header", "put quotes round text")
        if not _TOTAL.fullmatch(cells[0]):
            yield line, cells[column] if column < len(cells) else ""


def _refusal(path: Path, line: int, cause: str, fix: str = _FIX) -> ScenarioError:
    return refuse_file(f"{path}:{line}" if line else str(path), cause, fix)
