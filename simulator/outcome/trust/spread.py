"""How real step times scatter around a prediction, judged from measured runs of a like kind."""

from collections import Counter
from collections.abc import Sequence
from math import hypot
from typing import NamedTuple

import numpy as np

from simulator.outcome.trust.measured_runs import MeasuredRun
from simulator.outcome.trust.shares import PACED
from simulator.outcome.trust.traits import Feature, Traits, is_same_chip
from topologies.network import Floats

# The share of runs on each side of the range. It is under a tenth because our mechanisms were
# chosen with these runs in sight: with a tenth, it held only 72% of runs that we had never seen.
_TAIL = 0.09
# How alike runs are. These were chosen by how well the ranges of families left out held their runs.
_OTHER_KIND = 0.2  # the weight of a run that differs in having experts, or in being quantized
_SHARE_SCALE = 0.1  # a run counts half if its share of traffic or of host waits differs by this
_STEP_SCALE = 1.5  # or the logarithm of its step time by this
_LEAST = 0.03  # the range always reaches this far to either side of the prediction

# What each unchecked thing adds, in quadrature. A chip's is the typical error of the families
# that are alone on theirs. The others' is assumed.
_UNCHECKED_CHIP = 0.15
_UNCHECKED_OTHER = 0.07
_FAR_LARGER = 2  # times the GPUs of the largest measured run
# Hosts differ in speed, by an assumed 20%, in the part of the step whose pace they set.
_HOSTS = 0.2
# Megatron-Bridge's card for Qwen3-30B-A3B has steps on real data that are 1.5 and 1.9 times those
# on mock data. A router can be far less even than we assume, and hardly more.
_NATURAL_ROUTING = 0.35
# The RL runs are of few models, and one job moves by up to 22% between releases of NeMo-RL.
_RL_RELEASES = 0.22


class Spread(NamedTuple):
    """The range of log(measured / predicted time) in which four runs in five lie."""

    centre: float
    below: float
    above: float

    @property
    def factors(self) -> tuple[float, float]:
        """The range's ends, as multiples of the predicted time."""
        low, high = min(self.centre - self.below, -_LEAST), max(self.centre + self.above, _LEAST)
        return float(np.exp(low)), float(np.exp(high))


class Unchecked(NamedTuple):
    """Something in a job that no measured run has."""

    what: str
    widening: float = _UNCHECKED_OTHER


def unchecked(traits: Traits, runs: Sequence[MeasuredRun]) -> list[Unchecked]:
    """What this job has, and none of the runs has."""
    known = {run.traits for run in runs}
    found = []
    if all(each.architecture != traits.architecture for each in known):
        found.append(Unchecked(f"the {traits.gpu.upper()}", _UNCHECKED_CHIP))
    elif not any(is_same_chip(each, traits) for each in known):
        found.append(Unchecked(f"the {traits.gpu.upper()}"))
    if all(each.kin != traits.kin for each in known):
        found.append(Unchecked(f"the {traits.framework} framework"))
    new = traits.features.difference(*(each.features for each in known))
    found += map(Unchecked, sorted(feature.words for feature in new))
    if traits.gpus > _FAR_LARGER * (most := max(each.gpus for each in known)):
        found.append(Unchecked(f"more than {most:,} GPUs"))
    return found


def published_spread(
    traits: Traits,
    traffic_share: float,
    step_s: float,
    runs: Sequence[MeasuredRun],
    host_share: float = 0,
) -> Spread:
    """Quantiles of the runs' errors. Families count alike, and runs like this job count most."""
    sizes = Counter(run.family for run in runs)
    family_size, experts, quantized, traffic, host, predicted_s, errors = np.array(
        [
            (
                sizes[run.family],
                run.traits.has_experts != traits.has_experts,
                run.traits.is_quantized != traits.is_quantized,
                run.traffic_share,
                run.host_share,
                run.predicted_s,
                run.log_ratio,
            )
            for run in runs
        ]
    ).T
    weights = _OTHER_KIND ** (experts + quantized) / family_size
    weights /= 1 + ((traffic - traffic_share) / _SHARE_SCALE) ** 2
    weights /= 1 + ((host - host_share) / _SHARE_SCALE) ** 2
    weights /= 1 + (np.log(predicted_s / step_s) / _STEP_SCALE) ** 2
    low, centre, high = weighted_quantiles(errors, weights, [_TAIL, 0.5, 1 - _TAIL])
    extra = [each.widening for each in unchecked(traits, runs)]
    extra.append(_HOSTS * min(1, PACED * host_share))
    extra.append(_RL_RELEASES * traits.generates)
    slower = _NATURAL_ROUTING * (Feature("routing") in traits.features)
    below = hypot(centre - low, *extra)
    if traits.generates:
        # Where like runs were all slower than predicted, a later release may still be quicker.
        below = max(below, centre + _RL_RELEASES / 2)
    return Spread(centre, below, hypot(high - centre, *extra, slower))


def weighted_quantiles(values: Floats, weights: Floats, shares: Sequence[float]) -> list[float]:
    """The values' quantiles, interpolated so that a small change in weights moves them little."""
    order = np.argsort(values, kind="stable")
    reached = np.cumsum(weights[order]) - weights[order] / 2
    return [float(x) for x in np.interp(shares, reached / weights.sum(), values[order])]
