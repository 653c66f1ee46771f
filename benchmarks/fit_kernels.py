"""Refit the kernel and framework constants to the published runs, and leave each family out.

    clustersim validate --out out && python benchmarks/fit_kernels.py out/validation.json

Replaying every run for every trial value would take days. So each run's time is taken as its
busiest rank's priced passes, scaled to match the replay, plus the replay's exposed traffic.
"""

import json
import sys
from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from itertools import accumulate, pairwise
from pathlib import Path
from typing import NamedTuple

import numpy as np

from schedules.build.blocks import Blocks
from schedules.build.passes import layer_passes
from schedules.layers.stack import Stack
from schedules.ops import AXES, Block
from simulator.cost.constants import CONSTANTS, ENTRIES
from simulator.scenario.resolve.setup import Setup
from simulator.studies.accuracy.run_tables import PUBLISHED, read_runs
from topologies.network import Floats

# By name: what was believed before any training run was looked at, and its logarithm's spread.
PRIORS = {name: (each.prior, each.spread) for name, each in ENTRIES.items() if each.prior}
# Families count alike, but for the best documented one, a noisy one, an unusually slow stack, and
# fast-changing MoE stacks.
WEIGHTS = {"megatron-2022": 2.56, "ultrascale": 0.0, "simumax-b200": 0.0, "nemo-moe": 0.16}
FAMILY_WEIGHT = 16 / 0.03**2  # of a family against the priors
HOPELESS = 0.3  # a run that is further off lacks a mechanism, and must not bend a constant
ROBUST_ABOVE = 0.03  # larger errors count by their size, not their square


class Load(NamedTuple):
    setup: Setup
    passes: Counter[Block]  # of the busiest pipeline rank


def load_of(setup: Setup) -> Load:
    job, pipeline, pp = setup.job, setup.pipeline, setup.job.mesh.pp
    stack, blocks = Stack(job), Blocks(hides_exchanges=False)
    spans = [range(a, b) for a, b in pairwise(accumulate(pipeline.split, initial=0))]
    loads = []
    for rank in {0, pp // 2, pp - 1}:
        actions = Counter((a.stage, a.kind) for step in pipeline.orders[rank] for a in step.actions)
        passes: Counter[Block] = Counter()
        for (stage, kind), count in actions.items():
            layers = stack.stage(spans[stage], stage == 0, stage == len(spans) - 1)
            passes[blocks.alone(layer_passes(job, layers, kind), pp > 1 and kind != "W")[0]] += (
                count
            )
        loads.append(Load(setup, passes))
    return max(loads, key=lambda load: busy_s(load, {}))


def busy_s(load: Load, values: Mapping[str, float]) -> float:
    cost_model = replace(load.setup.cost_model, constants=CONSTANTS.replaced(values))
    return sum(count * sum(cost_model.block_s(block)) for block, count in load.passes.items())


def main(report: Path) -> None:
    rows = json.loads(report.read_text())["runs"]
    loads = [load_of(run.setup()) for run in read_runs(PUBLISHED)]
    family = np.array([row["family"] for row in rows])
    replayed_s, measured_s = np.array(
        [(r["step_time_s"], r["measured_step_time_s"]) for r in rows]
    ).T
    other_s = np.array([sum(r["breakdown_s"][each] for each in (*AXES, "optimizer")) for r in rows])
    scale = (replayed_s - other_s) / np.array([busy_s(load, {}) for load in loads])
    current = np.log([CONSTANTS.values[name] for name in PRIORS])
    believed, spread = np.array(list(PRIORS.values())).T

    def errors(point: Floats) -> Floats:
        values = dict(zip(PRIORS, np.exp(point).tolist()))
        times_s = scale * np.array([busy_s(load, values) for load in loads]) + other_s
        return np.asarray(np.log(times_s / measured_s))

    start = errors(current)
    shares = np.array([WEIGHTS.get(f, 1) / np.count_nonzero(family == f) for f in family])
    shares *= FAMILY_WEIGHT * (np.abs(start) < HOPELESS)

    def fitted(near: Floats, off: Floats, slopes: Floats, left_out: str = "") -> Floats:
        """The best point if errors, which are `off` at the point `near`, keep to their slopes."""
        move = np.zeros(len(PRIORS))
        for _ in range(50):
            weights = (
                shares * (family != left_out) / np.hypot(1, (off + slopes @ move) / ROBUST_ABOVE)
            )
            normal = slopes.T * weights @ slopes + np.diag(spread**-2)
            move = -np.linalg.solve(
                normal, slopes.T * weights @ off + (near - np.log(believed)) / spread**2
            )
        return np.asarray(near + move)

    best = current
    for _ in range(2):
        near, off = best, errors(best)
        slopes = (
            np.array([errors(near + 0.05 * step) - off for step in np.eye(len(PRIORS))]).T / 0.05
        )
        best = fitted(near, off, slopes)
    print("| constant | prior | in the source | refitted |\n|---|--:|--:|--:|")
    for name, *values in zip(PRIORS, believed, np.exp(current), np.exp(best)):
        print(f"| {name} | {' | '.join(f'{value:.3g}' for value in values)} |")
    print("\n| family | median error | refitted | fitted without it |\n|---|--:|--:|--:|")
    refitted = errors(best)
    for name in dict.fromkeys(family):
        cases = (start, refitted, errors(fitted(near, off, slopes, name)))
        medians = [f"{np.median(np.abs(np.expm1(each[family == name]))):.1%}" for each in cases]
        print(f"| {name} | {' | '.join(medians)} |")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
