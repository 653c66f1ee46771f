"""The ops with which one replica writes its responses."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import groupby
from math import isinf
from typing import NamedTuple

from schedules.generation.batching import Continuous, Limits, Stretch, static
from schedules.generation.generator import PASS_TOKENS, Collective, Generator, role_of
from schedules.kernels import CacheRead, KernelCounts
from schedules.ops import Memory, Op, Passes, Transfer

_EAGER_READS = 3  # transformers copies the whole cache to add a token, and then attends to it


class Generated(NamedTuple):
    """Ops that every rank of a replica runs in turn, and what they hold beside the weights."""

    ops: tuple[Op, ...]
    cache_bytes: int
    workspace_bytes: int


def generate(
    generator: Generator,
    budget_bytes: float,
    prompt_len: int,
    responses: Sequence[int],
    samples_per_prompt: int = 1,
) -> Generated:
    """Prefills the prompts and decodes responses of these lengths.

    vLLM fills `budget_bytes` of each GPU with weights, workspace and cache, and takes more only if
    one sequence would not fit. transformers has no budget.
    """
    if not responses:
        return Generated((), 0, 0)
    cache, groups, claimed_bytes = generator.cache, generator.attention_groups, 0.0
    if generator.is_eager:
        stretches = list(static(cache, prompt_len, responses))
        own = -(-len(responses) // groups)
        workspace_bytes = generator.workspace_bytes(own * prompt_len, own)
    else:
        spare_bytes = max(budget_bytes - generator.reserved_bytes, 0)
        limits = Limits(groups * generator.batch_limit, groups * PASS_TOKENS, groups * spare_bytes)
        stretches = list(Continuous(cache, limits, prompt_len, responses, samples_per_prompt))
        workspace_bytes = generator.reserved_bytes - generator.weight_bytes
        claimed_bytes = 0 if isinf(spare_bytes) else spare_bytes
    used_bytes = max(each.load.held_bytes for each in stretches) / groups
    longest_bytes = cache.of_sequence(prompt_len + max(responses) - 1).held_bytes
    cache_bytes = round(max(claimed_bytes, used_bytes, longest_bytes))
    ops = [op for name, run in _runs(generator, stretches) for op in _ops(generator, name, run)]
    held = Memory(activations=cache_bytes, buffers=workspace_bytes)
    ops[0] = replace(ops[0], takes=held)
    ops[-1] = replace(ops[-1], frees=held)
    return Generated(tuple(ops), cache_bytes, workspace_bytes)


def _runs(
    generator: Generator, stretches: Sequence[Stretch]
) -> Iterator[tuple[str, Iterable[Stretch]]]:
    """Stretches that make one op: a wave of prefill, or decoding at one padded batch size.

    A prompt that takes the place of a finished response rides along with the decoding.
    """
    size = 0

    def size_of(stretch: Stretch) -> int:
        nonlocal size
        is_prefill = stretch.prompts and not (size and stretch.decoding)
        size = 0 if is_prefill else generator.padded(stretch.decoding + stretch.started)
        return size

    return (("decode" if key else "prefill", run) for key, run in groupby(stretches, size_of))


def _ops(generator: Generator, name: str, stretches: Iterable[Stretch]) -> Iterator[Op]:
    """One op for the kernels of all these passes, and one for each kind of their collectives."""
    groups, padded = generator.attention_groups, generator.padded
    layers, heads, whole = Counter[int](), Counter[int](), defaultdict[int, float](float)
    tokens = reading = 0
    read_bytes = flops = 0.0
    for passes, decoding, load, prompt_tokens, prompts, started in stretches:
        layers[padded(decoding + prompt_tokens)] += passes
        heads[padded(max(decoding + started, 1))] += passes
        tokens += passes * (decoding + started)
        reading += passes * bool(decoding)
        # A sequence is on one tensor group, and all wait for the group that has the most.
        busiest = decoding and -(-decoding // groups) / decoding
        read_bytes, flops = read_bytes + busiest * load.read_bytes, flops + busiest * load.flops
        for length, share in prompts:
            whole[length] += share / groups
    read_bytes *= _EAGER_READS if generator.is_eager else 1
    read = CacheRead(read_bytes, flops, reading * generator.cache.layers)
    repeats: list[tuple[KernelCounts, float]] = [(((read, 1),), 1)]
    repeats += [(generator.prompt_attention(length).kernels, n) for length, n in whole.items()]
    counts, sizes = Counter[Collective](), defaultdict[Collective, float](float)
    for build, uses in ((generator.layers, layers), (generator.head, heads)):
        for size, passes in uses.items():
            piece = build(size)
            repeats.append((piece.kernels, passes))
            for each, count, size_bytes in piece.collectives:
                counts[each] += passes * count
                sizes[each] += passes * size_bytes
    yield Passes(
        name=name,
        repeats=tuple(repeats),
        passes=layers.total(),
        tokens=tokens / groups,
        captured=not generator.is_eager,
    )
    for (kind, axis), times in counts.items():
        label, role, size_bytes = kind.replace("_", "-"), role_of(axis), sizes[kind, axis]
        yield Transfer(
            name=label, kind=kind, size_bytes=size_bytes, times=times, role=role, axis=axis
        )
