"""What `simulator.goodput` gives back. pandas and matplotlib load only when they are asked for."""

from __future__ import annotations

from functools import cached_property
from typing import TYPE_CHECKING, Any

from simulator.studies.goodput.study import Study, by_interval, by_size, summary_of

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from pandas import DataFrame


class Goodput:
    """A whole run under failures, over many trials. docs/failures.md describes it."""

    def __init__(self, study: Study) -> None:
        self._study = study

    def summary(self) -> dict[str, Any]:
        """The mapping that `clustersim goodput --json` prints."""
        return summary_of(self._study)

    @cached_property
    def trials(self) -> DataFrame:
        """A row for each trial: its goodput, duration, interruptions and lost time by cause."""
        from pandas import DataFrame

        return DataFrame(
            {
                "goodput": trial.goodput,
                "duration_s": trial.duration_s,
                "interruptions": trial.interruptions.total(),
                **{f"lost_{cause}_s": time_s for cause, time_s in trial.lost_s.items()},
            }
            for trial in self._study.trials
        ).rename_axis("trial")

    def plot_progress(self, ax: Axes | None = None) -> Axes:
        """Training kept against wall time, in the first few trials."""
        from simulator.views.plots.goodput import plot_progress

        return plot_progress(self._study, ax)

    def plot_interval(self, ax: Axes | None = None) -> Axes:
        """Goodput against the checkpoint interval. It runs further trials."""
        from simulator.views.plots.goodput import plot_interval

        return plot_interval(self._study, by_interval(self._study.campaign), ax)

    def plot_size(self, ax: Axes | None = None) -> Axes:
        """Goodput against the number of GPUs. It runs further trials."""
        from simulator.views.plots.goodput import plot_size

        return plot_size(self._study, by_size(self._study.campaign), ax)

    def __repr__(self) -> str:
        from simulator.views.text.goodput import goodput_view
        from simulator.views.text.run import as_text

        return as_text(goodput_view(self._study.campaign, self.summary()))
