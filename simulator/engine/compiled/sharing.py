"""Transfers in flight, and the share of the links that each gets.

A link is *tight* while several flow sets are on it, and would fill it if each moved as fast as it
can alone. No other link can set a rate, so rates are worked out again only for the flow sets that
a start or an end reaches through tight links. Rates rise together, so nothing changes below
the lowest level at which a start can fill a link, or an end has relieved one. A flow set that stops
by that level keeps its rate, unless the link that stopped it was relieved, and reaches no others.
"""

from math import inf

from simulator.engine import rates
from simulator.engine.compiled.clock import (
    at,
    catch_up,
    drop_first,
    duration_ns,
    later,
    push,
    set_rate,
)
from simulator.engine.compiled.jit import inlined, prefetch
from simulator.engine.compiled.state import (
    ADVANCE,
    BEGIN_FLOW,
    END_FLOW,
    NONE,
    TIMEOUT,
    Records,
    State,
)
from simulator.engine.record import NEVER
from simulator.engine.system import WORK_PER_BYTE

_FULL = 2**30  # a link's capacity, in the units of demand; whole numbers add up without drift

_whole_rate = inlined(rates.whole_rate)


@inlined
def is_certain(s: State, phase: Records) -> bool:
    """Whether no rival and no fault can change how long a phase takes."""
    clock, route = s.clock[0], _route(s, phase.flow_set)
    links_stay = clock.link_states == 1 or clock.steady
    return bool(links_stay and route.first_load == route.stop_load and route.alone > 0)


@inlined
def _begin_ns(s: State, phase: Records, start_ns: int) -> int:
    """Returns when a phase has paid its latency, on the routes that are open at its start."""
    return later(start_ns, phase.latency_ns + phase.passes * _route(s, phase.flow_set).detour_ns)


@inlined
def run_alone(s: State, phase: Records, axis: int, start_ns: int) -> int:
    """Logs a phase that is certain, and returns its end."""
    rate = _whole_rate(min(phase.limit, _route(s, phase.flow_set).alone))
    begin_ns = _begin_ns(s, phase, start_ns)
    end_ns = later(begin_ns, duration_ns(phase.work, phase.work_low, rate))
    s.flows[phase.flow_set].axis = axis
    _log(s, phase.flow_set, begin_ns, end_ns, phase.work)
    return end_ns


@inlined
def start_phase(s: State, phase: Records, axis: int, start_ns: int) -> None:
    """Pays the latency and moves the bytes. Then the channel advances."""
    flow, begin_ns = s.flows[phase.flow_set], _begin_ns(s, phase, start_ns)
    flow.left, flow.left_low, flow.limit, flow.axis = phase.work, phase.work_low, phase.limit, axis
    flow.rate, flow.since_ns, flow.end_ns, flow.stalled_ns = 0, begin_ns, NEVER, NEVER
    route = _route(s, phase.flow_set)
    for number in range(route.first_load, route.stop_load):
        prefetch(s.loads[number])
    at(s, begin_ns, BEGIN_FLOW, phase.flow_set, NONE, False)


@inlined
def begin_flow(s: State, flow_set: int) -> None:
    """Puts a flow set on its links."""
    flow, route = s.flows[flow_set], _route(s, flow_set)
    for number in range(route.first_load, route.stop_load):
        prefetch(s.links[s.loads[number].link])
    flow.active, flow.tight, flow.ceiling = True, 0, min(flow.limit, route.alone)
    for number in range(route.first_load, route.stop_load):
        load = s.loads[number]
        link, load.place = s.links[load.link], NONE
        load.demand = int(load.flows * flow.ceiling / link.capacity * _FULL) + 1
        link.demand += load.demand
        place = link.first_user + link.users
        while place > link.first_user and s.users[place - 1] > number:
            s.users[place] = s.users[place - 1]
            place -= 1
        s.users[place] = number
        link.users += 1
        if _is_tight(link):
            _may_change_from(s, link.capacity / _list_as_tight(s, link))
    _mark_changed(s, flow_set)


