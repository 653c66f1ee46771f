"""A microbatch's pass through a stage, layer by layer, with recomputation and its memory."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from schedules.job import Job
from schedules.layers.parts import Beat, Beats, Layer, as_recompute
from schedules.ops import MAIN, NOTHING, Compute, Memory


class Visit(NamedTuple):
    """One layer's share of an action."""

    phase: str  # F, B, I or W, or R for a recomputed forward
    number: int  # of the layer in the model
    layer: Layer
    saves: bool = True  # a forward keeps what the backward needs
    checkpoint: bool = False  # a forward keeps the layer's input; a backward lets it go


def visits(job: Job, layers: Sequence[tuple[int, Layer]], kind: str) -> tuple[Visit, ...]:
    """The layers of a stage in the order in which an action of this kind goes through them."""
    if kind == "W":
        return tuple(Visit("W", index, layer) for index, layer in reversed(layers))
    decoders = [index for index, layer in layers if layer.name == "layer"]
    redone = decoders[: job.recompute_layers] if job.recompute == "full" else []
    starts = redone[:: job.recompute_every]
    if kind == "F":
        return tuple(Visit("F", i, layer, i not in redone, i in starts) for i, layer in layers)
    by_index, order = dict(layers), []
    for index, layer in reversed(layers):
        if index in redone and (index == redone[-1] or index + 1 in starts):
            first = max(start for start in starts if start <= index)
            order += [Visit("R", i, by_index[i]) for i in range(first, index + 1)]
        order.append(Visit(kind, index, layer, checkpoint=index in starts))
    return tuple(order)


def beats_of(visit: Visit, weights_apart: bool = False) -> list[tuple[str, Beat]]:
    """The visit's beats, each with its phase. `weights_apart` runs a B as I and W, part by part."""
    layer, phase = visit.layer, visit.phase
    pieces: list[tuple[str, Beats]] = []
    for part in layer.parts if phase in "FR" else reversed(layer.parts):
        saved, deferred = round(part.saved_bytes), round(part.deferred_bytes)
        if phase in "FR":
            forward = as_recompute(part.forward) if phase == "R" else part.forward
            pieces.append((phase, _holding(forward, saved if visit.saves else 0)))
        elif phase == "I":
            pieces.append((phase, _holding(part.input_grad, deferred - saved)))
        elif phase == "W":
            pieces.append((phase, _holding(part.weight_grad, -deferred)))
        elif weights_apart:
            pieces += [("I", _holding(part.input_grad, -saved)), ("W", part.weight_grad)]
        else:
            pieces.append((phase, _holding(part.backward, -saved)))
    if visit.checkpoint:
        change = layer.input_bytes if phase == "F" else -layer.input_bytes
        pieces[-1] = (pieces[-1][0], _holding(pieces[-1][1], change))
    return [(label, beat) for label, beats in pieces for beat in beats]


def _holding(beats: Beats, change_bytes: int) -> Beats:
    """The beats, with the first compute taking activations or the last one freeing them."""
    if not change_bytes:
        return beats
    spots = [
        (b, i)
        for b, beat in enumerate(beats)
        for i, op in enumerate(beat)
        if isinstance(op, Compute) and op.stream == MAIN
    ]
    if not spots:
        return _holding((*beats, (Compute(name="memory"),)), change_bytes)
    b, i = spots[0] if change_bytes > 0 else spots[-1]
    op, amount = beats[b][i], Memory(activations=abs(change_bytes))
    takes, frees = (amount, NOTHING) if change_bytes > 0 else (NOTHING, amount)
    op = replace(op, takes=op.takes.plus(takes), frees=op.frees.plus(frees))
    return (*beats[:b], (*beats[b][:i], op, *beats[b][i + 1 :]), *beats[b + 1 :])
