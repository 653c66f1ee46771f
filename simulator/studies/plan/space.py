"""The layouts that a scenario leaves open: which keys are free, and what can run."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import product
from math import inf
from typing import Any, TypeVar

from schedules.conflicts import refusals
from schedules.frameworks.registry import beyond_the_framework, offers
from schedules.job import Job
from schedules.mesh import Mesh
from schedules.pipelines.registry import SCHEDULES
from schedules.post_training_keys import RL_METHODS
from simulator.cost.memory import usable_on
from simulator.cost.model import CostModel
from simulator.errors import ScenarioError, refuse
from simulator.outcome.memory_verdict import with_room
from simulator.scenario.read.source import Overrides, Source
from simulator.scenario.resolve.again import resolved_again
from simulator.scenario.resolve.hardware import resolve_hardware
from simulator.scenario.resolve.placement import place
from simulator.scenario.resolve.setup import Setup, check_described, prepare
from simulator.scenario.schema import sections as schema
from simulator.scenario.schema.fields import Section, validated
from simulator.studies.changes import values
from simulator.studies.changes.applying import given
from simulator.studies.changes.values import POOL
from simulator.studies.plan.choices import (
    GENERATION,
    GENERATOR_KEYS,
    MESH_KEYS,
    meshes,
    schedules,
    shardings,
)
from topologies.hardware.gpus import Gpu

KEYS = (
    *MESH_KEYS,
    "batch.micro",
    "parallel.zero",
    "parallel.shard_group",
    "parallel.schedule",
    "parallel.virtual_stages",
    "parallel.layer_split",
    "training.recompute",
    "training.recompute_modules",
    "training.recompute_layers",
    *(f"training.overlap.{axis}" for axis in ("dp", "tp", "cp", "pp", "ep")),
    "training.dispatcher",
    "training.loss",
    "parallel.order",
    "parallel.cp_style",
    "training.cuda_graphs",
    "training.fusions",
)
S = TypeVar("S", bound=Section)
# With these, generation suits any number of GPUs that has a sequence for each.
_LEAST_GENERATION = {POOL: 0, **dict.fromkeys(GENERATOR_KEYS, 1)} | {
    "post_training.samples_per_prompt": 1,
    "post_training.update_batch": None,
}
_LEAST_GAIN = 0.01  # where generation sets the pace, hundreds of trainers' layouts come this near


@dataclass(frozen=True, eq=False)
class Space:
    """The layouts that a scenario leaves open."""

    source: Source
    scenario: schema.Scenario
    plain: Setup  # the model on the cluster, with data parallelism only
    any_layout: bool = False  # also those that the framework cannot run

    @property
    def generates(self) -> bool:
        post = self.plain.job.post_training
        return bool(post and post.generation)

    @property
    def nearness(self) -> float:
        """A layout is sought only if its step may be under this share of the best's."""
        return 1 - _LEAST_GAIN * self.generates

    @property
    def keys(self) -> tuple[str, ...]:
        """The keys that are searched, unless the scenario sets them."""
        return KEYS + (POOL, *GENERATOR_KEYS) * self.generates

    @property
    def sequences(self) -> int:
        """The sequences of one optimizer step, or its pairs under DPO."""
        asked = self.generates and given(self.scenario, "post_training.update_batch")
        return asked or self.scenario.batch.global_ or 1

    def trainer_gpus(self, overrides: Overrides) -> int:
        return len(self.plain.gpus) - int(overrides.get(POOL, 0))

    @cached_property
    def fixed(self) -> Overrides:
        """The searched keys that the scenario sets."""
        return {key: x for key in self.keys if (x := given(self.scenario, key)) is not None}

    @cached_property
    def is_limited(self) -> bool:
        """Timed layers under the default framework are a lesson in schedules, not a real job."""
        is_real = self.has_shape or given(self.scenario, "training.framework") is not None
        return is_real and not self.any_layout

    def offers(self, key: str, value: Any) -> bool:
        """Whether the framework has this value in some job, or need not have it."""
        return not self.is_limited or offers(self.plain.job.framework, key, value)

    def allows(self, overrides: Overrides) -> bool:
        """Whether this is a job, and the framework objects to no more than the scenario forces."""
        job = self.job(overrides)
        if not job or any(refusals(job)):
            return False
        beyond = objections(job, overrides) if self.is_limited else set()
        return not beyond or beyond <= self._forced

    @cached_property
    def _forced(self) -> set[str]:
        """The keys that the framework objects to in any layout, given those that are fixed."""
        fewest: set[str] | None = None
        for mesh in {degrees_of(mesh): mesh for mesh in reversed(list(meshes(self)))}.values():
            base = self.job(mesh | {"parallel.zero": 0})
            if not base:
                continue
            stages = [each for each in shardings(self, base) if each["parallel.zero"] != 2]
            named = {str(x["parallel.schedule"]): x for x in [*schedules(self, base.mesh.pp)][::-1]}
            for sharding, choice in product(stages or shardings(self, base), named.values()):
                if job := self.job(overrides := mesh | sharding | choice):
                    keys = objections(job, overrides)
                    fewest = keys if fewest is None else min(fewest, keys, key=len)
            if fewest == set():
                break
        # A schedule is set for the sake of a pipeline, even though pp 1 would avoid it.
        return (fewest or set()) | (self.fixed.keys() & {"parallel.schedule"})

    @cached_property
    def gpu_types(self) -> list[Gpu]:
        return self.plain.gpu_types

    def cost_model(self, job: Job) -> CostModel:
        """The cost model of a layout, whose trainer may have only some of the GPUs."""
        costs, ranks = self.plain.cost_model, job.mesh.size
        if ranks == costs.ranks:
            return costs
        return costs.replaced(ranks=ranks, ranks_per_host=min(ranks, costs.ranks_per_host))

    def cost_models(self, job: Job) -> list[CostModel]:
        return list(map(self.cost_model(job).on, self.gpu_types))

    @cached_property
    def limit_bytes(self) -> float:
        """No layout with a higher peak is chosen. Unless the user sets it, it leaves room."""
        if asked := self.scenario.parallel.memory_limit:
            return min(asked, max(map(usable_on, self.gpu_types)))
        return max(with_room(gpu, usable_on(gpu)) for gpu in self.gpu_types)

    def room_bytes(self, mesh: Mesh, resident_bytes: float, chunks: int) -> float:
        """No higher peak leaves room on a rank with so much model state, and so many stages."""
        if self.generates or self.scenario.parallel.memory_limit:
            return inf
        sizes = {"tp": mesh.tp, "cp": mesh.cp, "pp": mesh.pp, "dp": mesh.replicas(False)}
        if self.experts:  # their jobs may fragment less than other pipelines
            sizes["ep"] = sizes.pop("pp")
        axes = [axis for axis, size in sizes.items() if size > 1]
        return max(with_room(x, usable_on(x, resident_bytes, axes, chunks)) for x in self.gpu_types)

    @cached_property
    def node_gpus(self) -> int:
        return max(map(len, self.plain.hardware.nodes))

    @cached_property
    def domain_gpus(self) -> int:
        return values.domain_gpus(self.plain.hardware)

    @property
    def has_shape(self) -> bool:
        """False for a profiled model, whose layers hold only for the microbatch that was timed."""
        return self.plain.job.model.has_shape

    @cached_property
    def experts(self) -> int:
        model = self.plain.job.model
        return int(model.keys["experts"]) if model.uses("experts") else 0

    def values(self, key: str, searched: Iterable[Any]) -> list[Any]:
        """The scenario's own value of a key, or else those of these that the framework has."""
        if key in self.fixed:
            return [self.fixed[key]]
        return [value for value in searched if self.offers(key, value)]

    def switches(self, job: Job) -> dict[str, list[Any]]:
        """The values of each switch that the scenario leaves open, the usual best first."""
        every = values.switches(job, self.gpu_types, self.domain_gpus)
        return {key: self.values(key, x) for key, x in every.items() if key not in self.fixed}

    def section(self, overrides: Overrides) -> schema.Scenario:
        """The scenario with these keys, which are valid, so are not checked again."""
        chosen = {key: value for key, value in overrides.items() if value is not None}
        return _updated(self.scenario, chosen)

    def job(self, overrides: Overrides) -> Job | None:
        """Resolve a layout, or return None if it does not divide the GPUs, batch or model."""
        try:
            return resolved_again(self.plain, self.section(overrides))
        except ScenarioError:
            return None


