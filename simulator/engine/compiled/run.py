"""One compiled replay of a system from start to end, through its changing conditions."""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from simulator.engine.compiled.loading import RunEvents
from simulator.engine.compiled.state import (
    BEGIN,
    DTYPES,
    EXPIRED,
    FAR_NS,
    OVERLAPPED,
    PAUSED,
    REACHED,
    Records,
    State,
    filled,
    zeros,
)
from simulator.engine.compiled.tables import Layout, initial_state
from simulator.engine.inputs import MAX_TIME_NS, Period, check_duration
from simulator.engine.lower import Lowered
from simulator.engine.record import NEVER, Abort, Flows, RankRecord, Record, Times
from simulator.engine.system import WORK_PER_BYTE, System

_EVENTS_AT_ONCE = 500_000  # between these, Python shows progress and hears Ctrl-C
_INTERVALS_AT_ONCE = 2**18
_TIMES = "posted_ns", "start_ns", "end_ns"


def replay(system: System, run_events: RunEvents, progress: Callable[[float], None]) -> Record:
    """Runs a system until it ends, aborts or deadlocks."""
    state, layout = initial_state(system)
    state, clock = _with_first_events(state), state.clock[0]
    periods, total = system.conditions.periods, int(state.frames["left"].sum())
    ends_ns = [*(period.start_ns for period in periods[1:]), FAR_NS]
    flows: list[Flows] = []
    logs = _empty_logs(2 * int(clock["margin"]) + _INTERVALS_AT_ONCE)
    abort, status = None, REACHED
    for period, link_state, end_ns in zip(periods, system.state_of, ends_ns):
        check_duration(period.start_ns)
        _set_health(state.health, system, period)
        clock["now_ns"], clock["until_ns"] = period.start_ns, min(end_ns, MAX_TIME_NS + 1)
        clock["next_link_state"], status = link_state, PAUSED
        # From a steady period on, nothing changes and nothing can abort.
        clock["steady"] = period is periods[-1] and not period.has_outage
        while status in (PAUSED, EXPIRED) and not abort:
            state = _with_room(state, flows, logs)
            status = run_events(state, _EVENTS_AT_ONCE)
            abort = _abort(state, system) if status == EXPIRED else None
            progress(int(clock["ended"]) / max(total, 1))
        assert status != OVERLAPPED, "a channel runs one transfer at a time"
        if status != REACHED:
            break
    if status == REACHED and clock["instants"]:
        check_duration(int(state.instants["key"][0]))
    flows.append(_flows(np.append(state.intervals[: clock["logged"]], _in_flight(state))))
    return Record(system, *_times(state, layout, system), flows, int(clock["now_ns"]), abort)


def _with_first_events(state: State) -> State:
    """Schedule each rank's start at its job's start. A sorted array is already a heap."""
    starts_ns = state.ranks["host_ns"]
    ranks = np.arange(len(starts_ns))
    order = starts_ns.argsort(kind="stable")
    state.clock["instants"] = len(ranks)
    return state._replace(
        events=filled("events", a=2 * ranks, time_ns=starts_ns, kind=BEGIN, next=-1, last=ranks),
        instants=filled("instants", key=starts_ns[order], item=order),
    )


def _empty_logs(size: int) -> Iterator[Records]:
    """Arrays for intervals. Fresh memory is slow, so in a long run a thread touches each first."""
    yield zeros("intervals", size)
    log = zeros("intervals", size)
    with ThreadPoolExecutor(1) as pool:
        while True:
            following = pool.submit(np.full, log.nbytes, 0, np.uint8)
            yield log
            log = following.result().view(DTYPES["intervals"])


def _with_room(state: State, flows: list[Flows], logs: Iterator[Records]) -> State:
    """Adds free events, and moves the intervals so far to `flows`, if either is running short."""
    clock = state.clock[0]
    margin, size = int(clock["margin"]), len(state.events)
    if clock["spare"] < 2 * margin:
        more = max(size, 3 * margin)
        free = filled("events", next=np.append(size + np.arange(1, more), clock["free"]))
        clock["free"], clock["spare"] = size, clock["spare"] + more
        instants = np.append(state.instants, zeros("instants", more))
        state = state._replace(events=np.append(state.events, free), instants=instants)
    if len(state.intervals) - clock["logged"] < 2 * margin:
        if clock["logged"]:
            flows.append(_flows(state.intervals[: clock["logged"]]))
        clock["logged"] = 0
        state = state._replace(intervals=next(logs))
    return state


