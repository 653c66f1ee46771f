"""Runs side by side in a terminal: what differs, and what it costs."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from rich.console import Console, ConsoleOptions, Group, RenderableType, RenderResult
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from schedules.ops import AXES
from simulator.errors import printable
from simulator.units import format_bytes, format_time
from simulator.views import ranges
from simulator.views.text import parts, phases
from simulator.views.text.run import notes, spaced
from simulator.views.words import is_order, shortened, value_words, verdict_words

Row = Mapping[str, Any]

_VALUE_LETTERS = 200
_LEAST_NAME_CELLS = 16  # in a narrower column, names break at every word or inside one
FIGURE_HEADS = ("step", "tokens/s", "MFU", "bubble", "traffic", "memory")
VS_BEST = "The best has the highest throughput, and vs best compares the time for a token."
SHARED_ERROR = "Similar runs share most of their error, so their order is surer than this."
FIRST_JOB = "The other figures of a run with several jobs are those of its first."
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
        vs_best = f"{row['vs_best']:.2f}×" if row["vs_best"] else ""
        lines.append([row["name"], first, vs_best, *rest])
    named = [(row["name"], row) for row in rows]
    call = close_call(named)
    reasons: dict[bool, list[str]] = {False: [], True: []}
    for row in rows:
        if row["reason"]:
            is_in_doubt = row["status"] == "ok" and row["memory_verdict"] == "marginal"
            reasons[is_in_doubt].append(f"{row['name']}: {row['reason']}")
    warnings = [f"{row['name']}: {row['warnings']}" for row in rows if row["warnings"]]
    return spaced(
        NamedRows(["run", step, "vs best", *others], lines),
        Text(printable(call), "bold yellow") if call else None,
        Text(f"{VS_BEST} {LEGEND}", "dim"),
        _jobs(rows),
        Text(placement, "bold") if (placement := phases.quickest_placement(rows)) else None,
        phases_view(named),
        _clusters(rows),
        _ranges(rows),
        notes("Basis", ranges.evidence_of(named), "bold"),
        _differences(rows),
        notes("Cannot run as it is", reasons[False], "bold red"),
        notes("May not run as it is", reasons[True], "bold yellow"),
        notes("Warnings", warnings, "bold yellow"),
    )


def close_call(named_rows: Sequence[tuple[str, Row]]) -> str:
    """Say which rows are too close to the best to call. The text is empty if none is."""
    close = [name for name, row in named_rows if row["too_close_to_call"]]
    if not close:
        return ""
    best, _ = min(
        ((name, row) for name, row in named_rows if row["vs_best"] == 1),
        key=lambda each: each[1]["fits"] is False,
    )
    between = "; " if any("," in name for name in close) else ", "
    return (
        f"Too close to call: {best} against {between.join(close)}."
        " Real runs could come out in another order, so measure them."
    )


def figure_cells(row: Row) -> list[str]:
    """Format a run's figures, in the order of FIGURE_HEADS."""
    if row["status"] != "ok":
        return [row["status"], *[""] * (len(FIGURE_HEADS) - 1)]
    exposed_s = sum(row[f"breakdown_{axis}_s"] for axis in AXES)
    return [
        format_time(row["step_time_s"]),
        ranges.tokens_per_s(row),
        f"{row['mfu']:.1%}" if row["mfu"] else "",
        f"{row['bubble_fraction']:.1%}",
        f"{exposed_s / (row['step_time_s'] or 1):.1%}",
        "unknown"
        if row["fits"] is None
        else format_bytes(row["peak_memory_bytes"]) + verdict_words(row).mark,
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


@dataclass(frozen=True)
class NamedRows:
    """A table of runs. If the figures leave the names little room, each name gets its own line."""

    heads: Sequence[str]
    lines: Sequence[Sequence[str]]
    least_cells: int = _LEAST_NAME_CELLS

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        figures = columns(self.heads[1:], [line[1:] for line in self.lines], words=0)
        room = options.max_width - console.measure(figures, options=options).maximum - 2
        names = [Text(printable(line[0])) for line in self.lines]
        if room >= min(self.least_cells, max(name.cell_len for name in names)):
            yield columns(self.heads, self.lines)
            return
        head, *rows = console.render_lines(Padding.indent(figures, 2), options, new_lines=True)
        yield from head
        for name, row in zip(names, rows):
            yield name
            yield from row


def phases_view(named_rows: Sequence[tuple[str, Row]]) -> RenderableType | None:
    """Lay out the runs' phases side by side, or return None if they have none."""
    heads, lines = phases.phases_table(named_rows)
    legend = phases.legend([row for _, row in named_rows])
    return Group(NamedRows(heads, lines), Text(legend, "dim")) if lines else None


def jobs_table(rows: Sequence[Row]) -> tuple[list[str], list[list[str]]]:
    """Return the heads, and a line for each job of the runs in which several share a cluster."""
    lines = [
        [f"{row['name']}: {job['name']}", *figure_cells(job)]
        for row in rows
        for job in row.get("jobs", ())
    ]
    return ["job", *FIGURE_HEADS], lines


def _jobs(rows: Sequence[Row]) -> RenderableType | None:
    heads, lines = jobs_table(rows)
    return Group(NamedRows(heads, lines), Text(FIRST_JOB, "dim")) if lines else None


def _clusters(rows: Sequence[Row]) -> RenderableType | None:
    heads, lines = parts.bills_table(rows)
    return Group(NamedRows(heads, lines), Text(parts.legend(rows), "dim")) if lines else None


def _ranges(rows: Sequence[Row]) -> RenderableType | None:
    lines = [
        [row["name"], ranges.step_span(row), ranges.tokens_span(row)]
        for row in rows
        if row["step_time_range_s"]
    ]
    if not lines:
        return None
    table = columns([f"range, {ranges.ODDS}", "step", "tokens/s"], lines)
    return Group(table, Text(SHARED_ERROR, "dim"))


def differing_settings(rows: Sequence[Row]) -> dict[str, list[str]]:
    """Every run's value, in a few words, of each key in which a comparison's runs differ."""
    names = list(rows[0])
    keys = names[1 : names.index("status")]
    return {key: _setting_words(key, [row[key] for row in rows]) for key in keys}


def _setting_words(key: str, values: Sequence[Any]) -> list[str]:
    """An order is too long to show, so it gets the number of the first run that has it."""
    return [
        f"own order ({values.index(value) + 1})"
        if is_order(key, value)
        else shortened(value_words(value), _VALUE_LETTERS)
        for value in values
    ]


def _differences(rows: Sequence[Row]) -> RenderableType | None:
    """List the settings that differ, unless the runs' names already show them."""
    values = differing_settings(rows)
    keys = list(values)
    if all(word in row["name"] for words in values.values() for word, row in zip(words, rows)):
        return None
    if len(keys) < len(rows):
        lines = [[row["name"], *(values[key][n] for key in keys)] for n, row in enumerate(rows)]
        return columns(["what differs", *keys], lines, len(keys) + 1)
    heads = ["what differs", *(row["name"] for row in rows)]
    return columns(heads, [[key, *words] for key, words in values.items()], len(heads))
