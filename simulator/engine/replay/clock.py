"""Simulated time, on SimPy, and work that drains at a rate which may change."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import simpy
from simpy.core import EmptySchedule

from simulator.engine.rates import UNLIMITED
from simulator.engine.record import NEVER


class Work:
    """An amount that drains, and then calls `done(a, b)`. In integers, retiming loses nothing."""

    __slots__ = ("a", "b", "done", "end", "left", "rate", "since")

    def __init__(self, amount: int, done: Callable[[Any, Any], None], a: Any, b: Any) -> None:
        self.left = amount
        self.done, self.a, self.b = done, a, b
        self.rate = self.since = 0
        self.end = NEVER


def duration_ns(amount: int, rate: int) -> int:
    """The time that an amount takes at a rate, to the nearest nanosecond."""
    return (2 * amount + rate) // (2 * rate) if amount > 0 and rate < UNLIMITED else 0


class Clock:
    """One SimPy event for each instant. Its `settlers` are called once all that is due has run."""

    def __init__(self) -> None:
        self.now = 0
        self.stopped = False
        self.settlers: list[Callable[[], None]] = []
        self._env = simpy.Environment(0)
        self._agenda: dict[int, list[tuple[Callable[[Any, Any], None], Any, Any]]] = {}

    def at(self, time_ns: int, call: Callable[[Any, Any], None], a: Any, b: Any) -> None:
        due = self._agenda.get(time_ns)
        if due is None:
            self._agenda[time_ns] = [(call, a, b)]
            simpy.Timeout(self._env, time_ns - self.now).callbacks.append(self._tick)
        else:
            due.append((call, a, b))

    def set_rate(self, work: Work, rate: int) -> None:
        """Let the work drain at this rate a nanosecond, from now on."""
        now = self.now
        if work.end == now or work.rate == rate:
            return
        work.left -= work.rate * (now - work.since)
        work.since, work.rate = now, rate
        work.end = now + duration_ns(work.left, rate) if rate else NEVER
        if rate:
            self.at(work.end, self.drain, work, None)

    def run(self, every_so_often: Callable[[], None] | None = None) -> None:
        """Run until `stopped` is set or nothing is left to happen."""
        step = self._env.step
        with suppress(EmptySchedule):
            while True:
                for _ in range(256):
                    if self.stopped:
                        return
                    step()
                if every_so_often:
                    every_so_often()

    def drain(self, work: Work, _: None) -> None:
        """End the work, unless it has been retimed since this was due."""
        if work.end == self.now:
            work.end = NEVER
            work.done(work.a, work.b)

    def _tick(self, event: simpy.Event) -> None:
        self.now = now = int(self._env.now)
        due = self._agenda[now]
        while due:
            for call, a, b in due:  # grows while we go through it
                call(a, b)
            due.clear()
            for settle in self.settlers:
                if due:
                    break
                settle()
        del self._agenda[now]
