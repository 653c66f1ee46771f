"""Transfers in flight, and the share of the links that each gets."""

from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from simulator.engine.clock import NEVER, Clock, Work, duration_ns
from simulator.engine.fairness import max_min
from simulator.engine.system import RATE_UNIT, WORK_PER_BYTE, LinkState, Stretch, System
from topologies.sparse import Sparse

_UNLIMITED = 1e30  # bytes/s
_REMEMBERED_SETS = 100_000


class Move(NamedTuple):
    """A transfer's progress while its rate held."""

    lane: int
    state: int
    axis: str
    start_ns: int
    end_ns: int
    flow_bytes: float  # moved by each of its flows


class Contention:
    """Which lanes can slow each other, and the rates of a set of them. Made once for a system."""

    def __init__(self, system: System) -> None:
        numbers: dict[int, int] = {}
        channel_of = np.array(
            [numbers.setdefault(id(channel), len(numbers)) for channel in system.lane_channels], int
        )
        self._channels = system.lane_channels
        self._capacity = [state.capacity.tolist() for state in system.states]
        self.alone: list[list[float]] = []  # by state and lane: a flow's rate with no rivals
        self._shared: list[list[dict[int, float]]] = []  # by state and lane: loads where they count
        self._users: dict[int, set[int]] = {}
        for state in system.states:
            self._add_state(state, channel_of)
        self.rivals = cache(self._find_rivals)
        self.unhindered = cache(self._unhindered)
        self._rates: dict[object, dict[int, int]] = {}

    def _add_state(self, state: LinkState, channel_of: np.ndarray) -> None:
        lane, link, flows = state.loads
        alone = np.full(len(channel_of), _UNLIMITED)
        np.minimum.at(alone, lane, state.capacity[link] / flows)
        # A link counts only if several channels cross it, and at full speed they would overfill it.
        links = len(state.capacity)
        demand = np.bincount(link, flows * alone[lane], links)
        channels = np.bincount(Sparse(link, channel_of[lane], flows).summed().row, minlength=links)
        counts = (channels > 1) & (demand > state.capacity * (1 + 1e-13))
        shared: list[dict[int, float]] = [{} for _ in channel_of]
        for user, crossed, load in zip(*(a.tolist() for a in state.loads.where(counts[link]))):
            shared[user][crossed] = load
            self._users.setdefault(crossed, set()).add(user)
        self.alone.append(alone.tolist())
        self._shared.append(shared)

    def _find_rivals(self, lane: int) -> frozenset[int]:
        near = set().union(*(self._users[link] for state in self._shared for link in state[lane]))
        return frozenset(n for n in near if self._channels[n] is not self._channels[lane])

    def _unhindered(self, stretch: Stretch) -> tuple[frozenset[int], int, int]:
        """Its rivals, and its rate and duration without them: 0 if faults may change links."""
        _, lane, work, limit = stretch
        rate = whole_rate(min(limit, self.alone[0][lane])) if len(self.alone) == 1 else 0
        return self.rivals(lane), rate, duration_ns(work, rate) if rate else 0

    def rates(self, state: int, limits: dict[int, float]) -> dict[int, int]:
        """A training step meets the same sets of transfers again and again."""
        key = state, frozenset(limits.items())
        if key not in self._rates:
            if len(self._rates) > _REMEMBERED_SETS:
                self._rates.clear()
            lanes = sorted(limits)
            rates = max_min(
                [min(limits[lane], self.alone[state][lane]) for lane in lanes],
                [self._shared[state][lane] for lane in lanes],
                self._capacity[state],
            )
            self._rates[key] = {lane: whole_rate(rate) for lane, rate in zip(lanes, rates)}
        return self._rates[key]


def whole_rate(rate: float) -> int:
    """The nudge puts a duration that would end on half a nanosecond safely to one side."""
    return max(1, int(rate * RATE_UNIT * (1 + 1e-12))) if rate > 0 else 0


class _Flow(Work):
    __slots__ = ("axis", "limit", "logged", "logged_ns", "stalled_ns")
    axis: str
    limit: float
    logged: int  # what was left at the last Move, and when that was
    logged_ns: int
    stalled_ns: int | None


