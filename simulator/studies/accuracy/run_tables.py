"""A table of measured runs: each row is a scenario in dotted keys, with `measured.*` columns."""

import csv
import io
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from simulator.errors import Problem, ScenarioError
from simulator.scenario import schema, yaml_text
from simulator.scenario.fields import Capacity, Duration, Flag, Section, key, validated
from simulator.scenario.files import read_text
from simulator.scenario.setup import Setup, prepare
from simulator.scenario.source import load

PUBLISHED = Path(__file__).with_name("published_runs.csv")
MAX_TABLE_BYTES = 2**24
_LABELS = ("id", "family", "group", "inferred", "notes", "source")
_SEPARATORS = ",;\t|"
_PROBLEMS_SHOWN = 20
_GROUPED = re.compile(r"\d{1,3}([,.' ])\d{3}(\1\d{3})*")  # thousands, or perhaps decimals
_COUNTS = ("model.", "batch.", "parallel.", "cluster.gpus")  # whose numbers are whole


class Measured(Section):
    step_time: Duration | None = key(None, "of one training step")
    peak_memory: Capacity | None = key(None, "allocated on the fullest GPU")
    fits: Flag | None = key(None, "false if the run was out of memory")


@dataclass(frozen=True)
class Run:
    id: str
    family: str
    group: str
    keys: dict[str, Any]
    measured: Measured
    path: Path
    line: int

    def setup(self, overrides: dict[str, Any] | None = None) -> Setup:
        where = f"{self.path}:{self.line}"
        try:
            source = load(self.keys, overrides)
        except ScenarioError as error:
            raise ScenarioError(*(p._replace(where=where) for p in error.problems)) from None
        source.path, source.places = self.path, {"": where}
        return prepare(source)


def read_runs(path: Path) -> list[Run]:
    """Refuses a table with faulty columns or measurements. A faulty scenario fails when it runs."""
    text = read_text(path, MAX_TABLE_BYTES)
    runs, problems = [], []
    for line, cells, decimal_commas in _rows(text, path):
        try:
            runs.append(_run(cells, decimal_commas, path, line))
        except ScenarioError as error:
            problems += [p._replace(where=f"{path}:{line}") for p in error.problems]
    # A misnamed column would be wrong in every row, so each problem is told once.
    distinct = list({problem[:2]: problem for problem in reversed(problems)}.values())[::-1]
    if distinct or not runs:
        empty = Problem("", "has no runs", "add a row under the header", str(path))
        raise ScenarioError(*distinct[:_PROBLEMS_SHOWN] or [empty])
    return runs


def _rows(text: str, path: Path) -> Iterator[tuple[int, dict[str, str], bool]]:
    """Below the header, which is the first line that names a measurement."""
    lines = text.split("\n")
    names_one = re.compile(r"measured\.\w+.*[,;\t|]|[,;\t|].*measured\.\w+", re.I)
    start = next((i for i, line in enumerate(lines) if names_one.search(line[:20_000])), None)
    if start is None:
        fix = "name the columns with dotted scenario keys, and add measured.step_time"
        raise ScenarioError(Problem("", "has no header with a measured column", fix, str(path)))
    separator = max(_SEPARATORS, key=lines[start].count)
    reader = csv.reader(
        io.StringIO("\n".join(lines[start:])), delimiter=separator, skipinitialspace=True
    )

    def failure(cause: str, fix: str) -> ScenarioError:
        return ScenarioError(Problem("", cause, fix, f"{path}:{start + reader.line_num}"))

    try:
        header = [name.strip().lower() for name in next(reader)]
        if twice := [name for name in header if name and header.count(name) > 1]:
            raise failure(f"has the column {twice[0]} twice", "keep one of them")
        for row in reader:
            cells = [cell.strip() for cell in row]
            if not any(cells) or cells[0].startswith("#") or [c.lower() for c in cells] == header:
                continue
            names = header + [""] * len(cells)
            if any(cell and not name for name, cell in zip(names, cells)):
                raise failure(
                    "has a value in a column with no name", "put quotes round cells with commas"
                )
            given = {name: cell for name, cell in zip(names, cells) if cell}
            yield start + reader.line_num, given, separator != ","
    except csv.Error as error:
        raise failure(f"is not valid CSV: {error}", "check its quotes") from None


def _run(cells: dict[str, str], decimal_commas: bool, path: Path, line: int) -> Run:
    labels = {name: cells.pop(name, "") for name in _LABELS}
    keys = {name: _value(name, cell, decimal_commas) for name, cell in cells.items()}
    given = {n.removeprefix("measured."): keys.pop(n) for n in cells if n.startswith("measured.")}
    measured = validated(Measured, given, "measured")
    try:
        validated(schema.Scenario, load(keys).data)
    except ScenarioError as error:
        if unknown := [problem for problem in error.problems if problem.cause == "unknown key"]:
            raise ScenarioError(*unknown) from None
    name = labels["id"] or f"line {line}"
    return Run(name, labels["family"] or path.stem, labels["group"], keys, measured, path, line)


def _value(name: str, cell: str, decimal_commas: bool) -> Any:
    if cell[0] in "[{":
        return yaml_text.parse(cell, name)[0]
    if (
        name.startswith(_COUNTS)
        and _GROUPED.fullmatch(cell)
        and not name.endswith(("skew", "split"))
    ):
        return re.sub(r"\D", "", cell)
    if match := re.fullmatch(r"(\d+),(\d+)([^,]*)", cell):
        if len(match[2]) == 3 and match[1] != "0" and not decimal_commas:
            cause = f"the comma in {cell!r} could mark thousands or decimals"
            raise ScenarioError(Problem(name, cause, "use a decimal point, and no separator"))
        return cell if name.endswith("split") else cell.replace(",", ".")
    return cell
