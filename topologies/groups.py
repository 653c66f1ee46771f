"""The shape of a group of GPUs: all that a collective library knows when it plans."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from topologies.gpus import CollectiveFit
from topologies.network import Ints
from topologies.routing import Router


@dataclass(frozen=True, eq=False)
class Shape:
    """Members are named by their position in the group."""

    domain: Ints  # each member's scale-up domain, numbered in order of appearance
    nic: Ints  # the same for its NIC
    scale_up_rate: float  # payload bytes/s of the first member, into the group
    nic_rate: float
    fit: CollectiveFit | None

    @property
    def size(self) -> int:
        return len(self.domain)

    @cached_property
    def domains(self) -> list[list[int]]:
        """The members in each domain."""
        members: list[list[int]] = [[] for _ in range(int(self.domain.max()) + 1)]
        for member, domain in enumerate(self.domain.tolist()):
            members[domain].append(member)
        return members

    @cached_property
    def gates(self) -> list[list[int]]:
        """For each domain, the member by which each ring crosses: one ring a NIC in use."""
        owners = [list({int(self.nic[m]): m for m in members}.values()) for members in self.domains]
        rings = max(map(len, owners))
        return [[gates[ring % len(gates)] for ring in range(rings)] for gates in owners]

    @property
    def rings(self) -> int:
        return len(self.gates[0])

    @property
    def widest(self) -> int:
        """The most members in one domain."""
        return max(map(len, self.domains))


def shapes_of(router: Router, groups: Ints) -> tuple[list[Shape], Ints]:
    """The distinct shapes among these groups of GPUs (a row each), and which each group has."""
    network = router.network
    domain, nic = _renumber(network.domain[groups]), _renumber(router.nic[groups])
    rows = np.hstack([domain, nic, network.gpu_type[groups[:, :1]]])
    keys = np.ascontiguousarray(rows).view(f"V{rows.itemsize * rows.shape[1]}").ravel()
    _, firsts, inverse = np.unique(keys, return_index=True, return_inverse=True)
    shapes = []
    for row in firsts:
        gpu = int(groups[row, 0])
        node = network.gpu_nodes[gpu]
        inside = [network.out[node][other] for other in network.neighbours(node, "gpu", "switch")]
        nics = network.neighbours(node, "nic")
        cables = [network.out[n][other] for n in nics for other in network.neighbours(n, "switch")]
        scale_up_rate = float(network.capacity[inside].sum()) or np.inf
        nic_rate = float(network.capacity[cables].sum()) or scale_up_rate
        fit = network.gpu_types[network.gpu_type[gpu]].collectives
        shapes.append(Shape(domain[row], nic[row], scale_up_rate, nic_rate, fit))
    return shapes, inverse


def _renumber(labels: Ints) -> Ints:
    """Number each row's labels 0, 1, ... in order of first appearance."""
    rows, width = labels.shape
    keys = (labels + 1 + np.arange(rows)[:, None] * (labels.max() + 2)).ravel()
    _, first, inverse = np.unique(keys, return_index=True, return_inverse=True)
    is_first = np.zeros(rows * width, np.int64)
    is_first[first] = 1
    number = is_first.reshape(rows, width).cumsum(axis=1).ravel() - 1
    return np.asarray(number[first[inverse]].reshape(rows, width))