def _set_health(health: Records, system: System, period: Period) -> None:
    gpus = [rank.gpu_index for rank in system.ranks]
    health[:] = np.array([period.gpu_speed.get(gpu, 1.0) for gpu in gpus])[:, None]
    if period.jitter is not None:
        health *= period.jitter[gpus, : health.shape[1]]


def _abort(state: State, system: System) -> Abort | None:
    """The abort, if a GPU died or a transfer that is still stalled began to a timeout ago."""
    now_ns = int(state.clock["now_ns"][0])
    began_ns = now_ns - system.conditions.timeout_ns
    if (state.ranks["died_ns"] == began_ns).any():
        return Abort(now_ns, began_ns, None)
    stalled = np.flatnonzero((state.flows["stalled_ns"] == began_ns) & (state.flows["active"] > 0))
    roles = [system.flow_set_channels[flow_set].role for flow_set in stalled]
    return Abort(now_ns, began_ns, min(roles)) if roles else None


def _in_flight(state: State) -> Records:
    """The last intervals of the transfers that an abort cuts short."""
    clock, flows = state.clock[0], state.flows
    work = flows["active"] * flows["rate"].astype(float) * (clock["now_ns"] - flows["since_ns"])
    moving = np.flatnonzero(work > 0)
    return filled(
        "intervals",
        flow_set=moving,
        link_state=clock["link_state"],
        axis=flows["axis"][moving],
        start_ns=flows["since_ns"][moving],
        end_ns=clock["now_ns"],
        flow_bytes=work[moving] / WORK_PER_BYTE,
    )


def _flows(intervals: Records) -> Flows:
    columns = {name: intervals[name] for name in Flows._fields[:-1]}
    return Flows(**columns, origins_ns=np.zeros(1, np.int64))


def _times(
    state: State, layout: Layout, system: System
) -> tuple[list[RankRecord], dict[Lowered, Times]]:
    """The ranks and times of a record, as views of the state's arrays."""
    frames, blocks = state.frames, state.blocks
    for number in np.flatnonzero(frames["left"][1::2]).tolist():  # blocks that were cut short
        program, run = frames[2 * number], frames[2 * number + 1]
        outer = state.ranks["outer"][number]
        block = blocks[state.code["target"][program["code"] + outer]]
        ops = state.ops[run["first_op"] :][: block["size"]]
        cut = np.concatenate([ops[name] for name in _TIMES])
        state.block_times[block["first_time"] + block["rows"] * len(cut) :][: len(cut)] = cut
        state.ops["row_or_sms"][program["first_op"] + program["stride"] * outer] = block["rows"]
        block["rows"] += 1
    times, ranks = {}, {}
    for lowered, first, rows in zip(layout.blocks, blocks["first_time"], blocks["rows"]):
        if rows:
            table = state.block_times[first:][: rows * 3 * len(lowered)].reshape(rows, 3, -1)
            times[lowered] = Times(*table.swapaxes(0, 1))
    left, died_ns = frames["left"][::2].tolist(), state.ranks["died_ns"].tolist()
    for lowered, numbers in layout.programs.items():
        shape = len(lowered), len(numbers)
        ops = state.ops[frames["first_op"][2 * numbers[0]] :][: shape[0] * shape[1]].reshape(shape)
        ops = ops.T
        times[lowered] = Times(*(ops[name] for name in _TIMES))
        for row, (n, block_rows) in enumerate(zip(numbers, ops["row_or_sms"])):
            death = None if died_ns[n] == NEVER else died_ns[n]
            ranks[n] = RankRecord(system.ranks[n], row, block_rows, not left[n], death)
    return [ranks[number] for number in range(len(ranks))], times
