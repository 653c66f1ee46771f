"""A run's standard plots as PNG, each drawn once however many files hold it."""

import io
from dataclasses import dataclass
from functools import cached_property

from matplotlib.axes import Axes

from simulator.outcome.simulated import SimulatedOutcome
from simulator.views.plots import style
from simulator.views.plots.links import plot_links
from simulator.views.plots.memory import plot_memory
from simulator.views.plots.timeline import plot_timeline
from simulator.views.plots.utilization import plot_utilization


@dataclass(frozen=True, eq=False)
class Pictures:
    """The standard plots of one run. Each is drawn when it is first asked for."""

    outcome: SimulatedOutcome

    @cached_property
    def timeline(self) -> bytes:
        return png(plot_timeline(self.outcome, None, (), None, critical_path=True))

    @cached_property
    def utilization(self) -> bytes:
        return png(plot_utilization(self.outcome, None, None))

    @cached_property
    def memory(self) -> bytes:
        return png(plot_memory(self.outcome, None, self.outcome.fullest.rank, None))

    @cached_property
    def links(self) -> bytes:
        return png(plot_links(self.outcome, None))


def png(ax: Axes) -> bytes:
    """Return a plot as the bytes of a PNG, and close its figure."""
    file = io.BytesIO()
    style.save(ax, file)
    return file.getvalue()
