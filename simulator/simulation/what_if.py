"""The same job with one thing changed, replayed to see what the change would gain."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any

from schedules.ops import Instruction, Program, Transfer, Workload
from simulator.engine.choice import no_progress
from simulator.errors import ScenarioError, refuse
from simulator.outcome.described import DescribedOutcome
from simulator.outcome.memory_verdict import memory_verdict
from simulator.scenario.resolve.setup import Setup
from simulator.simulation.changes import Settings, change_of, replayed
from simulator.simulation.jobs import Progress, simulate
from simulator.simulation.speedups import further_speedups, usual_speedups
from topologies.hardware.cluster import Cluster
from topologies.network import Network

NO_BUBBLE = "no bubble"
ADVICE, NO_HELP, EXPERIMENT = "advice", "no help", "thought experiment"  # the kinds of row
_LEAST_SAVING = 0.005  # of the step, for a change to be advised

Rewrite = Callable[[Workload], Workload] | None


def what_ifs(
    outcome: DescribedOutcome, progress: Progress = no_progress, engine: str = "auto"
) -> list[dict[str, Any]]:
    """A row for each change that applies to this job, the quickest first."""
    if outcome.job or outcome.abort:
        fix = "use the result of simulator.run; with several jobs, it speaks for the first"
        raise refuse("", "what-ifs need a scenario's first job, run to its end", fix)
    rows = []
    for name, setup, rewrite in _experiments(outcome.setup, outcome):
        progress(f"what if: {name}", None)
        with suppress(ScenarioError):  # a fault may name a rate that the change has done away with
            rows.append(_row(name, outcome, simulate(setup, rewrite=rewrite, engine=engine), None))
    usual = dict(usual_speedups(outcome))
    for name, settings in (*usual.items(), *further_speedups(outcome)):
        progress(f"what if: {name}", None)
        if not (change := change_of(outcome, settings)) or not (after := replayed(change, engine)):
            continue
        if name.endswith("overlap on") and after.span_ns == outcome.span_ns:
            continue  # this layout has nothing to run beside that traffic
        row = _row(name, outcome, after, change.settings)
        if row["kind"] == ADVICE or name in usual:
            rows.append(row)
    return sorted(rows, key=lambda row: row["step_time_s"])


def _row(
    name: str, before: DescribedOutcome, after: DescribedOutcome, settings: Settings | None
) -> dict[str, Any]:
    saving = 1 - after.step_time_s / before.step_time_s if before.step_time_s else 0.0
    helps = saving >= _LEAST_SAVING and _has_room(before, after)
    return {
        "change": name,
        "step_time_s": after.step_time_s,
        "saving": saving,
        "fits": after.fits,
        "memory_verdict": memory_verdict(after.fullest),
        "kind": EXPERIMENT if settings is None else ADVICE if helps else NO_HELP,
        "settings": None if settings is None else dict(settings),
    }


def _has_room(before: DescribedOutcome, after: DescribedOutcome) -> bool:
    """Whether a change leaves the job as likely to fit as it was, and within its limit."""
    asked = before.setup.pipeline.search and before.setup.pipeline.search.memory_limit_bytes
    if asked and before.fits and max(sum(rank.peak) for rank in after.classes) > asked:
        return False
    if not after.fits:
        return not before.fits and sum(after.fullest.peak) <= sum(before.fullest.peak)
    return memory_verdict(after.fullest) == "fits" or memory_verdict(before.fullest) != "fits"


def _experiments(setup: Setup, outcome: DescribedOutcome) -> Iterator[tuple[str, Setup, Rewrite]]:
    """Changes that no setting makes, which show what a cost amounts to."""
    if outcome.links.busiest is not None:
        faster = replace(setup.hardware, described=_doubled(setup.hardware.described))
        yield "links twice as fast", replace(setup, hardware=faster), None
    if setup.job.mesh.pp > 1:
        yield NO_BUBBLE, setup, _without_pipeline_waits


def _doubled(described: Cluster | Network) -> Cluster | Network:
    if isinstance(described, Cluster):
        scale_up, nic, host_link = (
            replace(cable, bandwidth=2 * cable.bandwidth)
            for cable in (described.scale_up, described.nic, described.host_link)
        )
        return replace(described, scale_up=scale_up, nic=nic, host_link=host_link)
    graph = described.graph.copy()
    for _, _, cable in graph.edges(data=True):
        cable["bandwidth"] *= 2
    return Network(graph)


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