class Sharing:
    """Rates are worked out once an instant, for the lanes that a start or an end can reach.

    A transfer that starts with no rival under way is *lone*: its end is set at once, and it becomes
    active like the others only if a rival starts before then.
    """

    def __init__(
        self, clock: Clock, contention: Contention, state: int, on_stall: Callable[[int], None]
    ) -> None:
        self.moves: list[Move] = []
        self.state = state
        self._clock, self._contention, self._on_stall = clock, contention, on_stall
        self._active: dict[int, _Flow] = {}
        self._lone: dict[int, _Flow] = {}
        self._under_way: set[int] = set()  # lanes that are lone, active or paying their latency
        self._changed: set[int] = set()
        clock.settlers.append(self._settle)

    def start(
        self, stretch: Stretch, axis: str, done: Callable[[Any, Any], None], a: Any, b: Any
    ) -> None:
        """Pay the latency, move the bytes, then call `done(a, b)`."""
        latency_ns, lane, work, limit = stretch
        rivals, rate, alone_ns = self._contention.unhindered(stretch)
        clock = self._clock
        begin_ns = clock.now + latency_ns
        end_ns = begin_ns + alone_ns
        if rate and not rivals:  # nothing can change it
            self.moves.append(Move(lane, 0, axis, begin_ns, end_ns, work / WORK_PER_BYTE))
            clock.at(end_ns, done, a, b)
            return
        flow = _Flow(work, self._end, lane, (done, a, b))
        flow.axis, flow.limit, flow.stalled_ns = axis, limit, None
        flow.logged, flow.logged_ns = work, begin_ns
        if rate and latency_ns and self._under_way.isdisjoint(rivals):
            self._lone[lane] = flow
            flow.since, flow.rate, flow.end = begin_ns, rate, end_ns
            clock.at(end_ns, self._end_lone, lane, flow)
        else:
            for rival in self._lone.keys() & rivals:
                self._activate(rival)
            clock.at(begin_ns, self._begin, lane, flow)
        self._under_way.add(lane)

    def change_state(self, state: int) -> None:
        if state != self.state:
            self.log_all()
            self.state = state
            self._changed.update(self._active)

    def log_all(self) -> None:
        for lane in list(self._lone):
            self._activate(lane)
        for lane, flow in self._active.items():
            self._log(lane, flow, flow.left - flow.rate * (self._clock.now - flow.since))

    def stalled_since(self, lane: int) -> int | None:
        return self._active[lane].stalled_ns if lane in self._active else None

    def _activate(self, lane: int) -> None:
        flow = self._lone.pop(lane)
        if flow.since < self._clock.now:
            self._active[lane] = flow
        else:  # it has moved nothing yet
            flow.rate, flow.end = 0, NEVER
            self._clock.at(flow.since, self._begin, lane, flow)

    def _begin(self, lane: int, flow: _Flow) -> None:
        self._active[lane] = flow
        self._changed.add(lane)

    def _end_lone(self, lane: int, flow: _Flow) -> None:
        if self._lone.get(lane) is flow:
            del self._lone[lane]
            self._under_way.remove(lane)
            self._log(lane, flow, 0)
            done, a, b = flow.b
            done(a, b)
        else:  # a rival has come, which may have left its end as it was
            self._clock.drain(flow, None)

    def _end(self, lane: int, then: tuple[Callable[[Any, Any], None], Any, Any]) -> None:
        self._under_way.remove(lane)
        self._log(lane, self._active.pop(lane), 0)
        self._changed |= self._active.keys() & self._contention.rivals(lane)
        done, a, b = then
        done(a, b)

    def _log(self, lane: int, flow: _Flow, left: int) -> None:
        now = self._clock.now
        if left < flow.logged:
            moved = (flow.logged - left) / WORK_PER_BYTE
            self.moves.append(Move(lane, self.state, flow.axis, flow.logged_ns, now, moved))
            flow.logged = left
        flow.logged_ns = now

    def _settle(self) -> None:
        active, changed, rivals = self._active, self._changed, self._contention.rivals
        while changed:
            first = changed.pop()
            if first not in active:
                continue
            limits, frontier = {first: active[first].limit}, [first]
            while frontier:
                for lane in active.keys() & rivals(frontier.pop()):
                    if lane not in limits:
                        limits[lane] = active[lane].limit
                        frontier.append(lane)
            changed.difference_update(limits)
            for lane, rate in self._contention.rates(self.state, limits).items():
                self._pace(lane, active[lane], rate)

    def _pace(self, lane: int, flow: _Flow, rate: int) -> None:
        if rate != flow.rate:
            self._clock.pace(flow, rate)
            self._log(lane, flow, flow.left)
        if rate:
            flow.stalled_ns = None
        elif flow.stalled_ns is None:
            flow.stalled_ns = self._clock.now
            self._on_stall(lane)
