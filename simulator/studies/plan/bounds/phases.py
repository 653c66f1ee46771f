"""What post-training has a trainer do in a step, besides one update of the policy."""

from collections.abc import Iterator
from typing import NamedTuple

from schedules.build.batches import step_lengths
from schedules.job import Job
from schedules.layers.context import Microbatch
from schedules.ops import Compute
from schedules.post_training.host_work import batch_handling
from schedules.post_training.online import needs_log_probs
from schedules.post_training.rollouts import Rounds, rounds_of
from schedules.post_training.scorers import critic_job, frozen_job


class Extra(NamedTuple):
    """A model that goes through the pipeline's orders before the policy's first update."""

    job: Job
    times: int = 1
    shape: Microbatch | None = None
    trains: bool = False


def updates_of(job: Job) -> tuple[int, Microbatch | None]:
    """A step's updates, and any one shape of their microbatches. `job` has those of one update."""
    if not (job.post_training and job.generated):
        return 1, None
    batch = job.post_training.update_batch
    return len(step_lengths(job)) // batch, rounds_of(job, job.microbatches, batch, 1).shape


def handling_s(job: Job, extras: list[Extra]) -> float:
    """A rank's wait for its host, which reads the responses for the update and each scoring."""
    ops = batch_handling(job) if job.generated else ()
    readings = 1 + sum(not extra.trains for extra in extras)
    return readings * sum(op.time_s for op in ops if isinstance(op, Compute))


def extras_of(job: Job) -> Iterator[Extra]:
    """The scoring of a step's sequences, and the training of a critic."""
    if not (post := job.post_training):
        return
    scoring: Rounds | tuple[()] = ()
    if job.generated:
        scoring = rounds_of(job, job.microbatches, len(step_lengths(job)))
        if needs_log_probs(job):
            yield Extra(job, *scoring)
    if post.teacher or post.reference:
        yield Extra(frozen_job(job, post.teacher or job.model), *scoring)
    if post.method == "ppo":
        yield Extra(critic_job(job), *scoring)
        yield Extra(critic_job(job), *updates_of(job), trains=True)
