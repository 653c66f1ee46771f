"""What a report's script draws its timeline from: the rows of a chart, op by op, compressed."""

import base64
import json
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from math import ceil
from typing import Any

import numpy as np

from schedules.ops import AXES, MAIN, Op, Transfer
from schedules.pipelines.actions import Action
from simulator.engine.inputs import NS
from simulator.outcome.outcome import Outcome
from simulator.units import format_bytes, format_time
from simulator.views import palette
from simulator.views.data.chart import Chart, Row, chart_of, representatives, shades_of
from simulator.views.data.path import path_lines
from simulator.views.data.spans import (
    KIND_NAMES,
    PHASES,
    in_time_order,
    stuck_since_s,
    whole_run,
)
from simulator.views.words import printable

MOST_OPS = 600_000  # what a browser redraws without a stutter
MOST_BYTES = 2_500_000  # once packed
_MOST_RANKS = 64  # of all runs together
_MOST_FAULTS = 200
_LETTERS = 80
_SOME = "Some ranks of each are shown."


@dataclass(frozen=True)
class TimelineData:
    """A packed timeline, and what the page says beside it."""

    packed: str  # JSON, deflated, in base 64
    legend: dict[str, str]  # colours by name
    notes: list[str]
    has_path: bool
    whole: bool  # or else it ends early, to stay within bounds


def timeline_data(outcomes: Sequence[Outcome]) -> TimelineData:
    """The timelines of runs or jobs, one above the other, cut down to fit MOST_BYTES."""
    ranks, notes = [], []
    for outcome in outcomes:
        typical, which = representatives(outcome)
        ranks.append(typical[:: ceil(len(typical) / max(1, _MOST_RANKS // len(outcomes)))])
        notes.append(which if ranks[-1] == typical else _SOME)
    notes = list(dict.fromkeys(notes)) if len(set(notes)) < 3 else [_SOME]
    whole_s = end_s = max(whole_run(*pair)[1] for pair in zip(outcomes, ranks))
    while True:
        charts = [chart_of(*pair, (0.0, end_s), pixels=1) for pair in zip(outcomes, ranks)]
        excess = sum(len(row.spans) for chart in charts for row in chart.rows) / MOST_OPS
        if excess <= 1:
            groups = [_group(*pair, len(outcomes) > 1) for pair in zip(outcomes, charts)]
            packed = _packed({"end": end_s * NS, "groups": groups, **_look()})
            if (excess := len(packed) / MOST_BYTES) <= 1:
                break
        # A comparison is about where each run ends, so it gives up ranks before time.
        if len(outcomes) > 1 and max(map(len, ranks)) > 1:
            ranks, notes = [each[::2] for each in ranks], [_SOME]
        else:
            end_s *= 0.9 / excess
    if end_s < whole_s:
        notes.append(f"To keep this file small, it ends at {format_time(end_s)}.")
    has_path = any(group["path"] for group in groups)
    faults = {"fault": palette.FAULT} if any(outcome.injections for outcome in outcomes) else {}
    legend = _legend(charts) | faults
    return TimelineData(packed, legend, [*filter(None, notes)], has_path, end_s == whole_s)


def _packed(data: dict[str, Any]) -> str:
    text = json.dumps(data, separators=(",", ":"))
    return base64.b64encode(zlib.compress(text.encode(), 4)).decode()


def _look() -> dict[str, Any]:
    names = ("INK", "MUTED", "RULE", "IDLE", "FAULT")
    return {
        "colours": {name.lower(): getattr(palette, name) for name in names},
        "kinds": [
            {"name": name, "colour": palette.KINDS[name], "shaded": name in PHASES.values()}
            for name in KIND_NAMES
        ],
    }


def _legend(charts: Sequence[Chart]) -> dict[str, str]:
    kinds = {k for chart in charts for row in chart.rows for k in np.unique(row.spans.kind)}
    return {
        f"{name} transfer" if name in (*AXES, "host") else name: palette.KINDS[name]
        for name in (KIND_NAMES[kind] for kind in sorted(kinds))
    } | {"idle": palette.IDLE}


def _group(outcome: Outcome, chart: Chart, titled: bool) -> dict[str, Any]:
    end_s = outcome.record.end_ns / NS if outcome.abort else _last_end_s(outcome)
    return {
        "title": _short(outcome.name) if titled else "",
        "end": end_s * NS,
        "byLayer": bool(outcome.setup and outcome.setup.job.microbatches == 1),
        "rows": [_row(outcome, row) for row in chart.rows],
        "path": [(round(a * NS), round(b * NS), row) for a, b, row in path_lines(outcome, chart)],
        "faults": [
            (fault.at * NS, (end_s if fault.until is None else fault.until) * NS, _short(how.label))
            for fault, how in outcome.injections[:_MOST_FAULTS]
        ],
    }


def _last_end_s(outcome: Outcome) -> float:
    return max(rank.last_end_ns for rank in outcome.classes) / NS


def _row(outcome: Outcome, row: Row) -> dict[str, Any]:
    spans = in_time_order(row.spans)
    start_ns, end_ns = (np.rint(s * NS).astype(np.int64) for s in (spans.start_s, spans.end_s))
    # Only what is used goes in, so that a shorter window always makes a smaller file.
    ops, op = np.unique(spans.op, return_inverse=True)
    used, action = np.unique(spans.action, return_inverse=True)
    shades = shades_of(spans)
    stuck_s = stuck_since_s(outcome, row.rank) if row.stream == MAIN else None
    return {
        "title": _short(row.title),
        "rank": row.rank,
        "computes": row.stream == MAIN,
        "faulty": row.faulty,
        "stuck": None if stuck_s is None else stuck_s * NS,
        "dead": outcome.figures(row.rank).died_ns is not None,
        "ops": [_op(spans.ops[number]) for number in ops.tolist()],
        "actions": [
            _action(spans.actions[n], shades[n]) if n >= 0 else None for n in used.tolist()
        ],
        # Gaps and lengths repeat from pass to pass, and so compress well.
        "gap": (start_ns - np.append(0, end_ns[:-1])).tolist(),
        "length": (end_ns - start_ns).tolist(),
        "op": op.tolist(),
        "kind": spans.kind.tolist(),
        "action": action.tolist(),
        "step": spans.step.tolist(),
        "layer": spans.layer.tolist(),
    }


def _action(action: Action, shade: float) -> tuple[str, int, int, float]:
    return PHASES[action.kind], action.stage, action.microbatch, round(shade * palette.PALEST, 2)


def _op(op: Op) -> tuple[str, str]:
    moved = f"{format_bytes(op.size_bytes)} on {op.axis}" if isinstance(op, Transfer) else ""
    return _short(op.name), moved


def _short(text: str) -> str:
    return printable(text[:_LETTERS])
