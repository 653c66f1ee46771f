"""The rank mesh: which ranks work together on each axis."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from math import gcd

import numpy as np
from numpy.typing import NDArray

Ranks = NDArray[np.int64]
ISLAND_ORDER = ("tp", "cp", "pp", "dp")  # each island has whole replicas


@dataclass(frozen=True)
class Mesh:
    """Experts factor a stage's ranks a second time, as expert_tp × ep × expert data parallelism."""

    tp: int = 1
    cp: int = 1
    dp: int = 1
    pp: int = 1
    ep: int = 1
    expert_tp: int = 1
    shard_group: int | None = None
    order: tuple[str, ...] = ("tp", "cp", "dp", "pp")  # from the innermost
    islands: int = 1  # equal parts of dp that share no gradients, as DiLoCo's sites

    @property
    def size(self) -> int:
        return self.tp * self.cp * self.dp * self.pp

    def used(self, order: Sequence[str]) -> list[str]:
        """Those of these axes that have more than one rank."""
        return [axis for axis in order if getattr(self, axis) > 1]

    def replicas(self, expert: bool) -> int:
        """How many ranks of a stage hold the same weights, on one island."""
        if expert:
            return self.tp * self.cp * self.dp // (self.ep * self.expert_tp * self.islands)
        return self.cp * self.dp // self.islands

    def shards(self, expert: bool) -> int:
        """Among how many of those ZeRO divides them."""
        return gcd(self.shard_group or 0, self.replicas(expert))

    @cached_property
    def grid(self) -> Ranks:
        """Ranks, indexed [pp, dp, cp, tp]."""
        outermost_first = self.order[::-1]
        grid = np.arange(self.size).reshape([getattr(self, axis) for axis in outermost_first])
        return grid.transpose([outermost_first.index(axis) for axis in ("pp", "dp", "cp", "tp")])

    @cached_property
    def expert_grid(self) -> Ranks:
        """Ranks, indexed [pp, expert dp, ep, expert_tp]."""
        return np.sort(self.grid.reshape(self.pp, -1)).reshape(self.pp, -1, self.ep, self.expert_tp)

    def groups(self) -> dict[str, Ranks]:
        """The groups of every role, a row each, but for the pairs that send between stages."""
        ring = _along(self.grid, 2)
        groups = {
            "tp": _along(self.grid, 3),
            "cp": ring,
            "cp-ring": np.stack([ring, np.roll(ring, -1, axis=1)], axis=-1).reshape(-1, 2),
            "ep": _along(self.expert_grid, 2),
            "expert-tp": _along(self.expert_grid, 3),
            **dict.fromkeys(("self", "to_host", "from_host"), np.arange(self.size)[:, None]),
        }
        dense = self.grid.reshape(self.pp, -1, self.tp)
        for expert, grid in ((False, dense), (True, self.expert_grid)):
            split = np.sort(_along(grid, 1)).reshape(
                -1, self.replicas(expert) // self.shards(expert), self.shards(expert)
            )
            groups[shard_role(expert)] = _along(split, 2)
            groups[replica_role(expert)] = _along(split, 1)
            if self.islands > 1:
                by_island = split.reshape(-1, self.islands, self.replicas(expert))
                groups[outer_role(expert)] = _along(by_island, 1)
                for inner in (shard_role(expert), replica_role(expert)):
                    groups[outer_role(expert, inner)] = groups[inner]
        return groups | {"pp": self.across(range(self.pp))}

    def across(self, pipeline_ranks: Sequence[int]) -> Ranks:
        """Groups of one rank from each of these pipeline ranks, within each pipeline."""
        return self.grid.reshape(self.pp, -1)[list(pipeline_ranks)].T


def shard_role(expert: bool) -> str:
    """The role of the group among which ZeRO shards dense, or expert, weights."""
    return "expert-dp" if expert else "dp"


def replica_role(expert: bool) -> str:
    """The role of the group of ranks that hold the same shard."""
    return f"{shard_role(expert)}-replicas"


def outer_role(expert: bool, inner: str = "") -> str:
    """The role that joins the islands, or a copy of an `inner` role that can run beside it."""
    return f"outer {inner}" if inner else f"{shard_role(expert)}-sites"


def _along(grid: Ranks, axis: int) -> Ranks:
    return np.moveaxis(grid, axis, -1).reshape(-1, grid.shape[axis])
