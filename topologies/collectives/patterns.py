"""Traffic patterns: which members of a group send to which, and in how many flows.

Each gives a sparse matrix of senders by receivers. A pattern is a hashable value, so that a job's
traffic is routed once for each distinct one.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from math import comb
from typing import Protocol

import numpy as np

from topologies.collectives.groups import GroupTopology
from topologies.network import Floats
from topologies.sparse import Sparse

Flow = tuple[int, int, float]


class Pattern(Protocol):
    def flows(self, shape: GroupTopology) -> Sparse: ...

    def __hash__(self) -> int: ...


def _matrix(flows: Iterable[Flow]) -> Sparse:
    table = np.array([f for f in flows if f[0] != f[1] and f[2] > 0], float).reshape(-1, 3)
    return Sparse(table[:, 0].astype(np.int64), table[:, 1].astype(np.int64), table[:, 2])


def _round(shape: GroupTopology, members: list[int], counts: Iterable[float]) -> Iterator[Flow]:
    """Each member's flows to the next. On a full mesh, rings in different orders use every link."""
    for a, b, count in zip(members, members[1:] + members[:1], counts):
        if shape.meshed:
            yield from ((a, peer, count / (len(members) - 1)) for peer in members if peer != a)
        else:
            yield a, b, count


@dataclass(frozen=True)
class PointToPoint:
    """One flow from the first member to the second."""

    def flows(self, shape: GroupTopology) -> Sparse:
        return _matrix([(0, 1, 1)])


@dataclass(frozen=True)
class HostCopy:
    """One flow between a GPU and its host, which is not a member: the router finds it."""

    to_host: bool

    def flows(self, shape: GroupTopology) -> Sparse:
        return _matrix([])


@dataclass(frozen=True)
class Ring:
    """One ring for each NIC in use. Each passes through all members and crosses by its own NIC.

    A broadcast's rings are not `closed`: nothing returns to the first member.
    """

    closed: bool = True
    reverse: bool = False

    def flows(self, shape: GroupTopology) -> Sparse:
        flows: list[Flow] = []
        domains = len(shape.domains)
        for d, (members, gates) in enumerate(zip(shape.domains, shape.gates)):
            leaving = gates if domains > 1 else []
            if self.closed or d + 1 < domains:
                flows += [(a, b, 1) for a, b in zip(leaving, shape.gates[(d + 1) % domains])]
            counts = [shape.rings - leaving.count(member) for member in members]
            flows += _round(shape, members, counts if self.closed or leaving else counts[:-1])
        return _matrix((b, a, n) if self.reverse else (a, b, n) for a, b, n in flows)


@dataclass(frozen=True)
class Inside:
    """A ring within each domain. In-switch reduction loads the links in the same way."""

    def flows(self, shape: GroupTopology) -> Sparse:
        return _matrix(f for m in shape.domains for f in _round(shape, m, [shape.rings] * len(m)))


@dataclass(frozen=True)
class Across:
    """A ring through the i-th member of every domain, for each i."""

    def flows(self, shape: GroupTopology) -> Sparse:
        following = shape.domains[1:] + shape.domains[:1]
        return _matrix((a, b, 1) for pair in zip(shape.domains, following) for a, b in zip(*pair))


@dataclass(frozen=True)
class Trees:
    """Two complementary binary trees over the domains, each with half the data, up and down.

    There is a pair for each of the first `gates` NICs. Within a domain, every member sends
    `inside` flows for each.
    """

    gates: int
    inside: float

    def flows(self, shape: GroupTopology) -> Sparse:
        n = len(shape.domains)
        flows = [
            flow
            for members in shape.domains
            for flow in _round(shape, members, [self.gates * self.inside] * len(members))
        ]
        for child in range(1, n):
            bit = child & -child
            parent = child ^ bit | bit << 1
            edge = child, parent if parent < n else child ^ bit
            # The second tree's inner nodes are the first one's leaves.
            for a, b in (edge, [(d + 1) % n if n % 2 else n - 1 - d for d in edge]):
                for x, y in zip(shape.gates[a][: self.gates], shape.gates[b]):
                    flows += [(x, y, 0.5), (y, x, 0.5)]
        return _matrix(flows)


@dataclass(frozen=True)
class TorusRings:
    """Rings both ways along each axis of the torus that the group spans."""

    def flows(self, shape: GroupTopology) -> Sparse:
        flows: list[Flow] = []
        for span in shape.spans:
            lines = defaultdict(list)
            for member, (pod, place) in enumerate(
                zip(shape.domain.tolist(), shape.coords.tolist())
            ):
                along = place.pop(span.axis)
                lines[pod, *place].append((along, member))
            for line in lines.values():
                members = [member for _, member in sorted(line)]
                for order in (members, members[::-1]):
                    flows += _round(shape, order, [span.links / 2] * len(order))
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

    def flows(self, shape: GroupTopology) -> Sparse:
        n = shape.size
        source, target = np.divmod(np.arange(n * n), n)
        flows = Sparse(source, target, self.loads(n)[target])
        if self.limit:
            flows = self._merged(shape, flows)
        flows = flows.where((flows.row != flows.column) & (flows.value > 0))
        return Sparse(flows.column, flows.row, flows.value) if self.reverse else flows

    def loads(self, members: int) -> Floats:
        """The flows that each member receives from each other one, before `reverse`."""
        load = np.full(members, (members - self.hot_load) / max(members - 1, 1))
        load[self.hot] = self.hot_load
        return load

    def sent_share(self, shape: GroupTopology) -> float:
        """The part of its buffer that the mean member sends, without what it passes on."""
        near = sum(len(members) ** 2 for members in shape.domains) / shape.size
        return (near - 1 + (shape.size - near) * self.crossing(shape)) / shape.size

    def crossing(self, shape: GroupTopology) -> float:
        """Copies that enter a domain, over the experts that they are for."""
        if not self.limit:
            return 1.0
        top_k, groups, chosen = self.limit
        domains = len(shape.domains)
        elsewhere = groups - max(1, groups // domains)
        visits = 1 - comb(elsewhere, chosen) / comb(groups, chosen)
        return min(1.0, visits * domains / top_k)

    def _merged(self, shape: GroupTopology, flows: Sparse) -> Sparse:
        place = np.zeros(shape.size, np.int64)
        for members in shape.domains:
            place[members] = np.arange(len(members))
        by_place = np.array([np.resize(members, shape.widest) for members in shape.domains])
        relay = by_place[shape.domain[flows.column], place[flows.row]]
        return Sparse(
            np.concatenate([flows.row, relay]),
            np.concatenate([relay, flows.column]),
            np.concatenate([flows.value * self.crossing(shape), flows.value]),
        ).summed()
