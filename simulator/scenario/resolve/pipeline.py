"""The pipeline's orders, and the layers of its stages."""

from dataclasses import replace
from functools import cache, lru_cache, partial
from typing import Any, NamedTuple

from schedules.build.batches import mean_shape
from schedules.frameworks.registry import offers
from schedules.job import Job
from schedules.parts import Layer
from schedules.pipelines import splits
from schedules.pipelines.actions import CountError, Orders, ScheduleError
from schedules.pipelines.looped import one_at_a_time, one_f_one_b
from schedules.pipelines.pytorch_csv import to_csv
from schedules.pipelines.registry import AUTO, SCHEDULES, orders_of
from schedules.post_training.rollouts import microbatches_of, update_job
from simulator.cost.mix import layers_of
from simulator.cost.model import CostModel
from simulator.errors import Problem, idle, refuse
from simulator.scenario.read import own_schedule
from simulator.scenario.read.source import Source
from simulator.scenario.resolve import job_size
from simulator.scenario.resolve.layout import either, nearest
from simulator.scenario.schema import sections as schema

_MAX_BALANCED_LAYERS = 1000  # the search is quadratic in layers


class SearchReport(NamedTuple):
    """What the search for a schedule found out. docs/results.md explains each figure."""

    memory_limit_bytes: float | None
    lower_bound_s: float | None
    best_named: str | None
    best_named_step_time_s: float | None


class Pipeline(NamedTuple):
    """A settled schedule. While its name is `auto`, the leanest orders stand in for its own."""

    name: str
    chunks: int
    orders: Orders
    split: list[int]
    search: SearchReport | None = None


def resolve_pipeline(
    section: schema.JobSection,
    job: Job,
    cost_model: CostModel,
    source: Source,
    warnings: list[Problem],
) -> Pipeline:
    """The job's schedule, its orders and its split of layers into stages."""
    parallel, pp = section.parallel, job.mesh.pp
    job = update_job(job, microbatch_multiple(parallel))
    given: Any = parallel.schedule or _default_schedule(job, parallel.virtual_stages or 1)
    if given == AUTO and pp == 1:
        given = "1f1b"
        warnings.append(Problem(own_schedule.KEY, "auto has no order to search for without pp"))
    if given == AUTO and job.generated:
        cause = "auto cannot search for a job that generates, whose order sets its microbatches"
        raise refuse(own_schedule.KEY, cause, "name a schedule, or let `clustersim plan` choose")
    entry = SCHEDULES.get(given) if isinstance(given, str) else None
    if given == AUTO:
        listed = len(parallel.layer_split) // pp if isinstance(parallel.layer_split, list) else 1
        name, chunks = AUTO, parallel.virtual_stages or max(1, listed)
        split = split_of(parallel, job, cost_model, pp * chunks)
        orders = one_at_a_time([*range(pp)] * chunks, ["B"] * job.microbatches)
    elif entry:
        name, chunks = given, (entry.takes_chunks and parallel.virtual_stages) or entry.chunks
        stages = pp * chunks // entry.copies
        split = split_of(parallel, job, cost_model, max(stages, 1))  # first, as it bounds the work
        orders = _checked_orders(name, chunks, parallel.microbatch_group, job)
    else:
        if callable(given) or isinstance(given, list):
            name = getattr(given, "__name__", "own schedule")
            schedule = given if callable(given) else lambda *_: given
            orders = own_schedule.from_function(
                schedule, pp, job.microbatches, parallel.virtual_stages or 1
            )
        else:
            path = source.file(own_schedule.KEY, given)
            name, orders = path.name, own_schedule.from_csv(path, pp, job.microbatches, warnings)
        if name in (*SCHEDULES, AUTO):  # all later code knows a shipped schedule by its name
            name = f"own {name}"
        held = [{action.stage for step in order for action in step.actions} for order in orders]
        chunks = max(map(len, held))
        split = split_of(parallel, job, cost_model, 1 + max(map(max, held)))

    if job.mtp_stage is not None and job.mtp_stage >= len(split):
        raise refuse(
            "parallel.mtp_stage", f"there is no stage {job.mtp_stage}", f"use 0 to {len(split) - 1}"
        )
    if job.mtp_stage is not None and any(split[job.mtp_stage + 1 :]):
        cause = "comes before some of the layers, whose output it needs"
        raise refuse("parallel.mtp_stage", cause, "give the later stages 0 layers in layer_split")
    if parallel.virtual_stages not in (None, chunks):
        reason = f": {name} has {chunks} chunk{'s' * (chunks > 1)} a rank"
        warnings.append(idle("parallel.virtual_stages", reason))
    if parallel.memory_limit and name != AUTO:
        reason = "unless the schedule is searched for"
        warnings.append(idle("parallel.memory_limit", reason, "use schedule: auto, and pp"))
    if parallel.microbatch_group and not (entry and entry.takes_group):
        warnings.append(idle("parallel.microbatch_group", f"under {name}"))
    return Pipeline(name, chunks, orders, split)


def microbatch_multiple(parallel: schema.Parallel) -> int:
    """The schedule is sure to take any multiple of so many microbatches."""
    if parallel.schedule in (None, "1f1b", "gpipe", "interleaved"):
        return parallel.pp if job_size.expected_chunks(parallel) > 1 else 1
    return 2 * parallel.pp if parallel.pp > 1 else 1


