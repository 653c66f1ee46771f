"""Combines ways to save memory until a job fits, by the planner's bounds and with no replay."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from math import ceil, floor, inf
from typing import NamedTuple

from schedules.frameworks.choices import offers
from schedules.pipelines.registry import AUTO
from simulator.errors import ScenarioError
from simulator.outcome.described import DescribedOutcome
from simulator.simulation.changes import Change, Settings, change_of
from simulator.studies.advice.savings import Saving, lacks_fsdp_for_cp
from simulator.studies.advice.work import READING_WORK, estimate_work
from simulator.studies.plan.bounds.programs import program_bounds
from simulator.units import written_bytes
from topologies.network import TopologyError

_KEY_COST = 0.01  # of the step, for each key changed: of two equal changes the simpler is better
_GPUS_EXPONENT = 1.5  # above 1, so that more GPUs are taken only where they save much time
_USUAL_COST = 0.02  # of the step. A saving that costs less is taken before others are tried
_LEAST_GAIN = 0.03  # of the excess, for a step to be worth taking


class Estimate(NamedTuple):
    """A change, with the time and memory that the job cannot then be under."""

    steps: Settings  # without the keys that merely follow from them
    change: Change
    time_s: float
    memory_bytes: float

    @property
    def cost(self) -> float:
        gpus = float(len(self.change.setup.gpus) ** _GPUS_EXPONENT)
        return self.time_s * gpus * (1 + _KEY_COST * len(self.steps))


class _Trade(NamedTuple):
    """What one step costs, and what it frees."""

    added: float  # a share of the cost before it
    freed_bytes: float
    is_divisible: bool = False  # so that only the part which is needed is paid for

    def price(self, excess_bytes: float) -> float:
        """Its cost over the share of the excess that it frees."""
        gain = self.freed_bytes / excess_bytes
        if gain < _LEAST_GAIN:
            return inf
        return (self.added / (max(gain, 1) if self.is_divisible else 1) + _KEY_COST) / min(gain, 1)


def _trade(here: Estimate, step: Estimate) -> _Trade:
    before, after = here.change.setup.job, step.change.setup.job
    recomputes = before.recompute != after.recompute == "full"
    return _Trade(
        max(step.cost / here.cost - 1, 0) if here.cost else 0,
        here.memory_bytes - step.memory_bytes,
        recomputes and offers(after.framework, "recompute_layers"),
    )


class Search:
    """The changes tried on one job, and the work that is left for more."""

    def __init__(self, outcome: DescribedOutcome, limit_bytes: float) -> None:
        self._outcome, self._tried = outcome, dict[str, Estimate | None]()
        self.work_left, self.was_cut_short = 0.0, False
        self._start = _estimate({}, Change({}, outcome.setup, 0))
        self._true_limit_bytes = limit_bytes
        # The bound leaves out what overlapping transfers hold, so the limit shrinks in proportion.
        self.limit_bytes = limit_bytes * self._start.memory_bytes / sum(outcome.fullest.peak)

    @property
    def estimates(self) -> list[Estimate]:
        """All so far, the cheapest first."""
        return sorted(filter(None, self._tried.values()), key=lambda each: each.cost)

    @property
    def has_fit(self) -> bool:
        return any(map(self.fits, self.estimates))

    def fits(self, estimate: Estimate) -> bool:
        return estimate.memory_bytes <= self.limit_bytes

    def try_lower_limit(self) -> None:
        """A searched order may fit with no other change, if it is told to leave room."""
        if self._start.change.setup.pipeline.search:
            self.estimate(self._lower_limit)

    def leaving_room(self, estimate: Estimate) -> Estimate:
        """Without a lower limit, `schedule: auto` would fill whatever the change frees."""
        setup = estimate.change.setup
        is_exact = self._outcome.fullest.gpu.is_ideal and not setup.section.parallel.memory_limit
        if setup.pipeline.name != AUTO or is_exact:
            return estimate
        change = change_of(self._outcome, {**estimate.steps, **self._lower_limit})
        return estimate._replace(change=change or estimate.change)

    @property
    def _lower_limit(self) -> Settings:
        return {"parallel.memory_limit": written_bytes(self._true_limit_bytes, floor)}

    def discard(self, estimate: Estimate, peak_bytes: int | None) -> None:
        """Forget a change that did not fit, and lower the limit by what its bound missed."""
        self._tried[_key(estimate.steps)] = None
        if peak_bytes:
            share = estimate.memory_bytes / peak_bytes
            self.limit_bytes = min(self.limit_bytes, self._true_limit_bytes * share)

    def descend(
        self, savings: Sequence[Saving], without: str = "", start: Estimate | None = None
    ) -> Estimate | None:
        """Take the step that costs the least for what it frees, again and again until the job fits.

        A saving is estimated anew only when its last trade would be the best. No step sets the key
        `without`.
        """
        here, peak = start or self._start, self._outcome.fullest.peak
        # Until it has been tried, a saving is taken to free all that it could, at little cost.
        trades = {each: _Trade(_USUAL_COST, each.most_bytes(peak)) for each in savings}
        steps: dict[Saving, Estimate | None] = {}  # from here
        while (excess := here.memory_bytes - self.limit_bytes) > 0:
            prices = {each: trade.price(excess) for each, trade in trades.items()}
            saving = min(prices, key=lambda each: (prices[each], each in steps))
            if prices[saving] == inf:
                return None
            if saving not in steps:
                steps[saving] = step = self._step(here, saving, without)
                trades[saving] = _trade(here, step) if step else _Trade(0, 0)
            elif step := steps[saving]:
                here, steps = step, {}
        return here

    def simplify(self, found: Estimate) -> None:
        """Try a change that fits without each of its keys, and with less recomputation."""
        for key in sorted(found.steps, key=lambda key: key == "training.recompute"):
            rest = {name: value for name, value in found.steps.items() if name != key}
            without = self.estimate(rest)
            if without and self.fits(without) and without.cost < found.cost:
                found = without
            elif without and key == "training.recompute" and found.steps[key] == "full":
                self._recompute_fewer(found, without)

    def _recompute_fewer(self, full: Estimate, without: Estimate) -> None:
        """Memory falls about evenly with each layer that is recomputed."""
        setup, freed = full.change.setup, without.memory_bytes - full.memory_bytes
        if freed > 0 and offers(setup.job.framework, "recompute_layers"):
            layers = max(setup.pipeline.split)
            least = max(1, ceil(layers * (without.memory_bytes - self.limit_bytes) / freed))
            for count in range(least, min(least + 2, layers)):
                fewer = self.estimate({**full.steps, "training.recompute_layers": count})
                if fewer and self.fits(fewer):
                    return

    def alone(self, saving: Saving) -> None:
        """Take one saving's steps for as long as they could make the job fit by themselves."""
        here, peak = self._start, self._outcome.fullest.peak
        if saving.most_bytes(peak) > sum(peak) - self.limit_bytes:
            while step := self._step(here, saving):
                if self.fits(step):
                    return self.simplify(step)
                if _trade(here, step).price(here.memory_bytes - self.limit_bytes) == inf:
                    return
                here = step

    def _step(self, here: Estimate, saving: Saving, without: str = "") -> Estimate | None:
        steps = ({**here.steps, **step} for step in saving.steps(here.change.setup))
        new = (each for each in steps if each != here.steps and without not in each)
        return next(filter(None, map(self.estimate, new)), None)

    def estimate(self, steps: Settings) -> Estimate | None:
        """None if the change is refused, or if no work is left."""
        if not steps:
            return self._start
        key = _key(steps)
        if key not in self._tried:
            if self.work_left <= 0:
                self.was_cut_short = True
                return None
            self._tried[key] = None
            self.work_left -= READING_WORK
            change = change_of(self._outcome, steps)
            if change and not ("parallel.cp" in steps and lacks_fsdp_for_cp(change.setup)):
                self.work_left -= estimate_work(change.setup)
                with suppress(ScenarioError, TopologyError):  # as for offload with no hosts
                    self._tried[key] = _estimate(steps, change)
        return self._tried[key]


def _key(steps: Settings) -> str:
    return repr(sorted(steps.items()))


def _estimate(steps: Settings, change: Change) -> Estimate:
    setup = change.setup
    job = replace(setup.job, overlap=setup.job.overlap - {"steps"})  # or it would not be timed
    time_s, memory_bytes = program_bounds(replace(setup, job=job))
    if setup.pipeline.name == AUTO:  # its stand-in keeps only one rank busy at a time
        time_s /= job.mesh.pp
    return Estimate(steps, change, time_s, memory_bytes)
