"""One replay of a system from start to end, through its changing conditions."""

from collections.abc import Callable
from math import inf

from simulator.engine.inputs import check_duration
from simulator.engine.record import Abort, Record
from simulator.engine.replay.fusing import Fuser
from simulator.engine.replay.recording import recorded_flows, recorded_times
from simulator.engine.replay.sharing import Contention
from simulator.engine.replay.state import ProgramState, RankState, initial_states
from simulator.engine.replay.streams import Streams
from simulator.engine.system import System

Watch = Callable[[float, int, int], None]


def replay(system: System, fuse: bool, progress: Watch) -> Record:
    """Runs a system until it ends, aborts or deadlocks.

    `progress` is told the share that is done, the ops so far of blocks that were not fused, and
    the rates worked out so far.
    """
    return _Replay(system, fuse).run(progress)


class _Replay:
    def __init__(self, system: System, fuse: bool) -> None:
        self._system, self._conditions = system, system.conditions
        self._states = initial_states(system.ranks)
        self._running = sum(state.left > 0 for state in self._states)
        self._period = self._conditions.periods[0]
        self._abort: Abort | None = None
        self._expired: list[tuple[int, int | None]] = []  # when each began, and its flow set
        self._first_timeout_ns = inf  # no timeout can expire before this
        self._contention = contention = Contention(system)
        self._streams = streams = Streams(contention, system.state_of[0])
        self._clock = streams.clock
        self._fuser = Fuser(system, contention, streams, self._states) if fuse else None
        streams.on_end, streams.on_step = self._end, self._next_step
        streams.on_stall = self._start_timeout
        self._clock.settlers.append(self._give_up)
        for number, period in enumerate(self._conditions.periods):
            self._clock.at(period.start_ns, self._enter, number, None)
        for state in self._states:
            self._watch_step(state)
            self._clock.at(state.rank.representative.start_ns, streams.begin, state, None)

    def run(self, progress: Watch) -> Record:
        states, streams, sharing = self._states, self._streams, self._streams.sharing
        total = max(sum(state.left for state in states), 1)

        def report() -> None:
            done = 1 - sum(state.left for state in states) / total
            progress(done, streams.unfused_ops, self._contention.rates_found)

        self._contention.on_much_work = report
        self._clock.run(report)
        sharing.log_all()
        check_duration(self._clock.now)
        timings = self._fuser.timings if self._fuser else []
        flows = [recorded_flows(sharing.intervals, [0])] + [
            recorded_flows(t.intervals, t.starts_ns) for t in timings if t.intervals and t.starts_ns
        ]
        return Record(self._system, *recorded_times(states), flows, self._clock.now, self._abort)

    def _enter(self, number: int, _: None) -> None:
        periods = self._conditions.periods
        self._period = period = periods[number]
        self._streams.sharing.change_state(self._system.state_of[number])
        for state in self._states:
            rank = state.rank
            was_alive = rank.health > 0
            self._update_health(rank)
            if was_alive and not rank.health and state.left:
                rank.died_ns = period.start_ns
                self._start_timeout(None)
        timeout_ns = period.start_ns + self._conditions.timeout_ns
        self._first_timeout_ns = (
            min(self._first_timeout_ns, timeout_ns) if period.has_outage else inf
        )
        if self._fuser:
            change_ns = periods[number + 1].start_ns if number + 1 < len(periods) else inf
            self._fuser.next_change_ns = min(change_ns, self._first_timeout_ns)

    def _update_health(self, rank: RankState) -> None:
        gpu, jitter = rank.representative.gpu_index, self._period.jitter
        rank.health = self._period.gpu_speed.get(gpu, 1.0)
        if jitter is not None:
            rank.health *= float(jitter[gpu, rank.step])
        self._streams.update_speed(rank)

    def _watch_step(self, state: ProgramState) -> None:
        ends = state.rank.representative.program.step_ends
        if self._conditions.has_jitter and state.rank.step + 1 < len(ends):
            self._streams.step_ends[state] = ends[state.rank.step] - 1

    def _next_step(self, state: ProgramState) -> None:
        state.rank.step += 1
        self._update_health(state.rank)
        self._watch_step(state)

    def _end(self, state: ProgramState) -> None:
        self._running -= 1
        self._clock.stopped = not self._running

    def _start_timeout(self, flow_set: int | None) -> None:
        """Start the timeout of a stalled flow set, or of a dead GPU if `flow_set` is None."""
        now = self._clock.now
        self._clock.at(now + self._conditions.timeout_ns, self._expire, now, flow_set)

    def _expire(self, began_ns: int, flow_set: int | None) -> None:
        self._expired.append((began_ns, flow_set))

    def _give_up(self) -> None:
        """Abort the run once the instant has settled, so that its events' order decides nothing."""
        if not self._expired:
            return
        expired, self._expired = self._expired, []
        stalled_since = self._streams.sharing.stalled_since
        roles = [
            "" if flow_set is None else self._system.flow_set_channels[flow_set].role
            for began_ns, flow_set in expired
            if flow_set is None or stalled_since(flow_set) == began_ns
        ]
        if roles and self._running:
            self._abort = Abort(self._clock.now, expired[0][0], min(roles) or None)
            self._clock.stopped = True