def _updated(section: S, changes: Overrides) -> S:
    own: Overrides = {}
    tables: dict[str, Overrides] = {}
    for key, value in changes.items():
        name, _, rest = key.partition(".")
        (tables.setdefault(name, {}) if rest else own)[rest or name] = value
    own |= {name: _updated(getattr(section, name), inner) for name, inner in tables.items()}
    return section.model_copy(update=own)


def objections(job: Job, overrides: Overrides) -> set[str]:
    """Return the keys that the framework or a sublayer objects to."""
    name = overrides.get("parallel.schedule")
    named = name if isinstance(name, str) and name in SCHEDULES else None
    of_layers = (flaw for each in job.model.used for flaw in each.warnings(job.context))
    keys = {flaw.key for flaw in (*beyond_the_framework(job, named), *of_layers)}
    # A plan never turns this on, and its default is settled only with the pipeline's orders.
    return keys - {"training.overlap.pp"} if "pp" in job.overlap else keys


def degrees_of(overrides: Overrides) -> tuple[int, ...]:
    """The degrees of parallelism in these overrides, and then the generator's own GPUs."""
    return *map(overrides.__getitem__, MESH_KEYS), overrides.get(POOL, 0)


def space_of(source: Source, any_layout: bool = False) -> Space:
    """The layouts that a scenario leaves open."""
    with source.locating():
        check_described(source)
        scenario = validated(schema.Scenario, source.data)
        if scenario.jobs:
            raise refuse("jobs", "a plan is for one job", "plan each in a scenario of its own")
        hardware = resolve_hardware(scenario.cluster, scenario.seed, source, [])
        gpus = len(place(scenario.placement, hardware.nodes, set(), scenario.seed))
        if scenario.parallel.mtp_stage is not None:
            raise refuse("parallel.mtp_stage", "a plan chooses its own stages", "remove it")
        if scenario.batch.global_ is None:
            raise refuse("batch.global", "is missing", "give the sequences a step, such as 512")
    changes = {"parallel": None, "batch.global": gpus, "batch.micro": 1}
    if "parameters" in scenario.training.given().get("offload", ()):
        changes["parallel.zero"] = 3
    for key, least in _LEAST_GENERATION.items():
        if given(scenario, key) is not None:
            changes[key] = least
    is_rl = given(scenario, "post_training.method") in RL_METHODS
    if is_rl or given(scenario, GENERATION) is not None:
        changes[f"{GENERATION}.memory_fraction"] = 1  # a smaller share may need a larger tp
    space = Space(source, scenario, prepare(source.changed(changes)), any_layout)
    if space.generates:  # the searched keys need a table to go in
        data = source.changed({POOL: given(scenario, POOL) or 0}).data
        is_open = given(scenario, POOL) is None
        scenario = _updated(validated(schema.Scenario, data), {POOL: None} if is_open else {})
    return replace(space, scenario=scenario)
