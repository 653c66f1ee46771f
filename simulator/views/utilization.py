"""Draws how busy the GPUs and the links are over time."""

from itertools import cycle

import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.ticker import PercentFormatter

from simulator.outcome.outcome import Outcome
from simulator.scenario.units import format_time
from simulator.views import style
from simulator.views.palette import LINES, RULE
from simulator.views.series import busiest_links, computing_share
from simulator.views.spans import Window, whole_run

_SLOTS = 200
_COMPUTING = "#c4e0f2"
_DASHES = ("-", "-", (0, (4, 1.5)), (0, (1, 1)))  # tiers in series often carry the same load


def plot_utilization(outcome: Outcome, ax: Axes | None, time_s: Window | None) -> Axes:
    ax = ax or style.new_axes(11, 4)
    window = time_s or whole_run(outcome)
    edges_s = np.linspace(*window, _SLOTS + 1)
    computing, tiers = computing_share(outcome, edges_s), busiest_links(outcome, edges_s)

    slot = format_time(edges_s[1] - edges_s[0])
    note = f"GPUs compute {computing.mean():.0%} of the time. Each point is a mean over {slot}."
    if tiers:
        note += " A line is the busiest link of a tier at each moment, as a share of its line rate."
    style.dress(ax, f"{outcome.name}: utilization", note, window)
    area = ax.stairs(computing, edges_s, fill=True, color=_COMPUTING, linewidth=0)
    entries: list[tuple[Artist, str]] = [(area, "GPUs computing")]
    for (tier, shares), colour, dashes in zip(tiers.items(), cycle(LINES), cycle(_DASHES)):
        (line,) = ax.step(
            edges_s, [*shares, shares[-1]], where="post", color=colour, linestyle=dashes, lw=1.2
        )
        entries.append((line, f"{tier} links"))
    ax.set_ylim(0, 1.03)
    ax.yaxis.set_major_formatter(PercentFormatter(1))
    ax.grid(axis="y", color=RULE, linewidth=0.6)
    style.legend(ax, entries)
    return ax
