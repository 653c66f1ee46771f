"""The `post_training` section, checked against the rest of its job."""

from collections.abc import Iterator
from dataclasses import replace
from functools import lru_cache
from math import ceil, gcd

import numpy as np

from schedules.documents import Documents
from schedules.generation.generator import Generator
from schedules.generation.lengths import response_lengths
from schedules.job import Job
from schedules.keys import from_keys
from schedules.models.model import Model
from schedules.post_training.sharing import set_share
from schedules.post_training_keys import METHODS, RL_METHODS, Generation, PostTraining
from simulator.errors import Problem, ScenarioError, idle, refuse, restating
from simulator.scenario.read.source import Source
from simulator.scenario.resolve.documents import lengths_of
from simulator.scenario.resolve.layout import check_layout, divisors, either, nearest
from simulator.scenario.resolve.model import resolve_model
from simulator.scenario.schema import sections as schema
from simulator.units import format_bytes
from topologies.hardware.gpus import Gpu

KEY = "post_training"
MAX_RESPONSES = 2**20  # in a step
_LENGTHS = 2**12  # so many stand for the distribution of the responses
_SHAPE = "give the model's shape, or name a preset"


def trainer_gpus(section: schema.JobSection, gpus: int) -> int:
    """How many of a job's GPUs train, once the generator has taken its own."""
    keys = section.post_training.model_dump(exclude_none=True) if section.post_training else {}
    own: int = 0 if keys.get("method") == "dpo" else keys.get("generation", {}).get("gpus", 0)
    if own >= gpus:
        cause = f"{own} leaves none of the job's {gpus} GPUs to train"
        raise refuse(f"{KEY}.generation.gpus", cause, "lower it, or use 0 to share them all")
    return gpus - own


def with_post_training(
    section: schema.JobSection,
    job: Job,
    gpu: Gpu,
    source: Source,
    warnings: list[Problem],
    like: PostTraining | None = None,
) -> Job:
    """The job with any post-training. With `like`, its responses and teacher are not read again."""
    given = section.post_training
    if given is None:
        return job
    keys = given.model_dump(exclude={"teacher", "responses"}, exclude_none=True)
    if "method" not in keys:
        raise refuse(f"{KEY}.method", "is missing", f"use one of {', '.join(METHODS)}")
    if keys["method"] in RL_METHODS:
        keys.setdefault("generation", {})
    elif keys["method"] == "dpo":
        keys.pop("generation", None)
    known = {"sequences": job.global_batch, "seq_len": job.seq_len, "trained_in": job.precision}
    post = from_keys(PostTraining, keys, known)
    if like and like.responses:
        post = replace(post, responses=like.responses)
    else:
        post = _with_responses(post, given.responses, source)
    if not post.generation:
        post = replace(post, samples_per_prompt=1, update_batch=job.global_batch)
    if not post.generator_gpus:
        post = replace(post, staleness=0)
    if post.method == "distillation":
        teacher = _teacher(section, job, source, warnings, like.teacher if like else None)
        post = replace(post, teacher=teacher, reference=False)
    if problems := [*_problems(post, job, gpu)]:
        raise ScenarioError(*problems)
    job = replace(job, post_training=post, micro=job.micro * post.sequences_per_example)
    lengths = post.responses or post.response_mean
    if post.generation:
        _check_share(post.generation, job, gpu)
        sequences = _with_prompts(lengths, post.prompt_len, job.seq_len, job.global_batch, job.seed)
        usual = "padded" if job.framework.pads_responses else "packed"
        packing = section.batch.packing or usual
        job = replace(job, generated=sequences, packing=packing, gpu_bytes=gpu.memory_bytes)
        return _padded(section, job) if packing == "padded" else job
    if lengths:
        data = _with_prompts(lengths, post.prompt_len, job.seq_len)
        if section.batch.packing not in (None, "padded"):
            warnings.append(idle("batch.packing", f"with {KEY}.responses"))
        return _padded(section, replace(job, data=data))
    is_padded = job.data and post.method == "dpo" and not section.batch.packing  # as in TRL
    return _padded(section, job) if is_padded else job


