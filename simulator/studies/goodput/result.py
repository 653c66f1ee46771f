"""What `simulator.goodput` gives back. pandas and matplotlib load only when they are asked for."""

from __future__ import annotations

from functools import cached_property
from typing import TYPE_CHECKING, Any

from simulator.studies.goodput.study import Study, by_interval, by_size, summary_of
from simulator.views.data.goodput import RunSettings, TrialProgress

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from pandas import DataFrame

_MARKS = {"fits": "", "marginal": " (marginal in memory)", "over": " (does not fit in memory)"}


def settings_of(study: Study) -> RunSettings:
    """Collect the settings of a study that its text and plots show."""
    run, recovery = study.run, study.run.section.recovery
    return RunSettings(
        name=study.name + _MARKS.get(study.step["memory_verdict"], ""),
        gpus=run.job.gpus,
        step_s=run.step_s,
        step_tokens=run.step_tokens,
        work_s=run.work_s,
        interval_s=run.interval_s,
        interval_is_auto=run.asked_interval_s is None,
        policy=recovery.policy,
        detect_s=run.detect_s,
        restart_s=recovery.restart,
        repair_s=recovery.repair,
        spares=run.spares,
        racks=[(rack.used, rack.free) for rack in run.racks],
    )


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

        trials = [
            TrialProgress([*t.curve, (t.duration_s, t.work_s)], t.interruptions.total(), t.goodput)
            for t in self._study.trials
            if t.curve
        ]
        return plot_progress(settings_of(self._study), trials, ax)

    def plot_interval(self, ax: Axes | None = None) -> Axes:
        """Goodput against the checkpoint interval. It runs further trials."""
        from simulator.views.plots.goodput import plot_interval

        return plot_interval(settings_of(self._study), by_interval(self._study.run), ax)

    def plot_size(self, ax: Axes | None = None) -> Axes:
        """Goodput against the number of GPUs. It runs further trials."""
        from simulator.views.plots.goodput import plot_size

        return plot_size(settings_of(self._study), by_size(self._study.run), ax)

    def __repr__(self) -> str:
        from simulator.views.text.goodput import goodput_view
        from simulator.views.text.run import as_text

        return as_text(goodput_view(settings_of(self._study), self.summary()))
