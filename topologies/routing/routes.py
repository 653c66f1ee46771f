"""The routes of many pairs of nodes, and the draws by which a hash picks among paths."""

from collections.abc import Iterable, Sequence
from random import Random
from typing import NamedTuple

import numpy as np

from topologies.network import Floats, Ints, Mask
from topologies.sparse import Sparse, stack


class Routes(NamedTuple):
    """Each link's share of a flow, for each of some pairs.

    A flow that spreads takes up to three *pieces*, which other pairs may take too: its way out,
    the middle, and its way in. Its other links are its own.
    """

    latency_s: Floats  # of the slowest path that each takes; NaN if it has no route
    own: Sparse  # pairs by links
    taken: Ints  # three pieces for each pair; -1 for none
    pieces: Sparse  # pieces by links

    @property
    def is_lost(self) -> Mask:
        return np.asarray(np.isnan(self.latency_s))

    def whole(self) -> Sparse:
        """Return the matrix of pairs by links."""
        pair, place = np.nonzero(self.taken >= 0)
        uses = Sparse(pair, self.taken[pair, place], np.ones(len(pair)))
        return stack([self.own, uses.times(self.pieces)])


def unshared(latency_s: Floats, own: Sparse) -> Routes:
    """Return routes that take no pieces."""
    return Routes(latency_s, own, np.full((len(latency_s), 3), -1), stack([]))


def in_pieces(latency_s: Floats, pieces: Sequence[tuple[Ints, Sparse]]) -> Routes:
    """Return routes of three pieces, given the row of each of three matrices that a pair takes."""
    firsts = np.cumsum([0, *(taken.max(initial=0) + 1 for taken, _ in pieces)])
    return Routes(
        latency_s,
        stack([]),
        np.column_stack([first + taken for first, (taken, _) in zip(firsts, pieces)]),
        stack([links._replace(row=first + links.row) for first, (_, links) in zip(firsts, pieces)]),
    )


def gathered(count: int, parts: Iterable[tuple[Ints, Routes]]) -> Routes:
    """Put together the routes of `count` pairs, from some of their numbers at a time."""
    latency_s, _, taken, _ = unshared(np.full(count, np.nan), stack([]))
    own, pieces, first = [], [], 0
    for pairs, part in parts:
        latency_s[pairs], taken[pairs] = part.latency_s, part.taken + first * (part.taken >= 0)
        own.append(part.own._replace(row=pairs[part.own.row]).where(~part.is_lost[part.own.row]))
        pieces.append(part.pieces._replace(row=first + part.pieces.row))
        first += int(part.taken.max(initial=-1)) + 1
    return Routes(latency_s, stack(own), taken, stack(pieces))


class Draws:
    """A stream of random numbers for each of some pairs, which depends only on the pair's seed."""

    def __init__(self, seeds: list[int]) -> None:
        self._seeds, self._used = seeds, np.zeros(len(seeds), np.int64)
        self._numbers = np.zeros((len(seeds), 0))

    def pick(self, pairs: Ints, firsts: Ints, counts: Ints, shares: Floats) -> Ints:
        """Draw a place in `shares` for each pair, from a range in which they add up to one."""
        if self._used[pairs].max(initial=-1) >= self._numbers.shape[1]:
            length = range(4 * self._numbers.shape[1] or 6)
            streams = (Random(seed).random for seed in self._seeds)
            self._numbers = np.array([[draw() for _ in length] for draw in streams])
        drawn = self._numbers[pairs, self._used[pairs]]
        self._used[pairs] += 1
        totals = np.append(0, shares.cumsum())
        places = totals.searchsorted(totals[firsts] + drawn, side="right") - 1
        return np.asarray(np.minimum(places, firsts + counts - 1))
