"""Calibrates from files of any kind: tables of runs, training logs, nccl-tests output and traces.

What a file measures apart is held fixed, and step times fit the other factors.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import geometric_mean
from typing import Any

from simulator.errors import Problem, refuse_file
from simulator.measured.kinds import kind_of
from simulator.measured.training_log import read_log_of
from simulator.scenario.read.files import as_unicode
from simulator.scenario.resolve.clusters import hardware_in
from simulator.scenario.resolve.hardware import Hardware
from simulator.scenario.resolve.setup import Setup, prepare
from simulator.scenario.schema.calibration import FACTOR_RANGE, FACTORS
from simulator.simulation.jobs import Progress
from simulator.studies.accuracy.calibration import calibrate
from simulator.studies.accuracy.measured_collectives import (
    PlacedTest,
    fit_network,
    place,
    tests_to_fit,
)
from simulator.studies.accuracy.run_tables import Measured, Run, read_runs
from simulator.studies.diff.factors import factors_from_trace
from topologies.hardware.presets import CLUSTERS

_NOUNS = {"log": "a training log", "nccl-tests": "nccl-tests output", "trace": "a trace"}
_UNCALIBRATED = {f"calibration.{name}": 1 for name in FACTORS}


@dataclass(frozen=True)
class _LoggedRun(Run):
    """A run of a scenario's file, whose step time is from a log."""

    scenario: str

    def setup(self, overrides: dict[str, Any] | None = None) -> Setup:
        return prepare(self.scenario, overrides)


def calibrate_files(
    paths: Sequence[Path],
    scenario: str | None,
    overrides: dict[str, Any],
    progress: Progress,
    warnings: list[Problem],
) -> dict[str, Any]:
    """Return the report that `clustersim calibrate --json` prints."""
    runs: list[Run] = []
    tests: list[PlacedTest] = []
    traced: list[dict[str, float]] = []
    kinds = [kind_of(path) for path in paths]
    # A folder is a run of its own. Loose traces are the ranks of one run.
    ranks = [path for path, kind in zip(paths, kinds) if kind == "trace" and not path.is_dir()]
    if scenario is not None and set(kinds) == {"table"}:
        warnings.append(Problem("--scenario", "is not used, as a table's rows say what ran"))
    for path, kind in zip(paths, kinds):
        if kind == "table":
            runs += read_runs(path, warnings)
        elif scenario is None:
            what = "on which cluster" if kind == "nccl-tests" else "what"
            cause = f"is {_NOUNS[kind]}, which does not say {what} it ran"
            raise refuse_file(path, cause, "add --scenario")
        elif kind == "log":
            runs.append(_logged_run(path, scenario, overrides, warnings))
        elif kind == "nccl-tests":
            tests += _placed_tests(path, scenario, overrides, warnings)
        elif path.is_dir() or path == ranks[0]:
            setup = prepare(scenario, overrides | _UNCALIBRATED)
            files = [path] if path.is_dir() else ranks
            traced.append(factors_from_trace(setup, files, progress, warnings))

    held = {
        name: round(min(max(geometric_mean(values), FACTOR_RANGE[0]), FACTOR_RANGE[1]), 3)
        for name in FACTORS
        if (values := [factors[name] for factors in traced if name in factors])
    }
    sources = dict.fromkeys(FACTORS, "step times" if runs else None) | dict.fromkeys(held, "traces")
    collectives: list[dict[str, Any]] = []
    if tests:  # they have the links to themselves, which a trace's collectives do not
        held["network"], collectives = fit_network(tests, progress, warnings)
        sources["network"] = "nccl-tests"
    unfitted = {
        "version": 1,
        "factors": dict.fromkeys(FACTORS, 1.0) | held,
        "median_error_before": None,
        "median_error_after": None,
        "runs": [],
    }
    report = calibrate(runs, overrides, progress, held) if runs else unfitted
    return report | {"sources": sources, "collectives": collectives}


def _logged_run(
    path: Path, scenario: str, overrides: dict[str, Any], warnings: list[Problem]
) -> Run:
    log = read_log_of(path, prepare(scenario, overrides))
    warnings += [Problem("", note, where=str(path)) for note in log.notes]
    measured = Measured.model_construct(step_time=log.step_time_s)
    return _LoggedRun(as_unicode(path.name), log.format, "", {}, measured, path, 1, scenario)


def _placed_tests(
    path: Path, scenario: str, overrides: dict[str, Any], warnings: list[Problem]
) -> list[PlacedTest]:
    def sized(gpus: int) -> Hardware:
        return hardware_in(scenario, overrides | {"cluster.gpus": gpus}, [])

    unsized = {"cluster.gpus": 1} if scenario in CLUSTERS else {}
    hardware = hardware_in(scenario, unsized | overrides, warnings)
    return [place(kind, test, hardware, sized, path) for kind, test in tests_to_fit(path, warnings)]
