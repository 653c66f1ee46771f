"""A cluster as numbered nodes and links, which is what routing works on."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from topologies.hardware.gpus import Gpu

Ints = NDArray[np.int64]
Floats = NDArray[np.float64]
Mask = NDArray[np.bool_]

PACKET_BYTES = 4096  # the largest payload on InfiniBand and RoCE
_QUEUED_PACKETS = 2  # ahead of each on a link between switches, as in an M/D/1 queue at 80% load


class TopologyError(ValueError):
    """A graph that cannot carry the job."""


class TooLargeError(ValueError):
    """Traffic that would take too long to route."""


@dataclass(frozen=True, eq=False)
class Network:
    """A cluster's graph as arrays, with an entry for each node or for each link.

    Links are sorted by their source. GPUs also have a numbering of their own.
    """

    names: Sequence[str]
    kinds: NDArray[np.str_]
    attributes: Mapping[str, NDArray[Any]]  # the others, with None where a node has none
    source: Ints
    target: Ints
    back: Ints  # the link that goes the other way
    bandwidth: Floats
    efficiency: Floats
    cable_latency_s: Floats
    tier: Ints  # a place in `tier_names`
    tier_names: tuple[str, ...]  # in the order of their first links

    @cached_property
    def number(self) -> dict[str, int]:
        return {name: node for node, name in enumerate(self.names)}

    @cached_property
    def first_link(self) -> Ints:
        """Each node's first link, and then the number of links."""
        return np.append(0, np.bincount(self.source, minlength=len(self.names)).cumsum())

    @cached_property
    def out(self) -> Mapping[int, dict[int, int]]:
        """Each node's link to each of its neighbours."""
        return _Neighbours(self.first_link, self.target)

    @cached_property
    def capacity(self) -> Floats:
        return self.bandwidth * self.efficiency

    @cached_property
    def latency_s(self) -> Floats:
        """Each link's latency. A switch takes in a whole packet before it passes it on."""
        if not all(gpu.is_ideal for gpu in self.gpu_types):
            return self.cable_latency_s  # NCCL's fitted latencies hold this wait
        is_switch = self.kinds == "switch"
        packets = is_switch[self.target] * (1 + _QUEUED_PACKETS * is_switch[self.source])
        has_packets = self.capacity < self.bandwidth  # an ideal pipe has none
        wait_s: Floats = np.where(has_packets, packets * PACKET_BYTES / self.capacity, 0)
        return self.cable_latency_s + wait_s

    @cached_property
    def tiers(self) -> NDArray[Any]:
        """The name of each link's tier."""
        return np.array(self.tier_names, object)[self.tier]

    @cached_property
    def gpu_nodes(self) -> Ints:
        return np.flatnonzero(self.kinds == "gpu")

    @cached_property
    def gpu_types(self) -> list[Gpu]:
        given = self.attributes["gpu"][self.gpu_nodes].tolist()
        return list(dict.fromkeys(dict(zip(map(id, given), given)).values()))

    @cached_property
    def gpu_type(self) -> Ints:
        """Each GPU's place in `gpu_types`."""
        if len(self.gpu_types) == 1:
            return np.zeros_like(self.gpu_nodes)
        return np.array(list(map(self.gpu_types.index, self.attributes["gpu"][self.gpu_nodes])))

    @cached_property
    def component(self) -> Ints:
        """The least of the nodes that each node reaches through GPUs and switches alone."""
        near = np.isin(self.kinds, ("gpu", "switch"))
        links = near[self.source] & near[self.target] & (self.source < self.target)
        return components(len(near), self.source[links], self.target[links])

    @cached_property
    def domain(self) -> Ints:
        """Each GPU's scale-up domain, as the first GPU node that it reaches without a NIC."""
        first, component = np.empty_like(self.component), self.component[self.gpu_nodes]
        first[component[::-1]] = self.gpu_nodes[::-1]
        return first[component]

    @cached_property
    def coords(self) -> Ints:
        """Each GPU's place on a torus. There are no columns if there is no torus."""
        if "coords" not in self.attributes:
            return np.zeros((len(self.gpu_nodes), 0), np.int64)
        return np.array([at or () for at in self.attributes["coords"][self.gpu_nodes]], np.int64)

    @cached_property
    def site(self) -> Ints:
        """Each GPU's site."""
        return self.attribute("site", 0)[self.gpu_nodes].astype(np.int64)

    @cached_property
    def forwards(self) -> Mask:
        """Whether each node is a GPU that passes traffic on."""
        return self.attribute("forwards", False).astype(bool)

    @cached_property
    def flow_limit(self) -> float:
        """The most that one flow gets between sites, in bytes/s."""
        return float(self.attribute("flow_limit", np.inf).min())

    @cached_property
    def exit_rate(self) -> float:
        """The most that all flows together can take out of any one site, in bytes/s."""
        site = np.unique(self.attribute("site", 0).astype(np.int64), return_inverse=True)[1]
        leaves = site[self.source] != site[self.target]
        rates = np.bincount(site[self.source[leaves]], self.capacity[leaves])
        return float(rates.max(initial=0)) or np.inf

    @cached_property
    def cable_count(self) -> Floats:
        """The parallel cables for which each link stands: one, unless it is wider than any NIC."""
        kinds, rates = self.kinds, np.minimum(self.bandwidth, 1e30)
        access = (kinds == ("nic" if "nic" in kinds else "gpu"))[self.source]
        cable = rates[access & (kinds != "gpu")[self.target]].max(initial=0) or np.inf
        return np.asarray(np.maximum(rates / cable, 1.0))

    @cached_property
    def gpu_class(self) -> Ints:
        """Each GPU's class: a number that it shares with GPUs of the same type and link rates."""
        classes = self.gpu_type
        if self.coords.size:  # only the links limit a collective, so a chip on an edge is no other
            return classes
        out = self._totals(np.minimum(self.capacity, 1e30) * ~self._leads_to("host"))
        for rates in (out, self._totals(out[self.target] * self._leads_to("nic"))):
            distinct, places = np.unique(rates[self.gpu_nodes], return_inverse=True)
            classes = classes * len(distinct) + places
        return np.unique(classes, return_inverse=True)[1]

    @cached_property
    def is_irregular(self) -> Mask:
        """Whether each GPU's domain is other than one switch, an even full mesh or a torus."""
        nodes, to_gpu, to_switch = self.gpu_nodes, self._leads_to("gpu"), self._leads_to("switch")
        peers, switches = self._totals(to_gpu), self._totals(to_switch)
        tiered = self._totals(to_switch & (switches > 0)[self.target])
        regular = ((peers == 0) & (switches <= 1) & (tiered == 0))[nodes]
        if not regular.all():
            rates = np.minimum(self.capacity, 1e30) * to_gpu
            mean = self._totals(rates) / np.maximum(peers, 1)
            uneven = self._totals(to_gpu & ~np.isclose(rates, mean[self.source]))
            is_full = peers[nodes] == np.bincount(self.domain)[self.domain] - 1
            regular |= is_full & (switches + uneven == 0)[nodes]
        return np.isin(self.domain, self.domain[~regular]) & (self.coords.size == 0)

    def attribute(self, name: str, default: Any) -> NDArray[Any]:
        """Return each node's value of an attribute, or the default where it has none."""
        if (values := self.attributes.get(name)) is None:
            return np.full(len(self.names), default)
        return np.where(np.equal(values, np.array(None)), default, values)

    def in_tiers(self, *names: str) -> Mask:
        """Mark the links of these tiers."""
        return np.array([name in names for name in self.tier_names], bool)[self.tier]

    def among(self, kept: Mask) -> "Network":
        """Return the network of the marked nodes alone."""
        links, number = kept[self.source] & kept[self.target], kept.cumsum() - 1
        tiers, tier = in_order(self.tier[links])
        return replace(
            self,
            names=[self.names[node] for node in np.flatnonzero(kept).tolist()],
            kinds=self.kinds[kept],
            attributes={name: values[kept] for name, values in self.attributes.items()},
            source=number[self.source[links]],
            target=number[self.target[links]],
            back=(links.cumsum() - 1)[self.back[links]],
            bandwidth=self.bandwidth[links],
            efficiency=self.efficiency[links],
            cable_latency_s=self.cable_latency_s[links],
            tier=tier,
            tier_names=tuple(self.tier_names[each] for each in tiers),
        )

    def links_from(self, nodes: Ints) -> tuple[Ints, Ints]:
        """Return the links out of these nodes, after the place of each one's node among them."""
        first = self.first_link[nodes]
        counts = self.first_link[nodes + 1] - first
        place = np.arange(len(nodes)).repeat(counts)
        return place, (first - counts.cumsum() + counts)[place] + np.arange(len(place))

    def link_between(self, a: Ints, b: Ints) -> Ints:
        """Return the link from each of `a` to its `b`, or -1."""
        links = self.links_from(np.flatnonzero(np.bincount(a)))[1]
        ends, sought = (
            self.source[links] * len(self.names) + self.target[links],
            a * len(self.names) + b,
        )
        order = np.argsort(ends, kind="stable")
        place = np.append(order, -1)[ends[order].searchsorted(sought)]
        return np.where(np.append(ends, -1)[place] == sought, np.append(links, -1)[place], -1)

    def neighbours(self, node: int, *kinds: str) -> list[int]:
        """Return the nodes of these kinds to which a node is linked."""
        return [other for other in self.out[node] if self.kinds.item(other) in kinds]

    def link_name(self, link: int) -> str:
        return f"{self.names[self.source[link]]} → {self.names[self.target[link]]}"

    def cables(self, pairs: Iterable[tuple[int, int]]) -> list[int]:
        """The links, both ways, between each pair of nodes."""
        return [link for a, b in pairs for link in (self.out[a][b], self.out[b][a])]

    def _leads_to(self, kind: str) -> Mask:
        return np.asarray(self.kinds == kind)[self.target]

    def _totals(self, values: NDArray[Any]) -> Floats:
        """Sum a value over each node's links."""
        return np.bincount(self.source, values, len(self.names)).astype(float, copy=False)


