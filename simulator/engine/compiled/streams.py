"""The core of the compiled replay: ops wait for their stream, transfers for their peers."""

from simulator.engine.compiled.blocks import (
    enter_block,
    launched_ns,
    leave_block,
    load_work,
    run_ahead,
)
from simulator.engine.compiled.clock import at, drop_first, set_rate, take_due
from simulator.engine.compiled.jit import inlined, prefetch
from simulator.engine.compiled.sharing import begin_flow, change_link_state, end_flow, settle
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
    START,
    TIMEOUT,
    State,
)
from simulator.engine.compiled.transfers import (
    advance,
    arrive,
    endpoint_of,
    op_of,
    start,
    update_speed,
)
from simulator.engine.lower import BLOCK, TRANSFER
from simulator.engine.record import NEVER


def run_events(s: State, budget: int) -> int:
    """Runs about this many events, or up to the clock's `until_ns`. Returns why it stopped."""
    clock = s.clock[0]
    if clock.next_link_state != NONE:
        _enter_period(s)
    while budget > 0 and min(clock.spare, len(s.intervals) - clock.logged) >= clock.margin:
        budget -= 1
        if clock.due != NONE:
            time_ns, kind, a, b = take_due(s)
            if not _handle(s, time_ns, kind, a, b):
                return OVERLAPPED
        elif clock.instants and s.instants[0].key == clock.now_ns:
            clock.due = s.instants[0].item
            clock.last_due = s.events[clock.due].last
            drop_first(s.instants, clock.instants)
            clock.instants -= 1
            prefetch(s.events[s.instants[0].item])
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
        update_speed(s, number)
        if was_alive and not rank.speed and s.frames[2 * number].left:
            rank.died_ns = clock.now_ns
            at(s, clock.now_ns + clock.timeout_ns, TIMEOUT, NONE, NONE, False)


@inlined
def _handle(s: State, time_ns: int, kind: int, a: int, b: int) -> bool:
    """Runs an event. Returns False if it posts a transfer on a channel that is running one."""
    if kind == COMPUTED and s.ranks[a].end_ns == time_ns:  # or else it has been retimed
        rank = s.ranks[a]
        kind, a, b = FINISH, rank.frame, rank.index
        rank.frame, rank.end_ns = NONE, NEVER
    if kind in (BEGIN, FINISH) and s.frames[a].ahead:
        return _go_on_ahead(s, time_ns, a, b)
    if kind == POST:
        return _post(s, a, b)
    if kind == FINISH:
        _finish(s, a, b)
    elif kind == BEGIN:
        first = s.code[s.frames[a].code - 1]
        for place in range(first.first_dependent, first.stop_dependent):
            _release(s, a, s.dependents[place])
    elif kind == START:
        start(s, a)
    elif kind == ADVANCE:
        advance(s, time_ns, a)
    elif kind == BEGIN_FLOW:
        begin_flow(s, a)
    elif kind == END_FLOW:
        end_flow(s, a)
    elif kind == TIMEOUT:
        s.clock[0].expired = True
    return True


@inlined
def _go_on_ahead(s: State, time_ns: int, frame: int, ended: int) -> bool:
    """Run ahead in a block, from its start or from the end of its transfer `ended`."""
    run = s.frames[frame]
    if ended != NONE:
        s.ops[run.first_op + ended].end_ns = time_ns - run.origin_ns
        run.end_ns = max(run.end_ns, time_ns)
    index = run_ahead(s, frame, ended + 1)
    if index == run.size:
        run.left = 0
        leave_block(s, frame, run.end_ns)
        return True
    return arrive(s, run.origin_ns + s.ops[run.first_op + index].posted_ns, frame, index)


@inlined
def _release(s: State, frame: int, index: int) -> None:
    """Has an op whose needs have ended posted, once the host has launched it."""
    code = s.code[s.frames[frame].code + index]
    prefetch(op_of(s, s.frames[frame], index))
    if code.kind == TRANSFER:
        prefetch(s.channels[s.endpoints[endpoint_of(s, frame, code)].channel])
    at(s, max(s.clock[0].now_ns, launched_ns(s, frame, code)), POST, frame, index, False)


@inlined
def _post(s: State, frame: int, index: int) -> bool:
    run, rank, now_ns = s.frames[frame], s.ranks[frame >> 1], s.clock[0].now_ns
    code, op = s.code[run.code + index], op_of(s, run, index)
    op.posted_ns = now_ns - run.origin_ns
    if code.kind == TRANSFER:
        return arrive(s, now_ns, frame, index)
    op.start_ns = op.posted_ns
    if code.kind == BLOCK:
        enter_block(s, frame + 1, index, code)
    else:
        rank.frame, rank.index = frame, index
        load_work(rank, code, now_ns)
        set_rate(s, rank, rank.speed, COMPUTED, frame >> 1)
    return True


@inlined
def _finish(s: State, frame: int, index: int) -> None:
    clock, run, rank = s.clock[0], s.frames[frame], s.ranks[frame >> 1]
    code, is_in_block = s.code[run.code + index], frame & 1
    op_of(s, run, index).end_ns = clock.now_ns - run.origin_ns
    if not is_in_block:
        clock.ended += 1
        rank.collectives_done += code.beside
    if code.next_step:
        rank.step = code.next_step
        update_speed(s, frame >> 1)
    for place in range(code.first_dependent, code.stop_dependent):
        freed = run.first_op + run.stride * s.dependents[place]
        s.waiting[freed] -= 1
        if not s.waiting[freed]:
            _release(s, frame, s.dependents[place])
    run.left -= 1
    if not run.left and is_in_block:
        leave_block(s, frame, clock.now_ns)
    elif not run.left:
        clock.running -= 1
