"""Recomputation: which saved tensors are dropped, and which forwards run again to remake them."""

from collections.abc import Sequence
from dataclasses import replace

from schedules.job import Job
from schedules.layers.parts import OpSequence, Part
from schedules.ops import Compute


def selective(job: Job, parts: Sequence[Part]) -> tuple[Part, ...]:
    """The parts of a layer under `recompute: selective`.

    A part in one of the `recompute_modules` runs its forward again before its backward, and the
    tensors that such a module makes are not saved.
    """
    if job.recompute != "selective":
        return tuple(parts)
    chosen = []
    for part in parts:
        part = replace(part, saved=tuple(t for t in part.saved if not job.recomputes(t.made_by)))
        if job.recomputes(part.module):
            again = as_recompute(part.forward)
            part = replace(
                part, input_grad=again + part.input_grad, whole_backward=again + part.backward
            )
        chosen.append(part)
    return tuple(chosen)


def checkpointed(job: Job, layers: Sequence[int]) -> list[Sequence[int]]:
    """The runs of a stage's layers that `recompute: full` computes again, each from one input."""
    redone = layers[: job.recompute_layers] if job.recompute == "full" else []
    every = job.recompute_every
    return [redone[first : first + every] for first in range(0, len(redone), every)]


def as_recompute(sequence: OpSequence) -> OpSequence:
    """The same ops, counted as recomputation."""
    return tuple(
        tuple(replace(op, purpose="recompute") if isinstance(op, Compute) else op for op in ops)
        for ops in sequence
    )
