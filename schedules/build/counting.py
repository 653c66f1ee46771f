"""A model's parameters and FLOPs, read off the same layers that are simulated."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import replace

from schedules.build.batches import mix_of, step_tokens
from schedules.build.layers import ModelLayers
from schedules.job import Job, textbook_job
from schedules.layers.context import Microbatch
from schedules.models.model import Model
from schedules.parts import Layer, OpSequence, Weight, kernels_of, weights_of
from schedules.training import Lora


def _layers(
    model: Model, seq_len: int, lora: Lora | None = None, documents: tuple[int, ...] = ()
) -> list[Layer]:
    """The layers for one sequence on one GPU, by convention without multi-token prediction."""
    stack = ModelLayers(replace(textbook_job(replace(model, mtp_layers=0), seq_len), lora=lora))
    layers = stack.stage(range(model.layers), True, True, Microbatch(1, seq_len, documents))
    return [layer for _, layer in layers]


def weights(model: Model, lora: Lora | None = None) -> Counter[Weight]:
    """How many of each weight the whole model has, with any adapters."""
    return weights_of(_layers(model, 1, lora))


def parameters(model: Model) -> int:
    """The number of weights in the whole model."""
    return sum(count * weight.elements for weight, count in weights(model).items())


def training_flops(
    model: Model, seq_len: int, lora: Lora | None = None, documents: tuple[int, ...] = ()
) -> float | None:
    """The FLOPs of one sequence's forward and backward. Causal attention counts as half.

    It stays within each of the `documents`, if any fill the sequence.
    A frozen matrix has no gradient of its own, so it costs two of its forwards and not three.
    """
    if not model.has_shape:
        return None
    layers = _layers(model, seq_len, lora, documents)
    flops = 3 * _flops(part.forward for layer in layers for part in layer.parts)
    if lora:
        unfrozen = _layers(model, seq_len)
        flops -= _flops(part.weight_grad for layer in unfrozen for part in layer.parts)
    return flops


def step_flops(job: Job) -> float | None:
    """The FLOPs that the mean step's tokens need, which leaves out any padding.

    Post-training adds a forward of each model that writes or scores them, and a critic's training.
    """
    if not job.model.has_shape:
        return None
    mix = mix_of(job)
    length = sum(mix) or job.seq_len
    flops = training_flops(job.model, length, job.lora, mix) or 0
    if post := job.post_training:
        forwards = [job.model] * (post.reference + bool(post.generation))
        forwards += [post.teacher] if post.teacher else []
        if post.method == "ppo":
            critic = replace(job.model, vocab=1)
            flops += training_flops(critic, length, job.lora, mix) or 0
            forwards.append(critic)
        flops += sum((training_flops(each, length, None, mix) or 0) / 3 for each in forwards)
    return flops / length * step_tokens(job) if mix else flops * job.global_batch


def _flops(sequences: Iterable[OpSequence]) -> float:
    return sum(kernel.flops for sequence in sequences for kernel in kernels_of(sequence))
