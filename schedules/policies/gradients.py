"""The transfers that sum gradients over replicas, and gather the weights back."""

from dataclasses import replace

from schedules.job import Job
from schedules.kernels import BYTES
from schedules.mesh import replica_role, shard_role
from schedules.ops import NOTHING, Memory, Transfer
from schedules.policies.model_state import offloads_gradients
from schedules.policies.offload import copy
from schedules.policies.rank_schedule import AsyncOp


def gather(job: Job, size_bytes: float, expert: bool, takes: Memory = NOTHING) -> list[Transfer]:
    """The transfers, one after the other, that bring this many bytes of weights together."""
    shards, ops = job.mesh.shards(expert), []
    if "parameters" in job.offload:
        ops.append(copy("from_host", size_bytes / shards))
    if shards > 1:
        broadcasts = job.sharding.updated_weights == "broadcast" and not job.gathers_weights
        kind = "broadcast" if broadcasts else "all_gather"
        ops.append(_collective(kind, size_bytes, shard_role(expert)))
    return [replace(op, takes=takes) for op in ops[:1]] + ops[1:]


def leaves_gpu(job: Job, expert: bool) -> bool:
    """Whether a whole gradient is dropped once it has been reduced or copied to the host."""
    return job.mesh.shards(expert) > 1 or offloads_gradients(job)


def reduce(
    job: Job, elements: int, expert: bool, after: int, before: int, frees: Memory = NOTHING
) -> list[AsyncOp]:
    """Sums gradients within the shard group, then each shard across the groups (HSDP).

    Under ZeRO-Offload the shard then goes to the host.
    """
    size = elements * BYTES[job.reduce_dtype]
    shards, replicas = job.mesh.shards(expert), job.mesh.replicas(expert)
    whole = job.zero == 0 or (job.sharding.updated_weights != "buckets" and not job.gathers_weights)
    ops = []
    if shards > 1:
        ops.append(
            _collective("all_reduce" if whole else "reduce_scatter", size, shard_role(expert))
        )
    if replicas > shards:
        ops.append(_collective("all_reduce", size / shards, replica_role(expert), "dp replicas"))
    if offloads_gradients(job):
        ops.append(copy("to_host", 4 * elements / shards))  # the CPU's optimizer takes fp32
    ops[:1] = [replace(op, frees=frees) for op in ops[:1]]
    return [AsyncOp(op, after, before, chained=n > 0) for n, op in enumerate(ops)]


def _collective(kind: str, size_bytes: float, role: str, stream: str = "dp") -> Transfer:
    name = kind.replace("_", "-")
    return Transfer(
        name=name, stream=stream, kind=kind, size_bytes=size_bytes, role=role, axis="dp"
    )
