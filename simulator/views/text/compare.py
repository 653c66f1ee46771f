"""Runs side by side in a terminal: what differs, and what it costs."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from rich.console import RenderableType
from rich.table import Table
from rich.text import Text

from schedules.ops import AXES
from simulator.units import format_bytes, format_count, format_time
from simulator.views.text.run import notes, spaced
from simulator.views.words import printable, value_words, verdict_words

Row = Mapping[str, Any]

FIGURE_HEADS = ("step", "tokens/s", "MFU", "bubble", "traffic", "memory")
LEGEND = (
    "MFU is of the peak in each run's precision; bubble and exposed traffic are shares of the step;"
    " memory is the fullest GPU's allocated peak."
)


def comparison_view(rows: Sequence[Row]) -> RenderableType:
    """Lay out a comparison's rows, with the settings in which the runs differ."""
    step, *others = FIGURE_HEADS
    lines = []
    for row in rows:
        first, *rest = figure_cells(row)
        lines.append(
            [row["name"], first, f"{row['vs_best']:.2f}×" if row["vs_best"] else "", *rest]
        )
    reasons = [f"{row['name']}: {row['reason']}" for row in rows if row["reason"]]
    warnings = [f"{row['name']}: {row['warnings']}" for row in rows if row["warnings"]]
    return spaced(
        columns(["run", step, "vs best", *others], lines),
        Text(LEGEND, "dim"),
        _differences(rows),
        notes("Cannot run as it is", reasons, "bold red"),
        notes("Warnings", warnings, "bold yellow"),
    )


def figure_cells(row: Row) -> list[str]:
    """Format a run's figures, in the order of FIGURE_HEADS."""
    if row["status"] != "ok":
        return [row["status"], *[""] * (len(FIGURE_HEADS) - 1)]
    exposed_s = sum(row[f"breakdown_{axis}_s"] for axis in AXES)
    return [
        format_time(row["step_time_s"]),
        format_count(row["tokens_per_s"]) if row["tokens_per_s"] else "",
        f"{row['mfu']:.1%}" if row["mfu"] else "",
        f"{row['bubble_fraction']:.1%}",
        f"{exposed_s / (row['step_time_s'] or 1):.1%}",
        format_bytes(row["peak_memory_bytes"]) + verdict_words(row).mark,
    ]


def columns(heads: Sequence[str], lines: Iterable[Sequence[str]], words: int = 1) -> Table:
    """Make a table whose first `words` columns are text and the rest figures. Empty ones go."""
    lines = list(lines)
    kept = [n for n in range(len(heads)) if any(line[n] for line in lines)]
    table = Table(box=None, pad_edge=False, header_style="bold")
    for n in kept:
        head, is_text = Text(printable(heads[n])), n < words
        table.add_column(
            head, justify="left" if is_text else "right", no_wrap=not is_text, overflow="fold"
        )
    for line in lines:
        table.add_row(*(Text(printable(line[n])) for n in kept))
    return table


def _differences(rows: Sequence[Row]) -> RenderableType | None:
    """List the settings that differ, unless the runs' names already show them."""
    names = list(rows[0])
    keys = names[1 : names.index("status")]
    values = {key: [value_words(row[key]) for row in rows] for key in keys}
    if all(word in row["name"] for words in values.values() for word, row in zip(words, rows)):
        return None
    if len(keys) < len(rows):
        lines = [[row["name"], *(values[key][n] for key in keys)] for n, row in enumerate(rows)]
        return columns(["what differs", *keys], lines, len(keys) + 1)
    heads = ["what differs", *(row["name"] for row in rows)]
    return columns(heads, [[key, *words] for key, words in values.items()], len(heads))
