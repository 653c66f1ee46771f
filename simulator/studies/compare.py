"""A few runs side by side."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import product
from os import PathLike
from typing import TYPE_CHECKING, Any

from schedules.build.batches import step_tokens
from simulator.engine.choice import expect_runs, no_progress
from simulator.errors import ScenarioError, refuse
from simulator.outcome.described import DescribedOutcome
from simulator.outcome.summary import summary_of
from simulator.outcome.trust.estimate import Trust
from simulator.outcome.trust.ranking import too_close
from simulator.result import Result, Window, _path, _window
from simulator.scenario.read.files import write_text
from simulator.scenario.read.source import SHORTHANDS, Given, Overrides, Source, load
from simulator.scenario.resolve.setup import Setup
from simulator.simulation.jobs import Progress
from simulator.simulation.sources import AnyOutcome, AnySetup, prepare_any, simulate_any
from simulator.studies.parts import bill_of
from simulator.studies.variants import Row, Vary, check_keys, figures_of, grid_of, leaves
from simulator.studies.workers import Failure
from simulator.views.words import is_order, placement_of, value_words

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from pandas import DataFrame

MAX_RUNS = 24
_OF_THE_CLUSTER = ("switches", "cables", "power_w", "network_power_w", "cost")


@dataclass(frozen=True, eq=False)
class Compared:
    """One run of a comparison, with its outcome or the reason why it was refused."""

    name: str
    differing: Overrides  # of the keys in which the runs differ
    outcome: AnyOutcome | None
    refusal: str = ""
    first_job: str = ""  # its own name, since the outcome bears the run's

    @cached_property
    def shared(self) -> AnyOutcome | None:
        """The outcome with each job under its own name, if several share the cluster."""
        if not (isinstance(self.outcome, DescribedOutcome) and self.outcome.neighbours):
            return None
        return replace(self.outcome, name=self.first_job, run_name=self.name)

    @property
    def jobs(self) -> list[AnyOutcome]:
        """Every job's outcome, under a name that tells it from those of other runs."""
        if self.shared:
            return [replace(job, name=f"{self.name}: {job.name}") for job in self.shared.jobs]
        return [self.outcome] if self.outcome else []

    @cached_property
    def bill(self) -> Row:
        """The parts, power and cost of its cluster, if the runs differ in theirs."""
        if not (self.outcome and any(key.startswith("cluster") for key in self.differing)):
            return {}
        bill = bill_of(self.outcome.setup.hardware, self.outcome.record.system.network)
        return {key: bill[key] for key in _OF_THE_CLUSTER if key in bill}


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
        """The runs' timelines, stacked on one time axis. `time_s` is a (start, end) to zoom to.

        It returns an Axes for each run that ran. In a refused run's place, the figure says why.
        """
        from simulator.views.plots.stacked import Refused, plot_stacked

        runs = [
            run.shared or run.outcome or Refused(run.name, row["reason"])
            for run, row in zip(self._runs, flat_rows(self._runs))
        ]
        axes = plot_stacked(runs, _window(time_s))
        return [ax for ax, run in zip(axes, self._runs) if run.outcome]

    def write_report(self, path: str | PathLike[str]) -> None:
        """One HTML file that needs no network: the table, and the timelines to explore."""
        from simulator.views.html.report import comparison_report

        outcomes = [run.outcome for run in self._runs]
        jobs = [job for run in self._runs for job in run.jobs]
        write_text(_path(path), comparison_report(flat_rows(self._runs), outcomes, jobs))

    def __repr__(self) -> str:
        from simulator.views.text.compare import comparison_view
        from simulator.views.text.run import as_text

        return as_text(comparison_view(flat_rows(self._runs)))

    def _repr_html_(self) -> str:
        from simulator.views.html.notebook import text_and_timelines

        return text_and_timelines(repr(self), [job for run in self._runs for job in run.jobs])


