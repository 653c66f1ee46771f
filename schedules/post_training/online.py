"""GRPO, PPO and on-policy distillation, whose steps train on responses that they generate."""

from dataclasses import replace
from itertools import groupby

from schedules.build import modes
from schedules.build.batches import step_lengths
from schedules.build.laid_out import Layout
from schedules.build.workload import Phase, workload_of
from schedules.generation.lengths import assumed_tail
from schedules.job import Job
from schedules.post_training import pools
from schedules.post_training.host_work import batch_handling
from schedules.post_training.rollouts import Rounds, microbatches_of, rounds_of
from schedules.post_training.scorers import critic_job, reference_rounds, teacher_phase
from schedules.post_training.supervised import update_phases

# Each class of replica on shared GPUs repeats the trainer's replay, so long steps get few.
_FEWEST_CLASSES, _MOST_CLASSES = 4, 16
_QUICK_LAYER_PASSES = 40_000  # of all classes together


def online_phases(job: Job, layout: Layout) -> list[Phase]:
    """A step in verl's order: generation, the trainer's phases, and the sync of the weights.

    With staleness the trainer has an earlier step's responses, so it does not wait for these.
    If the layout has `data`, this is only one update on that, for judging the trainer's memory.
    """
    post = job.post_training
    assert post
    training = _trainer_phases(job, layout)
    classes = _MOST_CLASSES
    if not post.generator_gpus:
        rounds = sum(phase.mode is not modes.update for phase in training)
        passes = rounds * microbatches_of(layout.orders) * job.model.layers
        classes = min(max(_QUICK_LAYER_PASSES // passes, _FEWEST_CLASSES), _MOST_CLASSES)
    ranks, notes = pools.duties(job, workload_of(training, 0), 0 if layout.data else classes)
    meeting = Phase(ranks, pools.meeting)
    return [
        Phase(ranks, pools.generation, name="generation", notes=(*_tail_notes(job), *notes)),
        *[meeting] * (not post.staleness),
        # verl counts the trainer's swaps in the phases that need the state, and not in the sync.
        Phase(ranks, pools.resumption, name=training[0].name),
        *_with_handling(job, training),
        Phase(ranks, pools.parking, name="update"),
        meeting,
        Phase(ranks, pools.sync, name="sync"),
    ]


def needs_log_probs(job: Job) -> bool:
    """Whether the policy scores the responses before it is updated."""
    post = job.post_training
    assert post and post.generation
    is_on_policy = post.update_batch == len(step_lengths(job)) and not post.staleness
    return not (post.teacher or (post.generation.engine == "transformers" and is_on_policy))


def _trainer_phases(job: Job, layout: Layout) -> list[Phase]:
    """The forwards that score the whole step's sequences, and an update for each mini-batch."""
    post = job.post_training
    assert post and post.generation
    count, updates = microbatches_of(layout.orders), job.global_batch // post.update_batch
    if layout.data:
        scoring = updating = Rounds(1, layout.data[0][0])
    else:
        scoring = rounds_of(job, count, job.global_batch)
        updating = rounds_of(job, count, post.update_batch, 1)._replace(times=updates)
    scored, updated = (
        layout._replace(data=[[each.shape] * count] * job.mesh.dp) for each in (scoring, updating)
    )
    job = replace(job, microbatches=count)
    policy = updated.of(job)
    phases = []
    if needs_log_probs(job):
        model = replace(scored.of(job), weights_of=policy)
        phases += [Phase(model, modes.forward_only, name="log_probs")] * scoring.times
    if post.reference:
        phases += reference_rounds(job, scored, policy, scoring.times)
    if post.teacher:
        phases += [teacher_phase(job, scored)] * scoring.times
        return phases + update_phases(job, policy) * updating.times
    trained = {"update": policy}
    if post.method == "ppo":
        trained = {"critic": updated.of(critic_job(job))} | trained
        model = replace(scored.of(critic_job(job)), weights_of=trained["critic"])
        phases += [Phase(model, modes.forward_only, name="critic")] * scoring.times
    for name, model in trained.items():
        phases += [Phase(model, m, name=name) for m in (modes.train, modes.update)] * updating.times
    return phases


def _with_handling(job: Job, training: list[Phase]) -> list[Phase]:
    """The trainer's phases, each after its hosts' work on the batch."""
    work, phases = (batch_handling(job),), []
    for name, (first, *rest) in groupby(training, lambda phase: phase.name):
        handling = Phase(first.model, lambda out, _: modes.in_turn(out, work), name=name)
        phases += [handling, first, *rest]
    return phases


def _tail_notes(job: Job) -> list[str]:
    """What is assumed about the lengths of the responses."""
    post = job.post_training
    assert post
    room = job.seq_len - post.prompt_len
    if post.response_mean:
        return [assumed_tail(post.response_mean, room)]
    if post.responses:
        return []
    return [f"Every response is assumed to have {room:,} tokens, so generation has no tail."]
