"""Traffic patterns: which members of a group send to which, and in how many flows.

Each gives a sparse matrix of senders by receivers. A pattern is a hashable value, so that a job's
traffic is routed once for each distinct one.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from math import comb
from typing import Protocol

import numpy as np

from topologies.groups import Shape
from topologies.sparse import Sparse

Flow = tuple[int, int, float]


class Pattern(Protocol):
    def flows(self, shape: Shape) -> Sparse: ...


def _matrix(flows: Iterable[Flow]) -> Sparse:
    table = np.array([f for f in flows if f[0] != f[1] and f[2] > 0], float).reshape(-1, 3)
    return Sparse(table[:, 0].astype(np.int64), table[:, 1].astype(np.int64), table[:, 2])


@dataclass(frozen=True)
class PointToPoint:
    """One flow from the first member to the second."""

    def flows(self, shape: Shape) -> Sparse:
        return _matrix([(0, 1, 1)])


@dataclass(frozen=True)
class HostCopy:
    """One flow between a GPU and its host, which is not a member: the router finds it."""

    to_host: bool

    def flows(self, shape: Shape) -> Sparse:
        return _matrix([])


@dataclass(frozen=True)
class Ring:
    """One ring for each NIC in use. Each passes through all members and crosses by its own NIC."""

    def flows(self, shape: Shape) -> Sparse:
        flows: list[Flow] = []
        domains = len(shape.domains)
        for d, (members, gates) in enumerate(zip(shape.domains, shape.gates)):
            leaving = gates if domains > 1 else []
            flows += [(a, b, 1) for a, b in zip(leaving, shape.gates[(d + 1) % domains])]
            for a, b in zip(members, members[1:] + members[:1]):
                flows.append((a, b, shape.rings - leaving.count(a)))
        return _matrix(flows)


@dataclass(frozen=True)
class AllToAll:
    """A flow from every member to every other.

    `hot` names a member that receives `hot_load` times the mean, while the rest share what is left.
    With a `limit`, a token crosses the network once for each domain that it visits, to the member
    on the sender's rail, which passes it on. `reverse` turns every flow round.
    """

    hot: int = 0
    hot_load: float = 1.0
    limit: tuple[int, int, int] | None = None  # experts a token, expert groups, groups a token
    reverse: bool = False

    def flows(self, shape: Shape) -> Sparse:
        n = shape.size
        load = np.full(n, (n - self.hot_load) / max(n - 1, 1))
        load[self.hot] = self.hot_load
        source, target = np.divmod(np.arange(n * n), n)
        flows = Sparse(source, target, load[target])
        if self.limit:
            flows = self._merged(shape, flows)
        flows = flows.where((flows.row != flows.column) & (flows.value > 0))
        return Sparse(flows.column, flows.row, flows.value) if self.reverse else flows

    def sent_share(self, shape: Shape) -> float:
        """The part of its buffer that the mean member sends, without what it passes on."""
        near = sum(len(members) ** 2 for members in shape.domains) / shape.size
        return (near - 1 + (shape.size - near) * self._crossing(shape)) / shape.size

    def _crossing(self, shape: Shape) -> float:
        """Copies that enter a domain, over the experts that they are for."""
        if not self.limit:
            return 1.0
        top_k, groups, chosen = self.limit
        domains = len(shape.domains)
        elsewhere = groups - max(1, groups // domains)
        visits = 1 - comb(elsewhere, chosen) / comb(groups, chosen)
        return min(1.0, visits * domains / top_k)

    def _merged(self, shape: Shape, flows: Sparse) -> Sparse:
        place = np.zeros(shape.size, np.int64)
        for members in shape.domains:
            place[members] = np.arange(len(members))
        by_place = np.array([np.resize(members, shape.widest) for members in shape.domains])
        relay = by_place[shape.domain[flows.column], place[flows.row]]
        return Sparse(
            np.concatenate([flows.row, relay]),
            np.concatenate([relay, flows.column]),
            np.concatenate([flows.value * self._crossing(shape), flows.value]),
        ).summed()
