"""The usual rule of thumb: TP within the node, PP until it fits, and DP for the rest."""

from collections.abc import Iterator
from math import inf

from simulator.studies.plan.search import Found, Limits, Search, Trial, try_layout
from simulator.studies.plan.tree import Branch
from simulator.studies.variants import Row
from simulator.studies.workers import attempt

_MOST_TRIES = 6


def rule_of_thumb(search: Search) -> Found | None:
    """The first of the rule's layouts that fits. Keys that the scenario sets hold here too."""
    limits = Limits(inf, search.tree.space.usable_bytes)
    for _, leaf in zip(range(_MOST_TRIES), _layouts(search, limits)):
        before = len(search.found)
        search.learn(leaf, attempt(try_layout, Trial(search.scenario(leaf.settings), limits)))
        if len(search.found) > before and search.found[-1].fits:
            return search.found[-1]
    return None


def _layouts(search: Search, limits: Limits) -> Iterator[Branch]:
    """With ZeRO-1 and 1F1B, experts within the node, and recomputation only as a last resort."""
    space = search.tree.space
    roots = list(search.tree.roots())
    for key in ("parallel.cp", "batch.micro", "parallel.tp", "parallel.ep"):
        values = {root.settings[key] for root in roots}
        within = [value for value in values if value <= space.node_gpus]
        widest = key in ("parallel.tp", "parallel.ep") and within
        chosen = max(within) if widest else min(values, default=1)
        roots = [root for root in roots if root.settings[key] == chosen]
    many = space.fixed.get("parallel.virtual_stages", 1) > 1
    usual = {
        "parallel.schedule": "interleaved" if many else "1f1b",
        "parallel.layer_split": "even",
        "parallel.zero": 1,
        "parallel.shard_group": None,
        "training.recompute_layers": None,
    }
    for recompute in space.values("training.recompute", ("none", "full")):
        wanted = usual | {"training.recompute": recompute}
        for root in sorted(roots, key=lambda root: root.settings["parallel.pp"]):
            branch: Branch | None = root
            while branch and branch.children and limits.admit(0, branch.memory_bytes):
                branch = _closest(branch.children(), wanted)
            if branch and limits.admit(0, branch.memory_bytes):
                yield branch


def _closest(branches: Iterator[Branch], wanted: Row) -> Branch | None:
    """Stops at one that matches, as each branch takes time to bound."""
    by_misses: dict[int, Branch] = {}
    for branch in branches:
        misses = sum(branch.settings.get(key, value) != value for key, value in wanted.items())
        if not misses:
            return branch
        by_misses.setdefault(misses, branch)
    return by_misses[min(by_misses)] if by_misses else None
