"""The buyer's table in a terminal: each choice's best layout, with its days and its cost."""

from collections.abc import Sequence

from rich.console import Group, RenderableType
from rich.text import Text

from simulator.errors import printable
from simulator.units import format_bytes, format_time
from simulator.views import ranges
from simulator.views.text.compare import Row, columns
from simulator.views.text.plan import layout_words, search_words
from simulator.views.text.run import notes, spaced
from simulator.views.words import verdict_words

_HEADS = ("", "step", "goodput", "days", "vs best", "price", "cost", "vs best")


def buying_view(name: str, rows: Sequence[Row], warnings: Sequence[str]) -> RenderableType:
    """Lay out the best plan of each value, and say which is the quickest and the cheapest."""
    run = [row for row in rows if row["fits"]]
    title = "Under failures"
    spans = [
        [row["name"], ranges.step_span(row)]
        + [ranges.span(row[f"{figure}_range"], ranges.amount) for figure in ("days", "cost")]
        for row in run
        if row["step_time_range_s"]
    ]
    calls = [*_call(rows, "", "Quickest"), *_call(rows, "cost_", "Cheapest")]
    layouts = [f"{row['name']}: {_layout(row)}" for row in rows]
    own = [f"{row['name']}: {row['warnings']}" for row in run if row["warnings"]]
    return spaced(
        Text(printable(name), "bold"),
        Group(Text(title, "bold"), columns(_HEADS, map(_cells, rows))),
        columns([f"range, {ranges.ODDS}", "step", "days", "cost"], spans) if spans else None,
        Group(*calls) if calls else None,
        notes("The best layout of each", layouts, "bold"),
        notes("Basis", ranges.evidence_of((row["name"], row) for row in run), "bold"),
        notes("Warnings", [*warnings, *own], "bold yellow"),
    )


def _cells(row: Row) -> list[str]:
    if not row["fits"]:
        state = {"ok": "does not fit", "invalid": "refused"}.get(row["status"], "not searched")
        return [row["name"], state, *[""] * (len(_HEADS) - 2)]

    def rounded(name: str) -> str:
        ends = row[f"{name}_range"]
        return ranges.estimate(row[name], ends, ranges.amount) if row[name] else ""

    def ratio(name: str) -> str:
        return f"{row[name]:.2f}×" if row[name] else ""

    step = format_time(row["step_time_s"])
    price = f"{row['price']:g}" if row["price"] else ""
    time = [step, f"{row['goodput']:.1%}", rounded("days"), ratio("vs_best")]
    return [row["name"], *time, price, rounded("cost"), ratio("cost_vs_best")]


def _call(rows: Sequence[Row], prefix: str, label: str) -> list[Text]:
    best = next((row for row in rows if row[f"{prefix}vs_best"] == 1), None)
    if not best:
        return []
    text = f"{label}: {best['name']}"
    if close := [row["name"] for row in rows if row[f"{prefix}too_close_to_call"]]:
        text += f", but too close to call against {'; '.join(close)}"
    return [Text(printable(text + "."), "bold yellow" if close else "bold")]


def _layout(row: Row) -> str:
    if not row["fits"]:
        return str(row["why"] or row["reason"])
    memory = format_bytes(row["peak_memory_bytes"]) + verdict_words(row).mark
    limit = ""
    if cost := row["framework_cost"]:
        limit = f"; the best that the framework can run takes {cost - 1:.1%} longer"
    return f"{layout_words(row)}; {memory}{limit}; {search_words(row)}"
