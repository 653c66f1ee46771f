"""The summary's `memory_advice`: changes that were replayed and found to fit."""

from collections.abc import Iterator

from simulator.outcome.described import DescribedOutcome
from simulator.outcome.memory_verdict import MARGIN, memory_verdict
from simulator.outcome.outcome import usable_bytes
from simulator.simulation.changes import as_flags, replayed
from simulator.simulation.placed import gc_paused
from simulator.studies.advice import savings
from simulator.studies.advice.layouts import try_layouts
from simulator.studies.advice.search import Estimate, Search
from simulator.studies.advice.work import replay_work
from simulator.units import format_bytes, format_time

_STARTING_WORK = 1.0  # what any `clustersim run` takes to start, in the unit of work.py
_SMALL_WORK = 0.3  # of a replay, up to which a job that is just under the limit gets advice
_THOROUGH = 20  # times the work, under --what-if
_MOST_TIPS = 3
_CHEAP = 1.15  # times the step, under which one changed key leaves other layouts little work
_SLOW = 1.5  # times the step, from which other kinds of change are looked for too
_FURTHER = "`clustersim run --what-if` searches further"
_NOT_SEARCHED = (
    "No changes were tried, as the job is large and probably fits."
    " `clustersim run --what-if` searches for some that leave more room."
)


def fitting_advice(
    outcome: DescribedOutcome, engine: str = "auto", thorough: bool = False
) -> list[str]:
    """The quickest changes found that make a job fit, for about the work of the run itself."""
    if outcome.abort or memory_verdict(outcome.fullest) == "fits":
        return []
    pipelines = len(outcome.classes) / outcome.setup.job.mesh.pp
    own_work = replay_work(outcome.setup, pipelines)
    if outcome.fits and own_work > _SMALL_WORK and not thorough:
        return [_NOT_SEARCHED]
    work = (_STARTING_WORK + own_work) * (_THOROUGH if thorough else 1)
    usable = usable_bytes(outcome.fullest)
    search = Search(outcome, usable * (1 if outcome.fullest.gpu.is_ideal else 1 - MARGIN))
    _explore(search, outcome, work / 2)

    tips: list[tuple[Estimate, DescribedOutcome]] = []
    work_left, failures = work / 2, 0
    while len(tips) < _MOST_TIPS and (work_left > 0 or not tips) and failures < _MOST_TIPS:
        if not (estimate := next(_candidates(search, tips), None)):
            break
        work_left -= replay_work(estimate.change.setup, pipelines)
        if work_left < 0 and tips:
            break
        estimate = search.leaving_room(estimate)
        after = replayed(estimate.change, engine)
        if after and memory_verdict(after.fullest) == "fits":
            tips.append((estimate, after))
            continue
        # The estimates were too hopeful, so ask more of them.
        failures += 1
        search.discard(estimate, sum(after.fullest.peak) if after else None)
        if not tips:
            _explore(search, outcome, work / 4)
    if tips:
        tips.sort(key=lambda tip: (_kind(tip[0]), tip[1].step_time_s))
        most_s = _SLOW * tips[0][1].step_time_s
        return [_worded(outcome, *tip) for tip in tips if tip[1].step_time_s <= most_s]
    return _nothing_fits(outcome, search, engine, thorough)


