"""How the generator and the trainer divide a GPU's memory, when they take turns on it."""

from collections.abc import Sequence
from typing import NamedTuple

from schedules.generation.generator import Generator
from schedules.job import Job
from schedules.ops import NOTHING, Memory
from schedules.post_training_keys import Generation

# These are shares of a GPU's memory.
_VLLM_SHARE = 0.9  # is vLLM's default
_TRL_SHARE = 0.3  # is TRL's, whose trainer never makes room
_LEAST_SHARE = 0.5  # is verl's; a trainer that would leave less makes room
_MOST_SHARE = 0.95  # is assumed to be what the runtime leaves to both together

# What the trainer gives up for generation, from the least to the most.
_PARKINGS = ((), ("gradients", "optimizer"), ("gradients", "optimizer", "parameters"))
_PARKED_WORDS = (
    "the trainer's state stays on the GPU",
    "the trainer frees its gradients and moves its optimizer's state to the host",
    "the trainer frees its gradients and moves its weights and optimizer's state to the host",
)


class Sharing(NamedTuple):
    """What a generator may take of each of its GPUs, and when it holds that."""

    budget_bytes: float  # with its weights
    sleeps: bool = False  # it frees its weights and its cache while the trainer works
    parks: tuple[str, ...] = ()  # the categories of the trainer's state that leave the GPU
    notes: tuple[str, ...] = ()

    def parked(self, resident: Memory) -> Memory:
        """The part of a rank's state that is off its GPU during generation."""
        return NOTHING._replace(**{name: getattr(resident, name) for name in self.parks})


def set_share(job: Job, generation: Generation) -> float | None:
    """The share of a GPU to which vLLM is held, whatever the trainer leaves."""
    if generation.engine != "vllm":
        return None
    takes_turns = job.framework.takes_turns and generation.sleeps is not False
    return generation.memory_fraction or (None if generation.gpus or takes_turns else _TRL_SHARE)


def sharing_of(job: Job, generator: Generator, residents: Sequence[Memory]) -> Sharing:
    """The trainer, whose ranks hold `residents`, gives up no more than the generator needs."""
    generation = job.post_training and job.post_training.generation
    assert generation
    whole, share = job.gpu_bytes, set_share(job, generation)
    if generation.gpus or generator.is_eager:
        return Sharing((share or _VLLM_SHARE) * whole, sleeps=not generation.gpus)
    sleeps = job.framework.takes_turns if generation.sleeps is None else generation.sleeps
    if share and not sleeps:
        note = "The generator keeps its weights and its cache while the trainer works."
        return Sharing(share * whole, notes=(note,))
    needed = max((share or _LEAST_SHARE) * whole, generator.least_bytes(job.seq_len))
    limit = (_MOST_SHARE if share else _VLLM_SHARE) * whole
    for parks, words in zip(_PARKINGS, _PARKED_WORDS):
        note = f"The generator frees its memory for training. During generation, {words}."
        sharing = Sharing(needed, True, parks, (note,))
        left = limit - max(sum(each) - sum(sharing.parked(each)) for each in residents)
        if left >= needed or not job.framework.takes_turns:
            break
    return sharing._replace(budget_bytes=share * whole if share else left)
