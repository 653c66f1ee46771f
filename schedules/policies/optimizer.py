"""Model state under Adam, and the ops that end a step."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from schedules.job import Job
from schedules.kernels import BYTES, Elementwise
from schedules.layers.ends import table_elements
from schedules.models.shapes import Transformer
from schedules.ops import Compute, Memory, Op, Transfer
from schedules.policies.offload import copy
from schedules.policies.rank_schedule import RankSchedule

_OFFLOAD_PIECES = 16  # offloaded state passes through the GPU in this many pieces


def _elements(schedule: RankSchedule, stages: Sequence[int] | None = None) -> tuple[float, float]:
    """Weights in the rank's stages, and those of them that it updates."""
    job = schedule.job
    held = updated = 0.0
    for expert in (False, True):
        layers = [layer for s in stages or schedule.stages for _, layer in schedule.stages[s]]
        elements = sum(layer.elements(expert) for layer in layers)
        held += elements
        updated += elements / (job.mesh.shards(expert) if job.zero else 1)
    return held, updated


def _state_bytes(job: Job) -> int:
    """Of the optimizer's own, for each weight: the master copy and both moments."""
    has_master = not job.framework.fp32_weights and job.precision != "fp32"
    return 4 * has_master + 2 * BYTES[job.moment_dtype]


def resident(schedule: RankSchedule) -> Memory:
    job, habits = schedule.job, schedule.job.framework
    held, updated = _elements(schedule)
    weight = 4 if habits.fp32_weights else job.element_bytes
    gradient = 4 if habits.fp32_weights else BYTES[job.grad_dtype]
    state = _state_bytes(job)
    if habits.fp32_gradient_copy and gradient < 4:
        # With sharded weights the fp32 shard is the only gradient that is kept.
        gradient, state = (4, state) if job.gathers_weights else (gradient, state + 4)
    buffers = 0.0
    if habits.fp32_weights and not job.gathers_weights:  # autocast's copy, and DDP's buckets
        buffers += held * job.element_bytes * (job.precision != "fp32")
        buffers += held * BYTES[job.grad_dtype] * (job.mesh.replicas(False) > 1)
    return Memory(
        parameters=round(weight * (updated if job.gathers_weights else held)),
        gradients=round(gradient * (updated if job.zero >= 2 else held)),
        optimizer=0 if "optimizer" in job.offload else round(state * updated),
        buffers=round(buffers),
    )


def shared_role(ranks: Sequence[int]) -> str:
    return "pp " + "+".join(map(str, ranks))


def shared_weights(
    job: Job, holders: Mapping[int, Sequence[int]]
) -> list[tuple[int, Sequence[int]]]:
    """(stage, pipeline ranks) for weights that several pipeline ranks hold.

    A stage may be stored twice, as in DualPipe. Stage −1 stands for a tied embedding table.
    """
    shared = [(stage, ranks) for stage, ranks in sorted(holders.items()) if len(ranks) > 1]
    ends = sorted({*holders[0], *holders[max(holders)]})
    if isinstance(job.model, Transformer) and job.model.tied_embeddings and len(ends) > 1:
        shared.append((-1, ends))
    return shared


def finish(schedule: RankSchedule, holders: Mapping[int, Sequence[int]]) -> list[list[Op]]:
    """What follows the data-parallel reduction, in rounds: sums of shared weights, the update."""
    job = schedule.job
    gradient = BYTES[job.grad_dtype]
    held, updated = _elements(schedule)
    ops: list[Op] = []
    if job.sequence_parallel and job.framework.real:
        tensors = [t for layers in schedule.stages.values() for _, x in layers for t in x.tensors]
        elements = sum(tensor.elements for tensor in tensors if tensor.on_every_tp_rank)
        ops.append(_all_reduce("norm gradients", elements * gradient, "tp", "tp"))
    for stage, ranks in shared_weights(job, holders):
        if schedule.rank not in ranks:
            continue
        if stage >= 0:
            size = _elements(schedule, [stage])[1] * gradient
        else:
            assert isinstance(job.model, Transformer)
            size = table_elements(job, job.model) * gradient
            size /= job.mesh.shards(False) if job.zero >= 2 else 1
        op = _all_reduce("shared gradients", size, shared_role(ranks), "dp")
        ops.append(replace(op, stream="shared") if "steps" in job.overlap else op)
    if job.mesh.pp > 1 and "steps" not in job.overlap:
        ops.append(_all_reduce("gradient norm", 0, "pp", "pp"))

    # It reads the gradient for its norm and for the update, rewrites its state, writes the new
    # weights from the master copy, and clears the gradients.
    traffic = updated * (3 * 4 + 2 * _state_bytes(job) + 8) + resident(schedule).gradients
    rounds = [[op] for op in ops]
    if "optimizer" not in job.offload or not held:
        return [*rounds, [_update(traffic)]]
    piece = round(updated * _state_bytes(job) / _OFFLOAD_PIECES)
    memory = Memory(optimizer=piece)
    fetch, store = copy("from_host", piece, takes=memory), copy("to_host", piece, frees=memory)
    update = _update(traffic / _OFFLOAD_PIECES)
    rounds += [[fetch], [update]]
    return rounds + [[store, fetch], [update]] * (_OFFLOAD_PIECES - 1) + [[store], [_update(0)]]


def _update(size_bytes: float) -> Compute:
    return Compute(name="optimizer", kernels=(Elementwise(size_bytes),), purpose="optimizer")


def _all_reduce(name: str, size_bytes: float, role: str, axis: str) -> Transfer:
    return Transfer(name=name, kind="all_reduce", size_bytes=size_bytes, role=role, axis=axis)
