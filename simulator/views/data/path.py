"""The critical path, laid on the rows of a chart."""

from typing import NamedTuple

import numpy as np

from schedules.ops import MAIN
from simulator.engine.inputs import NS
from simulator.outcome.outcome import Outcome
from simulator.views.data.chart import Chart


class PathLine(NamedTuple):
    """A span of time for which the path stays on one row."""

    start_s: float
    end_s: float
    row: int  # an index into the chart's rows


def path_lines(outcome: Outcome, chart: Chart, job: int = 0, least_s: float = 0) -> list[PathLine]:
    """The path in order of time, with gaps where it is on a rank unlike any that is shown.

    A transfer briefer than `least_s` stays on its rank's computing row.
    """
    places: dict[tuple[int, str], int] = {}  # by simulated rank and stream
    for number, row in enumerate(chart.rows):
        if row.job == job:
            rank = outcome.figures(row.rank).rank
            streams = {row.spans.ops[op].stream for op in np.unique(row.spans.op).tolist()}
            for stream in (row.stream, *streams):
                places.setdefault((rank, stream), number)
    ops, op, _, start_ns, end_ns, ranks = outcome.critical_path.segments
    start_s = np.maximum(start_ns / NS, chart.window[0])
    end_s = np.minimum(end_ns / NS, chart.window[1])
    names = {name: n for n, name in enumerate(dict.fromkeys([MAIN, *(o.stream for o in ops)]))}
    stream_of = np.array([names[each.stream] for each in ops], int)[op]
    rows = np.full((outcome.gpus, len(names)), -1)
    for (rank, stream), number in places.items():
        if stream in names:
            rows[rank, names[stream]] = number
    row_of = rows[ranks, np.where(end_s - start_s >= least_s, stream_of, names[MAIN])]
    shown = (row_of >= 0) & (end_s > start_s)
    start_s, end_s, row_of = start_s[shown], end_s[shown], row_of[shown]
    if not len(row_of):
        return []
    breaks = np.flatnonzero((row_of[1:] != row_of[:-1]) | (start_s[1:] != end_s[:-1]))
    firsts, lasts = np.append(0, breaks + 1), np.append(breaks, len(row_of) - 1)
    columns = start_s[firsts], end_s[lasts], row_of[firsts]
    return list(map(PathLine, *(column.tolist() for column in columns)))
