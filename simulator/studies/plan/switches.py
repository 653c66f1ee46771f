"""The switches: overlap, the dispatcher, the loss and the order of the axes.

Forking the tree on each would multiply its size by a hundred. So the tree holds the value that is
usually best, and the others are tried on the best layouts. Expert overlap changes the schedule, and
is in the tree with the schedules.
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from schedules.conflicts import beyond_the_framework
from schedules.job import Job
from simulator.scenario.resolve.idle_keys import unused_keys
from simulator.studies.plan.space import MESH_KEYS, Space, recomputations, schedules, shardings
from simulator.studies.variants import Row

_ALWAYS_OPEN = (*MESH_KEYS, "batch.micro", "parallel.layer_split")
_DEEPEP_ARCHITECTURES = ("hopper", "blackwell", "blackwell-ultra")


def usual(space: Space, job: Job) -> Row:
    """The value of each open switch that is usually best for this job's degrees."""
    return {key: values[0] for key, values in _choices(space, job).items() if values[0] is not None}


def alternatives(space: Space, settings: Row) -> Iterator[Row]:
    """The layouts that differ from this one in one switch, and that the framework can run."""
    job = space.job(settings | {"parallel.cp_style": None})
    assert job
    for key, values in _choices(space, job).items():
        for value in values:
            if value != settings.get(key) and space.allows(other := settings | {key: value}):
                yield other


def is_in(space: Space, settings: Row) -> bool:
    """Whether a layout from a wider search makes only choices that this space has too."""
    if not space.allows(settings) or not (job := space.job(settings | {"parallel.cp_style": None})):
        return False
    rest = {key: value for key, value in settings.items() if key not in _ALWAYS_OPEN}
    pp, choices = job.mesh.pp, _choices(space, job)
    for group in (recomputations(space, pp), schedules(space, pp), shardings(space, job)):
        matches = [each for each in group if each.items() <= settings.items()]
        rest = {k: v for k, v in rest.items() if not any(k in each for each in matches)}
    has_ep = job.mesh.ep == 1 or space.offers("ep") or "parallel.ep" in space.fixed
    return has_ep and all(v is None or v in choices.get(k, ()) for k, v in rest.items())


def _choices(space: Space, job: Job) -> dict[str, list[Any]]:
    """Of the open switches that matter here, the usual best first. None is the key's default."""
    if not space.has_shape:
        return {}
    choices: dict[str, list[Any]] = {
        "training.dispatcher": _dispatchers(space, job),
        "training.overlap.tp": [True, None] if _can_overlap_tp(space, job) else [],
        "training.loss": _losses(space, job),
        "parallel.order": [None, "tp-cp-pp-dp"] if _can_reorder(space, job) else [],
        "parallel.cp_style": _cp_styles(job),
        "training.overlap.dp": [None, False],
        "training.overlap.cp": [None, False],
        "training.overlap.pp": [None, False] if job.mesh.pp > 1 else [],
    }
    closed = space.fixed.keys() | unused_keys(job).keys()
    return {key: values for key, values in choices.items() if values and key not in closed}


def _dispatchers(space: Space, job: Job) -> list[str]:
    if job.mesh.ep == 1 or not space.experts:
        return []
    names = ["all-to-all", "all-gather"]
    if all(gpu.architecture in _DEEPEP_ARCHITECTURES for gpu in space.gpu_types):
        names = ["hybridep", "deepep", *names]
    return list(filter(space.offers, names))


def _cp_styles(job: Job) -> list[str]:
    """Only where the framework lacks the default, which would otherwise rule out all of cp."""

    def lacks(style: str) -> bool:
        flaws = beyond_the_framework(replace(job, cp_style=style), None)
        return any(key == "parallel.cp_style" for key, *_ in flaws)

    if job.mesh.cp == 1 or not lacks(job.cp_style):
        return []
    return [style for style in ("all-gather", "ulysses") if not lacks(style)]


def _can_overlap_tp(space: Space, job: Job) -> bool:
    """It copies between the GPUs of one scale-up domain. PyTorch's needs torch.compile."""
    offered = space.offers("tp overlap") or (job.compile and space.offers("compile"))
    return offered and job.mesh.tp <= space.domain_gpus


def _losses(space: Space, job: Job) -> list[str]:
    if not job.framework.real:
        return []
    offered = {
        "fused": space.offers("fused loss"),
        job.framework.layers.loss: True,
        "chunked": job.framework.layers.chunks_head,
        # Its kernel needs the whole vocabulary on one GPU.
        "fused-linear": space.offers("fused-linear") and job.mesh.tp == 1,
    }
    return [name for name, is_offered in offered.items() if is_offered]


def _can_reorder(space: Space, job: Job) -> bool:
    """Megatron can put the pipeline inside data parallelism, but not together with cp or ep."""
    mesh = job.mesh
    offered = space.any_layout or (space.offers("order") and mesh.cp == mesh.ep == 1)
    return offered and min(mesh.pp, mesh.dp) > 1
