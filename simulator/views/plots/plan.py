"""Draws a plan's layouts: step time against peak memory."""

from collections.abc import Sequence
from textwrap import fill

from matplotlib.axes import Axes

from simulator.errors import refuse
from simulator.units import format_bytes
from simulator.views.palette import INK, MUTED, ink_on
from simulator.views.plots import style
from simulator.views.plots.fonts import legible
from simulator.views.plots.sweep import COLOURS
from simulator.views.text.compare import Row
from simulator.views.text.plan import layout_words
from simulator.views.words import verdict_words

_MOST_NAMED = 12
_LEGEND_LETTERS = 68  # on a line


@legible
def plot_plan(name: str, rows: Sequence[Row], ax: Axes | None = None) -> Axes:
    """Plot layouts by step time and peak memory, numbered as in the plan's table."""
    if "on_memory_front" not in rows[0]:
        raise refuse("table", "is not a plan's table", "pass what plan returns")
    if "cost_vs_best" in rows[0]:
        raise refuse("table", "holds several plans", "plot a plan that was made without vary")
    ax = ax or style.new_axes(11, 5.6)
    front: list[Row] = []
    for row in sorted(rows, key=lambda row: row["step_time_s"]):
        if not front or row["peak_memory_bytes"] < front[-1]["peak_memory_bytes"]:
            front.append(row)
    sizes, times_s = ([row[key] for row in front] for key in ("peak_memory_bytes", "step_time_s"))
    ax.plot(sizes, times_s, color=MUTED, linewidth=1, drawstyle="steps-pre")
    entries: style.Entries = []
    for n, row in enumerate(rows):
        at, thumb = (row["peak_memory_bytes"], row["step_time_s"]), row["rule_of_thumb"]
        colour = INK if thumb else COLOURS[n % len(COLOURS)]
        above = 3 + 1 / (n + 1)  # where dots crowd, the quicker covers the slower and its number
        (dot,) = ax.plot(*at, "s" if thumb else "o", markersize=11, color=colour, zorder=above)
        ink, size = ink_on(colour), style.SMALL_PT
        ax.text(*at, str(n + 1), ha="center", va="center_baseline", c=ink, size=size, zorder=above)
        if n < _MOST_NAMED or thumb:
            label = f"{n + 1}. {'Rule of thumb: ' * thumb}{layout_words(row)}"
            label += verdict_words(row).mark
            entries.append((dot, label))
    if usable := rows[0]["usable_memory_bytes"]:
        line = ax.axvline(usable, color=MUTED, linestyle="--", linewidth=1)
        entries.append((line, f"usable memory, {format_bytes(usable)}"))
    style.legend(ax, entries)
    for text in legend.get_texts() if (legend := ax.get_legend()) else ():
        text.set_text(fill(text.get_text(), _LEGEND_LETTERS, max_lines=3, break_on_hyphens=False))
    note = "Lower is quicker. The line joins the quickest shown within each amount of memory."
    style.memory_frame(ax, name, note * (len(front) > 1))
    ax.margins(0.08)
    return ax
