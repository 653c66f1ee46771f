"""Combines moves until a job fits, by the planner's bounds and with no replay."""

from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property, partial
from math import floor, log, log1p

from schedules.ops import Memory
from schedules.pipelines.registry import AUTO
from simulator.errors import ScenarioError
from simulator.outcome.described import DescribedOutcome
from simulator.outcome.memory_verdict import ROOM, fullest_host_bytes, with_room
from simulator.scenario.read.source import Overrides
from simulator.scenario.resolve.setup import Setup
from simulator.simulation.placed import placed
from simulator.studies.advice.work import READING_WORK, estimate_work
from simulator.studies.changes.applying import Change, change_of, is_offered
from simulator.studies.changes.local_search import Neighbour, key_of, local_search
from simulator.studies.changes.moves import Cost, Move, costs_of, moves
from simulator.studies.plan.bounds.programs import program_bounds
from simulator.units import written_bytes
from topologies.network import TopologyError

# The objective is the logarithm of a step's GPU time, plus these.
_KEY_PRICE = 0.01  # for each key changed: of two equal changes the simpler is better
# The bound on an offloaded job is too low, as a node's GPUs share their links to the host.
_PRICES = {Cost.HOST_MEMORY: 0.15, Cost.NUMERICS: 0.2, Cost.GPUS: 0.1, Cost.BATCH: 0.5}
_PRICES[Cost.PREPARATION] = 0.3  # its time leaves the step, but is still spent
_GPUS_PRICE = 0.5  # for each unit of their logarithm, so that the fewest that will do are taken
# Memory over the limit costs ever more, until the best variant fits.
_EXCESS_PRICES = (0.5, 2, 8, 50)
_LEAST_EXCESS = 0.02  # is added to any excess, so that a near miss is still a miss
_DOUBT = 0.03  # in a guess, within which the best change tries other values of its own keys
_FEW = 3  # of the best variants, whose neighbours are tried
_PATIENCE = 3  # times the work, for as long as nothing fits


@dataclass(frozen=True, eq=False)
class Estimate:
    """A change, with the time and memory that the job cannot then be under."""

    overrides: Overrides  # without the keys that merely follow from them
    change: Change
    time_s: float
    memory_bytes: float
    parts: dict[str, float]  # a guess at the bytes of each category

    @property
    def keys(self) -> list[str]:
        """The keys that it gives a value."""
        return [key for key, value in self.overrides.items() if value is not None]

    @cached_property
    def log_time(self) -> float:
        return log(max(self.time_s, 1e-9) * len(self.change.setup.gpus))

    @cached_property
    def price(self) -> float:
        return self.log_time + _price_of(self.overrides, len(self.change.setup.gpus))

    @cached_property
    def steps(self) -> list[tuple[Move, Overrides, float]]:
        """The moves that free memory, each with the overrides that it leads to and their price."""
        setup = self.change.setup
        freeing = [
            move for move in moves(setup) if move.frees and is_offered(setup, move.overrides)
        ]
        after = [_without(self.overrides, move.key) | move.overrides for move in freeing]
        return [
            (move, each, _price_of(each, len(setup.gpus))) for move, each in zip(freeing, after)
        ]

    def bytes_in(self, categories: tuple[str, ...]) -> float:
        return sum(self.parts[name] for name in categories)


