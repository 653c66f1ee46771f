"""Copies the times of a replay that has ended into the arrays of a record."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import chain

import numpy as np

from schedules.ops import AXES
from simulator.engine.lower import Lowered
from simulator.engine.record import NEVER, Flows, RankRecord, Times
from simulator.engine.replay.sharing import FlowInterval
from simulator.engine.replay.state import ProgramState


def recorded_times(states: list[ProgramState]) -> tuple[list[RankRecord], dict[Lowered, Times]]:
    """The ranks and times of a record. A state that several uses of a block share is one row."""
    runs: dict[Lowered, list[ProgramState]] = defaultdict(list)
    rows: dict[ProgramState, int] = {}
    ranks = []
    for state in states:
        for each in (state, *dict.fromkeys(state.inner.values())):
            if each not in rows:
                rows[each] = len(runs[each.code.lowered])
                runs[each.code.lowered].append(each)
        block_rows = np.full(len(state.end), -1)
        block_rows[list(state.inner)] = list(map(rows.__getitem__, state.inner.values()))
        rank, finished = state.rank, not state.left
        ranks.append(
            RankRecord(rank.representative, rows[state], block_rows, finished, rank.died_ns)
        )
    return ranks, {lowered: _times(each) for lowered, each in runs.items()}


def _times(runs: list[ProgramState]) -> Times:
    lists = [run.posted for run in runs] + [run.start for run in runs] + [run.end for run in runs]
    shape = 3, len(runs), len(runs[0].end)
    times = np.fromiter(chain.from_iterable(lists), np.int64, np.prod(shape)).reshape(shape)
    origins_ns = np.array([run.parent.start[run.index] if run.parent else 0 for run in runs])
    np.subtract(times, origins_ns[:, None], out=times, where=times != NEVER)
    return Times(*times)


def recorded_flows(intervals: Sequence[FlowInterval], origins_ns: Sequence[int]) -> Flows:
    """The intervals as columns."""
    flow_set, state, axis, start_ns, end_ns, moved = zip(*intervals) if intervals else [()] * 6
    columns = flow_set, state, map(AXES.index, axis), start_ns, end_ns
    a, b, c, d, e = (np.fromiter(column, np.int64, len(intervals)) for column in columns)
    return Flows(a, b, c, d, e, np.array(moved, float), np.array(origins_ns, np.int64))
