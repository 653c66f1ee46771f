"""A traced run beside the same ranks of a simulated one, both divided up by the same code."""

import json
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from statistics import fmean
from typing import NamedTuple

import numpy as np

from schedules.mesh import Mesh
from simulator.errors import Problem, ScenarioError
from simulator.measured.traces.events import Events
from simulator.measured.traces.labels import Label
from simulator.measured.traces.parts import Figures
from simulator.measured.traces.rank_trace import RankTrace
from simulator.measured.traces.run import TracedRun
from simulator.outcome.outcome import Outcome
from simulator.scenario.resolve.setup import Setup
from simulator.views.traces.kineto import whole_trace

_SLOW = 0.03  # a rank that needs this much more of a step than the others is a straggler


class Excess(NamedTuple):
    """How much longer a rank takes over its own work than a typical rank."""

    compute_s: float
    host_s: float


@dataclass(frozen=True, eq=False)
class Pairing:
    """The two runs have the same ranks, in the same order."""

    measured: TracedRun
    simulated: TracedRun

    @cached_property
    def excess_s(self) -> list[Excess]:
        """For each rank: its computing and its host delays, beyond those of a typical rank.

        Ranks differ by design too, as stages do, so each is first set against its simulation.
        """
        real, ours = (
            np.array([(each.compute_s, each.parts_s["host"]) for each in run.figures]).T
            for run in (self.measured, self.simulated)
        )
        ratio = np.quantile(real[0] / np.maximum(ours[0], 1e-12), 0.5, method="lower")
        host_s = real[1] - ours[1]
        host_s -= np.quantile(host_s, 0.5, method="lower")
        return list(map(Excess, (real[0] - ratio * ours[0]).tolist(), host_s.tolist()))

    @cached_property
    def stragglers(self) -> list[int]:
        """The places of the ranks that hold the others up, the slowest first."""
        least_s = _SLOW * self.measured.step_time_s
        totals_s = list(map(sum, self.excess_s))
        slow = [place for place, total_s in enumerate(totals_s) if total_s > least_s]
        return sorted(slow, key=lambda place: -totals_s[place])[: len(totals_s) - 1]

    def typical_s(
        self, read: Callable[[Figures], dict[str, float]]
    ) -> dict[str, tuple[float, float]]:
        """Some times, as means over the other ranks: each measured, and simulated."""
        real, ours = (
            [read(each) for place, each in enumerate(run.figures) if place not in self.stragglers]
            for run in (self.measured, self.simulated)
        )
        return {k: (fmean(x[k] for x in real), fmean(x[k] for x in ours)) for k in real[0]}


def checked_against(run: TracedRun, setup: Setup) -> TracedRun:
    """The run, with the axes of its groups as the scenario's layout has them.

    It is refused if it cannot be a whole step of that scenario.
    """
    gpus, first = len(setup.gpus), run.traces[0]
    if (run.world_size or gpus) != gpus or max(run.ranks) >= gpus:
        size = run.world_size or max(run.ranks) + 1
        cause = f"is of a run on {size:,} GPUs, but the scenario has {gpus:,}"
        raise ScenarioError(Problem("", cause, "describe the job that was traced", first.file))
    if not all(trace.step_count for trace in run.traces):
        fix = "write it again without --time, and with fewer --ranks"
        raise ScenarioError(Problem("", "holds only a part of a simulated run", fix, first.file))
    mesh = setup.job.mesh
    traces = [replace(t, labels=[_on_mesh(each, mesh) for each in t.labels]) for t in run.traces]
    return TracedRun(run.name, traces)


def _on_mesh(label: Label, mesh: Mesh) -> Label:
    """A group whose ranks differ only in tp, cp or pp belongs to that axis."""
    if not (each := label.collective) or each.kind == "all_to_all":
        return label
    words = each.group[1].strip("[]").split(",")[:2]
    if len(words) < 2 or not all(word.strip().isdecimal() and len(word) < 9 for word in words):
        return label
    places = [np.argwhere(mesh.grid == int(word)) for word in words]
    if all(map(len, places)):
        differs = dict(zip(("pp", "dp", "cp", "tp"), (places[0] != places[1])[0]))
        for axis in ("tp", "cp", "pp"):
            if differs[axis] and each.group_size == getattr(mesh, axis):
                return label._replace(collective=each._replace(axis=axis))
    return label


def paired(run: TracedRun, outcome: Outcome) -> Pairing:
    """The run beside the traces that the simulation would write for its ranks."""
    if outcome.abort:
        raise ScenarioError(Problem("faults", "abort the job, so it has no step", "remove them"))
    return Pairing(run, TracedRun(outcome.name, [_traced(outcome, rank) for rank in run.ranks]))


def _traced(outcome: Outcome, rank: int) -> RankTrace:
    document, events = json.loads(whole_trace(outcome, rank)), Events(outcome.name)
    for event in document["traceEvents"]:
        events.take(event)
    return events.trace(document["distributedInfo"])
