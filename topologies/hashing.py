"""64-bit hashes of whole arrays, which find equal items without a sort."""

import numpy as np
from numpy.typing import NDArray

from topologies.network import Floats, Ints

Hashes = NDArray[np.uint64]

_GOLDEN = np.uint64(0x9E3779B97F4A7C15)  # 2**64 over the golden ratio; being odd, it merges no keys


def mixed(x: Hashes) -> Hashes:
    """Scramble each number, one to one, by SplitMix64 (Steele, Lea and Flood, 2014)."""
    x = x + _GOLDEN
    shifted = np.empty_like(x)
    for bits, factor in (30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB):
        x ^= np.right_shift(x, np.uint64(bits), out=shifted)
        x *= np.uint64(factor)
    x ^= np.right_shift(x, np.uint64(31), out=shifted)
    return x


def hashed(*columns: Ints | Floats) -> Hashes:
    """Return a hash of each row of a few long columns."""
    total = np.zeros(len(columns[0]), np.uint64)
    for column in columns:
        total += np.ascontiguousarray(column, dtype=float).view(np.uint64)
        total = mixed(total)
    return total


def sums(group: Ints, hashes: Hashes, groups: int) -> Hashes:
    """Return a hash of each group's items, in which their order does not count."""
    totals = np.zeros(groups, np.uint64)
    np.add.at(totals, group, hashes)
    return totals


def classes_of(keys: Hashes | Ints) -> tuple[Ints, Ints]:
    """Number the distinct keys as they appear. Return each one's first item, and each item's."""
    first = _first_alike(keys.view(np.uint64))
    firsts = np.flatnonzero(first == np.arange(len(keys)))
    number = np.empty(len(keys), np.int64)
    number[firsts] = np.arange(len(firsts))
    return firsts, number[first]


def _first_alike(keys: Hashes) -> Ints:
    """Return the first item with each item's key. Keys that lose their slot of a table go again."""
    keys, bits = keys * _GOLDEN, len(keys).bit_length()
    slot = (keys >> np.uint64(64 - bits)).view(np.int64)
    table = np.full(2**bits, len(keys))
    np.minimum.at(table, slot, np.arange(len(keys)))
    first = table[slot]
    if len(lost := np.flatnonzero(keys[first] != keys)):
        first[lost] = lost[_first_alike(keys[lost])]
    return first
