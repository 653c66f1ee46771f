"""Replay a block as one event, when nothing outside it can change how it runs.

A block is priced by replaying it alone with its *team*: the ranks that it exchanges data with. The
price may stand in for the block if the whole team reaches it at one instant, none of them has
another collective issued and unfinished, no outside transfer competes for its links, and no fault
starts or ends inside it.

A team whose members arrive apart, as after receives that collided, runs op by op up to the block's
first transfer. That brings them together, and the rest is fused on the same terms.
"""

from dataclasses import dataclass, field
from functools import cache

from simulator.engine.clock import NEVER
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
    longest_ns: int
    starts_ns: list[int] = field(default_factory=list)
    joined: dict[object, Track] = field(default_factory=dict)  # its tracks after a real beginning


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
        self._first_transfer = cache(_first_transfer)
        streams.on_block, streams.on_meeting = self._arrive, self._meet
        streams.clock.settlers.insert(0, self._settle)

    def _arrive(self, track: Track, index: int) -> None:
        rank, script = track.rank, track.script.tasks[index]
        assert isinstance(script, Script)
        try:
            team = self._teams[rank, script.seats]
        except KeyError:
            team = self._form_team(rank, script.seats)
        if team is None or self._is_busy(rank, index):
            self._streams.unfold(track, index)
        elif len(team.members) == 1:
            self._fuse(team, (script, rank.speed), [(track, index)])
        else:
            self._arrived.setdefault(team, {})[rank] = track, index

    def _is_busy(self, rank: Rank, index: int) -> bool:
        return self._gates[rank][rank.collectives_done] < index

    def _settle(self) -> None:
        while self._arrived:
            team, arrived = self._arrived.popitem()
            if len(arrived) == len(team.members):
                postings = [arrived[rank] for rank in team.members]
                work = tuple([(t.script.tasks[i], t.rank.speed) for t, i in postings])
                self._fuse(team, work, postings)
            else:
                for posting in arrived.values():
                    self._streams.unfold(*posting)

    def _fuse(self, team: _Team, work: object, postings: list[Posting]) -> None:
        """`work` tells apart the blocks and speeds with which this team may arrive."""
        streams = self._streams
        now, key = streams.clock.now, (streams.sharing.state, work)
        try:
            price = team.prices[key]
        except KeyError:
            price = team.prices[key] = self._price([(_fresh(t, i), None) for t, i in postings])
        if price is None or now + price.longest_ns >= self.calm_until_ns:
            for posting in postings:
                streams.unfold(*posting)
            return
        price.starts_ns.append(now)
        for (track, index), inner, duration_ns in zip(postings, price.tracks, price.durations_ns):
            track.inner[index] = inner, now
            streams.clock.at(now + duration_ns, streams.finish, track, index)

    def _meet(self, members: list[Posting]) -> bool:
        """Fuse the rest of an unfolded block, if this transfer is all that its team has reached."""
        track, index = members[-1]  # the last to arrive, which is in a block
        if index != self._first_transfer(track.script):
            return False
        team = self._teams[track.rank, track.script.seats]
        met = {track.rank: (track, index) for track, index in members}
        if team is None or len(members) == 1 or len(members) != len(team.members):
            return False
        if not all(rank in met and self._only_waits(*met[rank]) for rank in team.members):
            return False
        streams, members = self._streams, [met[rank] for rank in team.members]
        now = streams.clock.now
        key = "rest", streams.sharing.state, *[(t.script, t.rank.speed) for t, _ in members]
        if key not in team.prices:
            team.prices[key] = self._price([(_rest(t, i), i) for t, i in members])
        price = team.prices[key]
        if price is None or now + price.longest_ns >= self.calm_until_ns:
            return False
        price.starts_ns.append(now)
        for (track, index), rest, duration_ns in zip(members, price.tracks, price.durations_ns):
            assert track.parent
            began_ns = track.parent.start[track.index]
            times = (track.posted[: index + 1], track.start[:index], track.end[:index])
            head = tuple(tuple(time_ns - began_ns for time_ns in each) for each in times)
            if (which := (rest, head, now - began_ns)) not in price.joined:
                price.joined[which] = _joined(*which)
            track.parent.inner[track.index] = price.joined[which], began_ns
            streams.clock.at(now + duration_ns, streams.finish, track.parent, track.index)
        return True

    def _only_waits(self, track: Track, index: int) -> bool:
        """Whether this is a block's first transfer, and all before it has ended."""
        return (
            track.parent is not None
            and index == self._first_transfer(track.script)
            and not self._is_busy(track.rank, track.index)
            and NEVER not in track.end[:index]
        )

    def _price(self, starts: list[tuple[Track, int | None]]) -> Price | None:
        """Replay each track from its beginning, or from one issue."""
        alone = Streams(self._contention, self._streams.sharing.state)
        tracks = [track for track, _ in starts]
        for track, index in starts:
            alone.clock.at(0, alone.begin, track, index)
        alone.clock.run()
        if any(track.left for track in tracks):
            return None
        durations_ns = [max(track.end) for track in tracks]
        # A member that left early could start new traffic across the others' last transfers.
        if any(move.end_ns > min(durations_ns) for move in alone.sharing.moves):
            return None
        self.prices.append(Price(tracks, durations_ns, alone.sharing.moves, max(durations_ns)))
        return self.prices[-1]

    def _form_team(self, first: Rank, seats: frozenset[Seat]) -> _Team | None:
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
        return team


def _first_transfer(script: Script) -> int | None:
    """Its index, provided that all the later issues follow from it."""
    first = next((i for i, task in enumerate(script.tasks) if isinstance(task, tuple)), None)
    if first is None or any(max(needs, default=-1) < first for needs in script.needs[first + 1 :]):
        return None
    return first


def _fresh(outer: Track, index: int) -> Track:
    """The block at this issue, on a copy of its rank."""
    script = outer.script.tasks[index]
    assert isinstance(script, Script)
    rank = Rank(outer.rank.actor)
    rank.health, rank.speed = outer.rank.health, outer.rank.speed
    return Track(script, rank)


def _rest(inner: Track, index: int) -> Track:
    """A copy of a block under way, in which all before this issue ended at time 0."""
    assert inner.parent
    rest = _fresh(inner.parent, inner.index)
    rest.waiting = [sum(need >= index for need in needs) for needs in rest.script.needs]
    rest.left -= index
    rest.posted[:index] = rest.start[:index] = rest.end[:index] = [0] * index
    return rest


def _joined(rest: Track, head: tuple[tuple[int, ...], ...], met_ns: int) -> Track:
    """The whole block from time 0: the times of its real beginning, then those of the rest."""
    whole = Track(rest.script, rest.rank)
    whole.left = 0
    whole.posted, whole.start, whole.end = (
        [*real, *(time_ns + met_ns for time_ns in priced[len(real) :])]
        for real, priced in zip(head, (rest.posted, rest.start, rest.end))
    )
    return whole
