"""The experts' loads under `routing.spread`: those of a typical step, and of a run's worst."""

from collections.abc import Sequence
from functools import lru_cache
from math import sqrt
from statistics import NormalDist

import numpy as np
from numpy.typing import NDArray

from schedules.documents import RUN_STEPS
from schedules.job import Job
from schedules.layers.context import ExpertLoad, Loads
from schedules.layers.experts import Experts, loads_of

_SAMPLE_SIZE = 2048
_MOST_LEVELS = 4  # few, so that layers and microbatches share their ops


def step_loads(job: Job, experts: Experts, index: int, step: int) -> list[list[ExpertLoad]]:
    """One layer's loads, by microbatch and expert rank.

    A draw decides which microbatches are the most uneven, and which ranks are busy in them. How
    uneven they are is the mean of many draws, so that one step takes as long as the mean step.
    """
    ep, count = job.mesh.ep, job.microbatches
    drawn = experts.drawn_loads(ep, job.seed, index, step, count)
    levels = _levels(experts, ep, max(n for n in range(1, _MOST_LEVELS + 1) if count % n == 0))
    level_of = drawn.max(axis=1).argsort().argsort() * len(levels) // count
    return [loads_of(levels[n][own.argsort().argsort()]) for n, own in zip(level_of, drawn)]


@lru_cache(maxsize=32)
def _levels(experts: Experts, ep: int, count: int) -> list[NDArray[np.float64]]:
    """The ranks' mean loads in rising order, in each of `count` classes of unevenness."""
    drawn = np.sort(experts.drawn_loads(ep, 0, 0, 0, _SAMPLE_SIZE))
    return [each.mean(axis=0) for each in np.array_split(drawn[drawn[:, -1].argsort()], count)]


def worst_loads(job: Job, numbers: Sequence[int], expert_rank: int, in_flight: int) -> Loads:
    """A rank's loads in these layers, when it holds the most that any rank does in a run.

    The last layer has the run's highest load, which sizes the buffers. The others bring the sum
    to the run's highest over the microbatches in flight, which sizes what is saved.
    """
    ep, sublayers = job.mesh.ep, job.model.sublayers
    layers = [(n, each) for n in numbers for each in sublayers[n] if isinstance(each, Experts)]
    chances = RUN_STEPS * job.microbatches * ep
    loads = []
    for index, each in layers:
        base = each.skewed_load(ep, job.seed, index, expert_rank).own
        own = _highest(each, ep, base, 1, chances * len(layers))
        if index != layers[-1][0]:
            lasting = _highest(each, ep, base, len(layers) * in_flight, chances)
            own = max(lasting - (own - lasting) / (len(layers) - 1), 0.01)
        loads.append((index, ExpertLoad(own, 0, max(own, 1))))
    return tuple(loads)


def _highest(experts: Experts, ep: int, base: float, draws: int, chances: int) -> float:
    """The highest mean of `draws` loads of a rank in so many chances, if its skew is `base`.

    The rank's share is its gamma variable over the sum of all. Each side is taken at its most
    likely part of the deviation, by Wilson and Hilferty's approximation (PNAS 17, 1931).
    """
    deviation = -NormalDist().inv_cdf(1 / chances) * (experts.routing.spread or 0)
    deviation /= 3 * sqrt(draws * experts.experts / ep)
    own = base * (1 + deviation * sqrt(1 - 1 / ep)) ** 3
    others = (ep - base) * max(1 - deviation / sqrt(ep * (ep - 1)), 0) ** 3
    return min(ep * own / (own + others), experts.experts / experts.top_k)
