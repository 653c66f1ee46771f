"""The experts' loads under `routing.spread`, in closed form.

Experts' loads follow a gamma distribution, and add up to all the tokens. Each rank is as likely as
any other to be the busiest, and all wait for that one, so they still share one program.
"""

from functools import cache
from math import sqrt
from statistics import NormalDist

from schedules.documents import RUN_STEPS
from schedules.job import Job
from schedules.layers.context import ExpertLoad
from schedules.layers.experts import Experts

# With a balancing loss, the hottest of 64 experts gets about 1.5 times the mean load (MaxVio in
# Wang et al., 2024, arXiv:2408.15664, table 2). This spread gives that.
USUAL_SPREAD = 0.2
_QUANTILES = 64  # over which the mean of the highest load is taken


def spread_of(job: Job) -> float:
    """The coefficient of variation of the job's experts' loads, given or assumed."""
    if not job.model.uses("experts") or job.capacity_factor:
        return 0
    routing = job.model.sizes_of(Experts).routing
    if routing.spread is not None:
        return routing.spread
    return USUAL_SPREAD * (job.framework.real and not job.on_ideal_gpu and routing.skew == 1)


def spread_matters(job: Job) -> bool:
    """Whether ranks can get different numbers of tokens."""
    return job.model.uses("experts") and job.mesh.ep > 1 and not job.capacity_factor


def is_balanced(job: Job) -> bool:
    """Whether all the experts get as many tokens, as in a benchmark that forces them to."""
    return not spread_of(job) and job.model.sizes_of(Experts).routing.skew == 1


def spread_load(job: Job) -> ExpertLoad:
    """What the spread alone makes of a layer's load."""
    spread, ep = spread_of(job), job.mesh.ep
    if not (spread and spread_matters(job)):
        return ExpertLoad()
    experts = job.model.sizes_of(Experts)
    spread, most = spread / sqrt(experts.experts / ep), min(ep, experts.experts / experts.top_k)
    # An expert stays hot from one microbatch to the next, so only layers and steps are new draws.
    layers = max(1, sum(Experts in map(type, each) for each in job.model.sublayers) / job.mesh.pp)
    lasting = _load(spread / sqrt(layers), ep, most, 1 - 1 / (RUN_STEPS * ep))
    highest = _load(spread, ep, most, 1 - 1 / (RUN_STEPS * ep * layers))
    holds_one_layer = job.recomputes("moe") or job.recompute == "per-op"
    holds_one_layer |= job.recompute == "full" and job.recompute_layers is None
    busiest = _busiest(spread, ep, most)
    return ExpertLoad(busiest=busiest, saved=highest if holds_one_layer else lasting, kept=lasting)


@cache
def _busiest(spread: float, ep: int, most: float) -> float:
    """The mean of the highest of the ranks' loads."""
    # Loads that add up to a constant have a higher maximum than independent ones of their spread.
    spread *= sqrt(ep / (ep - 1))
    shares = (((n + 0.5) / _QUANTILES) ** (1 / ep) for n in range(_QUANTILES))
    return max(1, sum(_load(spread, ep, most, share) for share in shares) / _QUANTILES)


def _load(spread: float, ep: int, most: float, share: float) -> float:
    """The load that a rank stays below in this share of draws. No expert gets a token twice.

    The rank's part is its gamma variable over the sum of all. Each side is taken at its most
    likely part of the deviation, by Wilson and Hilferty's approximation (PNAS 17, 1931).
    """
    deviation, variance = NormalDist().inv_cdf(share) * spread / 3, spread**2 / 9
    own = max(1 - variance + deviation * sqrt(1 - 1 / ep), 0) ** 3
    others = max(1 - variance / (ep - 1) - deviation / sqrt(ep * (ep - 1)), 1e-3) ** 3
    return min(ep * own / (own + (ep - 1) * others), most)
