"""Builds a preset's network, from whole arrays of nodes and cables at a time."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from topologies.hardware.cluster import Cable
from topologies.network import Floats, Ints, Network, in_order


class Family(NamedTuple):
    """Consecutive nodes whose names have one stem, as leaf0 and leaf1 do."""

    stem: str
    kind: str
    numbers: Ints


class Cables(NamedTuple):
    """Cables of one kind, from each node of `a` to its node of `b`."""

    a: Ints
    b: Ints
    cable: Cable
    tier: str
    times: float | Floats  # the cable's bandwidth


class Blueprint:
    """The nodes and cables of a network so far. Nodes are numbered as they are added."""

    def __init__(self) -> None:
        self.count = 0
        self.families: list[Family] = []
        self.cables: list[Cables] = []
        self.attributes: list[tuple[str, Ints, Any]] = []  # a name, some nodes, and their values
        self.by_number: dict[str, Ints] = {}  # for each stem, each number's node or -1

    def add(self, stem: str, kind: str, numbers: Ints) -> Ints:
        """Return the nodes with these numbers in their names, and add those that are new."""
        nodes = self.by_number.get(stem, numbers[:0])
        nodes = np.append(nodes, np.full(max(0, numbers.max(initial=-1) + 1 - len(nodes)), -1))
        new = in_order(numbers[nodes[numbers] < 0])[0]
        nodes[new], self.by_number[stem] = self.count + np.arange(len(new)), nodes
        self.count += len(new)
        self.families.append(Family(stem, kind, new))
        return nodes[numbers]

    def describe(self, nodes: Ints, **attributes: Any) -> None:
        """Give attributes to nodes: one value for all, or an array with a value for each."""
        self.attributes += [(name, nodes, values) for name, values in attributes.items()]

    def connect(
        self, a: ArrayLike, b: ArrayLike, cable: Cable, tier: str, times: float | Floats = 1.0
    ) -> None:
        """Lay a cable, as a link each way, between the nodes of two arrays, which broadcast."""
        here, there = np.broadcast_arrays(a, b)
        self.cables.append(Cables(here.ravel(), there.ravel(), cable, tier, times))

    def network(self) -> Network:
        laid = [each for each in self.cables if len(each.a)]
        ends = np.concatenate([np.zeros((0, 2), np.int64), *(np.column_stack(c[:2]) for c in laid)])
        order = np.argsort(ends.ravel(), kind="stable")
        cable, opposite, place = order >> 1, order ^ 1, np.empty_like(order)
        place[order] = np.arange(len(order))
        batch = np.repeat(np.arange(len(laid)), [len(each.a) for each in laid])[cable]
        rates = [np.broadcast_to(each.cable.bandwidth * each.times, len(each.a)) for each in laid]
        tiers: dict[str, int] = {}
        tier = np.zeros(len(laid), np.int64)
        for each in in_order(batch)[0].tolist():
            tier[each] = tiers.setdefault(laid[each].tier, len(tiers))
        attributes: dict[str, NDArray[Any]] = {}
        for name, nodes, values in self.attributes:
            if name not in attributes:
                attributes[name] = np.empty(self.count, object)
            is_each = isinstance(values, np.ndarray)
            attributes[name][nodes] = values if is_each else np.fromiter([values], object)
        sizes = [len(family.numbers) for family in self.families]
        return Network(
            names=_Names(self.families),
            kinds=np.repeat([family.kind for family in self.families], sizes),
            attributes=attributes,
            source=ends.ravel()[order],
            target=ends.ravel()[opposite],
            back=place[opposite],
            bandwidth=np.concatenate([np.zeros(0), *rates])[cable],
            efficiency=np.array([each.cable.efficiency for each in laid], float)[batch],
            cable_latency_s=np.array([each.cable.latency_s for each in laid], float)[batch],
            tier=tier[batch],
            tier_names=tuple(tiers),
        )


class _Names(Sequence[str]):
    """The names of some families' nodes, each spelled only when it is asked for."""

    def __init__(self, families: list[Family]) -> None:
        self._families = families
        self._firsts = np.cumsum([0, *(len(family.numbers) for family in families)])

    def __len__(self) -> int:
        return int(self._firsts[-1])

    def __getitem__(self, node: Any) -> Any:
        place = self._firsts.searchsorted(node, side="right") - 1
        stem, _, numbers = self._families[place]
        return f"{stem}{numbers[node - self._firsts[place]]}"

    def __iter__(self) -> Iterator[str]:
        return (f"{stem}{n}" for stem, _, numbers in self._families for n in numbers.tolist())
