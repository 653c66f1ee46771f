"""A job's sections as the Job that programs are built from."""

from collections.abc import Iterator
from typing import Any

from schedules.frameworks.registry import FRAMEWORKS
from schedules.job import Job
from schedules.keys import values_of
from schedules.layers.experts import Experts
from schedules.layers.timed import Timed
from schedules.models.model import Model
from schedules.training import Training
from simulator.errors import Problem, refuse
from simulator.scenario.resolve.layout import check_layout, resolve_mesh
from simulator.scenario.schema import sections as schema
from simulator.units import MAX_TIME_S, format_time
from topologies.hardware.gpus import Gpu

_MANY_MICROBATCHES = 4096  # eight times the most in the table of published runs


def resolve_job(section: schema.JobSection, model: Model, gpu: Gpu, gpus: int, seed: int) -> Job:
    """The job that a section describes on this many GPUs, with its defaults filled in."""
    batch, parallel, training = section.batch, section.parallel, section.training
    mesh, framework = resolve_mesh(parallel, gpus), FRAMEWORKS[training.framework]
    overlap = {axis for axis, on in training.overlap if on}
    if training.overlap.ep is None and parallel.schedule not in (None, "interleaved", "1f1b"):
        overlap.add("ep")  # wherever the schedule pairs passes of its own accord
    if framework.reduces_in_full and parallel.zero == 0:
        overlap.discard("dp")
    context = {"framework": framework, "zero": parallel.zero, "gpu_attention": gpu.attention}
    job = Job(
        model=model,
        mesh=mesh,
        micro=batch.micro,
        microbatches=(batch.global_ or 0) // (mesh.dp * batch.micro),
        seq_len=batch.seq_len or 0,
        framework=framework,
        zero=parallel.zero,
        bucket_bytes=parallel.bucket_size,
        prefetch=parallel.prefetch,
        sequence_parallel=mesh.tp > 1 and parallel.sequence_parallel is not False,
        cp_style=parallel.cp_style,
        overlap=frozenset(overlap),
        seed=seed,
        **values_of(Training, vars(training), context),
    )
    check_layout(section, job)
    _check_length(job)
    if job.precision == "fp8" and not gpu.is_ideal and not gpu.has_fp8:
        raise refuse("training.precision", f"the {gpu.name} has no fp8", "use bf16")
    return job


def unused_keys(job: Job) -> dict[str, str]:
    """The keys that can do nothing in this job, each with the reason."""
    mesh, model = job.mesh, job.model
    dense = model.has_shape and not model.keys["experts"]
    expert_keys = "model.top_k model.expert_ffn_hidden model.shared_experts model.routing"
    windowless = model.has_shape and not model.keys["sliding_window"]
    rules = (
        (not model.has_shape, "on a profiled model", "training.attention training.dropout"),
        (dense, "without model.experts", f"{expert_keys} model.dense_layers"),
        (windowless, "without model.sliding_window", "model.full_attention_layers"),
        (mesh.tp == 1, "without tp", "parallel.sequence_parallel"),
        (not job.sequence_parallel, "without sequence parallelism", "training.overlap.tp"),
        (mesh.cp == 1, "without cp", "parallel.cp_style"),
        (mesh.cp == 1 or job.cp_style != "ring", "without ring attention", "training.overlap.cp"),
        (mesh.pp == 1, "without pp", "parallel.microbatch_group training.overlap.steps"),
        (mesh.ep == 1, "without ep", "training.dispatch_sync"),
        (job.zero == 0, "without ZeRO", "parallel.shard_group"),
        (not job.gathers_weights, "unless weights are sharded", "parallel.prefetch"),
        (job.gathers_weights, "where each layer is its own bucket", "parallel.bucket_size"),
        (
            job.framework.reduces_in_full and not job.zero,
            "at stage 0 under deepspeed",
            "training.overlap.dp",
        ),
        (
            job.recompute != "selective",
            "without recompute: selective",
            "training.recompute_modules",
        ),
        (job.recompute != "full", "without recompute: full", "training.recompute_layers"),
        (job.recompute != "full", "without recompute: full", "training.recompute_every"),
    )
    return {key: reason for is_idle, reason, keys in rules if is_idle for key in keys.split()}


def idle_keys(section: schema.JobSection, job: Job) -> Iterator[Problem]:
    """Warnings for keys that are set but can do nothing in this job, or less than it seems."""
    model = job.model
    latent = model.uses("mla")
    for key, reason in unused_keys(job).items():
        if _given(section, key):
            yield Problem(key, f"has no effect {reason}")
    if not model.has_shape and job.recompute == "selective":
        yield Problem(
            "training.recompute", "selective has no effect on a profiled model", "use full"
        )
    if job.recomputes("mla") and not latent:
        yield Problem("training.recompute_modules", "mla has no effect without model.mla")
    for key in ("model.dense_layers", "model.full_attention_layers"):
        if (
            isinstance(listed := _given(section, key), list)
            and max(listed, default=0) >= model.layers
        ):
            cause = f"there is no layer {max(listed)}"
            yield Problem(key, cause, f"count from 0 to {model.layers - 1}")
    yield from (Problem(*flaw) for each in model.used for flaw in each.warnings(job))
    if model.has_shape and model.keys["experts"]:
        yield from _idle_expert_keys(section, model.sizes_of(Experts))
    tokens = section.batch.global_ or 0
    if job.microbatches >= _MANY_MICROBATCHES and job.seq_len > 1 and tokens % job.seq_len == 0:
        cause = f"counts sequences, and makes {job.microbatches:,} microbatches a step"
        yield Problem("batch.global", cause, f"if it is in tokens, write {tokens // job.seq_len}")


def _idle_expert_keys(section: schema.JobSection, experts: Experts) -> Iterator[Problem]:
    # A whole shape names ffn_hidden as a matter of course, so only a change to a preset counts.
    if section.model.preset and _given(section, "model.ffn_hidden") and not experts.dense_layers:
        cause = "has no effect where every layer has experts"
        yield Problem("model.ffn_hidden", cause, "use model.expert_ffn_hidden")
    if (_given(section, "model.routing.groups") or 1) == experts.routing.max_groups > 1:
        cause = "has no effect while a token may reach every group"
        yield Problem("model.routing.groups", cause, "lower model.routing.max_groups")


def _check_length(job: Job) -> None:
    timed = [each for each in job.model.sizes if isinstance(each, Timed)]
    total_s = job.microbatches * sum(max(each.alone_s, each.paired_s or 0) for each in timed)
    if total_s > MAX_TIME_S:
        cause = f"makes a step of {format_time(total_s)} of computing"
        raise refuse("model.profile", cause, "check the units: a bare number is in seconds")


def _given(section: Any, key: str) -> Any:
    for name in key.split("."):
        section = section and section.given().get(name)
    return section
