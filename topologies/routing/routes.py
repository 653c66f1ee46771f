"""The routes of many pairs of nodes, and the draws by which a hash picks among paths."""

from collections.abc import Iterable
from random import Random
from typing import NamedTuple

import numpy as np

from topologies.hashing import hashed, sums
from topologies.network import Floats, Ints, Mask
from topologies.sparse import Sparse, stack


class Pieces:
    """The numbered rows of a matrix that grows, such as parts of routes by their links."""

    def __init__(self) -> None:
        self.count = 0
        self._parts = [stack([])]
        self._numbers: dict[int, int] = {}  # by a hash of the row

    @property
    def matrix(self) -> Sparse:
        if len(self._parts) > 1:
            self._parts = [stack(self._parts)]
        return self._parts[0]

    def add(self, rows: Sparse, count: int) -> Ints:
        """Add `count` rows, and return their numbers."""
        self._parts.append(rows._replace(row=self.count + rows.row))
        self.count += count
        return np.arange(self.count - count, self.count)

    def share(self, rows: Sparse, count: int) -> Ints:
        """Return the number of each row, or -1 if it is empty. Only unknown rows are added."""
        used, known = np.flatnonzero(np.bincount(rows.row)), self._numbers
        keys = sums(rows.row, hashed(rows.column, rows.value), count)[used].tolist()
        numbers, is_new = np.full(count, -1), np.zeros(count, bool)
        new = {key: row for key, row in zip(keys, used.tolist()) if key not in known}
        known |= zip(new, range(self.count, self.count + len(new)))
        numbers[used], is_new[list(new.values())] = [known[key] for key in keys], True
        row, column, value = rows if len(new) == len(used) else rows.where(is_new[rows.row])
        self._parts.append(Sparse(numbers[row], column, value))
        self.count += len(new)
        return numbers


class Routes(NamedTuple):
    """Each link's share of a flow, for each of some pairs.

    A flow that spreads takes up to three pieces, which other pairs may take too: its way out, the
    middle, and its way in. Its other links are its own.
    """

    latency_s: Floats  # of the slowest path that each takes; NaN if it has no route
    own: Sparse  # pairs by links
    taken: Ints  # three pieces for each pair; -1 for none

    @property
    def is_lost(self) -> Mask:
        return np.asarray(np.isnan(self.latency_s))

    def whole(self, pieces: Pieces) -> Sparse:
        """Return the matrix of pairs by links."""
        pair, place = np.nonzero(self.taken >= 0)
        uses = Sparse(pair, self.taken[pair, place], np.ones(len(pair)))
        return stack([self.own, uses.times(pieces.matrix)])


def unshared(latency_s: Floats, own: Sparse) -> Routes:
    """Return routes that take no pieces."""
    return Routes(latency_s, own, np.full((len(latency_s), 3), -1))


def gathered(count: int, parts: Iterable[tuple[Ints, Routes]]) -> Routes:
    """Put together the routes of `count` pairs, from some of their numbers at a time."""
    latency_s, taken, own = np.full(count, np.nan), np.full((count, 3), -1), []
    for pairs, part in parts:
        latency_s[pairs], taken[pairs] = part.latency_s, part.taken
        own.append(part.own._replace(row=pairs[part.own.row]).where(~part.is_lost[part.own.row]))
    return Routes(latency_s, stack(own), taken)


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
