"""A few replicas of the generator that stand for all, so that the trainer's ranks still fold."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from schedules.documents import Ints
from schedules.ops import Op, Passes, Transfer

Hand = tuple[int, ...]  # the lengths of one replica's responses


def classes_of(hands: Sequence[Hand], most: int) -> tuple[list[Hand], Ints]:
    """Chooses at most `most` hands, and the one that each replica is given in place of its own.

    The hand with the longest response and the one with the most tokens are always kept, as either
    may end last. The rest are ranked, and each band is given the hand nearest to its mean.
    """
    kept = list(dict.fromkeys(hands))
    if len(kept) <= most:
        return kept, np.array([kept.index(hand) for hand in hands])
    longest = np.array([max(hand, default=0) for hand in hands])
    tokens = np.array([sum(hand) for hand in hands])
    slowest = list({int(np.lexsort(keys)[-1]) for keys in ((tokens, longest), (longest, tokens))})
    traits = np.column_stack([longest / longest.mean(), tokens / tokens.mean()])
    order = traits.sum(axis=1).argsort(kind="stable")[::-1]
    bands = np.array_split(order[~np.isin(order, slowest)], most - len(slowest))
    typical = [band[abs(traits[band] - traits[band].mean(0)).sum(1).argmin()] for band in bands]
    sizes = [1] * len(slowest) + [len(band) for band in bands]
    return [hands[n] for n in slowest + typical], np.repeat(np.arange(most), sizes)


def one_of(steps: int, op: Op) -> Op:
    """One step's part of an op that writes the responses of several steps together."""
    if isinstance(op, Transfer):
        return replace(op, size_bytes=op.size_bytes / steps, times=max(round(op.times / steps), 1))
    assert isinstance(op, Passes)
    return replace(
        op,
        repeats=tuple((each, times / steps) for each, times in op.repeats),
        passes=round(op.passes / steps),
        tokens=op.tokens / steps,
    )
