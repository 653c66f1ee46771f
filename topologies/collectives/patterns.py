"""Traffic patterns: which members of a group send to which, and in how many flows.

Each gives a sparse matrix of senders by receivers. A pattern is a hashable value, so that a job's
traffic is routed once for each distinct one.
"""

from dataclasses import dataclass
from math import comb
from typing import Protocol

import numpy as np
from numpy.typing import ArrayLike

from topologies.collectives import chains
from topologies.collectives.groups import GroupTopology
from topologies.hashing import classes_of, hashed
from topologies.network import Floats, Ints
from topologies.sparse import Sparse, ranges, stack


class Pattern(Protocol):
    """Anything that can say how many flows each member of a group sends to each other."""

    def flows(self, group: GroupTopology) -> Sparse: ...

    def chain_s(self, group: GroupTopology, flows: Sparse, flows_s: Floats) -> Floats:
        """Return each group's wire latency for one pass, given that of each of its `flows`."""

    def __hash__(self) -> int: ...


def _flows(sender: ArrayLike, receiver: ArrayLike, count: ArrayLike) -> Sparse:
    """List these flows, except those that move nothing."""
    a, b, n = map(np.ravel, np.broadcast_arrays(sender, receiver, count))
    return Sparse(a, b, n.astype(float)).where((a != b) & (n > 0))


def _ring_flows(group: GroupTopology, members: Ints, sizes: Ints, counts: ArrayLike) -> Sparse:
    """Each member's flows to the next, where `members` lists rings of these sizes in turn.

    `counts` is by position in the group. On a mesh, rings in different orders use every link.
    """
    count, hops = np.broadcast_to(counts, group.size), group.ring_hops
    first, size = (sizes.cumsum() - sizes).repeat(sizes), sizes.repeat(sizes)
    if group.meshed:
        each = count[members] / np.maximum(size - 1, 1)
        return _flows(members.repeat(size), members[ranges(first, size)], each.repeat(size))
    following = members[first + (np.arange(1, len(members) + 1) - first) % size]
    plain = _flows(members, following, count[members] * ~np.isin(members, hops.row))
    return stack([plain, _flows(hops.row, hops.column, count[hops.row] * hops.value)])


def _inside_flows(group: GroupTopology, counts: ArrayLike) -> Sparse:
    return _ring_flows(group, group.ring_order, group.domain_sizes, counts)


class _Direct:
    """Flows that all run at once."""

    def chain_s(self, group: GroupTopology, flows: Sparse, flows_s: Floats) -> Floats:
        return chains.slowest(flows_s)


@dataclass(frozen=True)
class PointToPoint(_Direct):
    """One flow from the first member to the second."""

    def flows(self, group: GroupTopology) -> Sparse:
        return _flows(0, 1, 1)


@dataclass(frozen=True)
class HostCopy(_Direct):
    """One flow between a GPU and its host, which is not a member: the router finds it."""

    to_host: bool

    def flows(self, group: GroupTopology) -> Sparse:
        return stack([])


@dataclass(frozen=True)
class Ring:
    """One ring for each NIC in use. Each passes through all members and crosses by its own NIC.

    A broadcast's rings are not `closed`: nothing returns to the first member.
    """

    closed: bool = True
    reverse: bool = False

    def flows(self, group: GroupTopology) -> Sparse:
        leaving, entering = group.nic_members, np.roll(group.nic_entries, -1, axis=0)
        if len(leaving) == 1:
            flows = _inside_flows(group, group.rings)
            flows = flows if self.closed else flows.where(flows.column != group.ring_order[0])
        else:
            crossed = slice(None if self.closed else -1)
            staying = group.rings - np.bincount(leaving.ravel(), minlength=group.size)
            across = _flows(leaving[crossed], entering[crossed], 1)
            flows = stack([across, _inside_flows(group, staying)])
        return Sparse(flows.column, flows.row, flows.value) if self.reverse else flows

    def chain_s(self, group: GroupTopology, flows: Sparse, flows_s: Floats) -> Floats:
        return chains.round_rings(group, flows, flows_s)


@dataclass(frozen=True)
class IntraDomainRings:
    """A ring within each domain. In-switch reduction loads the links in the same way."""

    def flows(self, group: GroupTopology) -> Sparse:
        return _inside_flows(group, group.rings)

    def chain_s(self, group: GroupTopology, flows: Sparse, flows_s: Floats) -> Floats:
        return chains.slowest(chains.through_domains(group, flows, flows_s))


@dataclass(frozen=True)
class InterDomainRings:
    """A ring through the i-th member of every domain, for each i."""

    def flows(self, group: GroupTopology) -> Sparse:
        members = group.ring_order.reshape(len(group.domains), -1)
        return _flows(members, np.roll(members, -1, axis=0), 1)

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
        parts, ends = [_inside_flows(group, self.nics * self.inside)], group.nic_members
        for parents in _two_trees(len(group.domains)):
            pairs = np.stack([ends, ends[parents]], axis=-1)[:, : self.nics]
            parts.append(_flows(pairs, pairs[..., ::-1], 0.5))
        return stack(parts)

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
        parts = []
        for axis, links in group.torus_axes:
            line = _lines(group, axis)
            for way in (1, -1):
                members = np.lexsort([way * group.coords[:, axis], line])
                parts.append(_ring_flows(group, members, np.bincount(line), links / 2))
        return stack(parts)

    def chain_s(self, group: GroupTopology, flows: Sparse, flows_s: Floats) -> Floats:
        total_s = np.zeros(len(flows_s))
        for axis, _ in group.torus_axes:
            line = _lines(group, axis)
            along = line[flows.row] == line[flows.column]
            # A line has two rings, and its farthest member is half of one ring away.
            lines_s = chains.reduced(np.add, line[flows.row[along]], flows_s[:, along])[1]
            total_s += chains.slowest(lines_s) / 4
        return total_s


def _lines(group: GroupTopology, axis: int) -> Ints:
    """Number the lines of the torus along this axis, and return each member's."""
    return classes_of(hashed(group.domain, *np.delete(group.coords, axis, axis=1).T))[1]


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
        near = int((group.domain_sizes**2).sum()) / group.size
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
