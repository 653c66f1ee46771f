"""Puts a job's op streams on its GPUs, and replays jobs that are so placed."""

import warnings
from collections.abc import Sequence

import numpy as np

from schedules.build.batches import Shapes, has_uneven_documents, mean_shape
from schedules.build.draws import draws_of, in_flight, longest_shapes
from schedules.ops import Workload
from schedules.post_training.rollouts import largest_shape, microbatches_of
from schedules.step import build_workload
from simulator.engine.choice import LongWait, Progress, replay
from simulator.engine.fold.classes import build_system
from simulator.engine.inputs import Conditions, Placed, to_ns
from simulator.engine.record import Record
from simulator.errors import refuse
from simulator.scenario.resolve.setup import Setup
from simulator.simulation.size import engine_for, size_of
from topologies.network import TopologyError
from topologies.routing.router import Router

_MOST_DISTINCT_STEPS = 8  # each has its own ops, so a longer run repeats them


def warn_of_long_waits(doing: str, done: float | None) -> None:
    """A `Progress` that only warns of a long wait. Python shows each warning once."""
    if isinstance(doing, LongWait):
        warnings.warn(str(doing), RuntimeWarning, stacklevel=1)


def placed(setup: Setup) -> Placed:
    """The job's op streams, on its GPUs. With uneven data, the first measured step is typical."""
    job, orders, warmup = setup.job, setup.pipeline.orders, setup.warmup_steps
    steps, typical = setup.steps + warmup, draws_of(job, orders)[0].step
    distinct = min(setup.steps, _MOST_DISTINCT_STEPS) if has_uneven_documents(job) else 1
    drawn = [typical + (n - warmup) % distinct for n in range(distinct)]
    workload = build_workload(
        job, orders, setup.pipeline.split, steps, None, drawn, setup.first_sync
    )
    return Placed(workload, np.array(setup.gpus), to_ns(setup.section.start), setup.cost_model)


def run_jobs(
    router: Router,
    jobs: Sequence[Placed],
    conditions: Conditions,
    fold: bool = True,
    fuse: bool = True,
    progress: Progress = warn_of_long_waits,
    engine: str = "auto",
) -> Record:
    """Folds and replays jobs that are already placed, unless they are too large."""
    progress("routing and folding", None)
    try:
        system = build_system(router, jobs, conditions, fold)
    except TopologyError as error:
        fix = "add the missing link"
        if router.has_node_off_a_rail:
            fix = (
                "a node has no GPU on some rail, and needs one where rails do not meet:"
                " give the cluster whole nodes, and the job fewer GPUs with placement.gpus"
            )
        raise refuse("cluster", str(error), fix) from None
    engine = engine_for(size_of(rank.program for rank in system.ranks), engine)
    return replay(system, engine, fuse, progress)


def repeating_workload(setup: Setup, step: int, steps: int, first_only: bool = False) -> Workload:
    """The job's op streams, if every step had the data of this step of its sample."""
    orders, split = setup.pipeline.orders, setup.pipeline.split
    steps += setup.warmup_steps
    return build_workload(
        setup.job, orders, split, steps, None, [step], setup.first_sync, first_only
    )


def worst_workload(setup: Setup) -> Workload | None:
    """The step of a run that takes the most memory, or None if all take the same."""
    job, orders = setup.job, setup.pipeline.orders
    if job.post_training and job.post_training.generation:
        data: list[Shapes] = [(largest_shape(job, microbatches_of(orders)),)]
    elif job.packing == "padded" and has_uneven_documents(job):
        data = [longest_shapes(job, in_flight(orders))] * job.mesh.dp
    else:
        return None
    return build_workload(job, orders, setup.pipeline.split, 1 + setup.warmup_steps, data)


def evened_workload(setup: Setup, steps: int) -> Workload:
    """Every microbatch has the run's mean tokens and attention."""
    job = setup.job
    data = [[mean_shape(job)] * job.microbatches] * job.mesh.dp
    return build_workload(job, setup.pipeline.orders, setup.pipeline.split, steps, data)
