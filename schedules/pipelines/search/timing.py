"""When an order's passes run, and how to close its gaps."""

from bisect import bisect_left, bisect_right
from typing import NamedTuple

from schedules.pipelines.search.problem import OrderProblem, Outputs, PassOrders


class Timed(NamedTuple):
    """Orders, with the end of each of their passes."""

    makespan_ns: int
    orders: PassOrders
    ends_ns: list[list[int]]  # by rank, as the orders are


def timed(problem: OrderProblem, orders: PassOrders) -> Timed | None:
    """Runs each pass as soon as it can. It is None if the orders deadlock."""
    time_ns, needs = problem.time_ns, problem.needs
    of_pass: list[list[int]] = [[] for _ in time_ns]
    of_rank: list[list[int]] = [[] for _ in orders]
    outputs, queued = Outputs(problem, of_pass), problem.queued
    leave_ns, left = outputs.leave_ns, sum(map(len, orders))
    while left:
        before = left
        for order, ends in zip(orders, of_rank):
            now = ends[-1] if ends else 0
            for position in range(len(ends), len(order)):
                n = order[position]
                microbatch = len(of_pass[n])
                for need, delay_ns in needs[n]:  # a pass has one, but the first has none
                    if len(of_pass[need]) <= microbatch:
                        break
                    ready = (leave_ns if delay_ns else of_pass)[need][microbatch] + delay_ns
                    if ready > now:
                        now = ready
                else:
                    now += time_ns[n]
                    of_pass[n].append(now)
                    ends.append(now)
                    if n in queued:
                        outputs.queue(n, now)
                    left -= 1
                    continue
                break
        if left == before:
            return None
    return Timed(max(ends[-1] for ends in of_rank), orders, of_rank)


def justified(problem: OrderProblem, schedule: Timed) -> Timed:
    """Moves every pass as late as it can go, and then as early. The result is never slower.

    This is the double justification of project scheduling. Each move frees
    gaps that the passes after it can use.
    """
    late = moved_up(problem.mirrored, _reversed(problem, schedule))
    early = moved_up(problem, _reversed(problem, late))
    if not problem.queued:
        return early
    queuing = timed(problem, early.orders) or schedule  # those moves take no queue into account
    return min(queuing, schedule, key=lambda each: each.makespan_ns)


def _reversed(problem: OrderProblem, schedule: Timed) -> Timed:
    total, time_ns = schedule.makespan_ns, problem.time_ns
    ends_ns = [
        [total - end + time_ns[n] for n, end in zip(order[::-1], ends[::-1])]
        for order, ends in zip(schedule.orders, schedule.ends_ns)
    ]
    return Timed(total, [order[::-1] for order in schedule.orders], ends_ns)


def moved_up(problem: OrderProblem, schedule: Timed) -> Timed:
    """Moves each pass in turn to the first gap on its rank that has the time and memory for it."""
    time_ns, needs = problem.time_ns, problem.needs
    by_start = sorted(
        (end - time_ns[n], rank, n)
        for rank, (order, ends) in enumerate(zip(schedule.orders, schedule.ends_ns))
        for n, end in zip(order, ends)
    )
    of_pass: list[list[int]] = [[] for _ in time_ns]
    ranks = [_Timeline(problem, rank) for rank in range(len(schedule.orders))]
    for _, rank, n in by_start:
        done = of_pass[n]
        ready = done[-1] if done else 0
        for need, delay_ns in needs[n]:
            if (arrival := of_pass[need][len(done)] + delay_ns) > ready:
                ready = arrival
        done.append(ranks[rank].add(n, ready))
    ends_ns = [each.ends_ns for each in ranks]
    return Timed(max(ends[-1] for ends in ends_ns), [each.order for each in ranks], ends_ns)


class _Timeline:
    """One rank's passes so far, and the gaps between them that could hold another."""

    def __init__(self, problem: OrderProblem, rank: int) -> None:
        self.order: list[int] = []
        self.ends_ns: list[int] = []
        self._gaps: list[tuple[int, int]] = []  # each as its end and its start, in order
        self._problem, self._held, self._room = problem, 0, problem.room_bytes[rank]
        own = problem.passes_of[rank]
        self._shortest_ns = min(problem.time_ns[n] for n in own)
        self._may_fill = problem.microbatches * sum(problem.peak_bytes[n] for n in own) > self._room

    def add(self, n: int, ready_ns: int) -> int:
        """Runs a pass as early as it can, and returns when it ends."""
        problem, gaps, ends = self._problem, self._gaps, self.ends_ns
        length, free_ns = problem.time_ns[n], ends[-1] if ends else 0
        usable = self._usable_gap(n, ready_ns) if ready_ns < free_ns else None
        if usable is None:
            place, start = len(ends), free_ns if free_ns > ready_ns else ready_ns
            if start - free_ns >= self._shortest_ns:
                gaps.append((start, free_ns))
        else:
            gap_end, gap_start = gaps[usable]
            place, start = bisect_right(ends, gap_start), max(gap_start, ready_ns)
            parts = (start, gap_start), (gap_end, start + length)
            gaps[usable : usable + 1] = [x for x in parts if x[0] - x[1] >= self._shortest_ns]
        self.order.insert(place, n)
        ends.insert(place, start + length)
        self._held += problem.kept_bytes[n]
        return start + length

    def _usable_gap(self, n: int, ready_ns: int) -> int | None:
        """The number of the first gap that has the time and the memory for a pass."""
        problem, gaps, length = self._problem, self._gaps, self._problem.time_ns[n]
        first = bisect_left(gaps, (ready_ns + length, 0))
        while first < len(gaps) and gaps[first][0] - gaps[first][1] < length:
            first += 1
        if first == len(gaps):
            return None
        kept, peak = problem.kept_bytes, problem.peak_bytes
        if not (self._may_fill and peak[n]):
            return first
        # Every pass that it overtakes must still fit, so it goes back one pass at a time.
        order, ends, room = self.order, self.ends_ns, self._room
        usable, position, level = None, len(order), self._held
        for number in range(len(gaps) - 1, first - 1, -1):
            gap_end, gap_start = gaps[number]
            while position and ends[position - 1] > gap_end:
                position -= 1
                level -= kept[order[position]]
                if level + kept[n] + peak[order[position]] > room:
                    return usable
            if gap_end - gap_start >= length and level + peak[n] <= room:
                usable = number
        return usable
