"""Lays a system out as the arrays that a compiled replay starts from."""

from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import NamedTuple

import numpy as np

from schedules.ops import AXES, Op, Transfer
from simulator.engine.compiled.state import DTYPES, FAR_NS, NONE, Records, State, filled, zeros
from simulator.engine.host import ENTRY, NO_SYNC
from simulator.engine.lower import TRANSFER, Endpoint, Lowered
from simulator.engine.rates import FULL_SPEED, bottlenecks_of
from simulator.engine.record import NEVER
from simulator.engine.system import Channel, System, terms_of
from topologies.network import Ints

_NO_HOST = ENTRY - 1  # the anchor of an op that waits for no launch
_RECENT_TIMES = 1024


class Layout(NamedTuple):
    """Where a state keeps the times of each program and block."""

    programs: dict[Lowered, list[int]]  # the ranks that run each; their ops lie side by side
    blocks: list[Lowered]


def initial_state(system: System) -> tuple[State, Layout]:
    """The state before the first event, with an empty agenda that has no room yet."""
    programs: dict[Lowered, list[int]] = defaultdict(list)
    for number, rank in enumerate(system.ranks):
        programs[rank.lowered].append(number)
    runs = Counter[Lowered]()
    for program, ranks in programs.items():
        uses = np.bincount(program.block + 1)[1:] * len(ranks)
        runs.update(dict(zip(program.blocks, uses.tolist())))
    layout = Layout(programs, list(runs))
    parts = [*programs, *runs]
    transfers = {op for part in parts for op in part.ops if isinstance(op, Transfer)}
    terms = {op: terms_of(op) for op in transfers}
    in_order = {each: n for n, each in enumerate(sorted(set(terms.values())))}
    numbers: dict[Op, int] = {op: in_order[each] for op, each in terms.items()}
    keys = {end: n for n, end in enumerate({end for part in parts for end in part.endpoints})}
    arrays, first_code = _code(layout, numbers, keys)
    arrays |= _blocks(runs, first_code)
    with ThreadPoolExecutor(1) as pool:  # numpy fills the ranks' large tables without the GIL
        filling = pool.submit(_ranks, system, layout, arrays["code"], first_code)
        arrays |= _channels(system, numbers, keys) | _links(system) | filling.result()
    clock = filled(
        "clock",
        running=[np.count_nonzero(arrays["frames"]["left"])],
        timeout_ns=min(system.conditions.timeout_ns, FAR_NS),
        due=NONE,
        link_state=system.state_of[0],
        link_states=len(system.states),
    )
    # No event schedules more events than this, or logs more intervals.
    fan_out = arrays["code"]["stop_dependent"] - arrays["code"]["first_dependent"]
    clock["margin"] = 4 * len(system.ranks) + 2 * len(arrays["flows"]) + fan_out.max() + 4
    growing = {name: zeros(name, 0) for name in ("events", "instants", "intervals")}
    return State(clock=clock, recent=zeros("recent", _RECENT_TIMES), **growing, **arrays), layout


def _firsts(sizes: Ints | list[int]) -> Ints:
    """Where each of some ranges of these sizes begins, when they are laid end to end."""
    firsts: Ints = np.cumsum(sizes, dtype=np.int64) - np.asarray(sizes, np.int64)
    return firsts


