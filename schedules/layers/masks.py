"""The share of query-key pairs that attention's mask leaves, given a microbatch's documents."""

from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from schedules.layers.context import Context


def visible(ctx: Context, window: int) -> float:
    """The share for a whole sequence, which is also the mean context-parallel rank's."""
    if not ctx.documents:
        return float(_within(ctx.seq_len, window))
    lengths = np.array(ctx.documents, float)
    return float((lengths**2 * _within(lengths, window)).sum() / (lengths.sum() * ctx.seq_len))


def visible_by_step(ctx: Context, window: int) -> list[float]:
    """The share for this rank's queries and each rank's keys, in the order of a ring's steps.

    Zig-zag chunks give all ranks the same only where each sequence is one document.
    """
    cp, rank = ctx.mesh.cp, ctx.cp_rank
    if not ctx.documents or rank is None:
        return [visible(ctx, window)] * cp
    pairs = _pairs_by_rank(ctx.documents, ctx.seq_len, cp, window)[rank]
    shares: list[float] = (pairs / (ctx.micro * (ctx.seq_len / cp) ** 2)).tolist()
    return [shares[(rank - step) % cp] for step in range(cp)]


def _within(length: int | NDArray[np.float64], window: int) -> NDArray[np.float64]:
    """The share within one document."""
    reach = np.minimum(window or length, length) / length
    return np.asarray(reach - reach**2 / 2)


@lru_cache(maxsize=256)
def _pairs_by_rank(
    documents: tuple[int, ...], seq_len: int, cp: int, window: int
) -> NDArray[np.float64]:
    """Pairs of each rank's queries and each rank's keys. Rank r has chunks r and 2cp − 1 − r."""
    lengths = np.array(documents, float)
    starts = (lengths.cumsum() - lengths) % seq_len
    edges = np.linspace(0, seq_len, 2 * cp + 1)
    in_chunk = np.diff(np.clip(edges, starts[:, None], (starts + lengths)[:, None]))
    # A window is taken to thin all of a document's pairs alike.
    pairs = (in_chunk.T * 2 * _within(lengths, window)) @ in_chunk
    causal = np.tril(pairs, -1) + np.diag(np.diag(pairs) / 2)
    rows = causal[:cp] + causal[cp:][::-1]
    return np.asarray(rows[:, :cp] + rows[:, cp:][:, ::-1])
