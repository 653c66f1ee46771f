"""Reads the cells of a table of runs, whichever marks it uses for decimals and thousands."""

import re
from collections.abc import Iterable
from typing import Any

from simulator.errors import Problem, ScenarioError
from simulator.scenario.read import yaml_text

_NUMBER = re.compile(r"(\d++(?:[,.' ]\d++)*+)([^,]*)")  # and its unit
_GROUPED = re.compile(
    r"(?P<whole>[1-9]\d{0,2}(?P<mark>[,.' ])\d{3}(?:(?P=mark)\d{3})*)"
    r"(?P<decimals>(?!(?P=mark))[,.]\d+)?"
)
_MARKS = {",": "comma", ".": "point"}
_NOT_NUMBERS = ("name", "model", "split", "nodes", "shape", "attention_layers")  # or lists of them
_COUNTS = ("model.", "batch.", "parallel.", "cluster.gpus")  # whose numbers are whole


def has_decimal_commas(cells: Iterable[tuple[str, str]], separator: str) -> bool:
    """Tell whether cells, given with their columns' names, use decimal commas.

    The numbers that can be read only one way decide, or else the separator does.
    """
    marks = {
        found[1] or found[2]
        for name, cell in cells
        if not name.endswith(_NOT_NUMBERS)
        if (found := re.match(r"0([,.])\d|\d+([,.])(?!\d{3}(?!\d))\d", cell))
    }
    return marks == {","} if len(marks) == 1 else separator == ";"


def value_of(name: str, cell: str, decimal_commas: bool) -> Any:
    """Return a cell as a scenario value, with a decimal point and no marks between thousands."""
    if cell[0] in "[{":
        return yaml_text.parse(cell, name)[0]
    parts = None if name.endswith(_NOT_NUMBERS) else _NUMBER.fullmatch(cell)
    if not parts:
        return cell
    number, unit = parts.groups()
    if grouped := _GROUPED.fullmatch(number):
        whole, mark, decimals = grouped["whole"], grouped["mark"], grouped["decimals"] or ""
        if mark in ",." and not decimals and whole.count(mark) == 1:  # as in 1,250 and 1.250
            is_decimal_mark = (mark == ",") == decimal_commas
            is_count = name.startswith(_COUNTS) and not re.search(r"profile\.|skew", name)
            if is_decimal_mark and (not is_count or whole.endswith("000")):
                return cell.replace(",", ".")
            if not is_count:
                cause = f"the {_MARKS[mark]} in {cell!r} could mark thousands or decimals"
                usual = "comma" if decimal_commas else "point"
                fix = f"write it with a decimal {usual}, and no mark between thousands"
                raise ScenarioError(Problem(name, cause, fix))
        number = whole.replace(mark, "") + decimals
    return number.replace(",", ".") + unit
