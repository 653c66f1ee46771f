"""Gradients that exist for only part of a step, and the update inside the backward.

PyTorch frees gradients after the update. With one microbatch, the loss's peak then comes before any
gradient exists. Autocast's 16-bit copies of the weights likewise last only until their backward.
"""

from collections import Counter
from functools import cache
from typing import NamedTuple

from schedules.job import Job
from schedules.ops import MAIN, NOTHING, Memory, Op
from schedules.parts import Layer, Weight
from schedules.policies.model_state import cast_bytes, has_passing_gradients, state_bytes
from schedules.policies.rank_schedule import START, AsyncOp, RankSchedule
from schedules.policies.update import update

_REDUCTION_SLOTS = 2  # a layer's reduction has ended this many slots after its backward


class Passing(NamedTuple):
    """The ops of a step, and what they leave for its end."""

    async_ops: list[AsyncOp]
    left: Counter[Weight]  # the weights that the end of the step must still update
    held: Memory  # and what it must free


def passing_gradients(schedule: RankSchedule) -> Passing:
    """Takes each layer's gradients after its backward, and applies them there if asked to."""
    job = schedule.job
    if not has_passing_gradients(job):
        return Passing([], schedule.weights(), NOTHING)
    memory_of = cache(lambda layer: _memory(job, layer))
    update_of = cache(lambda layer: update(job, Counter(layer.weights)))
    lag = _REDUCTION_SLOTS if job.mesh.replicas(False) > 1 else 0
    backwards = [
        (slot, layer_pass.layer)
        for position, action in schedule.actions("BW")
        for slot, layer_pass in schedule.slots(position, action)
        if layer_pass.phase != "R" and action.microbatch == len(schedule.tables) - 1
    ]
    async_ops, left, held = [], Counter[Weight](), NOTHING
    for slot, layer in backwards:
        gradients, copies = memory_of(layer)
        if copies != NOTHING:
            # Autocast's cache keeps a checkpointed layer's copies only until the forward ends.
            until = backwards[0][0] - 1 if job.recompute == "full" and not layer.is_end else slot
            async_ops.append(AsyncOp(Op(name="cast weights", takes=copies), START))
            async_ops.append(AsyncOp(Op(name="free cast weights", frees=copies), until))
        # The head's backward, which comes first, already makes a tied table's gradient.
        is_tied = layer.is_end and job.model.tied_embeddings and job.mesh.pp == 1
        made_at = backwards[0][0] if is_tied else slot
        async_ops.append(AsyncOp(Op(name="gradient", takes=gradients), made_at))
        ops = [op for each in update_of(layer) for op in each] if job.optimizer_in_backward else []
        if ops and slot + lag < schedule.end and all(op.stream == MAIN for op in ops):
            ops.append(Op(name="free gradient", frees=gradients))
            async_ops += [AsyncOp(op, slot + lag) for op in ops]
        else:
            left.update(layer.weights)
            held = held.plus(gradients)
    return Passing(async_ops, left, held)


def _memory(job: Job, layer: Layer) -> tuple[Memory, Memory]:
    """A layer's gradients, and autocast's copies of its weights."""
    gradients = sum(w.elements * state_bytes(job, w).gradients for w in layer.weights)
    cast = (w for w in layer.weights if len(w.shape) > 1 and "embedding" not in w.name)
    copies = round(sum(w.elements * cast_bytes(job, w) for w in cast))
    return Memory(gradients=round(gradients)), Memory(buffers=copies)
