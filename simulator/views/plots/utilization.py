"""Draws how busy the GPUs and the links are over time."""

from collections.abc import Sequence
from itertools import cycle
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.lines import Line2D
from matplotlib.ticker import PercentFormatter

from simulator.outcome.simulated import SimulatedOutcome
from simulator.units import format_time
from simulator.views.data import phases
from simulator.views.data.series import busiest_links, computing_share
from simulator.views.data.spans import Window, whole_run
from simulator.views.palette import INK, MUTED, OTHER_TIERS, RULE, TIERS
from simulator.views.plots import style
from simulator.views.plots.fonts import legible
from simulator.views.plots.marks import fault_note, mark_faults

_SLOTS = 200
_LEAST_NAMED = 0.012  # of the width: a briefer phase's name would cover the next one's
_COMPUTING = "#d3e8f5"


@legible
def plot_utilization(
    outcome: SimulatedOutcome, ax: Axes | None, time_s: Window | None, ranks: Sequence[int] = ()
) -> Axes:
    """Plot how busy the GPUs and the links are over time."""
    ax = ax or style.new_axes(11, 4)
    window = time_s or whole_run(outcome)
    edges_s = np.linspace(*window, _SLOTS + 1)
    computing, tiers = computing_share(outcome, edges_s, ranks), busiest_links(outcome, edges_s)

    slot = format_time(edges_s[1] - edges_s[0])
    who = "GPUs compute"
    if chosen := set(ranks):
        who = (
            f"The {len(chosen):,} ranks compute" if len(chosen) > 1 else f"Rank {ranks[0]} computes"
        )
    note = f"{who} {computing.mean():.0%} of the time. Means over {slot}."
    if tiers:
        note += " A line is the load on whichever link of a tier is busiest just then."
    style.time_frame(ax, f"{outcome.title}: utilization", note + fault_note(outcome), window)
    area = ax.stairs(computing, edges_s, fill=True, color=_COMPUTING, linewidth=0)
    entries: style.Entries = [(area, "GPUs computing")]
    spare = cycle(OTHER_TIERS)
    for place, (tier, shares) in enumerate(tiers.items()):
        colour = TIERS.get(tier) or next(spare)
        # Tiers in series may carry the same load; a thinner line leaves the one beneath in sight.
        width_pt = max(1.7 - 0.2 * place, 0.8)
        ax.stairs(shares, edges_s, baseline=None, color=colour, linewidth=width_pt)
        if len(tiers) == 1:
            ax.stairs(shares, edges_s, fill=True, color=colour, alpha=0.18, linewidth=0)
        entries.append((Line2D([], [], color=colour), f"{tier} links"))
    ax.set_ylim(0, 1.03)
    if outcome.phases:
        _name_phases(ax, outcome, window)
    ax.yaxis.set_major_formatter(PercentFormatter(1))
    ax.grid(axis="y", color=RULE, linewidth=0.6)
    style.legend(ax, entries + mark_faults(ax, outcome, window))
    return ax


def _name_phases(ax: Axes, outcome: SimulatedOutcome, window: Window) -> None:
    """Part the phases by lines, and name each along its line, so that a brief one has room."""
    ranks = {phases.pool_of(outcome, each.rank): each.rank for each in outcome.classes}
    named: set[str] = set()
    for rank in ranks.values():
        lane = phases.phase_spans(outcome, rank, window)
        for name, box in phases.singly(lane).captions:
            ax.axvline(box.start_s, color=MUTED, linewidth=0.6, linestyle=":")
            if name not in named and box.end_s - box.start_s > _LEAST_NAMED * np.ptp(window):
                named.add(name)
                look: Any = {"rotation": 90, "ha": "left", "va": "center", "color": INK}
                look |= {"textcoords": "offset points", "fontsize": style.SMALL_PT}
                ax.annotate(name, (box.start_s, 0.62), (2, 0), **look)
