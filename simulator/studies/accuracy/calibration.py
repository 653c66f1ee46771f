"""Fit the calibration factors to a user's own runs.

The factors move freely together, and apart only as far as the runs call for. One run therefore
scales all alike, and many runs of different shapes tell the factors apart.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from simulator.errors import Problem, ScenarioError
from simulator.scenario.schema.calibration import FACTOR_RANGE, FACTORS
from simulator.simulation.jobs import Progress
from simulator.studies.accuracy.run_tables import Run
from simulator.studies.accuracy.validation import predict
from simulator.studies.workers import Failure
from topologies.network import Floats

_PROBE_STEP = 0.2  # of a factor's logarithm, to find each run's slope
_NOISE = 0.02  # the expected error of a measurement
_SPREAD_BETWEEN_FACTORS = 0.15  # the prior's standard deviation of one factor against the others
_SPREAD_OF_ALL = 1.0  # and of all the factors together
_ROUNDS = 4
_CONVERGED = 0.003


def calibrate(
    runs: Sequence[Run],
    overrides: dict[str, Any],
    progress: Progress,
    held: Mapping[str, float] | None = None,
) -> dict[str, Any]:
    """Fit the factors to the timed runs, and return them with each run's error before and after.

    The factors in `held` were measured apart, and keep their values.
    """
    held = held or {}
    timed = [run for run in runs if run.measured.step_time]
    if not timed:
        fix = "give at least one run a measured.step_time"
        raise ScenarioError(Problem("", "has no step time to fit to", fix, str(runs[0].path)))
    measured = np.log([run.measured.step_time or 0 for run in timed])

    def errors(points: Floats, doing: str) -> Floats:
        """Of the logarithm: a row for each set of factors, a column for each run."""
        sets = [{f"calibration.{n}": float(x) for n, x in zip(FACTORS, np.exp(p))} for p in points]
        times_s = []
        for result in predict([(r, overrides | s) for s in sets for r in timed], progress, doing):
            if isinstance(result, Failure):
                raise ScenarioError(Problem("", result.reason))
            times_s.append(max(result["step_time_s"], 1e-9))
        return np.asarray(np.log(times_s).reshape(len(points), -1) - measured)

    best = np.log([held.get(name, 1.0) for name in FACTORS])
    free = np.eye(len(FACTORS))[[name not in held for name in FACTORS]]  # a row for each
    count = len(free)
    probed = errors(np.vstack([best, best + _PROBE_STEP * free]), "finding slopes")
    after = probed[0]
    before = errors(np.zeros((1, len(FACTORS))), "simulating")[0] if held else after
    slopes = (probed[1:] - after).T / _PROBE_STEP
    prior = np.linalg.inv(_SPREAD_BETWEEN_FACTORS**2 * np.eye(count) + _SPREAD_OF_ALL**2)
    for number in range(_ROUNDS):
        weights = 1 / (_NOISE * np.maximum(_NOISE, np.abs(after)))  # outliers weigh less
        normal = slopes.T * weights @ slopes + prior
        step = np.linalg.solve(normal, -(slopes.T * weights @ after + prior @ free @ best))
        moved = np.log(np.clip(np.exp(best + step @ free), *FACTOR_RANGE).round(3))
        if np.abs(moved - best).max() < _CONVERGED:
            break
        best, after = moved, errors(moved[None], f"fitting, round {number + 1}")[0]

    before, after = np.expm1(before), np.expm1(after)
    return {
        "version": 1,
        "factors": {name: round(float(x), 3) for name, x in zip(FACTORS, np.exp(best))},
        "median_error_before": float(np.median(np.abs(before))),
        "median_error_after": float(np.median(np.abs(after))),
        "runs": [
            {"id": run.id, "error_before": float(old), "error_after": float(new)}
            for run, old, new in zip(timed, before, after)
        ],
    }
