"""Where to zoom in, when a whole step has too many ops to tell apart."""

from collections.abc import Sequence

import numpy as np

from schedules.ops import MAIN
from simulator.outcome.outcome import Outcome
from simulator.views.data.bars import pass_starts
from simulator.views.data.chart import Chart
from simulator.views.data.ranks import faulty_ranks, representatives
from simulator.views.data.spans import Window, spans_of, whole_run

_LEGIBLE_OPS = 300  # on one computing row
_OPS_SHOWN = 32  # few enough that transfers have room for their names
_RANKS_SHOWN = 3
_PASSES_A_STAGE = 6  # twice what it takes to fill a pipeline
_END_PASSES, _END_SHARE = 44, 0.3  # the most that a zoom on one end of the run shows


def detail_ranks(outcome: Outcome) -> list[int]:
    """Choose ranks to zoom in on: a faulty rank or the pipeline's middle, and those after it."""
    shown, faulty = representatives(outcome)[0], set(faulty_ranks(outcome))
    first = next((i for i, rank in enumerate(shown) if rank in faulty), (len(shown) - 1) // 2)
    return shown[first : first + _RANKS_SHOWN]


def end_windows(outcome: Outcome, chart: Chart) -> list[Window]:
    """Choose the times that show a pipeline filling and draining, if the chart pools its passes."""
    if not chart.pooled or len(outcome.stages) < 2 or outcome.abort or outcome.phases:
        return []
    rows = [row.spans.where(row.spans.step >= 0) for row in chart.rows if row.stream == MAIN]
    passes = max(rows, key=len)
    pass_s = float((passes.end_s - passes.start_s).sum()) / len(pass_starts(passes))
    start_s, end_s = chart.window
    shown = min(_END_PASSES, _PASSES_A_STAGE * len(outcome.stages))
    length_s = min(shown * pass_s, _END_SHARE * (end_s - start_s))
    # What follows the last pass, such as the gradients' sum, may be longer than the zoom.
    drained_s = min(end_s, max(row.end_s.max(initial=0) for row in rows) + length_s / 8)
    return [(start_s, start_s + length_s), (drained_s - length_s, drained_s)]


def detail_window(outcome: Outcome, ranks: Sequence[int]) -> Window | None:
    """Choose a time to zoom in on, from the first rank's middle pass. None if no zoom is needed."""
    spans = spans_of(outcome, ranks[0], whole_run(outcome))
    spans = spans.where(np.array([op.stream == MAIN for op in spans.ops], bool)[spans.op])
    if len(spans) <= _LEGIBLE_OPS:
        return None
    starts = pass_starts(spans)
    first = starts[starts <= len(spans) // 2][-1]
    return float(spans.start_s[first]), float(spans.end_s[first + _OPS_SHOWN - 1])
