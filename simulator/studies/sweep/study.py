"""Runs every point of a grid that is not yet saved."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass
from functools import partial
from itertools import product
from math import ceil
from os import PathLike, cpu_count
from pathlib import Path
from typing import TYPE_CHECKING, Any

from simulator.engine.choice import expecting_runs, no_progress
from simulator.errors import refuse
from simulator.outcome.summary import summary_of
from simulator.scenario.read.source import Given, Overrides, ScenarioData, load
from simulator.simulation.jobs import Progress
from simulator.simulation.sources import prepare_any, simulate_any
from simulator.studies import workers as pools
from simulator.studies.dask_workers import dask_client, finished_on_dask
from simulator.studies.sweep.fingerprint import fingerprint_of
from simulator.studies.sweep.store import opened
from simulator.studies.variants import (
    FIGURES,
    Row,
    Vary,
    check_keys,
    figures_of,
    grid_of,
    standalone,
)
from simulator.version import VERSION

if TYPE_CHECKING:
    from pandas import DataFrame

MAX_POINTS = 100_000


@dataclass(frozen=True)
class Swept:
    """The result of a sweep: the varied keys, and a row for each point."""

    name: str
    keys: list[str]
    rows: list[Row]
    resumed: int  # rows that were already saved
    warning: str | None = None


def simulate_point(scenario: ScenarioData, release: str = VERSION) -> Row:
    """Simulate one point, and return its summary without the explanation. Workers call this."""
    if release != VERSION:  # the point counts as failed, so resuming tries it again
        raise RuntimeError(f"a worker has clustersim {VERSION}, not {release}")
    return summary_of(simulate_any(prepare_any(scenario), briefly=True), explained=False)


def swept(
    scenario: Given,
    vary: Vary,
    overrides: Overrides | None = None,
    out: str | PathLike[str] | None = None,
    workers: int | None = None,
    dask: Any = None,
    progress: Progress = no_progress,
    force: bool = False,
) -> Swept:
    """Simulate every point of a grid, resuming from the file `out` if it holds some.

    With `force`, a file that cannot be resumed is replaced.
    """
    grid = grid_of(vary, MAX_POINTS, "use fewer values, or split it into several sweeps")
    if not grid:
        raise refuse("vary", "names no key", "give one, as in --vary parallel.pp=2,4")
    pools.check_workers(workers)
    if workers and dask is not None:
        raise refuse("workers", "counts local processes, which a Dask sweep has none of", "drop it")
    source = load(scenario, overrides)
    check_keys(source, grid)
    points = [dict(zip(grid, values)) for values in product(*grid.values())]

    with ExitStack() as stack:
        progress("starting", None)
        client = None if dask is None else stack.enter_context(dask_client(dask))
        store = warning = None
        if out is not None:
            store = stack.enter_context(opened(Path(out), points, fingerprint_of(source, grid)))
            if kept := store.set_aside_other_release():
                warning = (
                    f"{out} was written by another release, whose figures may differ. That table"
                    f" is now {kept.name}, and every point was simulated again"
                )
        done = store.saved(force) if store else {}
        resumed = len(done)

        def report() -> None:
            progress(f"{len(done):,} of {len(points):,} points", len(done) / len(points))

        left = _by_cluster([n for n in range(len(points)) if n not in done], points)
        scenarios = (standalone(source.changed(points[n])) for n in left)
        if client is None:
            stack.enter_context(expecting_runs(ceil(len(left) / (workers or cpu_count() or 1))))
            results = pools.finished(simulate_point, scenarios, workers)
        else:
            results = finished_on_dask(partial(simulate_point, release=VERSION), scenarios, client)
        report()
        for index, summary in stack.enter_context(closing(results)):
            done[left[index]] = figures = figures_of(summary) | {"release": VERSION}
            if store:
                store.add(left[index], figures)
            report()
        if store:
            store.finish(done)
    name = str(source.data.get("name", source.name))
    rows = [point | done[n] for n, point in enumerate(points)]
    return Swept(name, list(grid), rows, resumed, warning)


def _by_cluster(numbers: list[int], points: Sequence[Overrides]) -> list[int]:
    """Points on one cluster run together, as a worker keeps its last graph and routes."""
    keys = [key for key in points[0] if key.startswith("cluster")]
    return sorted(numbers, key=lambda n: [str(points[n][key]) for key in keys])


def table_of(swept: Swept) -> DataFrame:
    """Return a sweep's rows as a pandas DataFrame."""
    from pandas import DataFrame

    if swept.warning:
        warnings.warn(swept.warning, stacklevel=3)
    floats = {name: float for name, kind in FIGURES.items() if kind is float}
    table = DataFrame(swept.rows).astype(floats)
    table.attrs["name"] = swept.name
    return table
