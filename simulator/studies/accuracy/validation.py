"""Simulate every run of a table, and score the predictions by family."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence
from statistics import mean, median
from typing import Any

import numpy as np

from simulator.errors import Problem, ScenarioError
from simulator.outcome.memory_verdict import reserved_bytes
from simulator.outcome.trust.measured_runs import measured_runs
from simulator.scenario.read.files import as_unicode
from simulator.simulation.jobs import Progress, simulate
from simulator.studies.accuracy.run_tables import RL_RUNS, Run
from simulator.studies.workers import Failure, finished

Row = dict[str, Any]
_FEW_RUNS = 4  # too few to be worth starting workers for


def predicted(job: tuple[Run, dict[str, Any]]) -> Row:
    """Simulate one run with its overrides, and return the figures that are scored."""
    run, overrides = job
    outcome = simulate(run.setup(overrides))
    return {
        "step_time_s": outcome.step_time_s,
        "peak_memory_bytes": sum(outcome.fullest.peak),
        "reserved_memory_bytes": reserved_bytes(outcome.fullest),
        "fits": outcome.fits,
        "memory_verdict": outcome.memory_verdict,
        "breakdown_s": outcome.mean_breakdown_s,
        "phases_s": outcome.phases_s,
    }


def predict(
    jobs: Sequence[tuple[Run, dict[str, Any]]], progress: Progress, doing: str
) -> list[Row | Failure]:
    """Simulate the runs, in parallel if there are many, and return their figures in order."""
    results: dict[int, Row | Failure] = {}
    progress(doing, 0)
    for index, result in finished(predicted, jobs, 1 if len(jobs) <= _FEW_RUNS else None):
        results[index] = result
        progress(doing, len(results) / len(jobs))
    return [results[index] for index in range(len(jobs))]


def validate(runs: Sequence[Run], overrides: dict[str, Any], progress: Progress) -> Row:
    """Simulate the runs, and return the report that `clustersim validate --json` prints."""
    results = predict(
        [(run, overrides) for run in runs], progress, f"simulating {len(runs):,} runs"
    )
    if all(isinstance(result, Failure) for result in results):
        reasons = [result.reason for result in results[:3] if isinstance(result, Failure)]
        raise ScenarioError(Problem("", "\n".join(["no run could be simulated:", *reasons])))
    return report([_row(run, result) for run, result in zip(runs, results)])


def left_out_error(families: Collection[str]) -> float | None:
    """Over these published families, the mean of their median errors when left out of the fit."""
    errors = defaultdict(list)
    for run in measured_runs():
        errors[run.family].append(abs(run.predicted_s / run.measured_s - 1))
    return _of(mean, (_of(median, errors[name]) for name in families))


def report(rows: list[Row]) -> Row:
    """Score the rows of predictions and measurements, by family, by table and overall.

    The published RL runs test other constants, so they count overall only where they are alone.
    """
    training = [row for row in rows if row["table"] != RL_RUNS.name]
    return {
        "version": 1,
        "families": {name: _scores(own) for name, own in _grouped(rows, "family").items()},
        "tables": {name: _overall(own) for name, own in _grouped(rows, "table").items()},
        "overall": _overall(training or rows),
        "phase_bias": {name: _phase_bias(own) for name, own in _grouped(rows, "family").items()},
        "runs": rows,
    }


def _overall(rows: list[Row]) -> Row:
    medians = [_scores(own)["median_error"] for own in _grouped(rows, "family").values()]
    return {"mean_of_family_medians": _of(mean, medians), **_scores(rows)}


def _row(run: Run, result: Row | Failure) -> Row:
    measured = run.measured
    figures = {} if isinstance(result, Failure) else result
    step_s, peak_bytes = figures.get("step_time_s"), figures.get("peak_memory_bytes")
    reserved = figures.get("reserved_memory_bytes")
    memory_error = _error(peak_bytes, measured.peak_memory)
    if memory_error is None:
        memory_error = _error(reserved, measured.reserved_memory)
    return {
        "id": run.id,
        "table": as_unicode(run.path.name),
        "family": run.family,
        "group": run.group,
        "step_time_s": step_s,
        "measured_step_time_s": measured.step_time,
        "error": _error(step_s, measured.step_time),
        "peak_memory_bytes": peak_bytes,
        "measured_peak_memory_bytes": measured.peak_memory,
        "reserved_memory_bytes": reserved,
        "measured_reserved_memory_bytes": measured.reserved_memory,
        "memory_error": memory_error,
        "fits": figures.get("fits"),
        "memory_verdict": figures.get("memory_verdict"),
        "measured_fits": measured.fits,
        "breakdown_s": figures.get("breakdown_s"),
        "phase_errors": {
            name: _error(time_s, measured_s)
            for name, time_s in figures.get("phases_s", {}).items()
            if (measured_s := getattr(measured, name, None))
        },
        "failure": result.reason if isinstance(result, Failure) else None,
    }


def _error(ours: float | None, theirs: float | None) -> float | None:
    return None if ours is None or theirs is None else ours / theirs - 1


def _of(statistic: Callable[[list[float]], Any], values: Iterable[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return float(statistic(known)) if known else None


def _grouped(rows: Iterable[Row], *columns: str) -> dict[str, list[Row]]:
    groups = defaultdict(list)
    for row in rows:
        groups[" ".join(row[column] for column in columns)].append(row)
    return groups


def _scores(rows: list[Row]) -> Row:
    timed = [row for row in rows if row["error"] is not None]
    sizes = [abs(row["error"]) for row in timed]
    grouped = _grouped((row for row in timed if row["group"]), "family", "group")
    groups = [group for group in grouped.values() if len(group) > 1]
    judged = [row for row in rows if None not in (row["fits"], row["measured_fits"])]
    return {
        "runs": len(rows),
        "failed": sum(row["failure"] is not None for row in rows),
        "median_error": _of(median, sizes),
        "mean_error": _of(mean, sizes),
        "p90_error": _of(lambda each: np.quantile(each, 0.9), sizes),
        "bias": _of(median, (row["error"] for row in timed)),
        "memory_error": _of(median, (r["memory_error"] and abs(r["memory_error"]) for r in rows)),
        "fits_right": _of(mean, (row["fits"] == row["measured_fits"] for row in judged)),
        "groups": len(groups),
        "rank_correlation": _of(mean, map(_rank_correlation, groups)),
        "pick_slowdown": _of(mean, map(_pick_slowdown, groups)),
    }


def _phase_bias(rows: list[Row]) -> Row:
    errors = [row["phase_errors"] for row in rows]
    phases = dict.fromkeys(name for each in errors for name in each)
    return {name: _of(median, (each.get(name) for each in errors)) for name in phases}


def _rank_correlation(group: list[Row]) -> float | None:
    """Spearman's. Ties share their mean rank."""
    ranks = []
    for column in ("step_time_s", "measured_step_time_s"):
        times = np.array([row[column] for row in group])
        ranks.append(
            (times[:, None] > times).sum(axis=1) + (times[:, None] == times).sum(axis=1) / 2
        )
    return float(np.corrcoef(*ranks)[0, 1]) if all(map(np.ptp, ranks)) else None


def _pick_slowdown(group: list[Row]) -> float:
    """How much slower than the group's best the run is that we would have chosen."""
    pick = min(group, key=lambda row: (not row["fits"], row["step_time_s"]))
    return float(pick["measured_step_time_s"] / min(r["measured_step_time_s"] for r in group) - 1)
