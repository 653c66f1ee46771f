"""The values that a plan tries for each key. docs/planning.md names the keys."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import product
from typing import TYPE_CHECKING, Any

from schedules.job import Job
from schedules.mesh import ISLAND_ORDER
from schedules.pipelines.registry import SCHEDULES
from simulator.scenario.read.source import Overrides
from simulator.scenario.resolve.layout import divisors
from simulator.studies.changes import values
from simulator.studies.changes.applying import given
from simulator.studies.changes.values import POOL

if TYPE_CHECKING:
    from simulator.studies.plan.space import Space

MESH_KEYS = ("parallel.tp", "parallel.cp", "parallel.pp", "parallel.ep")
GENERATION = "post_training.generation"
GENERATOR_KEYS = (f"{GENERATION}.tp", f"{GENERATION}.ep")
_MOST_MICRO_TOKENS = 2**17
_SHARD_NODES = (1, 8, 64)


def meshes(space: Space) -> Iterator[Overrides]:
    """Degrees and microbatch sizes. `Space.job` says which of them the model can take."""
    if not space.generates:
        yield from _meshes_on(space, len(space.plain.gpus))
        return
    runs_ahead = bool(given(space.scenario, "post_training.staleness"))
    for own in space.values(POOL, values.pools(space.plain.job, len(space.plain.gpus), runs_ahead)):
        if (gpus := space.trainer_gpus({POOL: own})) > 0:
            yield from (mesh | {POOL: own} for mesh in _meshes_on(space, gpus))


def generators(space: Space, mesh: Overrides) -> Iterator[Overrides]:
    """The generator's degrees to try on the GPUs that this mesh gives it, the smallest first."""
    gpus = mesh[POOL] or len(space.plain.gpus)
    every = values.generator_degrees(space.plain.job, space.domain_gpus, gpus).values()
    for tp, ep in sorted(product(*map(space.values, GENERATOR_KEYS, every)), key=max):
        if ep == 1 or ep >= tp or GENERATOR_KEYS[1] in space.fixed:
            yield dict(zip(GENERATOR_KEYS, (tp, ep)))


def _meshes_on(space: Space, gpus: int) -> Iterator[Overrides]:
    shape, length, sequences = space.has_shape, space.scenario.batch.seq_len or 1, space.sequences
    every = values.degrees(space.plain.job, space.domain_gpus, gpus).values()
    for degrees in product(*map(space.values, MESH_KEYS, every)):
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
            for order in _crossings(space, pp, dp):
                yield dict(zip(MESH_KEYS, degrees)) | {"batch.micro": micro} | order


def _crossings(space: Space, pp: int, dp: int) -> list[Overrides]:
    """The axis that crosses sites decides too much to be left to a switch, so both are tried."""
    job, key = space.plain.job, "parallel.order"
    if job.sites == 1 or job.diloco or min(pp, dp) == 1 or key in space.fixed:
        return [{}]
    return [{}, *({key: order} for order in space.values(key, ["-".join(ISLAND_ORDER)]))]


def recomputations(space: Space, pp: int) -> Iterator[Overrides]:
    """The kinds of recomputation to try at this pp, the lightest first."""
    job, key = space.plain.job, "training.recompute"
    if key in space.fixed:
        yield {key: space.fixed[key]}
        return
    yield {key: "none"}
    for choice in values.light_recomputations(job, not space.is_limited):
        if space.offers(key, choice[key]):
            yield {name: space.fixed.get(name, value) for name, value in choice.items()}
    some = values.recomputed_layers(job.model.layers, 4) * (pp == 1)
    for count in space.values("training.recompute_layers", [*some, None]):
        yield {key: "full", "training.recompute_layers": count}


def schedules(space: Space, pp: int) -> Iterator[Overrides]:
    """Each schedule to try at this pp, with its chunks, and with expert overlap if it may pair."""
    layers, asked = space.plain.job.model.layers, space.fixed.get("parallel.virtual_stages")
    names = space.values("parallel.schedule", (name for name in SCHEDULES if name != "naive"))
    may_pair = space.experts and space.offers("training.overlap.ep", True)
    may_pair = may_pair and "training.overlap.ep" not in space.fixed
    if pp == 1 and "parallel.schedule" not in space.fixed:
        names = ["interleaved" if (asked or 1) > 1 else "1f1b"]
    counts = [
        n
        for n in range(1, min(16, (layers + 2) // pp) + 1)
        if n <= 6 or 0 in (layers % (pp * n), (layers + 2) % (pp * n))
    ]
    for name in names:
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


def shardings(space: Space, job: Job) -> Iterator[Overrides]:
    """The ZeRO stages and shard groups to try for this job."""
    mesh = job.mesh
    replicas = mesh.replicas(False)
    sizes = [nodes * space.node_gpus // mesh.tp for nodes in _SHARD_NODES]
    if job.sites > 1 and mesh.used(mesh.order)[-1] == "dp":  # so that only gradients cross
        sizes = sorted({*sizes, replicas // job.sites})
    groups = [None, *(n for n in sizes if 1 < n < replicas and replicas % n == 0)]
    shared = max(replicas, mesh.replicas(bool(space.experts))) > 1
    stages = [3] if "parameters" in job.offload else [1, 3, 2, 0] if shared else [0]
    for zero in space.values("parallel.zero", stages):
        for group in space.values("parallel.shard_group", groups if zero else [None]):
            if not (zero and group and replicas % group):
                yield {"parallel.zero": zero, "parallel.shard_group": group}
