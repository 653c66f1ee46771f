"""List scheduling: whenever a rank is free, it runs the most urgent pass that is ready."""

from heapq import heappop, heappush
from typing import NamedTuple

from schedules.pipelines.search.problem import OrderProblem, Outputs, PassOrders


class Rule(NamedTuple):
    """What is most urgent."""

    in_flight: int  # the most microbatches that have begun and are not yet back at stage 0
    priority: str  # `forward` or `backward` for that kind of pass, or `oldest` for the microbatch
    patience: float  # a rank waits for a more urgent pass up to this share of the other's time


def greedy(problem: OrderProblem, rule: Rule) -> PassOrders | None:
    """Orders that fit the memory. It is None if the rule leads to a dead end."""
    time_ns, kept, peak = problem.time_ns, problem.kept_bytes, problem.peak_bytes
    count = problem.microbatches
    ends: list[list[int]] = [[] for _ in time_ns]
    outputs = Outputs(problem, ends)
    orders: PassOrders = [[] for _ in problem.passes_of]
    free_ns, held = [0] * len(orders), [0] * len(orders)
    woken = [
        {problem.rank[n], *(problem.rank[later] for later, _ in problem.mirrored.needs[n])}
        for n in range(len(time_ns))
    ]
    forwards = [[n for n in own if n % 3 == 0] for own in problem.passes_of]
    alone = [problem.peak_of([n for n in problem.chain if n in own]) for own in problem.passes_of]
    urgency = _urgency(problem, rule)
    by_age = len(time_ns) * (rule.priority == "oldest")

    def leaves_room(rank: int, n: int) -> bool:
        """Whether the oldest microbatch that has more forwards to run here could still finish."""
        oldest = len(ends[forwards[rank][-1]])
        if len(ends[n]) == oldest:
            return True
        younger = sum(max(0, len(ends[f]) - oldest - 1) * kept[f] for f in forwards[rank])
        return younger + kept[n] + alone[rank] <= problem.room_bytes[rank]

    def choice(rank: int) -> tuple[int, int] | None:
        """When the rank's next pass would start, and which it is."""
        options = []
        for n in problem.passes_of[rank]:
            microbatch, start = len(ends[n]), free_ns[rank]
            if n:
                need, delay_ns = problem.needs[n][0]
                if len(ends[need]) <= microbatch:
                    continue
                sent = outputs.leave_ns if delay_ns else ends
                start = max(start, sent[need][microbatch] + delay_ns)
            elif microbatch == count or microbatch - len(ends[1]) >= rule.in_flight:
                continue
            has_room = held[rank] + peak[n] <= problem.room_bytes[rank]
            if has_room and (n % 3 or leaves_room(rank, n)):
                options.append((start, urgency[n] + by_age * microbatch, n))
        if not options:
            return None
        start, least, chosen = min(options)
        latest = start + rule.patience * time_ns[chosen]
        for other_start, other, n in options:
            if other_start <= latest and other < least:
                start, least, chosen = other_start, other, n
        return start, chosen

    chosen: list[tuple[int, int] | None] = [None] * len(orders)
    waiting: list[tuple[int, int]] = []
    changed = woken[0]
    while True:
        for rank in changed:
            if (new := choice(rank)) != chosen[rank]:
                chosen[rank] = new
                if new:
                    heappush(waiting, new)
        while waiting and chosen[problem.rank[waiting[0][1]]] != waiting[0]:
            heappop(waiting)
        if not waiting:
            return orders if sum(map(len, orders)) == count * len(time_ns) else None
        start, n = heappop(waiting)
        rank, changed = problem.rank[n], woken[n]
        free_ns[rank], chosen[rank] = start + time_ns[n], None
        ends[n].append(free_ns[rank])
        if n in problem.queued:
            outputs.queue(n, free_ns[rank])
        orders[rank].append(n)
        held[rank] += kept[n]


def _urgency(problem: OrderProblem, rule: Rule) -> list[int]:
    """The lowest goes first. Passes further along their chain do, and weight gradients go last."""
    passes = len(problem.time_ns)
    first = {"forward": 0, "backward": 1}.get(rule.priority)
    last = passes * (problem.microbatches + 4)
    return [
        last + n if n % 3 == 2 else (-n, n)[n % 3] + 2 * passes * (first not in (None, n % 3))
        for n in range(passes)
    ]
