"""A cluster's parts, power and cost in words, for the terminal and the report."""

from collections.abc import Mapping, Sequence
from typing import Any

from simulator.units import format_count, format_time

Row = Mapping[str, Any]

POWER_LEGEND = (
    "Power is of GPUs at their limit, NICs, switches and optics, without hosts or cooling."
)
_NO_PRICES = "For the cost, set cluster.prices.gpu, switch_port and cable."


def watts(power_w: float | None) -> str:
    """Write a power in the unit that suits it.

    >>> watts(747), watts(11_468_800), watts(None)
    ('747 W', '11.47 MW', 'unknown')
    """
    if power_w is None:
        return "unknown"
    unit, size = next((u for u in (("MW", 1e6), ("kW", 1e3)) if power_w >= u[1]), ("W", 1))
    return f"{power_w / size:,.4g} {unit}"


def money(cost: float | None) -> str:
    """Write a cost, which is in the currency of the user's prices."""
    return "" if cost is None else format_count(cost)


def bill_lines(bill: Row) -> list[list[str]]:
    """List each kind of part, and then the whole cluster, with its count, power and cost."""
    power_w, costs = bill["power_by_part_w"], bill.get("cost_by_part", {})
    kinds = (
        ("GPUs", "gpus", "gpus"),
        ("NICs", "nics", "nics"),
        ("switches", "switches", "switches"),
        ("cables, with optics", "cables", "optics"),
    )
    lines = [
        [name, f"{bill[part]:,}", watts(power_w[draws]), money(costs.get(part))]
        for name, part, draws in kinds
        if bill[part]
    ]
    return [*lines, ["in all", "", watts(bill["power_w"]), money(bill.get("cost"))]]


def bills_table(rows: Sequence[Row]) -> tuple[list[str], list[list[str]]]:
    """Return the heads and lines that set runs' clusters side by side. Equal ones get no lines."""
    heads = ["cluster", "step", "switches", "cables", "network power", "all power", "cost"]
    lines = [
        [
            row["name"],
            format_time(row["step_time_s"]) if row["status"] == "ok" else row["status"],
            f"{row['switches']:,}",
            f"{row['cables']:,}",
            watts(row["network_power_w"]),
            watts(row["power_w"]),
            money(row.get("cost")),
        ]
        for row in rows
        if row.get("network_power_w") is not None or row.get("cost") is not None
    ]
    differ = len({tuple(line[2:]) for line in lines}) > 1
    is_priced = any(line[-1] for line in lines)
    kept = len(heads) if is_priced else -1
    return heads[:kept], [line[:kept] for line in lines if differ]


def legend(bills: Sequence[Row]) -> str:
    """Say what the power covers, and how to get a cost if there is none."""
    is_priced = any(bill.get("cost") is not None for bill in bills)
    return POWER_LEGEND if is_priced else f"{POWER_LEGEND} {_NO_PRICES}"