@inlined
def end_flow(s: State, flow_set: int) -> None:
    """Takes a flow set off its links, unless it has been retimed since this was due."""
    flow, route, now_ns = s.flows[flow_set], _route(s, flow_set), s.clock[0].now_ns
    if flow.end_ns != now_ns:
        return
    flow.active, flow.end_ns = False, NEVER
    _log(s, flow_set, flow.since_ns, now_ns, flow.left)
    for number in range(route.first_load, route.stop_load):
        link = s.links[s.loads[number].link]
        was_tight, kept = _is_tight(link), int(link.first_user)
        for place in range(link.first_user, link.first_user + link.users):
            user = s.users[place]
            if user != number:
                s.users[kept] = user
                kept += 1
                rival = s.flows[s.loads[user].flow_set]
                if was_tight and rival.stopped_by == s.loads[number].link:
                    _may_change_from(s, rival.level)
                    _mark_changed(s, s.loads[user].flow_set)
        link.users -= 1
        link.demand -= s.loads[number].demand
        if was_tight and not _is_tight(link):
            _unlist_as_tight(s, link)
    at(s, now_ns, ADVANCE, flow.channel, NONE, False)


@inlined
def change_link_state(s: State, link_state: int) -> None:
    """Moves the flow sets in flight to their routes in another state of the links."""
    for flow_set in range(len(s.flows)):
        if s.flows[flow_set].active:
            _log_so_far(s, flow_set)
            route = _route(s, flow_set)
            for number in range(route.first_load, route.stop_load):
                link = s.links[s.loads[number].link]
                link.users = link.demand = 0
    s.clock[0].link_state = link_state
    for flow_set in range(len(s.flows)):
        if s.flows[flow_set].active:
            begin_flow(s, flow_set)


@inlined
def settle(s: State) -> int:
    """Gives new rates to the flow sets that have changed and to their rivals. Returns how many."""
    clock, settled = s.clock[0], 0
    clock.visit += 1
    for place in range(clock.changed):
        flow = s.flows[s.changed[place]]
        flow.changed = False
        if flow.active and flow.visit != clock.visit:
            rivals, levels = _gather(s, s.changed[place])
            _fill(s, rivals, levels)
            settled += rivals
    clock.changed, clock.fixed_up_to = 0, rates.UNLIMITED
    return settled


@inlined
def _gather(s: State, first: int) -> tuple[int, int]:
    """Finds the flow sets that tight links join to this one, and heaps their levels.

    Returns the numbers of both. A level is a link's, or under ~flow_set that flow set's ceiling.
    """
    visit, fixed_up_to = s.clock[0].visit, s.clock[0].fixed_up_to
    s.rivals[0], s.flows[first].visit = first, visit
    done, found, levels = 0, 1, 0
    while done < found:
        flow_set = s.rivals[done]
        done += 1
        flow, route = s.flows[flow_set], _route(s, flow_set)
        flow.rising = True
        push(s.levels, levels, flow.ceiling, -1 - flow_set)
        levels += 1
        for entry in range(route.first_load, route.first_load + flow.tight):
            number = s.tight[entry]
            link = s.links[s.loads[number].link]
            if link.visit == visit:
                continue
            link.visit, link.left, flows, lowest = visit, link.capacity, 0.0, inf
            for place in range(link.first_user, link.first_user + link.users):
                load = s.loads[s.users[place]]
                rival = s.flows[load.flow_set]
                flows, lowest = flows + load.flows, min(lowest, rival.level)
                if rival.level > fixed_up_to and rival.visit != visit:
                    s.rivals[found], rival.visit = load.flow_set, visit
                    found += 1
            while lowest <= fixed_up_to:
                lowest = _take_share(s, link, lowest)
            push(s.levels, levels, link.capacity / flows, int(s.loads[number].link))
            levels += 1
    return found, levels


@inlined
def _take_share(s: State, link: Records, level: float) -> float:
    """Takes from a link what its users at this level use, and returns their next level up."""
    above = inf
    for place in range(link.first_user, link.first_user + link.users):
        load = s.loads[s.users[place]]
        own = s.flows[load.flow_set].level
        if own == level:
            link.left -= level * load.flows
        elif own > level:
            above = min(above, own)
    return above


