"""The rule of thumb: the least model parallelism that fits, with EP and TP within the node."""

import time
from collections.abc import Iterator
from itertools import islice, product
from math import inf, log2

from schedules.job import Job
from simulator.scenario.read.source import Overrides
from simulator.studies.changes.applying import given
from simulator.studies.plan import choices
from simulator.studies.plan.branches import Branch
from simulator.studies.plan.search import Found, Limits, Search, try_layout
from simulator.studies.plan.space import Space, degrees_of
from simulator.studies.plan.switches import usual_switches
from simulator.studies.workers import attempt

_MOST_TRIES, _MOST_BOUNDED = 8, 400
_ALWAYS_BOUNDED = 40  # layouts, however late it is
_MICRO_TOKENS = 4096  # on a rank, which keep its GEMMs busy
_LONG_TOKENS = 8192  # of a sequence on a rank, beyond which context parallelism comes first
# The ZeRO stage and the recomputation, each with its place on the scale of `reluctance`.
_RESORTS = ((1, "none", 0), (3, "none", 7), (1, "full", 9), (3, "full", 11))


def rule_of_thumb(search: Search, deadline_s: float = inf) -> Found | None:
    """The first of the rule's layouts that fits. Keys that the scenario sets hold here too.

    The first few are tried however late it is, so that even a short budget has an answer.
    """
    limits = Limits(inf, search.tree.space.limit_bytes)
    for leaf in islice(_layouts(search, deadline_s), _MOST_TRIES):
        before = len(search.found)
        search.learn(leaf, attempt(try_layout, search.trial(leaf, limits, deadline_s, False)))
        if len(search.found) > before and search.admits(search.found[-1]):
            return search.found[-1]
    return None


def reluctance(space: Space, mesh: Overrides) -> float:
    """How late an engineer would come to these degrees; doubling a cheap axis counts about 1.

    The weights are assumed. They order the search, and never rule a layout out.
    """
    tp, cp, pp, ep, pool = degrees_of(mesh)
    batch, micro = space.scenario.batch, mesh["batch.micro"]
    length, domain = batch.seq_len or 1, space.domain_gpus
    microbatches = space.sequences * tp * cp * pp / (space.trainer_gpus(mesh) * micro)
    needed_cp = max(1, length // _LONG_TOKENS)
    # Experts hold most of the weights, so tp saves little there, and makes their GEMMs small.
    score = (3 if space.experts else 1) * log2(tp) + 10 * (tp > domain)
    score += 1.5 * log2(pp) + 6 * (pp - 1) / microbatches
    score += 0.5 * log2(cp) + 3 * max(0, log2(cp / needed_cp))
    score += 2 * abs(log2(ep / min(space.experts or 1, max(8, domain))))
    score += abs(log2(micro / max(1, _MICRO_TOKENS * cp // length))) * space.has_shape
    # GPUs are shared, unless generation may run ahead. Then the generator gets half of them.
    usual = 0.5 if given(space.scenario, "post_training.staleness") else 0
    score += 8 * abs(pool / len(space.plain.gpus) - usual)
    return float(score)


def _layouts(search: Search, deadline_s: float) -> Iterator[Branch]:
    """Yield the layouts that the bounds leave a chance of fitting, in the order of trial."""
    space, tree = search.tree.space, search.tree
    resorts = [each for each in _RESORTS if each[0] == 3 or space.offers("parallel.zero", 1)]
    meshes = [(reluctance(space, mesh), mesh) for mesh in choices.meshes(space)]
    ordered = sorted(product(meshes, resorts), key=lambda each: each[0][0] + each[1][2])
    jobs = (
        (mesh, job, zero, recompute)
        for (_, mesh), (zero, recompute, _) in ordered
        if (job := space.job(mesh | {"parallel.zero": 0}))
    )
    seen: list[Overrides] = []
    for number, (mesh, job, zero, recompute) in enumerate(islice(jobs, _MOST_BOUNDED)):
        if number >= _ALWAYS_BOUNDED and time.monotonic() > deadline_s:
            return
        usual = _usual_overrides(space, mesh | tree.generators.usual(mesh), job, zero, recompute)
        leaves = map(tree.layout, usual)
        leaf = next(filter(None, leaves), None)
        if leaf and leaf.memory_bytes <= space.limit_bytes and leaf.overrides not in seen:
            seen.append(leaf.overrides)
            yield leaf


def _usual_overrides(
    space: Space, mesh: Overrides, job: Job, zero: int, recompute: str
) -> Iterator[Overrides]:
    """The layout with each schedule, the most usual first: 1F1B, interleaved in a real job."""
    pp = job.mesh.pp

    def unusual(choice: Overrides) -> tuple[bool, int]:
        name, chunks = choice["parallel.schedule"], choice["parallel.virtual_stages"]
        if name == "interleaved" and chunks == 2 and space.has_shape:
            return "training.overlap.ep" in choice, 0
        return "training.overlap.ep" in choice, 1 if name == "1f1b" else 2

    # Ties go to the last recomputation, which is that of all the layers.
    recomputations = list(choices.recomputations(space, pp))[::-1]
    shardings = list(choices.shardings(space, job))
    if not shardings:
        return
    overrides = mesh | usual_switches(space, mesh | {"parallel.zero": 0}, job)
    overrides |= min(recomputations, key=lambda each: each["training.recompute"] != recompute)
    overrides |= min(shardings, key=lambda each: abs(each["parallel.zero"] - zero))
    for choice in sorted(choices.schedules(space, pp), key=unusual):
        yield overrides | choice | {"parallel.layer_split": choices.splits(space, pp)[0]}
