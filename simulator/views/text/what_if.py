"""Advice in the terminal, and what `run --what-if` adds to the summary."""

import re
from collections.abc import Mapping, Sequence
from textwrap import fill
from typing import Any

from rich.console import Group, RenderableType
from rich.text import Text

from simulator.outcome.advice import ADVICE, EXPERIMENT, NO_HELP, as_flags
from simulator.units import format_time

_WIDTH = 78
_TITLES = {
    ADVICE: "To make it quicker (each change replayed by itself)",
    NO_HELP: "Tried, and not advised",
    EXPERIMENT: "What if (thought experiments, which no setting makes)",
}


def remark_on(row: Mapping[str, Any]) -> str:
    """Return what goes beside one what-if in the report: its flags or its kind, and any caveat."""
    flags = as_flags(row["settings"]) if row["kind"] == ADVICE else ""
    kind = "not advised" if row["kind"] == NO_HELP else "a thought experiment"
    return "; ".join(filter(None, [row["caveat"], flags or kind]))


def what_if_view(changes: list[dict[str, Any]]) -> RenderableType:
    """Lay out the what-ifs by kind, each with its step time and its gain."""
    lines = []
    width = max((len(row["change"]) for row in changes), default=0)
    for kind, title in _TITLES.items():
        rows = [row for row in changes if row["kind"] == kind]
        if rows or kind == ADVICE:
            lines.append(Text(f"\n{title}", "bold"))
            lines += [Text("  No change that was tried helps.")] * (not rows)
        for row in rows:
            gain = f"{abs(row['saving']):.1%} {'shorter' if row['saving'] >= 0 else 'longer'}"
            time = format_time(row["step_time_s"])
            line = f"  {row['change']:{width}}  {time:>8}  {gain:>13}  {row['caveat']}"
            lines.append(Text(line.rstrip()))
            if kind == ADVICE:
                lines.append(_pasteable(as_flags(row["settings"])))
    return Group(*lines)


def advice_view(title: str, tips: Sequence[str]) -> RenderableType | None:
    """Lay out memory advice with the flags on lines of their own, or return None without any."""
    lines = [Text(title, "bold")]
    for tip in tips:
        words, *flags = re.split(" (?=--set )", tip, maxsplit=1)
        text = fill(words, _WIDTH, initial_indent="  - ", subsequent_indent="    ")
        lines += [Text(text), *map(_pasteable, flags)]
    return Group(*lines) if tips else None


def _pasteable(flags: str) -> Text:
    """Lines are continued as a shell expects, which a table's padding would spoil."""
    lines = ["   "]
    for flag in re.split(" (?=--set )", flags):
        if lines[-1].strip() and len(lines[-1]) + len(flag) >= _WIDTH:
            lines.append("   ")
        lines[-1] += f" {flag}"
    return Text(" \\\n".join(lines), "cyan")
