"""Which branch to open next. A wrong guess costs time, and never the answer."""

from collections import defaultdict
from math import prod
from statistics import fmean

from simulator.studies.plan.space import degrees_of
from simulator.studies.plan.tree import Branch, Depth

_WORST = 1.3  # the ratio given to a branch that came to nothing
_USUAL = 1.02  # and to one of a kind not yet seen


class Hunches:
    """Branches of a kind miss their bounds by about as much, so the opened speak for the rest."""

    def __init__(self) -> None:
        self._ratios: dict[object, list[float]] = defaultdict(list)
        self._means: dict[object, float] = {}

    def learn(self, branch: Branch, time_s: float) -> None:
        """`time_s` is of the best that it held; infinite if that was over the memory."""
        for kind in _kinds(branch) if branch.time_s else ():
            self._ratios[kind].append(min(time_s / branch.time_s, _WORST))
            self._means[kind] = fmean([_USUAL, *self._ratios[kind][-30:]])

    def likely_s(self, branch: Branch) -> float:
        means, pp = self._means, branch.settings["parallel.pp"]
        if branch.depth >= Depth.LAYOUT:
            return branch.time_s * next(filter(None, map(means.get, _kinds(branch))), _USUAL)
        below = range(branch.depth, Depth.LAYOUT)
        return branch.time_s * _USUAL * prod(means.get((depth, pp), _USUAL) for depth in below)


def _kinds(branch: Branch) -> list[object]:
    """The narrowest first."""
    settings = branch.settings
    if branch.depth < Depth.LAYOUT:
        return [(branch.depth, settings["parallel.pp"])]
    sharding = branch.depth, settings["parallel.zero"], settings["parallel.shard_group"]
    return [(sharding, degrees_of(settings)), (sharding, settings["parallel.pp"] > 1)]
