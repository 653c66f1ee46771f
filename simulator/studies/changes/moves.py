"""The catalogue: every single change to a job, with what it saves and what it costs.

The shares here are assumed. They order the trials, and every figure that is shown was replayed.
"""

from collections.abc import Iterator
from enum import IntEnum
from math import log2
from typing import NamedTuple

from schedules.build import counting
from schedules.kernels import BYTES
from schedules.ops import AXES
from simulator.scenario.read.source import Overrides
from simulator.scenario.resolve.layout import divisors
from simulator.scenario.resolve.setup import Setup
from simulator.studies.changes import values

_WORKING = ("activations", "buffers")
_STATE = ("parameters", "gradients", "optimizer")
_DEGREES_TRIED = 4
_MOST_LOSS_CHUNKS = 64
_RECOMPUTED_PARTS = 16
_RECOMPUTE_FREES, _RECOMPUTE_SLOWS = 0.9, 0.25  # with every layer recomputed
_MORE_GPUS_SLOWS = 0.05
_NOTABLE_WEIGHTS = 0.15  # of a GPU; splitting a generator that holds less makes nothing fit
_AXIS_SLOWS = {"ep": 0.005, "tp": 0.04, "cp": 0.04, "pp": 0.04}  # for each doubling
_LOSS_FREES = {"plain": 0.0, "fused": 0.1, "chunked": 0.3, "fused-linear": 0.4}


class Move(NamedTuple):
    """One change to a job."""

    name: str
    overrides: Overrides
    frees: tuple[str, ...] = ()  # the categories of memory that it shrinks
    share: float = 0.0  # of those categories, that it frees
    slows: float = 0.01  # the share that it adds to the step's GPU time
    shortens: tuple[str, ...] = ()  # the parts of a step that it may shorten, or `host`
    is_usual: bool = False  # users expect it, so a what-if shows it even where it does not help

    @property
    def key(self) -> str:
        """The key that the move is about. Any others follow from it."""
        return next(iter(self.overrides))


class Cost(IntEnum):
    """What a change costs other than time, the mildest first."""

    PREPARATION = 0
    HOST_MEMORY = 1
    NUMERICS = 2
    GPUS = 3
    BATCH = 4


_COSTS = {
    "training.offload": Cost.HOST_MEMORY,
    "training.moment_dtype": Cost.NUMERICS,
    "training.optimizer": Cost.NUMERICS,
    "training.lora.base": Cost.NUMERICS,
    "post_training.generation.precision": Cost.NUMERICS,
    "post_training.reference": Cost.PREPARATION,
    "cluster.gpus": Cost.GPUS,
    "batch.global": Cost.BATCH,
}


def costs_of(overrides: Overrides) -> set[Cost]:
    """Return what some moves cost together, other than time."""
    return {cost for key, cost in _COSTS.items() if overrides.get(key) is not None}


def moves(setup: Setup) -> list[Move]:
    """Return the moves from one job. `applying` finds out which are valid, and can be launched."""
    return [move for kind in _KINDS for move in kind(setup)]


def _divided_by(axis: str, zero: int = 0) -> tuple[str, ...]:
    """An axis takes its GPUs from the replicas, so it frees none of the state that they shard."""
    return _WORKING * (axis in ("tp", "cp")) + _STATE[: 3 - zero] * (axis != "cp")


