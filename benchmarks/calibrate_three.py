"""Calibrate on three runs of each published family, and score the family's other runs.

    clustersim validate --out out && python benchmarks/calibrate_three.py out/validation.json

Replaying every run for every triple would take days. So each run's time is split once into the
shares that the factors scale, and the fit and the range are those of `calibrate` on these shares.
"""

import json
import sys
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

import numpy as np

from simulator.outcome.trust.calibrated import spread_after
from simulator.outcome.trust.measured_runs import measured_runs
from simulator.outcome.trust.shares import factor_shares
from simulator.outcome.trust.spread import published_spread
from simulator.outcome.trust.traits import Traits, traffic_share, traits_of
from simulator.studies.accuracy.calibration import stacks_of
from simulator.studies.accuracy.posterior import posterior, scaled
from simulator.studies.accuracy.run_tables import published_runs
from topologies.network import Floats

TRIPLES = 100  # of each family
HEADINGS = ("before", "after", "narrowed", "held", "half-width", "was")


class Sample(NamedTuple):
    """A published run."""

    traits: Traits
    shares: Floats
    misses: tuple[float, float]  # log(measured / predicted): as shipped, and its family left out
    half_width: float  # of its range without a calibration


def families_in(report: Path) -> dict[str, list[Sample]]:
    """The timed runs of `validate`'s report, by family."""
    runs = {run.id: run for run in published_runs()}
    left_out = {run.id: run.log_ratio for run in measured_runs()}
    families = defaultdict(list)
    for row in json.loads(report.read_text())["runs"]:
        if row["error"] is not None and row["id"] in left_out:
            setup, breakdown_s = runs[row["id"]].setup(), row["breakdown_s"]
            traits, shares = traits_of(setup), factor_shares(setup, breakdown_s)
            low, high = published_spread(
                traits, traffic_share(breakdown_s), row["step_time_s"], measured_runs()
            ).factors
            misses = -np.log1p(row["error"]), left_out[row["id"]]
            families[row["family"]].append(Sample(traits, shares, misses, (high - low) / 2))
    return families


def scores(family: list[Sample], is_left_out: bool) -> list[float]:
    """The figures of HEADINGS. An error is the mean over triples of the other runs' median."""
    shares = np.array([run.shares for run in family])
    misses = np.array([run.misses[is_left_out] for run in family])
    random, medians, ranges = np.random.default_rng(1), [], []
    for _ in range(TRIPLES):
        chosen, others = np.split(random.permutation(len(family)), [3])
        factors, covariance, scatter = posterior(shares[chosen], misses[chosen])
        longer = scaled(shares, factors)
        left = misses - longer
        medians.append(np.median(np.abs(np.expm1(-np.array([misses, left])[:, others])), axis=1))
        stacks = {(s.gpu, s.framework): s for s in stacks_of([family[n].traits for n in chosen])}
        for n in others:
            traits = family[n].traits
            stack = stacks.get((traits.gpu, traits.framework))
            if stack and all(each.words in stack.features for each in traits.features):
                own = shares[n] * factors / np.exp(longer[n])
                low, high = spread_after(own, covariance, scatter, traits.gpus, stack).factors
                ranges.append(
                    (low <= np.exp(left[n]) <= high, (high - low) / 2, family[n].half_width)
                )
    holds, *widths = np.array(ranges or [(np.nan,) * 3]).T
    narrowed = len(ranges) / (TRIPLES * (len(family) - 3))
    return [*np.mean(medians, axis=0), narrowed, holds.mean(), *np.median(widths, axis=1)]


def main(report: Path) -> None:
    """Print each family's figures, with the shipped constants and with those fitted without it."""
    families = families_in(report)
    for is_left_out, title in ((False, "as shipped"), (True, "family left out")):
        table = {name: scores(family, is_left_out) for name, family in families.items()}
        table["mean"] = list(np.nanmean(list(table.values()), axis=0))
        print(f"\n{title:16}", *(f"{heading:>10}" for heading in HEADINGS))
        for name, figures in table.items():
            print(f"{name:16}", *(f"{figure:10.1%}".replace("nan%", "   –") for figure in figures))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
