"""Step time against memory: every named schedule, and the searched order at a range of limits."""

from typing import NamedTuple

import numpy as np

from simulator.errors import refuse
from simulator.interpreter import gc_paused
from simulator.scenario.resolve.setup import Setup
from simulator.simulation.auto.choice import Tried, chooser_for

_LIMITS = 12


class Front(NamedTuple):
    """The searched points are in order of memory, and each is quicker than the one before."""

    name: str
    named: list[Tried]
    searched: list[Tried]


@gc_paused()
def front_of(setup: Setup) -> Front:
    """Search at memory limits from the least that any order needs to that of the quickest."""
    if setup.job.mesh.pp == 1:
        raise refuse("parallel.pp", "is 1, so there are no schedules to compare", "raise it")
    chooser = chooser_for(setup, setup)
    candidates = chooser.candidates
    usual = [each for chunks in candidates.usual_chunks for each in candidates.named(chunks)]
    named = [chooser.tried(each) for each in usual]
    least = min(chooser.tried(each).peak_bytes for each in candidates.leanest())
    found = [chooser.best(float("inf"))[0]]
    most = found[0].peak_bytes
    # A search takes seconds, so none is made at a limit that the last one's answer keeps to.
    for limit in np.linspace(most, least, _LIMITS).tolist():
        if least <= limit < found[-1].peak_bytes:
            found.append(chooser.best(limit)[0])
    # The line also passes through or below each named schedule that `auto` could choose.
    for each in sorted(named, key=lambda each: each.peak_bytes):
        leaner = (other for other in found if other.peak_bytes <= each.peak_bytes)
        is_matched = any(other.step_time_s <= each.step_time_s for other in leaner)
        if least <= each.peak_bytes <= most and not is_matched:
            found.append(chooser.best(each.peak_bytes)[0])
    searched: list[Tried] = []
    for each in sorted(found, key=lambda each: (each.peak_bytes, each.step_time_s)):
        if not searched or each.step_time_s < searched[-1].step_time_s:
            searched.append(each)
    return Front(setup.name, named, searched)
