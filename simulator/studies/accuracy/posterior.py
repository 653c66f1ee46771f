"""What some step times say about the calibration factors, as a Bayesian regression.

A step is taken as a sum of parts, each scaled by its factor. Most stacks are close to the
prediction and a few are far from it, so the fit is made under several priors, which are averaged by
how well each explains the runs. Errors follow Student's t, so that one odd run moves little.
"""

from collections.abc import Collection
from itertools import product
from math import lgamma, log
from typing import NamedTuple

import numpy as np

from simulator.scenario.schema.calibration import FACTOR_RANGE, FACTORS
from topologies.network import Floats

# Each prior has a probability, and standard deviations of the logarithms: of each of FACTORS by
# itself, and last of all of them together. They were tuned with benchmarks/calibrate_three.py.
_PRIORS = (
    (
        0.97,
        (0.02, 0.12, 0.08, 0.07, 0.15, 0.15, 0.035),
    ),  # a stack that is much like the published ones
    (0.007, (0.01, 0.02, 0.02, 0.02, 0.03, 0.03, 0.25)),  # one that is slower or faster throughout
    (0.001, (0.2, 0.4, 0.4, 0.6, 0.6, 0.6, 0.2)),  # one that differs in everything
    (0.0005, (0.4, 0.01, 0.01, 0.01, 0.01, 0.01, 0.005)),  # and those that differ in one thing
    (0.004, (0.01, 0.5, 0.01, 0.01, 0.01, 0.01, 0.005)),
    (0.001, (0.01, 0.01, 0.5, 0.01, 0.01, 0.01, 0.005)),
    (0.0005, (0.01, 0.01, 0.01, 0.8, 0.01, 0.01, 0.005)),
    (0.018, (0.01, 0.01, 0.01, 0.01, 0.8, 0.01, 0.005)),
    (0.004, (0.01, 0.01, 0.01, 0.01, 0.01, 0.8, 0.005)),
)
# What no factor describes in a run: a probability, a scale, and the degrees of freedom of its t.
_NOISE = ((0.25, 0.003, 6), (0.75, 0.04, 1))
_SCATTER = 0.05  # of runs around a fit, as believed before any is seen
_SCATTER_WEIGHT = 2  # in runs

_HELD = 0.03  # assumed, of a factor that a trace or nccl-tests measured
_ITERATIONS = 15
_FOLDS = 50


class Posterior(NamedTuple):
    """The factors, in the order of FACTORS, and how well they are known."""

    factors: Floats
    covariance: Floats  # of their logarithms
    scatter: float  # of the logarithm of a run's time, around what the factors give


def scaled(shares: Floats, factors: Floats) -> Floats:
    """The logarithm of how much longer steps take, if these shares of them follow the factors."""
    return np.asarray(np.log(np.maximum(1 + (factors - 1) @ shares.T, FACTOR_RANGE[0])))


def posterior(shares: Floats, misses: Floats, held: Collection[str] = ()) -> Posterior:
    """Fit runs that took `exp(misses)` times as long as predicted. `held` factors stay at 1.

    `shares` has a row for each run and a column for each factor.
    """
    is_free = np.array([name not in held for name in FACTORS])
    # One run shows no noise, so it is taken at its word.
    noises = _NOISE if len(misses) > 1 else _NOISE[:1]
    cases = [(p * q, *noise, *own) for (p, own), (q, *noise) in product(_PRIORS, noises)]
    chance, noise, degrees, deviations = np.hsplit(np.array(cases), [1, 2, 3])
    if len(misses) < 3:  # too few to say which of them is odd
        degrees[:] = degrees.max()
    # Under each prior, the factors' logarithms are `root` times seven standard normal variables.
    root = np.hstack([np.eye(len(FACTORS)), np.ones((len(FACTORS), 1))]) * deviations[:, None]
    logs, covariances, evidence = _fits(root * is_free[:, None], noise, degrees, shares, misses)

    evidence += np.log(chance[:, 0])
    weights = np.exp(evidence - evidence.max())
    weights /= weights.sum()
    factors = weights @ np.exp(logs)
    off = logs - np.log(factors)
    covariance = np.tensordot(weights, covariances, 1) + off.T * weights @ off
    covariance += _SCATTER**2 * (len(misses) == 1)  # its noise is now in the factors
    left = np.abs(misses - scaled(shares, factors))
    typical = 1.48 * np.median(left) if len(left) else 0  # a robust standard deviation
    spare = max(len(left) - 1, 0)
    variance = (_SCATTER_WEIGHT * _SCATTER**2 + len(left) * typical**2) / (_SCATTER_WEIGHT + spare)
    return Posterior(factors, covariance + np.diag(~is_free * _HELD**2), float(np.sqrt(variance)))


def _fits(
    root: Floats, noise: Floats, degrees: Floats, shares: Floats, misses: Floats
) -> tuple[Floats, ...]:
    """Fit under each prior: return the log factors, their covariance and the log evidence.

    Each iteration is a step of Gauss-Newton, and one of variational Bayes for the runs' weights.
    """
    count, _, size = root.shape
    normals, logs = np.zeros((count, size)), np.zeros((count, len(FACTORS)))
    squares = np.tile(np.minimum(misses**2, _SCATTER**2), (count, 1))
    for _ in range(_ITERATIONS):
        now = scaled(shares, np.exp(logs))
        slopes = (shares * np.exp(logs[:, None] - now[:, :, None])) @ root
        weights = (degrees + 1) / (degrees * noise**2 + squares)
        weighted = slopes.transpose(0, 2, 1) * weights[:, None]
        covariance = np.linalg.inv(weighted @ slopes + np.eye(size))
        aims = misses - now + np.einsum("prn,pn->pr", slopes, normals)
        normals = np.einsum("pnr,pr->pn", covariance @ weighted, aims)
        logs = np.clip(np.einsum("pfn,pn->pf", root, normals), *np.log(FACTOR_RANGE))
        left = aims - np.einsum("prn,pn->pr", slopes, normals)
        squares = left**2 + (slopes @ covariance * slopes).sum(axis=2)
    misfit = np.log(noise) + (degrees + 1) / 2 * np.log1p(squares / (degrees * noise**2))
    misfit -= [[lgamma((n + 1) / 2) - lgamma(n / 2) - log(n) / 2] for n in degrees[:, 0]]
    surprise = (normals**2).sum(axis=1) + np.einsum("pnn->p", covariance)
    evidence = (np.linalg.slogdet(covariance)[1] - surprise) / 2 - misfit.sum(axis=1)
    return logs, root @ covariance @ root.transpose(0, 2, 1), evidence


def left_out_errors(shares: Floats, misses: Floats, held: Collection[str] = ()) -> Floats:
    """Each run's relative error under factors that were fitted without it."""
    errors, fold = np.zeros(len(misses)), np.arange(len(misses)) % _FOLDS
    for is_out in (fold == number for number in np.unique(fold)):
        factors = posterior(shares[~is_out], misses[~is_out], held).factors
        errors[is_out] = np.expm1(scaled(shares[is_out], factors) - misses[is_out])
    return errors
