"""The ways to lay out a generator, with what each costs at the least."""

from functools import cache
from typing import NamedTuple

import numpy as np

from schedules.generation.generator import Generator
from schedules.job import Job
from schedules.ops import NOTHING
from schedules.post_training.host_work import waking
from schedules.post_training.pools import written_by
from schedules.post_training.sharing import sharing_of
from schedules.post_training.sync import EVERYONE, sync_ops
from simulator.cost.memory import unfragmented_on
from simulator.engine.inputs import to_ns
from simulator.scenario.read.source import Overrides
from simulator.studies.changes.values import POOL
from simulator.studies.plan import choices
from simulator.studies.plan.bounds import communication
from simulator.studies.plan.bounds.generation import generating_ns
from simulator.studies.plan.space import Space
from topologies.routing.router import Router

_SLOWEST = 2  # the replicas with the longest response and with the most tokens come first
_USUAL_WEIGHTS = 0.4  # of a GPU's memory, beyond which an engineer would split them. Assumed


class Option(NamedTuple):
    """One layout of the generator. The default is that of a job that has none."""

    overrides: Overrides
    time_ns: float = 0
    sync_ns: float = 0
    runs_ahead: bool = False

    def step_ns(self, trainer_ns: float) -> float:
        """The least time of a step in which the trainer works for so long."""
        both_ns = max(trainer_ns, self.time_ns) if self.runs_ahead else trainer_ns + self.time_ns
        return both_ns + self.sync_ns


class Generators:
    """The generator's layouts on each share of the GPUs, worked out once."""

    def __init__(self, layouts: Space, router: Router) -> None:
        self._space, self._router, self._gpus = layouts, router, np.array(layouts.plain.gpus)
        self._known: dict[int, list[Option]] = {}
        self._generator = cache(self._build_generator)

    def options(self, mesh: Overrides) -> list[Option]:
        """The layouts to try beside this mesh of the trainer's, which must be valid."""
        if not self._space.generates:
            return [Option({})]
        if mesh[POOL] not in self._known:
            self._known[mesh[POOL]] = [self._priced(*each) for each in self._fitting(mesh)]
        return self._known[mesh[POOL]]

    def usual(self, mesh: Overrides) -> Overrides:
        """The least parallelism that leaves most of a GPU for the cache, or else the most."""
        fitting = self._fitting(mesh) if self._space.generates else []
        roomy = (x for x, job, own in fitting if own.weight_bytes <= _USUAL_WEIGHTS * job.gpu_bytes)
        return next(roomy, fitting[-1][0] if fitting else {})

    def _fitting(self, mesh: Overrides) -> list[tuple[Overrides, Job, Generator]]:
        """The degrees under which one sequence fits. If there are none, the leanest stands in."""
        valid = [
            (choice, job, self._generator(*choice.values()))
            for choice in choices.generators(self._space, mesh)
            if (job := self._space.job(mesh | choice))
        ]
        most = max(map(unfragmented_on, self._space.gpu_types))
        return [each for each in valid if each[2].reserved_bytes <= most] or valid[-1:]

    def _build_generator(self, tp: int, ep: int) -> Generator:
        job = self._space.plain.job
        keys = job.post_training and job.post_training.generation
        assert keys
        return Generator(job, keys.engine, tp, ep, keys.precision)

    def _priced(self, choice: Overrides, job: Job, generator: Generator) -> Option:
        """The cache is the largest that any trainer leaves, as less is taken to be no quicker."""
        post = job.post_training
        assert post
        ranks = np.arange(len(self._gpus))
        pool = ranks[-post.generator_gpus :]
        groups = generator.groups(pool) | {EVERYONE: ranks[None]}
        transfer_ns = communication.least_ns(
            cache(lambda r: communication.shapes_near(self._router, self._gpus, groups[r], pool)),
            self._space.cost_model(job),
        )
        sharing, replicas = sharing_of(job, generator, [NOTHING]), len(pool) // generator.gpus
        slowest = written_by(job, generator, sharing, replicas, _SLOWEST + 1)[0][:_SLOWEST]
        costs = self._space.cost_models(job)
        time_ns = max(generating_ns(each.ops, costs, transfer_ns) for each in slowest)
        sync = sync_ops(job, 0)
        on_host = () if generator.is_eager else (*waking(job) * sharing.sleeps, *sync.matching)
        sync_ns = sum(to_ns(costs[0].op_s(op)) for op in on_host)
        sync_ns += transfer_ns(sync.broadcast) if pool[0] else 0
        return Option(choice, time_ns, sync_ns, post.staleness > 0)
