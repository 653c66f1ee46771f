"""Several runs' timelines, one above the other on one time axis."""

import textwrap
from collections.abc import Sequence
from statistics import median
from typing import NamedTuple

from matplotlib import pyplot as plt
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.layout_engine import ConstrainedLayoutEngine
from matplotlib.text import Text

from schedules.ops import MAIN
from simulator.errors import printable
from simulator.outcome.outcome import Outcome
from simulator.outcome.simulated import SimulatedOutcome
from simulator.units import format_bytes, format_time
from simulator.views.data.chart import chart_of
from simulator.views.data.spans import Window, whole_run
from simulator.views.palette import FAULT, INK
from simulator.views.plots import style
from simulator.views.plots.fonts import legible
from simulator.views.plots.timeline import plot_timeline
from simulator.views.words import VERDICTS, counted

_WIDTH_IN, _HEADING_IN, _LEGEND_IN = 13.0, 0.85, 0.5
_MAIN_ROW_IN, _SIDE_ROW_IN, _LEAST_IN, _MOST_IN = 0.26, 0.11, 0.6, 4.5
_REFUSED_IN = 0.35
_OUTLIER = 4  # a run this many times the median would squeeze the others into a corner


class Refused(NamedTuple):
    """A run that could not be simulated."""

    name: str
    reason: str


@legible
def plot_stacked(runs: Sequence[Outcome | Refused], time_s: Window | None) -> list[Axes]:
    """Plot the timelines of several runs, one above the other, on a shared time axis.

    A refused run keeps its place, which says why it was refused.
    """
    ends_s = [whole_run(run)[1] for run in runs if isinstance(run, Outcome)]
    usual_s = max(end_s for end_s in ends_s if end_s <= _OUTLIER * median(ends_s))
    window = time_s or (0.0, min(max(ends_s), 1.1 * usual_s))
    heights_in = [_height_in(run, window) for run in runs]
    figure, grid = plt.subplots(
        len(runs),
        squeeze=False,
        sharex=True,
        height_ratios=heights_in,
        figsize=(_WIDTH_IN, sum(heights_in) + _HEADING_IN * len(runs) + _LEGEND_IN),
        layout=ConstrainedLayoutEngine(w_pad=0.1, h_pad=0.08, hspace=0),
        facecolor="white",
    )
    entries: dict[str, Artist] = {}
    for ax, outcome in zip(grid[:, 0], runs):
        if isinstance(outcome, Refused):
            _say_why(ax, outcome)
            continue
        end_s = whole_run(outcome)[1]
        plot_timeline(outcome, ax, (), window)
        ax.tick_params(labelbottom=True)
        if legend := ax.get_legend():
            pairs = zip(legend.get_texts(), legend.legend_handles)
            entries |= {text.get_text(): handle for text, handle in pairs if handle}
            legend.remove()
        if end_s < window[1]:  # a run that has ended is not idle
            ax.axvspan(end_s, window[1], color="white", linewidth=0, zorder=2.6)
            ax.axvline(end_s, color=INK, linewidth=1, zorder=2.7)
        title = ax.get_title("left")
        for text in ax.get_children():  # set_title would undo the heading's padding
            if isinstance(text, Text) and text.get_text() == title:
                cut = "; only its start is shown" * (end_s > window[1] and not time_s)
                text.set_text(f"{title}: {_verdict(outcome)}{cut}")
        ax.set_xlim(*window)
    names = sorted(entries, key=lambda name: name == "idle")
    box = figure.legend(
        [entries[name] for name in names],
        names,
        loc="outside upper left",
        ncols=min(len(names), 8),
        frameon=False,
        fontsize=style.TEXT_PT,
    )
    for text in box.get_texts():
        text.set_parse_math(False)
    return list(grid[:, 0])


def _say_why(ax: Axes, run: Refused) -> None:
    style.heading(ax, f"{run.name}: refused", "")
    ax.set_axis_off()
    lines = textwrap.wrap(printable(run.reason), 150, max_lines=3, placeholder=" …")
    look = {"color": FAULT, "fontsize": style.TEXT_PT, "parse_math": False, "in_layout": False}
    ax.text(0, 1, "\n".join(lines), look, va="top", transform=ax.transAxes)


def _height_in(outcome: Outcome | Refused, window: Window) -> float:
    if isinstance(outcome, Refused):
        return _REFUSED_IN
    rows = [row for job in outcome.jobs for row in chart_of(job, (), window).rows]
    height_in = sum(_MAIN_ROW_IN if row.stream == MAIN else _SIDE_ROW_IN for row in rows)
    return min(max(height_in, _LEAST_IN), _MOST_IN)


def _verdict(outcome: Outcome) -> str:
    if outcome.abort:
        return "aborted"
    if outcome.neighbours:
        return counted(len(outcome.jobs), "job")  # the note has the step of each
    text = f"{format_time(outcome.step_time_s)} a step"
    if (
        isinstance(outcome, SimulatedOutcome)
        and outcome.knows_peak
        and (peak_bytes := sum(outcome.fullest.peak))
    ):
        over = VERDICTS[outcome.memory_verdict].mark
        text += f", peak memory {format_bytes(peak_bytes)}{over}"
    return text
