"""A traced run beside the same ranks of a simulated one, both divided up by the same code."""

import json
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from statistics import fmean

import numpy as np

from schedules.mesh import Mesh
from schedules.ops import AXES
from simulator.errors import refuse, refuse_file
from simulator.measured.traces.events import Events
from simulator.measured.traces.labels import KERNEL_KINDS, Label
from simulator.measured.traces.parts import Figures
from simulator.measured.traces.rank_trace import RankTrace
from simulator.measured.traces.run import TracedRun
from simulator.outcome.described import DescribedOutcome
from simulator.scenario.resolve.setup import Setup
from simulator.units import format_bytes
from simulator.views.trace_writers.kineto import whole_trace

_SLOW = 0.02  # a rank that needs this much more of a step than the others is a straggler
_UNLIKE = 3  # a ratio of bytes on one axis that no choice of dtype explains
_MINOR = 0.05  # of the bytes on the busiest axis


@dataclass(frozen=True, eq=False)
class Pairing:
    """The two runs have the same ranks, in the same order."""

    measured: TracedRun
    simulated: TracedRun

    @cached_property
    def excess_s(self) -> list[dict[str, float]]:
        """Each rank's time in each kind of kernel, beyond what a typical rank would need.

        Ranks differ by design too, as stages do, so each is first set against its simulation.
        """
        real, ours = (
            np.array([[each.parts_s[kind] for kind in KERNEL_KINDS] for each in run.figures])
            for run in (self.measured, self.simulated)
        )
        ratios = np.quantile(real / np.maximum(ours, 1e-12), 0.5, axis=0, method="lower")
        return [dict(zip(KERNEL_KINDS, row)) for row in (real - ratios * ours).tolist()]

    @cached_property
    def stragglers(self) -> list[int]:
        """The places of the ranks whose kernels are slower than the others'."""
        least_s = _SLOW * self.measured.step_time_s
        slow = [n for n, each in enumerate(self.excess_s) if sum(each.values()) > least_s]
        return slow[: len(self.excess_s) - 1]

    def typical_s(
        self, read: Callable[[Figures], dict[str, float]]
    ) -> dict[str, tuple[float, float]]:
        """Some times, as means over the other ranks: each measured, and simulated."""
        real, ours = (
            [read(each) for place, each in enumerate(run.figures) if place not in self.stragglers]
            for run in (self.measured, self.simulated)
        )
        return {k: (fmean(x[k] for x in real), fmean(x[k] for x in ours)) for k in real[0]}

    @property
    def notes(self) -> list[str]:
        """A warning if the traced job does not send what the scenario's does."""
        real, ours = map(_sent_bytes, (self.measured, self.simulated))
        least_bytes = _MINOR * max([0, *real.values(), *ours.values()])
        odd = [
            f"{axis}, {format_bytes(real[axis])} against {format_bytes(ours[axis])}"
            for axis in AXES
            if max(real[axis], ours[axis]) > max(_UNLIKE * min(real[axis], ours[axis]), least_bytes)
        ]
        if not odd or any(each.collective.size_bytes is None for each in self.measured.matches):
            return []
        what = f"The trace's collectives differ from the scenario's: {'; '.join(odd)} a step."
        return [f"{what} Check that the scenario describes this job."]


def _sent_bytes(run: TracedRun) -> dict[str, float]:
    found = dict.fromkeys(AXES, 0.0)
    for each, members, *_ in run.matches:
        found[each.axis] += (each.size_bytes or 0) * len(members)
    return {a: x / len(run.traces) / run.traces[0].step_count for a, x in found.items()}


def checked_against(run: TracedRun, setup: Setup) -> TracedRun:
    """The run, with the axes of its groups as the scenario's layout has them.

    It is refused if it cannot be a whole step of that scenario.
    """
    gpus, first = len(setup.gpus), run.traces[0]
    if (run.world_size or gpus) != gpus or max(run.ranks) >= gpus:
        size = run.world_size or max(run.ranks) + 1
        cause = f"is of a run on {size:,} GPUs, but the scenario has {gpus:,}"
        raise refuse_file(first.file, cause, "describe the job that was traced")
    if not all(trace.step_count for trace in run.traces):
        fix = "write it again without --time, and with fewer --ranks"
        raise refuse_file(first.file, "holds only a part of a simulated run", fix)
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


def paired(run: TracedRun, outcome: DescribedOutcome) -> Pairing:
    """The run beside the traces that the simulation would write for its ranks."""
    if outcome.abort:
        raise refuse("faults", "abort the job, so it has no step", "remove them")
    return Pairing(run, TracedRun(outcome.name, [_traced(outcome, rank) for rank in run.ranks]))


def _traced(outcome: DescribedOutcome, rank: int) -> RankTrace:
    document, events = json.loads(whole_trace(outcome, rank)), Events(outcome.name)
    for event in document["traceEvents"]:
        events.take(event)
    return events.trace(document["distributedInfo"])
