"""What `run --what-if` adds to the summary."""

from collections.abc import Mapping
from typing import Any

from rich.console import Group, RenderableType
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from simulator.simulation.what_if import NO_BUBBLE
from simulator.units import format_time


def remark_on(row: Mapping[str, Any]) -> str:
    """Return the caveat that goes beside one what-if, or an empty string."""
    if row["memory_verdict"] == "marginal":
        return "marginal in memory"
    if not row["fits"]:
        return "does not fit"
    # Its gain is less than the mean rank's bubble wherever stages are uneven.
    return "the busiest stage sets the pace" if row["change"] == NO_BUBBLE else ""


def what_if_view(changes: list[dict[str, Any]]) -> RenderableType:
    """Lay out each what-if with its step time and its gain."""
    table = Table.grid(padding=(0, 2))
    for justify in ("left", "right", "right", "left"):
        table.add_column(justify=justify)
    for row in changes:
        gain = f"{abs(row['saving']):.1%} {'shorter' if row['saving'] >= 0 else 'longer'}"
        table.add_row(
            row["change"],
            format_time(row["step_time_s"]),
            gain,
            remark_on(row),
        )
    body = table if changes else Text("It has no traffic, bubble or recomputation to do without.")
    return Group(Text("\nWhat if (each one replayed)", "bold"), Padding(body, (0, 2), expand=False))
