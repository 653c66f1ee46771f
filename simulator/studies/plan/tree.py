"""The layouts as a tree, each branch with bounds that hold for every layout under it.

A root settles the degrees and the microbatch. Below it come recomputation, then the pipeline, then
sharding, so that what is slow to work out is shared by the most layouts. Where the ZeRO stage
changes the layers themselves, the tree forks on that first.
"""

from collections.abc import Iterator
from dataclasses import replace
from functools import cache, partial

import numpy as np

from schedules.job import Job
from schedules.post_training.rollouts import update_job
from simulator.errors import ScenarioError
from simulator.scenario.read.source import Overrides
from simulator.scenario.resolve.pipeline import split_of
from simulator.studies.plan import choices
from simulator.studies.plan.bounds import path, work
from simulator.studies.plan.bounds.passes import HELD, LAUNCHING, Stages, least_ns, main_stream_ns
from simulator.studies.plan.bounds.traffic import busy_ns
from simulator.studies.plan.bounds.weights import weight_bytes
from simulator.studies.plan.branches import Branch, Depth, branch
from simulator.studies.plan.generators import Generators
from simulator.studies.plan.pipelines import OrdersKey, Pipelines
from simulator.studies.plan.pricing import Pricing, layers_key
from simulator.studies.plan.shardings import Shardings
from simulator.studies.plan.space import Space
from simulator.studies.plan.switches import usual_switches
from topologies.network import Floats