@inlined
def _fill(s: State, rising: int, levels: int) -> None:
    """Progressive filling, with the arithmetic of `replay.fairness.max_min` in the same order."""
    while rising:
        level, item = s.levels[0].key, s.levels[0].item
        drop_first(s.levels, levels)
        levels -= 1
        if item < 0:
            rising -= _stop_at(s, -1 - item, level, NONE)
            continue
        link, flows = s.links[item], 0.0
        for place in range(link.first_user, link.first_user + link.users):
            load = s.loads[s.users[place]]
            if s.flows[load.flow_set].rising:
                flows += load.flows
        if flows and link.left / flows > level:
            push(s.levels, levels, link.left / flows, item)
            levels += 1
        elif flows:
            for place in range(link.first_user, link.first_user + link.users):
                rising -= _stop_at(s, int(s.loads[s.users[place]].flow_set), level, item)


@inlined
def _stop_at(s: State, flow_set: int, level: float, link: int) -> bool:
    """Gives a flow set this rate if it has none yet, and says whether it did."""
    clock, flow, route = s.clock[0], s.flows[flow_set], _route(s, flow_set)
    if not flow.rising:
        return False
    flow.rising, flow.level, flow.stopped_by = False, level, link
    for entry in range(route.first_load, route.first_load + flow.tight):
        load = s.loads[s.tight[entry]]
        s.links[load.link].left -= level * load.flows
    rate = _whole_rate(level)
    if rate != flow.rate:
        _log_so_far(s, flow_set)
        set_rate(s, flow, rate, END_FLOW, flow_set)
    if rate:
        flow.stalled_ns = NEVER
    elif flow.stalled_ns == NEVER:
        flow.stalled_ns = clock.now_ns
        at(s, clock.now_ns + clock.timeout_ns, TIMEOUT, NONE, NONE, False)
    return True


@inlined
def _route(s: State, flow_set: int) -> Records:
    return s.routes[s.clock[0].link_state * len(s.flows) + flow_set]


@inlined
def _is_tight(link: Records) -> bool:
    return bool(link.users > 1 and link.demand >= _FULL)


@inlined
def _list_as_tight(s: State, link: Records) -> float:
    """A ring may cross hundreds of links, of which few are tight, so each flow set lists those.

    Returns the number of flows on the link.
    """
    flows = 0.0
    for user in range(link.first_user, link.first_user + link.users):
        load = s.loads[s.users[user]]
        flows += load.flows
        if load.place == NONE:
            flow = s.flows[load.flow_set]
            load.place = _route(s, load.flow_set).first_load + flow.tight
            s.tight[load.place] = s.users[user]
            flow.tight += 1
    return flows


@inlined
def _unlist_as_tight(s: State, link: Records) -> None:
    for user in range(link.first_user, link.first_user + link.users):
        load = s.loads[s.users[user]]
        flow = s.flows[load.flow_set]
        flow.tight -= 1
        last = s.tight[_route(s, load.flow_set).first_load + flow.tight]
        s.tight[load.place], s.loads[last].place = last, load.place
        load.place = NONE


@inlined
def _may_change_from(s: State, level: float) -> None:
    s.clock[0].fixed_up_to = min(s.clock[0].fixed_up_to, level)


@inlined
def _mark_changed(s: State, flow_set: int) -> None:
    s.flows[flow_set].level = inf
    if not s.flows[flow_set].changed:
        s.flows[flow_set].changed = True
        s.changed[s.clock[0].changed] = flow_set
        s.clock[0].changed += 1


@inlined
def _log_so_far(s: State, flow_set: int) -> None:
    flow, now_ns = s.flows[flow_set], s.clock[0].now_ns
    _log(s, flow_set, flow.since_ns, now_ns, float(flow.rate) * (now_ns - flow.since_ns))
    catch_up(flow, now_ns)


@inlined
def _log(s: State, flow_set: int, start_ns: int, end_ns: int, work: float) -> None:
    if work > 0:
        clock = s.clock[0]
        entry = s.intervals[clock.logged]
        clock.logged += 1
        entry.flow_set, entry.axis = flow_set, s.flows[flow_set].axis
        entry.link_state, entry.start_ns, entry.end_ns = clock.link_state, start_ns, end_ns
        entry.flow_bytes = work / WORK_PER_BYTE
