"""The schedules that `auto` chooses among, each with an estimate of its time."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import cache, partial
from math import inf

from schedules.pipelines.actions import Orders, Pair, placement
from schedules.pipelines.registry import SCHEDULES
from schedules.pipelines.search.bound import lower_bound_ns
from schedules.pipelines.search.improve import OrderSearch, search_all
from schedules.pipelines.search.problem import OrderProblem, PassOrders, as_actions, as_passes
from schedules.pipelines.search.timing import timed
from simulator.engine.inputs import Conditions
from simulator.scenario.resolve.setup import Setup
from simulator.simulation.auto.probe import Probe, probe_of
from simulator.simulation.auto.trials import with_schedule

_SEARCHED_CHUNKS = 4  # a rank. More are searched only if given, or if the best named has them
_UNEVEN_CHUNKS = 8  # above this, only counts that divide the layers are tried, and the largest
_BUDGET = 600_000  # passes that the search may place, over all placements
_SPLITTING_COSTS = 1.02  # if split backwards take longer than this, whole ones are searched too
_SURELY_OVER = 1.25  # times the room: a named schedule that is estimated to need more is not tried


@dataclass(frozen=True)
class Placement:
    """Which rank holds each stage, with the costs that follow."""

    name: str
    chunks: int
    probe: Probe


@dataclass(frozen=True)
class Candidate:
    """A schedule, with a time that its step cannot be much under."""

    setup: Callable[[], Setup]  # a long order is written out only if it is tried
    least_ns: float


@dataclass
class Candidates:
    """Named and searched schedules of one job. The probes serve for any memory limit."""

    setup: Setup
    conditions: Conditions
    placements: list[Placement] = field(init=False)
    _named: dict[int, list[Setup]] = field(default_factory=dict)  # by chunks

    def __post_init__(self) -> None:
        setup, pp = self.setup, self.setup.job.mesh.pp
        self.placements = []
        for chunks in _chunk_counts(setup):
            shapes = {"looped" if chunks > 1 else "straight": [*range(pp)] * chunks}
            shapes |= {"V": [*range(pp), *reversed(range(pp))]} if chunks == 2 else {}
            if split := with_schedule(setup, "looped-bfs", chunks):
                self.placements += [
                    Placement(name, chunks, probe_of(split, ranks, self.conditions))
                    for name, ranks in shapes.items()
                ]

    def named(self, chunks: int) -> list[Setup]:
        """The named schedules that the job can take with so many chunks a rank."""
        if chunks not in self._named:
            # PyTorch loads any order from a CSV, but not one with a stage on two ranks.
            loads_csv = self.setup.job.framework.pipeline_runtime == "pytorch"
            options = (
                with_schedule(self.setup, name, chunks)
                for name, entry in SCHEDULES.items()
                if chunks == entry.chunks or (entry.takes_chunks and chunks > entry.chunks)
                if entry.copies == 1 or not loads_csv
            )
            self._named[chunks] = [each for each in options if each]
        return self._named[chunks]

    @property
    def usual_chunks(self) -> list[int]:
        """The counts that are always searched."""
        counts = {*range(1, _SEARCHED_CHUNKS + 1), self.setup.pipeline.chunks}
        return [chunks for chunks in _chunk_counts(self.setup) if chunks in counts]

    def deeper(self) -> list[tuple[float, int]]:
        """Each other count of chunks, after a time that its steps cannot be much under."""
        usual = self.usual_chunks
        places = (place for place in self.placements if place.chunks not in usual)
        return sorted((self._bound_ns(place, inf), place.chunks) for place in places)

    def named_within(self, limit_bytes: float | None, chunks: int) -> Iterator[Candidate]:
        """The named schedules that may fit."""
        for setup in self.named(chunks):
            orders, job = setup.pipeline.orders, setup.job
            if not (place := self._placement_of(orders)):
                yield Candidate(partial(_same, setup), 0)
                continue
            kinds = {a.kind for order in orders for item in order for a in item.actions}
            problem, passes = self._problem(place, limit_bytes, "I" not in kinds), as_passes(orders)
            roomy = replace(problem, room_bytes=[_SURELY_OVER * x for x in problem.room_bytes])
            if job.uses_host_memory or job.data or roomy.fits(passes):
                has_pairs = any(isinstance(item, Pair) for order in orders for item in order)
                estimate = None if has_pairs else timed(problem, passes)
                yield Candidate(
                    partial(_same, setup),
                    self._step_ns(place, estimate.makespan_ns) if estimate else 0,
                )

    def searched(
        self, limit_bytes: float | None, also_chunks: int, spare_bytes: float = 0
    ) -> tuple[list[Candidate], float]:
        """The best orders of each placement that may win, and a bound for all placements."""
        counts = {*self.usual_chunks, also_chunks}
        problems = [
            (place, whole, self._problem(place, limit_bytes, whole, spare_bytes))
            for place in self.placements
            for whole in (False, True)
            if place.chunks in counts and (not whole or _splitting_costs(place.probe))
        ]
        problems = [each for each in problems if each[2].fits(each[2].one_at_a_time())]
        searches = [OrderSearch(problem, self._starts(place)) for place, _, problem in problems]
        search_all(searches, [place.probe.optimizer_ns for place, _, _ in problems], _BUDGET)
        found = []
        bounds_ns = [
            self._bound_ns(place, limit_bytes)
            for place in self.placements
            if place.chunks not in counts
        ]
        for (place, whole, problem), search in zip(problems, searches):
            setup = partial(self.with_orders, place, search.best.orders, whole)
            found.append(Candidate(cache(setup), self._step_ns(place, search.best.makespan_ns)))
            bounds_ns.append(self._step_bound_ns(place, problem, search.bound_ns))
        return found, min(bounds_ns, default=inf)

    @property
    def compute_bound_ns(self) -> float:
        """The ranks' mean compute. It holds for paired passes and for copied stages too."""
        return self.setup.job.microbatches * min(each.probe.compute_ns for each in self.placements)

    def leanest(self) -> list[Setup]:
        """One microbatch at a time, for each placement."""
        return [
            self.with_orders(place, self._problem(place, None, True).one_at_a_time(), True)
            for place in self.placements
        ]

    def with_orders(self, place: Placement, passes: PassOrders, whole: bool) -> Setup:
        """The job with these orders as its schedule."""
        orders = as_actions(passes, whole)
        setup = with_schedule(self.setup, orders, place.chunks)
        assert setup, "the placement has been replayed, and the orders can run"
        name = f"searched order ({place.name})"
        return replace(setup, pipeline=setup.pipeline._replace(name=name))

    def _problem(
        self, place: Placement, limit_bytes: float | None, whole: bool, spare_bytes: float = 0
    ) -> OrderProblem:
        problem = place.probe.problem(self.setup.job.microbatches, limit_bytes, whole)
        return replace(problem, room_bytes=[room - spare_bytes for room in problem.room_bytes])

    def _bound_ns(self, place: Placement, limit_bytes: float | None) -> float:
        """The least time of a step under a placement that is not searched."""
        problems = (self._problem(place, limit_bytes, whole) for whole in (False, True))
        return min(self._step_bound_ns(place, each, lower_bound_ns(each)) for each in problems)

    def _step_bound_ns(self, place: Placement, problem: OrderProblem, makespan_ns: float) -> float:
        if "steps" in self.setup.job.overlap and makespan_ns < inf:
            return _busiest_ns(problem)  # the next step may fill any gap
        return self._step_ns(place, makespan_ns)

    def _step_ns(self, place: Placement, makespan_ns: float) -> float:
        """Unless steps overlap, every optimizer waits for the last backward."""
        overlaps = "steps" in self.setup.job.overlap
        return makespan_ns / 2 if overlaps else makespan_ns + place.probe.optimizer_ns

    def _placement_of(self, orders: Orders) -> Placement | None:
        homes = {(stage, rank) for (stage, _), rank in placement(orders).items()}
        return next((p for p in self.placements if set(enumerate(p.probe.ranks)) == homes), None)

    def _starts(self, place: Placement) -> Iterator[PassOrders]:
        for setup in self.named(place.chunks):
            if self._placement_of(setup.pipeline.orders) is place:
                yield as_passes(setup.pipeline.orders)


