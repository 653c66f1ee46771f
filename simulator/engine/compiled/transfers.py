"""A transfer waits for its members, borrows their SMs, and goes through its phases."""

from simulator.engine import rates
from simulator.engine.compiled.clock import at, later, set_rate
from simulator.engine.compiled.jit import inlined, prefetch
from simulator.engine.compiled.sharing import is_certain, run_alone, start_phase
from simulator.engine.compiled.state import ADVANCE, COMPUTED, FINISH, NONE, START, Records, State

gpu_speed = inlined(rates.gpu_speed)


@inlined
def op_of(s: State, run: Records, index: int) -> Records:
    """The times of one of a frame's instructions."""
    return s.ops[run.first_op + run.stride * index]


@inlined
def endpoint_of(s: State, frame: int, code: Records) -> int:
    """The rank's endpoint for a transfer."""
    rank = s.ranks[frame >> 1]
    return _find(s.endpoints, rank.first_endpoint, rank.stop_endpoint, code.target)


@inlined
def arrive(s: State, time_ns: int, frame: int, index: int) -> bool:
    """Posts a transfer at its channel. Returns False if that is still running another."""
    code = s.code[s.frames[frame].code + index]
    endpoint = endpoint_of(s, frame, code)
    number = s.endpoints[endpoint].channel
    channel = s.channels[number]
    if channel.arrived == channel.size:
        return False
    prefetch(s.plans[channel.first_plan])
    member = s.members[channel.first_member + channel.arrived]
    member.frame, member.index, member.endpoint = frame, index, endpoint
    channel.terms = max(channel.terms, code.terms)
    channel.start_ns = max(channel.start_ns, time_ns)
    channel.borrows |= code.borrows and not s.frames[frame].ahead
    channel.arrived += 1
    if channel.arrived == channel.size:
        channel.plan = _find(s.plans, channel.first_plan, channel.stop_plan, channel.terms)
        plan = s.plans[channel.plan]
        channel.phase = plan.first_phase
        prefetch(s.phases[plan.first_phase])
        for place in range(channel.first_member, channel.first_member + channel.size):
            run, index = s.frames[s.members[place].frame], s.members[place].index
            op = op_of(s, run, index)
            op.start_ns = channel.start_ns - run.origin_ns
            if run.ahead and s.code[run.code + index].borrows:
                op.row_or_sms, run.borrower = plan.sms, min(run.borrower, index)
        if channel.borrows:
            at(s, channel.start_ns, START, number, NONE, False)
        else:
            at(s, later(channel.start_ns, plan.delay_ns), ADVANCE, number, NONE, _is_steady(s))
    return True


@inlined
def start(s: State, number: int) -> None:
    """Starts a transfer that borrows SMs."""
    channel = s.channels[number]
    plan = s.plans[channel.plan]
    _borrow(s, channel, plan.sms)
    at(s, s.clock[0].now_ns + plan.delay_ns, ADVANCE, number, NONE, False)


@inlined
def advance(s: State, time_ns: int, number: int) -> None:
    """Starts the next phase of a channel's transfer, or ends the transfer."""
    channel = s.channels[number]
    plan = s.plans[channel.plan]
    if channel.phase < plan.stop_phase:
        phase = s.phases[channel.phase]
        channel.phase += 1
        if is_certain(s, phase):
            ahead = _is_steady(s) and not channel.borrows
            at(s, run_alone(s, phase, plan.axis, time_ns), ADVANCE, number, NONE, ahead)
        else:
            start_phase(s, phase, plan.axis, time_ns)
        return
    if channel.borrows:
        _borrow(s, channel, 0)
    channel.arrived = channel.terms = channel.borrows = 0
    for place in range(channel.first_member, channel.first_member + channel.size):
        member = s.members[place]
        prefetch(s.ranks[member.frame >> 1])
        prefetch(op_of(s, s.frames[member.frame], member.index))
        at(s, time_ns, FINISH, member.frame, member.index, s.frames[member.frame].ahead != 0)


@inlined
def _is_steady(s: State) -> bool:
    return bool(s.clock[0].steady)


@inlined
def _borrow(s: State, channel: Records, sms: int) -> None:
    for place in range(channel.first_member, channel.first_member + channel.size):
        member = s.members[place]
        run = s.frames[member.frame]
        if s.code[run.code + member.index].borrows and not run.ahead:
            s.endpoints[member.endpoint].sms = sms
            update_speed(s, member.frame >> 1)


@inlined
def update_speed(s: State, number: int) -> None:
    """Set a rank's speed after its health, or the SMs that its collectives hold, changed."""
    rank, borrowed_sms = s.ranks[number], 0
    for endpoint in range(rank.first_endpoint, rank.stop_endpoint):
        borrowed_sms = max(borrowed_sms, s.endpoints[endpoint].sms)
    rank.speed = gpu_speed(s.health[number, rank.step], borrowed_sms, rank.sms)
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
