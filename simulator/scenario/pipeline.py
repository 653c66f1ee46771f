"""The pipeline's orders, and the layers of its stages."""

from typing import NamedTuple

from schedules import splits
from schedules.job import Job
from schedules.models import Profiled
from schedules.pipelines.actions import CountError, Orders
from schedules.pipelines.registry import SCHEDULES, orders_of
from simulator.errors import Problem, refuse
from simulator.scenario import schema
from simulator.scenario.layout import either, nearest


class Pipeline(NamedTuple):
    name: str
    chunks: int
    orders: Orders
    split: list[int]


def schedule_of(parallel: schema.Parallel) -> str:
    default = "interleaved" if (parallel.virtual_stages or 1) > 1 else "1f1b"
    return parallel.schedule or default


def resolve_pipeline(parallel: schema.Parallel, job: Job, warnings: list[Problem]) -> Pipeline:
    name = schedule_of(parallel)
    entry = SCHEDULES[name]
    chunks = (entry.takes_chunks and parallel.virtual_stages) or entry.chunks
    if parallel.virtual_stages not in (None, chunks):
        cause = f"has no effect: {name} has {chunks} chunk{'s' * (chunks > 1)} a rank"
        warnings.append(Problem("parallel.virtual_stages", cause))
    if parallel.microbatch_group and not entry.takes_group:
        warnings.append(Problem("parallel.microbatch_group", f"has no effect under {name}"))
    split = _split(parallel, job, job.mesh.pp * chunks)
    return Pipeline(
        name, chunks, _named_orders(name, chunks, parallel.microbatch_group, job), split
    )


def _named_orders(name: str, chunks: int, group: int | None, job: Job) -> Orders:
    def generate(microbatches: int) -> Orders:
        return orders_of(name, job.mesh.pp, microbatches, chunks, job.framework.name, group)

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
        cause = f"gives {job.microbatches} microbatches a step, but {name} needs {error}"
        fix = f"use {either([n * unit for n in counts])}, for {either(counts)} microbatches"
        if not counts:
            raise refuse(
                "parallel.microbatch_group", cause, f"make it at least pp ({job.mesh.pp})"
            ) from None
        raise refuse("batch.global", cause, fix) from None


def _split(parallel: schema.Parallel, job: Job, stages: int) -> list[int]:
    layers, how, key = job.model.layers, parallel.layer_split, "parallel.layer_split"
    has_ends = not isinstance(job.model, Profiled)
    if isinstance(how, list):
        if len(how) != stages or sum(how) != layers:
            cause = f"has {sum(how)} layers in {len(how)} stages"
            raise refuse(key, cause, f"list {stages} numbers that add up to {layers}")
        split = how
    elif how == "ends-lighter" and stages > 1:
        split = splits.ends_lighter(layers, stages)
    else:
        split = splits.even(layers, stages)
    inner = split[1:-1] if has_ends and how != "even" else split
    if min(inner, default=1) < 1 or min(split) < 0:
        if isinstance(how, list):
            raise refuse(key, "leaves a stage with nothing to do", "give each stage a layer")
        fits_lighter = has_ends and layers + 2 >= stages
        fix = "use layer_split: ends-lighter" if fits_lighter else "lower pp or virtual_stages"
        raise refuse("parallel.pp", f"{layers} layers cannot fill {stages} stages", fix)
    return split