@gc_paused()
def _explore(search: Search, outcome: DescribedOutcome, work: float) -> None:
    """Look for changes that keep all state on the same GPUs, and for others if those are slow.

    If the first kind cannot make the job fit, each other kind gets work of its own.
    """
    plain = savings.ON_THE_GPU
    search.work_left = 2 * work
    search.try_lower_limit()
    # A pipeline rules out most of what ZeRO-3 saves, so a step towards one can be a dead end.
    flat = [each for each in plain if each != savings.PIPELINE]
    found = search.descend(plain) or search.descend(flat)
    ran_out = search.was_cut_short
    search.work_left = max(search.work_left - work, 0) + work / 4
    if found:
        search.simplify(found)
    spare = search.work_left
    if not (found and len(found.steps) == 1 and found.time_s < _CHEAP * outcome.step_time_s):
        search.work_left = max(spare, work)
    try_layouts(search, outcome.setup)
    search.work_left = max(search.work_left, spare / 2)
    found = next(filter(search.fits, search.estimates), None)
    if not found or found.time_s > _SLOW * outcome.step_time_s:
        for extra in (savings.LOWER_PRECISION, savings.OFFLOAD, [savings.MORE_GPUS]):
            if not found and not ran_out:
                search.work_left = max(search.work_left, work / 2 if search.has_fit else work)
            if other := search.descend([*flat, *extra]):
                search.simplify(other)
    if not search.has_fit:
        search.work_left = 2 * work
        search.descend(savings.FAR_OVER)
    if not found:
        return
    for saving in (*plain, *savings.LOWER_PRECISION):
        search.alone(saving)
    for key in found.steps:
        if other := search.descend(plain, without=key):
            search.simplify(other)
    if other := search.descend([*plain, *savings.OFFLOAD]):
        search.simplify(other)


def _kind(estimate: Estimate) -> int:
    """0 if it is the same training on the same GPUs, 1 if its numerics differ, 2 for more GPUs."""
    if "cluster.gpus" in estimate.steps:
        return 2
    return int(any(key in estimate.steps for key in savings.NUMERICS_KEYS))


def _offloads(estimate: Estimate) -> bool:
    """Whether a change offloads. Its bound is too low, as a node's GPUs share links to the host."""
    return "training.offload" in estimate.steps


def _candidates(
    search: Search, tips: list[tuple[Estimate, DescribedOutcome]]
) -> Iterator[Estimate]:
    """What is worth a replay: the best of each kind first, and nothing that adds to another."""
    fitting = [each for each in search.estimates if search.fits(each)]
    given = [each._replace(time_s=after.step_time_s) for each, after in tips]
    kinds = {_kind(each) for each in given}
    for each in sorted(
        fitting, key=lambda each: (_kind(each) in kinds, _kind(each), _offloads(each))
    ):
        keys = each.steps.keys()
        if any(tip.steps.keys() <= keys or keys <= tip.steps.keys() for tip in given):
            continue
        is_quicker = all(each.time_s < tip.time_s for tip in given if _kind(tip) < _kind(each))
        is_near = all(each.time_s < _SLOW * tip.time_s for tip in given if not _kind(tip))
        if is_quicker and is_near:
            yield each


def _nothing_fits(
    outcome: DescribedOutcome, search: Search, engine: str, thorough: bool
) -> list[str]:
    """Says so, with the change that comes nearest if that is under the limit at all."""
    leanest = min(search.estimates, key=lambda each: each.memory_bytes, default=None)
    if leanest and not outcome.fits and leanest.memory_bytes <= usable_bytes(outcome.fullest):
        after = replayed(leanest.change, engine)
        if after and after.fits:
            return [_worded(outcome, leanest, after)]
    aim = "leaves enough room" if outcome.fits else "makes it fit"
    further = f"; {_FURTHER}" if search.was_cut_short and not thorough else ""
    return [f"No change that was tried {aim}{further}."]


def _worded(before: DescribedOutcome, estimate: Estimate, after: DescribedOutcome) -> str:
    steps, peak = estimate.steps, format_bytes(sum(after.fullest.peak))
    text = "Fits" if memory_verdict(after.fullest) == "fits" else "Barely fits"
    text += f" on {after.gpus:,} GPUs" * (after.gpus != before.gpus)
    text += f" in {peak}, with a step of {format_time(after.step_time_s)}"
    if before.step_time_s:
        added = after.step_time_s / before.step_time_s - 1
        how = f"{abs(added):.1%} {'longer' if added > 0 else 'shorter'}"
        text += f" ({how if abs(added) >= 0.0005 else 'the same'})"
    caveats = {
        "changes the numerics": any(key in steps for key in savings.NUMERICS_KEYS),
        "enlarges the batch": "batch.global" in steps,
        "needs host memory, which is not checked": _offloads(estimate),
    }
    if named := [caveat for caveat, holds in caveats.items() if holds]:
        text += f", but {' and '.join(named)}"
    return f"{text}: {as_flags(estimate.change.settings)}"
