"""The core of the compiled replay: ops wait for their stream, transfers for their peers."""

import numpy as np

from simulator.engine import rates
from simulator.engine.compiled.clock import at, drop_first, set_rate, take_due
from simulator.engine.compiled.jit import inlined
from simulator.engine.compiled.sharing import (
    begin_flow,
    change_link_state,
    end_flow,
    settle,
    start_phase,
)
from simulator.engine.compiled.state import (
    ADVANCE,
    BEGIN,
    BEGIN_FLOW,
    COMPUTED,
    END_FLOW,
    EXPIRED,
    FINISH,
    IDLE,
    NONE,
    OVERLAPPED,
    PAUSED,
    POST,
    REACHED,
    TIMEOUT,
    Records,
    State,
)
from simulator.engine.host import ENTRY, NO_SYNC
from simulator.engine.lower import BLOCK, TRANSFER
from simulator.engine.rates import FULL_SPEED
from simulator.engine.record import NEVER

_gpu_speed = inlined(rates.gpu_speed)
_STIR = np.uint64(0x9E3779B97F4A7C15)  # 2**64 over the golden ratio


def run_events(s: State, budget: int) -> int:
    """Runs about this many events, or up to the clock's `until_ns`. Returns why it stopped."""
    clock = s.clock[0]
    if clock.next_link_state != NONE:
        _enter_period(s)
    while budget > 0 and min(clock.spare, len(s.intervals) - clock.logged) >= clock.margin:
        budget -= 1
        if clock.due != NONE:
            kind, a, b = take_due(s)
            if not _handle(s, kind, a, b):
                return OVERLAPPED
        elif clock.instants and s.instants[0].key == clock.now_ns:
            clock.due = s.instants[0].item
            drop_first(s.instants, clock.instants)
            clock.instants -= 1
        elif clock.changed:
            budget -= settle(s)
        elif not clock.running:
            return IDLE
        elif clock.expired:
            clock.expired = False
            return EXPIRED
        elif clock.instants and s.instants[0].key < clock.until_ns:
            clock.now_ns = s.instants[0].key
        else:
            return REACHED
    return PAUSED


@inlined
def _enter_period(s: State) -> None:
    clock = s.clock[0]
    if clock.next_link_state != clock.link_state:
        change_link_state(s, clock.next_link_state)
    clock.next_link_state = NONE
    for number in range(len(s.ranks)):
        rank = s.ranks[number]
        was_alive = rank.speed > 0
        _update_speed(s, number)
        if was_alive and not rank.speed and s.frames[2 * number].left:
            rank.died_ns = clock.now_ns
            at(s, clock.now_ns + clock.timeout_ns, TIMEOUT, NONE, NONE)


@inlined
def _handle(s: State, kind: int, a: int, b: int) -> bool:
    """Runs an event. Returns False if it posts a transfer on a channel that is running one."""
    a, b = np.int64(a), np.int64(b)  # type: ignore[assignment]
    if kind == POST:
        return _post(s, a, b)
    if kind == COMPUTED:
        rank = s.ranks[a]
        if rank.end_ns != s.clock[0].now_ns:  # it has been retimed
            return True
        kind, a, b = FINISH, rank.frame, rank.index
        rank.frame, rank.end_ns = NONE, NEVER
    if kind == FINISH:
        _finish(s, a, b)
    elif kind == ADVANCE:
        _advance(s, s.channels[a])
    elif kind == BEGIN_FLOW:
        begin_flow(s, a)
    elif kind == END_FLOW:
        end_flow(s, a)
    elif kind == TIMEOUT:
        s.clock[0].expired = True
    else:
        _begin(s, a)
    return True


@inlined
def _begin(s: State, frame: int) -> None:
    """Releases the ops that need no others."""
    first = s.code[s.frames[frame].code - 1]
    for place in range(first.first_dependent, first.stop_dependent):
        _release(s, frame, s.dependents[place])


@inlined
def _release(s: State, frame: int, index: int) -> None:
    """Has an op posted once the host has launched it."""
    run, time_ns = s.frames[frame], s.clock[0].now_ns
    code = s.code[run.code + index]
    if code.anchor == ENTRY:
        time_ns = max(time_ns, s.ranks[frame >> 1].host_ns + code.host_ns)
    elif code.anchor >= 0:
        anchor_ns = run.origin_ns + s.ops[run.first_op + code.anchor].end_ns
        time_ns = max(time_ns, anchor_ns + code.host_ns)
    at(s, time_ns, POST, frame, index)


@inlined
def _post(s: State, frame: int, index: int) -> bool:
    run, rank, now_ns = s.frames[frame], s.ranks[frame >> 1], s.clock[0].now_ns
    code, op = s.code[run.code + index], s.ops[run.first_op + index]
    op.posted_ns = now_ns - run.origin_ns
    if code.kind == TRANSFER:
        return _arrive(s, frame, index, code)
    op.start_ns = op.posted_ns
    if code.kind == BLOCK:
        if code.host_ns != NO_SYNC:
            rank.host_ns = now_ns + code.host_ns
        rank.outer = index
        _enter_block(s, frame + 1, s.blocks[code.target])
        return True
    rank.frame, rank.index, rank.rate, rank.since_ns = frame, index, 0, now_ns
    rank.left = float(code.duration_ns) * FULL_SPEED
    rank.left_low = np.uint64(code.duration_ns) * np.uint64(FULL_SPEED)
    set_rate(s, rank, rank.speed, COMPUTED, frame >> 1)
    return True


