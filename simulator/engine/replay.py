"""One replay of a system from start to end, through its changing conditions."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from math import inf

from simulator.engine.fusing import Fuser, Price
from simulator.engine.scripts import Scripts
from simulator.engine.sharing import Contention, Move
from simulator.engine.streams import Streams
from simulator.engine.system import System
from simulator.engine.tracks import Rank, Track
from simulator.engine.waits import Wait, waits_of
from simulator.errors import Problem, ScenarioError

_WAITS_SHOWN = 12


@dataclass(frozen=True)
class Abort:
    at_ns: int
    began_ns: int  # when the transfer stalled or the GPU died
    role: str | None  # of the stalled transfer; None for a dead GPU
    waits: list[Wait]


@dataclass(frozen=True, eq=False)
class Record:
    system: System
    tracks: list[Track]  # by actor
    moves: list[Move]
    prices: list[Price]  # the fused blocks, with their own moves
    end_ns: int
    abort: Abort | None


def replay(
    system: System, fuse: bool = True, progress: Callable[[float], None] | None = None
) -> Record:
    """Raises a ScenarioError that says who waits on whom if the programs deadlock."""
    return _Replay(system, fuse).run(progress)


class _Replay:
    def __init__(self, system: System, fuse: bool) -> None:
        self._system, self._conditions = system, system.conditions
        scripts = cache(Scripts)
        self._tracks = [Track(scripts(a.cost_model).of(a.program), Rank(a)) for a in system.actors]
        self._running = sum(track.left > 0 for track in self._tracks)
        self._period = self._conditions.periods[0]
        self._abort: Abort | None = None
        self._expired: list[tuple[int, int | None]] = []  # when each began, and its lane
        self._first_timeout_ns = inf  # none can strike before this
        contention = Contention(system)
        self._streams = streams = Streams(contention, system.state_of[0])
        self._clock = streams.clock
        self._fuser = Fuser(system, contention, streams, self._tracks) if fuse else None
        streams.on_end, streams.on_step = self._end, self._next_step
        streams.on_stall = self._start_timeout
        self._clock.settlers.append(self._give_up)
        for number, period in enumerate(self._conditions.periods):
            self._clock.at(period.start_ns, self._enter, number, None)
        for track in self._tracks:
            self._watch_step(track)
            self._clock.at(track.rank.actor.start_ns, streams.begin, track, None)

    def run(self, progress: Callable[[float], None] | None) -> Record:
        tracks, sharing = self._tracks, self._streams.sharing
        total = sum(track.left for track in tracks)
        self._clock.run(progress and (lambda: progress(1 - sum(t.left for t in tracks) / total)))
        if self._running and not self._abort:
            raise _deadlock(waits_of(self._system, tracks))
        sharing.log_all()
        prices = self._fuser.prices if self._fuser else []
        return Record(self._system, tracks, sharing.moves, prices, self._clock.now, self._abort)

    def _enter(self, number: int, _: None) -> None:
        periods = self._conditions.periods
        self._period = period = periods[number]
        self._streams.sharing.change_state(self._system.state_of[number])
        for track in self._tracks:
            rank = track.rank
            was_alive = rank.health > 0
            self._update_health(rank)
            if was_alive and not rank.health and track.left:
                rank.died_ns = period.start_ns
                self._start_timeout(None)
        down = 0 in period.link_capacity.values() or 0 in period.gpu_speed.values()
        timeout_ns = period.start_ns + self._conditions.timeout_ns
        self._first_timeout_ns = min(self._first_timeout_ns, timeout_ns) if down else inf
        if self._fuser:
            change_ns = periods[number + 1].start_ns if number + 1 < len(periods) else inf
            self._fuser.calm_until_ns = min(change_ns, self._first_timeout_ns)

    def _update_health(self, rank: Rank) -> None:
        gpu, jitter = rank.actor.gpu_index, self._period.jitter
        rank.health = self._period.gpu_speed.get(gpu, 1.0)
        if jitter is not None:
            rank.health *= float(jitter[gpu, rank.step])
        self._streams.update_speed(rank)

    def _watch_step(self, track: Track) -> None:
        ends = track.rank.actor.program.step_ends
        if self._conditions.has_jitter and track.rank.step + 1 < len(ends):
            self._streams.step_ends[track] = ends[track.rank.step] - 1

    def _next_step(self, track: Track) -> None:
        track.rank.step += 1
        self._update_health(track.rank)
        self._watch_step(track)

    def _end(self, track: Track) -> None:
        self._running -= 1
        self._clock.stopped = not self._running

    def _start_timeout(self, lane: int | None) -> None:
        """Of a stalled lane, or with None of a dead GPU."""
        now = self._clock.now
        self._clock.at(now + self._conditions.timeout_ns, self._expire, now, lane)

    def _expire(self, began_ns: int, lane: int | None) -> None:
        self._expired.append((began_ns, lane))

    def _give_up(self) -> None:
        """Once the instant has settled, so that the order of its events decides nothing."""
        if not self._expired:
            return
        expired, self._expired = self._expired, []
        stalled_since = self._streams.sharing.stalled_since
        roles = [
            "" if lane is None else self._system.lane_channels[lane].role
            for began_ns, lane in expired
            if lane is None or stalled_since(lane) == began_ns
        ]
        if roles and self._running:
            waits = waits_of(self._system, self._tracks)
            self._abort = Abort(self._clock.now, expired[0][0], min(roles) or None, waits)
            self._clock.stopped = True


def _deadlock(waits: list[Wait]) -> ScenarioError:
    lines = [f"\n  {wait}" for wait in waits[:_WAITS_SHOWN]]
    if len(waits) > _WAITS_SHOWN:
        lines.append(f"\n  and {len(waits) - _WAITS_SHOWN:,} more")
    fix = "issue transfers in the same order on all their ranks, or put them on separate streams"
    return ScenarioError(Problem("", "the op streams deadlock:" + "".join(lines), fix))