class _Neighbours(dict[int, dict[int, int]]):
    """Lists a node's links when they are first asked for, as few nodes' ever are."""

    def __init__(self, first_link: Ints, target: Ints) -> None:
        self._first_link, self._target = first_link, target

    def __missing__(self, node: int) -> dict[int, int]:
        first, end = self._first_link[node : node + 2].tolist()
        return self.setdefault(node, dict(zip(self._target[first:end].tolist(), range(first, end))))


def components(count: int, a: Ints, b: Ints) -> Ints:
    """Return the least node of each node's connected part, given the ends of the links."""
    least = np.arange(count)
    while len(a):
        np.minimum.at(least, np.maximum(a, b), np.minimum(a, b))
        while ((further := least[least]) != least).any():
            least = further
        apart = least[a] != least[b]
        a, b = least[a[apart]], least[b[apart]]
    return least


def in_order(numbers: Ints) -> tuple[Ints, Ints]:
    """Return the distinct small numbers as they first appear, and the place of each among them."""
    first = np.full(numbers.max(initial=-1) + 1, len(numbers))
    np.minimum.at(first, numbers, np.arange(len(numbers)))
    distinct = numbers[np.sort(first[first < len(numbers)])]
    first[distinct] = np.arange(len(distinct))
    return distinct, first[numbers]
