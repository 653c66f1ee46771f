"""A model's parameters and FLOPs, read off the same layers that are simulated."""

from collections import Counter
from dataclasses import replace

from schedules.job import textbook_job
from schedules.layers.parts import Layer
from schedules.layers.stack import Stack
from schedules.models.model import Model
from schedules.ops import Compute


def _layers(model: Model, seq_len: int) -> Counter[Layer]:
    """For one sequence on one GPU. By convention, multi-token prediction is left out."""
    stack = Stack(textbook_job(replace(model, mtp_layers=0), seq_len))
    return Counter(layer for _, layer in stack.stage(range(model.layers), first=True, last=True))


def parameters(model: Model) -> int:
    """The number of weights in the whole model."""
    layers = _layers(model, 1).items()
    return sum(count * weight.elements for layer, count in layers for weight in layer.weights)


def training_flops(model: Model, seq_len: int) -> float | None:
    """The FLOPs of one sequence's forward and backward. Causal attention counts as half."""
    if not model.has_shape:
        return None
    return 3 * sum(
        kernel.flops
        for layer in _layers(model, seq_len).elements()
        for part in layer.parts
        for ops in part.forward
        for op in ops
        if isinstance(op, Compute)
        for kernel in op.kernels
    )
