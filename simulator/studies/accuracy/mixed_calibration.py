"""Calibrates from files of any kind: tables, logs, nccl-tests output, traces and calibrations.

What a file measures apart is held fixed, and step times fit the other factors.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import geometric_mean, median
from typing import Any

from simulator.errors import Problem, refuse_file
from simulator.outcome.trust.traits import traits_of
from simulator.scenario.schema.calibration import FACTORS, Basis
from simulator.simulation.jobs import Progress
from simulator.studies.accuracy.calibration import fit_runs, stacks_of
from simulator.studies.accuracy.calibration_file import file_text
from simulator.studies.accuracy.link_factors import fit_links
from simulator.studies.accuracy.measurements import Measurements
from simulator.studies.accuracy.next_run import next_run, undetermined


@dataclass(frozen=True)
class Calibrated:
    """What `clustersim calibrate` makes."""

    report: dict[str, Any]  # as `--json` prints it
    file_text: str


def calibrate_files(
    paths: Sequence[Path],
    scenario: str | None,
    overrides: dict[str, Any],
    progress: Progress,
    warnings: list[Problem],
) -> Calibrated:
    """Fit the factors to all that these files measure."""
    found = Measurements(overrides, warnings)
    found.read(paths, scenario, progress)
    if not found.kept:
        fix = "give at least one run a measured.step_time"
        raise refuse_file(paths[0], "has no step time to fit to", fix)

    runs = found.runs
    held = {
        name: round(geometric_mean(values), 3)
        for name in FACTORS
        if (values := [factors[name] for factors in found.traced if name in factors])
    }
    sources = dict.fromkeys(FACTORS, "step times" if runs else None) | dict.fromkeys(held, "traces")
    collectives: list[dict[str, Any]] = []
    if found.tests:  # they have the links to themselves, which a trace's collectives do not
        links, collectives = fit_links(found.tests, progress, warnings)
        held |= links
        sources |= dict.fromkeys(links, "nccl-tests")

    (factors, covariance, scatter), shares, rows = fit_runs(runs, progress, held)
    basis = Basis(
        factors=factors.tolist(),
        covariance=covariance.round(6).tolist(),
        scatter=round(scatter, 4),
        stacks=stacks_of(traits_of(setup) for setup in found.setups if setup.job.model.has_shape),
    )
    report = {
        "version": 1,
        "factors": dict(zip(FACTORS, basis.factors)),
        **{
            f"median_error_{when}": _median_size([row[f"error_{when}"] for row in rows])
            for when in ("before", "after", "left_out")
        },
        "runs": rows,
        "sources": sources,
        "collectives": collectives,
        **undetermined(shares, held),
        "next_run": next_run(runs[0], shares, factors, held, progress) if runs else None,
    }
    return Calibrated(report, file_text(basis, found.kept))


def _median_size(errors: list[float | None]) -> float | None:
    sizes = [abs(error) for error in errors if error is not None]
    return median(sizes) if sizes else None
