"""The nodes that work during a trial, and how many of them the job can use."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import accumulate
from math import ceil, inf
from random import Random

from simulator.studies.goodput.failure_modes import Loss
from simulator.studies.goodput.training_run import TrainingRun

Repair = Callable[[], None]

_MOST_SPARE_RACKS = 1_000  # more are as good as unlimited, and would only slow the trials


@dataclass
class _Working:
    """The count of working nodes in a rack, or in the whole cluster."""

    nodes: float

    def take(self, most: float) -> Repair:
        lost = min(most, self.nodes)
        self.nodes -= lost

        def repair() -> None:
            self.nodes += lost

        return repair


class NodePool:
    """Any spare node can stand in for any node."""

    def __init__(self, run: TrainingRun) -> None:
        self._needed, self._working = run.nodes, _Working(run.nodes + run.spares)

    def fail(self, loss: Loss) -> list[Repair]:
        """Take nodes out, and return the functions that put them back."""
        return [self._working.take(min(loss.nodes, self._needed))]

    def usable_nodes(self) -> int:
        return int(min(self._working.nodes, self._needed))

    def place(self) -> None:
        """It does not matter which nodes the job restarts on."""


class RackPool:
    """A node is replaced within its rack, or else that part of the job moves to a spare rack."""

    def __init__(self, run: TrainingRun, random: Random) -> None:
        racks = sorted(run.racks, reverse=True)
        self._random, self._needs = random, [rack.used for rack in racks]
        self._weights = list(accumulate(self._needs))
        self._replica_nodes = ceil(run.nodes / run.job.mesh.dp)
        spare = [racks[0]] * min(int(run.spares) // racks[0].used, _MOST_SPARE_RACKS)
        # The job's racks come first, in the order of its needs.
        self._racks = [_Working(rack.used + rack.free) for rack in racks + spare]

    def fail(self, loss: Loss) -> list[Repair]:
        """Take nodes out of a random rack, and out of the next ones if it has too few."""
        count = len(self._needs)
        (first,) = self._random.choices(range(count), cum_weights=self._weights)
        if loss.is_rack:
            return [self._racks[first].take(inf)]
        repairs, left = [], loss.nodes
        for slot in (n % count for n in range(first, first + count)):
            repairs.append(self._racks[slot].take(min(left, self._needs[slot])))
            if (left := left - self._needs[slot]) <= 0:
                break
        return repairs

    def usable_nodes(self) -> int:
        """A rack that is short of nodes is of use only for the whole replicas that it can hold."""
        working = sorted((rack.nodes for rack in self._racks), reverse=True)
        return sum(
            need if nodes >= need else int(nodes - nodes % self._replica_nodes)
            for need, nodes in zip(self._needs, working)
        )

    def place(self) -> None:
        """Restart the job on the racks that have the most working nodes."""
        self._racks.sort(key=lambda rack: -rack.nodes)


def pool_of(run: TrainingRun, random: Random) -> NodePool | RackPool:
    """Make a trial's pool. Where spares are unlimited, so are spare racks."""
    return RackPool(run, random) if run.racks and run.spares < inf else NodePool(run)
