"""How a group of GPUs is connected, which is all that a collective library knows when it plans."""

from dataclasses import dataclass
from functools import cached_property
from itertools import chain, pairwise
from math import prod
from typing import NamedTuple

import numpy as np

from topologies.collectives.rings import Rings, find_rings
from topologies.hardware.constants import CollectiveFit
from topologies.hashing import Hashes, classes_of, hashed, mixed
from topologies.network import Ints, Network
from topologies.routing.router import Router
from topologies.sparse import Sparse


class TorusAxis(NamedTuple):
    """How a group lies along one axis of a torus."""

    axis: int
    links: float  # that a member can use: 2 on a closed ring, fewer where other groups interleave


@dataclass(frozen=True, eq=False)
class GroupTopology:
    """The domains, NICs and link rates of a group of GPUs.

    A *domain* is a scale-up domain: the GPUs that reach each other without a NIC. Members are named
    by their position in the group.
    """

    domain: Ints  # each member's scale-up domain, numbered in order of appearance
    nic: Ints  # each member's NIC, numbered in the same way
    scale_up_rate: float  # payload bytes/s of the first member, into the group
    nic_rate: float
    fit: CollectiveFit | None
    algorithm: str | None
    meshed: bool  # the members of a domain are linked pair by pair
    switched: bool  # they are joined by a switch of their own, such as an NVSwitch
    coords: Ints  # each member's place in its torus; no columns if there is none
    periods: tuple[int, ...]  # the length of each axis that wraps round, else 0
    site: Ints  # each member's site, numbered in order of appearance
    flow_limit: float  # between sites
    exit_rate: float  # of all the flows that leave a site
    over_pcie: bool = False
    found_rings: tuple[Rings, ...] = ()  # by domain; none where every order is as good

    @property
    def size(self) -> int:
        return len(self.domain)

    @cached_property
    def domains(self) -> list[list[int]]:
        """The members in each domain, in the order of a ring."""
        members = _by_domain(self.domain)
        ordered = [[each[n] for n in rings.order] for each, rings in zip(members, self.found_rings)]
        return ordered or members

    @cached_property
    def ring_order(self) -> Ints:
        """The members of those domains, one domain after another."""
        return np.fromiter(chain.from_iterable(self.domains), np.int64)

    @cached_property
    def domain_sizes(self) -> Ints:
        return np.bincount(self.domain)

    @cached_property
    def ring_hops(self) -> Sparse:
        """The share of each member's data that goes to each peer, where rings were found."""
        found = zip(_by_domain(self.domain), self.found_rings) if self.found_rings else ()
        hops = [(each[a], each[b], share) for each, rings in found for a, b, share in rings.hops]
        sender, peer, share = np.array(hops).reshape(-1, 3).T
        return Sparse(sender.astype(np.int64), peer.astype(np.int64), share)

    @cached_property
    def nic_members(self) -> Ints:
        """The members by whose NICs the rings leave, by domain and ring. A NIC has one ring."""
        return self._at_each_nic(np.maximum)

    @cached_property
    def nic_entries(self) -> Ints:
        """The members at which those rings enter each domain."""
        return self._at_each_nic(np.minimum)

    def _at_each_nic(self, end: np.ufunc) -> Ints:
        order = self.ring_order
        places, nic_of = classes_of((self.domain * self.size + self.nic)[order])
        end.at(places, nic_of, np.arange(self.size))
        nics = np.bincount(self.domain[order[places]])[:, None]
        return np.asarray(order[places[nics.cumsum(axis=0) - nics + np.arange(nics.max()) % nics]])

    @property
    def rings(self) -> int:
        return len(self.nic_members[0])

    @cached_property
    def largest_domain(self) -> int:
        """The number of members in the domain that has the most."""
        return int(self.domain_sizes.max())

    @cached_property
    def torus_axes(self) -> list[TorusAxis]:
        """The axes along which the group lies, if it is the same regular block in every pod."""
        if not self.periods:
            return []
        places = [np.unique(column) for column in self.coords.T]
        if prod(map(len, places)) * len(self.domains) != self.size:
            return []
        torus_axes = []
        for axis, (along, period) in enumerate(zip(places, self.periods)):
            if len(along) > 1:
                stride = int(np.diff(along).max())
                ways = 2 if stride * len(along) == period else 1
                torus_axes.append(TorusAxis(axis, ways / stride))
        return torus_axes


