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
    """Anything that can say how many flows each member of a group sends to each other."""

    def flows(self, group: GroupTopology) -> Sparse: ...

    def __hash__(self) -> int: ...


def _matrix(flows: Iterable[Flow]) -> Sparse:
    table = np.array([f for f in flows if f[0] != f[1] and f[2] > 0], float).reshape(-1, 3)
    return Sparse(table[:, 0].astype(np.int64), table[:, 1].astype(np.int64), table[:, 2])


def _ring_flows(
    group: GroupTopology, members: list[int], counts: Iterable[float]
) -> Iterator[Flow]:
    """Each member's flows to the next. On a full mesh, rings in different orders use every link."""
    for a, b, count in zip(members, members[1:] + members[:1], counts):
        if group.meshed:
            yield from ((a, peer, count / (len(members) - 1)) for peer in members if peer != a)
        else:
            yield a, b, count


@dataclass(frozen=True)
class PointToPoint:
    """One flow from the first member to the second."""

    def flows(self, group: GroupTopology) -> Sparse:
        return _matrix([(0, 1, 1)])


@dataclass(frozen=True)
class HostCopy:
    """One flow between a GPU and its host, which is not a member: the router finds it."""

    to_host: bool

    def flows(self, group: GroupTopology) -> Sparse:
        return _matrix([])


@dataclass(frozen=True)
class Ring:
    """One ring for each NIC in use. Each passes through all members and crosses by its own NIC.

    A broadcast's rings are not `closed`: nothing returns to the first member.
    """

    closed: bool = True
    reverse: bool = False

    def flows(self, group: GroupTopology) -> Sparse:
        flows: list[Flow] = []
        domains = len(group.domains)
        # A lone ring enters at a domain's first member, and leaves from its last.
        entries = group.nic_members if group.rings > 1 else group.domains
        for d, (members, nic_members) in enumerate(zip(group.domains, group.nic_members)):
            leaving = nic_members if domains > 1 else []
            if self.closed or d + 1 < domains:
                entering = entries[(d + 1) % domains]
                flows += [(a, b, 1) for a, b in zip(leaving, entering)]
            counts = [group.rings - leaving.count(member) for member in members]
            flows += _ring_flows(group, members, counts if self.closed or leaving else counts[:-1])
        return _matrix((b, a, n) if self.reverse else (a, b, n) for a, b, n in flows)


@dataclass(frozen=True)
class IntraDomainRings:
    """A ring within each domain. In-switch reduction loads the links in the same way."""

    def flows(self, group: GroupTopology) -> Sparse:
        return _matrix(
            f for m in group.domains for f in _ring_flows(group, m, [group.rings] * len(m))
        )


@dataclass(frozen=True)
class InterDomainRings:
    """A ring through the i-th member of every domain, for each i."""

    def flows(self, group: GroupTopology) -> Sparse:
        following = group.domains[1:] + group.domains[:1]
        return _matrix((a, b, 1) for pair in zip(group.domains, following) for a, b in zip(*pair))


@dataclass(frozen=True)
class Trees:
    """Two complementary binary trees over the domains, each with half the data, up and down.

    There is a pair for each of the first `nics` NICs. Within a domain, every member sends
    `inside` flows for each.
    """

    nics: int
    inside: float

    def flows(self, group: GroupTopology) -> Sparse:
        n = len(group.domains)
        flows = [
            flow
            for members in group.domains
            for flow in _ring_flows(group, members, [self.nics * self.inside] * len(members))
        ]
        for child in range(1, n):
            bit = child & -child
            parent = child ^ bit | bit << 1
            edge = child, parent if parent < n else child ^ bit
            # The second tree's inner nodes are the first one's leaves.
            for a, b in (edge, [(d + 1) % n if n % 2 else n - 1 - d for d in edge]):
                for x, y in zip(group.nic_members[a][: self.nics], group.nic_members[b]):
                    flows += [(x, y, 0.5), (y, x, 0.5)]
        return _matrix(flows)


@dataclass(frozen=True)
class BinomialTrees:
    """A binomial tree from every member, as in PAT. A member's flows add up to one.

    It sends to those 1, 2, 4, ... places on: half its data to the next, a quarter to the second.
    """

    reverse: bool = False

    def flows(self, group: GroupTopology) -> Sparse:
        n, members = group.size, np.arange(1, group.size)
        # In a tree, the member j places from the root hears from the one `j & -j` places before it.
        distances, pieces = np.unique(members & -members, return_counts=True)
        source = np.repeat(np.arange(n), len(distances))
        target = (source + np.tile(-distances if self.reverse else distances, n)) % n
        return Sparse(source, target, np.tile(pieces / (n - 1), n))


@dataclass(frozen=True)
class TorusRings:
    """Rings both ways along each axis of the torus that the group spans."""

    def flows(self, group: GroupTopology) -> Sparse:
        flows: list[Flow] = []
        for spanned in group.torus_axes:
            lines = defaultdict(list)
            for member, (pod, place) in enumerate(
                zip(group.domain.tolist(), group.coords.tolist())
            ):
                along = place.pop(spanned.axis)
                lines[pod, *place].append((along, member))
            for line in lines.values():
                members = [member for _, member in sorted(line)]
                for order in (members, members[::-1]):
                    flows += _ring_flows(group, order, [spanned.links / 2] * len(order))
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
    limit: tuple[float, int, int] | None = None  # copies a token, expert groups, groups a token
    reverse: bool = False

    def flows(self, group: GroupTopology) -> Sparse:
        n = group.size
        source, target = np.divmod(np.arange(n * n), n)
        flows = Sparse(source, target, self.loads(n)[target])
        if self.limit:
            flows = self._merged(group, flows)
        flows = flows.where((flows.row != flows.column) & (flows.value > 0))
        return Sparse(flows.column, flows.row, flows.value) if self.reverse else flows

    def loads(self, members: int) -> Floats:
        """The flows that each member receives from each other one, before `reverse`."""
        load = np.full(members, (members - self.hot_load) / max(members - 1, 1))
        load[self.hot] = self.hot_load
        return load

    def sent_share(self, group: GroupTopology) -> float:
        """The part of its buffer that the mean member sends, without what it passes on."""
        near = sum(len(members) ** 2 for members in group.domains) / group.size
        return (near - 1 + (group.size - near) * self.crossing(group)) / group.size

    def crossing(self, group: GroupTopology) -> float:
        """The share of a token's copies that still cross the network after merging by domain."""
        if not self.limit:
            return 1.0
        top_k, groups, chosen = self.limit
        domains = len(group.domains)
        elsewhere = groups - max(1, groups // domains)
        visits = 1 - comb(elsewhere, chosen) / comb(groups, chosen)
        return min(1.0, visits * domains / top_k)

    def _merged(self, group: GroupTopology, flows: Sparse) -> Sparse:
        place = np.zeros(group.size, np.int64)
        for members in group.domains:
            place[members] = np.arange(len(members))
        by_place = np.array([np.resize(members, group.largest_domain) for members in group.domains])
        relay = by_place[group.domain[flows.column], place[flows.row]]
        return Sparse(
            np.concatenate([flows.row, relay]),
            np.concatenate([relay, flows.column]),
            np.concatenate([flows.value * self.crossing(group), flows.value]),
        ).summed()
