"""Which ranks and times a trace holds. A whole run would be too much for the tools that read it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from simulator.outcome.outcome import Outcome
from simulator.units import format_time
from simulator.views.data.ranks import MOST_RANKS, faulty_ranks, representatives
from simulator.views.data.spans import Spans, Window, in_time_order, spans_of, whole_run

MOST_OPS = 200_000  # about 25 MB


@dataclass(frozen=True, eq=False)
class Traced:
    """The ops of one rank that go into a trace."""

    job: Outcome
    rank: int
    spans: Spans  # in order of time


@dataclass(frozen=True)
class Selection:
    """The ranks and the time that a trace holds, with a warning if any were left out."""

    ranks: list[Traced]
    window: Window
    warning: str = ""


def select(outcome: Outcome, ranks: Sequence[int] = (), time_s: Window | None = None) -> Selection:
    """Choose at most MOST_OPS ops to trace.

    Without `ranks`, drop ranks before shortening the time.
    """
    start_s, end_s = window = time_s or whole_run(outcome)
    if ranks:
        chosen = [traced(outcome.jobs[0], rank, window) for rank in dict.fromkeys(ranks)]
    else:
        most = MOST_OPS // len(outcome.jobs)
        chosen = [each for job in outcome.jobs for each in _within(job, window, most)]
    starts_s = np.concatenate([each.spans.start_s for each in chosen])
    if len(starts_s) <= MOST_OPS:
        return Selection(chosen, window)
    end_s = float(np.partition(starts_s, MOST_OPS)[MOST_OPS])
    for number, each in enumerate(chosen):
        kept = each.spans.where(each.spans.start_s < end_s)
        chosen[number] = replace(each, spans=replace(kept, end_s=np.minimum(kept.end_s, end_s)))
    warning = f"The trace ends at {format_time(end_s)}, after {MOST_OPS:,} ops."
    return Selection(chosen, (start_s, end_s), f"{warning} Choose fewer ranks, or a later time.")


def _within(job: Outcome, window: Window, most_ops: int) -> list[Traced]:
    """A faulty rank or the first, and as many of its neighbours as there is room for."""
    ranks, faulty = representatives(job)[0], faulty_ranks(job)
    anchor = next((rank for rank in ranks if rank in faulty), ranks[0])
    if len(stages := job.stages) > MOST_RANKS:
        # The timeline skips stages, but a send can be followed only to the next one.
        ranks = stages[:, np.argwhere(stages == anchor)[0, 1]].tolist()
    taken: dict[int, Traced] = {}
    for place in np.argsort(abs(np.arange(len(ranks)) - ranks.index(anchor)), kind="stable"):
        each = traced(job, ranks[place], window)
        most_ops -= len(each.spans)
        if most_ops < 0 and len(taken) >= 2:
            break
        taken[place] = each
    return [taken[place] for place in sorted(taken)]


def traced(job: Outcome, rank: int, window: Window) -> Traced:
    """The ops of one rank in a window."""
    return Traced(job, rank, in_time_order(spans_of(job, rank, window, instant_sends=True)))
