"""Whether the predicted step times of two jobs are far enough apart to say which is quicker.

Two layouts of one job share most of their error, so their order is surer than their ranges suggest.
"""

from collections import Counter, defaultdict
from functools import cache
from itertools import combinations
from math import exp

import numpy as np

from simulator.outcome.trust.measured_runs import MeasuredRun, measured_runs
from simulator.outcome.trust.spread import weighted_quantiles
from simulator.outcome.trust.traits import Traits

# An error in the ratio goes either way, so one that is under the margin three times in five leaves
# the order right four times in five, which is also how often a range holds.
_SURE = 0.6
_NEAR = 1.15  # pairs that are predicted further apart have larger errors, which do not matter here


def too_close(a: Traits, b: Traits, ratio: float) -> bool:
    """Whether real runs could well come out in the other order, given their predicted ratio."""
    return 1 / margin(a, b) < ratio < margin(a, b)


def margin(a: Traits, b: Traits) -> float:
    """The least ratio of two jobs' predicted step times that decides their order."""
    difference = _difference(a, b)
    if a.generates or b.generates:
        return max(_margins()[difference], _rl_margin())
    return _margins()[difference]


def _difference(a: Traits, b: Traits) -> str:
    if (a.architecture, a.framework) != (b.architecture, b.framework):
        return "stack"
    if (a.gpus, a.layout, a.features) == (b.gpus, b.layout, b.features):
        return "settings"
    # Two layouts use different links, and it is not known which of them are the slow ones.
    return "stack" if a.slowed_links or b.slowed_links else "layout"


@cache
def _rl_margin() -> float:
    """The margin from RL runs of one job. They are too few to tell kinds of difference apart."""
    gaps = [
        abs(a.log_ratio - b.log_ratio)
        for a, b in combinations(measured_runs(post_training=True), 2)
        if (a.family, a.group) == (b.family, b.group)
    ]
    return exp(np.quantile(gaps, _SURE))


@cache
def _margins() -> dict[str, float]:
    """The margins, from close pairs of runs that differ in one way. Families count alike."""
    groups: dict[tuple[str, str], list[MeasuredRun]] = defaultdict(list)
    for run in measured_runs():
        if run.group:
            groups[run.family, run.group].append(run)
    gaps: dict[str, list[tuple[str, float]]] = defaultdict(list)
    for (family, _), runs in groups.items():
        for a, b in combinations(runs, 2):
            if 1 / _NEAR < a.predicted_s / b.predicted_s < _NEAR:
                gap = abs(a.log_ratio - b.log_ratio)
                gaps[_difference(a.traits, b.traits)].append((family, gap))
    # Runs on different chips or frameworks share no error, so any two of them make a pair.
    gaps["stack"] = [
        (a.family, abs(a.log_ratio - b.log_ratio))
        for a, b in combinations(measured_runs()[::4], 2)
        if _difference(a.traits, b.traits) == "stack"
    ]
    margins = {}
    for difference, pairs in gaps.items():
        counts = Counter(family for family, _ in pairs)
        sizes, weights = np.array([(gap, 1 / counts[family]) for family, gap in pairs]).T
        margins[difference] = exp(weighted_quantiles(sizes, weights, [_SURE])[0])
    return margins
