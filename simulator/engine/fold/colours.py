"""Colour refinement: which ranks, channels and links cannot be told apart.

A colour is a 64-bit hash. Each step stirs into it the sum of the neighbours' hashes, until no
class splits. Loads enter as integer weights, so that the order of a sum cannot matter.
"""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from topologies.hashing import Hashes, mixed
from topologies.network import Ints
from topologies.sparse import Sparse

# Common fractions of a flow are whole multiples of this, and it leaves the low bits in use.
_LOAD_UNIT = 2**6 * 3**4 * 5**2 * 7 * 11 * 13 * 17 * 19
RECEIVER = 2.0**24 + 2.0**-6  # a receiver's weight, which no count of senders equals
_ENTRIES_AT_ONCE = 2**15  # fit in a core's cache


class Colours(NamedTuple):
    """A hash for each rank, channel and link. Those with equal hashes are in one class."""

    rank: Hashes
    channel: Hashes
    link: Hashes


class Structure(NamedTuple):
    """What touches what: ranks are members of channels, whose flow sets cross links.

    The first two matrices come in parts, since joining them would cost more than refining.
    """

    members: Sequence[Sparse]  # ranks by channels, with RECEIVER for a receiver and else 1
    flow_set_channel: Ints
    flow_set_kind: Hashes
    flow_set_segments: Sequence[Sparse]
    segment_links: Sequence[Sparse]  # one for each state of the network
    segments: int


def refine(colours: Colours, structure: Structure) -> Colours:
    """Split the classes by the colours of their neighbours, until none splits.

    Ranks and links touch only channels. They take turns to look at the channels, which look back
    only if that split a class.
    """
    rank, channel, link = colours
    members, owner, kind, flows, states, segments = structure
    channel = mixed(channel + _onto_columns(members, rank, len(channel)))
    rank_classes, link_classes, ranks_split = _distinct(rank), 0, True
    while True:
        on_segment = _onto_columns(flows, mixed(channel[owner] + kind), segments)
        for shares in states:
            link = mixed(link + _onto_columns([shares], on_segment, len(link)))
        if link_classes != (link_classes := _distinct(link)):
            along_segment = np.zeros(segments, np.uint64)
            for state, shares in enumerate(states):
                along_segment += _onto_rows([shares], mixed(link + np.uint64(state)), segments)
            np.add.at(channel, owner, mixed(_onto_rows(flows, along_segment, len(kind)) + kind))
            channel = mixed(channel)
        elif not ranks_split:
            return Colours(rank, channel, link)
        rank = mixed(rank + _onto_rows(members, channel, len(rank)))
        if ranks_split := rank_classes != (rank_classes := _distinct(rank)):
            channel = mixed(channel + _onto_columns(members, rank, len(channel)))


def _distinct(colours: Hashes) -> int:
    """How many there are. Sorting is several times quicker than `np.unique`."""
    ordered = np.sort(colours)
    return 1 + int(np.count_nonzero(ordered[1:] != ordered[:-1]))


def _onto_columns(parts: Iterable[Sparse], of_rows: Hashes, columns: int) -> Hashes:
    """Sum the rows' hashes onto the columns, weighted by the loads."""
    sums = np.zeros(columns, np.uint64)
    for loads in parts:
        for first in range(0, len(loads.row), _ENTRIES_AT_ONCE):
            row, column, load = loads.where(slice(first, first + _ENTRIES_AT_ONCE))
            np.add.at(sums, column, np.rint(load * _LOAD_UNIT).astype(np.uint64) * of_rows[row])
    return sums


def _onto_rows(parts: Iterable[Sparse], of_columns: Hashes, rows: int) -> Hashes:
    return _onto_columns((Sparse(p.column, p.row, p.value) for p in parts), of_columns, rows)
