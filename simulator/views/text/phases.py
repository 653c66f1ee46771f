"""Post-training runs side by side: their phases, and which placement of generation is quicker."""

from collections.abc import Mapping, Sequence
from typing import Any

from simulator.outcome.phases import PHASE_NAMES
from simulator.units import format_time

Row = Mapping[str, Any]

_HEADS = {f"phase_{key}_s": name for key, name in PHASE_NAMES.items()}
_HEADS |= {"phase_sync_s": "sync", "tail_s": "tail"}  # which are short, to leave room for names


def phases_table(named_rows: Sequence[tuple[str, Row]]) -> tuple[list[str], list[list[str]]]:
    """Return the heads and the lines of a table of the runs that have phases."""
    ran = [(name, row) for name, row in named_rows if row["status"] == "ok"]
    keys = [key for key in _HEADS if any(row.get(key) is not None for _, row in ran)]
    lines = [
        [name, *("" if row.get(key) is None else format_time(row[key]) for key in keys)]
        for name, row in ran
    ]
    return ["by phase", *map(_HEADS.__getitem__, keys)], [x for x in lines if any(x[1:])]


def legend(rows: Sequence[Row]) -> str:
    """Explain the table of phases."""
    if all(row.get("tail_s") is None for row in rows):
        return "A step's phases add."
    return (
        "Phases add, unless stale generation runs beside the others. The tail is the part of"
        " generation for which the mean GPU is idle behind the longest response."
    )


def quickest_placement(rows: Sequence[Row]) -> str:
    """Rank the placements of generation by their best runs that fit, if there are several."""
    best: dict[str, Row] = {}
    placed = [row for row in rows if row.get("generates_on") and row["vs_best"]]
    for row in sorted(placed, key=lambda row: (bool(row["reason"]), row["vs_best"])):
        best.setdefault(row["generates_on"], row)
    if len(best) < 2:
        return ""
    (name, first), *others = best.items()
    if first["reason"]:
        return "No placement of generation fits as it is."
    said = [
        f"on {other} it does not fit"
        if row["reason"]
        else f"on {other} a token takes {row['vs_best'] / first['vs_best']:.2f}× as long"
        + " (too close to call)" * (row["too_close_to_call"] and first["vs_best"] == 1)
        for other, row in others
    ]
    return f"The step is quickest when it generates on {name}; {'; '.join(said)}."