def _padded(section: schema.JobSection, job: Job) -> Job:
    graphs = job.cuda_graphs if "cuda_graphs" in section.training.given() else frozenset()
    return replace(job, packing="padded", cuda_graphs=graphs)


@lru_cache(maxsize=4)  # a study's variants share the steps that are drawn from one object
def _with_prompts(
    responses: Documents | float | None,
    prompt_len: int,
    seq_len: int,
    count: int = _LENGTHS,
    seed: int = 0,
) -> Documents:
    lengths = response_lengths(responses, count, seq_len - prompt_len, seed)
    return Documents(prompt_len + np.array(lengths))


def _with_responses(
    post: PostTraining, section: schema.Responses | None, source: Source
) -> PostTraining:
    key = f"{KEY}.responses"
    if section is None:
        return post
    if section.mean is None:
        return replace(post, responses=lengths_of(section, key, source))
    if len(section.given()) > 1:
        raise refuse(key, "has a mean and other lengths", "keep mean, lengths, or median and sigma")
    return replace(post, response_mean=section.mean)


def _teacher(
    section: schema.JobSection,
    job: Job,
    source: Source,
    warnings: list[Problem],
    known: Model | None,
) -> Model:
    """The teacher, which is laid out as the student is."""
    key = f"{KEY}.teacher"
    if not (section.post_training and section.post_training.teacher):
        raise refuse(key, "is missing", "name a preset, or the path of a Hugging Face config")

    def as_the_teacher(problem: Problem) -> Problem:
        if problem.key.partition(".")[0] == "model":
            return problem._replace(key=key + problem.key.removeprefix("model"))
        return problem._replace(cause=f"for the teacher, {problem.cause}")

    own: list[Problem] = []
    with restating(as_the_teacher):
        teacher = known or resolve_model(section.post_training.teacher, source, own)
        check_layout(section, job.of_model(teacher))
    warnings += map(as_the_teacher, own)
    if teacher.has_shape != job.model.has_shape:
        raise refuse(key, "cannot mix a profile with a shape", "describe both models in one way")
    if teacher.has_shape and teacher.vocab != job.model.vocab:
        cause = f"has a vocabulary of {teacher.vocab:,}, and the student one of {job.model.vocab:,}"
        fix = f"choose one with the same tokenizer; if only its padding differs, set {key}.vocab"
        raise refuse(key, cause, fix)
    return teacher


def check_teacher(job: Job, stages: int) -> None:
    """Refuse a teacher that is too shallow for the student's pipeline."""
    teacher = job.post_training and job.post_training.teacher
    if teacher and teacher.layers != job.model.layers and teacher.layers < stages:
        cause = f"has {teacher.layers} layers, which cannot fill the student's {stages} stages"
        raise refuse(f"{KEY}.teacher", cause, "lower parallel.pp or parallel.virtual_stages")


def _problems(post: PostTraining, job: Job, gpu: Gpu) -> Iterator[Problem]:
    has_lengths = post.responses or post.response_mean
    if job.diloco:
        yield Problem("training.sync", "is not modelled in post-training", "remove it")
    if not job.model.has_shape:
        if post.generation or has_lengths:
            cause = "a profiled model has no tokens to generate or count"
            yield Problem(f"{KEY}.{'method' if post.generation else 'responses'}", cause, _SHAPE)
        return
    if job.data and (post.generation or has_lengths):
        cause = "cannot be used where sequences are prompts with their responses"
        yield Problem("batch.documents", cause, f"remove it, and give {KEY}.responses")
    room = job.seq_len - post.prompt_len
    if room < 1:
        cause = f"{post.prompt_len:,} leaves no room for a response in {job.seq_len:,} tokens"
        fix = "raise batch.seq_len, which counts the prompt and the longest response"
        yield Problem(f"{KEY}.prompt_len", cause, fix)
    elif (post.response_mean or 0) > room:
        cause = f"is over the {room:,} tokens that batch.seq_len leaves after the prompt"
        yield Problem(f"{KEY}.responses.mean", cause, "lower it, or raise batch.seq_len")
    if post.generation:
        yield from _batch_problems(post, job)
        yield from _generator_problems(post.generation, job, gpu)


