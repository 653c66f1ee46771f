"""The ways to save memory. Each gives its next step from a job, with others if that is refused."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

from schedules.frameworks.choices import offers
from schedules.kernels import BYTES
from schedules.ops import Memory
from simulator.scenario.resolve.layout import divisors
from simulator.scenario.resolve.setup import Setup
from simulator.simulation.changes import Settings

Steps = Iterator[Settings]

_ACTIVATIONS = ("activations", "buffers")
_WEIGHTS = ("parameters", "gradients", "optimizer")
_DEGREES_TRIED = 3
_MOST_LOSS_CHUNKS = 64


class Saving(NamedTuple):
    """One way to save memory."""

    steps: Callable[[Setup], Steps]
    shrinks: tuple[str, ...] = Memory._fields  # the categories that it can shrink

    def most_bytes(self, peak: Memory) -> int:
        """What it could free of a peak, at the very most."""
        return sum(getattr(peak, name) for name in self.shrinks)


def _zero_1(setup: Setup) -> Steps:
    job = setup.job
    # Under a pipeline, the later stages of ZeRO hold whole weights beside their shards.
    is_step = job.zero == 0 or (job.zero > 1 and job.mesh.pp > 1)
    if is_step and job.mesh.replicas(False) > 1 and offers(job.framework, "ZeRO-1"):
        yield {"parallel.zero": 1}


def _zero_2(setup: Setup) -> Steps:
    job = setup.job
    if job.zero < 2 and job.mesh.replicas(False) > 1 and job.mesh.pp == 1:
        yield {"parallel.zero": 2}


def _zero_3(setup: Setup) -> Steps:
    job = setup.job
    if job.zero < 3 and job.mesh.replicas(False) > 1:
        yield {"parallel.zero": 3}
    elif job.mesh.shard_group:
        yield {"parallel.shard_group": None}


def _larger(setup: Setup, axis: str, most: int) -> Steps:
    """The next degrees of an axis that divide the GPUs."""
    mesh = setup.job.mesh
    degrees = [n for n in divisors(mesh.size) if getattr(mesh, axis) < n <= most]
    for degree in degrees[:_DEGREES_TRIED] if offers(setup.job.framework, axis) else ():
        yield {f"parallel.{axis}": degree}
        if mesh.shard_group:
            yield {f"parallel.{axis}": degree, "parallel.shard_group": None}


def _tp(setup: Setup) -> Steps:
    mesh = setup.job.mesh
    return _larger(setup, "tp", min(mesh.tp * mesh.dp, max(8, len(setup.hardware.nodes[0]))))


def _cp(setup: Setup) -> Steps:
    for step in _larger(setup, "cp", setup.job.mesh.cp * setup.job.mesh.dp):
        yield step
        if lacks_fsdp_for_cp(setup):
            yield {**step, "parallel.zero": 3}


def lacks_fsdp_for_cp(setup: Setup) -> bool:
    """Whether the job's framework would refuse context parallelism at its stage of ZeRO."""
    return setup.job.zero < 2 and not offers(setup.job.framework, "cp without FSDP")


def _ep(setup: Setup) -> Steps:
    if setup.job.model.uses("experts"):
        yield from _larger(setup, "ep", setup.job.model.keys["experts"])
        yield from _larger(setup, "expert_tp", len(setup.hardware.nodes[0]))


def _pp(setup: Setup) -> Steps:
    mesh = setup.job.mesh
    for step in _larger(setup, "pp", mesh.pp * mesh.dp):
        yield from ({**step, **each} for each in pipelines_of(setup, step["parallel.pp"]))


def pipelines_of(setup: Setup, pp: int) -> Steps:
    """A pipeline of this depth under the job's own schedule, and then under the plainest."""
    step: dict[str, int | str] = {"parallel.pp": pp}
    if isinstance(setup.section.parallel.layer_split, list):
        step["parallel.layer_split"] = "balanced"
    yield step
    plain = "1f1b" if "1f1b" in (setup.job.framework.schedules or ["1f1b"]) else "gpipe"
    if setup.pipeline.name != plain:
        yield {**step, "parallel.schedule": plain}


def _schedule(setup: Setup) -> Steps:
    if setup.job.mesh.pp > 1 and setup.pipeline.name != "1f1b":
        yield {"parallel.schedule": "1f1b"}
        yield {"parallel.schedule": "1f1b", "parallel.layer_split": "balanced"}


def _sequence_parallel(setup: Setup) -> Steps:
    if setup.job.mesh.tp > 1 and not setup.job.sequence_parallel:
        yield {"parallel.sequence_parallel": True}


def _micro(setup: Setup) -> Steps:
    job = setup.job
    if job.micro > 1 and job.model.has_shape:  # a profile's sizes are for a microbatch of any size
        yield {"batch.micro": divisors(job.micro)[-2]}


def _some_recomputation(setup: Setup) -> Steps:
    job = setup.job
    if job.recompute == "none" and job.model.has_shape:
        kinds = (kind for kind in ("selective", "per-op") if offers(job.framework, kind))
        for kind in kinds:
            if kind == "selective" and job.attention != "unfused":  # attention saves little then
                modules = ["norm", "activation"] + ["mla"] * job.model.uses("mla")
                yield {"training.recompute": kind, "training.recompute_modules": modules}
            yield {"training.recompute": kind}


