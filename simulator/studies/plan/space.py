"""The values that a plan tries for each key. docs/planning.md lists them."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import product
from typing import Any, TypeVar

from schedules.conflicts import beyond_the_framework, refusals
from schedules.frameworks.choices import offers
from schedules.job import Job
from schedules.layers.experts import Experts
from schedules.pipelines.registry import SCHEDULES
from simulator.cost.memory import usable_on
from simulator.cost.model import CostModel
from simulator.errors import ScenarioError, refuse
from simulator.scenario.read.source import Source
from simulator.scenario.resolve.hardware import resolve_hardware
from simulator.scenario.resolve.layout import divisors
from simulator.scenario.resolve.placement import place
from simulator.scenario.resolve.setup import Setup, prepare
from simulator.scenario.resolve.training import resolve_job
from simulator.scenario.schema import sections as schema
from simulator.scenario.schema.fields import Section, validated
from simulator.studies.variants import Row
from topologies.hardware.gpus import Gpu

MESH_KEYS = ("parallel.tp", "parallel.cp", "parallel.pp", "parallel.ep")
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
)
S = TypeVar("S", bound=Section)
_MOST_TP = 16  # or a whole scale-up domain
_LEAST_CP_TOKENS = 1024  # of a sequence, on one rank
_MOST_MICRO_TOKENS = 2**17
_SHARD_NODES = (1, 8, 64)


@dataclass(frozen=True, eq=False)
class Space:
    """The layouts that a scenario leaves open."""

    source: Source
    scenario: schema.Scenario
    plain: Setup  # the model on the cluster, with data parallelism only
    any_layout: bool = False  # also those that the framework cannot run

    @cached_property
    def fixed(self) -> Row:
        """The searched keys that the scenario sets."""
        given = {key: _given(self.scenario, key) for key in KEYS}
        return {key: value for key, value in given.items() if value is not None}

    @cached_property
    def is_limited(self) -> bool:
        """Timed layers under the default framework are a lesson in schedules, not a real job."""
        is_real = self.has_shape or _given(self.scenario, "training.framework") is not None
        return is_real and not self.any_layout

    def offers(self, choice: str) -> bool:
        """Whether to search a choice that only some frameworks have."""
        return not self.is_limited or offers(self.plain.job.framework, choice)

    def allows(self, settings: Row) -> bool:
        """Whether this is a job, and the framework objects to no more than the scenario forces."""
        job = self.job(settings)
        if not job or any(refusals(job)):
            return False
        beyond = _beyond(job, settings) if self.is_limited else set()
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
                if job := self.job(settings := mesh | sharding | choice):
                    keys = _beyond(job, settings)
                    fewest = keys if fewest is None else min(fewest, keys, key=len)
            if fewest == set():
                break
        # A schedule is set for the sake of a pipeline, even though pp 1 would avoid it.
        return (fewest or set()) | (self.fixed.keys() & {"parallel.schedule"})

    @cached_property
    def gpu_types(self) -> list[Gpu]:
        every = map(self.plain.hardware.gpu, self.plain.gpus)
        return list({id(gpu): gpu for gpu in every}.values())

    @cached_property
    def cost_models(self) -> list[CostModel]:
        return list(map(self.plain.cost_model.on, self.gpu_types))

    @property
    def usable_bytes(self) -> float:
        return max(map(usable_on, self.gpu_types))

    @cached_property
    def node_gpus(self) -> int:
        return max(map(len, self.plain.hardware.nodes))

    @property
    def domain_gpus(self) -> int:
        return getattr(self.plain.hardware.described, "gpus_per_domain", None) or self.node_gpus

    @property
    def has_shape(self) -> bool:
        """False for a profiled model, whose layers hold only for the microbatch that was timed."""
        return self.plain.job.model.has_shape

    @cached_property
    def experts(self) -> int:
        model = self.plain.job.model
        return model.sizes_of(Experts).experts if model.uses("experts") else 0

    def values(self, key: str, searched: Iterable[Any]) -> list[Any]:
        return [self.fixed[key]] if key in self.fixed else list(searched)

    def section(self, settings: Row) -> schema.Scenario:
        """The scenario with these keys, which are valid, so are not checked again."""
        chosen = {key: value for key, value in settings.items() if value is not None}
        return _updated(self.scenario, chosen)

    def job(self, settings: Row) -> Job | None:
        """None if the layout does not divide the GPUs, the batch or the model."""
        plain, section = self.plain.job, self.section(settings)
        try:
            return resolve_job(
                section, plain.model, self.gpu_types[0], plain.mesh.size, plain.seed, plain.data
            )
        except ScenarioError:
            return None


def _given(section: Section, key: str) -> Any:
    name, _, rest = key.partition(".")
    return _given(getattr(section, name), rest) if rest else section.given().get(name)


def _updated(section: S, changes: Row) -> S:
    own: Row = {}
    tables: dict[str, Row] = {}
    for key, value in changes.items():
        name, _, rest = key.partition(".")
        (tables.setdefault(name, {}) if rest else own)[rest or name] = value
    own |= {name: _updated(getattr(section, name), inner) for name, inner in tables.items()}
    return section.model_copy(update=own)


def _beyond(job: Job, settings: Row) -> set[str]:
    name = settings["parallel.schedule"]
    named = name if isinstance(name, str) and name in SCHEDULES else None
    return {key for key, *_ in beyond_the_framework(job, named)}


def degrees_of(settings: Row) -> tuple[int, ...]:
    """The degrees of parallelism in these settings."""
    return tuple(map(settings.__getitem__, MESH_KEYS))


def space_of(source: Source, any_layout: bool = False) -> Space:
    """The layouts that a scenario leaves open."""
    with source.locating():
        scenario = validated(schema.Scenario, source.data)
        if scenario.jobs:
            raise refuse("jobs", "a plan is for one job", "plan each in a scenario of its own")
        hardware = resolve_hardware(scenario.cluster, scenario.seed, source, [])
        gpus = len(place(scenario.placement, hardware.nodes, set(), scenario.seed))
        if scenario.parallel.mtp_stage is not None:
            raise refuse("parallel.mtp_stage", "a plan chooses its own stages", "remove it")
        if scenario.parallel.memory_limit:
            fix = "remove it; to plan for less memory, lower cluster.gpu.memory"
            raise refuse("parallel.memory_limit", "a plan uses all of the GPU's memory", fix)
        if scenario.batch.global_ is None:
            raise refuse("batch.global", "is missing", "give the sequences a step, such as 512")
    changes = {"parallel": None, "batch.global": gpus, "batch.micro": 1}
    if "parameters" in scenario.training.given().get("offload", ()):
        changes["parallel.zero"] = 3
    plain = prepare(source.changed(changes))
    return Space(source, scenario, plain, any_layout)


def meshes(space: Space) -> Iterator[Row]:
    """Degrees and microbatch sizes. `Space.job` says which of them the model can take."""
    gpus, shape, batch = len(space.plain.gpus), space.has_shape, space.scenario.batch
    length, sequences = batch.seq_len or 1, batch.global_ or 1
    every = divisors(gpus)
    tps = [n for n in every if n <= max(_MOST_TP, space.domain_gpus)] if shape else [1]
    cps = [n for n in every if n <= max(2, length // _LEAST_CP_TOKENS)] if shape else [1]
    pps = [n for n in every if n <= space.plain.job.model.layers + 2]
    if space.is_limited and space.plain.job.framework.schedules == ():
        pps = [1]
    has_ep = space.experts and space.offers("ep")
    eps = [n for n in every if space.experts % n == 0] if has_ep else [1]
    for degrees in product(*map(space.values, MESH_KEYS, (tps, cps, pps, eps))):
        tp, cp, pp, _ = degrees
        if gpus % (tp * cp * pp) or sequences % (dp := gpus // (tp * cp * pp)):
            continue
        micros = [
            n
            for n in divisors(sequences // dp)
            if (n <= 4 or n.bit_count() == 1 or n == sequences // dp)
            and (n == 1 or (shape and n * length <= _MOST_MICRO_TOKENS * cp))
        ]
        if space.plain.job.optimizer_in_backward:  # which cannot accumulate
            micros = [sequences // dp] * (pp == 1)
        for micro in space.values("batch.micro", micros):
            yield dict(zip(MESH_KEYS, degrees)) | {"batch.micro": micro}


def recomputations(space: Space, pp: int) -> Iterator[Row]:
    """The kinds of recomputation to try at this pp, the lightest first."""
    shape, layers = space.has_shape, space.plain.job.model.layers
    if "training.recompute" in space.fixed:
        yield {"training.recompute": space.fixed["training.recompute"]}
        return
    yield {"training.recompute": "none"}
    cheap = ["norm", "activation", *["mla"] * any(map(space.plain.job.model.uses, ("mla", "dsa")))]
    # A fused attention kernel keeps next to nothing, so there is nothing to gain by redoing it.
    unfused = space.plain.job.attention == "unfused"
    modules = [["attention"], ["attention", *cheap]] if unfused else [cheap]
    selective = space.offers("selective") or "training.recompute_modules" in space.fixed
    for each in space.values("training.recompute_modules", modules) if shape and selective else ():
        yield {"training.recompute": "selective", "training.recompute_modules": each}
    if shape and space.offers("per-op"):
        yield {"training.recompute": "per-op"}
    by_count = pp == 1 and space.offers("recompute_layers")
    some = sorted({layers * n // 4 for n in (1, 2, 3)} - {0}) if by_count else []
    for count in space.values("training.recompute_layers", [*some, None]):
        yield {"training.recompute": "full", "training.recompute_layers": count}


def schedules(space: Space, pp: int) -> Iterator[Row]:
    """Each schedule to try at this pp, with its chunks, and with expert overlap if it may pair."""
    layers, asked = space.plain.job.model.layers, space.fixed.get("parallel.virtual_stages")
    names = [name for name in SCHEDULES if name != "naive"]
    runnable = space.plain.job.framework.schedules
    if space.is_limited and runnable:
        names = [name for name in names if name in runnable and space.offers(name)]
    may_pair = space.experts and space.offers("ep overlap")
    may_pair = may_pair and "training.overlap.ep" not in space.fixed
    if pp == 1:
        names = ["interleaved" if (asked or 1) > 1 else "1f1b"]
    counts = [
        n
        for n in range(1, min(16, (layers + 2) // pp) + 1)
        if n <= 6 or 0 in (layers % (pp * n), (layers + 2) % (pp * n))
    ]
    for name in space.values("parallel.schedule", names):
        entry = SCHEDULES.get(name) if isinstance(name, str) else None
        chunks: list[Any] = [asked]
        if entry and entry.takes_chunks and not asked:
            chunks = [n for n in counts if n >= entry.chunks] if pp > 1 else [entry.chunks]
        elif entry and not entry.takes_chunks and "parallel.schedule" not in space.fixed:
            chunks = [None] if asked in (None, entry.chunks) else []
        for count in chunks:
            choice = {"parallel.schedule": name, "parallel.virtual_stages": count}
            yield choice
            if may_pair and (name == "interleaved" or (name, pp) == ("1f1b", 1)):
                yield choice | {"training.overlap.ep": True}


def splits(space: Space, pp: int) -> list[Any]:
    """The splits of layers to try at this pp."""
    named = ["even", *["ends-lighter"] * space.has_shape, "balanced"]
    return space.values("parallel.layer_split", named if pp > 1 else ["even"])


def shardings(space: Space, job: Job) -> Iterator[Row]:
    """The ZeRO stages and shard groups to try for this job."""
    mesh = job.mesh
    replicas = mesh.replicas(False)
    sizes = [nodes * space.node_gpus // mesh.tp for nodes in _SHARD_NODES]
    groups = [None, *(n for n in sizes if 1 < n < replicas and replicas % n == 0)]
    shared = max(replicas, mesh.replicas(bool(space.experts))) > 1
    usual_first = [1] * space.offers("ZeRO-1") + [3, 2, 0]
    stages = [3] if "parameters" in job.offload else usual_first if shared else [0]
    for zero in space.values("parallel.zero", stages):
        for group in space.values("parallel.shard_group", groups if zero else [None]):
            if not (zero and group and replicas % group):
                yield {"parallel.zero": zero, "parallel.shard_group": group}
