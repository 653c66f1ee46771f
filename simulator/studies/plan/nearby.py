"""Local search: goals that look near the best layouts so far, for a good answer within seconds."""

from collections import Counter
from collections.abc import Callable, Iterator
from math import log2

from simulator.studies.plan import switches
from simulator.studies.plan.baseline import reluctance
from simulator.studies.plan.search import Goal, Limits, Search, ranking
from simulator.studies.plan.space import MESH_KEYS, meshes
from simulator.studies.plan.tree import Branch, Depth
from simulator.studies.variants import Row

_ROOT_KEYS = (*MESH_KEYS, "batch.micro")
_STARTS = 6  # of the degrees that an engineer would try first
_MOST_STEPS = 2  # doublings and halvings, over all the degrees and the microbatch

_Root = tuple[int, ...]


def climbing(search: Search, until_s: float) -> Iterator[Goal]:
    """Tries the usual degrees, and then those near the best, for as long as the best moves."""
    space = search.tree.space
    every = sorted(meshes(space), key=lambda mesh: reluctance(space, mesh))
    roots = list(map(_root, every))

    def quickest(_: Row) -> Limits:
        return Limits(search.best_s, space.usable_bytes)

    def among(chosen: set[_Root], tries: int) -> Goal:
        return Goal("improving the best", quickest, until_s, among=_few(search, chosen, tries))

    yield among(set(roots[:_STARTS]), 1)
    for steps, tries in ((1, 1), (_MOST_STEPS, 2)):
        centre = None
        while search.best and centre != _root(search.best.settings):
            centre = _root(search.best.settings)
            yield among({root for root in roots if _steps(root, centre) <= steps}, tries)
        yield from switching(search, 1, until_s)


def switching(search: Search, few: int, until_s: float) -> Iterator[Goal]:
    """Tries the other values of the switches on the best few, until none of them gains."""
    space = search.tree.space

    def quicker(settings: Row) -> Limits:
        return Limits(search.best_of[_root(settings)[:-1]].time_s, space.usable_bytes)

    done: list[object] = []
    while fresh := [x for x in sorted(search.best_of.values(), key=ranking)[:few] if x not in done]:
        done += fresh
        others = [each for found in fresh for each in switches.alternatives(space, found.settings)]
        leaves = [Branch(each, 0, 0, Depth.LAYOUT) for each in others if search.is_new(each)]
        yield Goal("trying the switches", quicker, until_s, leaves=leaves)


def _root(settings: Row) -> _Root:
    return tuple(settings[key] for key in _ROOT_KEYS)


def _steps(a: _Root, b: _Root) -> int:
    return sum(max(x != y, round(abs(log2(x / y)))) for x, y in zip(a, b))


def _few(search: Search, roots: set[_Root], tries: int) -> Callable[[Branch], bool]:
    """Admits so many layouts of each root, with expert overlap and without, in unlike pipelines.

    It passes over those that would not fit if their bounds fell as short as a sibling's did.
    """
    counts, shortfalls = Counter[object](), dict[object, float]()
    counted = -1

    def admits(branch: Branch) -> bool:
        nonlocal counted
        if _root(branch.settings) not in roots:
            return False
        if branch.depth < Depth.PIPELINE:
            return True
        if counted != search.changes:
            counted = search.changes
            counts.clear()
            counts.update(kind for each in search.timed.values() for kind in _kinds(each)[:2])
            shortfalls.update((_kinds(each)[2], size) for each, size in search.overfull)
        root, pipeline, sharding = _kinds(branch.settings)
        short_bytes = shortfalls.get(sharding, 0) if branch.depth == Depth.LAYOUT else 0
        may_fit = branch.memory_bytes + short_bytes <= search.tree.space.usable_bytes
        return may_fit and counts[root] < tries and not counts[pipeline]

    return admits


def _kinds(settings: Row) -> tuple[object, object, object]:
    """Keys that are equal for layouts of the same root, of the same pipeline, and sharded alike."""
    root = _root(settings), settings.get("training.overlap.ep")
    pipeline = root, str(settings["parallel.schedule"]), settings["parallel.virtual_stages"]
    return root, pipeline, (pipeline, settings["parallel.zero"] > 1)
