"""Documents of uneven length: drawing them, packing them into sequences, and dealing those out."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from heapq import heappop, heappush
from math import exp

import numpy as np

PACKINGS = ("packed", "balanced", "padded")
Sequence = tuple[int, ...]  # the lengths of the documents in one sequence
_DRAWN_AT_ONCE = 4096


@dataclass(frozen=True, eq=False)
class Documents:
    """Lengths to draw from: those listed, or else a log-normal distribution."""

    lengths: tuple[int, ...] = ()
    median: float = 0
    sigma: float = 0

    def mean(self, seq_len: int) -> float:
        """Roughly the mean length, once documents are cut at `seq_len`."""
        if self.lengths:
            return float(np.minimum(self.lengths, seq_len).mean())
        return max(1.0, min(self.median * exp(self.sigma**2 / 2), seq_len))

    def drawn(self, seq_len: int, seed: int) -> Iterator[int]:
        """An endless run of lengths, each cut at `seq_len`."""
        generator, listed = np.random.default_rng(seed), np.array(self.lengths)
        while True:
            if self.lengths:
                lengths = generator.choice(listed, _DRAWN_AT_ONCE)
            else:
                lengths = np.rint(self.median * generator.lognormal(0, self.sigma, _DRAWN_AT_ONCE))
            yield from np.clip(lengths, 1, seq_len).astype(int).tolist()


@lru_cache(maxsize=8)
def sequences(
    documents: Documents, count: int, seq_len: int, seed: int, padded: bool
) -> tuple[Sequence, ...]:
    """A step's sequences, which do not depend on the layout.

    Packing fills each sequence. What is left of its last document opens the next one.
    """
    lengths = documents.drawn(seq_len, seed)
    if padded:
        return tuple((next(lengths),) for _ in range(count))
    packed, left = [], 0
    for _ in range(count):
        pieces, room = [], seq_len
        while room:
            left = left or next(lengths)
            pieces.append(min(left, room))
            left, room = left - pieces[-1], room - pieces[-1]
        packed.append(tuple(pieces))
    return tuple(packed)


def attended_pairs(sequence: Sequence) -> int:
    """Twice the query-key pairs of causal attention that stays within each document."""
    return sum(length * length for length in sequence)


def dealt_in_turn(batch: tuple[Sequence, ...], replicas: int) -> list[list[Sequence]]:
    """Each replica's sequences, as a distributed sampler deals them."""
    return [list(batch[replica::replicas]) for replica in range(replicas)]


def dealt_by_work(batch: tuple[Sequence, ...], replicas: int) -> list[list[Sequence]]:
    """Each replica's sequences, dealt so that their attention is as equal as can be.

    The heaviest that is left goes to the replica with the least so far and room for more. Each
    replica's come in order of weight, so that replicas also keep pace microbatch by microbatch.
    """
    hands: list[list[Sequence]] = [[] for _ in range(replicas)]
    loads = [(0, replica) for replica in range(replicas)]
    for sequence in sorted(batch, key=attended_pairs, reverse=True):
        load, replica = heappop(loads)
        hands[replica].append(sequence)
        if len(hands[replica]) * replicas < len(batch):
            heappush(loads, (load + attended_pairs(sequence), replica))
    return hands
