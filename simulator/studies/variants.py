"""What compare, sweep and plan share: a scenario's variants, and a run as a flat row."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import islice
from math import prod
from pathlib import Path
from typing import Any

import numpy as np

from schedules.ops import AXES, Memory
from schedules.pipelines.registry import SCHEDULES
from simulator.errors import ScenarioError, printable, refuse
from simulator.outcome.breakdown import CATEGORIES
from simulator.outcome.phases import PHASE_NAMES
from simulator.scenario.huggingface.presets import presets
from simulator.scenario.read import yaml_text
from simulator.scenario.read.files import as_unicode
from simulator.scenario.read.source import SHORTHANDS, ScenarioData, Source, load
from simulator.scenario.schema import sections as schema
from simulator.scenario.schema.fields import validated
from simulator.studies.workers import Failure
from simulator.units import shown
from simulator.views.words import memory_needs

Vary = Mapping[str, Iterable[Any]]
Grid = dict[str, list[Any]]
Row = dict[str, Any]

_FILE_KEYS = (
    "model.preset",
    "cluster.graph",
    "recording",
    "calibration.file",
    "parallel.schedule",
    "batch.documents",
    "documents.lengths",
    "post_training.responses",
    "responses.lengths",
    "post_training.teacher",
    "teacher.preset",
)
_SCALARS: Mapping[str, type] = {
    "fits": bool,
    **dict.fromkeys(("step_time_s", "tokens_per_s", "mfu", "hfu", "bubble_fraction"), float),
    **dict.fromkeys(("peak_memory_bytes", "usable_memory_bytes"), int),
    **dict.fromkeys(("gpus", "simulated_ranks", "parameters"), int),
}
# No name has a dot, so a row's dotted columns are exactly its scenario keys.
FIRST_FIGURES: Mapping[str, type] = {
    "status": str,
    "reason": str,
    **_SCALARS,
    **{f"breakdown_{category}_s": float for category in CATEGORIES},
    **{f"sent_{axis}_bytes": float for axis in AXES},
    **{f"memory_{category}_bytes": int for category in Memory._fields},
    "warnings": str,
}
_LATER: Mapping[str, type] = {
    "reserved_memory_bytes": int,
    "memory_verdict": str,
    "step_time_range_s": tuple,
    "evidence": str,
}
_PHASES = {**{f"phase_{name}_s": float for name in PHASE_NAMES}, "tail_s": float}
# A table that an earlier release stored lacks the later ones.
FIGURES = {**FIRST_FIGURES, **_LATER, **_PHASES}


def figures_of(summary: Mapping[str, Any] | Failure) -> Row:
    """Flatten a summary, or the failure that took its place, into the columns of FIGURES."""
    if isinstance(summary, Failure):
        status = "invalid" if summary.refused else "failed"
        return dict.fromkeys(FIGURES) | {"status": status, "reason": _one_line(summary.reason)}
    reason = None
    if summary["abort"]:
        reason = _one_line(summary["abort"]["reason"])
    elif summary["fits"] is False:
        is_marginal = summary["memory_verdict"] == "marginal"
        verdict = "marginal, and probably does not fit" if is_marginal else "does not fit"
        reason = f"{verdict}: {memory_needs(summary)}"
    row = {
        "status": summary["status"],
        "reason": reason,
        **{name: summary[name] for name in (*_SCALARS, *_LATER)},
        **{f"breakdown_{name}_s": x for name, x in summary["breakdown_s"].items()},
        **{f"sent_{name}_bytes": x for name, x in summary["sent_bytes"].items()},
        **{f"memory_{name}_bytes": x for name, x in summary["memory_bytes"].items()},
        **{f"phase_{name}_s": x for name, x in summary.get("phases_s", {}).items()},
        "tail_s": summary.get("tail_s"),
        "warnings": _one_line("\n".join(summary["warnings"])) or None,
    }
    return {
        name: None if row.get(name) is None else kind(row[name]) for name, kind in FIGURES.items()
    }


def named_rows(table: Any, maker: str) -> tuple[str, list[Row]]:
    """Return the title and the rows of a table that a user passes in, with None for empty cells."""
    from pandas import DataFrame

    if not isinstance(table, DataFrame) or table.empty or set(FIRST_FIGURES) - set(table.columns):
        cause = f"is not a {maker}'s table, or has no rows"
        raise refuse("table", cause, f"pass what {maker} returns, with all its columns")
    rows: Any = table.astype(object).where(table.notna(), None).to_dict("records")
    return table.attrs.get("name", maker), rows


def _one_line(text: str) -> str:
    lines = (line.strip().removeprefix("override: ") for line in text.splitlines())
    return printable("; ".join(lines).replace(":; ", ": "))


def parse_vary(arguments: Iterable[str]) -> Grid:
    """Parse `KEY=A,B` arguments into a grid. Values are read as YAML.

    >>> parse_vary(["parallel.pp=2,4", "parallel.layer_split=even,[3,1]"])
    {'parallel.pp': [2, 4], 'parallel.layer_split': ['even', [3, 1]]}
    """
    grid: Grid = {}
    for argument in arguments:
        key, equals, text = as_unicode(argument).partition("=")
        if not equals or not key.strip():
            raise refuse("--vary", f"{shown(argument)} is not KEY=A,B", "write parallel.pp=2,4")
        if key in grid:
            raise refuse(key, "is varied twice", "give all its values in one --vary")
        grid[key] = yaml_text.parse(f"[{text}]", f"--vary {key}")[0]
    return grid


def grid_of(vary: Vary, most: int, advice: str) -> Grid:
    """Check the values of each varied key, and refuse a grid of more than `most` points."""
    if not isinstance(vary, Mapping):
        raise refuse("vary", "should map keys to their values", 'write {"parallel.pp": [2, 4]}')
    grid: Grid = {}
    for name, given in vary.items():
        key = str(name).strip().lower()
        if key in grid:
            raise refuse(key, "is varied twice", "give all its values at once")
        alone = isinstance(given, str | Mapping) or not isinstance(given, Iterable)
        values = [given] if alone else list(islice(given, most + 1))
        values = [v.tolist() if isinstance(v, np.generic | np.ndarray) else v for v in values]
        if not values:
            raise refuse(key, "has no values to vary over", "give at least one")
        every = key.endswith("parallel.schedule") and values == ["all"]
        grid[key] = list(SCHEDULES) if every else values
    if prod(map(len, grid.values())) > most:
        raise refuse("vary", f"the grid is over the limit of {most:,} points", advice)
    return grid


def check_keys(source: Source, grid: Grid) -> None:
    """Refuse what would spoil every point: an unknown key, or a bad value that is not varied."""
    first = source.changed({key: values[0] for key, values in grid.items()})
    try:
        validated(schema.Scenario, first.data)
    except ScenarioError as error:
        lasting = [
            first.locate(problem)
            for problem in error.problems
            if problem.kind == "unknown"
            or not any(f"{problem.key}.".startswith(f"{key}.") for key in grid)
        ]
        if lasting:
            raise ScenarioError(*lasting) from None


def standalone(source: Source) -> ScenarioData:
    """Return the scenario's data, with paths that are valid from any folder."""
    data = load(source.data).data
    for key, path in named_files(source).items():
        *parents, name = key.split(".")
        table: Any = data
        for parent in parents:
            table = table[int(parent) if isinstance(table, list) else parent]
        table[name] = str(path)
    return data


def named_files(source: Source) -> dict[str, Path]:
    """Return the files that the scenario names, by the key that names each."""
    found = {}
    for key, value in leaves(source.data):
        full = f"{key}.{SHORTHANDS[last]}" if (last := key.split(".")[-1]) in SHORTHANDS else key
        if not full.endswith(_FILE_KEYS) or not isinstance(value, str | os.PathLike):
            continue
        if value not in (*SCHEDULES, *presets()) and os.path.exists(
            path := source.file(key, value)
        ):
            found[key] = path.resolve()
    return found


def leaves(data: Any, key: str = "") -> Iterator[tuple[str, Any]]:
    """List every value with its dotted key. A list is one value, unless it holds tables."""
    if isinstance(data, Mapping):
        items: Sequence[Any] = list(data.items())
    elif isinstance(data, list) and any(isinstance(item, Mapping) for item in data):
        items = list(enumerate(data))
    else:
        yield key, data
        return
    for name, value in items:
        yield from leaves(value, f"{key}.{name}" if key else str(name))