def _batch_problems(post: PostTraining, job: Job) -> Iterator[Problem]:
    total, unit = job.global_batch, job.mesh.dp * job.micro
    if total > MAX_RESPONSES:
        cause = f"{total:,} responses a step are over the limit of {MAX_RESPONSES:,}"
        yield Problem("batch.global", cause, "it counts sequences, not tokens: lower it")
        return
    if (generated := total * post.oversampling) > MAX_RESPONSES:
        cause = f"makes {generated:,} responses a step, over the limit of {MAX_RESPONSES:,}"
        yield Problem(f"{KEY}.oversampling", cause, "lower it")
    if total % post.samples_per_prompt:
        cause = f"{post.samples_per_prompt} does not divide batch.global ({total})"
        fix = "batch.global counts responses: make it prompts × samples_per_prompt"
        yield Problem(f"{KEY}.samples_per_prompt", cause, fix)
    if total % post.update_batch or post.update_batch % unit:
        cause = f"{post.update_batch} must divide batch.global ({total})"
        cause += f", and be a multiple of dp × micro = {job.mesh.dp} × {job.micro}"
        fits = [size for size in divisors(total) if size % unit == 0]
        closest = sorted(fits, key=lambda size: abs(size - post.update_batch))[:2]
        yield Problem(f"{KEY}.update_batch", cause, f"use {either(sorted(closest))}")


def _generator_problems(generation: Generation, job: Job, gpu: Gpu) -> Iterator[Problem]:
    key, gpus = f"{KEY}.generation", generation.gpus or job.mesh.size
    experts = job.model.keys["experts"] if job.model.uses("experts") else 0
    if not gpu.supports(generation.precision):
        yield Problem(f"{key}.precision", f"the {gpu.name} has no {generation.precision}")
    for axis, degree, count, what in (
        ("tp", generation.tp, job.model.keys.get("heads", 1), "attention heads"),
        ("ep", generation.ep, experts, "experts"),
    ):
        if degree > 1 and generation.engine == "transformers":
            cause = "transformers generates with a whole model on each GPU"
            yield Problem(f"{key}.{axis}", cause, "remove it, or use engine: vllm")
        elif degree > 1 and not count:
            yield Problem(f"{key}.{axis}", f"the model has no {what}", "remove it")
        elif (both := gcd(gpus, count)) % degree:
            whole = f"{gpus} GPUs that generate" if gpus % degree else f"{count} {what}"
            fix = f"use {either(nearest(degree, divisors(both).__contains__) or [1])}"
            yield Problem(f"{key}.{axis}", f"{degree} does not divide the {whole}", fix)
    if max(generation.tp, generation.ep) % min(generation.tp, generation.ep):
        cause = f"{generation.ep} and tp {generation.tp} must divide one another"
        yield Problem(f"{key}.ep", cause, "make it a multiple of tp")


def _check_share(keys: Generation, job: Job, gpu: Gpu) -> None:
    """vLLM does not start in a share that cannot hold one whole sequence beside the weights.

    If the whole GPU cannot either, the run says that it does not fit, and what would.
    """
    if not (share := set_share(job, keys)):
        return
    generator = Generator(job, keys.engine, keys.tp, keys.ep, keys.precision)
    least_bytes = generator.least_bytes(job.seq_len)
    if share < (needed := least_bytes / gpu.memory_bytes) <= 1:
        whose = "" if keys.memory_fraction else ", which is TRL's default,"
        cause = f"{share:g}{whose} gives vLLM {format_bytes(share * gpu.memory_bytes)}, and its"
        cause += f" weights, workspace and one whole sequence need {format_bytes(least_bytes)}"
        fix = f"raise it to at least {ceil(100 * needed) / 100:g}, or raise {KEY}.generation.tp"
        raise refuse(f"{KEY}.generation.memory_fraction", cause, fix)
