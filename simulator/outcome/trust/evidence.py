"""The sentences that say which measured runs are like a job, and what in it is unchecked."""

from collections.abc import Sequence
from math import expm1
from statistics import median

from simulator.outcome.trust.measured_runs import MeasuredRun
from simulator.outcome.trust.spread import unchecked
from simulator.outcome.trust.traits import Traits


def published_evidence(traits: Traits, runs: Sequence[MeasuredRun]) -> str:
    """Say which runs share a job's chip generation, framework and kind of model."""
    model = "mixture-of-experts" if traits.has_experts else "dense"
    on_chip = [run for run in runs if run.traits.architecture == traits.architecture]
    alike = [
        run
        for run in on_chip
        if (run.traits.kin, run.traits.has_experts) == (traits.kin, traits.has_experts)
    ]
    kind = f"a {model} model under {traits.kin}"
    if alike:
        count = "1 published run is" if len(alike) == 1 else f"{len(alike)} published runs are"
        first = f"{count} like this job: {kind}, {_where(alike)}, {_missed(alike)}."
    elif on_chip:
        first = (
            f"None of the {len(on_chip)} published runs {_where(on_chip)} is {kind},"
            " so the range is from other kinds of job."
        )
    else:
        first = "No published run is like this job, so its range is from other chips, and widened."
    missing = [each.what for each in unchecked(traits, runs)]
    return f"{first} No run checks {_any_of(missing)}." if missing else first


def _where(runs: Sequence[MeasuredRun]) -> str:
    counts = sorted({run.traits.gpus for run in runs})
    span = f"{counts[0]:,} to {counts[-1]:,}" if len(counts) > 1 else f"{counts[0]:,}"
    chips = sorted({run.traits.gpu.upper() for run in runs})
    return f"on {span} {_any_of(chips)} chips"


def _missed(runs: Sequence[MeasuredRun]) -> str:
    error = median(abs(expm1(-run.log_ratio)) for run in runs)
    return f"and our median error on them is {error:.0%} when they are left out of the fit"


def _any_of(items: Sequence[str]) -> str:
    return items[0] if len(items) == 1 else f"{', '.join(items[:-1])} or {items[-1]}"