class Estimates:
    """The changes tried on one job, and what they have taught about each kind of move."""

    def __init__(self, outcome: DescribedOutcome, limit_bytes: float, work: float) -> None:
        self._outcome, self._work, self._spent, self.was_cut_short = outcome, work, 0.0, False
        self._bounds: list[tuple[object, tuple[float, int]]] = []
        peak, change = outcome.fullest.peak, Change({}, outcome.setup, 0)
        self._start = _estimate(
            {},
            change,
            self._bounds_of(change.setup),
            dict(zip(Memory._fields, peak)),
            Memory._fields,
        )
        # The bytes freed and the time added by a move's last trial, over the catalogue's guesses.
        self._scales: dict[str, tuple[float, float]] = {}
        # The bound leaves out what overlapping transfers hold, so the limit shrinks in proportion.
        self._limit_bytes = limit_bytes * self._start.memory_bytes / sum(peak)
        self._start = self._with_host(self._start)
        self._tried: dict[str, Estimate | None] = {key_of({}): self._start}
        self._lower_limit = {"parallel.memory_limit": written_bytes(limit_bytes, floor)}
        # A searched order may fit as it is, if its limit leaves room.
        if outcome.setup.pipeline.search and outcome.setup.section.parallel.memory_limit:
            self._try(self._lower_limit, self._start, Memory._fields)

    @property
    def all(self) -> list[Estimate]:
        return list(filter(None, self._tried.values()))

    @property
    def fitting(self) -> list[Estimate]:
        """The changes that fit, the best first."""
        return sorted(filter(self._fits, self.all), key=lambda each: each.price)

    def search(self, costs: Collection[Cost] = (), without: str = "") -> Estimate | None:
        """Return the best change found to fit that has no other costs, and leaves one key alone."""

        def allows(overrides: Overrides) -> bool:
            return without not in overrides and costs_of(overrides).issubset(costs)

        def known() -> list[Estimate]:
            return [each for each in self.all if allows(each.overrides)]

        def neighbours(here: Estimate) -> Iterator[Neighbour]:
            best = objective(min(known(), key=objective))
            for each in self._guesses(here, excess_price, best):
                if allows(each.overrides) and key_of(each.overrides) not in self._tried:
                    yield each

        for excess_price in _EXCESS_PRICES:
            objective = partial(self._objective, excess_price)
            for batch in local_search(known, objective, neighbours, _FEW):
                if self._spent > self._work * (1 if self.fitting else _PATIENCE):
                    self.was_cut_short = True
                    break
                for each in batch:
                    self._learn(each)
            if self._fits(min(known(), key=objective)):
                break
        return next((each for each in self.fitting if allows(each.overrides)), None)

    def leaving_room(self, estimate: Estimate) -> Change:
        """Under the user's own limit, `schedule: auto` would fill whatever the change frees."""
        setup = estimate.change.setup
        if setup.pipeline.name != AUTO or not setup.section.parallel.memory_limit:
            return estimate.change
        return change_of(self._outcome, estimate.overrides | self._lower_limit) or estimate.change

    def discard(self, estimate: Estimate, after: DescribedOutcome | None) -> None:
        """Forget a change that did not fit, and lower the limit by what its bound missed."""
        self._tried[key_of(estimate.overrides)] = None
        self._spent = min(self._spent, self._work / 2)
        if after and (peak_bytes := sum(after.fullest.peak)):
            room_bytes = with_room(after.fullest.gpu, after.fullest.usable_bytes)
            limit_bytes = room_bytes * estimate.memory_bytes / peak_bytes
            self._limit_bytes = min(self._limit_bytes, limit_bytes)

    def _fits(self, estimate: Estimate) -> bool:
        return estimate.memory_bytes <= self._limit_bytes

    def _excess(self, memory_bytes: float) -> float:
        ratio = memory_bytes / max(self._limit_bytes, 1)
        return log(ratio) + _LEAST_EXCESS if ratio > 1 else 0

    def _objective(self, excess_price: float, estimate: Estimate) -> float:
        return estimate.price + excess_price * self._excess(estimate.memory_bytes)

    def _guesses(self, here: Estimate, excess_price: float, best: float) -> Iterator[Neighbour]:
        """Yield the best value of each move, if it may beat the best. An answer may lose a key."""
        is_answer = self._fits(here) and here.price <= best
        chosen: dict[str, Neighbour] = {}
        for move, overrides, price in here.steps:
            frees, slows = self._scales.get(move.name, (1, 1))
            freed = min(frees * move.share, 1) * here.bytes_in(move.frees)
            guess = here.log_time + price + slows * log1p(move.slows)
            guess += excess_price * self._excess(here.memory_bytes - freed)
            doubt = _DOUBT * (is_answer and move.key in here.overrides)
            least = chosen[move.name].guess if move.name in chosen else best + doubt
            if guess < least and self._tried.get(key_of(overrides), True):
                chosen[move.name] = Neighbour(overrides, guess, (here, move))
        yield from chosen.values()
        for key in here.keys if is_answer else ():
            undone = Move("", {key: None}, Memory._fields)
            yield Neighbour(_without(here.overrides, key), best - _KEY_PRICE, (here, undone))

    def _learn(self, neighbour: Neighbour) -> None:
        here, move = neighbour.origin
        after = self._try(neighbour.overrides, here, move.frees)
        if after and (guessed := move.share * here.bytes_in(move.frees)):
            frees = (here.memory_bytes - after.memory_bytes) / guessed
            self._scales[move.name] = frees, (after.log_time - here.log_time) / log1p(move.slows)

    def _try(self, overrides: Overrides, here: Estimate, frees: tuple[str, ...]) -> Estimate | None:
        key = key_of(overrides)
        self._tried[key] = None
        self._spent += READING_WORK
        if change := change_of(self._outcome, overrides):
            self._spent += estimate_work(change.setup)
            with suppress(ScenarioError, TopologyError):  # as for offload with no hosts
                bounds = self._bounds_of(change.setup)
                estimate = _estimate(overrides, change, bounds, here.parts, frees)
                self._tried[key] = self._with_host(estimate)
        return self._tried[key]

    def _bounds_of(self, setup: Setup) -> tuple[float, int]:
        """A change that undoes another, or that gives a key its default, leads to a known job."""
        key = setup.job, setup.pipeline, setup.gpus
        if not (bounds := next((each for known, each in self._bounds if known == key), None)):
            job = replace(setup.job, overlap=setup.job.overlap - {"steps"})  # so that it is timed
            self._bounds.append((key, bounds := program_bounds(replace(setup, job=job))))
        return bounds

    def _with_host(self, estimate: Estimate) -> Estimate:
        """Count a host that is overfull as a GPU that is overfull in the same proportion."""
        setup = estimate.change.setup
        if not setup.job.uses_host_memory:
            return estimate
        held = fullest_host_bytes(placed(setup), (), setup.hardware.nodes)
        share = held / ((1 - ROOM) * setup.hardware.host_bytes)
        if share <= 1 or (size := share * self._limit_bytes) <= estimate.memory_bytes:
            return estimate
        offloaded = estimate.parts["optimizer"] + size - estimate.memory_bytes
        return replace(estimate, memory_bytes=size, parts=estimate.parts | {"optimizer": offloaded})


