"""What the step simulator says of the job: healthy, slowed by a fault, or with fewer replicas."""

from bisect import bisect_left
from dataclasses import replace
from functools import cache

from simulator.errors import ScenarioError, refuse
from simulator.measured.recordings.setup import RecordedSetup
from simulator.scenario.resolve.setup import Setup
from simulator.scenario.schema.faults import Fault
from simulator.scenario.schema.fields import validated
from simulator.simulation.jobs import Progress
from simulator.simulation.sources import AnyOutcome, AnySetup, simulate_any, with_faults
from simulator.studies.goodput.extent import extent_of

_FAULT_KEY = "reliability.slowdowns.fault"
_STRAGGLER = {"kind": "straggler", "rank": 0, "slowdown": 1.5}


def slowed_step_s(setup: AnySetup, progress: Progress) -> float:
    """Simulate a step under the scenario's recurring slowdown, and return its time."""
    fault = setup.scenario.reliability.slowdowns.fault or validated(Fault, _STRAGGLER)
    for name in {"at", "until"} & set(fault.given()):
        raise refuse(f"{_FAULT_KEY}.{name}", "a slowdown's times are drawn", "remove it")
    try:
        outcome = simulate_any(with_faults(setup, fault), progress=progress, briefly=True)
    except ScenarioError as error:
        own = (p._replace(key=p.key.replace("faults.0", _FAULT_KEY)) for p in error.problems)
        raise ScenarioError(*(problem._replace(where="") for problem in own)) from None
    if outcome.record.abort:
        fix = "use a fault that only slows it, and put this one under reliability.failures"
        raise refuse(_FAULT_KEY, "aborts the job", fix)
    return outcome.step_time_s


class ElasticSpeeds:
    """The job's speed on fewer replicas, each with its usual batch.

    Steps are simulated on demand.

    A large job could meet a hundred sizes, so beyond the first few only some are simulated, and
    the step time is interpolated between them.
    """

    def __init__(self, setup: AnySetup, healthy: AnyOutcome, progress: Progress) -> None:
        self._setup, self._healthy, self._progress = with_faults(setup), healthy, progress
        mesh = self._mesh = extent_of(setup).mesh
        self._sizes = [
            dp
            for dp in range(1, mesh.dp + 1)
            if mesh.tp * mesh.cp * dp % (mesh.ep * mesh.expert_tp) == 0
            and mesh.cp * dp % (mesh.shard_group or 1) == 0
        ]
        if isinstance(setup, RecordedSetup):
            resized = (replace(setup.resizing, gpus=mesh.tp * dp) for dp in self._sizes)
            self._sizes = [each.gpus // mesh.tp for each in resized if not each.obstacle]
        places = [n for n in range(len(self._sizes)) if n < 8 or n.bit_count() == 1]
        self._simulated = sorted({self._sizes[0], *(self._sizes[-1 - n] for n in places)})
        self._step_s = cache(self._simulate)
        self.speed = cache(self._speed)

    @property
    def can_shrink(self) -> bool:
        return len(self._sizes) > 1

    def _speed(self, replicas: int) -> float:
        """Throughput with at most this many replicas, over the whole job's. 0 if it cannot run."""
        dp = max((size for size in self._sizes if size <= replicas), default=0)
        if not dp:
            return 0.0
        place = bisect_left(self._simulated, dp)
        above = self._simulated[place]
        below = dp if above == dp else self._simulated[place - 1]
        above_s, below_s = self._step_s(above), self._step_s(below)
        if above_s is None or below_s is None:
            return 0.0
        step_s = below_s + (above_s - below_s) * (dp - below) / max(above - below, 1)
        # A smaller job may be the quicker one, but the plan is to run the whole.
        return min(1.0, dp / self._sizes[-1] * self._healthy.step_time_s / step_s)

    def _simulate(self, dp: int) -> float | None:
        """Return the step time on `dp` replicas, or None if the larger shards no longer fit."""
        setup = self._setup
        if dp == self._mesh.dp:
            return self._healthy.step_time_s
        mesh = replace(self._mesh, dp=dp)
        smaller = replace(setup, gpus=setup.gpus[: mesh.size])
        if isinstance(smaller, Setup):
            smaller = replace(smaller, job=replace(smaller.job, mesh=mesh))
        outcome = simulate_any(
            smaller, progress=lambda s, x: self._progress(f"{s}, dp {dp}", x), briefly=True
        )
        return outcome.step_time_s if outcome.fits or not self._healthy.fits else None
