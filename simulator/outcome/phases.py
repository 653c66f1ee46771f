"""When each named phase of a step ran, on one rank and in the whole job."""

from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from simulator.engine.record import NEVER, RankRecord, Record

# The phases of post-training, with the words for each.
PHASE_NAMES = {
    "generation": "generation",
    "log_probs": "log-probs",
    "reference": "reference",
    "teacher": "teacher",
    "critic": "critic",
    "update": "update",
    "sync": "weight sync",
}


def phase_name(key: str) -> str:
    """What users read for a key of `phases_s`."""
    return PHASE_NAMES.get(key, key)


class PhaseSpan(NamedTuple):
    """One run of a phase, from the start of its first op to the end of its last."""

    name: str
    step: int  # counted from 0, with any warm-up step
    start_ns: int
    end_ns: int
    place: int  # in the step's list of phases, which is the same on every rank


def rank_spans(record: Record, rank: RankRecord) -> list[PhaseSpan]:
    """The phases that a rank began, in order. An abort ends those that it interrupts."""
    _, starts_ns, ends_ns = record.program_times(rank)
    ends_ns = np.where(ends_ns == NEVER, record.end_ns, ends_ns)
    spans = []
    for name, step, place, ops in rank.representative.program.phases:
        if (begun := starts_ns[ops] != NEVER).any():
            times = int(starts_ns[ops][begun].min()), int(ends_ns[ops].max())
            spans.append(PhaseSpan(name, step, *times, place))
    return spans


def job_spans(ranks: Iterable[list[PhaseSpan]]) -> list[PhaseSpan]:
    """Each phase over all its ranks. It counts from when the last of them left the one before.

    So the phases of one pool of GPUs never overlap, and their times add.
    """
    runs: dict[tuple[int, int], list[tuple[PhaseSpan, int]]] = defaultdict(list)
    for spans in ranks:
        free_ns = 0
        for span in spans:
            runs[span.step, span.place].append((span, free_ns))
            free_ns = max(free_ns, span.end_ns)
    found = []
    for key in sorted(runs):
        own, frees_ns = zip(*runs[key])
        start_ns = max(min(span.start_ns for span in own), *frees_ns)
        end_ns = max(start_ns, *(span.end_ns for span in own))
        found.append(own[0]._replace(start_ns=start_ns, end_ns=end_ns))
    return found
