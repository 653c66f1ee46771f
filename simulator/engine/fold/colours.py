"""Colour refinement: which ranks, channels and links cannot be told apart.

A colour is a 64-bit hash. Each round stirs into it the sum of the neighbours' hashes, until no
class splits. Loads enter as integer weights, so that the order of a sum cannot matter.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from topologies.network import Floats, Ints
from topologies.sparse import Sparse

Hashes = NDArray[np.uint64]

# Common fractions of a flow are whole multiples of this, and it leaves the low bits in use.
_LOAD_UNIT = 2**6 * 3**4 * 5**2 * 7 * 11 * 13 * 17 * 19


class Colours(NamedTuple):
    """A hash for each rank, channel and link. Those with equal hashes are in one class."""

    rank: Hashes
    channel: Hashes
    link: Hashes


class Structure(NamedTuple):
    """What touches what: ranks are members of channels, whose flow sets cross links."""

    member_rank: Ints
    member_channel: Ints
    member_role: Hashes
    flow_set_channel: Ints
    flow_set_kind: Hashes
    flow_set_segments: Sparse
    segment_links: Sequence[Sparse]  # one for each state of the network


def hashed(*columns: Ints | Floats) -> Hashes:
    """A hash of each row."""
    total = np.zeros(len(columns[0]), np.uint64)
    for column in columns:
        total = _mix(total + np.ascontiguousarray(column, dtype=float).view(np.uint64))
    return total


def refine(colours: Colours, structure: Structure) -> Colours:
    """Splits the classes by the colours of their neighbours, until none splits."""
    rank, channel, link = colours
    member_rank, member_channel = structure.member_rank, structure.member_channel
    flow_set_channel, flow_set_kind = structure.flow_set_channel, structure.flow_set_kind
    role, segment_links = structure.member_role, structure.segment_links
    flow_set, used_segment, loads = structure.flow_set_segments
    flows = _whole(loads)
    states = [(m.row, m.column, _whole(m.value), np.uint64(i)) for i, m in enumerate(segment_links)]
    # A segment may cross no link at all, as when a fault has emptied it.
    numbers = used_segment, *(m.row for m in segment_links)
    segments = max(int(each.max(initial=0)) for each in numbers) + 1
    classes = None
    while classes != (classes := [_distinct(each) for each in (rank, channel, link)]):
        channel = _mix(
            channel + _sums(member_channel, _mix(rank[member_rank] + role), len(channel))
        )
        on_segment = _sums(
            used_segment,
            flows * _mix(channel[flow_set_channel] + flow_set_kind)[flow_set],
            segments,
        )
        for segment, crossed, share, _ in states:
            link = _mix(link + _sums(crossed, share * on_segment[segment], len(link)))
        along_segment = np.zeros(segments, np.uint64)
        for segment, crossed, share, state in states:
            along_segment += _sums(segment, share * _mix(link + state)[crossed], segments)
        along_flow_set = _sums(flow_set, flows * along_segment[used_segment], len(flow_set_channel))
        channel = _mix(
            channel + _sums(flow_set_channel, _mix(along_flow_set + flow_set_kind), len(channel))
        )
        rank = _mix(rank + _sums(member_rank, _mix(channel[member_channel] + role), len(rank)))
    return Colours(rank, channel, link)


def classes_of(colours: Hashes) -> tuple[Ints, Ints]:
    """The first item of each class, in order, and every item's class."""
    _, firsts, inverse = np.unique(colours, return_index=True, return_inverse=True)
    order = np.argsort(firsts)
    return firsts[order], np.argsort(order)[inverse]


def _distinct(colours: Hashes) -> int:
    """How many there are. Sorting is several times quicker than `np.unique`."""
    return 1 + int(np.count_nonzero(np.diff(np.sort(colours))))


def _whole(loads: Floats) -> Hashes:
    return np.rint(loads * _LOAD_UNIT).astype(np.uint64)


def _sums(index: Ints, values: Hashes, size: int) -> Hashes:
    sums = np.zeros(size, np.uint64)
    np.add.at(sums, index, values)
    return sums


def _mix(x: Hashes) -> Hashes:
    """SplitMix64 (Steele, Lea and Flood, 2014)."""
    x = x + np.uint64(0x9E3779B97F4A7C15)
    x = (x ^ (x >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return x ^ (x >> np.uint64(31))
