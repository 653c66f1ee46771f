"""The lengths of a step's responses, and which replica writes each."""

from collections.abc import Sequence
from functools import lru_cache
from itertools import pairwise
from math import exp, log, sqrt
from statistics import NormalDist

import numpy as np

from schedules.documents import Documents

# The standard deviation of the logarithm of a length, as benchmarks/fit_rl.py fits it to RL steps.
TAIL_SIGMA = 0.87
PROMPT_SHARE = 0.5  # Assumed: the part of its variance that the samples of a prompt have in common


def response_lengths(
    responses: Documents | float | None,
    count: int,
    cap: int,
    seed: int = 0,
    samples_per_prompt: int = 1,
) -> tuple[int, ...]:
    """A step's lengths in random order, cut at `cap`. A number is their mean.

    Under an assumed tail, the samples of a prompt are adjacent and of like lengths.
    """
    if responses is None:
        return (cap,) * count
    if isinstance(responses, Documents):
        return tuple(responses.drawn(count, cap, seed).tolist())
    ordered = _with_tail(responses, count, cap, TAIL_SIGMA)
    own, prompts = np.random.default_rng(seed).standard_normal((2, count))
    shared = prompts[np.arange(count) // samples_per_prompt]
    ranks = (sqrt(PROMPT_SHARE) * shared + sqrt(1 - PROMPT_SHARE) * own).argsort().argsort()
    return tuple(np.array(ordered)[ranks].tolist())


def assumed_tail(mean: float, cap: int) -> str:
    """The sentence that says what is assumed of responses with this mean."""
    lengths = _with_tail(mean, 1000, cap, TAIL_SIGMA)
    return (
        f"Response lengths are assumed log-normal (sigma {TAIL_SIGMA:g}), cut at {cap:,} tokens:"
        f" half are under {lengths[500]:,}, and 1 in 100 reaches {lengths[990]:,}."
    )


def deal(responses: Sequence[int], replicas: int) -> list[tuple[int, ...]]:
    """Each replica's responses. Shares are as equal as can be, as no length is known beforehand.

    The samples of a prompt are adjacent, so they stay together wherever the shares allow it.
    """
    cuts = [-(-len(responses) * number // replicas) for number in range(replicas + 1)]
    return [tuple(responses[start:stop]) for start, stop in pairwise(cuts)]


@lru_cache(maxsize=8)
def _with_tail(mean: float, count: int, cap: int, sigma: float) -> tuple[int, ...]:
    """Evenly spaced quantiles of the log-normal that has this mean once it is cut at `cap`."""
    quantile = NormalDist(0, sigma).inv_cdf
    logs = np.array([quantile((number + 0.5) / count) for number in range(count)])
    factors, low, high = np.exp(logs), -logs[-1], log(cap) - logs[0]
    for _ in range(40):  # bisects the median's logarithm
        middle = (low + high) / 2
        is_short = np.clip(exp(middle) * factors, 1, cap).mean() < mean
        low, high = (middle, high) if is_short else (low, middle)
    return tuple(np.rint(np.clip(exp(high) * factors, 1, cap)).astype(int).tolist())
