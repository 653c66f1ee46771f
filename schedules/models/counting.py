"""A model's parameters and FLOPs, read off the same layers that are simulated."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import replace

from schedules.job import textbook_job
from schedules.layers.parts import Layer, OpSequence, Weight
from schedules.layers.stack import Stack
from schedules.models.model import Model
from schedules.ops import Compute
from schedules.training import Lora


def _layers(model: Model, seq_len: int, lora: Lora | None = None) -> Counter[Layer]:
    """For one sequence on one GPU. By convention, multi-token prediction is left out."""
    stack = Stack(replace(textbook_job(replace(model, mtp_layers=0), seq_len), lora=lora))
    return Counter(layer for _, layer in stack.stage(range(model.layers), first=True, last=True))


def weights(model: Model, lora: Lora | None = None) -> Counter[Weight]:
    """How many of each weight the whole model has, with any adapters."""
    found = Counter[Weight]()
    for layer, count in _layers(model, 1, lora).items():
        for weight in layer.weights:
            found[weight] += count
    return found


def parameters(model: Model) -> int:
    """The number of weights in the whole model."""
    return sum(count * weight.elements for weight, count in weights(model).items())


def training_flops(model: Model, seq_len: int, lora: Lora | None = None) -> float | None:
    """The FLOPs of one sequence's forward and backward. Causal attention counts as half.

    A frozen matrix has no gradient of its own, so it costs two of its forwards and not three.
    """
    if not model.has_shape:
        return None
    parts = [part for layer in _layers(model, seq_len, lora).elements() for part in layer.parts]
    flops = 3 * _flops(part.forward for part in parts)
    if lora:
        unfrozen = _layers(model, seq_len).elements()
        flops -= _flops(part.weight_grad for layer in unfrozen for part in layer.parts)
    return flops


def _flops(sequences: Iterable[OpSequence]) -> float:
    return sum(
        kernel.flops
        for sequence in sequences
        for ops in sequence
        for op in ops
        if isinstance(op, Compute)
        for kernel in op.kernels
    )
