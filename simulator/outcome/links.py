"""What the links carried, by parallel axis and over time."""

from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import chain

import numpy as np

from schedules.ops import AXES
from simulator.engine.inputs import NS
from simulator.engine.replay import Record
from simulator.engine.sharing import Move
from topologies.network import Floats, Ints, Network


class LinkTraffic:
    """Works on the kept links. `link_class` maps every real link to one of them."""

    def __init__(self, record: Record) -> None:
        self._record, self._system = record, record.system
        self.link_class = record.system.link_class
        self._lanes = len(record.system.lane_channels)

    @cached_property
    def _batches(self) -> list[tuple[Floats, Ints]]:
        """Tables of moves, each with the times at which it was played."""
        batches = [(self._table(self._record.moves), np.zeros(1, np.int64))]
        prices = [price for price in self._record.prices if price.moves and price.starts_ns]
        return batches + [(self._table(p.moves), np.array(p.starts_ns)) for p in prices]

    def _table(self, moves: Sequence[Move]) -> Floats:
        """Columns: lane and state as one number, axis, start, end, bytes of one flow."""
        lanes, numbers = self._lanes, {name: number for number, name in enumerate(AXES)}
        rows = (
            (state * lanes + lane, numbers[axis], start_ns, end_ns, moved)
            for lane, state, axis, start_ns, end_ns, moved in moves
        )
        return np.fromiter(chain.from_iterable(rows), float).reshape(-1, 5).T

    def _onto_links(self, by_lane: Floats) -> Floats:
        """From bytes of one flow, a row for each lane in each state, to bytes on each kept link."""
        states = self._system.states
        total = np.zeros((len(states[0].capacity), by_lane.shape[1]))
        for number, (_, (lane, link, flows)) in enumerate(states):
            for column, moved in enumerate(by_lane[number * self._lanes :].T):
                total[:, column] += np.bincount(link, flows * moved[lane], len(total))
        return total

    @cached_property
    def bytes_by_axis(self) -> Floats:
        """A row for each kept link, a column for each axis."""
        by_lane = np.zeros((self._lanes * len(self._system.states), len(AXES)))
        for (key, axis, _, _, moved), starts_ns in self._batches:
            np.add.at(by_lane, (key.astype(int), axis.astype(int)), moved * len(starts_ns))
        return self._onto_links(by_lane)

    def line_rates(self, links: Ints, edges_ns: Floats) -> Floats:
        """Of these real links: the mean between each two times, less what faults take.

        It is infinite where a link is down throughout, so that any share of it is zero.
        """
        system = self._system
        starts_ns = [period.start_ns for period in system.conditions.periods]
        rates = np.zeros((len(links), len(edges_ns) - 1))
        for state, start_ns, end_ns in zip(system.state_of, starts_ns, [*starts_ns[1:], np.inf]):
            share = np.diff(np.clip(edges_ns, start_ns, end_ns)) / np.diff(edges_ns)
            capacity = system.states[state].capacity[self.link_class[links]]
            rates[:, share > 0] += np.outer(capacity, share[share > 0])
        return np.where(rates > 0, rates / self._efficiency[links, None], np.inf)

    def offered_bytes(self, start_ns: float, end_ns: float) -> Floats:
        """What every real link could have carried at its line rate."""
        every, edges_ns = np.arange(len(self.link_class)), np.array([start_ns, end_ns], float)
        return self.line_rates(every, edges_ns)[:, 0] * ((end_ns - start_ns) / NS)

    @cached_property
    def utilization(self) -> Floats:
        """Of every real link: payload over line rate, across the whole replay."""
        carried: Floats = self.bytes_by_axis.sum(axis=1)[self.link_class]
        return carried / self.offered_bytes(0, max(self._record.end_ns, 1))

    @cached_property
    def busiest(self) -> int | None:
        """The real link that carried the most for its capacity, if a limited one carried any."""
        busy = self.utilization / self._efficiency
        return int(np.argmax(busy >= busy.max() * (1 - 1e-9))) if busy.any() else None

    @cached_property
    def _efficiency(self) -> Floats:
        """Of every real link: the share of its line rate that can be payload."""
        capacity, line = self._system.network.capacity, self._system.network.bandwidth
        shares: Floats = np.divide(capacity, line, out=np.ones(len(line)), where=np.isfinite(line))
        return shares

    @cached_property
    def busiest_of_tiers(self) -> dict[str, int]:
        """For each tier with limited links in use, the most used one. From the GPUs outwards."""
        return busiest_of_tiers(self._system.network, self.utilization)

    def bytes_between(self, start_ns: float, end_ns: float) -> Floats:
        """As `bytes_by_axis`, for part of the replay."""
        by_lane = np.zeros((self._lanes * len(self._system.states), len(AXES)))
        for key, axis, begin_ns, stop_ns, moved in self._played():
            inside_ns = np.clip(stop_ns, start_ns, end_ns) - np.clip(begin_ns, start_ns, end_ns)
            share = inside_ns / np.maximum(stop_ns - begin_ns, 1)
            np.add.at(by_lane, (key.astype(int), axis.astype(int)), moved * share)
        return self._onto_links(by_lane)

    def _played(self) -> Iterator[Floats]:
        """Each table of moves, repeated for every time at which it was played."""
        for table, starts_ns in self._batches:
            played = np.tile(table, len(starts_ns))
            played[2:4] += np.repeat(starts_ns, table.shape[1])
            yield played

    def rates(self, edges_ns: Floats) -> Floats:
        """The mean bytes/s of each kept link between each two of these times."""
        rows = self._lanes * len(self._system.states)
        # Bytes moved by a time are piecewise linear: sum the slopes and intercepts of the pieces.
        slope, intercept = np.zeros((2, rows, len(edges_ns) + 1))
        for key, _, start_ns, end_ns, moved in self._played():
            rate = moved / np.maximum(end_ns - start_ns, 1) * (end_ns > start_ns)
            for time_ns, sign in ((start_ns, 1), (end_ns, -1)):
                spot = key.astype(int), np.searchsorted(edges_ns, time_ns)
                np.add.at(slope, spot, sign * rate)
                np.add.at(intercept, spot, -sign * rate * time_ns)
        moved_by = slope.cumsum(axis=1)[:, :-1] * edges_ns + intercept.cumsum(axis=1)[:, :-1]
        return self._onto_links(np.maximum(np.diff(moved_by), 0) * NS / np.diff(edges_ns))


def busiest_of_tiers(network: Network, utilization: Floats) -> dict[str, int]:
    tiers = np.array(network.tiers)
    shares = np.round(utilization / (utilization.max(initial=0) or 1), 12)
    used = dict.fromkeys(tiers[utilization > 0].tolist())
    return {tier: int(np.argmax(np.where(tiers == tier, shares, -1))) for tier in used}
