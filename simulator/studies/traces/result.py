"""The `Result` of a real run."""

from __future__ import annotations

from functools import cached_property
from os import PathLike
from typing import TYPE_CHECKING, Any

from simulator.engine.choice import no_progress
from simulator.measured.traces.run import TracedRun
from simulator.outcome.outcome import Outcome
from simulator.result import Result, _path
from simulator.scenario.read.files import write_text
from simulator.studies.traces.outcome import measured_outcome
from simulator.studies.traces.summary import trace_summary
from simulator.studies.traces.what_if import trace_what_ifs

if TYPE_CHECKING:
    from pandas import DataFrame


class Trace(Result):
    """A measured run. docs/real-runs.md describes it.

    The summary and `ranks` are means over all steps. Ops and timelines show the median step.
    """

    def __init__(self, run: TracedRun) -> None:
        self._run = run

    @cached_property
    def _brief(self) -> Outcome:  # type: ignore[override]
        """The median step. It is built late, as a step too large to draw still has a summary."""
        return measured_outcome(self._run)

    def summary(self) -> dict[str, Any]:
        """The mapping that `clustersim trace --json` prints."""
        return trace_summary(self._run)

    @cached_property
    def ranks(self) -> DataFrame:
        """A row for each traced rank, with its mean step."""
        from pandas import DataFrame

        return DataFrame(self.summary()["ranks"])

    def what_if(self) -> DataFrame:
        """The run replayed without host delays or a late rank, or with faster links or kernels."""
        from pandas import DataFrame

        return DataFrame(trace_what_ifs(self._run, no_progress))

    def write_report(self, path: str | PathLike[str]) -> None:
        """One HTML file that needs no network: the tables, and the timeline to explore."""
        from simulator.views.html.report import measured_report
        from simulator.views.text.measured import trace_page

        write_text(_path(path), measured_report(trace_page(self.summary()), [self._outcome]))

    def __repr__(self) -> str:
        from simulator.views.text.measured import page_view, trace_page
        from simulator.views.text.run import as_text

        return as_text(page_view(trace_page(self.summary())))

    def _repr_html_(self) -> str:
        from simulator.views.html.notebook import text_and_timelines

        return text_and_timelines(repr(self), [self._outcome])
