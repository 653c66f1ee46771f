"""Fit the calibration factors to a user's own runs, and say how well the runs determine them."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from simulator.errors import Problem, ScenarioError
from simulator.outcome.trust.traits import Traits
from simulator.scenario.schema.calibration import FACTOR_RANGE, FACTORS, LINK_FACTORS, Stack
from simulator.simulation.jobs import Progress
from simulator.studies.accuracy.posterior import Posterior, left_out_errors, posterior, scaled
from simulator.studies.accuracy.run_tables import Run
from simulator.studies.accuracy.validation import predict
from simulator.studies.workers import Failure
from topologies.network import Floats

_LEAST_PROBE, _MOST_PROBE = 0.15, 0.7  # of a factor's logarithm
_ROUNDS = 6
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
        """Return the log errors, with a row for each set of factors and a column for each run."""
        times_s = []
        for result in predict([(r, settings_of(p)) for p in points for r in runs], progress, doing):
            if isinstance(result, Failure):
                raise ScenarioError(Problem("", result.reason))
            times_s.append(max(result["step_time_s"], 1e-9))
        return np.asarray(np.log(times_s).reshape(len(points), len(runs)) - measured)

    best, after = start, errors(start[None], "simulating")[0]
    before = errors(np.ones((1, len(FACTORS))), "simulating")[0] if held else after
    # The host and the network may hide behind the kernels until they are much slower, so each
    # factor is moved about as far as the runs are off.
    miss = -float(np.median(after))
    probe = np.copysign(np.clip(abs(miss), _LEAST_PROBE, _MOST_PROBE), miss)
    free = np.eye(len(FACTORS))[[name not in held for name in FACTORS]]  # a row for each
    probed = errors(start * np.exp(probe * free), "finding slopes")
    shares = np.expm1(probed - after).T @ free / np.expm1(probe)
    shares /= np.maximum(1, shares.sum(axis=1, keepdims=True))  # parts that overlap count once
    for number in range(_ROUNDS):
        # A step is not quite a sum of parts, so each replay corrects what the shares foretold.
        found = posterior(shares, scaled(shares, best / start) - after, held)
        moved = np.clip(start * found.factors, *FACTOR_RANGE).round(3)
        if np.abs(np.log(moved / best)).max() < _CONVERGED:
            break
        foretold = after + scaled(shares, moved / start) - scaled(shares, best / start)
        step, best = (moved - best) / start, moved
        after = errors(best[None], f"fitting, round {number + 1}")[0]
        if np.abs(after - foretold).max() < _CONVERGED:
            break
        shares = _mended(shares, step, (after - foretold) * np.exp(scaled(shares, best / start)))
    else:  # it has not settled, but all the factors together scale any step in proportion
        together = np.exp(np.median(foretold - after) * free.sum(axis=0))
        best = np.clip(best * together, *FACTOR_RANGE).round(3)
        after = errors(best[None], "fitting")[0]

    longer = scaled(shares, best / start)
    left_out = left_out_errors(shares, longer - after, held).tolist() if len(runs) > 1 else [None]
    rows = [
        {"id": run.id, "error_before": old, "error_after": new, "error_left_out": without}
        for run, old, new, without in zip(runs, *np.expm1([before, after]).tolist(), left_out)
    ]
    shares = shares * best / start / np.exp(longer)[:, None]
    return Fit(found._replace(factors=best), shares, rows)


def _mended(shares: Floats, step: Floats, surprise: Floats) -> Floats:
    """Broyden's update. Most of a surprise is put down to the parts that can be hidden."""
    blame = step * [1 if name in ("launch", *LINK_FACTORS) else 0.1 for name in FACTORS]
    return np.asarray(np.clip(shares + np.outer(surprise, blame / (blame @ step)), 0, 1))


def stacks_of(runs: Iterable[Traits]) -> list[Stack]:
    """Group the kinds of job that were measured by their chip and framework."""
    groups = defaultdict(list)
    for run in runs:
        groups[run.gpu, run.framework].append(run)
    return [
        Stack(
            gpu=gpu,
            framework=framework,
            features=sorted({feature.words for run in group for feature in run.features}),
            runs=len(group),
            least_gpus=min(run.gpus for run in group),
            most_gpus=max(run.gpus for run in group),
        )
        for (gpu, framework), group in groups.items()
    ]
