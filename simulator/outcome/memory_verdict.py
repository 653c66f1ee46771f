"""How sure it is that a job's memory fits, on its GPUs and on their hosts."""

from collections.abc import Iterable, Sequence
from math import inf
from typing import Literal, NamedTuple

import numpy as np

from simulator.cost.memory import reserved_on, unfragmented_on, usable_on
from simulator.engine.inputs import Placed
from simulator.outcome.ranks import RankFigures
from topologies.hardware.gpus import Gpu
from topologies.network import Floats

Verdict = Literal["fits", "marginal", "over"]
_BEST_FIRST: tuple[Verdict, ...] = ("fits", "marginal", "over")

# Both shares are assumed.
MARGIN = 0.08  # is about the error of a predicted peak
ROOM = 0.05  # is still kept where fragmentation has already been allowed for


class HostMemory(NamedTuple):
    """What is offloaded to one node, and what the node has."""

    held_bytes: int = 0
    capacity_bytes: float = inf

    @property
    def verdict(self) -> Verdict:
        """The room is for the operating system and the training processes themselves."""
        if self.held_bytes > self.capacity_bytes:
            return "over"
        return "fits" if self.held_bytes <= (1 - ROOM) * self.capacity_bytes else "marginal"


def fullest_host_bytes(job: Placed, others: Sequence[Placed], nodes: list[list[int]]) -> int:
    """The most that the jobs offload together to a node on which the first offloads anything."""
    if not any(program.host_bytes for program in job.workload.programs):
        return 0
    node_of = np.empty(sum(map(len, nodes)), np.int64)
    node_of[np.concatenate(nodes)] = np.repeat(range(len(nodes)), [len(gpus) for gpus in nodes])

    def by_node(placed: Placed) -> Floats:
        sizes = np.array([program.host_bytes for program in placed.workload.programs], float)
        held = np.zeros(len(nodes))
        np.add.at(held, node_of[placed.gpus], sizes[placed.workload.program_of])
        return held

    own = by_node(job)
    return round(float(sum(map(by_node, others), own)[own > 0].max()))


def reserved_bytes(rank: RankFigures) -> int:
    """The rank's peak as PyTorch's caching allocator reserves it."""
    steady = rank.peak if rank.peaks_in_generation else rank.program.resident
    return reserved_on(rank.gpu, sum(rank.peak), sum(steady))


def with_room(gpu: Gpu, usable_bytes: float) -> float:
    """The largest peak whose verdict is `fits`."""
    if gpu.is_ideal:
        return usable_bytes
    return min((1 - MARGIN) * usable_on(gpu), (1 - ROOM) * usable_bytes)


def gpu_verdict(rank: RankFigures) -> Verdict:
    """Whether the rank's peak fits, or is so near the limit that a real run could go either way."""
    peak, usable = sum(rank.peak), rank.usable_bytes
    if peak <= (usable if rank.peaks_in_generation else with_room(rank.gpu, usable)):
        return "fits"
    return "marginal" if peak <= min((1 + MARGIN) * usable, unfragmented_on(rank.gpu)) else "over"


def worst(verdicts: Iterable[Verdict]) -> Verdict:
    return max(verdicts, key=_BEST_FIRST.index)
