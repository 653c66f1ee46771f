"""A pipeline as a scheduling problem: passes with times, dependencies and memory.

Pass 3s is the forward of stage s, 3s + 1 its input gradient, and 3s + 2 its weight gradient. All
microbatches are alike, so nothing is lost if each pass takes them in turn. An order therefore lists
only passes, and the n-th mention of a pass is its n-th microbatch.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

from schedules.pipelines import looped
from schedules.pipelines.actions import Action, Orders

KINDS = "FIW"
PassOrders = list[list[int]]  # for each rank


class Cost(NamedTuple):
    """The cost of one microbatch's pass. Memory counts from what the rank held before it."""

    time_ns: int
    kept_bytes: int = 0  # negative where it frees memory
    peak_bytes: int = 0
    transfer_ns: int = 0  # for its input to arrive from another rank


@dataclass(frozen=True)
class OrderProblem:
    """Each list has an item for each pass, but for `room_bytes`, which has one for each rank."""

    microbatches: int
    rank: list[int]
    time_ns: list[int]
    kept_bytes: list[int]
    peak_bytes: list[int]
    needs: list[list[tuple[int, int]]]  # the passes that come before it, each with a delay
    room_bytes: list[float]
    in_turn: bool = False  # a rank's transfers to another wait for each other, as on a stream

    @cached_property
    def queued(self) -> dict[int, tuple[tuple[int, int], int]]:
        """The passes whose output may have to queue, each with its two ranks and its delay."""
        sent = {
            need: ((self.rank[need], self.rank[n]), delay_ns)
            for n, own in enumerate(self.needs)
            for need, delay_ns in own
            if delay_ns and self.in_turn
        }
        shortest_ns = min((self.time_ns[n] for n in sent), default=0)
        slow = {ranks for ranks, delay_ns in sent.values() if delay_ns > shortest_ns}
        return {n: each for n, each in sent.items() if each[0] in slow}

    @cached_property
    def passes_of(self) -> list[list[int]]:
        """The passes that each rank runs."""
        ranks = range(len(self.room_bytes))
        return [[n for n, rank in enumerate(self.rank) if rank == r] for r in ranks]

    @cached_property
    def mirrored(self) -> "OrderProblem":
        """The same problem with time running backwards."""
        needs: list[list[tuple[int, int]]] = [[] for _ in self.rank]
        for later, own in enumerate(self.needs):
            for earlier, delay_ns in own:
                needs[earlier].append((later, delay_ns))
        return replace(
            self,
            kept_bytes=[-kept for kept in self.kept_bytes],
            peak_bytes=[peak - kept for peak, kept in zip(self.peak_bytes, self.kept_bytes)],
            needs=needs,
        )

    @cached_property
    def chain(self) -> list[int]:
        """One microbatch's passes in an order that they can run in, with each W at once."""
        forwards = range(0, len(self.rank), 3)
        return [*forwards, *(f + kind for f in reversed(forwards) for kind in (1, 2))]

    @cached_property
    def earliest_ns(self) -> list[int]:
        """When each pass of a lone microbatch can start."""
        start_ns = [0] * len(self.rank)
        for n in self.chain:
            ends = (start_ns[k] + self.time_ns[k] + delay for k, delay in self.needs[n])
            start_ns[n] = max(ends, default=0)
        return start_ns

    def peak_of(self, order: Sequence[int]) -> int:
        """The most memory that a rank's passes hold in this order."""
        held = most = 0
        for n in order:
            most = max(most, held + self.peak_bytes[n])
            held += self.kept_bytes[n]
        return most

    def fits(self, orders: PassOrders) -> bool:
        return all(self.peak_of(order) <= room for order, room in zip(orders, self.room_bytes))

    def one_at_a_time(self) -> PassOrders:
        """The order that needs the least memory."""
        once = as_passes(looped.one_at_a_time(self.rank[::3], ["IW"]))
        return [order * self.microbatches for order in once]


class Outputs:
    """When each pass's outputs leave for another rank. A slow link sends one at a time."""

    def __init__(self, problem: OrderProblem, ends_ns: list[list[int]]) -> None:
        self._queued, self._free_ns = problem.queued, Counter[tuple[int, int]]()
        self.leave_ns = [[] if n in self._queued else ends for n, ends in enumerate(ends_ns)]

    def queue(self, n: int, end_ns: int) -> None:
        """Send the output of a pass that is in `problem.queued`."""
        ranks, delay_ns = self._queued[n]
        self.leave_ns[n].append(leaves_ns := max(end_ns, self._free_ns[ranks]))
        self._free_ns[ranks] = leaves_ns + delay_ns


def problem_of(
    ranks: Sequence[int], costs: Sequence[Cost], microbatches: int, room_bytes: Sequence[float]
) -> OrderProblem:
    """`ranks` has the rank of each stage, and `costs` the F, I and W of each stage in turn."""
    last = len(costs) - 3

    def before(n: int) -> int:
        return (n - 3, n - 1 if n > last else n + 3, n - 1)[n % 3]

    return OrderProblem(
        microbatches,
        [rank for rank in ranks for _ in KINDS],
        [max(1, each.time_ns) for each in costs],
        [each.kept_bytes for each in costs],
        [max(0, each.peak_bytes, each.kept_bytes) for each in costs],
        [[(before(n), each.transfer_ns)] if n else [] for n, each in enumerate(costs)],
        list(room_bytes),
    )


def as_actions(orders: PassOrders, whole: bool = False) -> Orders:
    """The orders in the usual notation. With `whole`, each input gradient is a whole backward."""
    done: Counter[int] = Counter()
    kinds = "FB" if whole else KINDS

    def action(n: int) -> Action:
        done[n] += 1
        return Action(kinds[n % 3], n // 3, done[n] - 1)

    return [[action(n) for n in order if n % 3 < len(kinds)] for order in orders]


def as_passes(orders: Orders) -> PassOrders:
    """The inverse of `as_actions`. A whole backward becomes its two halves."""
    halves = {"F": (0,), "I": (1,), "W": (2,), "B": (1, 2)}
    return [
        [3 * a.stage + kind for item in order for a in item.actions for kind in halves[a.kind]]
        for order in orders
    ]
