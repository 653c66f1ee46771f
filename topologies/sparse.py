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
        width = int(self.column.max(initial=0)) + 1
        keys, order = _sorted(self.row * width + self.column)
        is_first = np.ones(len(keys), bool)
        np.not_equal(keys[1:], keys[:-1], out=is_first[1:])
        values = np.bincount(is_first.cumsum(), self.value[order])[1:].astype(float, copy=False)
        keys = keys[is_first.nonzero()]
        row = keys // width
        return Sparse(row, keys - row * width, values)

    def where(self, mask: np.ndarray | slice) -> "Sparse":
        chosen = mask.nonzero()[0] if isinstance(mask, np.ndarray) and mask.dtype == bool else mask
        return Sparse(self.row[chosen], self.column[chosen], self.value[chosen])

    def times(self, other: "Sparse") -> "Sparse":
        """The matrix product."""
        rows, order = _sorted(other.row)
        first = np.searchsorted(rows, self.column)
        counts = np.searchsorted(rows, self.column, side="right") - first
        left, right = np.repeat(np.arange(len(counts)), counts), order[ranges(first, counts)]
        values = self.value[left] * other.value[right]
        return Sparse(self.row[left], other.column[right], values).summed()


def _sorted(keys: Ints) -> tuple[Ints, Ints]:
    """The keys in stable order, and where each was. Packing the two is quicker than an argsort."""
    bits = len(keys).bit_length()
    if int(keys.max(initial=0)).bit_length() + bits > 63:
        return np.sort(keys), np.argsort(keys, kind="stable")
    packed, order = keys.astype(np.int64, copy=False) << bits, np.arange(len(keys))
    packed |= order
    packed.sort()
    np.bitwise_and(packed, 2**bits - 1, out=order)
    packed >>= bits
    return packed, order


def ranges(firsts: Ints, counts: Ints) -> Ints:
    """The ranges with these starts and lengths, one after the other."""
    offsets: Ints = np.repeat(firsts - counts.cumsum() + counts, counts)
    return offsets + np.arange(len(offsets))


def stack(parts: Sequence[Sparse]) -> Sparse:
    """Add several matrices, by joining their lists of entries."""
    empty = Sparse(np.zeros(0, np.int64), np.zeros(0, np.int64), np.zeros(0))
    return Sparse(*(np.concatenate(arrays) for arrays in zip(empty, *parts)))
