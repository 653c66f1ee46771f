"""Joins a setup's op streams to its network, and replays them."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

from schedules.build.batches import uneven_parts
from schedules.ops import Workload
from simulator.engine.choice import Progress as Progress
from simulator.engine.choice import check_engine
from simulator.engine.inputs import Conditions, Placed
from simulator.engine.record import Record
from simulator.faults.injection import conditions_of, injections_of
from simulator.outcome.described import DescribedOutcome
from simulator.scenario.resolve.setup import Setup
from simulator.simulation.auto.choice import with_searched_schedules
from simulator.simulation.placed import (
    evened_workload,
    gc_paused,
    placed,
    run_jobs,
    warn_of_long_waits,
)
from simulator.simulation.size import Size, engine_for, size_of


def simulate(
    setup: Setup,
    fold: bool = True,
    fuse: bool = True,
    progress: Progress = warn_of_long_waits,
    rewrite: Callable[[Workload], Workload] | None = None,
    engine: str = "auto",
    adviser: Callable[[DescribedOutcome], list[str]] | None = None,
) -> DescribedOutcome:
    """The first job's outcome, which holds those of any others.

    Jobs that share a cluster are also run alone, and a run with faults is also run without.
    `rewrite` may change the first job's op streams before they are replayed.
    """
    check_engine(engine)
    with gc_paused(), setup.source.locating():
        injections_of(setup, None)
        setup = with_searched_schedules(setup, progress)
        setups = (setup, *setup.neighbours)
        jitters = any(fault.sigma for fault in setup.scenario.faults)
        # If nothing will fold, the size is known before long programs or a large network are built.
        keeps_all = not fold or jitters or setup.scenario.cluster.fabric.routing == "ecmp"
        if keeps_all:
            passes = sum(map(_passes, setups))
            engine_for(Size(sum(len(each.gpus) for each in setups), *[passes] * 3), engine)
        progress("writing the op streams", None)
        jobs = [placed(each) for each in setups]
        if rewrite:
            jobs[0] = replace(jobs[0], workload=rewrite(jobs[0].workload))
        if keeps_all:
            programs = [job.workload.programs[n] for job in jobs for n in job.workload.program_of]
            engine_for(size_of(programs), engine)
        progress("building the network", None)
        router = setup.hardware.router(hosts=any(each.job.uses_host_memory for each in setups))
        injections = injections_of(setup, router.network)
        conditions = conditions_of(injections, setup.scenario.timeout)

        def run(jobs: Sequence[Placed], conditions: Conditions, why: str = "") -> Record:
            return run_jobs(
                router, jobs, conditions, fold, fuse, lambda s, x: progress(why + s, x), engine
            )

        record = run(jobs, conditions)
        healthy = run(jobs, Conditions(), "without faults, ") if injections else None
        outcomes: list[DescribedOutcome] = []
        for n, (each, job) in reversed(list(enumerate(zip(setups, jobs)))):
            alone = run([job], conditions, f"for job {n} alone, ") if setup.neighbours else None
            even = None
            if uneven_parts(each.job) and not rewrite:
                steps = each.scenario.steps + each.warmup_steps
                evened = replace(job, workload=evened_workload(each, steps))
                even = run([evened], Conditions(), "with even microbatches, ")
            part_of = partial(DescribedOutcome.of, each, placed=job, job=n)
            outcome = part_of(
                record,
                injections=injections,
                healthy=part_of(healthy) if healthy else None,
                alone_step_s=part_of(alone, job=0).step_time_s if alone else None,
                even_step_s=part_of(even, job=0).step_time_s if even else None,
                neighbours=() if n else tuple(outcomes),
                adviser=adviser,
                cluster_jobs=jobs,
            )
            _read(outcome, progress)
            outcomes.insert(0, outcome)
        return outcomes[0]


def _read(outcome: DescribedOutcome, progress: Progress) -> None:
    """Works out what every summary needs now, while progress is shown and the collector paused."""
    for done, rank in enumerate(outcome.classes):
        progress("reading the record", done / len(outcome.classes))
        _ = rank.usage, rank.time_ns


def _passes(setup: Setup) -> int:
    """The number of passes of all ranks together. Their transfers come on top."""
    replicas = len(setup.gpus) // setup.job.mesh.pp
    return sum(map(len, setup.pipeline.orders)) * replicas * setup.scenario.steps
