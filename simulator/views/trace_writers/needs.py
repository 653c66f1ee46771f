"""What each op of a trace waits for, so that the trace can be replayed on another network."""

from collections.abc import Iterable

import numpy as np

from schedules.ops import Transfer
from simulator.engine.lower import Lowered
from simulator.outcome.timeline import Expansion

Latest = dict[str, int]  # an entry for each stream


def stated_arguments(expansion: Expansion, written: set[int]) -> dict[int, str]:
    """The JSON of each written entry's number, its needs, and its time with nothing beside it.

    An op that is not written, such as one that only frees memory, passes its own needs on.
    """
    stated: dict[int, str] = {}
    entries = iter(range(len(expansion.outer)))

    def walk(part: Lowered, before: Latest) -> Latest:
        done: list[Latest] = []
        times_us = np.round(part.duration_ns / 1000, 3).tolist()
        for (op, *_), needs, block, time_us in zip(
            part.instructions, part.need_lists(), part.block.tolist(), times_us
        ):
            after = _latest(done[need] for need in needs) if needs else before
            if block >= 0:
                after = walk(part.blocks[block], after)
            elif (entry := next(entries)) in written:
                others = sorted(need for stream, need in after.items() if stream != op.stream)
                alone_us = round(op.delay_s * 1e6, 3) if isinstance(op, Transfer) else time_us
                stated[entry] = f', "op": {entry}, "after": {others}, "alone_us": {alone_us}'
                after = {op.stream: entry}
            done.append(after)
        return _latest([before, *done])

    walk(expansion.program, {})
    return stated


def _latest(tables: Iterable[Latest]) -> Latest:
    found: Latest = {}
    for table in tables:
        for stream, entry in table.items():
            found[stream] = max(entry, found.get(stream, entry))
    return found