def _degrees(setup: Setup) -> Iterator[Move]:
    job, mesh, domain = setup.job, setup.job.mesh, values.domain_gpus(setup.hardware)
    for axis, every in values.degrees(job, domain, mesh.size).items():
        key, now, slows = f"parallel.{axis}", getattr(mesh, axis), _AXIS_SLOWS[axis]
        frees = _divided_by(axis, min(job.zero, 2))
        room = mesh.size // mesh.pp if axis == "ep" else now * mesh.dp
        for n in [n for n in every if n > now and room % n == 0][:_DEGREES_TRIED]:
            # A rank's traffic within a layer grows with the degree, while its work shrinks.
            growth = n / now - 1 if axis in ("tp", "cp") else log2(n / now)
            yield Move(f"more {axis}", {key: n}, frees, 1 - now / n, slows * growth)
        if now % 2 == 0 and job.model.has_shape:  # a profile may leave out what more replicas cost
            shortens = ("bubble" if axis == "pp" else axis,)
            yield Move(f"{axis} {now // 2}", {key: now // 2}, frees, -1, -slows, shortens)
    if mesh.tp > 1 and not setup.job.sequence_parallel:
        yield Move("sequence parallelism", {"parallel.sequence_parallel": True}, _WORKING, 0.4)


def _sharding(setup: Setup) -> Iterator[Move]:
    job = setup.job
    sharded = 1 - 1 / job.mesh.replicas(False)
    for zero in {1, 2, 3} - {job.zero} if sharded else ():
        # Under a pipeline, the later stages of ZeRO hold whole weights beside their shards.
        frees = _STATE[3 - zero : 3 - job.zero] if job.mesh.pp == 1 else _STATE[2:]
        shortens = ("dp", "optimizer") * (zero == 1 and job.model.has_shape)
        yield Move(f"ZeRO-{zero}", {"parallel.zero": zero}, frees, sharded, 0.01 * zero, shortens)
    if job.mesh.shard_group:
        yield Move("shards over all replicas", {"parallel.shard_group": None}, _STATE, 0.5)


def _batch(setup: Setup) -> Iterator[Move]:
    job = setup.job
    if not job.model.has_shape:  # a profile holds only for the microbatch that was timed
        return
    now = values.examples(job, job.micro)
    for micro in divisors(now)[:-1]:
        name, shortens = "smaller microbatches", ("bubble",) * (2 * micro == now)
        yield Move(name, {"batch.micro": micro}, _WORKING, 1 - micro / now, 0.02, shortens)
    if job.microbatches % 2 == 0:
        yield Move("larger microbatches", {"batch.micro": 2 * now}, shortens=("compute",))
    if job.data and job.packing == "packed":
        yield Move("balanced packing", {"batch.packing": "balanced"}, shortens=("compute",))


def _pipeline(setup: Setup) -> Iterator[Move]:
    pipeline, key, bubble = setup.pipeline, "parallel.schedule", ("bubble",)
    if setup.job.mesh.pp == 1:
        return
    if pipeline.name != "1f1b":
        shortens = bubble * (pipeline.name == "naive")
        yield Move("schedule 1f1b", {key: "1f1b"}, _WORKING, 0.4, shortens=shortens)
    for name in sorted({"zb-h1", "zb-v"} - {pipeline.name}):
        yield Move(f"schedule {name}", {key: name}, shortens=bubble)
    chunks = 2 * pipeline.chunks if pipeline.name == "interleaved" else 2
    interleaved = {key: "interleaved", "parallel.virtual_stages": chunks}
    yield Move(f"{chunks} interleaved chunks", interleaved, shortens=bubble)
    if setup.section.parallel.layer_split != "balanced":
        yield Move("balanced stages", {"parallel.layer_split": "balanced"}, shortens=bubble)


def _recomputation(setup: Setup) -> Iterator[Move]:
    job, layers = setup.job, max(setup.pipeline.split)
    now = min(job.recompute_layers or layers, layers) / layers if job.recompute == "full" else 0
    if job.recompute != "none":
        none = {"training.recompute": "none"}
        yield Move("no recomputation", none, shortens=("recompute",), is_usual=True)
    for overrides in values.light_recomputations(job):
        name = f"{overrides['training.recompute']} recomputation"
        if job.recompute == "full":
            yield Move(name, overrides, shortens=("recompute",))
        else:
            yield Move(name, overrides, _WORKING, 0.5, 0.02)
    for count in (None, *values.recomputed_layers(layers, _RECOMPUTED_PARTS)):
        if added := (count or layers) / layers - now:
            overrides = {"training.recompute": "full", "training.recompute_layers": count}
            share = _RECOMPUTE_FREES * added / (1 - _RECOMPUTE_FREES * now)
            yield Move("full recomputation", overrides, _WORKING, share, _RECOMPUTE_SLOWS * added)
    if job.keep and not job.keep_on_host:
        yield Move("nothing kept", {"training.keep": None}, _WORKING, 0.5, 0.05)


def _switches(setup: Setup) -> Iterator[Move]:
    job, gpu = setup.job, setup.hardware.gpu(setup.gpus[0])
    for axis in AXES:
        if axis not in job.overlap:
            # Hiding all-to-alls takes SMs and may not pay, so it is tried apart.
            name = "expert overlap on" if axis == "ep" else "overlap on"
            yield Move(name, {f"training.overlap.{axis}": True}, shortens=(axis,), is_usual=True)
    switches = values.switches(job, [gpu], values.domain_gpus(setup.hardware))
    for loss in switches.get("training.loss", ()):
        if (share := _LOSS_FREES[loss] - _LOSS_FREES[job.loss]) > 0:
            yield Move(f"{loss} loss", {"training.loss": loss}, _WORKING, share)
    if job.loss == "chunked" and job.loss_chunks < _MOST_LOSS_CHUNKS:
        yield Move("more loss chunks", {"training.loss_chunks": _MOST_LOSS_CHUNKS}, _WORKING, 0.2)
    if (graphs := switches.get("training.cuda_graphs")) and not job.cuda_graphs:
        for scopes, name in zip(graphs[1:], ("CUDA graphs", "a CUDA graph of the step")):
            yield Move(name, {"training.cuda_graphs": scopes}, shortens=("host",))
    if kernels := set(switches.get("training.fusions", [None])[-1] or ()) - job.fusions:
        name, fusions = f"fused {' and '.join(sorted(kernels))}", sorted(job.fusions | kernels)
        yield Move(name, {"training.fusions": fusions}, shortens=("compute",))
    if job.model.has_shape and not job.compile:
        yield Move("torch.compile", {"training.compile": True}, shortens=("compute",))
    if not job.fuses("optimizer"):
        fusions = sorted(job.fusions | {"optimizer"})
        yield Move("a fused optimizer", {"training.fusions": fusions}, ("buffers",), 0.9)


def _offload(setup: Setup) -> Iterator[Move]:
    job, key = setup.job, "training.offload"
    for items, frees in (
        ({"activations"}, _WORKING * job.model.has_shape),
        ({"optimizer"}, _STATE[2:]),
        ({"optimizer", "parameters"}, _STATE),
    ):
        if not items <= job.offload:
            zero = {"parallel.zero": 3} if "parameters" in items and job.zero < 3 else {}
            offload = {key: sorted(job.offload | items), **zero}
            yield Move(f"offload {' and '.join(sorted(items))}", offload, frees, 0.9, 0.1)
    if job.model.mtp_layers and "activations" not in job.offload:  # Megatron keeps the last ones'
        some = {"training.offload_layers": job.model.layers - 1}
        offload = {key: sorted(job.offload | {"activations"}), **some}
        yield Move("offload most activations", offload, _WORKING, 0.8, 0.1)
    if job.offload and job.model.has_shape:
        yield Move("no offload", {key: None}, shortens=("compute",))


def _precision(setup: Setup) -> Iterator[Move]:
    job, moments = setup.job, ("optimizer",)
    if job.optimizer == "adam" and "optimizer" not in job.offload:
        if job.moment_dtype == "fp32":
            yield Move("16-bit moments", {"training.moment_dtype": "bf16"}, moments, 0.5)
        if BYTES[job.moment_dtype] > 1:
            yield Move("8-bit Adam", {"training.optimizer": "adam8bit"}, moments, 0.7)
    if job.lora and job.lora.base != "nf4":
        yield Move("an nf4 base", {"training.lora.base": "nf4"}, ("parameters",), 0.7, 0.05)


def _post_training(setup: Setup) -> Iterator[Move]:
    """No move changes `staleness`, as that changes what is learnt."""
    job, post, table = setup.job, setup.job.post_training, "post_training.generation"
    if post and post.method == "dpo" and post.reference:
        name, without = "the reference precomputed", {"post_training.reference": False}
        yield Move(name, without, ("parameters", "buffers"), 0.4, -0.2, ("reference",))
    if not (post and (generation := post.generation)):
        return
    domain, gpus = values.domain_gpus(setup.hardware), generation.gpus or job.mesh.size
    held, phase = ("parameters", *_WORKING), ("generation",)
    weight_bytes = counting.parameters(job.model) * BYTES[generation.precision]
    for axis, every in values.generator_degrees(job, domain, gpus).items():
        now = getattr(generation, axis)
        for n in set(every) - {now}:
            name, overrides = f"generator {axis} {n}", {f"{table}.{axis}": n}
            slows = 0.01 if n <= domain else _AXIS_SLOWS[axis] * log2(n)
            frees = held * (weight_bytes / min(n, now) > _NOTABLE_WEIGHTS * job.gpu_bytes)
            yield Move(name, overrides, frees, 1 - now / n, slows, phase * (n <= domain))
    for n in set(values.pools(job, len(setup.gpus), post.staleness > 0)) - {generation.gpus}:
        name = f"{n} GPUs for the generator" if n else "shared GPUs"
        yield Move(name, {values.POOL: n}, shortens=phase)
    if generation.memory_fraction:
        default = {f"{table}.memory_fraction": None}
        yield Move("the cache in all free memory", default, held, 0.3, 0.05, phase)
    if BYTES[generation.precision] > 1:
        yield Move("generator in fp8", {f"{table}.precision": "fp8"}, ("parameters",), 0.4)


def _more_gpus(setup: Setup) -> Iterator[Move]:
    """Further GPUs either add replicas, which shard the state, or double an axis."""
    scenario, job, mesh = setup.scenario, setup.job, setup.job.mesh
    if scenario.jobs or scenario.cluster.graph is not None or scenario.placement.given():
        return
    zero = {"parallel.zero": 3} if job.zero < 3 and mesh.pp == 1 else {}
    micro, pool = values.examples(job, job.micro), len(setup.gpus) - mesh.size
    for times in (2, 4, 8):
        more: Overrides = {"cluster.gpus": times * mesh.size + pool, **zero}
        if job.microbatches % times and micro % times:
            more["batch.global"] = times * values.examples(job, job.global_batch)
        elif job.microbatches % times:
            more["batch.micro"] = micro // times
        yield Move("more replicas", more, _STATE, 1 - 1 / times, _MORE_GPUS_SLOWS)
    for axis in ("pp", "tp", "cp"):
        more = {"cluster.gpus": 2 * mesh.size + pool, f"parallel.{axis}": 2 * getattr(mesh, axis)}
        yield Move(f"more GPUs for {axis}", more, _divided_by(axis), 0.5, _MORE_GPUS_SLOWS)


_KINDS = (
    *(_degrees, _sharding, _batch, _pipeline, _recomputation),
    *(_switches, _offload, _precision, _post_training, _more_gpus),
)
