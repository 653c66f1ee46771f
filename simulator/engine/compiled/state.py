"""The state of a compiled replay: arrays of records, which refer to each other by index.

The compiled code allocates nothing. It returns to Python when an array is nearly full, and often
enough for progress and Ctrl-C, and then goes on from the same arrays.
"""

from typing import Any, NamedTuple

import numpy as np

Records = Any  # a structured array; compiled code reads a record's fields as attributes
NONE = -1
FAR_NS = 2**62 - 1  # past the clock's limit; times stop here, so that a sum of two fits 64 bits

# Why the compiled code returns.
PAUSED, REACHED, IDLE, EXPIRED, OVERLAPPED = range(5)
# The kinds of event.
BEGIN, POST, COMPUTED, FINISH, START, ADVANCE, BEGIN_FLOW, END_FLOW, TIMEOUT = range(9)


def _record(longs: str = "", floats: str = "", ints: str = "", wrapping: str = "") -> np.dtype[Any]:
    kinds = (longs, "i8"), (floats, "f8"), (wrapping, "u8"), (ints, "i4")
    return np.dtype([(name, kind) for names, kind in kinds for name in names.split()], align=True)


# Work is what `clock.set_rate` drains. The amount `left` has its lowest 64 bits in `left_low`.
_WORK = "rate since_ns end_ns"

DTYPES = {
    "clock": _record(
        "now_ns until_ns timeout_ns due free spare margin instants running ended logged changed"
        " link_state next_link_state link_states steady expired visit last_due",
        "fixed_up_to",
    ),
    "events": _record("time_ns", ints="next last kind a b"),
    "instants": _record("key item"),
    "recent": _record("time_ns event"),
    "code": _record(
        "duration_ns host_ns",
        ints="kind borrows beside collectives anchor target terms next_step"
        " first_need needs first_dependent stop_dependent",
    ),
    "needs": np.dtype("i4"),
    "dependents": np.dtype("i4"),
    "blocks": _record("code size first_time rows anchor host_ns in_order"),
    "frames": _record("first_op origin_ns end_ns", ints="code stride size left ahead borrower"),
    "ops": _record("posted_ns start_ns end_ns row_or_sms"),
    "waiting": np.dtype("i4"),
    "ranks": _record(
        f"{_WORK} speed host_ns died_ns",
        "left",
        "frame index outer step sms collectives_done first_endpoint stop_endpoint",
        "left_low",
    ),
    "health": np.dtype("f8"),
    "endpoints": _record(ints="key channel sms"),
    "channels": _record(
        "start_ns", ints="first_member size arrived borrows terms first_plan stop_plan plan phase"
    ),
    "members": _record(ints="frame index endpoint"),
    "plans": _record("delay_ns", ints="key sms axis first_phase stop_phase"),
    "phases": _record("latency_ns passes flow_set", "work limit", wrapping="work_low"),
    "flows": _record(
        f"{_WORK} stalled_ns visit",
        "left limit ceiling level",
        "channel axis active changed rising tight stopped_by",
        "left_low",
    ),
    "routes": _record("first_load stop_load detour_ns", "alone"),
    "loads": _record("demand", "flows", "link flow_set place"),
    "links": _record("demand visit", "capacity left", "first_user users"),
    "users": np.dtype("i4"),
    "tight": np.dtype("i4"),
    "changed": np.dtype("i4"),
    "rivals": np.dtype("i4"),
    "levels": _record("item", "key"),
    "intervals": _record("start_ns end_ns", "flow_bytes", "flow_set link_state axis"),
    "block_times": np.dtype("i8"),
    "known_rows": np.dtype("i4"),
}


class State(NamedTuple):
    """`first_x` and `stop_x` in a record give a range of the array of x."""

    # The agenda.
    clock: Records  # one record, with the time and the lengths of what grows
    events: Records  # linked lists: one for each instant, those that are due, and the free ones
    instants: Records  # a heap of times, each with its first event
    recent: Records  # a hash table of some of those, so that equal times share an entry
    # The programs.
    code: Records  # the instructions of every program and block
    needs: Records
    dependents: Records
    blocks: Records
    frames: Records  # 2r is rank r's run of its program, and 2r + 1 its run of its latest block
    # Each frame has an entry for each instruction. Ranks reach one at about the same time, so their
    # entries for it lie together, and those of one frame lie `stride` apart, which is 1 in a block.
    ops: Records
    waiting: Records  # for each of those, the needs that have not ended
    ranks: Records  # with the work of the compute that is running
    health: Records  # by rank and step: the speed under this period's faults and jitter
    # The transfers. A channel runs one at a time.
    endpoints: Records  # for each rank, in order of key
    channels: Records
    members: Records  # for each channel, who has posted
    plans: Records  # for each channel, in order of their terms
    phases: Records
    # The links.
    flows: Records  # by flow set, with the work of the phase that it is moving
    routes: Records  # by link state and flow set
    loads: Records  # of the routes, on links that rivals could fill
    links: Records  # those links, once for each link state
    users: Records  # for each link, the loads that are on it now, in order of flow set
    tight: Records  # for each route in use, its loads on tight links; each load knows its `place`
    changed: Records  # the flow sets whose rates must be worked out again
    rivals: Records  # the flow sets that are being worked out together
    levels: Records  # their heap
    # The record.
    intervals: Records
    block_times: Records  # for each block, its distinct rows
    known_rows: Records  # a hash table of those


def zeros(name: str, size: int) -> Records:
    """One of the arrays of a state, filled with zeros."""
    return np.zeros(size, DTYPES[name])


def filled(name: str, **columns: Any) -> Records:
    """One of the arrays of a state, as long as the first of these columns. The rest are zeros."""
    records = zeros(name, len(next(iter(columns.values()))))
    for field, values in columns.items():
        records[field] = values
    return records


def empty_state() -> State:
    """A state with no ranks, which has the types that the code is compiled for."""
    state = State(**{name: zeros(name, 1) for name in State._fields})
    return state._replace(health=np.zeros((1, 1)))
