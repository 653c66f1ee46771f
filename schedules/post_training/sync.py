"""The ops that bring the trainer's new weights to the generator.

As in verl and TRL, every trainer rank gathers each whole tensor, and every generator rank takes
its slice from the whole. So the time follows the bytes of the model, and not those of a shard.
"""

from collections.abc import Iterator
from math import prod
from typing import NamedTuple

from schedules.build import counting
from schedules.job import Job
from schedules.kernels import Elementwise
from schedules.mesh import shard_role
from schedules.ops import Compute, Memory, Op, Transfer
from schedules.post_training.host_work import loading

EVERYONE = "everyone"  # the role of the ranks of both pools together
_BUCKET_BYTES = 2**31  # verl's; whole tensors wait in it on their way


class SyncOps(NamedTuple):
    """A rank runs the parts that are its own, in this order."""

    gathers: tuple[Op, ...]  # on the trainer's ranks
    matching: tuple[Op, ...]  # on the generator's hosts, so beside the gathers if it has a pool
    # To a separate pool. Other trainer ranks relay it, as in verl 0.9, so it uses a node's NICs.
    broadcast: Transfer
    load: Op  # on the generator's ranks
    bucket: Memory  # is held throughout


def sync_ops(job: Job, generator_bytes: int) -> SyncOps:
    """The sync to a generator whose ranks each hold so many bytes of weights."""
    weights, sizes = counting.weights(job.model), {False: 0, True: 0}
    for weight, count in weights.items():
        sizes[weight.expert] += count * weight.elements * job.element_bytes
    whole = sum(sizes.values())
    copying = Elementwise("copy", 2 * generator_bytes * job.framework.real, weights.total())
    matrices = sum(n * prod(weight.shape[:-2]) for weight, n in weights.items())  # experts apart
    return SyncOps(
        tuple(_gathers(job, sizes[False], sizes[True])),
        loading(job, matrices),
        Transfer(name="send weights", kind="broadcast", size_bytes=whole, role=EVERYONE, axis="dp"),
        Compute(name="load weights", kernels=(copying,)),
        Memory(buffers=min(whole, _BUCKET_BYTES)),
    )


def _gathers(job: Job, dense_bytes: float, expert_bytes: float) -> Iterator[Transfer]:
    """Each gather undoes one way in which the weights are divided."""
    mesh, sharded = job.mesh, job.gathers_weights
    dense, experts = dense_bytes / mesh.pp, expert_bytes / mesh.pp
    for role, axis, ranks, size_bytes in (
        (shard_role(False), "dp", sharded * mesh.shards(False), dense / mesh.tp),
        (shard_role(True), "dp", sharded * mesh.shards(True), experts / mesh.ep / mesh.expert_tp),
        ("tp", "tp", mesh.tp, dense),
        ("expert-tp", "tp", mesh.expert_tp, experts / mesh.ep),
        ("ep", "ep", mesh.ep, experts),
        ("pp", "pp", mesh.pp, dense_bytes + expert_bytes),
    ):
        if ranks > 1 and size_bytes:
            yield Transfer(
                name="gather weights",
                kind="all_gather",
                size_bytes=size_bytes,
                role=role,
                axis=axis,
            )
