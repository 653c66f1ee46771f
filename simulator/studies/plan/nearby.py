"""Goals that look near the best layouts so far, for a good answer within seconds."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from math import log2

from simulator.scenario.read.source import Overrides
from simulator.studies.changes.local_search import Neighbour, local_search
from simulator.studies.plan.baseline import reluctance
from simulator.studies.plan.branches import Branch, Depth
from simulator.studies.plan.choices import meshes
from simulator.studies.plan.search import Found, Goal, Limits, Search, ranking
from simulator.studies.plan.space import degrees_of

_STARTS = 6  # of the degrees that an engineer would try first
_MOST_STEPS = 2  # doublings and halvings, over all the degrees and the microbatch

_Root = tuple[int, ...]


def climbing(search: Search, until_s: float) -> Iterator[Goal]:
    """Tries the usual degrees, and then those near the best, for as long as the best moves."""
    space = search.tree.space
    every = sorted(meshes(space), key=lambda mesh: reluctance(space, mesh))

    def among(chosen: Iterable[Overrides], tries: int) -> Goal:
        admits = _few(search, set(map(_root, chosen)), tries)
        return Goal("improving the best", search.to_beat, until_s, among=admits)

    def near(steps: int, found: Found) -> list[Neighbour]:
        centre = _root(found.overrides)
        return [Neighbour(mesh) for mesh in every if _steps(_root(mesh), centre) <= steps]

    yield among(every[:_STARTS], 1)
    for steps, tries in ((1, 1), (_MOST_STEPS, 2)):
        for batch in local_search(search.best_of.values, ranking, partial(near, steps)):
            yield among((each.overrides for each in batch), tries)
        yield from switching(search, 1, until_s)


def switching(search: Search, few: int, until_s: float) -> Iterator[Goal]:
    """Try the other values of the switches on the best few, until none of them gains.

    Gains mostly add up, so each layout first tries together those that the best has found.
    """
    space = search.tree.space

    def quicker(overrides: Overrides) -> Limits:
        time_s = search.best_of[degrees_of(overrides)].time_s
        return Limits(space.nearness * time_s, space.limit_bytes)

    def trying(layouts: Iterable[Overrides]) -> Iterator[Goal]:
        if leaves := [Branch(each, [(0, 0)], Depth.LAYOUT) for each in layouts]:
            yield Goal("trying the switches", quicker, until_s, leaves=leaves)

    for first in sorted(search.best_of.values(), key=ranking)[:few]:
        degrees, tried = degrees_of(first.overrides), None
        if search.best and search.best is not first:
            yield from trying(_together(search, first, [search.best]))
        while (found := search.best_of[degrees]) is not tried:
            others, known, tried = search.untried_switches(found), len(search.found), found
            yield from trying(others)
            gains = [x for x in search.found[known:] if x.overrides in others and search.admits(x)]
            gains = sorted((x for x in gains if ranking(x) < ranking(found)), key=ranking)
            yield from trying(_together(search, found, gains[::-1]))
            if search.best_of[degrees] is not search.best:
                break


def _together(search: Search, found: Found, others: list[Found]) -> list[Overrides]:
    """The layout with each switch in which the others differ from it, if that is a new one."""
    space, overrides = search.tree.space, dict(found.overrides)
    job = space.job(overrides | {"parallel.cp_style": None})
    for key, values in space.switches(job).items() if job else ():
        for value in (each.overrides.get(key) for each in others):
            if value in values and value != found.overrides.get(key):
                overrides[key] = value
    is_new = overrides != found.overrides and search.is_new(overrides)
    return [overrides] if is_new and space.allows(overrides) else []


def _root(overrides: Overrides) -> _Root:
    return *degrees_of(overrides), overrides["batch.micro"]


def _steps(a: _Root, b: _Root) -> int:
    """A move between shared GPUs, which are a 0, and a generator's own counts as one."""
    return sum(max(x != y, x and y and round(abs(log2(x / y)))) for x, y in zip(a, b))


def _few(search: Search, roots: set[_Root], tries: int) -> Callable[[Branch], bool]:
    """Admits so many layouts of each root, with expert overlap and without, in unlike pipelines.

    It passes over those that would not fit if their bounds fell as short as a sibling's did.
    """
    counts, shortfalls = Counter[object](), dict[object, float]()
    counted = -1

    def admits(branch: Branch) -> bool:
        nonlocal counted
        if _root(branch.overrides) not in roots:
            return False
        if branch.depth < Depth.PIPELINE:
            return True
        if counted != search.changes:
            counted = search.changes
            counts.clear()
            counts.update(kind for each in search.timed.values() for kind in _kinds(each)[:2])
            shortfalls.update((_kinds(each)[2], size) for each, size in search.overfull)
        root, pipeline, sharding = _kinds(branch.overrides)
        short_bytes = shortfalls.get(sharding, 0) if branch.depth == Depth.LAYOUT else 0
        may_fit = branch.memory_bytes + short_bytes <= search.tree.space.limit_bytes
        return may_fit and counts[root] < tries and not counts[pipeline]

    return admits


def _kinds(overrides: Overrides) -> tuple[object, object, object]:
    """Return keys that are equal for the same root, the same pipeline, and like sharding."""
    root = _root(overrides), overrides.get("training.overlap.ep")
    pipeline = root, str(overrides["parallel.schedule"]), overrides["parallel.virtual_stages"]
    return root, pipeline, (pipeline, overrides["parallel.zero"] > 1)
