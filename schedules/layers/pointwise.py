"""Norms, activations and residual sums. Each costs the bytes that it reads and writes."""

from dataclasses import replace

from schedules.job import Job
from schedules.kernels import BYTES
from schedules.layers.parts import Part, Saved, Weight, elementwise

_NORM_WEIGHTS = {"layernorm": ("scale", "shift"), "rmsnorm": ("scale",), "plain": ()}


def norm(job: Job, name: str, tokens: float, width: int) -> Part:
    """The model's kind of norm, over `tokens` vectors of this width."""
    size = tokens * width * job.element_bytes
    statistics = 4 * tokens if job.model.norm == "rmsnorm" else 0
    saved = Saved("norm input", size), Saved("norm statistics", statistics)
    weights = tuple(
        Weight(f"norm {each}", (width,), on_every_tp_rank=True)
        for each in _NORM_WEIGHTS[job.model.norm]
    )
    # The backward reads the input and the gradient twice: for the input, and for the weights.
    return replace(elementwise(name, 2 * size, 5 * size, *saved), weights=weights, module="norm")


def activation(job: Job, name: str, tokens: float, width: int) -> Part:
    """An MLP's activation function, with its gate if it has one."""
    size = tokens * width * job.element_bytes
    inputs = 2 if job.model.gated_mlp else 1
    # Under fp8, inputs that are kept only to be recomputed from are kept in fp8.
    kept_as = job.precision if job.recomputes("activation") else job.activation_dtype
    saved = Saved("activation input", inputs * tokens * width * BYTES[kept_as])
    part = elementwise(name, (inputs + 1) * size, (2 * inputs + 1) * size, saved)
    return replace(part, module="activation")


def residual(job: Job, name: str) -> Part:
    """Adds a sublayer's output to the residual stream, after dropout if there is any."""
    elements = job.own_tokens * job.model.hidden
    size = elements * job.element_bytes
    mask = elements if job.dropout else 0
    dropout_backward = 2 * size + mask if job.dropout else 0
    return elementwise(
        name, 3 * size + mask, 3 * size + dropout_backward, Saved("dropout mask", mask)
    )