def _code(
    layout: Layout, numbers: dict[Op, int], keys: dict[Endpoint, int]
) -> tuple[dict[str, Records], dict[Lowered, int]]:
    """Lay out the programs and blocks, each after an entry whose dependents are its first ops."""
    parts = [*layout.programs, *layout.blocks]
    block_numbers = {block: number for number, block in enumerate(layout.blocks)}
    sizes = [len(part) + 1 for part in parts]
    firsts = _firsts(sizes) + 1
    code = zeros("code", sum(sizes))
    is_op = np.ones(len(code), bool)
    is_op[firsts - 1] = False
    columns: dict[str, list[np.ndarray]] = defaultdict(list)
    for part in parts:
        assert part.on_main[part.kind != TRANSFER].all(), "only transfers run on other streams"
        targets = [*map(keys.get, part.endpoints), *map(block_numbers.get, part.blocks), NONE]
        which = np.where(part.block >= 0, len(part.endpoints) + part.block, part.endpoint)
        terms = [numbers.get(op, 0) for op in part.ops]
        anchor, host_ns = np.full(len(part), _NO_HOST), part.sync_ns
        if part.launches:
            anchor, host_ns = (each[:-1] for each in part.launches)
        for name, values in (
            ("kind", part.kind),
            ("borrows", part.borrows_sms),
            ("beside", part.beside),
            ("collectives", part.collectives_before if part in layout.programs else 0 * part.kind),
            ("duration_ns", part.duration_ns),
            ("target", np.array(targets)[which]),
            ("terms", np.array(terms, np.int64)[part.op]),
            ("anchor", anchor),
            ("host_ns", np.full(len(part), NO_SYNC) if host_ns is None else host_ns),
            ("needs", part.need_starts[1:] - part.need_starts[:-1]),
        ):
            columns[name].append(values)
    for name, pieces in columns.items():
        code[name][is_op] = np.concatenate(pieces)

    first_of, needs = firsts.repeat(sizes), code["needs"]
    roots = np.flatnonzero(is_op & (needs == 0))
    waiting = np.arange(len(code)).repeat(needs)
    every_need, code["first_need"] = np.concatenate([part.needs for part in parts]), _firsts(needs)
    needed = every_need + first_of[waiting]
    waiting, needed = np.append(waiting, roots), np.append(needed, first_of[roots] - 1)
    counts = np.bincount(needed, minlength=len(code))
    code["first_dependent"], code["stop_dependent"] = _firsts(counts), counts.cumsum()
    dependents = (waiting - first_of[waiting])[needed.argsort(kind="stable")].astype(np.int32)
    arrays = {"code": code, "needs": every_need.astype(np.int32), "dependents": dependents}
    return arrays, dict(zip(parts, firsts.tolist()))


def _blocks(runs: Counter[Lowered], first_code: dict[Lowered, int]) -> dict[str, Records]:
    """There is room for a row for every run. What is never written takes no memory."""
    room = [3 * len(block) * count for block, count in runs.items()]
    blocks = filled(
        "blocks",
        code=[first_code[block] for block in runs],
        size=list(map(len, runs)),
        first_time=_firsts(room),
        in_order=list(map(_runs_in_order, runs)),
        anchor=[block.launches.anchor[-1] if block.launches else ENTRY for block in runs],
        host_ns=[block.launches.offset_ns[-1] if block.launches else 0 for block in runs],
    )
    return {
        "blocks": blocks,
        "block_times": np.empty(sum(room), np.int64),
        "known_rows": zeros("known_rows", 1 << min(runs.total().bit_length(), 22)),
    }


def _runs_in_order(block: Lowered) -> bool:
    """Whether each op can be timed from those before it in the list, once their ends are known.

    Waiting for a transfer must hold up no other, and no transfer may slow an earlier compute.
    """
    if block.on_main.all():
        return True
    earlier = block.beside.cumsum()
    return len(block.endpoints) == 1 and bool(
        (block.collectives_before == earlier)[block.on_main].all()
    )


def _ranks(
    system: System, layout: Layout, code: Records, first_code: dict[Lowered, int]
) -> dict[str, Records]:
    frames = zeros("frames", 2 * len(system.ranks))
    longest = {program: max(map(len, program.blocks), default=0) for program in layout.programs}
    room = [longest[rank.lowered] for rank in system.ranks]
    frames["first_op"][1::2], first = _firsts(room), sum(room)
    frames["stride"] = 1
    waiting = zeros("waiting", first + sum(len(rank.lowered) for rank in system.ranks))
    ops = np.full(4 * len(waiting), NEVER).view(DTYPES["ops"])  # and NONE for each row
    outer, steps = frames[::2], 1
    for program, ranks in layout.programs.items():
        size, own = len(program), code[first_code[program] :]
        outer["code"][ranks], outer["left"][ranks] = first_code[program], size
        outer["first_op"][ranks] = first + np.arange(len(ranks))
        outer["stride"][ranks] = len(ranks)
        waiting[first:][: size * len(ranks)].reshape(size, len(ranks)).T[:] = own["needs"][:size]
        first += size * len(ranks)
        if system.conditions.has_jitter:
            step_ends = system.ranks[ranks[0]].program.step_ends
            own["next_step"][np.array(step_ends[:-1], np.int64) - 1] = range(1, len(step_ends))
            steps = max(steps, len(step_ends))
    endpoints = [len(rank.channels) for rank in system.ranks]
    states = filled(
        "ranks",
        host_ns=[min(rank.start_ns, FAR_NS) for rank in system.ranks],
        sms=[rank.gpu.sms for rank in system.ranks],
        first_endpoint=_firsts(endpoints),
        stop_endpoint=np.cumsum(endpoints),
        speed=FULL_SPEED,
        frame=NONE,
        end_ns=NEVER,
        died_ns=NEVER,
    )
    health = np.ones((len(states), steps))
    return {"frames": frames, "ops": ops, "waiting": waiting, "ranks": states, "health": health}


