"""A branch of the tree of layouts, and its bounds."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from enum import IntEnum
from math import inf

from simulator.engine.inputs import NS
from simulator.scenario.read.source import Overrides

_SURELY = 1 - 1e-6  # leaves room for the rounding of sums


class Depth(IntEnum):
    """What a branch has settled."""

    UNPRICED = 0
    MESH = 1  # and the microbatch
    RECOMPUTATION = 2
    PIPELINE = 3
    LAYOUT = 4


@dataclass(frozen=True, eq=False)
class Branch:
    """Some layouts. For each, `bounds` has a time and a memory that it cannot be under.

    Sharding trades one for the other, so a single pair would say little of either.
    """

    overrides: Overrides
    bounds: list[tuple[float, float]]  # seconds and bytes, the quickest first
    depth: Depth
    children: Callable[[], Iterator[Branch]] | None = None  # None for a whole layout
    lacks_room: bool = False  # its own communicators and fragmentation leave it too little

    @property
    def time_s(self) -> float:
        return self.bounds[0][0]

    @property
    def memory_bytes(self) -> float:
        return min(memory_bytes for _, memory_bytes in self.bounds)

    def least_s(self, most_bytes: float) -> float:
        """No layout of the branch that needs at most this much memory is quicker."""
        for time_s, memory_bytes in self.bounds:
            if memory_bytes <= most_bytes:
                return time_s
        return inf


def branch(
    overrides: Overrides,
    times_ns: Iterable[float],
    sizes_bytes: Iterable[float],
    depth: Depth,
    children: Callable[[], Iterator[Branch]] | None = None,
) -> Branch:
    """A branch from its bounds as they were summed."""
    pairs = zip(map(float, times_ns), map(float, sizes_bytes))
    bounds = sorted((_SURELY * time_ns / NS, _SURELY * size) for time_ns, size in pairs)
    return Branch(overrides, bounds, depth, children)
