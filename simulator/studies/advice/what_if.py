"""The same job with one thing changed, replayed to see what the change would gain."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import Any, NamedTuple

from schedules.ops import Instruction, Program, Transfer, Workload
from simulator.engine.choice import no_progress
from simulator.errors import ScenarioError, refuse
from simulator.forks import on_two_cores
from simulator.outcome.advice import ADVICE, EXPERIMENT, NO_HELP
from simulator.outcome.described import DescribedOutcome
from simulator.scenario.read.source import Overrides
from simulator.scenario.resolve.setup import Setup
from simulator.simulation.abridged import simulate_briefly
from simulator.simulation.jobs import Progress
from simulator.simulation.sources import AnyOutcome, AnySetup, simulate_any
from simulator.studies.changes.applying import change_of, replayed
from simulator.studies.changes.moves import Cost, Move, costs_of, moves
from topologies.hardware.cluster import Cluster
from topologies.network import Network

Row = dict[str, Any]

_LEAST_SAVING = 0.005  # of the step, for a change to be advised
_NOTABLE = 0.02  # of the step, for a part of it to be worth a replay


class _Experiment(NamedTuple):
    """A change that no setting makes, which shows what a cost amounts to."""

    name: str
    setup: "AnySetup"
    rewrite: Callable[[Workload], Workload] | None = None
    caveat: str = ""


def what_ifs(
    outcome: AnyOutcome,
    progress: Progress = no_progress,
    engine: str = "auto",
    meanwhile: Callable[[], object] = lambda: None,
) -> list[Row]:
    """Return a row for each change that applies to this job, the quickest first.

    `meanwhile` is other work of the caller's, which a second core need not wait for.
    """
    if outcome.job or outcome.abort:
        fix = "use the result of simulator.run; with several jobs, it speaks for the first"
        raise refuse("", "what-ifs need a scenario's first job, run to its end", fix)
    trials: list[Callable[[], list[Row]]] = [
        partial(_experiment_rows, outcome, each, progress, engine) for each in _experiments(outcome)
    ]
    if isinstance(outcome, DescribedOutcome):
        trials += [partial(_move_rows, outcome, x, progress, engine) for x in _speedups(outcome)]
    return sorted(chain(*on_two_cores(trials, meanwhile)), key=lambda row: row["step_time_s"])


def _experiment_rows(
    outcome: AnyOutcome, experiment: _Experiment, progress: Progress, engine: str
) -> list[Row]:
    name, setup, rewrite, caveat = experiment
    progress(f"what if: {name}", None)
    try:
        if isinstance(setup, Setup):
            after: AnyOutcome = simulate_briefly(setup, rewrite=rewrite, engine=engine)
        else:
            after = simulate_any(setup, engine=engine)
        return [_row(name, outcome, after, None, caveat)]
    except ScenarioError:  # a fault may name a rate that the change has done away with
        return []


def _move_rows(
    outcome: DescribedOutcome, alike: list[Move], progress: Progress, engine: str
) -> list[Row]:
    """Moves of one name are made together, and give one row at most."""
    progress(f"what if: {alike[0].name}", None)
    usable = [move for move in alike if len(alike) == 1 or change_of(outcome, move.overrides)]
    overrides = {key: x for move in usable for key, x in move.overrides.items()}
    change = change_of(outcome, overrides) if overrides else None
    replay = change and replayed(change, engine)
    # An overlap changes nothing where the layout has no work to run beside that traffic.
    if not change or not replay or replay.span_ns == outcome.span_ns:
        return []
    caveat = "its time is spent beforehand" * (Cost.PREPARATION in costs_of(overrides))
    row = _row(usable[0].name, outcome, replay, change.overrides, caveat)
    return [row] * (row["kind"] == ADVICE or usable[0].is_usual)


def _speedups(outcome: DescribedOutcome) -> list[list[Move]]:
    """Return the moves that may shorten a part of this step, in groups of one name."""
    times_s = outcome.mean_breakdown_s | {"host": outcome.mean_host_wait_s} | outcome.phases_s
    named: dict[str, list[Move]] = {}
    for move in moves(outcome.setup):
        least_s = 0 if move.is_usual else _NOTABLE * outcome.step_time_s
        if any(times_s.get(part, 0) > least_s for part in move.shortens):
            named.setdefault(move.name, []).append(move)
    return list(named.values())


def _row(
    name: str,
    before: AnyOutcome,
    after: AnyOutcome,
    overrides: Overrides | None,
    caveat: str = "",
) -> Row:
    saving = 1 - after.step_time_s / before.step_time_s if before.step_time_s else 0.0
    helps = saving >= _LEAST_SAVING and _has_room(before, after)
    verdict = after.memory_verdict if after.knows_peak else None
    return {
        "change": name,
        "step_time_s": after.step_time_s,
        "saving": saving,
        "fits": after.fits if verdict else None,
        "memory_verdict": verdict,
        "kind": EXPERIMENT if overrides is None else ADVICE if helps else NO_HELP,
        "settings": overrides,
        "caveat": {"marginal": "marginal in memory", "over": "does not fit"}.get(
            verdict or "", caveat
        ),
    }


def _has_room(before: AnyOutcome, after: AnyOutcome) -> bool:
    """Say whether a change leaves the job as likely to fit as it was, and within its limit."""
    search = before.setup.pipeline.search if isinstance(before, DescribedOutcome) else None
    asked = search and search.memory_limit_bytes
    if asked and before.fits and max(sum(rank.peak) for rank in after.at_worst.classes) > asked:
        return False
    if not after.fits:
        return not before.fits and sum(after.fullest.peak) <= sum(before.fullest.peak)
    return after.memory_verdict == "fits" or before.memory_verdict != "fits"


def _experiments(outcome: AnyOutcome) -> Iterator[_Experiment]:
    """A recording has no settings, so these are all its what-ifs."""
    setup = outcome.setup
    if outcome.links.busiest is not None:
        faster = replace(setup.hardware, described=_doubled(setup.hardware.described))
        yield _Experiment("links twice as fast", replace(setup, hardware=faster))
    if not isinstance(setup, Setup):
        if (recording := setup.recording).host_s:
            steps = tuple(tuple(x._replace(host_s=0) for x in step) for step in recording.steps)
            at_once = replace(setup, recording=replace(recording, steps=steps))
            yield _Experiment("no host delays", at_once)
    elif setup.job.mesh.pp > 1:
        # Its gain is less than the mean rank's bubble wherever stages are uneven.
        caveat = "the busiest rank sets the pace"
        yield _Experiment("no bubble", setup, _without_pipeline_waits, caveat)


def _doubled(described: Cluster | Network) -> Cluster | Network:
    if isinstance(described, Cluster):
        scale_up, nic, host_link = (
            replace(cable, bandwidth=2 * cable.bandwidth)
            for cable in (described.scale_up, described.nic, described.host_link)
        )
        return replace(described, scale_up=scale_up, nic=nic, host_link=host_link)
    return replace(described, bandwidth=2 * described.bandwidth)


def _without_pipeline_waits(workload: Workload) -> Workload:
    """Stages still send and receive, but no pass waits for its input. The slowest sets the pace."""

    def freed(program: Program, instruction: Instruction) -> Instruction:
        def is_input(need: int) -> bool:
            op = program.instructions[need].op
            return isinstance(op, Transfer) and op.receives

        return instruction._replace(
            after=tuple(need for need in instruction.after if not is_input(need))
        )

    programs = (
        replace(p, instructions=tuple(freed(p, instruction) for instruction in p.instructions))
        for p in workload.programs
    )
    return replace(workload, programs=tuple(programs))
