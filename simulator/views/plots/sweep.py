"""Draws one figure of a sweep's table, as lines or as a heat map."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from math import isnan
from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.colors import to_hex
from matplotlib.lines import Line2D
from matplotlib.ticker import FuncFormatter, NullLocator

from simulator.errors import refuse, suggest
from simulator.units import format_bytes, format_count, format_time
from simulator.views.palette import IDLE, MUTED, RULE, ink_on
from simulator.views.plots import style
from simulator.views.plots.fonts import legible
from simulator.views.text.compare import Row
from simulator.views.words import value_words

COLOURS = ("#0072b2", "#e69f00", "#009e73", "#d55e00", "#9467e0", "#56b4e9", "#882255", "#999933")
_MARKERS = "osD^v"
_HIGHER_IS_BETTER = ("tokens_per_s", "mfu", "hfu")
_TEXT_COLUMNS = {
    *("status", "reason", "warnings", "memory_verdict", "step_time_range_s", "evidence"),
    *("release", "fingerprint", "checksum"),
}
_NAMES = {
    "step_time_s": "step time",
    "tokens_per_s": "tokens a second",
}
_NAMES |= {name: f"{name.upper()}, of the peak in each run's precision" for name in ("mfu", "hfu")}
_HALF_FILLED: Mapping[str, Any] = {"linestyle": "", "fillstyle": "left", "markerfacecoloralt": "w"}
_MOST_TICKS, _MOST_LABELLED_CELLS = 16, 300

Cells = dict[tuple[str, str], Row]


@legible
def plot_sweep(
    name: str, rows: Sequence[Row], figure: str, kind: str, ax: Axes | None = None
) -> Axes:
    """Plot one column of a sweep.

    The first varied key runs along x, and the second makes the lines or the map's rows.
    """
    names = list(rows[0])
    if names[0] == "status":
        raise refuse("table", "has no varied key before `status`", "pass what sweep returns")
    keys = names[: names.index("status")]
    check_plot(len(keys), figure, kind, names[len(keys) :])
    # A key that the user has filtered down to one value takes no axis.
    keys.sort(key=lambda key: len({_word(row[key]) for row in rows}) == 1)
    rest = [key for key in keys[2:] if len({_word(row[key]) for row in rows}) > 1]
    sign = -1 if figure in _HIGHER_IS_BETTER else 1
    cells: Cells = {}
    ranked = sorted(
        rows, key=lambda r: (not _has(r, figure), r["fits"] is False, sign * (r[figure] or 0))
    )
    for row in ranked:
        cells.setdefault((_word(row[keys[0]]), _word(row[keys[1]]) if keys[1:] else ""), row)
    xs = list(dict.fromkeys(_word(row[keys[0]]) for row in rows))
    ys = list(dict.fromkeys(_word(row[keys[1]]) if keys[1:] else "" for row in rows))
    note = f"Each point is the best over {', '.join(rest)}. " if rest else ""
    if len(releases := {str(row.get("release")) for row in rows}) > 1:
        note += f"It mixes rows from clustersim {' and '.join(sorted(releases))}. "
    if kind == "line":
        ax = ax or style.new_axes(8.5, 4.8)
        note += _lines(ax, cells, xs, ys, keys, figure)
    else:
        size_in = min(3 + 0.85 * len(xs), 16), min(1.6 + 0.45 * len(ys), 12)
        ax = ax or style.new_axes(max(size_in[0], 7), size_in[1])
        note += _heat_map(ax, cells, xs, ys, keys, figure)
    style.heading(ax, f"{name}: {_NAMES.get(figure, figure)}", note)
    ax.set_xlabel(keys[0], fontsize=style.TEXT_PT, parse_math=False)
    if kind == "line":
        ax.grid(axis="y", color=RULE, linewidth=0.5)
    return ax


def check_plot(keys: int, figure: str, kind: str, columns: Sequence[str]) -> None:
    """Refuse a column or a kind of plot that a sweep over so many keys cannot show."""
    known = [name for name in columns if name not in _TEXT_COLUMNS]
    if figure not in known:
        raise refuse(
            "figure", f"{figure!r} is not a column of figures", suggest(str(figure), known)
        )
    if kind not in ("line", "heatmap"):
        raise refuse("kind", f"{kind!r} is not known", "use line or heatmap")
    if kind == "heatmap" and keys < 2:
        raise refuse("kind", "a heat map needs two varied keys", "vary another, or draw lines")


def _word(value: Any) -> str:
    if isinstance(value, float):  # pandas turns a column with gaps into floats
        return "default" if isnan(value) else f"{value:.12g}"
    return value_words(value)


def _has(row: Row, figure: str) -> bool:
    return row["status"] == "ok" and row[figure] is not None and not isnan(row[figure])


def _is_marginal(row: Row | None) -> bool:
    return row is not None and row.get("memory_verdict") == "marginal"


def _formatter(figure: str) -> Callable[[float], str]:
    if figure in ("mfu", "hfu", "bubble_fraction"):
        return lambda share: f"{100 * share:.3g}%"
    if figure.endswith("_bytes"):
        return format_bytes
    return format_time if figure.endswith("_s") and "_per_" not in figure else format_count


def _lines(
    ax: Axes, cells: Cells, xs: list[str], ys: list[str], keys: list[str], figure: str
) -> str:
    places = _place(ax, xs)
    entries: style.Entries = []
    drawn: list[Any] = []
    too_large = marginal = missing = False
    for n, y in enumerate(ys):
        rows = [cells.get((x, y)) for x in places]
        values = np.array([row[figure] if row and _has(row, figure) else np.nan for row in rows])
        over = np.array([bool(row and row["fits"] is False) for row in rows]) & ~np.isnan(values)
        at = np.array(list(places.values()))
        look: Mapping[str, Any] = {
            "color": COLOURS[n % len(COLOURS)],
            "marker": _MARKERS[n // len(COLOURS) % len(_MARKERS)],
            "markersize": 6,
        }
        ran = ~np.isnan(values)
        # A line that repeats an earlier one is dashed and smaller, so that both stay in sight.
        repeats = sum(
            np.allclose(values, each, rtol=0.003, atol=0, equal_nan=True) for each in drawn
        )
        drawn.append(values)
        look = {**look, "markersize": 6 / (1 + repeats)}
        dashes = (2, 2 * repeats) if repeats else ()
        (line,) = ax.plot(at[ran], values[ran], linewidth=1.5, dashes=dashes, **look)
        ax.plot(at[over], values[over], linestyle="", markerfacecolor="white", **look)
        near = np.array(list(map(_is_marginal, rows))) & ran
        if near.any():
            ax.plot(at[near], values[near], **_HALF_FILLED, **look)
        too_large, missing = too_large or over.any(), missing or not ran.all()
        marginal = marginal or near.any()
        if y and ran.any() and n < len(COLOURS) * 3:
            entries.append((line, f"{keys[1].rpartition('.')[2]} {y}"))
    if marginal:
        half = Line2D([], [], color=MUTED, marker="o", **_HALF_FILLED)
        entries.append((half, "marginal in memory"))
    if too_large:
        hollow = Line2D([], [], color=MUTED, marker="o", markerfacecolor="white", linestyle="")
        entries.append((hollow, "does not fit"))
    low, high = ax.get_ylim()
    ax.set_ylim(0 if low < high / 2 else low, high)  # from zero, unless that flattens the lines
    words = _formatter(figure)
    ax.yaxis.set_major_formatter(lambda value, _: words(value) if value else "0")
    style.legend(ax, entries)
    return "Points that could not run are left out." * bool(missing)


def _place(ax: Axes, xs: list[str]) -> dict[str, float]:
    """Numbers lie on a scale, logarithmic if they grow by factors; words are evenly spaced."""
    try:
        places = {x: float(x) for x in sorted(xs, key=float)}
    except ValueError:
        places = {x: float(n) for n, x in enumerate(xs)}
    else:
        at = list(places.values())
        if len(at) > 2 and at[0] > 0 and at[-1] - at[-2] >= 2 * (at[1] - at[0]):
            ax.set_xscale("log")
            ax.xaxis.set_minor_locator(NullLocator())
    _ticks(ax, places)
    return places


def _ticks(ax: Axes, places: Mapping[str, float]) -> None:
    shown = list(places)[:: -(-len(places) // _MOST_TICKS)]
    crowded = len(shown) * max(map(len, shown)) > 10 * style.width_in(ax)
    slant: dict[str, Any] = {"rotation": 30, "ha": "right"} if crowded else {}
    ax.set_xticks([places[x] for x in shown], [x[:30] for x in shown], parse_math=False, **slant)


def _heat_map(
    ax: Axes, cells: Cells, xs: list[str], ys: list[str], keys: list[str], figure: str
) -> str:
    grid = np.full((len(ys), len(xs)), np.nan)
    columns, lines = ({word: n for n, word in enumerate(words)} for words in (xs, ys))
    for (x, y), row in cells.items():
        if _has(row, figure) and (row["fits"] is not False or _is_marginal(row)):
            grid[lines[y], columns[x]] = row[figure]
    higher = figure in _HIGHER_IS_BETTER
    colours = colormaps["viridis" if higher else "viridis_r"].with_extremes(bad=IDLE)
    image = ax.imshow(np.ma.masked_invalid(grid), colours, aspect="auto", origin="lower")
    words = _formatter(figure)
    if grid.size <= _MOST_LABELLED_CELLS:
        for (x, y), row in cells.items():
            value = grid[lines[y], columns[x]]
            why = "no value" if row["fits"] is not False else "does not fit"
            text = (
                (why if row["status"] == "ok" else row["status"]) if isnan(value) else words(value)
            )
            text += "\n(marginal)" * _is_marginal(row)
            ink = MUTED if isnan(value) else ink_on(to_hex(tuple(image.to_rgba(value))))
            ax.text(columns[x], lines[y], text, ha="center", va="center", color=ink, fontsize=8)
    else:
        ax.figure.colorbar(image, ax=ax, format=FuncFormatter(lambda value, _: words(value)))
    _ticks(ax, columns)
    shown = ys[:: -(-len(ys) // (2 * _MOST_TICKS))]
    ax.set_yticks([lines[y] for y in shown], [y[:30] for y in shown], parse_math=False)
    ax.set_ylabel(keys[1], fontsize=style.TEXT_PT, parse_math=False)
    return f"Yellow is {'highest' if higher else 'lowest'}."
