"""A table of measured runs: each row is a scenario in dotted keys, with `measured.*` columns."""

import re
from collections import Counter
from dataclasses import dataclass
from difflib import get_close_matches
from pathlib import Path
from typing import Any

from simulator.errors import Problem, ScenarioError, refuse_file
from simulator.scenario.read.files import as_unicode, read_text
from simulator.scenario.read.source import load
from simulator.scenario.read.tables import SEPARATORS, rows_from, separator_of
from simulator.scenario.resolve.setup import Setup, prepare
from simulator.scenario.schema import sections as schema
from simulator.scenario.schema.fields import (
    Capacity,
    Duration,
    Flag,
    Section,
    all_keys,
    key,
    validated,
)
from simulator.studies.accuracy.cells import has_decimal_commas, value_of
from simulator.units import shown

PUBLISHED = tuple(
    Path(__file__).with_name(name)
    for name in ("published_runs.csv", "published_runs_2026.csv", "h100_runs.csv")
)
RL_RUNS = Path(__file__).with_name("rl_runs.csv")
MAX_TABLE_BYTES = 2**24
_LABELS = ("id", "family", "group", "inferred", "notes", "source")
_PROBLEMS_SHOWN = 20
_MISSPELT = 0.8  # the similarity from which a column is taken for a misspelt key
# Stored tables may have notes under such names as `method` or `site`, which were once no key's.
# So a column is never taken for an attempt at a key that is newer than the format.
_NEWER_KEYS = re.compile(
    r"post_training|recording|cost_model|model\.(joined_|pre_norms|rotary_share)"
    r"|cluster\.(sites|prices|host_memory|fabric\.(latency|planes|lossless|switch_ports))"
    r"|training\.(sync|sharding|overlap\.weights)|calibration\.scale_up|rack_mtbf"
)
_NEWER_MEASURES = ("generation", "log_probs", "reference", "teacher", "critic", "update", "sync")

Row = tuple[int, dict[str, str]]  # its line, and its cells by column


class Measured(Section):
    """The `measured.*` columns of a row."""

    step_time: Duration | None = key(None, "of one training step")
    peak_memory: Capacity | None = key(None, "allocated on the fullest GPU")
    reserved_memory: Capacity | None = key(None, "reserved by the allocator there")
    fits: Flag | None = key(None, "false if the run was out of memory")
    generation: Duration | None = key(None, "of that phase of a post-training step")
    log_probs: Duration | None = key(None, "likewise")
    reference: Duration | None = key(None, "likewise")
    teacher: Duration | None = key(None, "likewise")
    critic: Duration | None = key(None, "likewise")
    update: Duration | None = key(None, "likewise")
    sync: Duration | None = key(None, "likewise")


@dataclass(frozen=True)
class Run:
    """One row of a table: a scenario's keys, and what was measured."""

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


def read_runs(path: Path, warnings: list[Problem] | None = None) -> list[Run]:
    """Read a table of runs, and add a warning for each column that is ignored.

    Faulty columns or measurements are refused here. A faulty scenario fails only when it runs.
    """
    text = read_text(path, MAX_TABLE_BYTES)
    runs, problems = [], []
    separator, rows = _rows(text, path)
    for name in dict.fromkeys(name for _, cells in rows for name in cells):
        if _is_unrelated(name):
            for _, cells in rows:
                cells.pop(name, None)
            if warnings is not None:
                cause = f"the column {shown(name)} is not a scenario key, and is ignored"
                warnings.append(Problem("", cause, where=str(path)))
    decimal_commas = has_decimal_commas(
        (cell for _, cells in rows for cell in cells.items() if cell[0] not in _LABELS), separator
    )
    for line, cells in rows:
        try:
            runs.append(_run(cells, decimal_commas, path, line))
        except ScenarioError as error:
            problems += [p._replace(where=f"{path}:{line}") for p in error.problems]
    # A misnamed column would be wrong in every row, so each problem is told once.
    distinct: dict[tuple[str, str], Problem] = {}
    for problem in problems:
        distinct.setdefault((problem.key, problem.cause), problem)
    if distinct or not runs:
        empty = Problem("", "has no runs", "add a row under the header", str(path))
        raise ScenarioError(*list(distinct.values())[:_PROBLEMS_SHOWN] or [empty])
    return runs


def published_runs() -> list[Run]:
    """The training runs that the package holds: of 2021-25, of 2025-26, and our own on an H100."""
    return [run for path in PUBLISHED for run in read_runs(path)]


def _is_unrelated(column: str) -> bool:
    """Tell whether a column, such as `date`, is neither a key nor a likely attempt at one."""
    keys = [key for key in all_keys(schema.Scenario) if not _NEWER_KEYS.search(key)]
    if "." in column or column in _LABELS or column.partition("_")[0] in (*keys, "measured"):
        return False
    # The schema also knows other tools' names for a key, and gives the dotted key that is meant.
    problems = _unknown_columns({column: "1"})
    if not problems or any("." in each.meant and each.meant in keys for each in problems):
        return False
    names = [key.rpartition(".")[2] for key in keys] + ["family", "group"]
    names += [name for name in Measured.model_fields if name not in _NEWER_MEASURES]
    return not get_close_matches(column, names, cutoff=_MISSPELT)


def _rows(text: str, path: Path) -> tuple[str, list[Row]]:
    """Return the separator and the rows. The header is the first line with a measured column."""
    lines = text.split("\n")
    names_one = re.compile(r"measured\.\w", re.I)
    with_cells = (i for i, line in enumerate(lines) if any(mark in line for mark in SEPARATORS))
    start = next((i for i in with_cells if names_one.search(lines[i])), None)
    if start is None:
        fix = "name the columns with dotted scenario keys, and add measured.step_time"
        raise refuse_file(path, "has no header with a measured column", fix)
    (line, first), *below = rows_from(lines, start, path)
    header = [name.lower().replace(" ", "_") for name in first]
    if twice := [name for name, count in Counter(header).items() if name and count > 1]:
        raise refuse_file(f"{path}:{line}", f"has the column {twice[0]} twice", "keep one of them")
    rows = []
    for line, cells in below:
        given = {name: cell for name, cell in zip(header + [""] * len(cells), cells) if cell}
        if "" in given:
            cause = "has a value in a column with no name"
            fix = "put quotes round cells with commas"
            raise refuse_file(f"{path}:{line}", cause, fix)
        rows.append((line, given))
    return separator_of(lines[start]), rows


def _run(cells: dict[str, str], decimal_commas: bool, path: Path, line: int) -> Run:
    labels = {name: cells.pop(name, "") for name in _LABELS}
    keys = {name: value_of(name, cell, decimal_commas) for name, cell in cells.items()}
    given = {n.removeprefix("measured."): keys.pop(n) for n in cells if n.startswith("measured.")}
    unknown = _unknown_columns(keys)
    try:
        measured = validated(Measured, given, "measured")
    except ScenarioError as error:
        raise ScenarioError(*unknown, *error.problems) from None
    if unknown:
        raise ScenarioError(*unknown)
    name = labels["id"] or f"line {line}"
    return Run(
        name, labels["family"] or as_unicode(path.stem), labels["group"], keys, measured, path, line
    )


def _unknown_columns(keys: dict[str, Any]) -> list[Problem]:
    try:
        validated(schema.Scenario, load(keys).data)
    except ScenarioError as error:
        fix = "remove the column, or move its text to `notes`"
        return [
            problem if problem.meant else problem._replace(fix=fix)
            for problem in error.problems
            if problem.kind == "unknown"
        ]
    return []