class Tree:
    """Makes the branches of a space of layouts, and shares the work of bounding them."""

    def __init__(self, layouts: Space) -> None:
        self.space = layouts
        router = layouts.plain.hardware.router(hosts=layouts.plain.job.uses_host_memory)
        self._pipelines, self._shardings = Pipelines(layouts), Shardings(layouts, router)
        self._pricing = Pricing(layouts, router, self._pipelines.may_split_backward)
        self.generators = Generators(layouts, router)
        self._known_switches: dict[object, Overrides] = {}

    def roots(self) -> Iterator[Branch]:
        """The roots are unchecked and unpriced, so making them is quick. Some have no children."""
        for overrides in choices.meshes(self.space):
            children = self._with_generation if self.space.generates else self._priced
            yield branch(overrides, [0], [0], Depth.UNPRICED, partial(children, overrides))

    def layout(self, overrides: Overrides) -> Branch | None:
        """Return the leaf with these overrides, without its siblings, or None if there is none."""
        if not self.space.allows(overrides) or not (job := self.space.job(overrides)):
            return None
        pp, pipelines = job.mesh.pp, self._pipelines
        keys = ("parallel.schedule", "parallel.virtual_stages", "training.overlap.ep")
        number = pipelines.schedules(pp).index({k: overrides[k] for k in keys if k in overrides})
        job = update_job(job, pipelines.multiple(pp, number))
        if (counts := pipelines.pass_counts(pp, job.microbatches, number)) is None:
            return None
        parallel, costs = self.space.section(overrides).parallel, self.space.cost_model(job)
        try:
            split = tuple(split_of(parallel, job, costs, counts.forwards.shape[1]))
        except ScenarioError:
            return None
        stages = self._pricing.passes(job).stages(split, job.recompute_layers)
        sizes_bytes = work.least_bytes(counts, stages, np.array([weight_bytes(job)])).max(axis=0)
        return branch(overrides, [0], sizes_bytes, Depth.LAYOUT)

    def _with_generation(self, overrides: Overrides) -> Iterator[Branch]:
        """Generation alone rules out most shares of the GPUs, before any trainer is priced."""
        if self.space.job(overrides | {"parallel.zero": 0}):
            times_ns = self._step_ns(overrides, np.zeros(1))
            yield branch(overrides, times_ns, [0], Depth.UNPRICED, partial(self._priced, overrides))

    def _priced(self, overrides: Overrides) -> Iterator[Branch]:
        """Price a root without recomputation unless that is set: more of it only adds work."""
        if not (job := self.space.job(plain := overrides | {"parallel.zero": 0})):
            return
        if (key := (job.mesh, job.microbatches == 1)) not in self._known_switches:
            self._known_switches[key] = usual_switches(self.space, plain, job)
        overrides = overrides | self._known_switches[key]
        lightest = {"training.recompute": self.space.fixed.get("training.recompute", "none")}
        for choice in self._shardings.unlike(job):
            below = overrides | {"parallel.zero": choice["parallel.zero"]}
            if not (whole := self.space.job(below | lightest)):
                continue
            for own, numbers in self._packings(whole).items():
                children = partial(self._recomputations, below, own, numbers)
                yield branch(below, *self._mean_rank(below, own, False), Depth.MESH, children)

    def _packings(self, job: Job) -> dict[Job, list[int]]:
        """The job with the microbatches of one update, and the schedules that take so many."""
        pp, found = job.mesh.pp, dict[Job, list[int]]()
        alike = cache(lambda multiple: found.setdefault(update_job(job, multiple), []))
        for number in range(len(self._pipelines.schedules(pp))):
            alike(self._pipelines.multiple(pp, number)).append(number)
        return found

    def _recomputations(self, above: Overrides, base: Job, numbers: list[int]) -> Iterator[Branch]:
        asked = self.space.fixed.keys() & {"parallel.schedule", "parallel.virtual_stages"}
        is_one_stage = base.mesh.pp == 1 and not asked
        for choice in choices.recomputations(self.space, base.mesh.pp):
            if not (job := self.space.job(overrides := above | choice)):
                continue
            job = replace(job, microbatches=base.microbatches)
            # A count of layers to recompute is for each stage, and the stages are not known yet.
            holds = is_one_stage or (job.recompute_layers, job.recompute_every) == (None, 1)
            children = partial(self._schedules, overrides, job, numbers)
            bounds = self._mean_rank(overrides, job, holds)
            yield branch(overrides, *bounds, Depth.RECOMPUTATION, children)

    def _mean_rank(self, overrides: Overrides, job: Job, holds: bool) -> tuple[Floats, Floats]:
        """The mean rank has a share of the work and weights, and of a microbatch if it `holds`."""
        passes, split, pp = self._pricing.passes(job), (job.model.layers,), job.mesh.pp
        whole, alike = passes.stages(split, job.recompute_layers), self._shardings.like(job, passes)
        pairs = pp > 1 or "parallel.schedule" in self.space.fixed or "ep" in job.overlap
        pairs |= job.mesh.ep > 1 and len(self._pipelines.schedules(pp)) > 1
        pairs &= self._pipelines.may_pair
        pairing = whole.paired_scale if pairs else 1.0, pairs and self._hides(job)
        costs = (whole.of("F") + np.minimum(whole.of("B"), whole.of("IW"))) * job.microbatches / pp
        # A stage may have two copies, and the last pair of each is reduced after it has ended.
        elements = whole.inner_elements * (job.microbatches - 2 * pairs) / pp
        times_ns = busy_ns(alike.traffic, elements, pairs, *main_stream_ns(costs, *pairing))[0]
        times_ns = np.maximum(times_ns, least_ns(costs, *pairing))
        if pp > 1 and not job.overlaps_steps:
            # One microbatch goes through every layer in turn, and a rank waits for some of them.
            there_and_back = np.array([whole.costs[0], passes.least_layer()])[:, :3]
            there_and_back[:, :, LAUNCHING] = 0
            whole_ns, layer_ns = least_ns(there_and_back, *pairing).T
            fill, drain = self._pipelines.waits(pp, job.microbatches)
            times_ns += fill * layer_ns[0] + drain * layer_ns[1:].min()
            times_ns = np.maximum(times_ns, whole_ns[0] + whole_ns[1:].min())
        shares = np.array([[job.microbatches / pp]])
        trainer_ns = self._pricing.trainer_ns(job, times_ns, split, shares)
        state_bytes = alike.weights[:, :2].sum(axis=1) @ whole.elements[0]
        sizes_bytes = (state_bytes + whole.of("F")[0, HELD] * holds) / pp
        return self._step_ns(overrides, trainer_ns), sizes_bytes

    def _step_ns(self, overrides: Overrides, trainer_ns: Floats) -> Floats:
        if not self.space.generates:
            return trainer_ns
        options = self.generators.options(overrides)
        return np.array([min((x.step_ns(ns) for x in options), default=0) for ns in trainer_ns])

    def _schedules(self, above: Overrides, job: Job, numbers: list[int]) -> Iterator[Branch]:
        passes, pp, pipelines = self._pricing.passes(job), job.mesh.pp, self._pipelines
        _, weights, traffic = self._shardings.like(job, passes)
        # Documents are balanced by their mean, which depends on the whole batch.
        splits = cache(partial(pipelines.splits, job if job.data else layers_key(job), pp))
        for number in numbers:
            choice, key = pipelines.schedules(pp)[number], (pp, job.microbatches, number)
            if (counts := pipelines.pass_counts(*key)) is None:
                continue
            if "training.overlap.ep" in choice and not (job.mesh.ep > 1 and counts.has_pairs):
                continue
            for split, name in splits(counts.forwards.shape[1]).items():
                priced = passes.stages if pp == 1 or counts.has_pairs else passes.handed_over
                stages = priced(split, job.recompute_layers)
                times_ns = work.work_ns(
                    counts, stages, traffic, self._hides(job), job.overlaps_steps
                )
                sizes_bytes = work.least_bytes(counts, stages, weights).max(axis=0)
                overrides = above | choice | {"parallel.layer_split": name}
                children = partial(self._sharded, overrides, job, stages, key, split, times_ns)
                trainer_ns = self._pricing.trainer_ns(job, times_ns, split, counts.forwards)
                step_ns = self._step_ns(above, trainer_ns)
                yield branch(overrides, step_ns, sizes_bytes, Depth.PIPELINE, children)

    def _sharded(
        self,
        above: Overrides,
        job: Job,
        stages: Stages,
        key: OrdersKey,
        split: tuple[int, ...],
        times_ns: Floats,
    ) -> Iterator[Branch]:
        """Each sharding of a pipeline. Most are ruled out before the framework has to be asked."""
        passes, hides = self._pricing.passes(job), self._hides(job)
        counts, graph = self._pipelines.pass_counts(*key), self._pipelines.graph(key, len(split))
        shardings, weights, traffic = self._shardings.like(job, passes)
        assert counts
        if not job.overlaps_steps:
            times_ns = np.maximum(times_ns, path.path_ns(graph, stages, hides))
            times_ns = np.maximum(times_ns, work.gathering_ns(counts, stages, traffic, hides))
        peaks = path.path_bytes(graph, stages, weights)
        peaks = np.maximum(peaks, work.least_bytes(counts, stages, weights))
        sizes_bytes, held = peaks.max(axis=0), counts.has_stage[0][peaks.argmax(axis=0)]
        residents = (held @ stages.elements * weights[:, 0]).sum(axis=1)
        rooms = map(partial(self.space.room_bytes, job.mesh), residents, held.sum(axis=1))
        lacks_room = (sizes_bytes > list(rooms)).tolist()
        trainer_ns = self._pricing.trainer_ns(job, times_ns, split, counts.forwards)
        steps_ns = self._step_ns(above, trainer_ns)
        for n, choice in enumerate(shardings):
            leaf = branch(above | choice, [steps_ns[n]], [sizes_bytes[n]], Depth.LAYOUT)
            leaf = replace(leaf, lacks_room=lacks_room[n])
            yield replace(leaf, children=partial(self._leaves, leaf, trainer_ns[n], sizes_bytes[n]))

    def _leaves(self, above: Branch, trainer_ns: float, size_bytes: float) -> Iterator[Branch]:
        if self.space.allows(above.overrides):
            for option in self.generators.options(above.overrides):
                overrides, step_ns = above.overrides | option.overrides, option.step_ns(trainer_ns)
                leaf = branch(overrides, [step_ns], [size_bytes], Depth.LAYOUT)
                yield replace(leaf, lacks_room=above.lacks_room)

    def _hides(self, job: Job) -> bool:
        """Whether a pair of passes may hide its experts' all-to-alls."""
        return job.mesh.ep > 1 and self.space.scenario.training.overlap.ep is not False
