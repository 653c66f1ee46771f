"""The critical path, laid on the rows of a chart."""

from typing import NamedTuple

import numpy as np

from schedules.ops import MAIN
from simulator.engine.inputs import NS
from simulator.outcome.outcome import Outcome
from simulator.views.data.chart import Chart


class Leg(NamedTuple):
    start_s: float
    end_s: float
    row: int  # an index into the chart's rows


def legs_of(outcome: Outcome, chart: Chart, job: int = 0, least_s: float = 0) -> list[Leg]:
    """In order of time, with gaps where the path is on a rank unlike any that is shown.

    A transfer briefer than `least_s` stays on its rank's computing row.
    """
    places: dict[tuple[int, str], int] = {}  # by simulated rank and stream
    for number, row in enumerate(chart.rows):
        if row.job == job:
            rank = outcome.figures(row.rank).actor.rank
            streams = {row.spans.ops[op].stream for op in np.unique(row.spans.op).tolist()}
            for stream in (row.stream, *streams):
                places.setdefault((rank, stream), number)
    legs: list[Leg] = []
    for segment in outcome.critical_path:
        start_s = max(segment.start_ns / NS, chart.window[0])
        end_s = min(segment.end_ns / NS, chart.window[1])
        place = places.get((segment.rank, segment.stream if end_s - start_s >= least_s else MAIN))
        if place is None or end_s <= start_s:
            continue
        if legs and legs[-1].row == place and legs[-1].end_s == start_s:
            start_s = legs.pop().start_s
        legs.append(Leg(start_s, end_s, place))
    return legs
