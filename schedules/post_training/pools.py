"""Each rank's part in generation and in the sync, on shared GPUs or in separate pools."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from schedules.build import modes
from schedules.build.laid_out import LaidOut
from schedules.documents import Ints
from schedules.generation.generator import Generator
from schedules.generation.lengths import deal
from schedules.generation.replica import Generated, generate
from schedules.job import Job
from schedules.ops import NOTHING, InstructionList, Memory, Op, Transfer, Workload
from schedules.policies.offload import copy
from schedules.post_training.host_work import swapping, waking
from schedules.post_training.replicas import classes_of, one_of
from schedules.post_training.rollouts import responses_of
from schedules.post_training.sharing import Sharing, sharing_of
from schedules.post_training.sync import EVERYONE, sync_ops

_MEETING = Transfer(name="barrier", kind="all_reduce", size_bytes=0, role=EVERYONE, axis="dp")
_MOST_STEPS_AT_ONCE = 8  # by then the tail is hidden, and more would only be slower to simulate


class Duty(NamedTuple):
    """What one rank does around the trainer's phases, and what it holds for that."""

    generating: tuple[Op, ...]
    resuming: tuple[Op, ...]  # the trainer's state comes back from the host
    syncing: tuple[Op, ...]
    resident: Memory
    host_bytes: int
    claimed_bytes: int  # as in `Work`
    parking: tuple[Op, ...] = ()  # the optimizer's state leaves for the host, after the update


def generation(out: InstructionList, duty: Duty) -> modes.Work:
    """A replica writes its responses. Ranks that only train have nothing to do."""
    work = _in_turn(out, duty.generating)
    return modes.Work(work.write, duty.resident, duty.host_bytes, duty.claimed_bytes)


def meeting(out: InstructionList, _: Duty) -> modes.Work:
    """All ranks of both pools wait for the last."""
    return _in_turn(out, [_MEETING])


def resumption(out: InstructionList, duty: Duty) -> modes.Work:
    """The trainer takes back the memory that it gave up."""
    return _in_turn(out, duty.resuming)


def parking(out: InstructionList, duty: Duty) -> modes.Work:
    """The trainer gives up what the sync does not need."""
    return _in_turn(out, duty.parking)


def sync(out: InstructionList, duty: Duty) -> modes.Work:
    """The generator gets the new weights."""
    return _in_turn(out, duty.syncing)


def _in_turn(out: InstructionList, ops: Iterable[Op]) -> modes.Work:
    return modes.in_turn(out, tuple((op,) for op in ops))


