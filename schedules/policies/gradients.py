"""The collectives that sum gradients over replicas, and gather the weights back."""

from dataclasses import replace

from schedules.job import Job
from schedules.kernels import BYTES
from schedules.mesh import replica_role, shard_role
from schedules.ops import NOTHING, Memory, Transfer
from schedules.policies.rank_schedule import AsyncOp


def gather(job: Job, elements: int, expert: bool, takes: Memory = NOTHING) -> Transfer:
    """The all-gather of this many weights from the ranks that hold their shards."""
    size = elements * job.element_bytes
    return replace(_collective("all_gather", size, shard_role(expert)), takes=takes)


def reduce(
    job: Job, elements: int, expert: bool, after: int, before: int, frees: Memory = NOTHING
) -> list[AsyncOp]:
    """Sum gradients within the shard group, then each shard across the groups (HSDP)."""
    size = elements * BYTES[job.grad_dtype]
    shards, replicas = job.mesh.shards(expert), job.mesh.replicas(expert)
    whole = job.zero == 0 or (job.framework.reduces_in_full and not job.gathers_weights)
    async_ops = []
    if shards > 1:
        op = _collective("all_reduce" if whole else "reduce_scatter", size, shard_role(expert))
        async_ops.append(AsyncOp(replace(op, frees=frees), after, before))
    if replicas > shards:
        op = _collective("all_reduce", size / shards, replica_role(expert), "dp replicas")
        async_ops.append(AsyncOp(op, after, before, chained=bool(async_ops)))
    return async_ops


def _collective(kind: str, size_bytes: float, role: str, stream: str = "dp") -> Transfer:
    name = kind.replace("_", "-")
    return Transfer(
        name=name, stream=stream, kind=kind, size_bytes=size_bytes, role=role, axis="dp"
    )
