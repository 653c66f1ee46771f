"""The same job with one thing changed, replayed to see what the change would gain."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from schedules.ops import AXES, Instruction, Program, Transfer, Workload
from simulator.errors import ScenarioError, refuse
from simulator.outcome.memory_verdict import memory_verdict
from simulator.outcome.outcome import Outcome
from simulator.scenario.resolve.pipeline import resolve_pipeline
from simulator.scenario.resolve.setup import Setup
from simulator.simulation.jobs import Progress, simulate
from topologies.hardware.cluster import Cluster
from topologies.network import Network

NO_BUBBLE = "no bubble"

Rewrite = Callable[[Workload], Workload] | None


def what_ifs(
    outcome: Outcome, progress: Progress = lambda doing, done: None, engine: str = "auto"
) -> list[dict[str, Any]]:
    """A row for each change that applies to this job, the quickest first."""
    if outcome.setup is None or outcome.job or outcome.abort:
        fix = "use the result of simulator.run; with several jobs, it speaks for the first"
        raise refuse("", "what-ifs need a scenario's first job, run to its end", fix)
    rows = []
    for name, setup, rewrite in _changes(outcome.setup, outcome):
        progress(f"what if: {name}", None)
        try:
            changed = simulate(setup, rewrite=rewrite, engine=engine)
        except ScenarioError:  # a fault may name a rate or link that the change has done away with
            continue
        if name.endswith("overlap on") and changed.span_ns == outcome.span_ns:
            continue  # this layout has nothing to run beside that traffic
        rows.append(
            {
                "change": name,
                "step_time_s": changed.step_time_s,
                "saving": 1 - changed.step_time_s / outcome.step_time_s
                if outcome.step_time_s
                else 0.0,
                "fits": changed.fits,
                "memory_verdict": memory_verdict(changed.fullest),
            }
        )
    return sorted(rows, key=lambda row: row["step_time_s"])


def _changes(setup: Setup, outcome: Outcome) -> Iterator[tuple[str, Setup, Rewrite]]:
    job = setup.job
    if outcome.links.busiest is not None:
        faster = replace(setup.hardware, described=_doubled(setup.hardware.described))
        yield "links twice as fast", replace(setup, hardware=faster), None
    if job.mesh.pp > 1:
        yield NO_BUBBLE, setup, _without_pipeline_waits
    exposed = {axis for axis in AXES if outcome.mean_breakdown_s[axis]} - job.overlap
    # Hiding all-to-alls takes SMs and may not pay, so it is tried apart from the rest.
    for name, axes in (("overlap on", exposed - {"ep"}), ("expert overlap on", exposed & {"ep"})):
        if axes:
            overlapped = replace(job, overlap=job.overlap | axes)
            pipeline = resolve_pipeline(
                setup.section, overlapped, setup.cost_model, setup.source, []
            )
            yield name, replace(setup, job=overlapped, pipeline=pipeline), None
    if job.recompute != "none":
        plain = replace(job, recompute="none", recompute_modules=frozenset())
        yield "no recomputation", replace(setup, job=plain), None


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
