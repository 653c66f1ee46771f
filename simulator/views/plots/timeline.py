"""Draws a chart of ranks and streams."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from itertools import pairwise
from typing import Any

import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection, PolyCollection
from matplotlib.colors import to_rgba
from matplotlib.lines import Line2D
from matplotlib.patches import Patch, Rectangle
from matplotlib.patheffects import withStroke

from schedules.ops import MAIN
from simulator.errors import printable
from simulator.outcome.outcome import Outcome
from simulator.views.data.chart import NUMBERS, PALER, Chart, chart_of, chart_of_jobs
from simulator.views.data.detail import end_windows
from simulator.views.data.path import path_lines
from simulator.views.data.phases import LANE
from simulator.views.data.spans import Window, stuck_since_s
from simulator.views.palette import FAULT, IDLE, INK, KINDS, MUTED, RULE, colour_of
from simulator.views.plots import style
from simulator.views.plots.captions import LEAST_PT, draw_captions
from simulator.views.plots.fonts import legible
from simulator.views.plots.marks import fault_note, mark_faults
from simulator.views.words import kind_label, time_note
from topologies.network import Floats

_WIDTH_IN, _PLOT_WIDTH_IN, _MARGINS_IN = 13.0, 10.5, 0.95
_ROW_IN, _LEAST_PLOT_IN, _MOST_PLOT_IN = 0.42, 1.5, 9.0  # of a computing row, and of all rows
_SIDE_HEIGHT, _ROW_GAP, _RANK_GAP = 0.42, 0.04, 0.24  # in heights of a computing row
_LANE_HEIGHT = 0.6  # the same, for the row that names phases
_LANE_GAP = 0.4  # above it, for the names that their phases have no room for
_END_ROW_IN, _END_HEADING_IN = 0.3, 1.0
_PATH_LEVEL, _PATH_PIXELS = 0.84, 4  # how far down a row it runs; its shortest detour
_PARTED_PIXELS = 8  # narrower bars would be lost under a line between them
_LEGEND_LINE_IN = 0.21


@legible
def plot_timeline(
    outcome: Outcome,
    ax: Axes | None,
    ranks: Sequence[int],
    time_s: Window | None,
    critical_path: bool = False,
) -> Axes:
    """Plot what each chosen rank's streams do over time.

    If a whole run's passes are pooled, a figure of its own also zooms in on the fill and the drain.
    """
    pixels = (style.width_in(ax) if ax else _PLOT_WIDTH_IN) * style.DPI
    if outcome.neighbours and not ranks:
        chart, title = chart_of_jobs(outcome, time_s, pixels), outcome.title
    else:
        chart, title = chart_of(outcome, ranks, time_s, pixels), outcome.name
    depth, ends = _depth(chart), []
    if ax is None:
        most_in = max(_MOST_PLOT_IN, depth * _ROW_IN / 2)
        least_in = max(_LEAST_PLOT_IN, _LEGEND_LINE_IN * len(_legend(chart)))
        plot_in = min(max(depth * _ROW_IN, least_in), most_in, 100)
        if not time_s and (ends := end_windows(outcome, chart)):
            ax = _with_ends(outcome, chart, ends, 0.8 * plot_in, critical_path)
        else:
            ax = style.new_axes(_WIDTH_IN, plot_in + _MARGINS_IN)
    style.time_frame(ax, title, " ".join(chart.notes) + fault_note(outcome), chart.window)
    if chart.pooled and not time_s:
        ax.set_xlabel(time_note(outcome), color=INK, fontsize=11, labelpad=6)
    entries = _draw_chart(ax, outcome, chart, pixels, critical_path and not ends)
    style.legend(ax, [*_legend(chart), *entries, *[_path_entry()] * (critical_path and bool(ends))])
    return ax


def _with_ends(
    outcome: Outcome, chart: Chart, ends: list[Window], plot_in: float, critical_path: bool
) -> Axes:
    """Make a figure with a zoom on each end of the run, and return the empty axes above them."""
    ranks = [row.rank for row in chart.rows if row.stream == MAIN]
    ends_in = min(max(_END_ROW_IN * len(ranks), 0.9), 3.2)
    height_in = plot_in + ends_in + _MARGINS_IN + _END_HEADING_IN
    ax, *zooms = style.axes_over_two(_WIDTH_IN, height_in, (plot_in, ends_in))
    pixels = _PLOT_WIDTH_IN * style.DPI / 2
    for zoom, window, what in zip(zooms, ends, ("start: the pipeline fills", "end: it drains")):
        part = chart_of(outcome, ranks, window, pixels, pools=False)
        rows = [row for row in part.rows if row.stream == MAIN]
        part = replace(part, rows=[replace(x, drawing=x.drawing._replace(pairs=())) for x in rows])
        note = "Each bar is one pass. Pale grey is idle time: the bubble."
        if zoom is zooms[1]:
            note = " ".join(each for each in part.notes if each in (NUMBERS, PALER))
        style.time_frame(zoom, f"Zoom on the {what}", note, window, style.TEXT_PT)
        _draw_chart(zoom, outcome, part, pixels, critical_path)
        style.mark_zoom(ax, zoom, window)
    zooms[1].set_yticks([])
    return ax


def _draw_chart(
    ax: Axes, outcome: Outcome, chart: Chart, pixels: float, critical_path: bool
) -> style.Entries:
    """Draw the chart's rows, and return the legend's entries for the marks on them."""
    (tops, heights), depth = _places(chart), _depth(chart)
    ax.set_ylim(depth, 0)
    pixel_s = (chart.window[1] - chart.window[0]) / pixels
    _draw_bars(ax, chart, tops, heights, pixel_s)
    for row, top, height in zip(chart.rows, tops, heights):
        draw_captions(ax, row, top, height, pixel_s)
    _name_rows(ax, chart, tops, heights, depth)
    stuck = _draw_stuck(ax, outcome, chart, tops)
    path = _draw_path(ax, outcome, chart, tops, heights, pixel_s) if critical_path else []
    return [*stuck, *path, *mark_faults(ax, outcome, chart.window)]


def _draw_path(
    ax: Axes, outcome: Outcome, chart: Chart, tops: Floats, heights: Floats, pixel_s: float
) -> style.Entries:
    """A line under the captions of the ops on it, which steps from row to row."""
    levels = tops + np.where(heights == 1, _PATH_LEVEL, heights)
    along: list[Any] = []
    across: list[Any] = []
    for number, job in enumerate(outcome.jobs):
        path = path_lines(job, chart, number, _PATH_PIXELS * pixel_s)
        along += [
            [(line.start_s, levels[line.row]), (line.end_s, levels[line.row])] for line in path
        ]
        across += [
            [(a.end_s, levels[a.row]), (b.start_s, levels[b.row])]
            for a, b in pairwise(path)
            if a.end_s == b.start_s
        ]
    if not along:
        return []
    halo = [withStroke(linewidth=2.5, foreground="white")]
    look: Any
    for lines, look in (
        (across, {"linewidths": 0.6}),
        (along, {"linewidths": 1.4, "path_effects": halo, "gid": "critical path"}),
    ):
        ax.add_collection(LineCollection(lines, colors=INK, zorder=2.55, **look), autolim=False)
    return [_path_entry()]


def _path_entry() -> tuple[Artist, str]:
    return Line2D([], [], color=INK, linewidth=1.4), "critical path"


def _draw_stuck(ax: Axes, outcome: Outcome, chart: Chart, tops: Floats) -> style.Entries:
    """Hatch each rank from its last work to the abort, which shows the stall spreading."""
    entries: dict[str, Artist] = {}
    for row, top in zip(chart.rows, tops):
        since_s = stuck_since_s(outcome.jobs[row.job], row.rank) if row.stream == MAIN else None
        if since_s is not None and since_s < chart.window[1]:
            dead = outcome.jobs[row.job].figures(row.rank).died_ns is not None
            box = Rectangle((since_s, top), chart.window[1] - since_s, 1, linewidth=0, zorder=2.2)
            box.set(facecolor=FAULT if dead else "white", edgecolor=FAULT, hatch="///", gid="stuck")
            entries["dead" if dead else "stalled"] = ax.add_artist(box)
    return [(box, name) for name, box in entries.items()]


def _places(chart: Chart) -> tuple[Floats, Floats]:
    """The top and the height of each row. The y axis runs downwards."""
    computes = np.array([row.stream == MAIN for row in chart.rows])
    lanes = np.array([row.stream == LANE for row in chart.rows])
    heights = np.select([computes, lanes], [1.0, _LANE_HEIGHT], _SIDE_HEIGHT)
    gaps = np.select([computes, lanes], [_RANK_GAP, _LANE_GAP], _ROW_GAP)
    return np.cumsum(heights + gaps) - heights, heights


def _depth(chart: Chart) -> float:
    tops, heights = _places(chart)
    return float(tops[-1] + heights[-1] + _RANK_GAP / 2)


def _boxes(left: Any, right: Any, top: Any, bottom: Any) -> Any:
    left, right, top, bottom = np.broadcast_arrays(left, right, top, bottom)
    return np.array([[left, top], [right, top], [right, bottom], [left, bottom]]).transpose(2, 0, 1)


def _draw_bars(ax: Axes, chart: Chart, tops: Floats, heights: Floats, pixel_s: float) -> None:
    def add(boxes: Any, **look: Any) -> None:
        ax.add_collection(PolyCollection(boxes, antialiased=False, **look), autolim=False)

    computes = np.array([row.stream == MAIN for row in chart.rows])
    add(_boxes(*chart.window, tops, tops + heights)[computes], facecolor=IDLE, linewidth=0)

    placed = [(n, bar) for n, row in enumerate(chart.rows) for bar in row.drawing.bars]
    if not placed:
        return
    rgba = cache(lambda kind, shade: to_rgba(colour_of(kind, shade)))
    colours = np.array([rgba(bar.kind, bar.shade) for _, bar in placed])
    rows = np.array([n for n, _ in placed])
    start_s, end_s, low, high = np.array(
        [(bar.start_s, bar.end_s, bar.low, bar.high) for _, bar in placed]
    ).T
    floor, height = (tops + heights)[rows], heights[rows]
    # A brief transfer still gets a hairline. On a computing row that would hide its neighbours.
    end_s = np.where(computes[rows], end_s, np.maximum(end_s, start_s + 1.5 * pixel_s))
    boxes = _boxes(start_s, end_s, floor - high * height, floor - low * height)
    add(boxes, facecolors=colours, linewidth=0, gid="bars")

    singly = np.array([row.drawing.parted for row in chart.rows])[rows]
    wide = end_s - start_s >= _PARTED_PIXELS * pixel_s
    parted = singly & wide & np.roll(wide, -1)
    lines: Any = boxes[parted][:, 1:3]
    ax.add_collection(LineCollection(lines, colors="white", linewidths=0.5), autolim=False)
    for row, top in zip(chart.rows, tops):
        if row.drawing.pairs:
            left, right = np.array(row.drawing.pairs).T
            outline = _boxes(left, right, top, top + 1)
            add(outline, facecolor="none", edgecolor=INK, linewidth=0.8, zorder=2.5)


def _name_rows(ax: Axes, chart: Chart, tops: Floats, heights: Floats, depth: float) -> None:
    row_pt = 72 * ax.bbox.height / ax.figure.dpi / depth
    named = [
        (row, top + height / 2, min(style.TEXT_PT if height == 1 else 7.5, 1.15 * height * row_pt))
        for row, top, height in zip(chart.rows, tops, heights)
    ]
    named = [(row, y, pt) for row, y, pt in named if row.stream == MAIN or pt >= LEAST_PT]
    titles = [printable(row.title)[:40] for row, _, _ in named]
    ax.set_yticks([y for _, y, _ in named], titles, parse_math=False)
    for label, (row, _, size_pt) in zip(ax.get_yticklabels(), named):
        label.set(fontsize=size_pt, color=INK if row.stream == MAIN else MUTED)
        if row.faulty:
            label.set(color=FAULT, fontweight="bold")


def _legend(chart: Chart) -> style.Entries:
    present = {bar.kind for row in chart.rows for bar in row.drawing.bars} - {LANE}
    entries: style.Entries = [
        (Patch(facecolor=colour), kind_label(kind))
        for kind, colour in KINDS.items()
        if kind in present
    ]
    if any(row.drawing.pairs for row in chart.rows):
        entries.append((Patch(facecolor="none", edgecolor=INK), "paired passes"))
    return [*entries, (Patch(facecolor=IDLE, edgecolor=RULE), "idle")]
