"""A model's key-value cache on one GPU: what a batch holds of it, and what a pass reads."""

from bisect import bisect_right
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from schedules.parts import Cache


class Load(NamedTuple):
    """What some sequences ask of the cache."""

    held_bytes: float = 0
    read_bytes: float = 0  # by a pass that gives each of them a token
    flops: float = 0  # of that pass's attention


class ModelCache:
    """The caches of all layers, summed by how many of a sequence's tokens they span."""

    def __init__(self, caches: Counter[Cache]) -> None:
        self.layers = caches.total()
        self._state_bytes = sum(count * each.state_bytes for each, count in caches.items())
        held, read, flops = Counter[int](), Counter[int](), Counter[int]()
        for each, count in caches.items():
            held[each.window] += count * each.token_bytes * each.is_own
            read[each.chosen or each.window] += count * each.token_bytes
            flops[each.chosen or each.window] += count * each.token_flops
        self._spans = [(span, held[span], read[span], flops[span]) for span in {*held, *read}]
        self.shareable_bytes = held[0]  # a token's, in the layers that keep the whole prompt

    def of_sequence(self, tokens: int) -> Load:
        """The load of one sequence of this length."""
        return self.of_batch([0], tokens)[0]

    def of_batch(self, starts: Sequence[int], now: int) -> tuple[Load, Load, float]:
        """The load of sequences that are `now - start` tokens long, with `starts` in order.

        Also returns what each pass adds to it, and for how many passes that holds.
        """
        held, read, flops = len(starts) * self._state_bytes, 2 * len(starts) * self._state_bytes, 0
        more_held = more_read = more_flops = 0
        passes = float("inf")
        for span, held_bytes, read_bytes, token_flops in self._spans:
            full = bisect_right(starts, now - span) if span else 0
            growing = len(starts) - full
            tokens = full * span + growing * now - sum(starts[full:])
            held, more_held = held + tokens * held_bytes, more_held + growing * held_bytes
            read, more_read = read + tokens * read_bytes, more_read + growing * read_bytes
            flops, more_flops = flops + tokens * token_flops, more_flops + growing * token_flops
            if span and growing:
                passes = min(passes, starts[full] + span - now)
        return Load(held, read, flops), Load(more_held, more_read, more_flops), passes
