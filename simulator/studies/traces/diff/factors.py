"""Calibration factors from a trace, each measured by the part of the step that it scales."""

from collections.abc import Sequence
from math import log
from pathlib import Path

import numpy as np

from simulator.errors import Problem
from simulator.measured.traces.run import read_run
from simulator.outcome.trust.shares import by_link_factor
from simulator.scenario.resolve.setup import Setup, prepare
from simulator.scenario.schema.calibration import FACTOR_RANGE
from simulator.simulation.jobs import Progress, simulate
from simulator.studies.traces.diff.pairing import Pairing, checked_against, paired

_ROUNDS = 10
_CLOSE = 0.004  # in the logarithm of a time
_LEAST_SHARE = 0.01  # of the step; a smaller part says too little about its factor
_LEAST_SLOPE, _MOST_SLOPE = 0.2, 20  # of the logarithm of a time against that of its factor


def factors_from_trace(
    setup: Setup, paths: Sequence[Path], progress: Progress, warnings: list[Problem]
) -> dict[str, float]:
    """The factors with which an uncalibrated scenario's parts take the traced times.

    `paths` are one folder, or the files of one run's ranks. A factor scales only some of its part's
    time, so each is found by the secant method.
    """
    path, *more = paths
    run = checked_against(read_run(path, progress, *more), setup)
    factors: dict[str, float] = {}
    last: dict[str, tuple[float, float]] = {}
    for number in range(_ROUNDS):
        progress(f"fitting to the trace, round {number + 1}", None)
        keys = {f"calibration.{name}": factor for name, factor in factors.items()}
        pairing = paired(run, simulate(prepare(setup.source.changed(keys))))
        times_s = _times_s(pairing, setup)
        least_s = _LEAST_SHARE * run.step_time_s
        factors = factors or {name: 1.0 for name, pair in times_s.items() if pair[0] > least_s}
        factors = {name: factor for name, factor in factors.items() if name in times_s}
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
    notes = pairing.notes + run.notes
    if slow := ", ".join(str(run.ranks[place]) for place in pairing.stragglers):
        notes.append(f"Stragglers are left out, and launch is not fitted: rank {slow}.")
    warnings += [Problem("", note, where=str(path)) for note in notes]
    least, most = FACTOR_RANGE
    for name in [name for name, factor in factors.items() if not least < factor < most]:
        cause = f"no {name} factor gives the traced time, so it is not fitted"
        warnings.append(Problem("", cause, "look at `clustersim diff`", str(path)))
        del factors[name]
    return {name: round(factor, 3) for name, factor in factors.items()}


def _times_s(pairing: Pairing, setup: Setup) -> dict[str, tuple[float, float]]:
    """The measured and the simulated time of each factor's part, if the trace has that part."""
    found = pairing.typical_s(
        lambda x: (
            x.kernels_s
            | {"launch": x.parts_s["host"]}
            | by_link_factor(setup, x.transfers_s.values())
        )
    )
    if not all(match.is_exact for match in pairing.measured.matches):
        # With ranks missing, a transfer may include the wait for them.
        del found["network"], found["scale_up"]
    if pairing.stragglers:
        del found["launch"]  # a host gains a lead while its GPU waits for one
    return found
