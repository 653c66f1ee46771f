"""What the timeline's script draws from: the rows of a chart, op by op."""

import base64
import json
import zlib
from collections.abc import Sequence
from math import ceil
from typing import Any

import numpy as np

from schedules.ops import AXES, MAIN, Op, Transfer
from schedules.pipelines.actions import Action
from simulator.engine.inputs import NS
from simulator.errors import printable
from simulator.outcome.outcome import Outcome
from simulator.units import format_bytes, format_time
from simulator.views import palette
from simulator.views.data import phases
from simulator.views.data.chart import Chart, Row, chart_of, shades_of
from simulator.views.data.path import path_lines
from simulator.views.data.ranks import representatives
from simulator.views.data.spans import (
    KIND_NAMES,
    PHASES,
    in_time_order,
    stuck_since_s,
    whole_run,
)
from simulator.views.words import kind_label

MOST_OPS = 600_000  # what a browser redraws without a stutter
MOST_BYTES = 2_500_000  # once packed
MOST_JOBS = 8
_MOST_RANKS = 64  # of all runs together
_MOST_FAULTS = 200
_LETTERS = 80
_SOME = "Some ranks of each are shown."


def timeline_data(outcome: Outcome) -> dict[str, Any]:
    """Return a run's timeline as plain JSON, for the `show` of `timeline_script`."""
    return stacked_data(outcome.jobs[:MOST_JOBS]) | {"name": _short(outcome.title)}


def stacked_data(
    outcomes: Sequence[Outcome], share: float = 1.0, titled: bool = False
) -> dict[str, Any]:
    """Return the timelines of runs or jobs, one above the other, as plain JSON.

    They are cut down to this share of MOST_OPS and MOST_BYTES. If they end early, `whole` is false.
    A timeline by itself gets a title only if `titled`.
    """
    ranks, notes = [], []
    for outcome in outcomes:
        typical, which = representatives(outcome)
        ranks.append(typical[:: ceil(len(typical) / max(1, _MOST_RANKS // len(outcomes)))])
        notes.append(which if ranks[-1] == typical else _SOME)
    notes = list(dict.fromkeys(notes)) if len(set(notes)) < 3 else [_SOME]
    whole_s = end_s = max(whole_run(*pair)[1] for pair in zip(outcomes, ranks))
    while True:
        charts = [
            chart_of(*pair, (0.0, end_s), pixels=1, brief=True) for pair in zip(outcomes, ranks)
        ]
        excess = sum(len(row.spans) for chart in charts for row in chart.rows) / (share * MOST_OPS)
        if excess <= 1:
            groups = [_group(*pair, titled or len(outcomes) > 1) for pair in zip(outcomes, charts)]
            data = {"end": end_s * NS, "groups": groups, "kinds": _kinds()}
            if (excess := len(packed(data)) / (share * MOST_BYTES)) <= 1:
                break
        # A comparison is about where each run ends, so it gives up ranks before time.
        if len(outcomes) > 1 and max(map(len, ranks)) > 1:
            ranks, notes = [each[::2] for each in ranks], [_SOME]
        else:
            end_s *= 0.9 / excess
    if end_s < whole_s:
        notes.append(f"To keep the timeline small, it ends at {format_time(end_s)}.")
    return data | {"name": "", "notes": [*filter(None, notes)], "whole": end_s == whole_s}


def packed(data: dict[str, Any]) -> str:
    """Return JSON deflated and in base 64, as embed.js reads it."""
    text = json.dumps(data, separators=(",", ":"))
    return base64.b64encode(zlib.compress(text.encode(), 4)).decode()


def _kinds() -> list[dict[str, Any]]:
    return [
        {
            "name": name,
            "label": kind_label(name),
            "shaded": name in PHASES.values(),
            "single": name in phases.SINGLE_KINDS,
        }
        for name in KIND_NAMES
    ]


def _group(outcome: Outcome, chart: Chart, titled: bool) -> dict[str, Any]:
    last_ns = max(rank.last_end_ns for rank in outcome.classes)
    end_s = (outcome.record.end_ns if outcome.abort else last_ns) / NS
    return {
        "title": _short(outcome.name) if titled else "",
        "end": end_s * NS,
        "byLayer": outcome.microbatches == 1,
        "batch": phases.fullest_batch(outcome),
        "rows": [_row(outcome, row) for row in chart.rows],
        "path": [(round(a * NS), round(b * NS), row) for a, b, row in path_lines(outcome, chart)],
        "faults": [
            (fault.at * NS, (end_s if fault.until is None else fault.until) * NS, _short(how.label))
            for fault, how in outcome.struck[:_MOST_FAULTS]
        ],
    }


def _row(outcome: Outcome, row: Row) -> dict[str, Any]:
    spans = in_time_order(row.spans)
    start_ns, end_ns = spans.start_ns, spans.end_ns
    # Only what is used goes in, so that a shorter window always makes a smaller file.
    ops, op = np.unique(spans.op, return_inverse=True)
    used, action = np.unique(spans.action, return_inverse=True)
    shades = shades_of(spans)
    stuck_s = stuck_since_s(outcome, row.rank) if row.stream == MAIN else None
    return {
        "title": _short(row.title),
        "rank": row.rank,
        "number": int(outcome.rank_numbers[row.rank]),  # a trace may lack some ranks
        "computes": row.stream == MAIN,
        "names": row.stream == phases.LANE,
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


def _op(op: Op) -> tuple[str, str] | tuple[str, str, str, float]:
    """Its name and its size in words. Generation adds the text on its bar, and its batch."""
    if detail := phases.detail_of(op):
        return op.name, detail, phases.label_of(op), phases.batch_of(op)
    if isinstance(op, Transfer) and op.activity in AXES:
        kind = op.kind.replace("_", "-")
        how = f"{kind} of " * (op.kind != "send_recv" and kind not in op.name)
        return _short(op.name), f"{how}{format_bytes(op.size_bytes)} on {op.axis}"
    return _short(op.name), ""


def _short(text: str) -> str:
    return printable(text[:_LETTERS])
