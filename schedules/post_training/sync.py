"""The ops that bring the trainer's new weights to the generator.

As in verl and TRL, every trainer rank gathers each whole tensor, and every generator rank takes
its slice from the whole. So the time follows the bytes of the model, and not those of a shard.
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from schedules.build import counting
from schedules.job import Job
from schedules.kernels import Elementwise
from schedules.mesh import Ranks, shard_role
from schedules.ops import Compute, Memory, Op, Transfer

_ACROSS, _POOL = "weights", "generator"
_BUCKET_BYTES = 2**31  # verl's; whole tensors wait in it on their way


class SyncOps(NamedTuple):
    """A rank runs the parts that are its own, in this order."""

    gathers: tuple[Op, ...]  # on the trainer's ranks
    send: Transfer  # from the trainer's first rank to a separate pool's, so over one NIC
    receive: Op
    broadcast: Transfer  # within that pool
    load: Op  # on the generator's ranks
    bucket: Memory  # is held throughout


def sync_ops(job: Job, generator_bytes: int) -> SyncOps:
    """The sync to a generator whose ranks each hold so many bytes of weights."""
    weights, sizes = counting.weights(job.model), {False: 0, True: 0}
    for weight, count in weights.items():
        sizes[weight.expert] += count * weight.elements * job.element_bytes
    whole = sum(sizes.values())
    copying = Elementwise("copy", 2 * generator_bytes * job.framework.real, weights.total())
    send = Transfer(
        name="send weights", kind="send_recv", size_bytes=whole, role=_ACROSS, axis="dp"
    )
    return SyncOps(
        tuple(_gathers(job, sizes[False], sizes[True])),
        send,
        replace(send, receives=True),
        replace(send, name="broadcast weights", kind="broadcast", role=_POOL),
        Compute(name="load weights", kernels=(copying,)),
        Memory(buffers=min(whole, _BUCKET_BYTES)),
    )


def sync_groups(pool: Ranks) -> dict[str, Ranks]:
    """The groups through which the weights reach a pool of these ranks."""
    return {_ACROSS: np.array([[0, pool[0]]]), _POOL: pool[None]}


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