def duties(job: Job, trainer: Workload, classes: int) -> tuple[LaidOut[Duty], tuple[str, ...]]:
    """Every rank's duty, and what to say about its memory. `trainer` says what its ranks hold.

    So many `classes` of replica write different responses. With none, nothing is generated.
    """
    post = job.post_training
    assert post and post.generation
    keys = post.generation
    generator = Generator(job, keys.engine, keys.tp, keys.ep, keys.precision)
    residents = [program.resident for program in trainer.programs]
    sharing = sharing_of(job, generator, residents)
    ranks = np.arange(job.mesh.size + keys.gpus)
    pool = ranks[-keys.gpus :]  # which is all of them, if it has none of its own
    written, class_of = written_by(job, generator, sharing, len(pool) // generator.gpus, classes)

    # Each rank's program as a trainer and its class as a generator, or -1.
    kinds = np.full((len(ranks), 2), -1)
    kinds[: job.mesh.size, 0] = trainer.program_of
    kinds[pool, 1] = class_of.repeat(generator.gpus)
    distinct, share_of = np.unique(kinds, axis=0, return_inverse=True)
    writer = _DutyWriter(job, generator, sharing)
    shares = [
        writer.duty(residents[own] if own >= 0 else None, written[n] if n >= 0 else None)
        for own, n in distinct.tolist()
    ]
    groups = job.mesh.groups() | generator.groups(pool) | {EVERYONE: ranks[None]}
    return LaidOut(shares, share_of.ravel(), groups, False), sharing.notes


def written_by(
    job: Job, generator: Generator, sharing: Sharing, replicas: int, classes: int
) -> tuple[list[Generated], Ints]:
    """The ops of each class of replica in one step, and each replica's class.

    A generator that runs several steps ahead has the responses of all of them in its batch.
    """
    post = job.post_training
    assert post
    steps, samples = min(max(post.staleness, 1), _MOST_STEPS_AT_ONCE), post.samples_per_prompt
    hands = deal(responses_of(job, steps * post.oversampling), replicas)
    if not classes:  # a generator that stays awake still holds its cache
        hands = [() if sharing.sleeps else (1,)] * replicas
    kept, class_of = classes_of(hands, max(classes, 1))
    budget, prompt_len = sharing.budget_bytes, post.prompt_len
    written = [generate(generator, budget, prompt_len, hand, samples) for hand in kept]
    if steps > 1:
        written = [w._replace(ops=tuple(one_of(steps, op) for op in w.ops)) for w in written]
    return written, class_of


class _DutyWriter:
    """A program begins and ends a step with what the trainer holds.

    So markers that take no time hand the memory to the generator before its phase, and back after
    the sync. The copies to the host come where they really do, around the sync.
    """

    def __init__(self, job: Job, generator: Generator, sharing: Sharing) -> None:
        self._job, self._generator, self._sharing = job, generator, sharing
        self._sync = sync_ops(job, generator.weight_bytes)
        # transformers generates with the trainer's own weights, if a rank has them whole.
        self._borrows = generator.is_eager and sharing.sleeps and not self._sync.gathers

    def duty(self, trained: Memory | None, written: Generated | None) -> Duty:
        """The duty of a rank that holds a trainer's state, or writes responses, or both."""
        job, sharing, sync = self._job, self._sharing, self._sync
        moving = [
            *_take(sync.bucket),
            *sync.gathers * (trained is not None),
            *sync.matching * (written is not None and not self._generator.is_eager),
            *[sync.broadcast] * (trained is None or written is None),
            *[sync.load] * (written is not None),
            *_free(sync.bucket),
        ]
        if written is None:
            return Duty((), (), (*moving, _MEETING), NOTHING, 0, 0)
        if self._borrows:
            return Duty(written.ops, (), (), NOTHING, 0, 0)
        weights = Memory(parameters=self._generator.weight_bytes)
        cache = Memory(activations=written.cache_bytes, buffers=written.workspace_bytes)
        claims = not self._generator.is_eager
        if not sharing.sleeps and trained is not None:
            generating = (*_free(cache), *written.ops, *_take(cache))
            return Duty(generating, (), (*moving, _MEETING), weights.plus(cache), 0, 0)
        if not sharing.sleeps:
            return Duty(written.ops, (), (*moving, _MEETING), weights, 0, claims * sum(cache))
        parked = sharing.parked(trained or NOTHING)
        early = parked._replace(parameters=0)  # the trainer's weights must stay until they are sent
        late = Memory(parameters=parked.parameters)
        stored_bytes = sum(parked) - parked.gradients
        # vLLM's own weights are not saved: verl and TRL let it discard them when it sleeps.
        syncing = (*waking(job) * claims, *_take(weights), *moving, *_to_host(job, late), _MEETING)
        return Duty(
            (*_free(parked), *_take(weights), *written.ops, *_free(weights)),
            (copy("from_host", stored_bytes, takes=parked),) if stored_bytes else _take(parked),
            (*syncing, *_free(weights), *_take(parked)),
            NOTHING,
            stored_bytes,
            claims * (sum(weights) + sum(cache) - sum(parked)),
            _to_host(job, early),
        )


def _take(memory: Memory) -> tuple[Op, ...]:
    return (Op(name="allocate", takes=memory),) * any(memory)


def _free(memory: Memory) -> tuple[Op, ...]:
    return (Op(name="free", frees=memory),) * any(memory)


def _to_host(job: Job, memory: Memory) -> tuple[Op, ...]:
    """Gradients are only freed."""
    if size_bytes := sum(memory) - memory.gradients:
        return *swapping(job, size_bytes), copy("to_host", size_bytes, frees=memory)
    return _free(memory)
