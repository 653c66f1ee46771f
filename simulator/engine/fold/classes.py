"""Keep one rank, channel and link of each class, with the load of all that are left out.

Nothing is assumed about symmetry: the classes are whatever refinement finds. With `fold=False`
every rank starts with a colour of its own, and the same code keeps them all.
"""

from collections.abc import Iterator, Sequence
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from simulator.engine.fold.colours import RECEIVER, Colours, Structure, refine
from simulator.engine.fold.pauses import without_dead_holds
from simulator.engine.fold.traffic import Role, Traffic, route_traffic
from simulator.engine.inputs import NS, Conditions, Placed
from simulator.engine.lower import Lowering
from simulator.engine.system import Channel, LinkState, RepresentativeRank, System
from topologies.hashing import Hashes, classes_of, hashed
from topologies.network import Floats, Ints, Network
from topologies.routing.router import Router
from topologies.sparse import Sparse, stack

# Without a link this long, a detour adds only microseconds, which are not worth routing again.
_LONG_LINK_S = 50e-6


def build_system(
    router: Router, jobs: Sequence[Placed], conditions: Conditions, fold: bool = True
) -> System:
    """Routes the jobs' transfers, folds what behaves alike, and lowers the programs that remain."""
    network = router.network
    traffic = route_traffic(router, jobs)
    capacities, state_of = _capacities(network, conditions)
    used = _marked(router.segment_count, *(part.column for part in traffic.segments))
    segment_links = list(map(router.links, capacities))
    if used.mean() < 0.5:  # the router keeps the segments of earlier jobs
        segment_links = [links.where(used[links.row]) for links in segment_links]
    capacities = [capacity * router.sustained for capacity in capacities]

    role_of = np.repeat(np.arange(len(traffic.roles)), [len(r.members) for r in traffic.roles])
    members = _memberships(traffic.roles)
    detours_ns = [_detours_ns(router, jobs, traffic, capacity) for capacity in capacities]
    flow_set_kind = hashed(traffic.flow_set_pattern, traffic.flow_set_latency_s, *detours_ns)
    structure = Structure(
        members, traffic.flow_set_channel, flow_set_kind, traffic.segments, segment_links, len(used)
    )
    start = Colours(
        _rank_colours(network, jobs, conditions, fold), hashed(role_of), hashed(*capacities)
    )
    colours = refine(start, structure)

    kept_ranks, class_of = classes_of(colours.rank)
    kept_channels, channel_class = classes_of(colours.channel)
    kept_flow_sets, flow_set_class = classes_of(
        colours.channel[traffic.flow_set_channel] + flow_set_kind
    )
    kept_links, link_class = classes_of(colours.link)

    representatives = _representatives(network, jobs, kept_ranks, np.bincount(class_of))
    channels = [
        Channel(role.name, role.topology, role.paired, jobs[role.job].cost_model)
        for role in map(traffic.roles.__getitem__, role_of[kept_channels].tolist())
    ]
    is_kept = _marked(len(class_of), kept_ranks)
    ends = stack([part.where(is_kept[part.row]) for part in members])
    for number, kept_channel, receives in _rows(
        class_of[ends.row], channel_class[ends.column], ends.value == RECEIVER
    ):
        channel = channels[kept_channel]
        representatives[number].channels[channel.role, receives] = channel
        channel.members.append(number)
    flow_set_channels = [
        channels[c] for c in channel_class[traffic.flow_set_channel[kept_flow_sets]].tolist()
    ]
    for number, (pattern, latency_s) in enumerate(
        _rows(traffic.flow_set_pattern[kept_flow_sets], traffic.flow_set_latency_s[kept_flow_sets])
    ):
        flow_set_channels[number].flow_sets[traffic.patterns[pattern]] = number, latency_s

    states = []
    for capacity, links, detour_ns in zip(capacities, segment_links, detours_ns):
        kept = links.where(_marked(len(link_class), kept_links)[links.column])
        is_crossing = _marked(len(used), kept.row)
        crossing = stack([part.where(is_crossing[part.column]) for part in traffic.segments])
        class_segments = crossing._replace(row=flow_set_class[crossing.row]).summed()
        loads = class_segments.times(kept._replace(column=link_class[kept.column]))
        left = capacity[kept_links]
        loads = loads if left.all() else without_dead_holds(loads, left)
        states.append(LinkState(left, loads, detour_ns[kept_flow_sets]))
    by_job = np.split(class_of, np.cumsum([len(job.gpus) for job in jobs])[:-1])
    return System(
        network,
        conditions,
        representatives,
        by_job,
        flow_set_channels,
        link_class,
        states,
        state_of,
    )


