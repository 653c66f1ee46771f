"""The least memory that lowered ops can hold, whenever their transfers happen to run."""

import numpy as np

from simulator.engine.lower import Lowered


def held_bytes(lowered: Lowered, known: dict[Lowered, tuple[int, int]]) -> tuple[int, int]:
    """The peak and what is left, if other streams take memory late and free it early."""
    if lowered not in known:
        memory, main, size = lowered.memory, lowered.on_main, len(lowered)
        takes, frees = ((each.sum(axis=1) - memory.workspace)[lowered.op] for each in memory[:2])
        inside = np.array([*(held_bytes(block, known) for block in lowered.blocks), (0, 0)])
        most, left = inside[lowered.block].T
        # What another stream takes counts from the first op of the main one that waits for it.
        counted_at, by_main = np.where(main, np.arange(size), size), main[lowered.needed_by]
        np.minimum.at(counted_at, lowered.needs[by_main], lowered.needed_by[by_main])
        taken = np.zeros(size + 1, np.int64)
        np.add.at(taken, counted_at, takes)
        held = (taken[:size] + left - frees).cumsum()
        during = held - left + frees + most + memory.workspace[lowered.op]
        known[lowered] = int(during[main].max(initial=0)), int(held[-1])
    return known[lowered]
