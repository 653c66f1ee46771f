"""Warnings for keys that are set but do nothing in a job, or less than they seem to."""

from collections.abc import Iterator
from dataclasses import replace
from functools import cache
from typing import Any

from schedules.build.layers import distinct_layers
from schedules.conflicts import trains_weights
from schedules.documents import PACKINGS
from schedules.frameworks.registry import beyond_the_framework
from schedules.job import Job, training_values
from schedules.kernels import QUANTIZED
from schedules.keys import Condition, Idle, keys_of
from schedules.layers.experts import Routing
from schedules.optimizers.registry import OPTIMIZERS
from schedules.pipelines.actions import Pair
from schedules.pipelines.registry import AUTO, SCHEDULES
from schedules.training import Training
from simulator.errors import Problem, idle
from simulator.scenario.read.source import Source
from simulator.scenario.resolve.pipeline import Pipeline
from simulator.scenario.schema import sections as schema
from simulator.scenario.schema.fields import Applies, Section, all_keys
from topologies.hardware.gpus import GPUS, Gpu

_MANY_MICROBATCHES = 4096  # eight times the most in the table of published runs


@cache
def _fields() -> dict[str, Any]:
    return {key: f for key, f in all_keys(schema.Scenario).items() if not key.startswith("jobs.")}


@cache
def _conditions() -> dict[str, list[Condition]]:
    """The conditions under which each key has an effect, as its declaration gives them."""
    found = {key: [m for m in f.metadata if isinstance(m, Applies)] for key, f in _fields().items()}
    return {key: list(applies[0].conditions) for key, applies in found.items() if applies}


def unused_keys(job: Job) -> dict[str, Condition]:
    """The keys that can do nothing in this job, each with the first condition that fails."""
    unused: dict[str, Condition] = {}
    for key, conditions in _conditions().items():
        # A model has either a shape or a profile.
        if key.startswith("model.") and key.startswith("model.profile") == job.model.has_shape:
            continue
        # The conditions on a model's keys ask about the model that is trained.
        if key.startswith("post_training.teacher." if job.post_training else "post_training."):
            continue
        failed = next((each for each in conditions if not each.holds(job)), None)
        if failed and key.rpartition(".")[0] not in unused:
            unused[key] = failed
    return unused


def idle_keys(
    section: schema.JobSection, job: Job, pipeline: Pipeline, gpu: Gpu, source: Source
) -> list[Problem]:
    """Warn of one job's keys that have no effect, or that were probably not meant."""
    problems = []
    for key, condition in unused_keys(job).items():
        default = _default(key, job, gpu)
        for value in () if source.ships(key) else _given(section, key):
            if value != default if condition.quiet else value or value != (default or value):
                problems.append(idle(key, condition.otherwise, condition.fix))
                break
    for flaw in (flaw for each in job.model.used for flaw in each.warnings(job.context)):
        problems.append(idle(*flaw) if isinstance(flaw, Idle) else Problem(*flaw))
    # Timed layers under the default framework are a lesson in schedules, and not a real job.
    is_real = job.model.has_shape or _given(section, "training.framework")
    named = pipeline.name if pipeline.name in (*SCHEDULES, AUTO) else None
    flaws = beyond_the_framework(job, named) if is_real else ()
    # A shipped scenario describes a published run, which had the release of its day.
    if source.ships("training.framework") and not source.overridden:
        flaws = ()
    problems += [Problem(*flaw, kind="framework") for flaw in flaws]
    problems += [*_idle_items(job), *_unpaired(section, pipeline), *_slips(section, job)]
    problems += _doubts(job, gpu)
    return list(dict.fromkeys(problems))


def _given(holder: Any, key: str) -> list[Any]:
    """The values that a scenario sets for a key: one at most, or one in each table of a list."""
    name, _, rest = key.partition(".")
    value = holder.given().get(name) if isinstance(holder, Section) else None
    if not rest:
        return [] if value is None else [value]
    return [
        v for each in (value if isinstance(value, list) else [value]) for v in _given(each, rest)
    ]


def _default(key: str, job: Job, gpu: Gpu) -> Any:
    table, _, name = key.rpartition(".")
    if table == "cluster.gpu":
        return getattr(GPUS[gpu.name], name, None)
    if key == "parallel.zero":
        return job.sharding.default_stage
    if key == "model.routing.skew":
        return Routing.skew
    if key == "model.routing.spread":
        return 0  # forced balance is no slip where the loads do not matter
    if table == "training" and _fields()[key].default is None:
        others = keys_of(job, Training) | {name: None}
        return training_values(others, job.framework, job.mesh, job.zero, gpu.attention).get(name)
    return PACKINGS[0] if key == "batch.packing" else _fields()[key].default


