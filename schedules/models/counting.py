"""A model's parameters and FLOPs, read off the same layers that are simulated."""

from collections.abc import Iterator
from dataclasses import replace

from schedules.job import Job
from schedules.layers.parts import Layer
from schedules.layers.stack import Stack
from schedules.mesh import Mesh
from schedules.models.shapes import Model, Profiled
from schedules.ops import Compute


def _whole(model: Model, seq_len: int) -> Iterator[Layer]:
    """The layers of one sequence on one GPU. By convention, multi-token prediction is left out."""
    if not isinstance(model, Profiled):
        model = replace(model, mtp_layers=0)
    stack = Stack(Job(model, Mesh(), micro=1, microbatches=1, seq_len=seq_len))
    return (layer for _, layer in stack.stage(range(model.layers), first=True, last=True))


def parameters(model: Model) -> int:
    return sum(tensor.elements for layer in _whole(model, 1) for tensor in layer.tensors)


def training_flops(model: Model, seq_len: int) -> float | None:
    """For one sequence, forward and backward. Causal attention counts as half."""
    if isinstance(model, Profiled):
        return None
    return 3 * sum(
        kernel.flops
        for layer in _whole(model, seq_len)
        for part in layer.parts
        for beat in part.forward
        for op in beat
        if isinstance(op, Compute)
        for kernel in op.kernels
    )
