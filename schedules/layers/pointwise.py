"""Norms, activations and residual sums. Each costs the bytes that it reads and writes."""

from dataclasses import replace

from schedules.job import Job
from schedules.kernels import BYTES
from schedules.layers.parts import Part, Tensor, elementwise, redone
from schedules.models.shapes import Transformer


def norm(job: Job, model: Transformer, name: str, tokens: float, width: int) -> Part:
    size = tokens * width * job.element_bytes
    statistics = 4 * tokens if model.norm == "rmsnorm" else 0
    # The backward reads the input and the gradient twice: for the input, and for the weights.
    part = elementwise(name, 2 * size, 5 * size, saved=size + statistics)
    part = replace(part, tensors=(Tensor(width, on_every_tp_rank=True),) * model.norm_vectors)
    return redone(part) if "norm" in job.recompute_modules else part


def activation(job: Job, model: Transformer, name: str, tokens: float, width: int) -> Part:
    size = tokens * width * job.element_bytes
    inputs = 2 if model.gated_mlp else 1
    part = elementwise(name, (inputs + 1) * size, (2 * inputs + 1) * size, saved=inputs * size)
    if "activation" not in job.recompute_modules:
        return part
    # Under fp8, inputs that are kept only to be recomputed from are kept in fp8.
    return redone(replace(part, saved_bytes=inputs * tokens * width * BYTES[job.precision]))


def residual(job: Job, model: Transformer, name: str) -> Part:
    elements = job.own_tokens * model.hidden
    size = elements * job.element_bytes
    mask = elements if job.dropout else 0
    undrop = 2 * size + mask if job.dropout else 0
    return elementwise(name, 3 * size + mask, 3 * size + undrop, saved=mask)
