"""What a run, a replay or a trace gives back. pandas and matplotlib load only on demand."""

from __future__ import annotations

import warnings
from collections.abc import Iterable
from functools import cached_property
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any

from simulator.errors import refuse
from simulator.outcome.described import DescribedOutcome
from simulator.outcome.outcome import Outcome
from simulator.outcome.recorded import RecordedOutcome
from simulator.outcome.simulated import SimulatedOutcome
from simulator.outcome.summary import summary_of
from simulator.scenario.read.files import write_text
from simulator.scenario.resolve.pipeline import exported
from simulator.scenario.schema.fields import argument
from simulator.units import seconds, shown

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from pandas import DataFrame

    from simulator.views.trace_writers.selection import Selection

Window = tuple[float, float] | None


class Result:
    """A job's figures, tables and plots. docs/results.md describes them.

    >>> import simulator
    >>> result = simulator.run("classroom-gpipe")
    >>> result.summary()["step_time_s"]
    0.033
    >>> len(result.ranks)
    4
    """

    def __init__(self, outcome: Outcome) -> None:
        self._brief = outcome  # it has every figure, but perhaps not every op

    def summary(self) -> dict[str, Any]:
        """The mapping that `clustersim run --json` prints."""
        return summary_of(self._figures)

    @cached_property
    def ranks(self) -> DataFrame:
        """A row for every rank: its end, where its time goes, and its peak memory."""
        from simulator.outcome.tables import ranks_table

        return ranks_table(self._figures)

    @cached_property
    def links(self) -> DataFrame:
        """A row for each direction of every link: its bytes, by axis, and its utilization."""
        from simulator.outcome.tables import links_table

        return links_table(self._figures)

    @cached_property
    def jobs(self) -> list[Result]:
        """A result for each job on the cluster. This one's own figures are the first job's."""
        return list(map(Result, self._brief.jobs)) if self._brief.neighbours else [self]

    def ops(self, ranks: Iterable[int] | None = None) -> DataFrame:
        """A row for every op of these ranks; by default, of the ranks that were replayed."""
        from simulator.outcome.tables import ops_table

        simulated = [rank.rank for rank in self._outcome.classes]
        return ops_table(self._outcome, self._checked(ranks) or simulated)

    def link_utilization(
        self, links: Iterable[tuple[str, str]] | None = None, *, slots: int = 100
    ) -> DataFrame:
        """Payload over line rate: a row for each slot of time, and a column for each link.

        `links` are (source, target) pairs; by default, the busiest link of each tier.
        """
        from simulator.outcome.tables import utilization_table

        return utilization_table(self._simulated, links, slots)

    @cached_property
    def critical_path(self) -> DataFrame:
        """The ops that set the step's length, in order: rank, stream, times, cause and name."""
        from simulator.outcome.tables import path_table

        return path_table(self._simulated)

    def what_if(self) -> DataFrame:
        """The job replayed with changes that may speed it up, with faster links, and no bubble."""
        import pandas as pd

        from simulator.studies.advice.what_if import what_ifs

        columns = ["change", "step_time_s", "saving", "fits", "kind", "settings"]
        outcome = self._brief if isinstance(self._brief, RecordedOutcome) else self._described
        return pd.DataFrame(what_ifs(outcome), columns=columns)

    def schedule_csv(self) -> str:
        """The pipeline schedule in the CSV form that PyTorch loads as `compute_only`."""
        return exported(self._described.setup.pipeline)

    def plot_timeline(
        self,
        ax: Axes | None = None,
        *,
        ranks: Iterable[int] | None = None,
        time_s: Window = None,
        critical_path: bool = True,
    ) -> Axes:
        """A row for each rank and stream. `time_s` is a (start, end) to zoom to."""
        from simulator.views.plots.timeline import plot_timeline

        chosen, window = self._checked(ranks), _window(time_s)
        return plot_timeline(self._outcome, ax, chosen, window, critical_path)

    def plot_utilization(
        self, ax: Axes | None = None, *, ranks: Iterable[int] | None = None, time_s: Window = None
    ) -> Axes:
        """The share of GPUs (or of `ranks`) computing over time, and each tier's busiest link."""
        from simulator.views.plots.utilization import plot_utilization

        return plot_utilization(self._simulated, ax, _window(time_s), self._checked(ranks))

    def plot_memory(
        self, ax: Axes | None = None, *, rank: int | None = None, time_s: Window = None
    ) -> Axes:
        """Memory over time by category; by default on the rank with the least to spare."""
        from simulator.views.plots.memory import plot_memory

        if not self._simulated.follows_memory:
            raise refuse("", "a recording has no memory over time", "read its peak in summary()")
        chosen = self._checked(None if rank is None else [rank]) or [self._simulated.fullest.rank]
        return plot_memory(self._simulated, ax, chosen[0], _window(time_s))

    def plot_links(self, ax: Axes | None = None, *, time_s: Window = None) -> Axes:
        """The busiest and the mean link of each tier, split by the axes of their traffic."""
        from simulator.views.plots.links import plot_links

        return plot_links(self._simulated, ax, _window(time_s))

    def write_report(self, path: str | PathLike[str]) -> None:
        """One HTML file that needs no network: the verdict, a timeline to explore, and the plots.

        >>> import simulator
        >>> simulator.run("classroom-gpipe").write_report("report.html")  # doctest: +SKIP
        """
        from simulator.views.html.report import run_report
        from simulator.views.plots.pictures import Pictures

        write_text(_path(path), run_report(Pictures(self._simulated)))

    def write_trace(
        self,
        path: str | PathLike[str],
        *,
        ranks: Iterable[int] | None = None,
        time_s: Window = None,
    ) -> None:
        """A trace for Perfetto; by default, of representative ranks.

        >>> import simulator
        >>> simulator.run("classroom-gpipe").write_trace("trace.json")  # doctest: +SKIP
        """
        from simulator.views.trace_writers.perfetto import perfetto_trace

        file, selection = _path(path), self._traced(self._outcome, ranks, time_s)
        write_text(file, perfetto_trace(self._outcome, selection))

    def write_rank_traces(
        self,
        folder: str | PathLike[str],
        *,
        ranks: Iterable[int] | None = None,
        time_s: Window = None,
    ) -> None:
        """The same ops in a file for each rank, as Holistic Trace Analysis reads them.

        >>> import simulator
        >>> simulator.run("classroom-fsdp").write_rank_traces("traces")  # doctest: +SKIP
        """
        from simulator.views.trace_writers.kineto import write_rank_traces

        write_rank_traces(self._traced(self._simulated, ranks, time_s), _path(folder))

    def __repr__(self) -> str:
        from simulator.views.text.run import as_text, summary_view

        return as_text(summary_view(self._figures))

    def _repr_html_(self) -> str:
        from simulator.views.html.notebook import result_html

        return result_html(self._simulated)

    @property
    def _outcome(self) -> Outcome:
        return self._brief.whole

    @property
    def _simulated(self) -> SimulatedOutcome:
        return self._figures.whole

    @property
    def _figures(self) -> SimulatedOutcome:
        if not isinstance(self._brief, SimulatedOutcome):
            cause = "this needs a replay: a profiler trace shows no links, memory or critical path"
            raise refuse("", cause, "describe the job in a scenario, and use simulator.run")
        return self._brief

    @property
    def _described(self) -> DescribedOutcome:
        if not isinstance(self._brief, DescribedOutcome):
            cause = "only a scenario's job has a schedule, or settings to change"
            raise refuse("", cause, "use simulator.run")
        return self._brief

    def _traced(self, outcome: Outcome, ranks: Iterable[int] | None, time_s: Window) -> Selection:
        from simulator.views.trace_writers.selection import select

        selection = select(outcome, self._checked(ranks), _window(time_s))
        if selection.warning:
            warnings.warn(selection.warning, stacklevel=3)
        return selection

    def _checked(self, ranks: Iterable[int] | None) -> list[int]:
        """The places in the outcome of the ranks that the user names."""
        valid = self._brief.rank_numbers
        chosen = [] if ranks is None else list(ranks) if isinstance(ranks, Iterable) else [ranks]
        for rank in chosen:
            if rank not in valid:
                known = f"0 to {valid[-1]}" if valid[-1] < len(valid) else "a rank in `ranks`"
                raise refuse("ranks", f"there is no rank {rank!r}", f"use {known}")
        return [valid.index(int(rank)) for rank in chosen]


def _path(given: str | PathLike[str]) -> Path:
    if (
        not isinstance(given, str | PathLike)
        or "\0" in str(given)
        or not Path(given).absolute().name
    ):
        raise refuse("path", f"{shown(given)} is not a path to write to", "give a name")
    return Path(given) if Path(given).name else Path.cwd()


def _window(time_s: Window) -> Window:
    if time_s is None:
        return None
    given = time_s if isinstance(time_s, tuple | list) else ()
    ends = [argument("time_s", seconds, end) for end in given]
    if len(ends) != 2 or ends[0] >= ends[1]:
        raise refuse("time_s", f"{time_s!r} is not a span of time", "give (start, end) in seconds")
    return ends[0], ends[1]
