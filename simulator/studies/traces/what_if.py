"""A traced run, replayed with one thing changed."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from simulator.engine.choice import Progress
from simulator.engine.inputs import NS, Conditions
from simulator.interpreter import gc_paused
from simulator.measured.traces.graph import Graph
from simulator.measured.traces.programs import MOST_OPS, TimeFactors, TracedPrograms, common_steps
from simulator.measured.traces.run import TracedRun
from simulator.simulation.placed import run_jobs

AS_RECORDED = "as recorded"


def trace_what_ifs(run: TracedRun, progress: Progress) -> list[dict[str, Any]]:
    """A row for the replay as recorded, then one for each change, the quickest first."""
    steps = common_steps(run)
    count = int(np.cumsum([ops for _, ops in steps]).searchsorted(MOST_OPS, "right"))
    progress("finding the dependencies", None)
    programs, times_s = TracedPrograms(run, [name for name, _ in steps[:count]]), {}
    count *= max(run.traces[0].step_count // len(run.traces[0].steps), 1)
    for change, factors in _changes(run, programs.graphs):
        progress(f"what if: {change}", None)
        with gc_paused():
            job = programs.placed([programs.with_host(*each) for each in enumerate(factors)])
            record = run_jobs(
                programs.free_links, [job], Conditions(), False, False, engine="simpy"
            )
        ends_ns = [record.program_times(rank).end_ns for rank in record.ranks]
        # A simulated step lasts until its last rank has finished; a real one is each rank's own.
        over_ranks = np.mean if run.traces[0].has_launches else np.max
        times_s[change] = float(over_ranks([x.max() - x[0] for x in ends_ns])) / NS / count
    recorded_s = times_s[AS_RECORDED]
    return [
        {"change": change, "step_time_s": time_s, "saving": 1 - time_s / (recorded_s or 1)}
        for change, time_s in sorted(times_s.items(), key=lambda x: (x[0] != AS_RECORDED, x[1]))
    ]


def _changes(run: TracedRun, graphs: Sequence[Graph]) -> Iterator[tuple[str, list[TimeFactors]]]:
    """Each what-if, with what multiplies each rank's times in it."""
    ranks = len(run.traces)
    yield AS_RECORDED, [TimeFactors()] * ranks
    yield "no host delays", [TimeFactors(host=0)] * ranks
    yield "kernels twice as fast", [TimeFactors(kernels=0.5)] * ranks
    if run.matches:
        yield "links twice as fast", [TimeFactors(transfers=0.5)] * ranks
    if (late := run.late) is not None and (peers := _same_stage(run, late)):

        def evened(times: Sequence[float]) -> float:
            others = [times[place] for place in peers]
            return min(float(np.median(others)) / times[late], 1) if times[late] else 1

        host = evened([sum(node.host_ns for node in graph.nodes) for graph in graphs])
        kernels = evened([each.compute_s for each in run.figures])
        factors = [TimeFactors()] * ranks
        factors[late] = TimeFactors(host, kernels)
        yield "no late rank", factors


def _same_stage(run: TracedRun, place: int) -> set[int]:
    """The other ranks that share a collective with this one, apart from the pipeline's."""
    found: set[int] = set()
    for match in run.matches:
        places = {each for each, _ in match.members}
        if place in places and match.collective.axis != "pp":
            found |= places
    return found - {place}
