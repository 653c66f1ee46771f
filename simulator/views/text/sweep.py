"""A sweep in a terminal: all its points if they are few, and otherwise the quickest."""

from collections import Counter
from collections.abc import Sequence

from rich.console import RenderableType
from rich.text import Text

from simulator.errors import printable
from simulator.views.ranges import ODDS, evidence_of, step_span
from simulator.views.text.compare import (
    FIGURE_HEADS,
    LEGEND,
    Row,
    columns,
    figure_cells,
    phases_view,
)
from simulator.views.text.run import notes, spaced
from simulator.views.words import counted, value_words

_ALL_SHOWN, _BEST_SHOWN, _REASONS_SHOWN = 24, 10, 5


def _kind(row: Row) -> str:
    if row["memory_verdict"] == "marginal":
        return "marginal in memory"
    return "too large for memory" if row["fits"] is False else row["status"]


def sweep_view(
    name: str, keys: Sequence[str], rows: Sequence[Row], warning: str | None
) -> RenderableType:
    """Lay out a sweep's points, or only the quickest if there are many."""
    counts = Counter(map(_kind, rows))
    tally = f"{counted(len(rows), 'point')}: " + ", ".join(f"{n:,} {s}" for s, n in counts.items())
    shown = rows
    if len(rows) > _ALL_SHOWN:
        good = [row for row in rows if not row["reason"]]
        shown = sorted(good, key=lambda row: (-(row["tokens_per_s"] or 0), row["step_time_s"]))
        shown = shown[:_BEST_SHOWN]
        tally += f". The {len(shown)} with the highest throughput:" * bool(shown)
    lines = []
    for row in shown:
        lines.append([*(value_words(row[key]) for key in keys), *figure_cells(row)])
        if span := step_span(row, "–"):  # on its own line, as the table has no width to spare
            lines.append([*[""] * len(keys), span, *[""] * (len(FIGURE_HEADS) - 1)])
    short = [key.rpartition(".")[2] for key in keys]
    heads = short if len(set(short)) == len(keys) else keys

    def point(row: Row) -> str:
        return ", ".join(f"{head} {value_words(row[key])}" for head, key in zip(heads, keys))

    evidence = evidence_of((point(row), row) for row in shown)
    reasons = Counter(row["reason"] for row in rows if row["status"] != "ok")
    common = []
    for why, count in reasons.most_common(_REASONS_SHOWN):
        first = next(row for row in rows if row["reason"] == why)
        common.append(point(first) + f" and {count - 1:,} more" * (count > 1) + f": {why}")
    return spaced(
        Text(printable(name), "bold"),
        Text(tally),
        columns([*heads, *FIGURE_HEADS], lines, len(keys)) if lines else None,
        Text(f"Under each step is its range, {ODDS}. " * bool(evidence) + LEGEND, "dim")
        if lines
        else None,
        phases_view([(point(row), row) for row in shown]),
        notes("Basis", evidence, "bold"),
        notes("Commonest reasons" if len(reasons) > len(common) else "Reasons", common, "bold"),
        notes("Warnings", [warning] if warning else [], "bold yellow"),
    )
