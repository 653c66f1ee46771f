"""Draws a job's pipeline schedules: step time against peak memory."""

from collections import defaultdict

from matplotlib.axes import Axes
from matplotlib.ticker import LogLocator, NullFormatter

from schedules.pipelines.registry import SCHEDULES
from simulator.simulation.auto.front import Front
from simulator.views.palette import INK
from simulator.views.plots import style
from simulator.views.plots.fonts import legible
from simulator.views.plots.sweep import COLOURS

_NEAR = 0.035  # labels of points that are closer than this share of the plot's height are joined


@legible
def plot_schedules(front: Front, ax: Axes | None = None) -> Axes:
    """Named schedules are points, and what `auto` finds within each limit is a line."""
    ax = ax or style.new_axes(9, 5.2)
    most_bytes = max(each.peak_bytes for each in (*front.named, *front.searched))
    sizes = [*(each.peak_bytes for each in front.searched), most_bytes]
    times_s = [each.step_time_s for each in (*front.searched, front.searched[-1])]
    (line,) = ax.plot(sizes, times_s, color=COLOURS[0], drawstyle="steps-post", linewidth=2)
    points = [(each.peak_bytes, each.step_time_s) for each in front.named]
    (dots,) = ax.plot(*zip(*points), "o", color=INK, markersize=5)
    _label(ax, front)

    ax.set_yscale("log")
    style.memory_frame(ax, front.name, "Lower is quicker, and further left needs less memory.")
    names = ["schedule: auto", "named schedules"]
    ax.legend([line, dots], names, edgecolor="white", framealpha=1, fontsize=style.TEXT_PT)
    ax.margins(y=0.09)
    ax.yaxis.set_major_locator(LogLocator(subs=(1, 1.25, 1.5, 2, 2.5, 3, 4, 5, 6, 8)))
    ax.yaxis.set_minor_formatter(NullFormatter())
    ax.tick_params(axis="y", which="minor", length=0)
    ax.set_xlim(0.9 * min(sizes) - 0.02 * most_bytes, 1.15 * most_bytes or 1)
    return ax


def _label(ax: Axes, front: Front) -> None:
    """Points that coincide share a label, in the order of their times."""
    slowest_s = max(each.step_time_s for each in front.named)
    quickest_s = min(each.step_time_s for each in front.searched)
    apart = (slowest_s / quickest_s) ** _NEAR
    groups: dict[tuple[int, float], list[str]] = defaultdict(list)
    for each in sorted(front.named, key=lambda each: each.step_time_s):
        pipeline, size = each.setup.pipeline, each.peak_bytes
        near = (
            at
            for at in groups
            if abs(at[0] - size) <= 0.02 * size and each.step_time_s <= apart * at[1]
        )
        has_more = pipeline.chunks > SCHEDULES[pipeline.name].chunks
        name = f"{pipeline.name} ({pipeline.chunks} chunks)" if has_more else pipeline.name
        groups[next(near, (size, each.step_time_s))].append(name)
    for (size, time_s), names in groups.items():
        is_best = all(s.step_time_s >= time_s for s in front.searched if s.peak_bytes <= size)
        ax.annotate(
            ", ".join(names),
            (size, time_s),
            (0, -13) if is_best else (5, 4),  # there is nothing under the line
            textcoords="offset points",
            ha="right" if is_best and time_s > quickest_s else "left",
            fontsize=style.SMALL_PT,
            color=INK,
        )
