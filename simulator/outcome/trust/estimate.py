"""A job's range of step times, with the evidence for it."""

from collections.abc import Mapping
from dataclasses import dataclass

from simulator.outcome.trust.calibrated import calibrated_spread
from simulator.outcome.trust.evidence import published_evidence
from simulator.outcome.trust.measured_runs import measured_runs
from simulator.outcome.trust.spread import published_spread
from simulator.outcome.trust.traits import Traits, traffic_share, traits_of
from simulator.scenario.resolve.setup import Setup

TIMES_GIVEN = "The times of the ops were given, so the step time is as good as they are."
_ACROSS_SITES = (
    "The range takes the rate and delay between sites as given; the model of that link was tested"
    " separately, on runs whose links were slowed in software."
)


@dataclass(frozen=True)
class Trust:
    """Four real runs in five should take between `low` and `high` times the predicted step."""

    low: float
    high: float
    evidence: str
    traits: Traits


def why_no_range(setup: Setup) -> str | None:
    """Say why a job has no range, or None. Published runs only test predicted kernel times."""
    if not setup.job.model.has_shape:
        return TIMES_GIVEN
    if setup.scenario.cost_model:
        return "The cost model was given, so the step time is as good as it is."
    if setup.cost_model.gpu.is_ideal:
        return "The GPUs are ideal, so this is no prediction of a real run."
    return None


def trust_of(setup: Setup, breakdown_s: Mapping[str, float], host_wait_s: float) -> Trust | None:
    """How far to trust a step with this breakdown. It is None where nothing is uncertain."""
    step_s = sum(breakdown_s.values())
    if why_no_range(setup) or step_s <= 0:
        return None
    traits = traits_of(setup)
    runs = measured_runs(traits.post_trains)
    traffic, host = traffic_share(breakdown_s), host_wait_s / step_s
    spread = published_spread(traits, traffic, step_s, runs, host)
    spread, on_calibration = calibrated_spread(setup, traits, breakdown_s, spread)
    evidence = f"{published_evidence(traits, traffic, host, runs)} {on_calibration}".strip()
    if setup.axes_across_sites:
        evidence += f" {_ACROSS_SITES}"
    return Trust(*spread.factors, evidence, traits)
