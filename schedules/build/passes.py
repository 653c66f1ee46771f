"""A microbatch's pass through a stage, layer by layer, with recomputation and its memory."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from schedules.job import Job
from schedules.layers.parts import ConcurrentOps, Layer, OpSequence, as_recompute
from schedules.ops import MAIN, NOTHING, Compute, Memory


class LayerPass(NamedTuple):
    """One layer's share of an action."""

    phase: str  # F, B, I or W, or R for a recomputed forward
    number: int  # of the layer in the model
    layer: Layer
    saves: bool = True  # a forward keeps what the backward needs
    checkpoint: bool = False  # a forward keeps the layer's input; a backward lets it go


def layer_passes(job: Job, layers: Sequence[tuple[int, Layer]], kind: str) -> tuple[LayerPass, ...]:
    """The layers of a stage in the order in which an action of this kind goes through them."""
    if kind == "W":
        return tuple(LayerPass("W", index, layer) for index, layer in reversed(layers))
    decoders = [index for index, layer in layers if layer.name == "layer"]
    redone = decoders[: job.recompute_layers] if job.recompute == "full" else []
    starts = redone[:: job.recompute_every]
    if kind == "F":
        return tuple(LayerPass("F", i, layer, i not in redone, i in starts) for i, layer in layers)
    by_index, order = dict(layers), []
    for index, layer in reversed(layers):
        if index in redone and (index == redone[-1] or index + 1 in starts):
            first = max(start for start in starts if start <= index)
            order += [LayerPass("R", i, by_index[i]) for i in range(first, index + 1)]
        order.append(LayerPass(kind, index, layer, checkpoint=index in starts))
    return tuple(order)


def beats_of(layer_pass: LayerPass, weights_apart: bool = False) -> list[tuple[str, ConcurrentOps]]:
    """The visit's beats, each with its phase. `weights_apart` runs a B as I and W, part by part."""
    layer, phase = layer_pass.layer, layer_pass.phase
    pieces: list[tuple[str, OpSequence]] = []
    for part in layer.parts if phase in "FR" else reversed(layer.parts):
        saved, deferred = round(part.saved_bytes), round(part.deferred_bytes)
        if phase in "FR":
            forward = as_recompute(part.forward) if phase == "R" else part.forward
            pieces.append((phase, _holding(forward, saved if layer_pass.saves else 0)))
        elif phase == "I":
            pieces.append((phase, _holding(part.input_grad, deferred - saved)))
        elif phase == "W":
            pieces.append((phase, _holding(part.weight_grad, -deferred)))
        elif weights_apart:
            pieces += [("I", _holding(part.input_grad, -saved)), ("W", part.weight_grad)]
        else:
            pieces.append((phase, _holding(part.backward, -saved)))
    if layer_pass.checkpoint:
        change = layer.input_bytes if phase == "F" else -layer.input_bytes
        pieces[-1] = (pieces[-1][0], _holding(pieces[-1][1], change))
    return [(label, beat) for label, beats in pieces for beat in beats]


def _holding(beats: OpSequence, change_bytes: int) -> OpSequence:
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
