"""Draws how much of each tier's links was used, and by which axis's traffic."""

import numpy as np
from matplotlib.axes import Axes
from matplotlib.patches import Patch
from matplotlib.ticker import PercentFormatter

from schedules.ops import AXES
from simulator.engine.inputs import NS
from simulator.errors import printable
from simulator.outcome.links import busiest_of_tiers
from simulator.outcome.simulated import SimulatedOutcome
from simulator.units import format_bytes, format_time
from simulator.views.data.spans import Window
from simulator.views.palette import INK, KINDS, MUTED, RULE
from simulator.views.plots import style
from simulator.views.plots.fonts import legible
from simulator.views.words import AXIS_NAMES, percent

_TIER_PITCH = 2.6  # in bars


@legible
def plot_links(outcome: SimulatedOutcome, ax: Axes | None, time_s: Window | None = None) -> Axes:
    """Plot the utilization of each tier's links, split by parallel axis."""
    network, links = outcome.record.system.network, outcome.links
    start_s, end_s = time_s or (0.0, max(outcome.record.end_ns, 1) / NS)
    kept = links.bytes_between(start_s * NS, end_s * NS) if time_s else links.bytes_by_axis
    carried = kept[links.link_class]
    shares = carried / links.offered_bytes(start_s * NS, end_s * NS)[:, None]
    utilization = shares.sum(axis=1)
    busiest, tiers = busiest_of_tiers(network, utilization), network.tiers
    ax = ax or style.new_axes(11, 1.5 + 0.7 * min(max(len(busiest), 1), 20))
    span = f"from {format_time(start_s)} to" if time_s else "over"
    note = f"Payload over line rate, in one direction, as a mean {span} {format_time(end_s)}."
    note += " A tier's mean is of its links in use."
    if any(period.link_capacity for period in outcome.record.system.conditions.periods):
        note += " A faulty link's rate is what the fault leaves."
    style.heading(ax, f"{outcome.title}: links", note if busiest else "")
    if not busiest:
        text = "No traffic crosses a link of limited bandwidth."
        ax.text(0.5, 0.5, text, ha="center", color=MUTED, transform=ax.transAxes)
        ax.set_axis_off()
        return ax

    places, names = [], []
    for number, (tier, link) in enumerate(busiest.items()):
        used = np.flatnonzero((tiers == tier) & (utilization > 0))
        every = np.count_nonzero(tiers == tier)
        captions = (
            f"{network.link_name(link)}, {format_bytes(carried[link].sum())}",
            f"{len(used):,} of {every:,} links in use",
        )
        for y, name, share, caption in zip(
            (number * _TIER_PITCH + 1, number * _TIER_PITCH),
            ("busiest", "mean"),
            (shares[link], shares[used].mean(axis=0)),
            captions,
        ):
            ax.barh(y, share, 0.85, share.cumsum() - share, color=[KINDS[axis] for axis in AXES])
            ax.annotate(
                printable(f"{percent(share.sum())}  {caption}"),
                (share.sum(), y),
                xytext=(4, 0),
                textcoords="offset points",
                va="center",
                fontsize=style.SMALL_PT,
                color=INK,
                parse_math=False,
            ).set_in_layout(False)
            places.append(y)
            names.append(f"{printable(tier)[:30]}, {name}")
    ax.set_yticks(places, names, parse_math=False)
    ax.set_xlim(0, 1.55 * utilization.max())  # with room for the captions
    ax.set_xticks([tick for tick in ax.get_xticks() if tick <= min(ax.get_xlim()[1], 1)])
    ax.xaxis.set_major_formatter(PercentFormatter(1))
    ax.set_xlabel("share of the link's bandwidth that is used", fontsize=style.TEXT_PT)
    ax.grid(axis="x", color=RULE, linewidth=0.6)
    entries: style.Entries = [
        (Patch(facecolor=KINDS[axis]), AXIS_NAMES.get(axis, axis))
        for axis, column in zip(AXES, shares.T)
        if column.max() > 0.002 * utilization.max()  # or it cannot be seen
    ]
    style.legend(ax, entries)
    return ax
