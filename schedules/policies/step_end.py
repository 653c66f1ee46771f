"""The ops that end a step: the last sums of gradients, and the optimizer's update."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from schedules.job import Job
from schedules.kernels import BYTES, Elementwise
from schedules.layers.ends import table
from schedules.ops import Op, Transfer
from schedules.parts import OpSequence, Weight, run
from schedules.policies.model_state import gathered_bytes
from schedules.policies.passing_gradients import Passing
from schedules.policies.rank_schedule import RankSchedule
from schedules.policies.update import update

_TIED_TABLE = -1  # stands in for a stage's number


def shared_role(ranks: Sequence[int]) -> str:
    """The role of the group that joins these pipeline ranks."""
    return "pp " + "+".join(map(str, ranks))


def shared_weights(
    job: Job, holders: Mapping[int, Sequence[int]]
) -> list[tuple[int, Sequence[int]]]:
    """(stage, pipeline ranks) for weights that several pipeline ranks hold.

    A stage may be stored twice, as in DualPipe. So is the embedding table, by a tied head and by
    multi-token prediction.
    """
    shared = [(stage, ranks) for stage, ranks in sorted(holders.items()) if len(ranks) > 1]
    last = max(holders)
    stages = {0, *[last] * job.model.tied_embeddings}
    stages |= {last if job.mtp_stage is None else job.mtp_stage} if job.model.mtp_layers else set()
    ranks = sorted({rank for stage in stages for rank in holders[stage]})
    if len(stages) > 1 and len(ranks) > 1 and not job.lora:
        shared.append((_TIED_TABLE, ranks))
    return shared


def step_end(
    schedule: RankSchedule, holders: Mapping[int, Sequence[int]], passing: Passing
) -> OpSequence:
    """What follows the data-parallel reduction. `holders` has each stage's pipeline ranks."""
    sums = tuple((op,) for op in _gradient_sums(schedule, holders))
    *updating, (last,) = update(schedule.job, passing.left)
    return (
        *_gradient_passes(schedule),
        *sums,
        *updating,
        (replace(last, frees=last.frees.plus(passing.held)),),
    )


def _gradient_passes(schedule: RankSchedule) -> OpSequence:
    """PyTorch's passes over whole gradients. All microbatches share one backward, so they are here.

    Autograd writes each later microbatch's gradients anew, and then adds them to the first's.
    DDP copies them into its buckets, and back once they are reduced.
    """
    job = schedule.job
    sums = (job.microbatches - 1) * job.sharding.frees_gradients
    copies = 2 * (job.sharding.autocast and job.zero < 2 and job.mesh.replicas(False) > 1)
    trained = [(weight, n) for weight, n in schedule.weights().items() if weight.trained]
    size = sum(n * weight.elements * gathered_bytes(job, weight) for weight, n in trained)
    kernels = (sums + copies) * sum(n for _, n in trained)
    work = Elementwise("sum", (3 * sums + 2 * copies) * size, kernels, counted=True)
    return run("gradients", work) if kernels else ()


def _gradient_sums(schedule: RankSchedule, holders: Mapping[int, Sequence[int]]) -> Iterator[Op]:
    job = schedule.job
    gradient = BYTES[job.reduce_dtype]
    if job.sequence_parallel and job.framework.real:
        weights = schedule.weights().items()
        elements = sum(n * w.elements for w, n in weights if w.on_every_tp_rank and w.trained)
        if elements:
            yield _all_reduce("norm gradients", elements * gradient, "tp", "tp")
    for stage, ranks in shared_weights(job, holders):
        if schedule.rank not in ranks:
            continue
        if stage == _TIED_TABLE:
            shards = job.mesh.shards(False) if job.zero >= 2 else 1
            size = table(job.context).elements * gradient / shards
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
        by_shards[job.optimizer_shards(weight.expert)] += count * weight.elements * weight.trained
    return sum(elements / shards for shards, elements in by_shards.items())


def _all_reduce(name: str, size_bytes: float, role: str, axis: str) -> Transfer:
    return Transfer(name=name, kind="all_reduce", size_bytes=size_bytes, role=role, axis=axis)
