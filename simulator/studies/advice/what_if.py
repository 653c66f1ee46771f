"""The same job with one thing changed, replayed to see what the change would gain."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

from schedules.ops import Instruction, Program, Transfer, Workload
from simulator.engine.choice import no_progress
from simulator.errors import ScenarioError, refuse
from simulator.outcome.advice import ADVICE, EXPERIMENT, NO_HELP
from simulator.outcome.described import DescribedOutcome
from simulator.outcome.recorded import RecordedOutcome
from simulator.scenario.read.source import Overrides
from simulator.scenario.resolve.setup import Setup
from simulator.simulation.jobs import Progress, simulate
from simulator.simulation.sources import AnyOutcome, simulate_any
from simulator.studies.changes.applying import change_of, replayed
from simulator.studies.changes.moves import Cost, Move, costs_of, moves
from topologies.hardware.cluster import Cluster
from topologies.network import Network

_LEAST_SAVING = 0.005  # of the step, for a change to be advised
_NOTABLE = 0.02  # of the step, for a part of it to be worth a replay


class _Experiment(NamedTuple):
    """A change that no setting makes, which shows what a cost amounts to."""

    name: str
    setup: Setup
    rewrite: Callable[[Workload], Workload] | None = None
    caveat: str = ""


def what_ifs(
    outcome: AnyOutcome, progress: Progress = no_progress, engine: str = "auto"
) -> list[dict[str, Any]]:
    """Return a row for each change that applies to this job, the quickest first."""
    if outcome.job or outcome.abort:
        fix = "use the result of simulator.run; with several jobs, it speaks for the first"
        raise refuse("", "what-ifs need a scenario's first job, run to its end", fix)
    if isinstance(outcome, RecordedOutcome):
        return _of_recording(outcome, progress, engine)
    rows = []
    for name, setup, rewrite, caveat in _experiments(outcome):
        progress(f"what if: {name}", None)
        with suppress(ScenarioError):  # a fault may name a rate that the change has done away with
            after = simulate(setup, rewrite=rewrite, engine=engine)
            rows.append(_row(name, outcome, after, None, caveat))
    for move in _speedups(outcome):
        progress(f"what if: {move.name}", None)
        change = change_of(outcome, move.overrides)
        replay = change and replayed(change, engine)
        # An overlap changes nothing where the layout has no work to run beside that traffic.
        if change and replay and replay.span_ns != outcome.span_ns:
            caveat = "its time is spent beforehand" * (Cost.PREPARATION in costs_of(move.overrides))
            row = _row(move.name, outcome, replay, change.overrides, caveat)
            rows += [row] * (row["kind"] == ADVICE or move.is_usual)
    return sorted(rows, key=lambda row: row["step_time_s"])


def _of_recording(
    outcome: RecordedOutcome, progress: Progress, engine: str
) -> list[dict[str, Any]]:
    """A recording has no settings, so its what-ifs are all experiments."""
    setup, recording = outcome.setup, outcome.setup.recording
    experiments = {}
    if outcome.links.busiest is not None:
        faster = replace(setup.hardware, described=_doubled(setup.hardware.described))
        experiments["links twice as fast"] = replace(setup, hardware=faster)
    if recording.host_s:
        steps = tuple(tuple(work._replace(host_s=0) for work in step) for step in recording.steps)
        experiments["no host delays"] = replace(setup, recording=replace(recording, steps=steps))
    rows = []
    for name, changed in experiments.items():
        progress(f"what if: {name}", None)
        with suppress(ScenarioError):  # a fault may name a rate that the change has done away with
            rows.append(_row(name, outcome, simulate_any(changed, engine=engine), None))
    return sorted(rows, key=lambda row: row["step_time_s"])


def _speedups(outcome: DescribedOutcome) -> Iterator[Move]:
    """Yield the moves that may shorten a part of this step. Those of one name are made together."""
    times_s = outcome.mean_breakdown_s | {"host": outcome.mean_host_wait_s} | outcome.phases_s
    named: dict[str, list[Move]] = {}
    for move in moves(outcome.setup):
        least_s = 0 if move.is_usual else _NOTABLE * outcome.step_time_s
        if any(times_s.get(part, 0) > least_s for part in move.shortens):
            named.setdefault(move.name, []).append(move)
    for alike in named.values():
        usable = [move for move in alike if change_of(outcome, move.overrides)]
        if overrides := {key: x for move in usable for key, x in move.overrides.items()}:
            yield usable[0]._replace(overrides=overrides)


def _row(
    name: str,
    before: AnyOutcome,
    after: AnyOutcome,
    overrides: Overrides | None,
    caveat: str = "",
) -> dict[str, Any]:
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


def _experiments(outcome: DescribedOutcome) -> Iterator[_Experiment]:
    setup = outcome.setup
    if outcome.links.busiest is not None:
        faster = replace(setup.hardware, described=_doubled(setup.hardware.described))
        yield _Experiment("links twice as fast", replace(setup, hardware=faster))
    if setup.job.mesh.pp > 1:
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