def _channels(
    system: System, numbers: dict[Op, int], keys: dict[Endpoint, int]
) -> dict[str, Records]:
    channels: dict[Channel, int] = {}
    endpoints = [
        each
        for rank in system.ranks
        for each in sorted(
            (keys.get(end, NONE), channels.setdefault(channel, len(channels)), 0)
            for end, channel in rank.channels.items()
        )
    ]

    @cache
    def transfers(part: Lowered) -> dict[Endpoint, dict[int, Transfer]]:
        found: dict[Endpoint, dict[int, Transfer]] = defaultdict(dict)
        for op in part.ops:
            if isinstance(op, Transfer):
                found[op.role, op.receives][numbers[op]] = op
        for block in part.blocks:
            for end, ops in transfers(block).items():
                found[end] |= ops
        return found

    @cache
    def in_order(*ends: tuple[Lowered, Endpoint]) -> list[tuple[int, Transfer]]:
        return sorted({n: op for part, e in ends for n, op in transfers(part)[e].items()}.items())

    posted: dict[Channel, dict[tuple[Lowered, Endpoint], None]] = defaultdict(dict)
    for rank in system.ranks:
        for end, channel in rank.channels.items():
            posted[channel][rank.lowered, end] = None
    phases: list[tuple[float, ...]] = []
    plans, plan_counts = [], []
    for channel in channels:
        ops = in_order(*posted[channel])
        plan_counts.append(len(ops))
        for number, op in ops:
            plan, first = channel.plan(op), len(phases)
            phases += [
                (min(latency_ns, FAR_NS), passes, flow_set, work, limit, work % 2**64)
                for latency_ns, flow_set, work, limit, passes in plan.phases
            ]
            delay_ns, axis = min(plan.delay_ns, FAR_NS), AXES.index(op.axis)
            plans.append((delay_ns, number, plan.sms, axis, first, len(phases)))
    sizes = [len(channel.members) for channel in channels]
    rows = {"endpoints": endpoints, "plans": plans, "phases": phases}
    return {name: np.array(each, DTYPES[name]) for name, each in rows.items()} | {
        "channels": filled(
            "channels",
            size=sizes,
            first_member=_firsts(sizes),
            first_plan=_firsts(plan_counts),
            stop_plan=np.cumsum(plan_counts),
        ),
        "members": zeros("members", sum(sizes)),
        "flows": filled(
            "flows", channel=[channels[each] for each in system.flow_set_channels], end_ns=NEVER
        ),
    }


def _links(system: System) -> dict[str, Records]:
    flow_sets = len(system.flow_set_channels)
    routes, loads, links = [], [], []
    load_count = link_count = 0
    for state, (alone, shared) in zip(system.states, bottlenecks_of(system)):
        used, link, users = np.unique(shared.column, return_inverse=True, return_counts=True)
        bounds = load_count + shared.row.searchsorted(np.arange(flow_sets + 1))
        spans = {"first_load": bounds[:-1], "stop_load": bounds[1:]}
        routes.append(filled("routes", alone=alone, detour_ns=state.detour_ns, **spans))
        loads.append(
            filled("loads", flows=shared.value, link=link_count + link, flow_set=shared.row)
        )
        links.append(
            filled("links", capacity=state.capacity[used], first_user=load_count + _firsts(users))
        )
        load_count, link_count = load_count + len(link), link_count + len(used)
    tables = {"routes": routes, "loads": loads, "links": links}
    return {name: np.concatenate(each, dtype=DTYPES[name]) for name, each in tables.items()} | {
        "users": zeros("users", load_count),
        "tight": zeros("tight", load_count),
        "changed": zeros("changed", flow_sets),
        "rivals": zeros("rivals", flow_sets),
        "levels": zeros("levels", flow_sets + max(map(len, links))),
    }