def topologies_of(router: Router, groups: Ints) -> tuple[list[GroupTopology], Ints]:
    """Return the distinct topologies among groups of GPUs, and the index of each group's.

    `groups` has a row for each group.
    """
    network = router.network
    examples, example_of = classes_of(_shapes(router, groups))
    groups = groups[examples]
    domain, nic = _renumber(network.domain[groups]), _renumber(router.nic[groups])
    coords = network.coords[groups] - network.coords[groups].min(axis=1, keepdims=True)
    rings = _rings_of(network, groups, domain)
    numbers = {each: number for number, each in enumerate(dict.fromkeys(rings))}
    wiring = np.array([numbers[each] for each in rings], np.int64)[:, None]
    sites = [_renumber(network.site[groups])] if network.site.any() else []
    first = network.gpu_class[groups[:, :1]]
    rows = np.hstack([domain, nic, first, wiring, coords.reshape(len(groups), -1), *sites])
    keys = np.ascontiguousarray(rows).view(f"V{rows.itemsize * rows.shape[1]}").ravel()
    _, firsts, inverse = np.unique(keys, return_index=True, return_inverse=True)
    return [
        _topology_of(router, groups[r], domain[r], nic[r], coords[r], rings[r]) for r in firsts
    ], inverse[example_of]


def _shapes(router: Router, groups: Ints) -> Hashes:
    """Hash each group. Those that differ only by a shift of every label have one topology."""
    network, first = router.network, groups[:, 0]
    weights = mixed(np.arange(groups.shape[1], dtype=np.uint64))
    weights -= np.roll(weights, 1)  # they add up to zero, so that a shift cancels
    is_searched = network.is_irregular[groups].any(axis=1) if network.is_irregular.any() else False
    shapes = hashed(network.gpu_class[first], is_searched * np.arange(1, len(groups) + 1))
    for labels in filter(np.any, (network.domain, router.nic, network.site, *network.coords.T)):
        shapes = mixed(shapes + (labels[groups] @ weights.view(np.int64)).view(np.uint64))
    return shapes


def _by_domain(domain: Ints) -> list[list[int]]:
    members, ends = np.argsort(domain, kind="stable").tolist(), np.bincount(domain).cumsum()
    return [members[start:end] for start, end in pairwise([0, *ends.tolist()])]


def _rings_of(network: Network, groups: Ints, domain: Ints) -> list[tuple[Rings, ...]]:
    """Each group's rings in each of its domains. Only irregular domains need a search."""
    found: list[tuple[Rings, ...]] = [()] * len(groups)
    for row in np.flatnonzero(network.is_irregular[groups].any(axis=1)).tolist():
        nodes = [network.gpu_nodes[gpu] for gpu in groups[row].tolist()]
        found[row] = tuple(
            find_rings(network, [nodes[m] for m in members]) for members in _by_domain(domain[row])
        )
    return found


def _topology_of(
    router: Router, gpus: Ints, domain: Ints, nic: Ints, coords: Ints, rings: tuple[Rings, ...]
) -> GroupTopology:
    network = router.network
    node, *others = network.gpu_nodes[gpus[domain == 0]].tolist()
    switches = network.neighbours(node, "switch")
    peers = [other for other in others if other in network.out[node]]
    meshed = bool(peers) and len(peers) + 1 == np.count_nonzero(domain == 0)
    meshed &= not switches and not network.forwards[node] and not rings
    near = peers if meshed else network.neighbours(node, "gpu", "switch")
    nics = [nic for owner in (node, *switches) for nic in network.neighbours(owner, "nic")]
    cables = [
        network.out[nic][far]
        for nic in nics
        for far in network.neighbours(nic, "switch", "nic")
        if far not in switches
    ]
    scale_up_rate = float(network.capacity[[network.out[node][n] for n in near]].sum()) or np.inf
    return GroupTopology(
        domain,
        nic,
        min((each.rate for each in rings if each.rate), default=scale_up_rate),
        float(network.capacity[cables].sum()) or scale_up_rate,
        network.gpu_types[network.gpu_type[gpus[0]]].collectives,
        router.routing.algorithm,
        meshed,
        len(switches) > 0 and not any(network.neighbours(s, "switch", "nic") for s in switches),
        coords,
        network.attributes["periods"][node] if coords.size else (),
        _renumber(network.site[gpus][None])[0],
        network.flow_limit,
        network.exit_rate if network.site.any() else np.inf,
        # A switch with a NIC or a host on it is a PCIe switch.
        any(network.neighbours(s, "nic", "host") for s in switches)
        and not (len(rings) == 1 and rings[0].rate),
        rings,
    )


def _renumber(labels: Ints) -> Ints:
    """Number each row's labels 0, 1, ... in order of first appearance."""
    rows, width = labels.shape
    keys = labels + 1 + np.arange(rows)[:, None] * (labels.max() + 2)
    number = classes_of(keys.ravel())[1].reshape(rows, width)
    return number - number[:, :1]
