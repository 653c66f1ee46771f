"""DiLoCo's outer step: the sites average how far their weights have moved, and apply that.

See Douillard et al., arXiv:2311.08105, and arXiv:2501.18512 for the streaming form. Fragments are
taken to be equal, and spread evenly over the ranks.
"""

from collections import Counter

from schedules.job import Job
from schedules.kernels import Elementwise
from schedules.mesh import outer_role, replica_role, shard_role
from schedules.ops import Compute, Transfer
from schedules.parts import OpSequence, Weight
from schedules.policies.offload import copy
from schedules.training import OUTER_STATE_BYTES, Sync

STREAM = "sites"
_WEIGHT_BYTES = 4


def difference(job: Job, sync: Sync, weights: Counter[Weight]) -> OpSequence:
    """The ops that subtract a fragment's weights from their last common values."""
    elements = sum(_updated(job, sync, weights).values())
    fetch = ((copy("from_host", elements * _WEIGHT_BYTES),),) * ("optimizer" in job.offload)
    return *fetch, (_pass("outer gradient", elements * (2 * _WEIGHT_BYTES + sync.wire_bytes)),)


def averaging(job: Job, sync: Sync, weights: Counter[Weight]) -> list[Transfer]:
    """The transfers, in turn, that average that difference over the sites.

    Each element crosses only once: ranks that hold the same ones each send a part, and then gather.
    """
    ops = []
    for expert, elements in _updated(job, sync, weights).items():
        size_bytes = elements * sync.wire_bytes
        copies = job.mesh.replicas(expert) // job.optimizer_shards(expert)
        ops.append(_transfer("all_reduce", size_bytes / copies, outer_role(expert)))
        if copies > 1:
            inner = replica_role(expert) if job.zero else shard_role(expert)
            ops.append(_transfer("all_gather", size_bytes, outer_role(expert, inner)))
    return ops


def outer_update(job: Job, sync: Sync, weights: Counter[Weight]) -> OpSequence:
    """The Nesterov step, which rewrites the common weights, their momentum and the site's own."""
    elements = sum(_updated(job, sync, weights).values())
    traffic = elements * (sync.wire_bytes + 2 * (OUTER_STATE_BYTES + _WEIGHT_BYTES))
    step = _pass("outer optimizer", traffic)
    if "optimizer" not in job.offload:
        return ((step,),)
    fetch, store = (copy(kind, elements * OUTER_STATE_BYTES) for kind in ("from_host", "to_host"))
    return (fetch,), (step,), (store,), (_pass("outer optimizer", 0),)


def _updated(job: Job, sync: Sync, weights: Counter[Weight]) -> dict[bool, float]:
    """The elements of a fragment that this rank updates, of dense weights and of experts."""
    total = Counter[bool]()
    for weight, count in weights.items():
        total[weight.expert] += count * weight.elements * weight.trained
    return {
        expert: total[expert] / job.optimizer_shards(expert) / sync.fragments
        for expert in sorted(+total)
    }


def _pass(name: str, size_bytes: float) -> Compute:
    return Compute(name=name, kernels=(Elementwise("optimizer", size_bytes),), purpose="optimizer")


def _transfer(kind: str, size_bytes: float, role: str) -> Transfer:
    name = f"outer {kind.replace('_', '-')}"
    return Transfer(
        name=name, stream=STREAM, kind=kind, size_bytes=size_bytes, role=role, axis="dp"
    )
