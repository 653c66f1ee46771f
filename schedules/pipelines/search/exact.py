"""Branch and bound over all orders, which proves the best one for a small pipeline.

It branches as Giffler and Thompson do: on which pass a rank runs next, for the rank that
could finish one soonest. With a memory limit there is one more branch, in which that rank waits.
"""

from schedules.pipelines.search.problem import OrderProblem, PassOrders


class Exhaustive:
    """Looks for orders that take under `best_ns`, in at most `nodes` steps."""

    def __init__(self, problem: OrderProblem, best_ns: float, least_ns: float, nodes: int) -> None:
        self.best: PassOrders | None = None
        self._problem, self._nodes = problem, nodes
        self.best_ns, self._least_ns = best_ns, least_ns
        self._ends: list[list[int]] = [[] for _ in problem.time_ns]
        self._orders: PassOrders = [[] for _ in problem.passes_of]
        self._free_ns, self._held = [0] * len(self._orders), [0] * len(self._orders)
        self._seen: dict[tuple[object, ...], list[list[int]]] = {}
        self._visit(frozenset())
        self.is_complete = self._nodes > 0

    def _visit(self, put_off: frozenset[int]) -> None:
        """The passes in `put_off` may not be the next on their ranks."""
        self._nodes -= 1
        if self._nodes <= 0 or self.best_ns <= self._least_ns or self._bound_ns() >= self.best_ns:
            return
        problem = self._problem
        if all(len(ends) == problem.microbatches for ends in self._ends):
            self.best, self.best_ns = [list(order) for order in self._orders], max(self._free_ns)
            return
        ready = {
            n: at for n in problem.chain if (at := self._start_ns(n)) >= 0 and n not in put_off
        }
        if not ready or self._is_dominated(put_off):
            return
        end_ns, soonest = min((at + problem.time_ns[n], n) for n, at in ready.items())
        rank = problem.rank[soonest]
        own = sorted((at, n % 3 == 2, n) for n, at in ready.items() if problem.rank[n] == rank)
        # Running that pass first can only help, unless it takes memory that another may need.
        may_wait = problem.kept_bytes[soonest] > 0
        for start_ns, _, n in own:
            if start_ns < end_ns or may_wait:
                self._run(n, start_ns, put_off.difference(problem.passes_of[rank]))
        if may_wait:
            self._visit(put_off.union(n for _, _, n in own))

    def _run(self, n: int, start_ns: int, put_off: frozenset[int]) -> None:
        problem = self._problem
        rank = problem.rank[n]
        was_free_ns, self._free_ns[rank] = self._free_ns[rank], start_ns + problem.time_ns[n]
        self._ends[n].append(self._free_ns[rank])
        self._orders[rank].append(n)
        self._held[rank] += problem.kept_bytes[n]
        self._visit(put_off)
        self._held[rank] -= problem.kept_bytes[n]
        self._orders[rank].pop()
        self._ends[n].pop()
        self._free_ns[rank] = was_free_ns

    def _start_ns(self, n: int) -> int:
        """When the pass could run its next microbatch, or -1 if it cannot yet."""
        problem, microbatch = self._problem, len(self._ends[n])
        rank = problem.rank[n]
        is_full = self._held[rank] + problem.peak_bytes[n] > problem.room_bytes[rank]
        if is_full or microbatch == problem.microbatches:
            return -1
        start_ns = self._free_ns[rank]
        for need, delay_ns in problem.needs[n]:
            if len(self._ends[need]) <= microbatch:
                return -1
            start_ns = max(start_ns, self._ends[need][microbatch] + delay_ns)
        return start_ns

    def _is_dominated(self, put_off: frozenset[int]) -> bool:
        """Whether the same passes have been run before, with nothing ending later."""
        problem, times = self._problem, list(self._free_ns)
        for n, needs in enumerate(problem.needs):
            for need, delay_ns in needs:
                free_ns = self._free_ns[problem.rank[n]]
                unused = self._ends[need][len(self._ends[n]) :]
                times += (max(free_ns, end + delay_ns) for end in unused)
        earlier = self._seen.setdefault((put_off, *map(len, self._ends)), [])
        if any(all(map(int.__le__, each, times)) for each in earlier):
            return True
        earlier.append(times)
        return False

    def _bound_ns(self) -> int:
        """Follows each pass's next and last microbatch down the chain, and adds up ranks' work."""
        problem, ends = self._problem, self._ends
        next_end, last_end = [0] * len(ends), [0] * len(ends)
        work_left: list[list[tuple[int, int]]] = [[] for _ in self._orders]
        for n in problem.chain:
            done, time_ns = len(ends[n]), problem.time_ns[n]
            if not (left := problem.microbatches - done):
                last_end[n] = ends[n][-1]
                continue
            start_ns = last_ns = self._free_ns[problem.rank[n]]
            for need, delay_ns in problem.needs[n]:
                arrives_ns = ends[need][done] if len(ends[need]) > done else next_end[need]
                start_ns, last_ns = max(start_ns, arrives_ns + delay_ns), last_end[need] + delay_ns
            next_end[n] = start_ns + time_ns
            last_end[n] = max(start_ns + left * time_ns, last_ns + time_ns)
            work_left[problem.rank[n]].append((start_ns, left * time_ns))
        bound_ns = max(last_end)
        for own in work_left:
            now_ns = 0
            for start_ns, work_ns in sorted(own):
                now_ns = max(now_ns, start_ns) + work_ns
            bound_ns = max(bound_ns, now_ns)
        return bound_ns
