"""Fusing: replay a block as one event, when nothing outside it can change how it runs.

A block is timed by replaying it alone with its *group*: the ranks that it exchanges data with. That
timing may stand in for the block if the whole group reaches it at one instant, none of them has
another collective issued and unfinished, no outside transfer competes for its links, and no fault
starts or ends inside it. A timing holds for one speed of each GPU and one lead of each host.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field

from simulator.engine.lower import Endpoint
from simulator.engine.rates import FULL_SPEED
from simulator.engine.replay.sharing import Contention, FlowInterval
from simulator.engine.replay.state import Code, ProgramState, RankState
from simulator.engine.replay.streams import Posting, Streams
from simulator.engine.system import Channel, System

_Arrival = tuple[Code, int, int]  # a block, a speed and a host's lead


@dataclass(eq=False)
class BlockTiming:
    """A block's replay from time 0, and the times at which it was used."""

    states: list[ProgramState]
    durations_ns: list[int]
    intervals: list[FlowInterval]
    longest_ns: int
    starts_ns: list[int] = field(default_factory=list)


@dataclass(eq=False)
class _Group:
    members: list[RankState]
    timings: dict[object, BlockTiming | None] = field(default_factory=dict)


class Fuser:
    """Decides for each block that a rank reaches whether to fuse it, or to run it op by op."""

    def __init__(
        self, system: System, contention: Contention, streams: Streams, states: list[ProgramState]
    ) -> None:
        self.timings: list[BlockTiming] = []
        self.next_change_ns: float = 0  # the next change of conditions; the replay keeps it set
        self._system, self._contention, self._streams = system, contention, streams
        self._ranks = [state.rank for state in states]
        self._groups: dict[tuple[RankState, frozenset[Endpoint]], _Group | None] = {}
        self._arrived: dict[_Group, dict[RankState, Posting]] = {}
        streams.on_block = self._arrive
        streams.clock.settlers.insert(0, self._settle)

    def _arrive(self, state: ProgramState, index: int) -> None:
        rank, code = state.rank, state.code.tasks[index]
        assert isinstance(code, Code)
        try:
            group = self._groups[rank, code.endpoints]
        except KeyError:
            group = self._form_group(rank, code.endpoints)
        if group is None or _is_busy(state, index):
            self._streams.expand(state, index)
        elif len(group.members) == 1:
            arrival = _arrival(code, rank, self._streams.clock.now)
            self._fuse(group, (arrival,), ((state, index),))
        else:
            self._arrived.setdefault(group, {})[rank] = state, index

    def _settle(self) -> None:
        while self._arrived:
            group, arrived = self._arrived.popitem()
            if len(arrived) == len(group.members):
                now, postings = self._streams.clock.now, [arrived[rank] for rank in group.members]
                arrivals = [_arrival(state.code.tasks[i], state.rank, now) for state, i in postings]
                self._fuse(group, tuple(arrivals), postings)
            else:
                for posting in arrived.values():
                    self._streams.expand(*posting)

    def _fuse(
        self, group: _Group, arrivals: tuple[_Arrival, ...], postings: Sequence[Posting]
    ) -> None:
        streams = self._streams
        now, key = streams.clock.now, (streams.sharing.link_state, arrivals)
        try:
            timing = group.timings[key]
        except KeyError:
            starts = [_alone(rank, *each) for rank, each in zip(group.members, arrivals)]
            timing = group.timings[key] = self._time_alone(starts)
        if timing is None or now + timing.longest_ns >= self.next_change_ns:
            for posting in postings:
                streams.expand(*posting)
            return
        timing.starts_ns.append(now)
        for (state, index), inner, duration_ns in zip(postings, timing.states, timing.durations_ns):
            state.inner[index] = inner
            streams.clock.at(now + duration_ns, streams.finish, state, index)

    def _time_alone(self, states: list[ProgramState]) -> BlockTiming | None:
        alone = Streams(self._contention, self._streams.sharing.link_state)
        for state in states:
            alone.clock.at(0, alone.begin, state, None)
        alone.clock.run()
        if any(state.left for state in states):
            return None
        durations_ns = [max(state.end) for state in states]
        # A member that left early could start new traffic across the others' last transfers.
        if any(interval.end_ns > min(durations_ns) for interval in alone.sharing.intervals):
            return None
        self.timings.append(
            BlockTiming(states, durations_ns, alone.sharing.intervals, max(durations_ns))
        )
        return self.timings[-1]

    def _form_group(self, first: RankState, endpoints: frozenset[Endpoint]) -> _Group | None:
        members, channels = [first], set[Channel]()
        for rank in members:  # grows while we go through it
            for channel in filter(None, map(rank.representative.channels.get, endpoints)):
                if channel not in channels:
                    channels.add(channel)
                    joining = dict.fromkeys(self._ranks[member] for member in channel.members)
                    members += [other for other in joining if other not in members]

        def is_idle(rival: Channel) -> bool:
            """A collective cannot run while one of its members has none issued."""
            is_collective = not rival.paired and rival.topology.size > 1
            return is_collective and any(self._ranks[member] in members for member in rival.members)

        rivals = {
            self._system.flow_set_channels[rival]
            for channel in channels
            for flow_set, _ in channel.flow_sets.values()
            for rival in self._contention.rivals(flow_set)
        }
        group = _Group(members) if all(map(is_idle, rivals - channels)) else None
        self._groups.update({(rank, endpoints): group for rank in members})
        return group


def _is_busy(program: ProgramState, index: int) -> bool:
    """Whether a collective outside this block is issued and unfinished."""
    return program.rank.collectives_done < program.code.collectives_before[index]


def _arrival(code: object, rank: RankState, now_ns: int) -> _Arrival:
    """All that the timing of a block depends on, on this rank."""
    assert isinstance(code, Code)
    if not code.launches:
        return code, rank.speed, 0
    enough_ns = code.enough_lead_ns(rank.speed > FULL_SPEED)
    return code, rank.speed, min(now_ns - rank.host_ns, enough_ns)


def _alone(real: RankState, code: Code, speed: int, lead_ns: int) -> ProgramState:
    """The block on a copy of its rank."""
    rank = RankState(real.representative)
    rank.health, rank.speed, rank.host_ns = real.health, speed, -lead_ns
    return ProgramState(code, rank)
