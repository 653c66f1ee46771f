"""Predicted against measured step times."""

from itertools import cycle
from typing import Any

import numpy as np
from matplotlib.axes import Axes

from simulator.errors import printable
from simulator.views.palette import IDLE, KINDS, MUTED
from simulator.views.plots import style
from simulator.views.plots.fonts import legible

_BAND = 1.1
_DOTS: dict[str, Any] = {"markersize": 4.5, "markeredgecolor": "black", "markeredgewidth": 0.3}


@legible
def plot_accuracy(report: dict[str, Any]) -> Axes:
    """Plot each run's predicted step time against its measured one, coloured by family."""
    ax = style.new_axes(8.6, 6)
    rows = [row for row in report["runs"] if row["error"] is not None and row["step_time_s"]]
    times_s = [row[key] for row in rows for key in ("step_time_s", "measured_step_time_s")]
    span = np.array([min(times_s, default=1) / 1.5, max(times_s, default=1) * 1.5])
    band = ax.fill_between(span, span / _BAND, span * _BAND, color=IDLE)
    entries: style.Entries = [(band, "within 10%")]
    ax.plot(span, span, color=MUTED, linewidth=0.6)
    looks = zip(cycle(dict.fromkeys(KINDS.values())), cycle("os^DvPX"))  # no pair recurs soon
    for (family, scores), (colour, marker) in zip(report["families"].items(), looks):
        own = [(r["measured_step_time_s"], r["step_time_s"]) for r in rows if r["family"] == family]
        if own:
            (dots,) = ax.plot(*zip(*own), marker, color=colour, **_DOTS)
            entries.append((dots, f"{printable(family)[:30]} ({scores['median_error']:.1%})"))
    ax.set(xscale="log", yscale="log", xlim=span, ylim=span)
    ax.set(xlabel="measured step time, s", ylabel="predicted step time, s")
    if span[1] > 100 * span[0]:  # a narrower span needs its minor ticks' labels
        ax.minorticks_off()
    for axis in (ax.xaxis, ax.yaxis):
        axis.set_major_formatter("{x:g}")
    note = "The legend gives each family's median error."
    style.heading(ax, f"Predicted against measured, {len(rows):,} runs", note)
    style.legend(ax, entries)
    return ax
