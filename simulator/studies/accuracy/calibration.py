"""Fit the calibration factors to a user's own runs, and say how well the runs determine them."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from simulator.errors import Problem, ScenarioError
from simulator.outcome.trust.traits import Traits
from simulator.scenario.schema.calibration import FACTOR_RANGE, FACTORS, Stack
from simulator.simulation.jobs import Progress
from simulator.studies.accuracy.posterior import Posterior, left_out_errors, posterior, scaled
from simulator.studies.accuracy.run_tables import Run
from simulator.studies.accuracy.validation import predict
from simulator.studies.workers import Failure
from topologies.network import Floats

# Each factor is raised by this, to find the share of each run that follows it. The host and the
# network are raised far, since they may be hidden behind the kernels until they are much slower.
_PROBES = np.array([2 if name in ("launch", "network") else 1.2 for name in FACTORS])
_ROUNDS = 4
_CONVERGED = 0.003


class Fit(NamedTuple):
    """The factors, and how each run fares with them."""

    posterior: Posterior
    shares: Floats  # of each run's calibrated step, by factor; zero for a factor that is held
    rows: list[dict[str, Any]]


def settings_of(factors: Floats) -> dict[str, Any]:
    """The overrides that put these factors in place of a scenario's own calibration."""
    return {"calibration": None} | {f"calibration.{n}": float(x) for n, x in zip(FACTORS, factors)}


def fit_runs(runs: Sequence[Run], progress: Progress, held: Mapping[str, float]) -> Fit:
    """Fit the factors to timed runs. Those in `held` were measured apart, and keep their values."""
    start = np.array([held.get(name, 1.0) for name in FACTORS])
    if not runs:
        shares = np.zeros((0, len(FACTORS)))
        return Fit(posterior(shares, np.zeros(0), held)._replace(factors=start), shares, [])
    measured = np.log([run.measured.step_time or 0 for run in runs])

    def errors(points: Floats, doing: str) -> Floats:
        """Of the logarithm: a row for each set of factors, a column for each run."""
        times_s = []
        for result in predict([(r, settings_of(p)) for p in points for r in runs], progress, doing):
            if isinstance(result, Failure):
                raise ScenarioError(Problem("", result.reason))
            times_s.append(max(result["step_time_s"], 1e-9))
        return np.asarray(np.log(times_s).reshape(len(points), -1) - measured)

    free = np.eye(len(FACTORS))[[name not in held for name in FACTORS]]  # a row for each
    probed = errors(np.vstack([start, start * _PROBES**free]), "finding slopes")
    best, after = start, probed[0]
    before = errors(np.ones((1, len(FACTORS))), "simulating")[0] if held else after
    shares = np.expm1(probed[1:] - after).T @ free / (_PROBES - 1)
    for number in range(_ROUNDS):
        # A step is not quite a sum of parts, so each replay corrects what the shares foretold.
        found = posterior(shares, scaled(shares, best / start) - after, held)
        moved = np.clip(start * found.factors, *FACTOR_RANGE).round(3)
        if np.abs(np.log(moved / best)).max() < _CONVERGED:
            break
        foretold = scaled(shares, moved / start) - scaled(shares, best / start)
        last, best, after = after, moved, errors(moved[None], f"fitting, round {number + 1}")[0]
        if np.abs(after - last - foretold).max() < _CONVERGED:
            break

    longer = scaled(shares, best / start)
    left_out = left_out_errors(shares, longer - after, held).tolist() if len(runs) > 1 else [None]
    rows = [
        {"id": run.id, "error_before": old, "error_after": new, "error_left_out": without}
        for run, old, new, without in zip(runs, *np.expm1([before, after]).tolist(), left_out)
    ]
    shares = shares * best / start / np.exp(longer)[:, None]
    return Fit(found._replace(factors=best), shares, rows)


def stacks_of(runs: Iterable[Traits]) -> list[Stack]:
    """Group the kinds of job that were measured by their chip and framework."""
    groups = defaultdict(list)
    for run in runs:
        groups[run.gpu, run.framework].append(run)
    return [
        Stack(
            gpu=gpu,
            framework=framework,
            features=sorted({feature for run in group for feature in run.features}),
            runs=len(group),
            least_gpus=min(run.gpus for run in group),
            most_gpus=max(run.gpus for run in group),
        )
        for (gpu, framework), group in groups.items()
    ]