def _idle_items(job: Job) -> Iterator[Problem]:
    """Items of a list that name something which this job does not have."""
    unused, work = unused_keys(job), cache(lambda: _work_of(job))
    for name, items in (
        ("recompute_modules", job.recompute_modules),
        ("keep", job.keep),
        ("cuda_graphs", job.cuda_graphs - {"step"}),
        ("fusions", job.fusions - {"optimizer"}),
    ):
        fix = "no layer has it" + ", or it is fused already" * (name == "fusions")
        for item in sorted(items) if f"training.{name}" not in unused else ():
            fewer: dict[str, Any] = {name: getattr(job, name) - {item}}
            without = replace(job, **fewer)
            if _work_of(without) == work():
                yield idle(f"training.{name}", "in this job", fix, item=item)
    if job.lora:
        for item in sorted(job.lora.targets):
            alone = replace(job, lora=replace(job.lora, targets=frozenset([item])))
            if not trains_weights(alone):
                yield idle("training.lora.targets", ": no layer has it", item=item)
    if "optimizer" in job.fusions and job.framework.sharding.fused_optimizer:
        yield idle("training.fusions", ": the framework's is fused", item="optimizer")
    elif "optimizer" in job.fusions and OPTIMIZERS[job.optimizer].always_fused:
        yield idle("training.fusions", f": {job.optimizer} is fused", item="optimizer")
    if not job.model.has_weights:
        for item in sorted(job.offload - {"activations"}):
            yield idle("training.offload", "without parameters", item=item)
    if "activations" in job.offload and not any(
        x.saved_bytes + x.input_bytes for x in distinct_layers(job)
    ):
        yield idle("training.offload", ": the layers save nothing", item="activations")


def _work_of(job: Job) -> list[object]:
    """What the job's layers run and save, in a form that can be compared."""
    return [
        (part.saved, part.kept, [vars(op) for ops in (*part.forward, *part.backward) for op in ops])
        for layer in distinct_layers(job)
        for part in layer.parts
    ]


def _unpaired(section: schema.JobSection, pipeline: Pipeline) -> Iterator[Problem]:
    """Keys that only matter where a forward and a backward run as a pair."""
    keys = ["model.profile.paired"] * bool(_given(section, "model.profile.paired"))
    keys += ["training.overlap.ep"] * bool(section.training.overlap.ep)
    if keys and not any(isinstance(item, Pair) for order in pipeline.orders for item in order):
        fix = "use dualpipe, dualpipe-v, or overlap.ep with interleaved or pp 1 and 2 microbatches"
        for key in keys:
            yield idle(key, f": {pipeline.name} pairs no passes", fix)


def _slips(section: schema.JobSection, job: Job) -> Iterator[Problem]:
    """Keys that were probably meant for something else."""
    # A whole shape names ffn_hidden as a matter of course, so only a change to a preset counts.
    changes_width = section.model.preset and _given(section, "model.ffn_hidden")
    if changes_width and job.model.uses("experts") and not job.model.uses("mlp"):
        reason = "where every layer has experts"
        yield idle("model.ffn_hidden", reason, "use model.expert_ffn_hidden")
    tokens = section.batch.global_ or 0
    if job.microbatches >= _MANY_MICROBATCHES and job.seq_len > 1 and tokens % job.seq_len == 0:
        cause = f"counts sequences, and makes {job.microbatches:,} microbatches a step"
        yield Problem("batch.global", cause, f"if it is in tokens, write {tokens // job.seq_len}")


def _doubts(job: Job, gpu: Gpu) -> Iterator[Problem]:
    """What is simulated as it is written, though a real job would differ."""
    if job.precision in QUANTIZED and job.bf16_layers >= job.model.layers:
        yield Problem("training.bf16_layers", "leaves no layer quantized", "use precision: bf16")
    if job.dispatcher in ("deepep", "hybridep") and gpu.compiled:
        yield Problem("training.dispatcher", f"{job.dispatcher} does not run on a {gpu.name}")
    if "step" in job.cuda_graphs and job.data and job.packing == "padded":
        cause = "step cannot be captured while microbatches differ in length"
        yield Problem("training.cuda_graphs", cause, "pack the documents")
