"""Refit the kernel and framework constants to the published runs, and leave each family out.

    clustersim validate --out out && python benchmarks/fit_kernels.py out/validation.json [--write]

Replaying every run for every trial value would take days. So each run's time is taken as its
busiest rank's passes, scaled to match the replay, plus the replay's time outside passes. The passes
are lowered as for a replay, and timed by their longest path, with the host's lead carried along.
"""

import json
import re
import sys
from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from functools import cache
from pathlib import Path

import numpy as np

from schedules.build.workload import build_workload
from schedules.ops import Block, Program
from simulator.cost.constants import CONSTANTS, ENTRIES, FILE
from simulator.cost.model import CostModel
from simulator.engine.host import NO_SYNC
from simulator.engine.inputs import NS
from simulator.engine.longest_path import block_ends
from simulator.engine.lower import Lowering
from simulator.scenario.resolve.setup import Setup
from simulator.studies.accuracy.run_tables import published_runs
from simulator.studies.plan.bounds import communication
from topologies.network import Floats

# By name: what was believed before any training run was looked at, and its logarithm's spread.
PRIORS = {name: (each.prior, each.spread) for name, each in ENTRIES.items() if each.prior}
# Families count alike, but for the best documented one, an unusually slow stack, and
# small families of fast-changing MoE stacks.
WEIGHTS = {
    "megatron-2022": 2.56,
    "simumax-b200": 0.0,
    "nemo-moe": 0.16,
    "hybrid": 0.5,
    "amd-moe": 0.5,
}
FAMILY_WEIGHT = 16 / 0.03**2  # of a family against the priors
HOPELESS = 0.3  # a run that is further off lacks a mechanism, and must not bend a constant
OUTSIDE_PASSES = ("pp", "dp", "optimizer")
ROUNDS = 1  # of taking slopes; if constants move far, validate and fit again
ROBUST_ABOVE = 0.03  # larger errors count by their size, not their square


Bursts = Counter[tuple[Block, ...]]  # the blocks from one synchronisation of the host to the next


class Load:
    """The passes of a run's busiest pipeline rank, to be timed under trial constants."""

    def __init__(self, setup: Setup) -> None:
        job, gpus, self._cost_model = setup.job, np.array(setup.gpus), setup.cost_model
        workload = build_workload(job, setup.pipeline.orders, setup.pipeline.split)
        ranks = job.mesh.grid[[0, job.mesh.pp // 2, -1], 0, 0, 0]
        router, groups = setup.hardware.router(job.uses_host_memory), workload.groups
        self._transfer_ns = communication.least_ns(
            cache(lambda role: communication.shapes_near(router, gpus, groups[role], ranks))
        )
        programs = (workload.programs[n] for n in np.unique(workload.program_of[ranks]))
        bursts = [_bursts(program, self._cost_model) for program in programs]
        self._bursts = max(bursts, key=lambda each: self._time_s(each, self._cost_model))
        gpu, framework = self._cost_model.gpu.architecture, self._cost_model.framework
        self._tables = "common.", f"gpu.{gpu}.", f"framework.{framework}."
        self._known: dict[object, float] = {}

    def time_s(self, values: Mapping[str, float]) -> float:
        """It is worked out again only if a constant that this run uses has changed."""
        key = tuple(each for each in values.items() if each[0].startswith(self._tables))
        if key not in self._known:
            trial = replace(self._cost_model, constants=CONSTANTS.replaced(values))
            self._known[key] = self._time_s(self._bursts, trial)
        return self._known[key]

    def _time_s(self, bursts: Bursts, cost_model: CostModel) -> float:
        lowering, total_ns = Lowering(cost_model), 0.0

        @cache
        def run(block: Block, lead_ns: float) -> tuple[float, float]:
            """The block's time, and the host's lead after it."""
            lowered = lowering.of(block)
            times_ns = communication.durations_ns(lowered, self._transfer_ns).tolist()
            ends_ns, host_ns = block_ends(lowered, times_ns, lead_ns)
            return max(ends_ns), max(ends_ns) - host_ns

        for blocks, count in bursts.items():
            lead_ns = -NS * cost_model.software.handover_s * blocks[0].follows_transfer
            for block in blocks:
                time_ns, lead_ns = run(block, lead_ns)
                total_ns += count * time_ns
        return total_ns / NS


def _bursts(program: Program, cost_model: CostModel) -> Bursts:
    sync_ns = Lowering(cost_model).of(program).sync_ns
    if sync_ns is None:  # the host plays no part
        return Counter((each.op,) for each in program.instructions if isinstance(each.op, Block))
    bursts: list[list[Block]] = []
    for instruction, sync in zip(program.instructions, sync_ns.tolist()):
        if isinstance(instruction.op, Block):
            bursts += [[]] * (sync != NO_SYNC)
            bursts[-1].append(instruction.op)
    return Counter(map(tuple, bursts))


def main(report: Path, writes: bool) -> None:
    """Prints the refitted constants and each family's error, given `validate`'s report."""
    rows = json.loads(report.read_text())["runs"]
    loads = [Load(run.setup()) for run in published_runs()]
    family = np.array([row["family"] for row in rows])
    replayed_s, measured_s = np.array(
        [(r["step_time_s"], r["measured_step_time_s"]) for r in rows]
    ).T
    other_s = np.array([sum(r["breakdown_s"][each] for each in OUTSIDE_PASSES) for r in rows])
    scale = (replayed_s - other_s) / np.array([load.time_s({}) for load in loads])
    current = np.log([CONSTANTS.values[name] for name in PRIORS])
    believed, spread = np.array(list(PRIORS.values())).T

    def errors(point: Floats) -> Floats:
        values = dict(zip(PRIORS, np.exp(point).tolist()))
        times_s = scale * np.array([load.time_s(values) for load in loads]) + other_s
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
    for _ in range(ROUNDS):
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
    if writes:
        _write(dict(zip(PRIORS, np.exp(best).tolist())))


def _write(values: Mapping[str, float]) -> None:
    """Puts the values into constants.toml, and leaves all else in it as it is."""
    lines, table = FILE.read_text(encoding="utf-8").splitlines(keepends=True), ""
    for number, line in enumerate(lines):
        table = line.strip("[]\n") if line.startswith("[") else table
        if value := values.get(f"{table}.{line.partition(' ')[0]}"):
            lines[number] = re.sub(r"value = [^,]+", f"value = {value:.3g}", line)
    FILE.write_text("".join(lines), encoding="utf-8")


if __name__ == "__main__":
    main(Path(sys.argv[1]), "--write" in sys.argv)