def compared(
    scenarios: Given | Sequence[Given],
    vary: Vary | None = None,
    overrides: Overrides | None = None,
    progress: Progress = no_progress,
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
            sources.append(base.changed(point))
            own = [str(base.data.get("name", base.name))] * (len(given) > 1 or not grid)
            names.append(", ".join(own + [_named(key, value) for key, value in point.items()]))
    names = [f"{name} ({n + 1})" if names.count(name) > 1 else name for n, name in enumerate(names)]

    runs: list[Compared] = []
    errors: list[ScenarioError] = []
    for name, source, differing in zip(names, sources, _differences(sources)):
        progress(f"simulating run {len(runs) + 1} of {len(names)}", len(runs) / len(names))
        expect_runs(len(names) - len(runs))
        try:
            setup = prepare_any(source)
            outcome = simulate_any(replace(setup, name=name))
            runs.append(Compared(name, differing, outcome, first_job=setup.name))
        except ScenarioError as error:
            errors.append(error)
            refusal = ScenarioError(*(problem._replace(where="") for problem in error.problems))
            runs.append(Compared(name, differing, None, str(refusal)))
    if len(errors) == len(runs):
        raise errors[0]
    return runs


def _named(key: str, value: Any) -> str:
    """Name a run by a key's last word, unless that would pass for the trainer's setting.

    >>> _named("parallel.tp", 2), _named("post_training.generation.gpus", 0)
    ('tp 2', 'gen gpus 0')
    """
    if is_order(key, value):
        return "own order"
    name = "gen " * (".generation." in key) + key.rpartition(".")[2]
    return value_words(value) if name == "schedule" else f"{name} {value_words(value)}"


def _differences(sources: Sequence[Source]) -> list[Overrides]:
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
    """Return a table row for each run, with its figures and its time a token over the best's."""
    rows = [
        {"name": run.name, **run.differing}
        | figures_of(
            summary_of(run.outcome, explained=False) if run.outcome else Failure(run.refusal, True)
        )
        for run in runs
    ]
    ran = {n: run.outcome for n, run in enumerate(runs) if run.outcome and not run.outcome.abort}
    times_s = dict(zip(ran, _times_for_equal_work(list(ran.values()))))
    # One that does not fit is no yardstick, unless none does.
    rivals = [n for n in ran if not rows[n]["reason"]] or list(ran)
    best = min(rivals, key=times_s.__getitem__, default=None)
    for n, row in enumerate(rows):
        row |= {"vs_best": None, "too_close_to_call": False}
        if best is not None and n in ran and times_s[best]:
            row["vs_best"] = times_s[n] / times_s[best]
            if n != best and n in rivals and (a := _trust(ran[n])) and (b := _trust(ran[best])):
                row["too_close_to_call"] = too_close(a.traits, b.traits, row["vs_best"])
    if any(placements := [_placement(run.outcome) for run in runs]):
        rows = [row | {"generates_on": each} for row, each in zip(rows, placements)]
    if any(run.shared for run in runs):
        rows = [row | {"jobs": _job_rows(run)} for row, run in zip(rows, runs)]
    return [row | bill for row, bill in zip(rows, _bills(runs))]


def _job_rows(run: Compared) -> list[Row]:
    jobs = run.shared.jobs if run.shared else []
    return [{"name": job.name} | figures_of(summary_of(job, explained=False)) for job in jobs]


def _placement(outcome: AnyOutcome | None) -> str | None:
    return (isinstance(outcome, DescribedOutcome) and placement_of(outcome.setup.job)) or None


def _bills(runs: Sequence[Compared]) -> list[Row]:
    """Return each run's bill, with a None for what only others have."""
    keys = [key for key in _OF_THE_CLUSTER if any(key in run.bill for run in runs)]
    return [{key: run.bill.get(key) for key in keys} for run in runs]


def _trust(outcome: AnyOutcome) -> Trust | None:
    return outcome.trust if isinstance(outcome, DescribedOutcome) else None


def _work(setup: AnySetup) -> tuple[int, int, int]:
    """A step's tokens, its sequences and its GPUs. What is not known is 0."""
    if isinstance(setup, Setup):
        return step_tokens(setup.job), setup.job.global_batch, len(setup.gpus)
    return setup.step_tokens, 0, len(setup.gpus)


def _times_for_equal_work(outcomes: Sequence[AnyOutcome]) -> list[float]:
    """Step times, scaled to the largest batch, by the first measure of work that all have."""
    work = next(filter(all, zip(*(_work(outcome.setup) for outcome in outcomes))), ())
    return [outcome.step_time_s * (max(work) / each) for outcome, each in zip(outcomes, work)]


def json_rows(runs: Sequence[Compared]) -> list[Row]:
    """Return a row for each run that holds its whole summary, as `run --json` prints it."""
    return [
        {"name": run.name, **run.differing}
        | {key: row[key] for key in ("status", "reason", "vs_best", "too_close_to_call")}
        | bill
        | (summary_of(run.outcome) if run.outcome else {})
        for run, row, bill in zip(runs, flat_rows(runs), _bills(runs))
    ]
