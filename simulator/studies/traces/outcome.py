"""A traced step as an outcome, so that the tables and views of a simulation show it too."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from schedules.ops import Instruction, Program
from simulator.engine.fold.classes import build_system
from simulator.engine.inputs import Conditions
from simulator.engine.record import RankRecord, Record, Times
from simulator.measured.traces.programs import MOST_OPS, TimeFactors, TracedPrograms, common_steps
from simulator.measured.traces.run import TracedRun
from simulator.outcome.critical_path import CriticalPath
from simulator.outcome.outcome import Outcome


@dataclass(frozen=True, eq=False, kw_only=True)
class TracedOutcome(Outcome):
    """A real step, as a profiler timed it. It knows neither links nor memory."""

    numbers: Sequence[int]  # of the ranks that were traced
    late: int | None

    @property
    def rank_numbers(self) -> Sequence[int]:
        return self.numbers

    @property
    def late_rank(self) -> int | None:
        return self.late

    @cached_property
    def critical_path(self) -> CriticalPath:
        """An empty path. The record lacks the host's ops, so a path would end at the first gap."""
        return CriticalPath(self.record, None)


def measured_outcome(run: TracedRun) -> TracedOutcome:
    """The step of median length, with its recorded times on one clock. Nothing is replayed."""
    names = [name for name, ops in common_steps(run) if ops <= MOST_OPS]
    lengths_ns = {step.name: step.end_ns - step.start_ns for step in run.traces[0].steps}
    name = sorted(names, key=lengths_ns.__getitem__)[len(names) // 2]
    programs = TracedPrograms(run, [name])
    ops = (
        tuple(Instruction(programs.op(n, node, TimeFactors()), node.needs) for node in graph.nodes)
        for n, graph in enumerate(programs.graphs)
    )
    job = programs.placed(list(map(Program, ops)))
    system = build_system(programs.free_links, [job], Conditions(), False)
    shifts_ns = [ns - graph.start_ns for ns, graph in zip(programs.starts_ns, programs.graphs)]
    times = {}
    for place, (trace, rank) in enumerate(zip(run.traces, system.ranks)):
        entries = [node.entry for node in programs.graphs[place].nodes]
        posted_ns = trace.start_ns[entries] + shifts_ns[place]
        start_ns = posted_ns.copy()
        for index, entry in enumerate(entries):
            if match := programs.match_of.get((place, entry)):
                last_ns = max(run.traces[p].start_ns[e] + shifts_ns[p] for p, e in match.members)
                start_ns[index] = last_ns + match.shortest_ns - match.transfer_ns
        end_ns = np.maximum(trace.end_ns[entries] + shifts_ns[place], start_ns)
        times[rank.lowered] = Times(
            *(np.maximum(x, 0)[None] for x in (posted_ns, start_ns, end_ns))
        )
    ranks = [RankRecord(each, 0, np.full(len(each.lowered), -1), True) for each in system.ranks]
    last_ns = max(int(each.end_ns.max()) for each in times.values())
    title = run.name if name == "all" else f"{run.name}, step {name}"
    record = Record(system, ranks, times, [], last_ns)
    return TracedOutcome(title, record, job, numbers=run.ranks, late=run.late)
