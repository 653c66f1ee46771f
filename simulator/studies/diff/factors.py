"""Calibration factors from a trace, each measured by the part of the step that it scales."""

from dataclasses import replace
from math import log
from pathlib import Path

import numpy as np

from simulator.measured.traces.run import TracedRun, read_run
from simulator.scenario.resolve.setup import Setup, prepare
from simulator.scenario.schema.calibration import FACTOR_RANGE
from simulator.simulation.jobs import Progress, simulate
from simulator.studies.diff.pairing import Pairing, checked_against, paired
from simulator.studies.variants import varied

_ROUNDS = 10
_CLOSE = 0.004  # in the logarithm of a time
_LEAST_SHARE = 0.01  # of the step; a smaller part says too little about its factor
_LEAST_SLOPE, _MOST_SLOPE = 0.2, 20  # of the logarithm of a time against that of its factor


def factors_from_trace(
    setup: Setup, path: Path, progress: Progress = lambda doing, done: None
) -> dict[str, float]:
    """The factors with which the scenario's kernels, transfers and host take the traced times.

    A factor scales only some of its part's time, so each is found by the secant method.
    """
    run = checked_against(read_run(path, progress), setup)
    factors: dict[str, float] = {}
    last: dict[str, tuple[float, float]] = {}
    for number in range(_ROUNDS):
        progress(f"fitting to the trace, round {number + 1}", None)
        keys = {f"calibration.{name}": factor for name, factor in factors.items()}
        trial = prepare(varied(setup.source, keys))
        times_s = _times_s(paired(run, simulate(replace(trial, neighbours=()))))
        if not factors:
            least_s = _LEAST_SHARE * run.step_time_s
            own = trial.cost_model.factors._asdict() | {"network": 1.0}
            factors = {name: own[name] for name, pair in times_s.items() if pair[0] > least_s}
            if "network" in factors:  # the scenario's own is replaced, so start again without it
                continue
        misses = {n: log(max(times_s[n][1], 1e-3 * times_s[n][0]) / times_s[n][0]) for n in factors}
        for name, miss in misses.items():
            now = log(factors[name])
            before, missed = last.get(name, (now, miss))
            slope = (miss - missed) / (now - before) if abs(now - before) > _CLOSE else 1
            move = np.clip(-miss / np.clip(slope, _LEAST_SLOPE, _MOST_SLOPE), -0.7, 0.7)
            last[name] = now, miss
            factors[name] = float(np.clip(np.exp(now + move), *FACTOR_RANGE))
        if all(abs(log(factors[name]) - last[name][0]) < _CLOSE for name in factors):
            break
    # A factor that ran to the end of its range does not move its part in this job.
    return {n: round(x, 3) for n, x in factors.items() if FACTOR_RANGE[0] < x < FACTOR_RANGE[1]}


def _times_s(pairing: Pairing) -> dict[str, tuple[float, float]]:
    """For each factor that the trace measures: its part's time, measured and simulated."""
    found = pairing.typical_s(lambda x: x.kernels_s | {"launch": x.parts_s["host"]})
    # With ranks missing, a transfer may include the wait for them.
    if all(match.is_exact for match in pairing.measured.matches):
        found["network"] = _transfers_s(pairing.measured), _transfers_s(pairing.simulated)
    return found


def _transfers_s(run: TracedRun) -> float:
    total_ns = sum(match.transfer_ns * len(match.members) for match in run.matches)
    return run.traces[0].per_step_s(total_ns / len(run.traces))
