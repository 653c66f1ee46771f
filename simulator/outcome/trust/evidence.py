"""The sentences that say which measured runs are like a job, and what in it is unchecked."""

from collections.abc import Sequence
from math import expm1
from statistics import median

from simulator.outcome.trust.measured_runs import MeasuredRun
from simulator.outcome.trust.spread import unchecked
from simulator.outcome.trust.traits import Traits

# The shares of the step beyond which waiting for the network, or for the host, sets its pace.
_TRAFFIC_BOUND, _HOST_BOUND = 0.4, 0.15


def published_evidence(
    traits: Traits, traffic_share: float, host_share: float, runs: Sequence[MeasuredRun]
) -> str:
    """Say which runs are like a job, or how the nearest ones differ from it."""
    methods = {each for each in traits.features if each.kind == "method"}
    if unknown := methods.difference(*(run.traits.features for run in runs)):
        return (
            f"No run checks {unknown.pop().words}, so its range is from"
            f" {len(runs)} {_noun(runs)}s, and widened."
        )
    model = "mixture-of-experts" if traits.has_experts else "dense"
    on_chip = [run for run in runs if run.traits.architecture == traits.architecture]
    near = [
        run
        for run in on_chip
        if (run.traits.kin, run.traits.has_experts) == (traits.kin, traits.has_experts)
    ]
    kind, missing = f"a {model} model under {traits.kin}", unchecked(traits, runs)
    own = _conditions(traits, traffic_share, host_share)
    theirs = {run: _conditions(run.traits, run.traffic_share, run.host_share) for run in near}
    new = traits.features.difference(*(run.traits.features for run in near))
    alike = [run for run in near if theirs[run] == own and not new and not missing]
    if alike:
        first = f"{_count(alike)} like this job: {kind}, {_where(alike)}, {_missed(alike)}."
    elif near:
        first = f"{_count(near)} of {kind}, {_where(near)}, {_missed(near)}."
        differences = min((each ^ own for each in theirs.values()), key=len)
        differences |= {feature.words for feature in new}
        if said := sorted(differences - {each.what for each in missing}):
            first += f" The nearest differs from this job in {' and '.join(said)}."
    elif on_chip:
        first = (
            f"None of the {len(on_chip)} {_noun(runs)}s {_where(on_chip)} is {kind},"
            " so the range is from other kinds of job."
        )
    else:
        first = f"No {_noun(runs)} is like this job, so its range is from other chips, and widened."
    if missing:
        run = "RL run" if traits.post_trains else "run"
        return f"{first} No {run} checks {_any_of([each.what for each in missing])}."
    return first


def _conditions(traits: Traits, traffic_share: float, host_share: float) -> set[str]:
    """What decides a step's time, beyond the chip, the framework and the kind of model."""
    paces = {"the network": traffic_share > _TRAFFIC_BOUND, "the host": host_share > _HOST_BOUND}
    bounds = {f"whether {what} sets the pace" for what, is_bound in paces.items() if is_bound}
    return bounds | {feature.words for feature in traits.decisive}


def _noun(runs: Sequence[MeasuredRun]) -> str:
    return "published RL run" if runs[0].traits.post_trains else "published run"


def _count(runs: Sequence[MeasuredRun]) -> str:
    return f"1 {_noun(runs)} is" if len(runs) == 1 else f"{len(runs)} {_noun(runs)}s are"


def _where(runs: Sequence[MeasuredRun]) -> str:
    counts = sorted({run.traits.gpus for run in runs})
    span = f"{counts[0]:,} to {counts[-1]:,}" if len(counts) > 1 else f"{counts[0]:,}"
    chips = sorted({run.traits.gpu.upper() for run in runs})
    return f"on {span} {_any_of(chips)} chips"


def _missed(runs: Sequence[MeasuredRun]) -> str:
    error = median(abs(expm1(-run.log_ratio)) for run in runs)
    if len(runs) == 1:
        return f"and our error on it is {error:.0%} when it is left out of the fit"
    return f"and our median error on them is {error:.0%} when they are left out of the fit"


def _any_of(items: Sequence[str]) -> str:
    return items[0] if len(items) == 1 else f"{', '.join(items[:-1])} or {items[-1]}"
