"""Many trials of a scenario, their summary, and goodput at other intervals and sizes."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from math import inf
from statistics import fmean
from typing import Any

import numpy as np

from simulator.engine.choice import no_progress
from simulator.errors import Problem
from simulator.outcome.summary import summary_of as step_summary
from simulator.scenario.schema.sections import MAX_GPUS
from simulator.simulation.jobs import Progress
from simulator.simulation.sources import AnyOutcome, AnySetup, simulate_any, with_faults
from simulator.studies.goodput.training_run import TrainingRun, tokens_to_finish, training_run_of
from simulator.studies.goodput.trial import (
    LOSSES,
    MAX_INCIDENTS,
    MAX_RESTARTS_WITHOUT_PROGRESS,
    Trial,
    run_trial,
)
from simulator.units import format_time
from simulator.views.data.goodput import Curve
from simulator.views.ranges import rate_range, time_range

SUMMARY_VERSION = 1
PERCENTILES = (5, 50, 95)
_OF_THE_STEP = (
    *("step_time_range_s", "evidence", "fits", "memory_verdict"),
    *("peak_memory_bytes", "reserved_memory_bytes", "usable_memory_bytes"),
    *("host_memory_bytes", "host_capacity_bytes"),
)
_CURVES_KEPT = 20
_ALL_INCIDENTS = 500_000  # no further trial begins after this many: about ten seconds' worth
_QUICK_INCIDENTS = 5_000  # the same for an estimate, which is then good to about 0.3 points


@dataclass(frozen=True, eq=False)
class Study:
    """The trials of one training run."""

    name: str
    run: TrainingRun
    trials: list[Trial]
    step: dict[str, Any]  # the summary of the healthy step
    warnings: list[Problem]


def study_of(setup: AnySetup, progress: Progress = no_progress) -> Study:
    """Simulate a healthy step, and then run the scenario's trials."""
    with setup.source.locating():
        tokens_to_finish(setup)  # refuses before the step is simulated, rather than after
        healthy = simulate_any(with_faults(setup), progress=progress, briefly=True)
        # A searched schedule stays as it is when something slows down.
        setup = replace(healthy.setup, scenario=setup.scenario)
        run, warnings = training_run_of(setup, healthy, progress)
        trials = _trials(run, _ALL_INCIDENTS, progress)
    step = step_summary(healthy, explained=False)
    located = map(setup.source.locate, [*_incomplete_trial_warnings(run, trials), *warnings])
    return Study(setup.name, run, trials, step, [*located, *setup.warnings])


def quick_goodput(healthy: AnyOutcome) -> float:
    """Estimate goodput from a step simulated without faults, in about a tenth of a second."""
    with healthy.setup.source.locating():
        return _estimate(training_run_of(healthy.setup, healthy, no_progress)[0])


def _estimate(run: TrainingRun) -> float:
    return fmean(trial.goodput for trial in _trials(run, _QUICK_INCIDENTS))


def _trials(run: TrainingRun, incidents: int, progress: Progress = no_progress) -> list[Trial]:
    trials, count = [], run.section.trials
    for number in range(count):
        progress("running the trials", number / count)
        trials.append(run_trial(run, number, keeps_curve=number < _CURVES_KEPT))
        incidents -= trials[-1].incidents
        if incidents <= 0 or trials[-1].status != "ok":
            break
    return trials


def _incomplete_trial_warnings(run: TrainingRun, trials: list[Trial]) -> list[Problem]:
    last, asked = trials[-1], run.section.trials
    when = f"after {format_time(last.duration_s)}"
    if last.status == "no_progress":
        restarts = MAX_RESTARTS_WITHOUT_PROGRESS
        cause = f"the run was given up {when}: {restarts:,} restarts in a row gained nothing"
        fix = "a load, an interval and a save must fit between two failures; shorten them"
        return [Problem("reliability", cause, fix)]
    if last.status == "cut_short":
        cause = f"the run was cut short {when}, at the limit of {MAX_INCIDENTS:,} incidents"
        if run.work_s < inf and last.goodput:
            cause += f"; at that pace it takes {format_time(run.work_s / last.goodput)}"
        return [Problem("reliability", cause, "shorten the run, or check the MTBFs")]
    if len(trials) < asked:
        cause = f"only {len(trials):,} were run, which held {_ALL_INCIDENTS:,} incidents"
        return [Problem("reliability.trials", cause)]
    return []


