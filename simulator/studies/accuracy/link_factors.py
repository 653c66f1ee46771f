"""Measures the `scale_up` and `network` factors from nccl-tests, each on the tests that use it."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from math import exp, log
from statistics import median
from typing import Any

import numpy as np

from simulator.errors import Problem
from simulator.scenario.resolve.calibration import calibrated_links
from simulator.scenario.schema.calibration import FACTOR_RANGE, LINK_FACTORS, Calibration
from simulator.simulation.jobs import Progress
from simulator.studies.accuracy.measured_collectives import PlacedTest

_ROUNDS = 12
_CONVERGED = 0.002  # of the logarithm of the time
_LEAST_SLOPE = 0.05  # of the time against the factor; less means that something else sets the pace
_MODEL_ERROR = 0.1  # a gap this small is not put down to links that have bandwidth to spare


def fit_links(
    tests: Sequence[PlacedTest], progress: Progress, warnings: list[Problem]
) -> tuple[dict[str, float], list[dict[str, Any]]]:
    """Find the factors at which each tier's median size has no error, and each test's error."""
    crosses = [each.hardware.spans_domains(np.array([each.gpus])) for each in tests]
    inside = [each for each, is_across in zip(tests, crosses) if not is_across]
    across = [each for each, is_across in zip(tests, crosses) if is_across]
    factors: dict[str, float] = {}
    progress("fitting the links", None)
    if inside:
        factors |= _solved(inside, ["scale_up"], factors)
    if across:
        factors |= _solved(across, ["network"], factors)
        # Data that outran the NICs' best factor must have passed quickly through the nodes too.
        if not inside and _error(across, factors) > 10 * _CONVERGED:
            factors = _solved(across, LINK_FACTORS, {})
    for tier in filter(None, (inside, across)):
        if not -_MODEL_ERROR < (left := _error(tier, factors)) < 10 * _CONVERGED:
            side = "faster" if left > 0 else "slower"
            cause = f"nccl-tests ran {side} than any factor makes this cluster's links"
            warnings.append(Problem("", cause, "check the cluster's NICs and bandwidths"))
    return factors, [
        {
            "kind": each.kind,
            "ranks": len(each.gpus),
            "error_before": exp(_error([each], {})) - 1,
            "error_after": exp(_error([each], factors)) - 1,
        }
        for each in tests
    ]


def _error(tests: Sequence[PlacedTest], factors: Mapping[str, float]) -> float:
    """The median, over all the tests' sizes, of the logarithm of predicted over measured time."""
    errors = []
    for each in tests:
        links = calibrated_links(each.hardware.described, Calibration.model_validate(factors))
        slowed = replace(each, hardware=replace(each.hardware, described=links))
        errors += [log(max(slowed.timing(n).time_s, 1e-9) / t) for n, t in each.test.times_s]
    return median(errors)


def _solved(
    tests: Sequence[PlacedTest], names: Sequence[str], known: dict[str, float]
) -> dict[str, float]:
    """Find one value for the named factors by the secant method, on logarithms."""
    factor, slope, error = 1.0, 1.0, _error(tests, known)
    for _ in range(_ROUNDS):
        step = min(max(-error / slope, -1), 1)
        moved = round(min(max(factor * exp(step), FACTOR_RANGE[0]), FACTOR_RANGE[1]), 3)
        if abs(error) < _CONVERGED or moved == factor:
            break
        tried = _error(tests, known | dict.fromkeys(names, moved))
        if (slope := (tried - error) / log(moved / factor)) < _LEAST_SLOPE:
            if tried > -_MODEL_ERROR:
                break
            slope = 0.5  # go on until these links set the pace
        factor, error = moved, tried
    return dict.fromkeys(names, factor)
