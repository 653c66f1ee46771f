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

from topologies.collectives import chains
from topologies.collectives.groups import GroupTopology
from topologies.network import Floats, Ints
from topologies.sparse import Sparse

Flow = tuple[int, int, float]


class Pattern(Protocol):
    """Anything that can say how many flows each member of a group sends to each other."""

    def flows(self, group: GroupTopology) -> Sparse: ...

    def chain_s(self, group: GroupTopology, flows: Sparse, flows_s: Floats) -> Floats:
        """Return each group's wire latency for one pass, given that of each of its `flows`."""

    def __hash__(self) -> int: ...


def _matrix(flows: Iterable[Flow]) -> Sparse:
    table = np.array([f for f in flows if f[0] != f[1] and f[2] > 0], float).reshape(-1, 3)
    return Sparse(table[:, 0].astype(np.int64), table[:, 1].astype(np.int64), table[:, 2])


def _ring_flows(
    group: GroupTopology, members: list[int], counts: Iterable[float]
) -> Iterator[Flow]:
    """Each member's flows to the next. On a mesh, rings in different orders use every link."""
    for a, b, count in zip(members, members[1:] + members[:1], counts):
        if a in group.ring_hops:
            yield from ((a, peer, count * share) for peer, share in group.ring_hops[a])
        elif group.meshed:
            yield from ((a, peer, count / (len(members) - 1)) for peer in members if peer != a)
        else:
            yield a, b, count


class _Direct:
    """Flows that all run at once."""

    def chain_s(self, group: GroupTopology, flows: Sparse, flows_s: Floats) -> Floats:
        return chains.slowest(flows_s)


@dataclass(frozen=True)
class PointToPoint(_Direct):
    """One flow from the first member to the second."""

    def flows(self, group: GroupTopology) -> Sparse:
        return _matrix([(0, 1, 1)])


@dataclass(frozen=True)
class HostCopy(_Direct):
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
        for d, (members, nic_members) in enumerate(zip(group.domains, group.nic_members)):
            leaving = nic_members if domains > 1 else []
            if self.closed or d + 1 < domains:
                entering = group.nic_entries[(d + 1) % domains]
                flows += [(a, b, 1) for a, b in zip(leaving, entering)]
            counts = [group.rings - leaving.count(member) for member in members]
            inside = _ring_flows(group, members, counts)
            flows += [f for f in inside if self.closed or leaving or f[1] != members[0]]
        return _matrix((b, a, n) if self.reverse else (a, b, n) for a, b, n in flows)

    def chain_s(self, group: GroupTopology, flows: Sparse, flows_s: Floats) -> Floats:
        return chains.round_rings(group, flows, flows_s)


@dataclass(frozen=True)
class IntraDomainRings:
    """A ring within each domain. In-switch reduction loads the links in the same way."""

    def flows(self, group: GroupTopology) -> Sparse:
        return _matrix(
            f for m in group.domains for f in _ring_flows(group, m, [group.rings] * len(m))
        )

    def chain_s(self, group: GroupTopology, flows: Sparse, flows_s: Floats) -> Floats:
        return chains.slowest(chains.through_domains(group, flows, flows_s))


@dataclass(frozen=True)
class InterDomainRings:
    """A ring through the i-th member of every domain, for each i."""

    def flows(self, group: GroupTopology) -> Sparse:
        following = group.domains[1:] + group.domains[:1]
        return _matrix((a, b, 1) for pair in zip(group.domains, following) for a, b in zip(*pair))

    def chain_s(self, group: GroupTopology, flows: Sparse, flows_s: Floats) -> Floats:
        return chains.round_rings(group, flows, flows_s)


@dataclass(frozen=True)
class Trees:
    """Two complementary binary trees over the domains, each with half the data, up and down.

    There is a pair for each of the first `nics` NICs. Within a domain, every member sends
    `inside` flows for each, along a chain or else all at once to a switch that sums them.
    """

    nics: int
    inside: float
    in_switch: bool = False

    def flows(self, group: GroupTopology) -> Sparse:
        flows = [
            flow
            for members in group.domains
            for flow in _ring_flows(group, members, [self.nics * self.inside] * len(members))
        ]
        for parents in _two_trees(len(group.domains)):
            for a, b in enumerate(parents.tolist()):
                for x, y in zip(group.nic_members[a][: self.nics], group.nic_members[b]):
                    flows += [(x, y, 0.5), (y, x, 0.5)]
        return _matrix(flows)

    def chain_s(self, group: GroupTopology, flows: Sparse, flows_s: Floats) -> Floats:
        inside_s = flows_s[:, group.domain[flows.row] == group.domain[flows.column]]
        if not self.in_switch:
            inside_s = chains.through_domains(group, flows, flows_s)
        pairs = chains.between_domains(group, flows, flows_s)
        trees_s = [chains.up_tree(parents, *pairs) for parents in _two_trees(len(group.domains))]
        return np.asarray(chains.slowest(inside_s) + np.maximum(*trees_s))


def _two_trees(n: int) -> tuple[Ints, Ints]:
    """Each domain's parent in two trees. The second's inner nodes are the first one's leaves."""
    child = np.arange(n)
    bit = child & -child
    parent = child ^ bit | bit << 1
    first = np.where(parent < n, parent, child ^ bit)
    moved = (child + 1) % n if n % 2 else n - 1 - child
    return first, moved[first][np.argsort(moved)]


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

    def chain_s(self, group: GroupTopology, flows: Sparse, flows_s: Floats) -> Floats:
        rounds = len(flows.row) // group.size
        arrived_s = np.zeros((len(flows_s), group.size))
        for sent in (slice(each, None, rounds) for each in range(rounds)):
            target = flows.column[sent]
            arrived_s[:, target] = np.maximum(arrived_s[:, target], arrived_s + flows_s[:, sent])
        return chains.slowest(arrived_s)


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

    def chain_s(self, group: GroupTopology, flows: Sparse, flows_s: Floats) -> Floats:
        total_s = np.zeros(len(flows_s))
        for axis, _ in group.torus_axes:
            places = np.column_stack([group.domain, np.delete(group.coords, axis, axis=1)])
            line = np.unique(places, axis=0, return_inverse=True)[1].ravel()
            along = line[flows.row] == line[flows.column]
            # A line has two rings, and its farthest member is half of one ring away.
            lines_s = chains.reduced(np.add, line[flows.row[along]], flows_s[:, along])[1]
            total_s += chains.slowest(lines_s) / 4
        return total_s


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
    pace: float = 1.0  # any member may get this many times the mean, so all flows take that long

    def flows(self, group: GroupTopology) -> Sparse:
        n = group.size
        source, target = np.divmod(np.arange(n * n), n)
        flows = Sparse(source, target, self.loads(n)[target])
        if self.limit:
            flows = self._merged(group, flows)
        flows = flows.where((flows.row != flows.column) & (flows.value > 0))
        return Sparse(flows.column, flows.row, flows.value) if self.reverse else flows

    def chain_s(self, group: GroupTopology, flows: Sparse, flows_s: Floats) -> Floats:
        if not self.limit:
            return chains.slowest(flows_s)
        inside = group.domain[flows.row] == group.domain[flows.column]
        return chains.slowest(flows_s[:, ~inside]) + chains.slowest(flows_s[:, inside])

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
