"""When nothing fits: the fewest GPUs that would."""

import time
from dataclasses import replace
from math import inf
from typing import NamedTuple

from schedules.build import counting
from schedules.job import Job
from schedules.mesh import Mesh
from simulator.errors import ScenarioError
from simulator.simulation.jobs import Progress
from simulator.studies.plan.baseline import rule_of_thumb
from simulator.studies.plan.bounds.weights import weight_bytes
from simulator.studies.plan.search import Goal, Limits, Search, likely_bytes
from simulator.studies.plan.space import Space, space_of
from simulator.studies.plan.tree import Tree

MOST_GPUS = 16_384  # or four times the cluster


class Size(NamedTuple):
    """A number of GPUs on which some layout fits."""

    gpus: int
    is_fewest: bool  # every smaller size was ruled out


def fewest_gpus(space: Space, deadline_s: float, progress: Progress) -> Size | None:
    """The smallest larger cluster on which a layout fits, or None if none is found in time."""
    if space.scenario.cluster.graph is not None:
        return None
    now = len(space.plain.gpus)
    node = getattr(space.plain.hardware.described, "gpus_per_node", space.node_gpus)
    least = max(now + 1, int(_state_bytes(space.plain.job) / max(space.limit_bytes, 1)))
    most = max(MOST_GPUS, 4 * now)
    sizes = [n for n in range(least, most + 1) if n < node or n % node == 0]
    tried: dict[int, bool | None] = {}

    def fits(gpus: int) -> bool | None:
        if gpus not in tried:
            progress(f"nothing fits; trying {gpus:,} GPUs", None)
            tried[gpus] = _fits(space, gpus, deadline_s)
        return tried[gpus]

    # Doubling first gives an answer even if the time runs out.
    doubled = [
        n for n in sizes if n.bit_count() == 1 or (n % now == 0 and (n // now).bit_count() == 1)
    ]
    if (enough := next(filter(fits, doubled), None)) is None:
        return None
    fewest = next(n for n in sizes if n == enough or fits(n))
    return Size(fewest, all(tried[n] is False for n in sizes if n < fewest))


def _state_bytes(job: Job) -> float:
    """The GPUs must hold one copy of the model's state between them."""
    alone = [replace(job, mesh=Mesh(), zero=zero) for zero in range(4)]
    return counting.parameters(job.model) * min(float(weight_bytes(x).state.min()) for x in alone)


def _fits(space: Space, gpus: int, deadline_s: float) -> bool | None:
    """Whether some layout fits on this many GPUs. None if the time ran out."""
    if time.monotonic() >= deadline_s:
        return None
    changes = {"cluster.gpus": gpus, "placement": None, "parallel.dp": None}
    try:
        tree = Tree(space_of(space.source.changed(changes), space.any_layout))
    except ScenarioError:
        return False
    search = Search(tree, dict.fromkeys(tree.roots()))
    rule_of_thumb(search, deadline_s)  # which is quick, and often settles it

    def limits(_: object) -> Limits:
        return Limits(0 if search.best_of else inf, tree.space.limit_bytes)

    search.run([Goal("", limits, deadline_s, likely_bytes)], 1, deadline_s)
    return bool(search.best_of) or (False if search.bound_s == inf else None)
