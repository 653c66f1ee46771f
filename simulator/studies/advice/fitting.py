"""The summary's `memory_advice`: changes that were replayed and found to fit."""

from collections.abc import Iterator
from typing import NamedTuple

from simulator.interpreter import gc_paused
from simulator.outcome.advice import as_flags
from simulator.outcome.described import DescribedOutcome
from simulator.outcome.memory_verdict import with_room
from simulator.scenario.read.source import Overrides
from simulator.simulation.sources import with_faults
from simulator.studies.advice.estimates import Estimate, Estimates
from simulator.studies.advice.work import replay_work
from simulator.studies.changes.applying import Change, replayed
from simulator.studies.changes.moves import Cost, costs_of
from simulator.units import format_bytes, format_time

_STARTING_WORK = 1.0  # what any `clustersim run` takes to start, in the unit of work.py
_SMALL_WORK = 0.3  # of a replay, up to which a job that is just under the limit gets advice
_THOROUGH = 20  # times the work, under --what-if
_MOST_TIPS = 3
_SLOW = 1.5  # times the first tip's step, beyond which another is not worth giving
_CAVEATS = {
    Cost.NUMERICS: "changes the numerics",
    Cost.BATCH: "enlarges the batch",
    Cost.HOST_MEMORY: "offloads to the host",
    Cost.PREPARATION: "needs the reference's log-probabilities worked out beforehand",
}
_FURTHER = "`clustersim run --what-if` searches further"
_NOT_SEARCHED = (
    "No changes were tried, as the job is large and probably fits."
    " `clustersim run --what-if` searches for some that leave more room."
)


class _Tip(NamedTuple):
    estimate: Estimate
    change: Change
    after: DescribedOutcome


def fitting_advice(
    outcome: DescribedOutcome, engine: str = "auto", thorough: bool = False
) -> list[str]:
    """Find the quickest changes that make a job fit, for about the work of the run itself."""
    if outcome.abort or outcome.memory_verdict == "fits":
        return []
    healthy = outcome.healthy or outcome
    pipelines = len(healthy.classes) / outcome.setup.job.mesh.pp
    own_work = replay_work(outcome.setup, pipelines)
    if outcome.fits and own_work > _SMALL_WORK and not thorough:
        return [_NOT_SEARCHED]
    work = (_STARTING_WORK + own_work) * (_THOROUGH if thorough else 1)
    usable = outcome.fullest.usable_bytes
    limit_bytes = with_room(outcome.fullest.gpu, usable)
    estimates = Estimates(outcome, limit_bytes, work)
    _explore(estimates, healthy.step_time_s)

    tips: list[_Tip] = []
    work, failures = work / 2, 0
    while len(tips) < _MOST_TIPS and failures < _MOST_TIPS:
        if not (estimate := next(_candidates(estimates, tips), None)):
            break
        if (work := work - replay_work(estimate.change.setup, pipelines)) < 0 and tips:
            break
        after = _without_faults(change := estimates.leaving_room(estimate), engine)
        if after and after.memory_verdict == "fits":
            tips.append(_Tip(estimate, change, after))
            continue
        failures += 1  # the bounds were too hopeful, so ask more of them
        estimates.discard(estimate, after)
        if not tips:
            _explore(estimates, healthy.step_time_s)
    if tips:
        tips.sort(key=lambda tip: (_kind(tip.estimate.overrides), tip.after.step_time_s))
        most_s = _SLOW * tips[0].after.step_time_s
        return [_worded(outcome, tip) for tip in tips if tip.after.step_time_s <= most_s]

    leanest = min(estimates.all, key=lambda each: each.memory_bytes)
    if not outcome.fits and leanest.overrides and leanest.memory_bytes <= usable:
        after = _without_faults(leanest.change, engine)
        if after and after.fits:
            return [_worded(outcome, _Tip(leanest, leanest.change, after))]
    aim = "leaves enough room" if outcome.fits else "makes it fit"
    further = f"; {_FURTHER}" if estimates.was_cut_short and not thorough else ""
    return [f"No change that was tried {aim}{further}."]


def _without_faults(change: Change, engine: str) -> DescribedOutcome | None:
    """Replay a change. Faults take no memory, and may keep every rank from folding."""
    return replayed(change._replace(scenario=with_faults(change.scenario)), engine)


@gc_paused()
def _explore(estimates: Estimates, step_time_s: float) -> None:
    """Allow more GPUs first, as some number of them will do, and then look for alternatives."""
    estimates.search([Cost.GPUS, Cost.BATCH])
    best = estimates.search()
    if not best or best.time_s > _SLOW * step_time_s:
        for costs in ([Cost.HOST_MEMORY], [Cost.NUMERICS]):
            estimates.search(costs)
    estimates.search([Cost.PREPARATION])
    for key in best.keys if best else ():
        estimates.search(without=key)


def _kind(overrides: Overrides) -> int:
    """Return 0 for the same training on the same GPUs, 1 for other numerics, 2 for more GPUs."""
    costs = costs_of(overrides)
    return 2 if Cost.GPUS in costs else int(Cost.NUMERICS in costs)


def _candidates(estimates: Estimates, tips: list[_Tip]) -> Iterator[Estimate]:
    """Yield what is worth a replay: the best of each kind first, and nothing that adds to a tip."""
    given = [(_kind(tip.estimate.overrides), tip.after.step_time_s) for tip in tips]
    given_keys = [tip.estimate.overrides.keys() for tip in tips]
    kinds = {each: _kind(each.overrides) for each in estimates.fitting}
    for each in sorted(kinds, key=lambda each: (kinds[each] in dict(given), kinds[each])):
        keys = each.overrides.keys()
        is_new = keys and not any(other <= keys or keys <= other for other in given_keys)
        is_quicker = all(each.time_s < time_s for kind, time_s in given if kind < kinds[each])
        is_near = all(each.time_s < _SLOW * time_s for kind, time_s in given if not kind)
        if is_new and is_quicker and is_near:
            yield each


def _worded(before: DescribedOutcome, tip: _Tip) -> str:
    after = tip.after
    text = "Fits" if after.memory_verdict == "fits" else "Barely fits"
    text += f" on {after.gpus:,} GPUs" * (after.gpus != before.gpus)
    text += f" in {format_bytes(sum(after.fullest.peak))}"
    text += f", with a step of {format_time(after.step_time_s)}"
    text += " without faults" * bool(before.healthy)
    if before_s := (before.healthy or before).step_time_s:
        added = after.step_time_s / before_s - 1
        how = f"{abs(added):.1%} {'longer' if added > 0 else 'shorter'}"
        text += f" ({how if abs(added) >= 0.0005 else 'the same'})"
    costs = costs_of(tip.estimate.overrides)
    if caveats := [words for cost, words in _CAVEATS.items() if cost in costs]:
        text += f", but {' and '.join(caveats)}"
    return f"{text}: {as_flags(tip.change.overrides)}"
