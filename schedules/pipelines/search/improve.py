"""Searches one placement of stages: good starts, local changes, then all orders if they are few.

All budgets count passes, and not seconds, so that the result is the same on every machine.
"""

from collections.abc import Iterable, Iterator
from itertools import product
from random import Random

from schedules.pipelines.search.bound import lower_bound_ns
from schedules.pipelines.search.exact import Exhaustive
from schedules.pipelines.search.greedy import Rule, greedy
from schedules.pipelines.search.problem import OrderProblem, PassOrders
from schedules.pipelines.search.timing import Timed, justified, timed

_MOST_RULES = 24
_MOST_CHANGES = 150  # in a row, without a gain
_EXHAUSTIVE_PASSES = 120  # the most for which every order is tried
_EXHAUSTIVE_NODES = 20_000
_EVEN_WITHIN = 0.01  # a search that is this far behind the lead gets half as much work


class OrderSearch:
    """Each `step` tries one thing, so that a caller can share a budget among several searches."""

    def __init__(self, problem: OrderProblem, starts: Iterable[PassOrders]) -> None:
        """One microbatch at a time must fit. `starts` are orders to improve on."""
        self.bound_ns = lower_bound_ns(problem)
        self.passes = problem.microbatches * len(problem.time_ns)
        self.work = 0  # how many passes have been placed
        self._problem = problem
        fitting = [orders for orders in starts if problem.fits(orders)]
        self._starts = sorted(map(self._timed, fitting or [problem.one_at_a_time()]), key=_time)
        self.best = self._starts[0]
        self._tries = self._all_tries() if fitting else self._all_tries(1)

    def step(self) -> bool:
        """Tries one thing, and returns False once there is nothing more to try."""
        if self.best.makespan_ns <= self.bound_ns or not (found := next(self._tries, None)):
            return False
        self.best = min(self.best, found, key=_time)
        return True

    def _all_tries(self, skipped_starts: int = 0) -> Iterator[Timed]:
        problem, starts = self._problem, self._starts[skipped_starts:3]
        for rule in _rules(problem)[:_MOST_RULES]:
            self.work += 2 * self.passes
            orders = greedy(problem, rule)
            for start in [*map(self._timed, [orders] if orders else []), *starts[:1]]:
                yield from self._justifying(start)
            starts = starts[1:]
        yield from self._changes()
        if self.passes <= _EXHAUSTIVE_PASSES:
            every = Exhaustive(problem, self.best.makespan_ns, self.bound_ns, _EXHAUSTIVE_NODES)
            found = self._timed(every.best) if every.best else self.best
            if every.is_complete:  # it takes no queue into account, so its time is a bound
                self.bound_ns = round(every.best_ns)
            yield found

    def _justifying(self, schedule: Timed) -> Iterator[Timed]:
        """Again and again, until that gains nothing, or too little to catch up with the best."""
        while True:
            before_ns, schedule = schedule.makespan_ns, self._justified(schedule)
            behind_ns = max(0, schedule.makespan_ns - self.best.makespan_ns)
            yield schedule
            if before_ns - schedule.makespan_ns <= behind_ns / 2:
                return

    def _changes(self) -> Iterator[Timed]:
        """Local search. It now and then accepts a loss, to leave a local optimum."""
        problem, random, current, fruitless = self._problem, Random(0), self.best, 0
        while fruitless < _MOST_CHANGES:
            changed = timed(problem, _swapped(problem, current, random))
            changed = self._justified(changed) if changed else current
            if changed.makespan_ns <= current.makespan_ns or random.random() < 0.05:
                current = changed
            fruitless = 0 if current.makespan_ns < self.best.makespan_ns else fruitless + 1
            yield current

    def _timed(self, orders: PassOrders) -> Timed:
        schedule = timed(self._problem, orders)
        assert schedule, "these orders cannot deadlock"
        return schedule

    def _justified(self, schedule: Timed) -> Timed:
        self.work += 2 * self.passes
        return justified(self._problem, schedule)


def search_all(searches: list[OrderSearch], offsets_ns: list[float], budget: int) -> None:
    """Shares a budget of work among searches, whose times count from these offsets.

    The one that is nearest the lead, for the work it has had, goes next. Small pipelines are
    searched to the end, whatever the budget.
    """
    offset = dict(zip(searches, offsets_ns))
    going = list(searches)
    while going:
        lead_ns = min(each.best.makespan_ns + offset[each] for each in searches)
        is_spent = sum(each.work for each in searches) > budget
        going = [
            each
            for each in going
            if each.bound_ns + offset[each] < lead_ns
            and (not is_spent or each.passes <= _EXHAUSTIVE_PASSES)
        ]

        def turn(each: OrderSearch, lead_ns: float = lead_ns) -> float:
            behind = (each.best.makespan_ns + offset[each]) / lead_ns - 1
            return each.work * (_EVEN_WITHIN + behind)

        if going and not (chosen := min(going, key=turn)).step():
            going.remove(chosen)


def _time(schedule: Timed) -> int:
    return schedule.makespan_ns


def _rules(problem: OrderProblem) -> list[Rule]:
    """The likeliest first: those that admit about as many microbatches as there is room for."""
    sizes = [sum(problem.kept_bytes[n] for n in own if n % 3 == 0) for own in problem.passes_of]
    room = min(room / size if size else 1e9 for room, size in zip(problem.room_bytes, sizes))
    most = min(problem.microbatches, 3 * len(sizes))
    counts = sorted(range(1, most + 1), key=lambda count: abs(count - min(most, 1.5 * room)))
    combinations = product([most, *counts], (0, 0.3), ("oldest", "backward", "forward"))
    return list(dict.fromkeys(Rule(count, first, wait) for count, wait, first in combinations))


def _swapped(problem: OrderProblem, schedule: Timed, random: Random) -> PassOrders:
    """Swaps a few pairs of neighbours on the critical path, where only the rank ties them."""
    orders = [list(order) for order in schedule.orders]
    pairs = list(_critical_pairs(problem, schedule))
    for rank, position in random.sample(pairs, min(len(pairs), random.choice((1, 1, 2, 4)))):
        order = orders[rank]
        order[position - 1], order[position] = order[position], order[position - 1]
        if problem.peak_of(order) > problem.room_bytes[rank]:
            order[position - 1], order[position] = order[position], order[position - 1]
    return orders


def _critical_pairs(problem: OrderProblem, schedule: Timed) -> Iterator[tuple[int, int]]:
    """Each as its rank and the position of the later pass."""
    orders, ends_ns = schedule.orders, schedule.ends_ns
    positions: list[list[int]] = [[] for _ in problem.time_ns]
    for order in orders:
        for position, n in enumerate(order):
            positions[n].append(position)
    rank = max(range(len(orders)), key=lambda r: ends_ns[r][-1])
    position = len(orders[rank]) - 1
    while rank or position:
        n = orders[rank][position]
        start_ns = ends_ns[rank][position] - problem.time_ns[n]
        if position and ends_ns[rank][position - 1] == start_ns:
            if orders[rank][position - 1] != n:
                yield rank, position
            position -= 1
        elif n:
            need = problem.needs[n][0][0]
            rank, position = problem.rank[need], positions[need][positions[n].index(position)]
        else:
            return
