"""Joins a setup's op streams to its network, and replays them."""

import gc
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache

import numpy as np

from schedules.workload import build_workload
from simulator.engine.folding import build_system
from simulator.engine.inputs import Conditions, Placed
from simulator.engine.replay import Record, replay
from simulator.errors import refuse
from simulator.outcome.outcome import Outcome
from simulator.scenario.setup import Setup
from topologies.cluster import Cluster
from topologies.network import Network, TopologyError
from topologies.presets import build_graph
from topologies.routing import Router, Routing

Progress = Callable[[str, float | None], None]  # what is being done, and how far it has got


def _silent(doing: str, done: float | None) -> None:
    pass


def simulate(
    setup: Setup, fold: bool = True, fuse: bool = True, progress: Progress = _silent
) -> Outcome:
    with _gc_paused(), setup.source.locating():
        progress("building the network", None)
        router = _router(setup.cluster, bool(setup.job.offload))
        progress("writing the op streams", None)
        steps = setup.scenario.steps + setup.warmup_steps
        workload = build_workload(setup.job, setup.pipeline.orders, setup.pipeline.split, steps)
        jobs = [Placed(workload, np.arange(setup.cluster.gpus))]
        record = run_jobs(router, jobs, Conditions(), fold, fuse, progress)
        progress("reading the record", None)
        outcome = Outcome(setup.name, record, workload, setup)
        outcome.classes  # noqa: B018 - worked out here, while the collector is paused
        return outcome


def run_jobs(
    router: Router,
    jobs: Sequence[Placed],
    conditions: Conditions,
    fold: bool = True,
    fuse: bool = True,
    progress: Progress = _silent,
) -> Record:
    progress("routing and folding", None)
    try:
        system = build_system(router, jobs, conditions, fold)
    except TopologyError as error:
        raise refuse("cluster", str(error), "add the missing link") from None
    doing = f"replaying {len(system.actors):,} ranks"
    return replay(system, fuse, lambda done: progress(doing, done))


@lru_cache(maxsize=2)
def _router(cluster: Cluster, hosts: bool) -> Router:
    """Kept, with its routes, for the next run on the same cluster."""
    return Router(Network(build_graph(cluster, hosts)), Routing())


@contextmanager
def _gc_paused() -> Iterator[None]:
    """A replay makes millions of objects and drops few; scanning them would double its time."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
