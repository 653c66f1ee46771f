"""What each op of a trace waits for, so that the trace can be replayed on another network."""

from collections.abc import Sequence
from functools import cache

from schedules.ops import Op, Transfer
from simulator.cost.model import CostModel
from simulator.engine.host import NO_SYNC
from simulator.engine.lower import Lowered
from simulator.outcome.timeline import Expansion

Latest = dict[str, int]  # an entry for each stream


def stated_arguments(expansion: Expansion, written: set[int], costs: CostModel) -> dict[int, str]:
    """The JSON of each written entry's number, needs, time alone, and time on the host.

    An op that is not written, such as one that only frees memory, passes its needs and its time on
    the host to the next. `sync_after` lists the ops for which the host waits before a launch.
    """
    stated: dict[int, str] = {}
    entries = iter(range(len(expansion.outer)))
    host_us, synced = 0.0, list[Latest]()

    @cache
    def rows_of(part: Lowered) -> list[tuple[Op, list[int], int, float, float]]:
        """Each instruction's op, needs, block, and microseconds alone and on the host."""
        rows = []
        for index, needs in enumerate(part.need_lists()):
            op, block = part.instructions[index].op, int(part.block[index])
            alone_us = (
                op.delay_s * 1e6 if isinstance(op, Transfer) else part.duration_ns[index] / 1e3
            )
            launch_us = costs.launch_s(op) * 1e6 if part.launches and block < 0 else 0.0
            rows.append((op, needs, block, float(round(alone_us, 3)), launch_us))
        return rows

    def walk(part: Lowered, before: Latest) -> Latest:
        nonlocal host_us
        done: list[Latest] = []
        for index, (op, needs, block, alone_us, launch_us) in enumerate(rows_of(part)):
            after = _latest([done[need] for need in needs]) if needs else before
            if block >= 0:
                if part.sync_ns is not None and part.sync_ns[index] != NO_SYNC:
                    host_us = float(part.sync_ns[index]) / 1000
                    synced.append(after)
                done.append(walk(part.blocks[block], after))
                continue
            host_us += launch_us
            if (entry := next(entries)) in written:
                others = sorted(need for stream, need in after.items() if stream != op.stream)
                text = f', "op": {entry}, "after": {others}, "alone_us": {alone_us}'
                if host_us:
                    text += f', "host_us": {round(host_us, 3)}'
                if synced and part.launches:
                    text += f', "sync_after": {sorted(_latest(synced).values())}'
                    synced.clear()
                stated[entry], host_us = text, 0
                after = {op.stream: entry}
            if op.syncs_host and part.launches:
                synced.append(after)
            done.append(after)
        return _latest([before, *done])

    walk(expansion.program, {})
    return stated


def _latest(tables: Sequence[Latest]) -> Latest:
    if len(tables) == 1:
        return tables[0]
    found: Latest = {}
    for table in tables:
        for stream, entry in table.items():
            if entry > found.get(stream, -1):
                found[stream] = entry
    return found
