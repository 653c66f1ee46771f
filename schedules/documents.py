"""Documents of uneven length: drawing them, packing them into sequences, and dealing those out."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property, lru_cache
from math import ceil, exp, log
from statistics import NormalDist

import numpy as np
from numpy.typing import NDArray

PACKINGS = ("packed", "balanced", "padded")
RUN_STEPS = 10_000  # Assumed. Memory is judged on the worst step of a run this long
Sequence = tuple[int, ...]  # the lengths of the documents in one sequence
Ints = NDArray[np.int64]
SAMPLE_SIZE = 2**19  # documents, unless one step has more
_MOST_STEPS = 4096


@dataclass(frozen=True, eq=False)
class Documents:
    """Lengths to draw from: those listed, or else a log-normal distribution."""

    lengths: Ints | None = None
    median: float = 0
    sigma: float = 0

    @cached_property
    def _ordered(self) -> NDArray[np.int64 | np.float64]:
        if self.lengths is not None:
            return np.sort(self.lengths)
        factors = np.random.default_rng(0).lognormal(0, self.sigma, SAMPLE_SIZE)
        return np.rint(self.median * np.sort(factors))

    def drawn(self, count: int, seq_len: int, seed: int) -> Ints:
        """Lengths in random order, cut at `seq_len`. Each length comes as often as it should."""
        return np.random.default_rng(seed).permutation(self._evenly(count, seq_len))

    def _evenly(self, count: int, seq_len: int) -> Ints:
        return np.clip(evenly_spaced(self._ordered, count), 1, seq_len).astype(np.int64)

    def mean(self, seq_len: int) -> float:
        """Roughly the mean length, once documents are cut at `seq_len`."""
        return float(self._evenly(2**14, seq_len).mean())

    def longest(self, count: int, seq_len: int) -> int:
        """The length that one of so many documents can be expected to reach."""
        if self.lengths is not None:
            return min(int(self._ordered[-ceil(len(self.lengths) / count)]), seq_len)
        exponent = log(self.median) - self.sigma * NormalDist().inv_cdf(1 / (count + 1))
        return max(1, round(exp(min(exponent, log(seq_len)))))


def evenly_spaced(ordered: NDArray[np.int64 | np.float64], count: int) -> Ints:
    """The middle item of each of `count` equal parts of a sorted array."""
    picked: Ints = ordered[(2 * np.arange(count) + 1) * len(ordered) // (2 * count)]  # type: ignore[assignment]
    return picked


@dataclass(frozen=True, eq=False)
class Sample:
    """The sequences of many steps, which do not depend on the layout."""

    lengths: Ints  # of the documents, in the order in which they fill the sequences
    firsts: Ints  # each sequence's place in `lengths`, and then their number
    tokens: Ints  # by step and sequence
    pairs: NDArray[np.float64]  # twice the query-key pairs of causal attention, likewise

    @property
    def steps(self) -> int:
        return len(self.tokens)

    def sequence(self, step: int, place: int) -> Sequence:
        """The documents of one sequence of one step."""
        number = step * self.tokens.shape[1] + place
        return tuple(self.lengths[self.firsts[number] : self.firsts[number + 1]].tolist())

    @cached_property
    def mix(self) -> Sequence:
        """A few thousand documents, with lengths in the proportions of the whole sample."""
        return tuple(evenly_spaced(np.sort(self.lengths), 2**12).tolist())


@lru_cache(maxsize=4)
def sample(documents: Documents, count: int, seq_len: int, seed: int, padded: bool) -> Sample:
    """Draw as many steps of `count` sequences as take little time.

    Packing fills each sequence. What is left of its last document opens the next one.
    """
    each_step = count if padded else ceil(count * seq_len / documents.mean(seq_len))
    steps = min(max(SAMPLE_SIZE // each_step, 1), _MOST_STEPS)
    lengths = documents.drawn(steps * each_step, seq_len, seed)
    firsts = np.arange(steps * count + 1)
    if not padded:
        cuts = firsts * seq_len
        ends = np.tile(lengths, ceil(cuts[-1] / lengths.sum())).cumsum()
        edges = np.sort(np.append(cuts, ends[(ends < cuts[-1]) & (ends % seq_len > 0)]))
        lengths, firsts = np.diff(edges), edges.searchsorted(cuts)
    tokens = np.add.reduceat(lengths, firsts[:-1]).reshape(steps, count)
    pairs = np.add.reduceat(lengths.astype(float) ** 2, firsts[:-1]).reshape(steps, count)
    return Sample(lengths, firsts, tokens, pairs)


def dealt_in_turn(pairs: NDArray[np.float64], replicas: int) -> Ints:
    """The places of each replica's sequences in each step, as a distributed sampler deals them."""
    hands = np.arange(pairs.shape[1]).reshape(-1, replicas).T
    return np.broadcast_to(hands, (len(pairs), *hands.shape))


def dealt_by_work(pairs: NDArray[np.float64], replicas: int) -> Ints:
    """The same, dealt so that the replicas' attention is as equal as can be.

    The heaviest that is left goes to the replica with the least so far and room for more. Each
    replica's come in order of weight, so that replicas also keep pace microbatch by microbatch.
    """
    steps, room = np.arange(len(pairs)), pairs.shape[1] // replicas
    hands = np.zeros((len(pairs), replicas, room), np.int64)
    loads, held = np.zeros(hands.shape[:2]), np.zeros(hands.shape[:2], np.int64)
    for places in (-pairs).argsort(kind="stable").T:
        taker = steps, loads.argmin(axis=1)
        hands[(*taker, held[taker])] = places
        held[taker] += 1
        loads[taker] += np.where(held[taker] < room, pairs[steps, places], np.inf)
    return hands
