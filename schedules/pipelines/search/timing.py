"""When an order's passes run, and how to close its gaps."""

from typing import NamedTuple

from schedules.pipelines.search.problem import PassOrders, Problem


class Timed(NamedTuple):
    """Orders, with the end of each of their passes."""

    makespan_ns: int
    orders: PassOrders
    ends_ns: list[list[int]]  # by rank, as the orders are


def timed(problem: Problem, orders: PassOrders) -> Timed | None:
    """Runs each pass as soon as it can. It is None if the orders deadlock."""
    time_ns, needs = problem.time_ns, problem.needs
    of_pass: list[list[int]] = [[] for _ in time_ns]
    of_rank: list[list[int]] = [[] for _ in orders]
    left = sum(map(len, orders))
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
                    if (ready := of_pass[need][microbatch] + delay_ns) > now:
                        now = ready
                else:
                    now += time_ns[n]
                    of_pass[n].append(now)
                    ends.append(now)
                    left -= 1
                    continue
                break
        if left == before:
            return None
    return Timed(max(ends[-1] for ends in of_rank), orders, of_rank)


def justified(problem: Problem, schedule: Timed) -> Timed:
    """Moves every pass as late as it can go, and then as early. The result is never slower.

    This is the double justification of project scheduling. Each move frees
    gaps that the passes after it can use.
    """
    late = moved_up(problem.mirrored, _reversed(problem, schedule))
    return moved_up(problem, _reversed(problem, late))


def _reversed(problem: Problem, schedule: Timed) -> Timed:
    total, time_ns = schedule.makespan_ns, problem.time_ns
    ends_ns = [
        [total - end + time_ns[n] for n, end in zip(order[::-1], ends[::-1])]
        for order, ends in zip(schedule.orders, schedule.ends_ns)
    ]
    return Timed(total, [order[::-1] for order in schedule.orders], ends_ns)


def moved_up(problem: Problem, schedule: Timed) -> Timed:
    """Moves each pass in turn to the first gap on its rank that has the time and memory for it."""
    time_ns, kept, peak = problem.time_ns, problem.kept_bytes, problem.peak_bytes
    by_start = sorted(
        (end - time_ns[n], rank, n)
        for rank, (order, ends) in enumerate(zip(schedule.orders, schedule.ends_ns))
        for n, end in zip(order, ends)
    )
    of_pass: list[list[int]] = [[] for _ in time_ns]
    orders: PassOrders = [[] for _ in schedule.orders]
    ends_ns: list[list[int]] = [[] for _ in orders]
    held = [0] * len(orders)
    for _, rank, n in by_start:
        order, ends, done, length = orders[rank], ends_ns[rank], of_pass[n], time_ns[n]
        ready = done[-1] if done else 0
        for need, delay_ns in problem.needs[n]:
            if (arrival := of_pass[need][len(done)] + delay_ns) > ready:
                ready = arrival
        place = position = len(order)
        start = ends[-1] if ends and ends[-1] > ready else ready
        level, room = held[rank], problem.room_bytes[rank]
        while position:
            position -= 1
            other = order[position]
            gap_end, level = ends[position] - time_ns[other], level - kept[other]
            if ready + length > gap_end or level + kept[n] + peak[other] > room:
                break
            gap_start = max(ready, ends[position - 1]) if position else ready
            if gap_start + length <= gap_end and level + peak[n] <= room:
                place, start = position, gap_start
        order.insert(place, n)
        ends.insert(place, start + length)
        done.append(start + length)
        held[rank] += kept[n]
    return Timed(max(ends[-1] for ends in ends_ns), orders, ends_ns)
