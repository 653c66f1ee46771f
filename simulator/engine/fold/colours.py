"""Colour refinement: which ranks, channels and links cannot be told apart.

A colour is a 64-bit hash. Each step stirs into it the sum of the neighbours' hashes, until no
class splits. Loads enter as integer weights, so that the order of a sum cannot matter.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from topologies.hashing import Hashes, mixed
from topologies.network import Ints
from topologies.sparse import Sparse

# Common fractions of a flow are whole multiples of this, and it leaves the low bits in use.
_LOAD_UNIT = 2**6 * 3**4 * 5**2 * 7 * 11 * 13 * 17 * 19
_RECEIVER = np.uint64(0xD6E8FEB86659FD93)  # a receiver's weight, which no count of senders equals
_ENTRIES_AT_ONCE = 2**15  # fit in a core's cache


class Colours(NamedTuple):
    """A hash for each rank, channel and link. Those with equal hashes are in one class."""

    rank: Hashes
    channel: Hashes
    link: Hashes


class Structure(NamedTuple):
    """What touches what: ranks are members of channels, whose flow sets cross links."""

    members: Sparse  # ranks by channels, with a 1 where the rank is the receiver
    flow_set_channel: Ints
    flow_set_kind: Hashes
    flow_set_segments: Sparse
    segment_links: Sequence[Sparse]  # one for each state of the network
    segments: int


class _Edges(NamedTuple):
    """A matrix of whole numbers, which carries hashes between its rows and its columns."""

    row: Ints
    column: Ints
    weight: Hashes

    def to_columns(self, of_rows: Hashes, columns: int) -> Hashes:
        sums = np.zeros(columns, np.uint64)
        for first in range(0, len(self.row), _ENTRIES_AT_ONCE):
            row, column, weight = (each[first : first + _ENTRIES_AT_ONCE] for each in self)
            np.add.at(sums, column, weight * of_rows[row])
        return sums

    def to_rows(self, of_columns: Hashes, rows: int) -> Hashes:
        return _Edges(self.column, self.row, self.weight).to_columns(of_columns, rows)


def refine(colours: Colours, structure: Structure) -> Colours:
    """Split the classes by the colours of their neighbours, until none splits.

    Ranks and links touch only channels. They take turns to look at the channels, which look back
    only if that split a class.
    """
    rank, channel, link = colours
    (ranks, channels, receives), owner, kind, loads, segment_links, segments = structure
    members = _Edges(ranks, channels, np.where(receives, _RECEIVER, np.uint64(1)))
    flows, states = _whole(loads), [_whole(links) for links in segment_links]
    channel = mixed(channel + members.to_columns(rank, len(channel)))
    rank_classes, link_classes, ranks_split = _distinct(rank), 0, True
    while True:
        on_segment = flows.to_columns(mixed(channel[owner] + kind), segments)
        for shares in states:
            link = mixed(link + shares.to_columns(on_segment, len(link)))
        if link_classes != (link_classes := _distinct(link)):
            along_segment = np.zeros(segments, np.uint64)
            for state, shares in enumerate(states):
                along_segment += shares.to_rows(mixed(link + np.uint64(state)), segments)
            np.add.at(channel, owner, mixed(flows.to_rows(along_segment, len(kind)) + kind))
            channel = mixed(channel)
        elif not ranks_split:
            return Colours(rank, channel, link)
        rank = mixed(rank + members.to_rows(channel, len(rank)))
        if ranks_split := rank_classes != (rank_classes := _distinct(rank)):
            channel = mixed(channel + members.to_columns(rank, len(channel)))


def _distinct(colours: Hashes) -> int:
    """How many there are. Sorting is several times quicker than `np.unique`."""
    ordered = np.sort(colours)
    return 1 + int(np.count_nonzero(ordered[1:] != ordered[:-1]))


def _whole(loads: Sparse) -> _Edges:
    units = loads.value * _LOAD_UNIT
    return _Edges(loads.row, loads.column, np.rint(units, out=units).astype(np.uint64))
