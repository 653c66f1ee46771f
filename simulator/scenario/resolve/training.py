"""A job's sections as the Job that programs are built from."""

from functools import partial

from schedules.documents import Documents
from schedules.frameworks.registry import beyond_the_framework, offers, stack_of
from schedules.job import Job, training_values
from schedules.kernels import QUANTIZED
from schedules.layers.timed import Timed
from schedules.models.assembly import model_of
from schedules.models.model import Model
from schedules.pipelines.registry import AUTO
from schedules.post_training_keys import RL_METHODS
from schedules.stack import Framework
from simulator.errors import refuse
from simulator.scenario.resolve.layout import check_layout, resolve_mesh
from simulator.scenario.resolve.sites import check_sync, with_islands
from simulator.scenario.schema import sections as schema
from simulator.units import MAX_TIME_S, format_time
from topologies.hardware.gpus import Gpu


def resolve_job(
    section: schema.JobSection,
    model: Model,
    gpu: Gpu,
    gpus: int,
    seed: int,
    data: Documents | None,
    sites: int = 1,
) -> Job:
    """The job that a section describes on this many GPUs, with its defaults filled in.

    The ZeRO stage is by default the framework's, or a higher one that the other settings need.
    """
    framework = stack_of(section.training.framework, section.training.sharding)
    predicts = framework.layers.predicts
    is_dropped = predicts == "never" or (predicts == "unpipelined" and section.parallel.pp > 1)
    if model.mtp_layers and is_dropped and section.model.given().get("mtp_layers") is None:
        model = model_of(model.keys | {"mtp_layers": 0})
    at_stage = partial(_job_at_stage, section, framework, model, gpu, gpus, seed, data, sites)
    if (zero := section.parallel.zero) is not None:
        return at_stage(zero)
    sharding = framework.sharding
    is_rl = section.post_training and section.post_training.given().get("method") in RL_METHODS
    job = at_stage(max(sharding.default_stage, sharding.rl_stage if is_rl else 0))
    if "parameters" in job.offload:
        return at_stage(3)
    if job.zero or not (flaws := _flaws(job)):
        return job
    sharded = at_stage(1 if offers(framework, "parallel.zero", 1) else 3)
    return sharded if _flaws(sharded) < flaws else job


def _flaws(job: Job) -> int:
    """The number of a job's settings, its schedule aside, that its framework cannot run."""
    return len([*beyond_the_framework(job, "1f1b")])


def _job_at_stage(
    section: schema.JobSection,
    framework: Framework,
    model: Model,
    gpu: Gpu,
    gpus: int,
    seed: int,
    data: Documents | None,
    sites: int,
    zero: int,
) -> Job:
    batch, parallel, training = section.batch, section.parallel, section.training
    group = parallel.shard_group if zero else None
    if framework.sharding.only_fsdp and not zero:
        zero, group = 3, 1 if gpus > parallel.tp * parallel.pp else None
    mesh = resolve_mesh(parallel, gpus, group)
    overlap = {axis for axis, on in training.overlap if on}
    schedule = "1f1b" if parallel.schedule == AUTO and mesh.pp == 1 else parallel.schedule
    if training.overlap.ep is None and schedule not in (None, "interleaved", "1f1b"):
        overlap.add("ep")  # wherever the schedule pairs passes of its own accord
    if training.overlap.steps is None and schedule == "zb-h2":
        overlap.add("steps")  # its paper's optimizer step has no barrier
    if training.overlap.pp is None:
        overlap.add("pp")  # but see `with_blocking_sends`
    if not framework.sharding.overlaps_at_stage_0 and zero == 0:
        overlap.discard("dp")
    given = training.model_dump(exclude={"overlap"}, exclude_unset=True, exclude_none=True)
    if sites > 1 and given.get("sync", {}).get("every", 1) > 1 and model.has_weights:
        mesh = with_islands(mesh, sites, parallel)
    if batch.packing == "padded":  # no graph fits microbatches of several lengths
        given.setdefault("cuda_graphs", [])
    if (splits := parallel.sequence_parallel) is None:
        splits = offers(framework, "parallel.sequence_parallel", True)
    styles = [each for each in schema.CP_STYLES if offers(framework, "parallel.cp_style", each)]
    job = Job(
        model=model,
        mesh=mesh,
        micro=batch.micro,
        microbatches=(batch.global_ or 0) // (mesh.dp * batch.micro),
        seq_len=batch.seq_len or 0,
        data=data if model.has_shape else None,
        packing=batch.packing or "packed",
        framework=framework,
        zero=zero,
        bucket_bytes=parallel.bucket_size,
        prefetch=parallel.prefetch,
        sequence_parallel=mesh.tp > 1 and splits,
        cp_style=parallel.cp_style or (styles[0] if styles else "ring"),
        overlap=frozenset(overlap),
        mtp_stage=parallel.mtp_stage if model.mtp_layers and mesh.pp > 1 else None,
        sites=sites,
        seed=seed,
        on_ideal_gpu=gpu.is_ideal,
        gpu_architecture=gpu.architecture,
        **training_values(given, framework, mesh, zero, gpu.attention),
    )
    check_layout(section, job)
    check_sync(job)
    _check_length(job)
    if not gpu.supports(job.precision):
        nearest = ["fp8"] * (job.precision in QUANTIZED) + ["bf16"]
        fix = f"use {next(filter(gpu.supports, nearest), 'fp16')}"
        raise refuse("training.precision", f"the {gpu.name} has no {job.precision}", fix)
    return job


def _check_length(job: Job) -> None:
    timed = [each for each in job.model.sizes if isinstance(each, Timed)]
    total_s = (
        job.microbatches
        * job.micro
        * sum(max(each.alone_s, each.paired_s or 0) / each.micro for each in timed)
    )
    if total_s > MAX_TIME_S:
        cause = f"makes a step of {format_time(total_s)} of computing"
        raise refuse("model.profile", cause, "check the units: a bare number is in seconds")
