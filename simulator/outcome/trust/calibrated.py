"""The range of a calibrated job: narrower only as far as the calibration's runs reach."""

from collections.abc import Mapping
from math import hypot, log2, sqrt

import numpy as np

from simulator.outcome.trust.shares import factor_shares
from simulator.outcome.trust.spread import Spread
from simulator.outcome.trust.traits import Traits
from simulator.scenario.resolve.setup import Setup
from simulator.scenario.schema.calibration import FACTORS, LINK_FACTORS, Basis, Stack
from topologies.network import Floats

# These were chosen with benchmarks/calibrate_three.py, so that the range holds four runs in five.
_BELOW, _ABOVE = 1.25, 1.5  # standard deviations
_TRAFFIC_SCATTER = 0.17  # of the time in which the network or the host sets the pace
_SCALE_SCATTER = 0.01  # for each doubling or halving of the GPUs beyond those measured


def calibrated_spread(
    setup: Setup, traits: Traits, breakdown_s: Mapping[str, float], published: Spread
) -> tuple[Spread, str]:
    """The spread around the calibrated step time, and a sentence on any calibration."""
    factors = [getattr(setup.calibration, name) for name in FACTORS]
    if setup.calibration.basis is None and set(factors) == {1}:
        return published, ""
    basis = Basis.model_validate(setup.calibration.basis) if setup.calibration.basis else None
    if basis is None or basis.factors != factors:
        return published, "Its factors come with no measurements, so they do not narrow the range."
    shares = factor_shares(setup, breakdown_s)
    if not basis.stacks:
        return published, "Its calibration has no timed step, so it does not narrow the range."
    same = (traits.gpu, traits.framework)
    stack = next((each for each in basis.stacks if (each.gpu, each.framework) == same), None)
    # The doubt about its links is in the network factor's covariance.
    used = {each.words for each in traits.features if each.kind != "slow"}
    new = sorted(used - {*stack.features}) if stack else []
    if stack is None or new:
        what = f"has {' or '.join(new)}" if new else f"is on the {same[0]} under {same[1]}"
        said = f"None of its calibration's runs {what}, so the range allows for the factors"
        return _either_way(published, shares, factors), f"{said} not applying."

    covariance = np.array(basis.covariance)
    spread = spread_after(shares, covariance, basis.scatter, traits.gpus, stack)
    runs = "1 run" if stack.runs == 1 else f"{stack.runs:,} runs"
    said = f"The range is from your calibration on {runs} with this chip and framework"
    doubts = shares * (covariance @ shares)
    if doubts.sum() > 2 * basis.scatter**2:
        loosest = FACTORS[int(np.argmax(doubts))]
        said += f", and stays wide mainly because the {loosest} factor is uncertain"
    if _doublings(traits.gpus, stack) >= 1:
        said += f". None ran on {'more' if traits.gpus > stack.most_gpus else 'fewer'} than"
        said += f" {min(max(traits.gpus, stack.least_gpus), stack.most_gpus):,} of these chips"
    return spread, f"{said}."


def spread_after(
    shares: Floats, covariance: Floats, scatter: float, gpus: int, stack: Stack
) -> Spread:
    """What the factors leave open for this job, with how runs scatter around any factors."""
    waiting = sum(shares[FACTORS.index(name)] for name in ("launch", *LINK_FACTORS))
    doublings = _doublings(gpus, stack)
    of_factors = sqrt(max(0, float(shares @ covariance @ shares)))
    deviation = hypot(of_factors, scatter, _TRAFFIC_SCATTER * waiting, _SCALE_SCATTER * doublings)
    return Spread(0, _BELOW * deviation, _ABOVE * deviation)


def _doublings(gpus: int, stack: Stack) -> float:
    """How far a job's size is outside the measured ones."""
    return max(0, log2(gpus / stack.most_gpus), log2(stack.least_gpus / gpus))


def _either_way(published: Spread, shares: Floats, factors: list[float]) -> Spread:
    """The published spread around both the calibrated and the uncalibrated time."""
    undone = float(np.log(max(1 + shares @ (1 / np.array(factors) - 1), 1 / max(factors))))
    centre, below, above = published
    return Spread(centre, below - min(undone, 0), above + max(undone, 0))
