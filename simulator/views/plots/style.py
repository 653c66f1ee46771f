"""The look that the plots share. It is set on each Axes, and never in matplotlib's rcParams."""

import textwrap
from pathlib import Path
from typing import BinaryIO

from matplotlib import pyplot as plt
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.layout_engine import ConstrainedLayoutEngine
from matplotlib.ticker import MaxNLocator

from simulator.errors import printable
from simulator.units import format_bytes, format_time
from simulator.views.data.spans import Window
from simulator.views.palette import INK, MUTED, RULE

DPI = 150  # of saved pictures
TEXT_PT, SMALL_PT = 9.0, 8.0
_LETTERS_AN_INCH = 16  # at SMALL_PT

Entries = list[tuple[Artist, str]]  # of a legend


def new_axes(width_in: float, height_in: float) -> Axes:
    """Make a figure through pyplot, so that a notebook shows it, and return its axes."""
    layout = ConstrainedLayoutEngine(w_pad=0.1, h_pad=0.1)
    return plt.subplots(figsize=(width_in, height_in), layout=layout, facecolor="white")[1]


def axes_over_two(width_in: float, height_in: float, heights: tuple[float, float]) -> list[Axes]:
    """Make a figure like `new_axes`, and return its wide upper axes and the two beneath."""
    layout = ConstrainedLayoutEngine(w_pad=0.1, h_pad=0.1)
    figure = plt.figure(figsize=(width_in, height_in), layout=layout, facecolor="white")
    axes = list(figure.subplot_mosaic("aa;bc", height_ratios=heights).values())
    figure.sca(axes[0])
    return axes


def mark_zoom(ax: Axes, zoom: Axes, window: Window) -> None:
    """Frame the part of `ax` that `zoom` enlarges, and frame `zoom` alike."""
    for each in (ax, zoom):
        frame = each.axvspan(*window, fill=False, edgecolor=INK, linestyle="--", linewidth=0.9)
        frame.set(zorder=4, clip_on=False, in_layout=False)


def width_in(ax: Axes) -> float:
    """Return the width of the axes in inches."""
    return ax.bbox.width / ax.figure.dpi


def heading(ax: Axes, title: str, note: str, title_pt: float = 11) -> None:
    """Give the axes a plain frame, and a title with a note beneath it."""
    lines = textwrap.wrap(printable(note), max(20, int(width_in(ax) * _LETTERS_AN_INCH)))
    title = printable(title)
    ax.set_title(
        title if len(title) <= 100 else f"{title[:70]}…{title[-29:]}",
        loc="left",
        pad=8 + 1.3 * SMALL_PT * len(lines),
        color=INK,
        fontsize=title_pt,
        fontweight="bold",
        parse_math=False,
    )
    ax.annotate(
        "\n".join(lines),
        (0, 1),
        xytext=(0, 5),
        xycoords="axes fraction",
        textcoords="offset points",
        va="bottom",
        color=MUTED,
        fontsize=SMALL_PT,
        parse_math=False,
    ).set_in_layout(False)
    ax.set_facecolor("white")
    ax.grid(False)
    ax.set_axisbelow(True)
    for side, spine in ax.spines.items():
        spine.set(visible=side == "bottom", color=RULE)
    ax.tick_params(color=RULE, labelcolor=INK, labelsize=TEXT_PT)
    ax.tick_params(axis="y", length=0)


def time_frame(ax: Axes, title: str, note: str, window: Window, title_pt: float = 11) -> None:
    """Give the axes a heading, and an x axis of time whose data is in seconds."""
    heading(ax, title, note, title_pt)
    # Plots that share their time axis keep the longest of their spans.
    others = [other for other in ax.get_shared_x_axes().get_siblings(ax) if other is not ax]
    if any(other.has_data() for other in others) and not ax.get_autoscalex_on():
        window = min(window[0], ax.get_xlim()[0]), max(window[1], ax.get_xlim()[1])
    ax.set_xlim(*window)
    ax.xaxis.set_major_locator(MaxNLocator("auto", steps=[1, 2, 5, 10]))
    ax.xaxis.set_major_formatter(lambda time_s, _: _tick(time_s, ax.get_xlim()[1]))


def memory_frame(ax: Axes, name: str, note: str) -> None:
    """Give the axes a heading, with peak memory along x and step time along y."""
    heading(ax, f"{name}: step time against memory", note)
    ax.grid(axis="y", color=RULE, linewidth=0.5)
    ax.set_xlabel("peak memory of the fullest GPU", fontsize=TEXT_PT)
    ax.xaxis.set_major_formatter(lambda size, _: format_bytes(size).replace(".0 ", " "))
    ax.yaxis.set_major_formatter(lambda time_s, _: format_time(time_s))


def _tick(time_s: float, latest_s: float) -> str:
    units = (("s", 1.0), ("ms", 1e-3), ("µs", 1e-6))
    unit, size_s = next((each for each in units if latest_s >= each[1]), ("ns", 1e-9))
    return f"{time_s / size_s:.10g} {unit}" if time_s else "0"


def legend(ax: Axes, entries: Entries) -> None:
    """Put a legend to the right of the plot, where it hides nothing."""
    if not entries:
        return
    box = ax.legend(
        [handle for handle, _ in entries],
        [printable(label) for _, label in entries],
        loc="upper left",
        bbox_to_anchor=(1, 1),
        frameon=False,
        fontsize=SMALL_PT,
        labelcolor=INK,
        handlelength=1.5,
    )
    for text in box.get_texts():
        text.set_parse_math(False)


def save(ax: Axes, path: Path | BinaryIO) -> None:
    """Write the figure as a PNG, and close it."""
    figure = ax.figure
    assert isinstance(figure, Figure)
    try:
        figure.savefig(path, dpi=DPI, format="png")
    finally:
        plt.close(figure)
