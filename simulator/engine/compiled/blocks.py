"""Entering and leaving blocks, and running one ahead of the clock.

An event for each op of each rank is slow. So a block runs *ahead* if no fault is still to come, no
collective outside it can borrow SMs, and its ops can be timed in the order of the list. They are
then timed in one loop, which stops only at a transfer, until the end of that is known.
"""

import numpy as np

from simulator.engine.compiled.clock import at, catch_up, duration_ns, later
from simulator.engine.compiled.jit import inlined
from simulator.engine.compiled.state import BEGIN, FINISH, NONE, Records, State
from simulator.engine.compiled.transfers import gpu_speed, op_of
from simulator.engine.host import ENTRY, NO_SYNC
from simulator.engine.lower import TRANSFER
from simulator.engine.rates import FULL_SPEED
from simulator.engine.record import NEVER

_STIR = np.uint64(0x9E3779B97F4A7C15)  # 2**64 over the golden ratio


@inlined
def enter_block(s: State, frame: int, outer: int, code: Records) -> None:
    """Starts the block that is instruction `outer` of a rank's program."""
    clock, run, rank = s.clock[0], s.frames[frame], s.ranks[frame >> 1]
    block, rank.outer = s.blocks[code.target], outer
    if code.host_ns != NO_SYNC:
        rank.host_ns = clock.now_ns + code.host_ns
    run.code, run.left, run.origin_ns = block.code, block.size, clock.now_ns
    is_busy = rank.collectives_done < code.collectives
    run.ahead = clock.steady != 0 and block.in_order != 0 and not is_busy
    run.size, run.end_ns, run.borrower = block.size, clock.now_ns, block.size
    for index in range(block.size):
        op = s.ops[run.first_op + index]
        op.posted_ns = op.start_ns = op.end_ns = NEVER
        op.row_or_sms = 0
        if not run.ahead:
            s.waiting[run.first_op + index] = s.code[block.code + index].needs
    at(s, clock.now_ns, BEGIN, frame, NONE, False)


@inlined
def leave_block(s: State, frame: int, end_ns: int) -> None:
    """Records a block whose last op ends at this time, and moves the host's clock through it."""
    program, run, rank = s.frames[frame - 1], s.frames[frame], s.ranks[frame >> 1]
    block = s.blocks[s.code[program.code + rank.outer].target]
    if block.anchor >= 0:
        rank.host_ns = run.origin_ns + s.ops[run.first_op + block.anchor].end_ns
    rank.host_ns = later(rank.host_ns, block.host_ns)
    op_of(s, program, rank.outer).row_or_sms = _row_of(s, block, run.first_op)
    at(s, end_ns, FINISH, frame - 1, rank.outer, False)


@inlined
def launched_ns(s: State, frame: int, code: Records) -> int:
    """When the host has launched an op."""
    if code.anchor == ENTRY:
        return later(s.ranks[frame >> 1].host_ns, code.host_ns)
    if code.anchor < 0:
        return 0
    run = s.frames[frame]
    return later(run.origin_ns + op_of(s, run, code.anchor).end_ns, code.host_ns)


@inlined
def load_work(rank: Records, code: Records, start_ns: int) -> None:
    """Makes a compute the rank's work."""
    rank.left, rank.rate, rank.since_ns = float(code.duration_ns) * FULL_SPEED, 0, start_ns
    rank.left_low = np.uint64(code.duration_ns) * np.uint64(FULL_SPEED)


@inlined
def run_ahead(s: State, frame: int, first: int) -> int:
    """Times the ops from `first` on, up to the posting of a transfer. Returns where it stopped."""
    run = s.frames[frame]
    origin_ns, first_op, is_full_speed = (
        run.origin_ns,
        run.first_op,
        s.ranks[frame >> 1].speed == FULL_SPEED,
    )
    for index in range(first, run.size):
        code, op = s.code[run.code + index], s.ops[first_op + index]
        posted_ns = max(launched_ns(s, frame, code) - origin_ns, 0)
        for place in range(code.first_need, code.first_need + code.needs):
            posted_ns = max(posted_ns, s.ops[first_op + s.needs[place]].end_ns)
        op.posted_ns = posted_ns
        if code.kind == TRANSFER:
            return index
        if is_full_speed and run.borrower > index:
            end_ns = later(origin_ns + posted_ns, code.duration_ns)
        else:
            end_ns = _computed_ns(s, frame, index, origin_ns + posted_ns)
        op.start_ns, op.end_ns = posted_ns, end_ns - origin_ns
        run.end_ns = max(run.end_ns, end_ns)
    return int(run.size)


@inlined
def _computed_ns(s: State, frame: int, index: int, start_ns: int) -> int:
    """The end of a compute, which the earlier transfers slow while they hold SMs."""
    run, rank = s.frames[frame], s.ranks[frame >> 1]
    load_work(rank, s.code[run.code + index], start_ns)
    first, run.borrower = run.borrower, run.size
    end_ns = later(start_ns, duration_ns(rank.left, rank.left_low, rank.speed))
    for other in range(first, index):
        op = s.ops[run.first_op + other]
        taken_ns, back_ns = max(run.origin_ns + op.start_ns, start_ns), run.origin_ns + op.end_ns
        if not op.row_or_sms or back_ns <= start_ns:
            continue
        run.borrower = min(run.borrower, other)
        slowed = gpu_speed(s.health[frame >> 1, rank.step], op.row_or_sms, rank.sms)
        for change_ns, before, after in (
            (taken_ns, rank.speed, slowed),
            (back_ns, slowed, rank.speed),
        ):
            if change_ns < end_ns:
                rank.rate = before
                catch_up(rank, change_ns)
                end_ns = later(change_ns, duration_ns(rank.left, rank.left_low, after))
    return end_ns


@inlined
def _row_of(s: State, block: Records, first_op: int) -> int:
    """Records the times of a block that has ended. Runs with equal times mostly share a row."""
    size, times, code = block.size, s.block_times, np.uint64(block.code)
    new = block.first_time + 3 * size * block.rows
    for index in range(size):
        op = s.ops[first_op + index]
        times[new + index], times[new + size + index] = op.posted_ns, op.start_ns
        times[new + 2 * size + index] = op.end_ns
        code = (code + np.uint64(op.posted_ns ^ (op.end_ns << 1))) * _STIR
    slot = np.int64(code >> np.uint64(32)) & (len(s.known_rows) - 1)
    row = s.known_rows[slot]
    if row < block.rows:
        old, differs = block.first_time + 3 * size * row, 0
        for index in range(3 * size):
            differs |= times[old + index] ^ times[new + index]
        if not differs:
            return int(row)
    s.known_rows[slot] = block.rows
    block.rows += 1
    return int(block.rows - 1)