def _rows(*columns: NDArray[Any]) -> Iterator[tuple[Any, ...]]:
    return zip(*(column.tolist() for column in columns))


def _marked(count: int, *chosen: Ints) -> NDArray[np.bool_]:
    marks = np.zeros(count, bool)
    for each in chosen:
        marks[each] = True
    return marks


def _capacities(network: Network, conditions: Conditions) -> tuple[list[Floats], list[int]]:
    """The distinct states of the links, and which holds in each period."""
    numbers: dict[frozenset[tuple[int, float]], int] = {}
    state_of = [
        numbers.setdefault(frozenset(period.link_capacity.items()), len(numbers))
        for period in conditions.periods
    ]
    capacities = [network.capacity.copy() for _ in numbers]
    for capacity, changes in zip(capacities, numbers):
        for link, left in changes:
            capacity[link] = left
    return capacities, state_of


def _detours_ns(router: Router, jobs: Sequence[Placed], traffic: Traffic, capacity: Floats) -> Ints:
    """Return what each flow set's latency gains, on its way round the links that are down."""
    network, latency_s = router.network, traffic.flow_set_latency_s
    if capacity.all() or network.latency_s.max() < _LONG_LINK_S:
        return np.zeros(len(latency_s), np.int64)
    around = Router(network, router.routing, set(np.flatnonzero(capacity == 0).tolist()))
    gained_s = route_traffic(around, jobs).flow_set_latency_s - latency_s
    return np.rint(NS * gained_s).astype(np.int64)


def _memberships(roles: Sequence[Role]) -> list[Sparse]:
    """Ranks by channels, with RECEIVER for a receiver and else 1."""
    parts, first = [], 0
    for role in roles:
        count, size = role.members.shape
        channel = np.arange(first, first + count).repeat(size)
        weights = np.tile([1.0, RECEIVER] if role.paired else np.ones(size), count)
        parts.append(Sparse(role.members.ravel(), channel, weights))
        first += count
    return parts


def _rank_colours(
    network: Network, jobs: Sequence[Placed], conditions: Conditions, fold: bool
) -> Hashes:
    gpus = np.concatenate([job.gpus for job in jobs])
    if not fold:
        return hashed(gpus)
    speeds = np.ones((len(conditions.periods), len(network.gpu_nodes)))
    for speed, period in zip(speeds, conditions.periods):
        speed[list(period.gpu_speed)] = list(period.gpu_speed.values())
    jitters = (period.jitter for period in conditions.periods if period.jitter is not None)
    return hashed(
        np.repeat(np.arange(len(jobs)), [len(job.gpus) for job in jobs]),
        np.concatenate([job.workload.program_of for job in jobs]),
        network.gpu_type[gpus],
        *speeds[:, gpus],
        *(step for jitter in jitters for step in jitter[gpus].T),
    )


def _representatives(
    network: Network, jobs: Sequence[Placed], kept: Ints, counts: Ints
) -> list[RepresentativeRank]:
    firsts = np.cumsum([0, *(len(job.gpus) for job in jobs)])
    job_of = np.searchsorted(firsts, kept, side="right") - 1
    gpus = np.concatenate([job.gpus for job in jobs])[kept]
    programs = np.concatenate([job.workload.program_of for job in jobs])[kept]
    lowering = cache(lambda job, kind: Lowering(jobs[job].cost_model.on(network.gpu_types[kind])))
    representatives = []
    for index, rank, gpu, count, number, kind in _rows(
        job_of, kept - firsts[job_of], gpus, counts, programs, network.gpu_type[gpus]
    ):
        job, gpu_type = jobs[index], network.gpu_types[kind]
        program = job.workload.programs[number]
        lowered = lowering(index, kind).of(program)
        representatives.append(
            RepresentativeRank(index, rank, gpu, count, program, lowered, gpu_type, job.start_ns)
        )
    return representatives