def _chunk_counts(setup: Setup) -> list[int]:
    """The numbers of chunks a rank to choose among."""
    if given := setup.section.parallel.virtual_stages:
        return [given]
    job, pp = setup.job, setup.job.mesh.pp
    # The embedding and the head may each stand in for a layer.
    sizes = {job.model.layers, job.model.layers + 2 * job.model.has_shape}
    deeper = (
        chunks
        for size in sizes
        for chunks in range(1, size // pp + 1)
        if chunks <= _UNEVEN_CHUNKS or size // pp % chunks == 0
        if 3 * pp * chunks * job.microbatches <= _BUDGET
    )
    return sorted({*range(1, _SEARCHED_CHUNKS + 1), setup.pipeline.chunks, *deeper})


def _same(setup: Setup) -> Setup:
    return setup


def _splitting_costs(probe: Probe) -> bool:
    """A whole backward may hide traffic behind its weight gradient, and frees memory sooner."""
    split, whole = (probe.problem(1, None, each) for each in (False, True))
    if any(split.peak_of(order) > whole.peak_of(order) for order in split.one_at_a_time()):
        return True
    total = dict.fromkeys("FBIW", 0)
    for (_, kind), cost in probe.costs.items():
        total[kind] += cost.time_ns
    return total["I"] + total["W"] > _SPLITTING_COSTS * total["B"]


def _busiest_ns(problem: OrderProblem) -> float:
    times_ns = (sum(problem.time_ns[n] for n in own) for own in problem.passes_of)
    return problem.microbatches * max(times_ns)
