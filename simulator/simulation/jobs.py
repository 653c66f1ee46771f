"""Joins a setup's op streams to its network, and replays them."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

from schedules.build.batches import has_uneven_documents
from schedules.build.draws import draws_of
from schedules.ops import Workload
from simulator.engine.choice import Progress as Progress
from simulator.engine.choice import check_engine
from simulator.engine.inputs import Conditions, Placed
from simulator.engine.record import Record
from simulator.faults.injection import Injection, conditions_of, injections_of
from simulator.interpreter import gc_paused
from simulator.outcome.described import DescribedOutcome
from simulator.outcome.ranks import read_all
from simulator.scenario.resolve.setup import Setup
from simulator.simulation.auto.choice import with_searched_schedules
from simulator.simulation.placed import (
    evened_workload,
    placed,
    repeating_workload,
    run_jobs,
    warn_of_long_waits,
    worst_workload,
)
from simulator.simulation.size import Size, engine_for, size_of
from topologies.routing.router import Router

Rewrite = Callable[[Workload], Workload]


def simulate(
    setup: Setup,
    fold: bool = True,
    fuse: bool = True,
    progress: Progress = warn_of_long_waits,
    rewrite: Rewrite | None = None,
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
        jobs = _written(setups, rewrite, fold, engine, progress)
        progress("building the network", None)
        hosts = any(each.job.uses_host_memory for each in setups)
        hosts |= any(program.host_bytes for job in jobs for program in job.workload.programs)
        router = setup.hardware.router(hosts)
        injections = injections_of(setup, router.network)
        replays = _Replays(setups, jobs, router, injections, rewrite, fold, fuse, progress, engine)
        first, *others = (replace(each, adviser=adviser) for each in replays.outcomes())
        first = replace(first, neighbours=tuple(others))
        for outcome in (first, *others):
            # Every summary needs these, so they are read while progress is still shown.
            read_all(outcome.classes, lambda done: progress("reading the record", done))
        return first


def _written(
    setups: Sequence[Setup], rewrite: Rewrite | None, fold: bool, engine: str, progress: Progress
) -> list[Placed]:
    """Every job's op streams. If nothing will fold, a run that is too large is refused early."""
    scenario = setups[0].scenario
    jitters = any(fault.sigma for fault in scenario.faults)
    keeps_all = not fold or jitters or scenario.cluster.fabric.routing == "ecmp"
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
    return jobs


@dataclass(frozen=True)
class _Replays:
    """The replays of one scenario's jobs. Its methods take a job by its number, `n`."""

    setups: Sequence[Setup]
    jobs: Sequence[Placed]
    router: Router
    injections: Sequence[Injection]
    rewrite: Rewrite | None
    fold: bool
    fuse: bool
    progress: Progress
    engine: str

    def outcomes(self) -> Iterator[DescribedOutcome]:
        """Each job's outcome, with the other replays that it is compared with."""
        jobs, everyone = self.jobs, range(len(self.jobs))
        conditions = conditions_of(self.injections, self.setups[0].scenario.timeout)
        record = self._run(jobs, conditions)
        healthy = self._run(jobs, Conditions(), "without faults, ") if self.injections else None
        for n, setup in enumerate(self.setups):
            alone = even = None
            if len(jobs) > 1:
                alone_record = self._run([jobs[n]], conditions, f"for job {n} alone, ")
                alone = self._over_draws(n, [n], conditions, alone_record)
            if has_uneven_documents(setup.job) and not (self.rewrite or setup.job.diloco):
                evened = evened_workload(setup, 1 + setup.warmup_steps)
                even = self._by_itself(n, evened, "with even microbatches, ")
            worst = worst_workload(setup)
            yield replace(
                self._over_draws(n, everyone, conditions, record),
                injections=self.injections,
                healthy=self._over_draws(n, everyone, Conditions(), healthy) if healthy else None,
                alone_step_s=alone.step_time_s if alone else None,
                even_step_s=even.step_time_s if even else None,
                worst=self._by_itself(n, worst, "for the worst step, ") if worst else None,
                cluster_jobs=jobs,
            )

    def _run(self, jobs: Sequence[Placed], conditions: Conditions, why: str = "") -> Record:
        def progress(doing: str, done: float | None) -> None:
            self.progress(why + doing, done)

        return run_jobs(self.router, jobs, conditions, self.fold, self.fuse, progress, self.engine)

    def _with_ops(self, n: int, workload: Workload) -> Placed:
        rewritten = self.rewrite(workload) if self.rewrite and not n else workload
        return replace(self.jobs[n], workload=rewritten)

    def _by_itself(self, n: int, workload: Workload, why: str) -> DescribedOutcome:
        job = self._with_ops(n, workload)
        record = self._run([job], Conditions(), why)
        return replace(DescribedOutcome.of(self.setups[n], record, job), steps=1)

    def _over_draws(
        self, n: int, among: Sequence[int], conditions: Conditions, record: Record
    ) -> DescribedOutcome:
        """Job n's part of a record of the jobs `among`, with its draws replayed likewise."""
        setup, place = self.setups[n], among.index(n)
        shown = DescribedOutcome.of(setup, record, self.jobs[n], job=place)
        kinds = _kinds_of_step(setup)
        is_first = setup.steps == 1 or not has_uneven_documents(setup.job)
        if shown.abort or (is_first and len(kinds) == 1):
            return shown
        found = [(kinds[0][0], shown)] if is_first else []
        for share, own, step in kinds[len(found) :]:
            # Only these make steps differ.
            differ = self.injections or len(among) > 1 or own.first_sync is not None
            steps = setup.steps if differ else 1
            job = self._with_ops(n, repeating_workload(own, step, steps))
            jobs = [job if k == n else self.jobs[k] for k in among]
            record = self._run(jobs, conditions, "for other steps, ")
            outcome = replace(DescribedOutcome.of(setup, record, job, job=place), steps=steps)
            found += [] if outcome.abort else [(share, outcome)]
        return replace(shown, draws=tuple(found))


def _kinds_of_step(setup: Setup) -> list[tuple[float, Setup, int]]:
    """Each kind of step, as its share of a run, its setup, and the step whose data it has.

    DiLoCo's inner steps are all alike, so one replay stands for the rest of the period.
    """
    share, orders = setup.replayed_share, setup.pipeline.orders
    parts = [(share, setup), *[(1 - share, replace(setup, syncs=False))] * (share < 1)]
    draws = draws_of(setup.job, orders)
    return [(part * draw.share, own, draw.step) for part, own in parts for draw in draws]


def _passes(setup: Setup) -> int:
    """The number of passes of all ranks together. Their transfers come on top."""
    replicas = len(setup.gpus) // setup.job.mesh.pp
    return sum(map(len, setup.pipeline.orders)) * replicas * setup.steps
