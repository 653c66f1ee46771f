"""Where to zoom in, when a whole step has too many ops to tell apart."""

from collections.abc import Sequence

import numpy as np

from schedules.ops import MAIN
from simulator.outcome.outcome import Outcome
from simulator.views.data.bars import pass_starts
from simulator.views.data.chart import faulty_ranks, representatives
from simulator.views.data.spans import Window, spans_of, whole_run

_LEGIBLE_OPS = 300  # on one computing row
_OPS_SHOWN = 32  # few enough that transfers have room for their names
_RANKS_SHOWN = 3


def detail_ranks(outcome: Outcome) -> list[int]:
    """Choose ranks to zoom in on: a faulty rank or the pipeline's middle, and those after it."""
    shown, faulty = representatives(outcome)[0], set(faulty_ranks(outcome))
    first = next((i for i, rank in enumerate(shown) if rank in faulty), (len(shown) - 1) // 2)
    return shown[first : first + _RANKS_SHOWN]


def detail_window(outcome: Outcome, ranks: Sequence[int]) -> Window | None:
    """Choose a time to zoom in on, from the first rank's middle pass. None if no zoom is needed."""
    spans = spans_of(outcome, ranks[0], whole_run(outcome))
    spans = spans.where(np.array([op.stream == MAIN for op in spans.ops], bool)[spans.op])
    if len(spans) <= _LEGIBLE_OPS:
        return None
    starts = pass_starts(spans)
    first = starts[starts <= len(spans) // 2][-1]
    return float(spans.start_s[first]), float(spans.end_s[first + _OPS_SHOWN - 1])
