"""The sequences that a step generates, as the trainer's microbatches."""

from dataclasses import replace
from math import ceil
from typing import NamedTuple

import numpy as np

from schedules.build.batches import mix_of, padded_shape, step_lengths
from schedules.documents import RUN_STEPS
from schedules.generation.lengths import response_lengths
from schedules.job import Job
from schedules.layers.context import Microbatch
from schedules.pipelines.actions import Orders


class Rounds(NamedTuple):
    """The trainer runs its pipeline's orders this many times, on microbatches of this shape."""

    times: int
    shape: Microbatch


def responses_of(job: Job, steps: int = 1) -> tuple[int, ...]:
    """The lengths of the responses of this many steps."""
    post = job.post_training
    assert post
    given, room = post.responses or post.response_mean, job.seq_len - post.prompt_len
    return response_lengths(
        given, steps * job.global_batch, room, job.seed, post.samples_per_prompt
    )


def update_job(job: Job, multiple: int = 1) -> Job:
    """The job with the microbatches of one optimizer step, which the pipeline's orders are for.

    Packed ones are as few as will hold the tokens, in a `multiple` that the schedule takes.
    """
    post = job.post_training
    if not (post and post.generation):
        return job
    count = post.update_batch // (job.mesh.dp * job.micro)
    if job.packing != "padded":
        needed = _busiest_tokens(job, post.update_batch) / (job.micro * job.seq_len)
        count = min(ceil(needed / multiple) * multiple, count)
    return replace(job, microbatches=count)


def microbatches_of(orders: Orders) -> int:
    """The microbatches that these orders run, which are those of one optimizer step."""
    return 1 + max(action.microbatch for item in orders[0] for action in item.actions)


def rounds_of(job: Job, microbatches: int, batch: int, times: int | None = None) -> Rounds:
    """How `batch` sequences go through orders of so many microbatches: by default, in few rounds.

    Replicas wait for one another at the end, so all are given the busiest one's work.
    TRL pads every sequence of a step to the longest.
    """
    if job.packing == "padded":
        times = times or batch // (job.mesh.dp * job.micro * microbatches)
        return Rounds(times, padded_shape(job, int(step_lengths(job).max())))
    tokens = _busiest_tokens(job, batch) / microbatches
    times = times or ceil(tokens / (job.micro * job.seq_len))
    return Rounds(times, _packed_shape(job, ceil(tokens / times)))


def largest_shape(job: Job, microbatches: int) -> Microbatch:
    """The microbatch that takes the most memory in a whole run."""
    post = job.post_training
    assert post
    longest = job.seq_len
    if post.responses:
        count, room = RUN_STEPS * job.global_batch, job.seq_len - post.prompt_len
        longest = post.prompt_len + post.responses.longest(count, room)
    if job.packing == "padded":
        return padded_shape(job, longest)
    sequences = ceil(post.update_batch / job.mesh.dp / microbatches)
    return _packed_shape(job, min(sequences * longest, job.micro * job.seq_len))


def _packed_shape(job: Job, tokens: int) -> Microbatch:
    lengths = step_lengths(job)
    if lengths.min() == lengths.max() and tokens % lengths[0] == 0:
        return padded_shape(job, int(lengths[0]))._replace(sequences=tokens // int(lengths[0]))
    return Microbatch(1, padded_shape(job, tokens).seq_len, mix_of(job), is_mean=True)


def _busiest_tokens(job: Job, batch: int) -> float:
    """The tokens of the busiest replica, in the mean batch of this many sequences.

    Replicas get equal numbers of sequences, dealt so as to even out the tokens. That fails only
    where the longest outweighs a fair share even with the shortest beside it.
    """
    batches, dp = np.sort(step_lengths(job).reshape(-1, batch)), job.mesh.dp
    with_longest = batches[:, -1] + batches[:, : batch // dp - 1].sum(axis=1)
    return float(np.maximum(batches.sum(axis=1) / dp, with_longest).mean())