def _full_recomputation(setup: Setup) -> Steps:
    job = setup.job
    if job.recompute != "full":
        yield {"training.recompute": "full"}
    elif job.recompute_layers is not None:
        yield {"training.recompute_layers": None}
    elif job.keep and not job.keep_on_host:
        yield {"training.keep": None}


def _loss(setup: Setup) -> Steps:
    job = setup.job
    if not job.model.has_shape or not job.framework.real or job.loss == "fused-linear":
        return
    if job.framework.layers.chunks_head and job.loss != "chunked":
        yield {"training.loss": "chunked"}
    elif job.framework.layers.chunks_head and job.loss_chunks < _MOST_LOSS_CHUNKS:
        yield {"training.loss_chunks": _MOST_LOSS_CHUNKS}
    elif offers(job.framework, "fused-linear"):
        yield {"training.loss": "fused-linear"}
    elif job.loss == "plain":
        yield {"training.loss": "fused"}


def _fused_optimizer(setup: Setup) -> Steps:
    if not setup.job.fuses("optimizer"):
        yield {"training.fusions": sorted(setup.job.fusions | {"optimizer"})}


def _offload_activations(setup: Setup) -> Steps:
    job = setup.job
    if "activations" not in job.offload and job.model.has_shape:
        yield {"training.offload": sorted(job.offload | {"activations"})}


def _offload_state(setup: Setup) -> Steps:
    job, both = setup.job, {"optimizer", "parameters"}
    if "optimizer" not in job.offload and offers(job.framework, "optimizer offload"):
        yield {"training.offload": sorted(job.offload | {"optimizer"})}
    elif not both <= job.offload and job.framework.sharding.offloads_gradients:
        zero = {"parallel.zero": 3} if job.zero < 3 else {}
        yield {**zero, "training.offload": sorted(job.offload | both)}


def _smaller_moments(setup: Setup) -> Steps:
    job = setup.job
    if job.optimizer == "adam" and "optimizer" not in job.offload:
        if job.framework.sharding.master_remainders and job.moment_dtype == "fp32":
            yield {"training.moment_dtype": "bf16"}
        elif (
            job.framework.sharding.autocast and BYTES[job.moment_dtype] > 1
        ):  # through bitsandbytes
            yield {"training.optimizer": "adam8bit"}


def _quantized_base(setup: Setup) -> Steps:
    job = setup.job
    if job.lora and job.lora.base != "nf4" and offers(job.framework, "nf4"):
        yield {"training.lora.base": "nf4"}


def _more_gpus(setup: Setup) -> Steps:
    """Twice as many, for the same batch if they can share it."""
    scenario, job = setup.scenario, setup.job
    if scenario.jobs or scenario.cluster.graph is not None or scenario.placement.given():
        return
    more = {"cluster.gpus": 2 * job.mesh.size}
    if job.mesh.pp > 1:
        yield more | {"parallel.pp": 2 * job.mesh.pp}
    more |= {"parallel.zero": 3} if job.zero < 3 and job.mesh.pp == 1 else {}
    yield more
    if job.micro % 2 == 0:
        yield more | {"batch.micro": job.micro // 2}
    if 2 * job.mesh.tp <= len(setup.hardware.nodes[0]):
        yield more | {"parallel.tp": 2 * job.mesh.tp}
    yield more | {"parallel.cp": 2 * job.mesh.cp}
    yield more | {"batch.global": 2 * job.global_batch}


PIPELINE = Saving(_pp)
# Roughly from the cheapest to the dearest, which is the order in which they are tried.
ON_THE_GPU = (
    Saving(_zero_1, _WEIGHTS),
    Saving(_ep, _WEIGHTS),
    Saving(_micro, _ACTIVATIONS),
    Saving(_sequence_parallel, _ACTIVATIONS),
    Saving(_loss, _ACTIVATIONS),
    Saving(_fused_optimizer, ("buffers",)),
    Saving(_zero_3, _WEIGHTS),
    Saving(_tp),
    Saving(_full_recomputation, _ACTIVATIONS),
    Saving(_some_recomputation, _ACTIVATIONS),
    Saving(_schedule),
    Saving(_cp, _ACTIVATIONS),
    PIPELINE,
    Saving(_zero_2, _WEIGHTS),
)
IN_ANY_LAYOUT = tuple(each for each in ON_THE_GPU if each.steps not in (_tp, _pp, _cp, _ep))
OFFLOAD = (Saving(_offload_activations, _ACTIVATIONS), Saving(_offload_state, _WEIGHTS))
LOWER_PRECISION = (Saving(_smaller_moments, ("optimizer",)), Saving(_quantized_base, _WEIGHTS))
MORE_GPUS = Saving(_more_gpus)
# Few enough to be tried again after each doubling of the GPUs.
FAR_OVER = (
    MORE_GPUS,
    *(each for each in ON_THE_GPU if each.steps in (_ep, _micro, _full_recomputation)),
)
NUMERICS_KEYS = ("training.moment_dtype", "training.optimizer", "training.lora.base")
