"""Which steps of uneven documents to replay, so that a few stand for a whole run."""

from functools import lru_cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from schedules.build.batches import Shapes, dealt, padded_shape, sample_of
from schedules.build.counting import training_flops
from schedules.documents import RUN_STEPS, SAMPLE_SIZE, Ints
from schedules.job import Job
from schedules.pipelines.actions import Orders

Floats = NDArray[np.float64]
_MOST_DRAWS = 6
_QUICK_LAYER_PASSES = 6000  # of all draws and replicas, which take about a second to replay
_TOLERANCE = 0.01  # of the mean estimate
_PASS_WORK = {"F": 1, "B": 2, "I": 1, "W": 1}


class Draw(NamedTuple):
    """A step of the job's sample, and the share of a run's steps that it stands for."""

    step: int
    share: float


def draws_of(job: Job, orders: Orders) -> tuple[Draw, ...]:
    """Steps whose weighted mean is the run's mean step. The first is the most typical.

    Each step of the sample gets an estimate, and like estimates form a class with one draw.
    """
    if job.data is None:
        return (Draw(0, 1.0),)
    return _draws(job, tuple(map(tuple, orders)))


@lru_cache(maxsize=4)
def _draws(job: Job, orders: Orders) -> tuple[Draw, ...]:
    work = _work(job)
    estimates, totals = _estimates(job, orders, work), work.sum(axis=(1, 2))
    estimates, totals = estimates / estimates.mean(), totals / totals.mean()
    passes = job.model.layers * job.microbatches * job.mesh.dp * job.mesh.cp
    affordable = min(max(_QUICK_LAYER_PASSES // passes, 1), _MOST_DRAWS)
    varies = estimates.std() > _TOLERANCE or job.mesh.cp > 1  # estimates miss a ring's waits
    for count in range(affordable if varies else 1, _MOST_DRAWS + 1):
        steps, shares = _classes(estimates, totals, count)
        if abs(shares @ estimates[steps] - 1) < _TOLERANCE:
            break
    # No step lies just at its class's mean, so the shares lean a little to make up for that.
    apart = estimates[steps] - shares @ estimates[steps]
    if (variance := shares @ apart**2) > _TOLERANCE**2:
        shares = np.maximum(shares * (1 + apart * (1 - shares @ estimates[steps]) / variance), 0)
    order = abs(estimates[steps] - np.median(estimates)).argsort(kind="stable")
    return tuple(Draw(int(steps[n]), float(shares[n] / shares.sum())) for n in order)


def _classes(estimates: Floats, totals: Floats, count: int) -> tuple[Ints, Floats]:
    """A step from the middle of each class (by k-means), and the classes' shares of the steps."""
    centres = np.linspace(estimates.min(), estimates.max(), count)
    for _ in range(20):
        class_of = ((centres[1:] + centres[:-1]) / 2).searchsorted(estimates)
        classes = [np.flatnonzero(class_of == n) for n in np.unique(class_of)]
        centres = np.array([estimates[each].mean() for each in classes])
    steps = [
        own[(4 * abs(estimates[own] - centre) + abs(totals[own] - totals[own].mean())).argmin()]
        for own, centre in zip(classes, centres)
    ]
    return np.array(steps), np.array([len(each) for each in classes]) / len(estimates)


def _work(job: Job) -> Floats:
    """The FLOPs of each microbatch, by step and replica."""
    sample, length = sample_of(job), job.seq_len
    one, whole = (training_flops(job.model, n, job.lora) or 0 for n in (1, length))
    a_pair = max(whole - one * length, 0) / length**2
    places = dealt(job, sample.pairs)
    steps = np.arange(sample.steps)[:, None, None, None]
    tokens, pairs = sample.tokens[steps, places], sample.pairs[steps, places]
    flops: Floats = one * tokens + a_pair * pairs
    return np.asarray(flops.max(axis=3) * job.micro if job.packing == "padded" else flops.sum(3))


def _estimates(job: Job, orders: Orders, work: Floats) -> Floats:
    """Each step's length, if passes took as long as their FLOPs and transfers no time."""
    if job.mesh.ep > 1 or (job.gathers_weights and job.mesh.pp == 1):
        work = work.max(axis=1, keepdims=True)  # replicas meet in every layer
    by_microbatch = np.ascontiguousarray(work.transpose(2, 0, 1))
    left = [[action for item in order for action in item.actions][::-1] for order in orders]
    last = max(action.stage for actions in left for action in actions)
    clocks = [np.zeros(work.shape[:2]) for _ in orders]
    ends: dict[tuple[bool, int, int], Floats] = {}  # of the passes that another stage waits for
    while any(left):
        for rank, actions in enumerate(left):
            while actions:
                kind, stage, microbatch = actions[-1]
                source = stage - 1 if kind == "F" else stage + 1
                if kind != "W" and 0 <= source <= last:
                    if (arrival := ends.pop((kind == "F", source, microbatch), None)) is None:
                        break
                    clocks[rank] = np.maximum(clocks[rank], arrival)
                clocks[rank] = clocks[rank] + _PASS_WORK[kind] * by_microbatch[microbatch]
                if actions.pop().kind != "W":
                    ends[kind == "F", stage, microbatch] = clocks[rank]
    return np.asarray(np.max(clocks, axis=(0, 2)))


def in_flight(orders: Orders) -> int:
    """The most microbatches whose activations a rank holds at once."""
    most = 1
    for order in orders:
        held: set[tuple[int, int]] = set()
        for kind, stage, microbatch in (action for item in order for action in item.actions):
            (held.add if kind == "F" else held.discard)((stage, microbatch))
            if kind == "F" and len(held) > most:
                most = max(most, len({each for _, each in held}))
    return most


def longest_shapes(job: Job, held: int) -> Shapes:
    """Padded microbatches that open with the longest `held` in a row that a run meets."""
    assert job.data
    count = RUN_STEPS * job.global_batch
    rows = max(min(count, SAMPLE_SIZE) // job.micro, held)
    lengths = job.data.drawn(rows * job.micro, job.seq_len, 0).reshape(rows, -1).max(axis=1)
    first = int(np.convolve(lengths, np.ones(held), "valid").argmax())
    row = sorted(lengths[first : first + held].tolist(), reverse=True)
    row[0] = job.data.longest(count, job.seq_len)
    row += [int(lengths.min())] * (job.microbatches - held)
    return tuple(padded_shape(job, length) for length in row)