def _default_schedule(job: Job, chunks: int) -> str:
    """This is 1F1B, unless the framework has only the order that runs all forwards first."""
    usual, other = ("interleaved", "looped-bfs") if chunks > 1 else ("1f1b", "gpipe")
    has = partial(offers, job.framework, "parallel.schedule")
    return other if job.mesh.pp > 1 and has(other) and not has(usual) else usual


def with_blocking_sends(section: schema.JobSection, job: Job, pipeline: Pipeline) -> Job:
    """Megatron's stages wait for their sends under plain 1F1B, whatever the order is called."""
    is_open = section.training.overlap.pp is None and job.model.has_shape and job.mesh.pp > 1
    may_block = is_open and job.framework.blocks_in_1f1b and pipeline.chunks == 1
    if may_block and pipeline.orders == one_f_one_b(
        job.mesh.pp, microbatches_of(pipeline.orders), 1
    ):
        return replace(job, overlap=job.overlap - {"pp"})
    return job


def exported(pipeline: Pipeline) -> str:
    """The schedule as PyTorch's CSV."""
    try:
        return to_csv(pipeline.orders)
    except ScheduleError as error:
        cause = f"PyTorch cannot express {pipeline.name}: {error}"
        raise refuse(own_schedule.KEY, cause, "dualpipe-v keeps each stage on one rank") from None


def named_orders(name: str, chunks: int, group: int | None, job: Job, microbatches: int) -> Orders:
    """The orders of a named schedule on this job's pipeline, for any number of microbatches."""
    runtime, paired = job.framework.pipeline_runtime, "ep" in job.overlap
    return orders_of(name, job.mesh.pp, microbatches, chunks, runtime, group, paired)


def _checked_orders(name: str, chunks: int, group: int | None, job: Job) -> Orders:
    pp, generate = job.mesh.pp, partial(named_orders, name, chunks, group, job)

    def takes(microbatches: int) -> bool:
        try:
            generate(microbatches)
        except CountError:
            return False
        return True

    try:
        return generate(job.microbatches)
    except CountError as error:
        counts, unit = nearest(job.microbatches, takes), job.mesh.dp * job.micro
        given = "1 microbatch" if job.microbatches == 1 else f"{job.microbatches} microbatches"
        cause = f"gives {given} a step, but {name} needs {error}"
        if not counts:
            fix = f"make it from pp ({pp}) to the number of microbatches"
            raise refuse("parallel.microbatch_group", f"the batch {cause}", fix) from None
        fix = f"use {either([n * unit for n in counts])}"
        if unit > 1:
            fix += f", for {either(counts)} microbatches"
        raise refuse("batch.global", cause, fix) from None
    except ScheduleError as error:
        raise refuse("parallel.pp", str(error), "change pp, or use dualpipe-v") from None


def split_of(parallel: schema.Parallel, job: Job, cost_model: CostModel, stages: int) -> list[int]:
    """The number of layers in each stage."""
    layers, how, key = job.model.layers, parallel.layer_split, "parallel.layer_split"
    has_ends = job.model.has_shape
    if isinstance(how, list):
        if len(how) != stages or sum(how) != layers:
            cause = f"has {sum(how)} layers in {len(how)} stages"
            raise refuse(key, cause, f"list {stages} numbers that add up to {layers}")
        empty = {stage for stage, size in enumerate(how) if not size}
        if empty - ({0, stages - 1, job.mtp_stage} if has_ends else set()):
            raise refuse(key, "leaves a stage with nothing to do", "give each stage a layer")
        return how
    if stages > layers + (2 if has_ends and how != "even" else 0):
        fits_lighter = has_ends and layers + 2 >= stages
        fewer = "lower pp or virtual_stages" if (parallel.virtual_stages or 1) > 1 else "lower pp"
        fix = "use layer_split: ends-lighter" if fits_lighter else f"{fewer}, or add layers"
        raise refuse("parallel.pp", f"{layers} layers cannot fill {stages} stages", fix)
    if how == "balanced":
        if layers > _MAX_BALANCED_LAYERS:
            raise refuse(
                key, f"balanced takes up to {_MAX_BALANCED_LAYERS} layers", "list the split"
            )
        return _balanced(job, cost_model, stages)
    split = (
        splits.ends_lighter(layers, stages)
        if how == "ends-lighter"
        else splits.even(layers, stages)
    )
    if not has_ends and 0 in split:
        raise refuse(
            key, "leaves an end stage empty: a profiled model has no embedding or head", "use even"
        )
    return split


@lru_cache(16)  # a plan balances the same layers over many numbers of stages
def _layer_times_s(job: Job, cost_model: CostModel) -> list[float]:
    cost_model = cost_model.replaced(ranks=1, job=job)  # a split holds on any number of replicas

    @cache
    def time_s(layer: Layer) -> float:
        forwards = 2 if job.recompute == "full" and not layer.is_end else 1
        sequence = [ops for part in layer.parts for ops in part.forward * forwards + part.backward]
        return sum(cost_model.op_s(op) for ops in sequence for op in ops)

    shape = mean_shape(job) if job.data else None
    layers = layers_of(job).stage(range(job.model.layers), True, True, shape)
    return [time_s(layer) for _, layer in layers]


def _balanced(job: Job, cost_model: CostModel, stages: int) -> list[int]:
    costs = _layer_times_s(job, cost_model)
    if not job.model.has_shape:
        return splits.balanced(costs, stages, 0, 0)
    end = 1 + job.model.layers
    return splits.balanced(costs[1:end], stages, max(costs[0], 1e-12), sum(costs[end:]))
