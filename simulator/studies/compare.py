"""A few runs side by side."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import product
from os import PathLike
from typing import TYPE_CHECKING, Any

from simulator.errors import ScenarioError, refuse
from simulator.outcome.outcome import Outcome
from simulator.outcome.summary import summary_of
from simulator.result import Result, Window, _path, _window
from simulator.scenario.read.files import write_text
from simulator.scenario.read.source import SHORTHANDS, Given, Overrides, Source, load
from simulator.scenario.resolve.setup import prepare
from simulator.simulation.jobs import Progress, simulate
from simulator.studies.variants import Row, Vary, check_keys, figures_of, grid_of, leaves, varied
from simulator.studies.workers import Failure
from simulator.views.words import value_words

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from pandas import DataFrame

MAX_RUNS = 24


@dataclass(frozen=True, eq=False)
class Compared:
    """One run of a comparison, with its outcome or the reason why it was refused."""

    name: str
    settings: Row  # of the keys in which the runs differ
    outcome: Outcome | None
    refusal: str = ""


class Comparison:
    """Runs side by side. docs/planning.md describes the table.

    >>> import simulator
    >>> simulator.compare(["classroom-gpipe", "classroom-1f1b"]).table["step_time_s"].tolist()
    [0.033, 0.033]
    """

    def __init__(self, runs: Sequence[Compared]) -> None:
        self._runs = runs

    @cached_property
    def table(self) -> DataFrame:
        """A row for each run: the keys that differ, and its figures or why it has none."""
        from pandas import DataFrame

        return DataFrame(flat_rows(self._runs))

    @cached_property
    def results(self) -> list[Result | None]:
        """Each row's whole result, or None where the run was refused."""
        return [Result(run.outcome) if run.outcome else None for run in self._runs]

    def plot_timeline(self, *, time_s: Window = None) -> list[Axes]:
        """The runs' timelines, stacked on one time axis. `time_s` is a (start, end) to zoom to."""
        from simulator.views.plots.stacked import plot_stacked

        return plot_stacked([run.outcome for run in self._runs if run.outcome], _window(time_s))

    def write_report(self, path: str | PathLike[str]) -> None:
        """One HTML file that needs no network: the table, and the timelines to explore."""
        from simulator.views.html.report import comparison_report

        outcomes = [run.outcome for run in self._runs]
        write_text(_path(path), comparison_report(flat_rows(self._runs), outcomes))

    def __repr__(self) -> str:
        from simulator.views.text.compare import comparison_view
        from simulator.views.text.run import as_text

        return as_text(comparison_view(flat_rows(self._runs)))


def compared(
    scenarios: Given | Sequence[Given],
    vary: Vary | None = None,
    overrides: Overrides = None,
    progress: Progress = lambda doing, done: None,
) -> list[Compared]:
    """Simulate every scenario at every point of the grid.

    If none can run, raise the first refusal.
    """
    several = isinstance(scenarios, Sequence) and not isinstance(scenarios, str | PathLike)
    given: Any = scenarios if several else [scenarios]
    if not 0 < len(given) <= MAX_RUNS:
        raise refuse("", f"{len(given)} scenarios cannot be compared", f"give 1 to {MAX_RUNS}")
    grid = grid_of(vary or {}, MAX_RUNS // len(given), "use sweep")
    points = [dict(zip(grid, values)) for values in product(*grid.values())]
    sources, names = [], []
    for base in [load(scenario, overrides) for scenario in given]:
        check_keys(base, grid)
        for point in points:
            sources.append(varied(base, point))
            own = [str(base.data.get("name", base.name))] * (len(given) > 1 or not grid)
            names.append(", ".join(own + [_named(key, value) for key, value in point.items()]))
    names = [f"{name} ({n + 1})" if names.count(name) > 1 else name for n, name in enumerate(names)]

    runs: list[Compared] = []
    errors: list[ScenarioError] = []
    for name, source, settings in zip(names, sources, _differences(sources)):
        progress(f"simulating run {len(runs) + 1} of {len(names)}", len(runs) / len(names))
        try:
            runs.append(Compared(name, settings, simulate(replace(prepare(source), name=name))))
        except ScenarioError as error:
            errors.append(error)
            refusal = ScenarioError(*(problem._replace(where="") for problem in error.problems))
            runs.append(Compared(name, settings, None, str(refusal)))
    if len(errors) == len(runs):
        raise errors[0]
    return runs


def _named(key: str, value: Any) -> str:
    name = key.rpartition(".")[2]
    return value_words(value) if name == "schedule" else f"{name} {value_words(value)}"


def _differences(sources: Sequence[Source]) -> list[Row]:
    def spelled_out(key: str) -> str:
        short = SHORTHANDS.get(key.rpartition(".")[2])
        return f"{key}.{short}" if short else key

    tables = [{spelled_out(key): value for key, value in leaves(s.data)} for s in sources]
    keys = dict.fromkeys(key for table in tables for key in table if key != "name")
    differing = [key for key in keys if any(t.get(key) != tables[0].get(key) for t in tables)]
    return [{key: _plain(table.get(key)) for key in differing} for table in tables]


def _plain(value: Any) -> Any:
    return value if isinstance(value, str | float | int | list | None) else value_words(value)


def flat_rows(runs: Sequence[Compared]) -> list[Row]:
    """Return a table row for each run, with its figures and its time relative to the best."""
    rows = [
        {"name": run.name, **run.settings}
        | figures_of(
            summary_of(run.outcome, explained=False) if run.outcome else Failure(run.refusal, True)
        )
        for run in runs
    ]
    times_s = [row["step_time_s"] for row in rows if row["status"] == "ok"]
    # One that does not fit is no yardstick, unless none does.
    best_s = min([row["step_time_s"] for row in rows if not row["reason"]] or times_s or [0])
    return [
        row | {"vs_best": row["step_time_s"] / best_s if best_s and row["status"] == "ok" else None}
        for row in rows
    ]


def json_rows(runs: Sequence[Compared]) -> list[Row]:
    """Return a row for each run that holds its whole summary, as `run --json` prints it."""
    return [
        {"name": run.name, **run.settings}
        | {key: row[key] for key in ("status", "reason", "vs_best")}
        | (summary_of(run.outcome) if run.outcome else {})
        for run, row in zip(runs, flat_rows(runs))
    ]
