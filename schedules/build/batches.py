"""The shape of each microbatch of each replica, from the job's documents."""

from itertools import chain
from math import lcm

import numpy as np
from numpy.typing import NDArray

from schedules import documents
from schedules.documents import Ints, Sample, Sequence
from schedules.job import Job
from schedules.layers.context import Microbatch

Shapes = tuple[Microbatch, ...]  # of one replica's microbatches


def sample_of(job: Job) -> Sample:
    """The documents of many of the job's steps."""
    assert job.data
    padded = job.packing == "padded"
    return documents.sample(job.data, job.global_batch, job.seq_len, job.seed, padded)


def step_lengths(job: Job) -> Ints:
    """The tokens of each sequence that a step generates: its prompt and its response."""
    assert job.generated and job.generated.lengths is not None
    return job.generated.lengths


def mix_of(job: Job) -> Sequence:
    """Some documents, with lengths in the proportions of the job's, or none if it has none."""
    if job.generated:
        lengths = np.sort(step_lengths(job))
        return tuple(documents.evenly_spaced(lengths, min(len(lengths), 2**12)).tolist())
    return sample_of(job).mix if job.data else ()


def step_tokens(job: Job) -> int:
    """The tokens that the mean step trains on, without padding."""
    if job.generated:
        return int(step_lengths(job).sum())
    if job.data is None:
        return job.global_batch * job.seq_len
    return round(float(sample_of(job).tokens.mean()) * job.global_batch)


def dealt(job: Job, pairs: NDArray[np.float64]) -> Ints:
    """The places of each microbatch's sequences, by step and replica."""
    deal = documents.dealt_by_work if job.packing == "balanced" else documents.dealt_in_turn
    # Taking every m-th spreads a replica's heavy sequences over its microbatches.
    return deal(pairs, job.mesh.dp).reshape(len(pairs), job.mesh.dp, job.micro, -1).swapaxes(2, 3)


def replica_shapes(job: Job, step: int = 0) -> list[Shapes]:
    """The shapes of each data-parallel replica's microbatches, in a step of the sample."""
    if job.data is None:
        return [(Microbatch(job.micro, job.seq_len),) * job.microbatches] * job.mesh.dp
    sample = sample_of(job)
    step %= sample.steps
    (places,) = dealt(job, sample.pairs[[step]])
    if job.packing == "padded":
        lengths = _longest(job, sample.tokens[step, places]).tolist()
        return [tuple(padded_shape(job, length) for length in each) for each in lengths]
    return [
        tuple(_packed(job, [sample.sequence(step, n) for n in each]) for each in hand)
        for hand in places.tolist()
    ]


def _longest(job: Job, tokens: Ints) -> Ints:
    """The length that each microbatch is padded to. The last axes are those of `dealt`."""
    longest: Ints = tokens.max(axis=-1)
    if job.mesh.ep * job.mesh.expert_tp > 1:  # replicas exchange tokens, in buffers of one size
        return np.broadcast_to(longest.max(axis=-2, keepdims=True), longest.shape)
    return longest


def mean_shape(job: Job) -> Microbatch:
    """A microbatch with the mean of the run's tokens and of its attention."""
    if job.data is None:
        return Microbatch(job.micro, job.seq_len, is_mean=True)
    sample = sample_of(job)
    length, mix = job.seq_len, sample.mix
    if job.packing == "padded":
        lengths = _longest(job, sample.tokens.reshape(sample.steps, job.mesh.dp, -1, job.micro))
        length = padded_shape(job, round(lengths.mean())).seq_len
        spaced = documents.evenly_spaced(np.sort(lengths, axis=None), len(mix))
        mix = tuple(padded_shape(job, each).seq_len for each in spaced.tolist())
    return Microbatch(job.micro, length, mix if set(mix) != {length} else (), is_mean=True)


def lightest_shape(job: Job) -> Microbatch:
    """A shape that takes no more time or memory than any of the sample's, under any layout."""
    if job.data is None:
        return Microbatch(job.micro, job.seq_len)
    sample = sample_of(job)
    lightest = sample.sequence(0, int(sample.pairs.argmin()))
    if job.packing == "padded":
        return padded_shape(job, lightest[0])
    return _packed(job, [lightest] * job.micro)


def _packed(job: Job, sequences: list[Sequence]) -> Microbatch:
    lengths = tuple(chain(*sequences))
    return Microbatch(job.micro, job.seq_len, lengths if len(lengths) > job.micro else ())


def padded_shape(job: Job, longest: int) -> Microbatch:
    """Context and sequence parallelism pad further, until their pieces are equal."""
    cp = job.mesh.cp
    pieces = cp * (job.mesh.tp if job.sequence_parallel else 1)
    pieces = lcm(pieces, 2 * cp) if cp > 1 and job.cp_style != "ulysses" else pieces
    return Microbatch(job.micro, -(-longest // pieces) * pieces)


def has_uneven_documents(job: Job) -> bool:
    """Whether the documents make one microbatch's work differ from another's."""
    if not job.data:
        return False
    sample, splits = sample_of(job), job.mesh.cp > 1 and job.cp_style != "ulysses"
    return bool(np.ptp(sample.pairs)) or (splits and len(sample.lengths) > sample.pairs.size)
