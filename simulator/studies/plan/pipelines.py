"""The schedules and splits of each pipeline, worked out once for all the layouts that have it."""

from contextlib import suppress
from dataclasses import replace
from functools import cache, lru_cache

import numpy as np

from schedules.job import Job
from schedules.mesh import Mesh
from schedules.pipelines.actions import Orders, ScheduleError
from schedules.pipelines.registry import SCHEDULES, orders_of
from simulator.errors import ScenarioError
from simulator.scenario.resolve.pipeline import microbatch_multiple, resolve_pipeline, split_of
from simulator.studies.plan import choices
from simulator.studies.plan.bounds import path, work
from simulator.studies.plan.space import Space
from topologies.network import Floats

_GRAPHS_KEPT = 200

OrdersKey = tuple[int, int, int]  # ranks, microbatches, and the place among the schedules


class Pipelines:
    """A schedule is known by its place in `schedules(pp)`."""

    def __init__(self, layouts: Space) -> None:
        self._space = layouts
        self.schedules = cache(lambda pp: list(choices.schedules(layouts, pp)))
        self.pass_counts, self.multiple = cache(self._count_passes), cache(self._find_multiple)
        self.graph = lru_cache(_GRAPHS_KEPT)(
            lambda key, stages: path.pass_graph(self._orders(*key), stages)
        )
        self.waits = cache(self._find_waits)
        self._known_splits: dict[object, dict[tuple[int, ...], object]] = {}
        self.may_pair, self.may_split_backward = self._habits()

    def _habits(self) -> tuple[bool, bool]:
        """Whether any schedule may pair passes, and split a backward. Four ranks show both."""
        names = self._space.values("parallel.schedule", SCHEDULES)
        if not all(isinstance(name, str) and name in SCHEDULES for name in names):
            return True, True
        paired = bool(self._space.experts) or "ep" in self._space.plain.job.overlap
        every = [
            work.pass_counts(orders_of(name, 4, 8, SCHEDULES[name].chunks, "", None, paired))
            for name in names
        ]
        return any(x.has_pairs for x in every), any("IW" in x.backwards for x in every)

    def _find_waits(self, pp: int, microbatches: int) -> Floats:
        """The fewest layers that run before the mean rank begins, and after it ends.

        Whatever the split, only the first of the stages before it may have none.
        """
        every = (self.pass_counts(pp, microbatches, n) for n in range(len(self.schedules(pp))))
        stages = np.array(
            [(x.first_stage, x.last_stage) for x in every if x] or np.zeros((1, 2, 1))
        )
        return np.asarray(np.maximum(stages - 1, 0).mean(axis=2).min(axis=0))

    def _find_multiple(self, pp: int, number: int) -> int:
        choice = self.schedules(pp)[number] | {"parallel.pp": pp}
        return microbatch_multiple(self._space.section(choice).parallel)

    def _orders(self, pp: int, microbatches: int, number: int) -> Orders:
        layouts, plain = self._space, self._space.plain.job
        section = layouts.section(self.schedules(pp)[number])
        parallel = section.parallel
        if isinstance(name := parallel.schedule, str) and (entry := SCHEDULES.get(name)):
            # Directly, as a refusal would spend most of the search on looking for its advice.
            chunks = (entry.takes_chunks and parallel.virtual_stages) or entry.chunks
            habits = (
                plain.framework.pipeline_runtime,
                parallel.microbatch_group,
                "ep" in plain.overlap or bool(section.training.overlap.ep),
            )
            return orders_of(name, pp, microbatches, chunks, *habits)
        job = replace(plain, mesh=Mesh(pp=pp), microbatches=microbatches, post_training=None)
        return resolve_pipeline(section, job, layouts.plain.cost_model, layouts.source, []).orders

    def _count_passes(self, pp: int, microbatches: int, number: int) -> work.PassCounts | None:
        """Count a schedule's passes, or return None if it refuses these ranks and microbatches."""
        name = self.schedules(pp)[number]["parallel.schedule"]
        is_plain = isinstance(name, str) and name in SCHEDULES
        is_plain &= not self._space.scenario.parallel.microbatch_group
        if is_plain and microbatches > 2 * pp and microbatches % pp == 0:
            few = self.pass_counts(pp, 2 * pp, number)
            return few and work.repeated(few, microbatches / (2 * pp))
        try:
            return work.pass_counts(self._orders(pp, microbatches, number))
        except (ScenarioError, ScheduleError):
            return None

    def splits(self, layers: Job, pp: int, stages: int) -> dict[tuple[int, ...], object]:
        """Return the distinct splits of layers, each under its plainest name."""
        key = stages, pp > 1, layers
        if key not in self._known_splits:
            found = self._known_splits[key] = {}
            for name in choices.splits(self._space, pp):
                parallel = self._space.scenario.parallel.model_copy(update={"layer_split": name})
                with suppress(ScenarioError):
                    split = split_of(parallel, layers, self._space.cost_model(layers), stages)
                    found.setdefault(tuple(split), name)
        return self._known_splits[key]
