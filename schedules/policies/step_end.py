"""The ops that end a step: the last sums of gradients, and the optimizer's update."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from schedules.job import Job
from schedules.kernels import BYTES, Elementwise
from schedules.layers.ends import table
from schedules.layers.parts import OpSequence, Weight
from schedules.ops import Compute, Memory, Op, Transfer
from schedules.optimizers.registry import OPTIMIZERS
from schedules.policies.model_state import optimizer_bytes, optimizer_shards, resident
from schedules.policies.offload import copy
from schedules.policies.rank_schedule import RankSchedule

_OFFLOAD_PIECES = 16  # offloaded state passes through the GPU in this many pieces
_TIED_TABLE = -1  # stands in for a stage's number


def shared_role(ranks: Sequence[int]) -> str:
    """The role of the group that joins these pipeline ranks."""
    return "pp " + "+".join(map(str, ranks))


def shared_weights(
    job: Job, holders: Mapping[int, Sequence[int]]
) -> list[tuple[int, Sequence[int]]]:
    """(stage, pipeline ranks) for weights that several pipeline ranks hold.

    A stage may be stored twice, as in DualPipe. So is a tied embedding table.
    """
    shared = [(stage, ranks) for stage, ranks in sorted(holders.items()) if len(ranks) > 1]
    ends = sorted({*holders[0], *holders[max(holders)]})
    if job.model.tied_embeddings and len(ends) > 1:
        shared.append((_TIED_TABLE, ends))
    return shared


def step_end(schedule: RankSchedule, holders: Mapping[int, Sequence[int]]) -> OpSequence:
    """What follows the data-parallel reduction. `holders` has each stage's pipeline ranks."""
    sums = tuple((op,) for op in _gradient_sums(schedule, holders))
    return sums + _update(schedule.job, schedule.weights())


def _gradient_sums(schedule: RankSchedule, holders: Mapping[int, Sequence[int]]) -> Iterator[Op]:
    job = schedule.job
    gradient = BYTES[job.grad_dtype]
    if job.sequence_parallel and job.framework.real:
        weights = schedule.weights().items()
        elements = sum(n * w.elements for w, n in weights if w.on_every_tp_rank and w.trained)
        yield _all_reduce("norm gradients", elements * gradient, "tp", "tp")
    for stage, ranks in shared_weights(job, holders):
        if schedule.rank not in ranks:
            continue
        if stage == _TIED_TABLE:
            size = table(job).elements * gradient / (job.mesh.shards(False) if job.zero >= 2 else 1)
        else:
            size = _updated_elements(job, schedule.weights([stage])) * gradient
        op = _all_reduce("shared gradients", size, shared_role(ranks), "dp")
        yield replace(op, stream="shared") if "steps" in job.overlap else op
    if job.mesh.pp > 1 and "steps" not in job.overlap:
        yield _all_reduce("gradient norm", 0, "pp", "pp")


def _updated_elements(job: Job, weights: Counter[Weight]) -> float:
    """How many elements this rank updates. Whole numbers are summed first, to round the least."""
    by_shards = Counter[int]()
    for weight, count in weights.items():
        by_shards[optimizer_shards(job, weight)] += count * weight.elements * weight.trained
    return sum(elements / shards for shards, elements in by_shards.items())


def _update(job: Job, weights: Counter[Weight]) -> OpSequence:
    elements = _updated_elements(job, weights)
    trained = Counter({weight: count for weight, count in weights.items() if weight.trained})
    state = sum(
        count * weight.elements * optimizer_bytes(job, weight) / optimizer_shards(job, weight)
        for weight, count in trained.items()
    )
    # It reads the gradient for its norm and for the update, rewrites its state, writes the new
    # weights from the master copy, and clears the gradients.
    traffic = elements * (3 * 4 + 8) + 2 * state + resident(job, weights).gradients
    further = OPTIMIZERS[job.optimizer].further_ops(job, trained)
    if "optimizer" not in job.offload or not elements:
        return (*further, (_elementwise(traffic),))
    piece = round(state / _OFFLOAD_PIECES)
    memory = Memory(optimizer=piece)
    fetch, store = copy("from_host", piece, takes=memory), copy("to_host", piece, frees=memory)
    update = _elementwise(traffic / _OFFLOAD_PIECES)
    middle = ((store, fetch), (update,)) * (_OFFLOAD_PIECES - 1)
    return (*further, (fetch,), (update,), *middle, (store,), (_elementwise(0),))


def _elementwise(size_bytes: float) -> Compute:
    return Compute(name="optimizer", kernels=(Elementwise(size_bytes),), purpose="optimizer")


def _all_reduce(name: str, size_bytes: float, role: str, axis: str) -> Transfer:
    return Transfer(name=name, kind="all_reduce", size_bytes=size_bytes, role=role, axis=axis)
