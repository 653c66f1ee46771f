"""A microbatch's pass through a stage, layer by layer, with recomputation and its memory."""

from collections.abc import Sequence
from functools import lru_cache

from schedules.job import Job
from schedules.layers.recompute import as_recompute
from schedules.ops import MAIN, Compute, Memory, Op
from schedules.parts import ConcurrentOps, Layer, LayerPass, OpSequence


def layer_passes(job: Job, layers: Sequence[tuple[int, Layer]], kind: str) -> tuple[LayerPass, ...]:
    """The layers of a stage in the order in which an action of this kind goes through them."""
    if kind == "W":
        return tuple(LayerPass("W", index, layer) for index, layer in reversed(layers))
    runs = _checkpointed(job, [index for index, layer in layers if not layer.is_end])
    redone = {index for run in runs for index in run}
    starts, ending_at = {run[0] for run in runs}, {run[-1]: run for run in runs}
    if kind == "F":
        return tuple(LayerPass("F", i, layer, i not in redone, i in starts) for i, layer in layers)
    by_index, order = dict(layers), []
    for index, layer in reversed(layers):
        order += [LayerPass("R", i, by_index[i]) for i in ending_at.get(index, ())]
        order.append(LayerPass(kind, index, layer, checkpoint=index in starts))
    return tuple(order)


def _checkpointed(job: Job, layers: Sequence[int]) -> list[Sequence[int]]:
    """The runs of a stage's layers that are computed again, each from one saved input."""
    if job.recompute == "per-op" and job.model.has_shape:
        return [[layer] for layer in layers]
    redone = layers[: job.recompute_layers] if job.recompute == "full" else []
    every = job.recompute_every
    return [redone[first : first + every] for first in range(0, len(redone), every)]


def ops_of(layer_pass: LayerPass, weights_apart: bool = False) -> list[tuple[str, ConcurrentOps]]:
    """A layer pass's ops, each with its phase. `weights_apart` runs each B as an I and a W."""
    layer, phase = layer_pass.layer, layer_pass.phase
    pieces: list[tuple[str, OpSequence]] = []
    in_flight = iter(() if layer_pass.keeps else in_flight_bytes(layer))
    for part in layer.parts if phase in "FR" else reversed(layer.parts):
        saved, deferred = part.saved_bytes, round(part.deferred_bytes)
        if phase in "FR":
            if phase == "R":
                forward, held = as_recompute(part.recomputed), saved - part.kept_bytes
            else:
                forward = _with_workspace(part.forward, next(in_flight, 0))
                held = saved if layer_pass.saves else part.kept_bytes * layer_pass.keeps
            pieces.append((phase, _holding(forward, held, phase == "R")))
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
    return [(label, ops) for label, sequence in pieces for ops in sequence]


def in_flight_bytes(layer: Layer) -> list[int]:
    """What is alive while each part runs in a forward that saves nothing, with its workspace.

    That is the residual stream, the part's input and its output. In training, those two are what
    the part and the next one would save.
    """
    saved = [part.saved_bytes for part in layer.parts] + [0]
    return [
        layer.input_bytes + own + following + _workspace_bytes(part.forward)
        for part, own, following in zip(layer.parts, saved, saved[1:])
    ]


def _workspace_bytes(sequence: OpSequence) -> int:
    sizes = (op.workspace_bytes for ops in sequence for op in ops if isinstance(op, Compute))
    return max(sizes, default=0)


def _with_workspace(sequence: OpSequence, size_bytes: int) -> OpSequence:
    def changed(op: Op) -> Op:
        return op.but(workspace_bytes=size_bytes) if isinstance(op, Compute) else op

    return tuple(tuple(map(changed, ops)) for ops in sequence) if size_bytes else sequence


@lru_cache(maxsize=256)  # microbatches of different shapes have most of their parts in common
def _holding(sequence: OpSequence, change_bytes: int, recomputing: bool = False) -> OpSequence:
    """The ops, with the first compute taking activations or the last one freeing them."""
    if not change_bytes:
        return sequence
    spots = [
        (b, i)
        for b, ops in enumerate(sequence)
        for i, op in enumerate(ops)
        if isinstance(op, Compute) and op.stream == MAIN and not op.awaited
    ]
    if not spots:
        marker = Compute(name="memory", purpose="recompute" if recomputing else "compute")
        return _holding((*sequence, (marker,)), change_bytes)
    b, i = spots[0] if change_bytes > 0 else spots[-1]
    op, amount = sequence[b][i], Memory(activations=abs(change_bytes))
    takes = change_bytes > 0
    op = op.but(takes=op.takes.plus(amount)) if takes else op.but(frees=op.frees.plus(amount))
    return (*sequence[:b], (*sequence[b][:i], op, *sequence[b][i + 1 :]), *sequence[b + 1 :])
