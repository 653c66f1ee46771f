"""A job's sections as the settled Job that the generators take."""

from collections.abc import Iterator
from typing import Any

from schedules.frameworks import FRAMEWORKS
from schedules.job import Job
from schedules.models import Model, Profiled, Transformer
from simulator.errors import Problem, refuse
from simulator.scenario import schema
from simulator.scenario.layout import check_layout, resolve_mesh
from topologies.gpus import Gpu


def resolve_job(section: schema.Job, model: Model, gpu: Gpu, gpus: int, seed: int) -> Job:
    batch, parallel, training = section.batch, section.parallel, section.training
    mesh = resolve_mesh(parallel, gpus)
    sequence_parallel = mesh.tp > 1 and parallel.sequence_parallel is not False
    check_layout(section, model, mesh, sequence_parallel)
    if training.precision == "fp8" and gpu.kernels and not gpu.has_fp8:
        raise refuse("training.precision", f"the {gpu.name} has no fp8", "use bf16")
    framework = FRAMEWORKS[training.framework]
    grad_dtype = "bf16" if training.precision == "fp8" else training.precision
    fp32_weights = framework.fp32_weights and parallel.zero < framework.fsdp_from_stage
    if fp32_weights or (framework.fp32_gradients and grad_dtype == "bf16"):
        grad_dtype = "fp32"
    overlap = {axis for axis, on in training.overlap if on}
    if training.overlap.ep is None and parallel.schedule not in (None, "interleaved", "1f1b"):
        overlap.add("ep")  # wherever the schedule pairs passes of its own accord
    if framework.reduces_in_full and parallel.zero == 0:
        overlap.discard("dp")
    return Job(
        model,
        mesh,
        batch.micro,
        (batch.global_ or 0) // (mesh.dp * batch.micro),
        batch.seq_len or 0,
        framework,
        zero=parallel.zero,
        bucket_bytes=parallel.bucket_size,
        prefetch=parallel.prefetch,
        sequence_parallel=sequence_parallel,
        cp_style=parallel.cp_style,
        precision=training.precision,
        grad_dtype=training.grad_dtype or grad_dtype,
        moment_dtype=training.moment_dtype,
        attention=training.attention or gpu.attention,
        dropout=training.dropout,
        recompute=training.recompute,
        recompute_modules=frozenset(
            training.recompute_modules if training.recompute == "selective" else ()
        ),
        recompute_layers=training.recompute_layers,
        recompute_every=training.recompute_every,
        offload=frozenset(training.offload),
        overlap=frozenset(overlap),
        dispatch_sync_s=training.dispatch_sync,
        seed=seed,
    )


def idle_keys(section: schema.Job, job: Job) -> Iterator[Problem]:
    """Warnings for keys that are set but can do nothing in this job."""
    mesh, model = job.mesh, job.model
    dense = isinstance(model, Transformer) and not model.experts
    latent = isinstance(model, Transformer) and model.mla is not None
    expert_keys = "model.top_k model.expert_ffn_hidden model.shared_experts model.routing"
    rules = (
        (isinstance(model, Profiled), "on a profiled model", "training.attention training.dropout"),
        (dense, "without model.experts", expert_keys),
        (mesh.tp == 1, "without tp", "parallel.sequence_parallel"),
        (not job.sequence_parallel, "without sequence parallelism", "training.overlap.tp"),
        (mesh.cp == 1, "without cp", "parallel.cp_style"),
        (mesh.cp == 1 or job.cp_style != "ring", "without ring attention", "training.overlap.cp"),
        (mesh.pp == 1, "without pp", "parallel.microbatch_group training.overlap.steps"),
        (mesh.ep == 1, "without ep", "training.dispatch_sync"),
        (job.zero == 0, "without ZeRO", "parallel.shard_group"),
        (not job.gathers_weights, "unless weights are sharded", "parallel.prefetch"),
        (job.gathers_weights, "where each layer is its own bucket", "parallel.bucket_size"),
        ("dp" not in job.overlap, "at stage 0 under deepspeed", "training.overlap.dp"),
        (
            job.recompute != "selective",
            "without recompute: selective",
            "training.recompute_modules",
        ),
        (job.recompute != "full", "without recompute: full", "training.recompute_layers"),
        (job.recompute != "full", "without recompute: full", "training.recompute_every"),
    )
    for is_idle, reason, keys in rules:
        for key in keys.split() if is_idle else ():
            if _given(section, key):
                yield Problem(key, f"has no effect {reason}")
    if isinstance(model, Profiled) and job.recompute == "selective":
        yield Problem(
            "training.recompute", "selective has no effect on a profiled model", "use full"
        )
    if "mla" in job.recompute_modules and not latent:
        yield Problem("training.recompute_modules", "mla has no effect without model.mla")


def _given(section: Any, key: str) -> Any:
    for name in key.split("."):
        section = section and section.given().get(name)
    return section