def _without(overrides: Overrides, key: str) -> Overrides:
    """Drop a key, with those that refine it: `recompute_layers` goes with `recompute`."""
    return {name: x for name, x in overrides.items() if not f"{name}_".startswith(f"{key}_")}


def _price_of(overrides: Overrides, gpus: int) -> float:
    keys = sum(value is not None for value in overrides.values())
    more = _GPUS_PRICE * log(overrides.get("cluster.gpus", gpus))
    return _KEY_PRICE * keys + more + sum(_PRICES[cost] for cost in costs_of(overrides))


def _estimate(
    overrides: Overrides,
    change: Change,
    bounds: tuple[float, int],
    before: dict[str, float],
    frees: tuple[str, ...],
) -> Estimate:
    """The bounds give only a total, so its change is put down to the categories that were freed."""
    setup, (time_s, memory_bytes) = change.setup, bounds
    if setup.pipeline.name == AUTO:  # its stand-in keeps only one rank busy at a time
        time_s /= setup.job.mesh.pp
    freeable = sum(before[name] for name in frees)
    left = max(0.05, 1 - (sum(before.values()) - memory_bytes) / (freeable or 1))
    parts = {name: size * (left if name in frees else 1) for name, size in before.items()}
    scale = memory_bytes / (sum(parts.values()) or 1)
    parts = {name: scale * size for name, size in parts.items()}
    return Estimate(overrides, change, time_s, memory_bytes, parts)
