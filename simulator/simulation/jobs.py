"""Joins a setup's op streams to its network, and replays them."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from schedules.build.batches import has_uneven_documents
from schedules.build.draws import draws_of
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
    repeating_workload,
    run_jobs,
    warn_of_long_waits,
    worst_workload,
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
    Uneven data takes a replay for each draw, and one of the worst step for its memory.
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

        def with_ops(n: int, workload: Workload) -> Placed:
            return replace(jobs[n], workload=rewrite(workload) if rewrite and not n else workload)

        jobs[0] = with_ops(0, jobs[0].workload)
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

        def by_itself(n: int, workload: Workload, why: str) -> DescribedOutcome:
            job = with_ops(n, workload)
            record = run([job], Conditions(), why)
            return replace(DescribedOutcome.of(setups[n], record, job), steps=1)

        def over_draws(
            n: int, among: Sequence[int], conditions: Conditions, record: Record
        ) -> DescribedOutcome:
            """Job n's part of a record of the jobs `among`, with its draws replayed likewise."""
            each, place = setups[n], among.index(n)
            shown = DescribedOutcome.of(each, record, jobs[n], job=place)
            kinds = _kinds_of_step(each)
            is_first = each.steps == 1 or not has_uneven_documents(each.job)
            if shown.abort or (is_first and len(kinds) == 1):
                return shown
            found = [(kinds[0][0], shown)] if is_first else []
            for share, own, step in kinds[len(found) :]:
                # Only these make steps differ.
                differ = injections or len(among) > 1 or own.first_sync is not None
                steps = each.steps if differ else 1
                job = with_ops(n, repeating_workload(own, step, steps))
                record = run(
                    [job if k == n else jobs[k] for k in among], conditions, "for other steps, "
                )
                outcome = replace(DescribedOutcome.of(each, record, job, job=place), steps=steps)
                found += [] if outcome.abort else [(share, outcome)]
            return replace(shown, draws=tuple(found))

        everyone, record = range(len(jobs)), run(jobs, conditions)
        healthy = run(jobs, Conditions(), "without faults, ") if injections else None
        outcomes: list[DescribedOutcome] = []
        for n, each in reversed(list(enumerate(setups))):
            alone = even = None
            if setup.neighbours:
                alone_record = run([jobs[n]], conditions, f"for job {n} alone, ")
                alone = over_draws(n, [n], conditions, alone_record)
            if has_uneven_documents(each.job) and not (rewrite or each.job.diloco):
                evened = evened_workload(each, 1 + each.warmup_steps)
                even = by_itself(n, evened, "with even microbatches, ")
            worst = worst_workload(each)
            outcome = replace(
                over_draws(n, everyone, conditions, record),
                injections=injections,
                healthy=over_draws(n, everyone, Conditions(), healthy) if healthy else None,
                alone_step_s=alone.step_time_s if alone else None,
                even_step_s=even.step_time_s if even else None,
                worst=by_itself(n, worst, "for the worst step, ") if worst else None,
                neighbours=() if n else tuple(outcomes),
                adviser=adviser,
                cluster_jobs=jobs,
            )
            _read(outcome, progress)
            outcomes.insert(0, outcome)
        return outcomes[0]


def _kinds_of_step(setup: Setup) -> list[tuple[float, Setup, int]]:
    """Each kind of step, as its share of a run, its setup, and the step whose data it has.

    DiLoCo's inner steps are all alike, so one replay stands for the rest of the period.
    """
    share, orders = setup.replayed_share, setup.pipeline.orders
    parts = [(share, setup), *[(1 - share, replace(setup, syncs=False))] * (share < 1)]
    draws = draws_of(setup.job, orders)
    return [(part * draw.share, own, draw.step) for part, own in parts for draw in draws]


def _read(outcome: DescribedOutcome, progress: Progress) -> None:
    """Works out what every summary needs now, while progress is shown and the collector paused."""
    for done, rank in enumerate(outcome.classes):
        progress("reading the record", done / len(outcome.classes))
        _ = rank.usage, rank.time_ns


def _passes(setup: Setup) -> int:
    """The number of passes of all ranks together. Their transfers come on top."""
    replicas = len(setup.gpus) // setup.job.mesh.pp
    return sum(map(len, setup.pipeline.orders)) * replicas * setup.steps
