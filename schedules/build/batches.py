"""The shape of each microbatch of each replica, from the job's documents."""

from itertools import chain
from math import lcm

from schedules import documents
from schedules.documents import Sequence
from schedules.job import Job
from schedules.layers.context import Microbatch
from schedules.layers.experts import Experts

Shapes = tuple[Microbatch, ...]  # of one replica's microbatches


def step_sequences(job: Job) -> tuple[Sequence, ...]:
    """The documents of each of a step's sequences. Every step has the same."""
    count = job.global_batch
    assert job.data
    return documents.sequences(job.data, count, job.seq_len, job.seed, job.packing == "padded")


def step_tokens(job: Job) -> int:
    """The tokens that a step trains on, without padding."""
    if job.data is None:
        return job.global_batch * job.seq_len
    return sum(map(sum, step_sequences(job)))


def replica_shapes(job: Job) -> list[Shapes]:
    """The shapes of each data-parallel replica's microbatches."""
    if job.data is None:
        return [(Microbatch(job.micro, job.seq_len),) * job.microbatches] * job.mesh.dp
    deal = documents.dealt_by_work if job.packing == "balanced" else documents.dealt_in_turn
    # Taking every m-th spreads a replica's heavy sequences over its microbatches.
    hands = [
        [hand[first :: job.microbatches] for first in range(job.microbatches)]
        for hand in deal(step_sequences(job), job.mesh.dp)
    ]
    if job.packing != "padded":
        return [tuple(_packed(job, each) for each in hand) for hand in hands]
    lengths = [[max(chain(*each)) for each in hand] for hand in hands]
    if job.mesh.ep * job.mesh.expert_tp > 1:  # replicas exchange tokens, in buffers of one size
        lengths = [list(map(max, zip(*lengths)))] * job.mesh.dp
    return [tuple(_padded(job, length) for length in each) for each in lengths]


def mean_shape(job: Job) -> Microbatch:
    """A microbatch with the mean of the step's tokens and of its attention."""
    shapes = list(chain(*replica_shapes(job)))
    lengths = [each.seq_len for each in shapes]
    length = _padded(job, round(sum(lengths) / len(lengths))).seq_len
    mix = tuple(n for each in shapes for n in each.documents or (each.seq_len,) * job.micro)
    return Microbatch(job.micro, length, mix if set(mix) != {length} else (), is_mean=True)


def lightest_shape(job: Job) -> Microbatch:
    """A shape that takes no more time or memory than any of the step's, under any layout."""
    if job.data is None:
        return Microbatch(job.micro, job.seq_len)
    lightest = min(step_sequences(job), key=documents.attended_pairs)
    return (
        _padded(job, lightest[0])
        if job.packing == "padded"
        else _packed(job, [lightest] * job.micro)
    )


def _packed(job: Job, sequences: list[Sequence]) -> Microbatch:
    lengths = tuple(chain(*sequences))
    return Microbatch(job.micro, job.seq_len, lengths if len(lengths) > job.micro else ())


def _padded(job: Job, longest: int) -> Microbatch:
    """Context and sequence parallelism pad further, until their pieces are equal."""
    cp = job.mesh.cp
    pieces = cp * (job.mesh.tp if job.sequence_parallel else 1)
    pieces = lcm(pieces, 2 * cp) if cp > 1 and job.cp_style != "ulysses" else pieces
    return Microbatch(job.micro, -(-longest // pieces) * pieces)


def uneven_parts(job: Job) -> list[str]:
    """What differs from one microbatch to the next, in the words of the explanation."""
    shapes = {shape for each in replica_shapes(job) for shape in each} if job.data else set()
    splits = job.mesh.cp > 1 and job.cp_style != "ulysses" and any(s.documents for s in shapes)
    return ["documents"] * (len(shapes) > 1 or splits) + ["expert loads"] * draws_loads(job)


def draws_loads(job: Job) -> bool:
    """Whether the experts' loads are drawn anew for each microbatch."""
    spreads = any(isinstance(each, Experts) and each.routing.spread for each in job.model.used)
    return spreads and job.mesh.ep > 1 and not job.capacity_factor
