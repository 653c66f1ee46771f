"""Transfers in flight, and the share of the links that each gets."""

from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

from simulator.engine.rates import bottlenecks_of, whole_rate
from simulator.engine.replay.clock import Clock, Work, duration_ns
from simulator.engine.replay.fairness import max_min
from simulator.engine.system import WORK_PER_BYTE, System, TimedPhase
from topologies.network import Floats
from topologies.sparse import Sparse

_REMEMBERED_SETS = 100_000
_MANY_RIVALS = 256  # an event that reaches more takes long enough to report progress


class FlowInterval(NamedTuple):
    """An interval in which a transfer moved at one rate."""

    flow_set: int
    state: int
    axis: str
    start_ns: int
    end_ns: int
    flow_bytes: float  # moved by each of its flows


class Contention:
    """Which flow sets are *rivals*, that can slow each other, and their rates when they meet."""

    def __init__(self, system: System) -> None:
        self._channels = system.flow_set_channels
        self._capacity = [state.capacity.tolist() for state in system.states]
        self.detours_ns: list[list[int]] = [state.detour_ns.tolist() for state in system.states]
        self.alone: list[list[float]] = []  # by link state and flow set: the rate with no rivals
        # By link state and flow set: its load on each link that rivals could fill.
        self._shared: list[list[dict[int, float]]] = []
        self._users: dict[int, set[int]] = {}
        for bottlenecks in bottlenecks_of(system):
            self._add_state(*bottlenecks)
        self.rivals = cache(self._find_rivals)
        self.certain_ns = cache(self._certain_ns)
        self._rates: dict[object, dict[int, int]] = {}
        self.rates_found = 0  # a measure of the work so far
        self.on_much_work: Callable[[], None] = lambda: None

    def _add_state(self, alone: Floats, loads: Sparse) -> None:
        shared: list[dict[int, float]] = [{} for _ in alone]
        for user, crossed, load in zip(*(a.tolist() for a in loads)):
            shared[user][crossed] = load
            self._users.setdefault(crossed, set()).add(user)
        self.alone.append(alone.tolist())
        self._shared.append(shared)

    def _find_rivals(self, flow_set: int) -> frozenset[int]:
        near = set().union(
            *(self._users[link] for state in self._shared for link in state[flow_set])
        )
        return frozenset(n for n in near if self._channels[n] is not self._channels[flow_set])

    def _certain_ns(self, phase: TimedPhase) -> int | None:
        """How long its bytes take, if no rival and no fault can change that."""
        _, flow_set, work, limit, _ = phase
        rate = whole_rate(min(limit, self.alone[0][flow_set]))
        is_certain = rate and len(self.alone) == 1 and not self._shared[0][flow_set]
        return duration_ns(work, rate) if is_certain else None

    def rates(self, state: int, limits: dict[int, float]) -> dict[int, int]:
        """The max-min rates. They are remembered, as a step meets the same transfers many times."""
        key = state, frozenset(limits.items())
        if key not in self._rates:
            if len(self._rates) > _REMEMBERED_SETS:
                self._rates.clear()
            flow_sets = sorted(limits)
            self.rates_found += len(limits)
            if len(limits) > _MANY_RIVALS:
                self.on_much_work()
            rates = max_min(
                [min(limits[flow_set], self.alone[state][flow_set]) for flow_set in flow_sets],
                [self._shared[state][flow_set] for flow_set in flow_sets],
                self._capacity[state],
            )
            self._rates[key] = {
                flow_set: whole_rate(rate) for flow_set, rate in zip(flow_sets, rates)
            }
        return self._rates[key]


class _Flow(Work):
    __slots__ = ("axis", "limit", "logged", "logged_ns", "stalled_ns")
    axis: str
    limit: float
    logged: int  # what was left at the last FlowInterval, and when that was
    logged_ns: int
    stalled_ns: int | None


class Sharing:
    """Rates are worked out once an instant, for the flow sets that a start or an end can reach."""

    def __init__(
        self, clock: Clock, contention: Contention, state: int, on_stall: Callable[[int], None]
    ) -> None:
        self.intervals: list[FlowInterval] = []
        self.link_state = state
        self._clock, self._contention, self._on_stall = clock, contention, on_stall
        self._active: dict[int, _Flow] = {}
        self._changed: set[int] = set()
        clock.settlers.append(self._settle)

    def start(
        self, phase: TimedPhase, axis: str, done: Callable[[Any, Any], None], a: Any, b: Any
    ) -> None:
        """Pay the latency, move the bytes, then call `done(a, b)`."""
        latency_ns, flow_set, work, limit, passes = phase
        clock, detour_ns = self._clock, self._contention.detours_ns[self.link_state][flow_set]
        begin_ns = clock.now + latency_ns + passes * detour_ns
        if (certain_ns := self._contention.certain_ns(phase)) is not None:
            end_ns = begin_ns + certain_ns
            self.intervals.append(
                FlowInterval(flow_set, 0, axis, begin_ns, end_ns, work / WORK_PER_BYTE)
            )
            clock.at(end_ns, done, a, b)
            return
        flow = _Flow(work, self._end, flow_set, (done, a, b))
        flow.axis, flow.limit, flow.stalled_ns = axis, limit, None
        flow.logged, flow.logged_ns = work, begin_ns
        clock.at(begin_ns, self._begin, flow_set, flow)

    def change_state(self, state: int) -> None:
        if state != self.link_state:
            self.log_all()
            self.link_state = state
            self._changed.update(self._active)

    def log_all(self) -> None:
        for flow_set, flow in self._active.items():
            self._log(flow_set, flow, flow.left - flow.rate * (self._clock.now - flow.since))

    def stalled_since(self, flow_set: int) -> int | None:
        return self._active[flow_set].stalled_ns if flow_set in self._active else None

    def _begin(self, flow_set: int, flow: _Flow) -> None:
        self._active[flow_set] = flow
        self._changed.add(flow_set)

    def _end(self, flow_set: int, then: tuple[Callable[[Any, Any], None], Any, Any]) -> None:
        self._log(flow_set, self._active.pop(flow_set), 0)
        self._changed |= self._active.keys() & self._contention.rivals(flow_set)
        done, a, b = then
        done(a, b)

    def _log(self, flow_set: int, flow: _Flow, left: int) -> None:
        now = self._clock.now
        if left < flow.logged:
            moved = (flow.logged - left) / WORK_PER_BYTE
            self.intervals.append(
                FlowInterval(flow_set, self.link_state, flow.axis, flow.logged_ns, now, moved)
            )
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
                for flow_set in active.keys() & rivals(frontier.pop()):
                    if flow_set not in limits:
                        limits[flow_set] = active[flow_set].limit
                        frontier.append(flow_set)
            changed.difference_update(limits)
            for flow_set, rate in self._contention.rates(self.link_state, limits).items():
                self._set_rate(flow_set, active[flow_set], rate)

    def _set_rate(self, flow_set: int, flow: _Flow, rate: int) -> None:
        if rate != flow.rate:
            self._clock.set_rate(flow, rate)
            self._log(flow_set, flow, flow.left)
        if rate:
            flow.stalled_ns = None
        elif flow.stalled_ns is None:
            flow.stalled_ns = self._clock.now
            self._on_stall(flow_set)
