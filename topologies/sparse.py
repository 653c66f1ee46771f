"""Sparse matrices as plain arrays. Importing scipy's would cost more than all our uses of them."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from topologies.network import Floats, Ints


class Sparse(NamedTuple):
    """A matrix as a list of entries, in any order. Entries at one position add up."""

    row: Ints
    column: Ints
    value: Floats

    def summed(self) -> "Sparse":
        """Merge the entries at each position into one, and sort them by row."""
        keys = self.row * (int(self.column.max(initial=0)) + 1) + self.column
        order = _order(keys)
        keys, is_first = keys[order], np.ones(len(keys), bool)
        np.not_equal(keys[1:], keys[:-1], out=is_first[1:])
        firsts = order[is_first.nonzero()]
        values = np.bincount(is_first.cumsum(), self.value[order])[1:].astype(float, copy=False)
        return Sparse(self.row[firsts], self.column[firsts], values)

    def where(self, mask: np.ndarray | slice) -> "Sparse":
        chosen = mask.nonzero()[0] if isinstance(mask, np.ndarray) and mask.dtype == bool else mask
        return Sparse(self.row[chosen], self.column[chosen], self.value[chosen])

    def times(self, other: "Sparse") -> "Sparse":
        """The matrix product."""
        order = _order(other.row)
        rows = other.row[order]
        first = np.searchsorted(rows, self.column)
        counts = np.searchsorted(rows, self.column, side="right") - first
        left, right = np.repeat(np.arange(len(counts)), counts), order[ranges(first, counts)]
        values = self.value[left] * other.value[right]
        return Sparse(self.row[left], other.column[right], values).summed()


def _order(keys: Ints) -> Ints:
    """A stable argsort. Sorting keys that carry their own positions is several times quicker."""
    bits = len(keys).bit_length()
    if int(keys.max(initial=0)).bit_length() + bits > 63:
        return np.argsort(keys, kind="stable")
    packed = keys << bits
    packed |= np.arange(len(keys))
    packed.sort()
    packed &= 2**bits - 1
    return packed


def ranges(firsts: Ints, counts: Ints) -> Ints:
    """The ranges with these starts and lengths, one after the other."""
    offsets: Ints = np.repeat(firsts - counts.cumsum() + counts, counts)
    return offsets + np.arange(len(offsets))


def stack(parts: Sequence[Sparse]) -> Sparse:
    """Add several matrices, by joining their lists of entries."""
    empty = Sparse(np.zeros(0, np.int64), np.zeros(0, np.int64), np.zeros(0))
    return Sparse(*(np.concatenate(arrays) for arrays in zip(empty, *parts)))
