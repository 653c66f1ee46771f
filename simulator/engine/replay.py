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
    dead_gpu: int | None
    lane: int | None
    state: int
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
        self._tracks = [Track(scripts(a.gpu).of(a.program), Rank(a)) for a in system.actors]
        self._running = sum(track.left > 0 for track in self._tracks)
        self._period = self._conditions.periods[0]
        self._abort: Abort | None = None
        contention = Contention(system)
        self._streams = streams = Streams(contention, system.state_of[0])
        self._clock = streams.clock
        self._fuser = Fuser(system, contention, streams, self._tracks) if fuse else None
        streams.on_end, streams.on_step, streams.on_stall = self._end, self._next_step, self._stall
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
                self._after_timeout(rank.actor.gpu_index, None)
        if self._fuser:  # while anything is down, a timeout could strike inside a block
            down = 0 in period.link_capacity.values() or 0 in period.gpu_speed.values()
            change_ns = periods[number + 1].start_ns if number + 1 < len(periods) else inf
            self._fuser.calm_until_ns = 0 if down else change_ns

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

    def _stall(self, lane: int) -> None:
        self._after_timeout(None, lane)

    def _after_timeout(self, dead_gpu: int | None, lane: int | None) -> None:
        now = self._clock.now
        self._clock.at(now + self._conditions.timeout_ns, self._time_out, now, (dead_gpu, lane))

    def _time_out(self, began_ns: int, cause: tuple[int | None, int | None]) -> None:
        dead_gpu, lane = cause
        sharing = self._streams.sharing
        if self._abort or (lane is not None and sharing.stalled_since(lane) != began_ns):
            return
        waits = waits_of(self._system, self._tracks)
        self._abort = Abort(self._clock.now, began_ns, dead_gpu, lane, sharing.state, waits)
        self._clock.stopped = True


def _deadlock(waits: list[Wait]) -> ScenarioError:
    lines = [f"\n  {wait}" for wait in waits[:_WAITS_SHOWN]]
    if len(waits) > _WAITS_SHOWN:
        lines.append(f"\n  and {len(waits) - _WAITS_SHOWN:,} more")
    fix = "issue transfers in the same order on all their ranks, or put them on separate streams"
    return ScenarioError(Problem("", "the op streams deadlock:" + "".join(lines), fix))
