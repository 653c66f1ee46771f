"""What the links carried, by parallel axis and over time."""

from collections.abc import Iterator
from functools import cached_property

import numpy as np

from schedules.ops import AXES
from simulator.engine.inputs import NS
from simulator.engine.record import Record
from topologies.network import Floats, Ints, Network, in_order

Links = Ints | list[int] | slice
_EVERY = slice(None)


class LinkTraffic:
    """The traffic on the links that folding kept. `link_class` maps each real link to one."""

    def __init__(self, record: Record) -> None:
        self._record, self._system = record, record.system
        self.link_class = record.system.link_class
        self._flow_sets = len(record.system.flow_set_channels)

    def _onto_links(self, by_flow_set: Floats) -> Floats:
        """Turn one flow's bytes, a row for each flow set in each state, into each kept link's."""
        states = self._system.states
        total = np.zeros((len(states[0].capacity), by_flow_set.shape[1]))
        for number, (_, (flow_set, link, flows), _) in enumerate(states):
            for column, moved in enumerate(by_flow_set[number * self._flow_sets :].T):
                total[:, column] += np.bincount(link, flows * moved[flow_set], len(total))
        return total

    @cached_property
    def bytes_by_axis(self) -> Floats:
        """A row for each kept link, a column for each axis."""
        by_flow_set = np.zeros((self._flow_sets * len(self._system.states), len(AXES)))
        for flows in self._record.flows:
            key = flows.link_state * self._flow_sets + flows.flow_set
            np.add.at(by_flow_set, (key, flows.axis), flows.flow_bytes * len(flows.origins_ns))
        # The replays add up in different orders. Their sums agree once the last bits are dropped.
        fraction, exponent = np.frexp(by_flow_set)
        return self._onto_links(np.ldexp(np.rint(fraction * 2**36), exponent - 36))

    def _capacities(self, edges_ns: Floats) -> Floats:
        """The mean payload rate of each kept link between each two times, less what faults take.

        It is infinite where a link is down throughout, so that any share of it is zero.
        """
        system = self._system
        starts_ns = [period.start_ns for period in system.conditions.periods]
        rates = np.zeros((len(system.states[0].capacity), len(edges_ns) - 1))
        for state, start_ns, end_ns in zip(system.state_of, starts_ns, [*starts_ns[1:], np.inf]):
            share = np.diff(np.clip(edges_ns, start_ns, end_ns)) / np.diff(edges_ns)
            rates[:, share > 0] += np.outer(system.states[state].capacity, share[share > 0])
        return np.where(rates > 0, rates, np.inf)

    def line_rates(self, links: Links, edges_ns: Floats) -> Floats:
        """The mean line rate of these real links between each two times, less what faults take."""
        capacity, line = self._system.network.capacity[links], self._system.network.bandwidth[links]
        efficiency = np.divide(capacity, line, out=np.ones(len(line)), where=np.isfinite(line))
        return np.asarray(self._capacities(edges_ns)[self.link_class[links]] / efficiency[:, None])

    def offered_bytes(self, start_ns: float, end_ns: float, links: Links = _EVERY) -> Floats:
        """What these real links could have carried at their line rates."""
        edges_ns = np.array([start_ns, end_ns], float)
        return self.line_rates(links, edges_ns)[:, 0] * ((end_ns - start_ns) / NS)

    def utilization_of(self, links: Links) -> Floats:
        """These real links' payload over their line rates, across the whole replay."""
        carried: Floats = self.bytes_by_axis.sum(axis=1)[self.link_class[links]]
        return carried / self.offered_bytes(0, max(self._record.end_ns, 1), links)

    @cached_property
    def utilization(self) -> Floats:
        """The utilization of every real link."""
        return self.utilization_of(_EVERY)

    @cached_property
    def busiest(self) -> int | None:
        """The real link that carried the most for its capacity, if a limited one carried any."""
        capacity = self._capacities(np.array([0.0, max(self._record.end_ns, 1)]))[:, 0]
        busy = self.bytes_by_axis.sum(axis=1) / capacity
        is_busiest = busy >= busy.max(initial=0) * (1 - 1e-9)
        return int(is_busiest[self.link_class].argmax()) if busy.any() else None

    @cached_property
    def busiest_of_tiers(self) -> dict[str, int]:
        """The most used limited link of each tier in use, from the GPUs outwards."""
        return busiest_of_tiers(self._system.network, self.utilization)

    def bytes_between(self, start_ns: float, end_ns: float) -> Floats:
        """The bytes by axis, as in `bytes_by_axis`, of a part of the replay."""
        by_flow_set = np.zeros((self._flow_sets * len(self._system.states), len(AXES)))
        for key, axis, begin_ns, stop_ns, moved in self._played():
            inside_ns = np.clip(stop_ns, start_ns, end_ns) - np.clip(begin_ns, start_ns, end_ns)
            share = inside_ns / np.maximum(stop_ns - begin_ns, 1)
            np.add.at(by_flow_set, (key, axis), moved * share)
        return self._onto_links(by_flow_set)

    def _played(self) -> Iterator[tuple[Ints, Ints, Floats, Floats, Floats]]:
        """Every interval at every time that it happened: its row, axis, start, end and bytes."""
        for flow_set, state, axis, start_ns, end_ns, moved, origins_ns in self._record.flows:
            key, uses = state * self._flow_sets + flow_set, len(origins_ns)
            start, end = (np.add.outer(origins_ns, t, dtype=float) for t in (start_ns, end_ns))
            key, axis = np.tile(key, uses), np.tile(axis, uses)
            yield key, axis, start.ravel(), end.ravel(), np.tile(moved, uses)

    def rates(self, edges_ns: Floats) -> Floats:
        """The mean bytes/s of each kept link between each two of these times."""
        rows = self._flow_sets * len(self._system.states)
        # Bytes moved by a time are piecewise linear: sum the slopes and intercepts of the pieces.
        slope, intercept = np.zeros((2, rows, len(edges_ns) + 1))
        for key, _, start_ns, end_ns, moved in self._played():
            rate = moved / np.maximum(end_ns - start_ns, 1) * (end_ns > start_ns)
            for time_ns, sign in ((start_ns, 1), (end_ns, -1)):
                spot = key, np.searchsorted(edges_ns, time_ns)
                np.add.at(slope, spot, sign * rate)
                np.add.at(intercept, spot, -sign * rate * time_ns)
        moved_by = slope.cumsum(axis=1)[:, :-1] * edges_ns + intercept.cumsum(axis=1)[:, :-1]
        return self._onto_links(np.maximum(np.diff(moved_by), 0) * NS / np.diff(edges_ns))


def busiest_of_tiers(network: Network, utilization: Floats) -> dict[str, int]:
    """The most used link of each tier that carries traffic."""
    shares = np.round(utilization / (utilization.max(initial=0) or 1), 12)
    used = in_order(network.tier[utilization > 0])[0]
    return {
        network.tier_names[tier]: int(np.argmax(np.where(network.tier == tier, shares, -1)))
        for tier in used
    }