def summary_of(study: Study) -> dict[str, Any]:
    """Return the study's summary, as means over the trials. docs/failures.md explains each key."""
    run, trials, costs = study.run, study.trials, study.run.costs
    status, tokens_per_s = trials[-1].status, run.step_tokens / run.step_s
    unfinished = status != "ok" and run.work_s < inf
    figures: dict[str, list[float] | None] = {
        "goodput": [trial.goodput for trial in trials],
        "interruptions": [trial.interruptions.total() for trial in trials],
        "duration_s": None if unfinished else [trial.duration_s for trial in trials],
        "tokens": [trial.work_s * tokens_per_s for trial in trials] if tokens_per_s else None,
    }
    means = {name: fmean(values) if values else None for name, values in figures.items()}
    causes = {h.cause: fmean(t.interruptions[h.cause] for t in trials) for h in run.failure_modes}
    stops_per_s = sum(mode.rate_per_s for mode in run.failure_modes)
    slows = any(mode.effect == "slow" for mode in run.failure_modes)
    return {
        "version": SUMMARY_VERSION,
        "name": study.name,
        "status": status,
        "gpus": run.job.gpus,
        "trials": len(trials),
        **means,
        **_forecast(study, means["duration_s"], means["tokens"]),
        "spread": {name: _spread(values) if values else None for name, values in figures.items()},
        "lost_s": {cause: fmean(trial.lost_s[cause] for trial in trials) for cause in LOSSES},
        "interruptions_by_cause": dict(sorted(causes.items(), key=lambda item: -item[1])),
        "job_mtbf_s": 1 / stops_per_s if stops_per_s else None,
        "checkpoint_interval_s": run.interval_s if run.interval_s < inf else None,
        "checkpoint_bytes": costs.size_bytes,
        "checkpoint_pause_s": costs.pause_s,
        "checkpoint_upload_s": costs.upload_s,
        "checkpoint_load_s": costs.load_s,
        "step_time_s": run.step_s,
        "slowed_step_time_s": run.step_s / run.slowed_speed if slows else None,
        **{key: study.step[key] for key in _OF_THE_STEP},
        "assumed": run.assumed,
        "warnings": [str(warning) for warning in study.warnings],
    }


def _forecast(study: Study, duration_s: float | None, tokens: float | None) -> dict[str, Any]:
    """Carry the step's range over to the time, or to the tokens if it is the time that is given."""
    gpu_hours = duration_s and duration_s * study.run.job.gpus / 3600
    has_tokens = study.run.work_s < inf
    ranges = {
        "duration_range_s": time_range(duration_s, study.step) if has_tokens else None,
        "gpu_hours_range": time_range(gpu_hours, study.step) if has_tokens else None,
        "tokens_range": None if has_tokens else rate_range(tokens, study.step),
    }
    return {"gpu_hours": gpu_hours} | {name: ends and list(ends) for name, ends in ranges.items()}


def _spread(values: Sequence[float]) -> dict[str, float]:
    points = np.percentile(values, PERCENTILES).tolist()
    return {"std": float(np.std(values))} | {f"p{p}": x for p, x in zip(PERCENTILES, points)}


def by_interval(run: TrainingRun) -> Curve:
    """Estimate goodput at checkpoint intervals from 1/16 to 16 times the best, and at the run's
    own.
    """
    best_s = replace(run, asked_interval_s=None).interval_s
    marks_s = [each for each in (best_s, run.interval_s) if each < inf] or [3600.0]
    least_s = max(run.shortest_interval_s, min(marks_s[0] / 16, *marks_s))
    most_s = max(16 * marks_s[0], 16 * least_s, *marks_s)
    intervals_s = sorted({*np.geomspace(least_s, most_s, 13).tolist(), max(marks_s[-1], least_s)})
    return [(s, _estimate(replace(run, asked_interval_s=s))) for s in intervals_s]


def by_size(run: TrainingRun) -> Curve:
    """Estimate goodput at other numbers of GPUs, by halving and doubling the replicas."""
    mesh = run.job.mesh
    sizes = {max(1, round(mesh.dp * 2.0**power)) for power in range(-4, 5)}
    gpus = {dp: run.job.resized(dp).gpus for dp in sorted(sizes)}
    return [
        (count, _estimate(run.resized(dp)))
        for dp, count in gpus.items()
        if count <= max(MAX_GPUS, run.job.gpus)
    ]
