"""Replay a block as one event, when nothing outside it can change how it runs.

A block is priced by replaying it alone with its *team*: the ranks that it exchanges data with. The
price may stand in for the block if the whole team reaches it at one instant, none of them has
another collective issued and unfinished, no outside transfer competes for its links, and no fault
starts or ends inside it.
"""

from dataclasses import dataclass, field

from simulator.engine.scripts import Script
from simulator.engine.sharing import Contention, Move
from simulator.engine.streams import Posting, Streams
from simulator.engine.system import Channel, Seat, System
from simulator.engine.tracks import Rank, Track


@dataclass(eq=False)
class Price:
    """A block's replay from time 0, and the times at which it was used."""

    tracks: list[Track]
    durations_ns: list[int]
    moves: list[Move]
    starts_ns: list[int] = field(default_factory=list)


@dataclass(eq=False)
class _Team:
    members: list[Rank]
    prices: dict[object, Price | None] = field(default_factory=dict)


class Fuser:
    def __init__(
        self, system: System, contention: Contention, streams: Streams, tracks: list[Track]
    ) -> None:
        self.prices: list[Price] = []
        self.calm_until_ns: float = 0  # the next change of conditions; the replay keeps it set
        self._system, self._contention, self._streams = system, contention, streams
        self._ranks = [track.rank for track in tracks]
        gates = {s: [*s.collective_gates(), len(s.tasks)] for s in {t.script for t in tracks}}
        self._gates = {track.rank: gates[track.script] for track in tracks}
        self._teams: dict[tuple[Rank, frozenset[Seat]], _Team | None] = {}
        self._arrived: dict[_Team, dict[Rank, Posting]] = {}
        streams.on_block = self._arrive
        streams.clock.settlers.insert(0, self._settle)

    def _arrive(self, track: Track, index: int) -> None:
        rank, script = track.rank, track.script.tasks[index]
        assert isinstance(script, Script)
        if (rank, script.seats) not in self._teams:
            self._form_team(rank, script.seats)
        team = self._teams[rank, script.seats]
        if team is None or self._gates[rank][rank.collectives_done] < index:
            self._streams.unfold(track, index)
        elif len(team.members) == 1:
            self._fuse(team, [(track, index)])
        else:
            self._arrived.setdefault(team, {})[rank] = track, index

    def _settle(self) -> None:
        while self._arrived:
            team, arrived = self._arrived.popitem()
            if len(arrived) == len(team.members):
                self._fuse(team, [arrived[rank] for rank in team.members])
            else:
                for posting in arrived.values():
                    self._streams.unfold(*posting)

    def _fuse(self, team: _Team, postings: list[Posting]) -> None:
        streams = self._streams
        now = streams.clock.now
        key = streams.sharing.state, *[(t.script.tasks[i], t.rank.speed) for t, i in postings]
        if key not in team.prices:
            team.prices[key] = self._price(postings)
        price = team.prices[key]
        if price is None or now + max(price.durations_ns) >= self.calm_until_ns:
            for posting in postings:
                streams.unfold(*posting)
            return
        price.starts_ns.append(now)
        for (track, index), inner, duration_ns in zip(postings, price.tracks, price.durations_ns):
            track.inner[index] = inner, now
            streams.clock.at(now + duration_ns, streams.finish, track, index)

    def _price(self, postings: list[Posting]) -> Price | None:
        alone = Streams(self._contention, self._streams.sharing.state)
        tracks = []
        for outer, index in postings:
            script = outer.script.tasks[index]
            assert isinstance(script, Script)
            rank = Rank(outer.rank.actor)
            rank.health, rank.speed = outer.rank.health, outer.rank.speed
            tracks.append(Track(script, rank))
            alone.clock.at(0, alone.begin, tracks[-1], None)
        alone.clock.run()
        if any(track.left for track in tracks):
            return None
        durations_ns = [max(track.end) for track in tracks]
        # A member that left early could start new traffic across the others' last transfers.
        if any(move.end_ns > min(durations_ns) for move in alone.sharing.moves):
            return None
        self.prices.append(Price(tracks, durations_ns, alone.sharing.moves))
        return self.prices[-1]

    def _form_team(self, first: Rank, seats: frozenset[Seat]) -> None:
        members, channels = [first], set[Channel]()
        for rank in members:  # grows while we go through it
            for channel in filter(None, map(rank.actor.channels.get, seats)):
                if channel not in channels:
                    channels.add(channel)
                    joining = dict.fromkeys(self._ranks[actor] for actor in channel.members)
                    members += [other for other in joining if other not in members]

        def is_idle(rival: Channel) -> bool:
            """A collective cannot run while one of its members has none issued."""
            is_collective = not rival.paired and rival.shape.size > 1
            return is_collective and any(self._ranks[actor] in members for actor in rival.members)

        rivals = {
            self._system.lane_channels[rival]
            for channel in channels
            for lane, _ in channel.lanes.values()
            for rival in self._contention.rivals(lane)
        }
        team = _Team(members) if all(map(is_idle, rivals - channels)) else None
        self._teams.update({(rank, seats): team for rank in members})