@inlined
def _finish(s: State, frame: int, index: int) -> None:
    clock, run, number = s.clock[0], s.frames[frame], frame >> 1
    code = s.code[run.code + index]
    s.ops[run.first_op + index].end_ns = clock.now_ns - run.origin_ns
    clock.ended += 1
    if code.next_step:
        s.ranks[number].step = code.next_step
        _update_speed(s, number)
    for place in range(code.first_dependent, code.stop_dependent):
        op = s.ops[run.first_op + s.dependents[place]]
        op.waiting -= 1
        if not op.waiting:
            _release(s, frame, s.dependents[place])
    run.left -= 1
    if not run.left and frame & 1:
        _leave_block(s, frame)
    elif not run.left:
        clock.running -= 1


@inlined
def _enter_block(s: State, frame: int, block: Records) -> None:
    run = s.frames[frame]
    run.code, run.left, run.origin_ns = block.code, block.size, s.clock[0].now_ns
    for index in range(block.size):
        op = s.ops[run.first_op + index]
        op.posted_ns = op.start_ns = op.end_ns = NEVER
        op.waiting = s.code[block.code + index].needs
    at(s, run.origin_ns, BEGIN, frame, NONE)


@inlined
def _leave_block(s: State, frame: int) -> None:
    program, run, rank = s.frames[frame - 1], s.frames[frame], s.ranks[frame >> 1]
    block = s.blocks[s.code[program.code + rank.outer].target]
    if block.anchor >= 0:
        rank.host_ns = run.origin_ns + s.ops[run.first_op + block.anchor].end_ns
    rank.host_ns += block.host_ns
    s.ops[program.first_op + rank.outer].row = _row_of(s, block, run.first_op)
    at(s, s.clock[0].now_ns, FINISH, frame - 1, rank.outer)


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


@inlined
def _arrive(s: State, frame: int, index: int, code: Records) -> bool:
    rank = s.ranks[frame >> 1]
    endpoint = _find(s.endpoints, rank.first_endpoint, rank.stop_endpoint, code.target)
    number = s.endpoints[endpoint].channel
    channel = s.channels[number]
    if channel.arrived == channel.size:
        return False
    member = s.members[channel.first_member + channel.arrived]
    member.frame, member.index, member.endpoint = frame, index, endpoint
    channel.terms = max(channel.terms, code.terms)
    channel.arrived += 1
    if channel.arrived == channel.size:
        channel.plan = _find(s.plans, channel.first_plan, channel.stop_plan, channel.terms)
        plan, now_ns = s.plans[channel.plan], s.clock[0].now_ns
        channel.phase = plan.first_phase
        for place in range(channel.first_member, channel.first_member + channel.size):
            member = s.members[place]
            run = s.frames[member.frame]
            s.ops[run.first_op + member.index].start_ns = now_ns - run.origin_ns
            if plan.sms:
                _borrow(s, member, plan.sms)
        at(s, now_ns + plan.delay_ns, ADVANCE, number, NONE)
    return True


@inlined
def _advance(s: State, channel: Records) -> None:
    """Starts the next phase of the channel's transfer, or ends the transfer."""
    plan = s.plans[channel.plan]
    if channel.phase < plan.stop_phase:
        channel.phase += 1
        start_phase(s, s.phases[channel.phase - 1], plan.axis)
        return
    channel.arrived = channel.terms = 0
    for place in range(channel.first_member, channel.first_member + channel.size):
        member = s.members[place]
        if plan.sms:
            _borrow(s, member, 0)
        at(s, s.clock[0].now_ns, FINISH, member.frame, member.index)


@inlined
def _borrow(s: State, member: Records, sms: int) -> None:
    """Sets the SMs that a transfer holds. One on the main stream has no compute to slow."""
    if not s.code[s.frames[member.frame].code + member.index].on_main:
        s.endpoints[member.endpoint].sms = sms
        _update_speed(s, member.frame >> 1)


@inlined
def _update_speed(s: State, number: int) -> None:
    rank, borrowed_sms = s.ranks[number], 0
    for endpoint in range(rank.first_endpoint, rank.stop_endpoint):
        borrowed_sms = max(borrowed_sms, s.endpoints[endpoint].sms)
    rank.speed = _gpu_speed(s.health[number, rank.step], borrowed_sms, rank.sms)
    if rank.frame != NONE:
        set_rate(s, rank, rank.speed, COMPUTED, number)


@inlined
def _find(records: Records, first: int, stop: int, key: int) -> int:
    """The place of a key in a sorted range that has it."""
    size = stop - first
    while size > 1:
        half = size >> 1
        first += half * (records[first + half].key <= key)
        size -= half
    return first
