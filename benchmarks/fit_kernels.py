"""Refit the kernel and framework constants to the published runs, and leave each family out.

    clustersim validate --out out && python benchmarks/fit_kernels.py out/validation.json [--write]

Replaying every run for every trial value would take days. So each run's time is taken as its
busiest rank's passes, scaled to match the replay, plus the replay's time outside passes. The passes
are lowered as for a replay, and timed by their longest path, with the host's lead carried along.
That only finds the constants. Each family is then replayed in full under the fit that left it out,
and the results go into simulator/outcome/trust/left_out.csv, from which the ranges are made.
"""

import json
import sys
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path

import numpy as np

from schedules.ops import Block, Program
from schedules.step import build_workload
from simulator.cost.constants import CONSTANTS, ENTRIES, ORIGINS, write_values
from simulator.cost.memory import CACHED_SHARE
from simulator.cost.model import CostModel
from simulator.engine.host import NO_SYNC
from simulator.engine.inputs import NS
from simulator.engine.longest_path import block_ends
from simulator.engine.lower import Lowering
from simulator.outcome.described import DescribedOutcome
from simulator.outcome.trust.measured_runs import MeasuredRun, write_measured_runs
from simulator.outcome.trust.traits import traffic_share, traits_of
from simulator.scenario.resolve.setup import Setup
from simulator.simulation.jobs import simulate
from simulator.studies.accuracy.run_tables import Run, published_runs
from simulator.studies.accuracy.validation import Row
from simulator.studies.plan.bounds import communication
from simulator.studies.workers import finished
from topologies.network import Floats

# By name: what was believed before any training run was looked at, and its logarithm's spread.
PRIORS = {name: (each.prior, each.spread) for name, each in ENTRIES.items() if each.prior}
# Families count alike, but for the two best documented, an unusually slow stack, and
# small families of fast-changing MoE stacks.
WEIGHTS = {
    "megatron-2022": 2.56,
    "h100-trainer": 2.56,
    "simumax-b200": 0.0,
    "nemo-moe": 0.16,
    "hybrid": 0.5,
    "amd-moe": 0.5,
}
FAMILY_WEIGHT = 16 / 0.03**2  # of a family against the priors
HOPELESS = 0.3  # a run that is further off lacks a mechanism, and must not bend a constant
OUTSIDE_PASSES = ("pp", "dp", "optimizer")
PROBE_STEP = 0.05  # of a logarithm, to take slopes; if constants move far, validate and fit again
ROBUST_ABOVE = 0.03  # larger errors count by their size, not their square


Bursts = Counter[tuple[Block, ...]]  # the blocks from one synchronisation of the host to the next


class Load:
    """The passes of a run's busiest pipeline rank, to be timed under trial constants."""

    def __init__(self, setup: Setup) -> None:
        job, gpus, self._cost_model = setup.job, np.array(setup.gpus), setup.cost_model
        workload = build_workload(job, setup.pipeline.orders, setup.pipeline.split)
        ranks = job.mesh.grid[[0, job.mesh.pp // 2, -1], 0, 0, 0]
        router, groups = setup.hardware.router(job.uses_host_memory), workload.groups
        self._shapes = cache(
            lambda role: communication.shapes_near(router, gpus, groups[role], ranks)
        )
        programs = (workload.programs[n] for n in np.unique(workload.program_of[ranks]))
        bursts = [_bursts(program, self._cost_model) for program in programs]
        self._bursts = max(bursts, key=lambda each: self._time_s(each, self._cost_model))
        gpu, framework = self._cost_model.gpu.architecture, self._cost_model.framework
        tables = "common.", f"gpu.{gpu}.", f"framework.{framework}."
        self._used = {origin for name, origin in ORIGINS.items() if name.startswith(tables)}
        self._known: dict[object, float] = {}

    def time_s(self, values: Mapping[str, float]) -> float:
        """Return the run's time, which is worked out again only if one of its constants changed."""
        key = tuple(each for each in values.items() if each[0] in self._used)
        if key not in self._known:
            trial = replace(self._cost_model, constants=CONSTANTS.replaced(values))
            self._known[key] = self._time_s(self._bursts, trial)
        return self._known[key]

    def _time_s(self, bursts: Bursts, cost_model: CostModel) -> float:
        lowering, total_ns = Lowering(cost_model), NS * cost_model.software.step_s
        transfer_ns = communication.least_ns(self._shapes, cost_model)

        @cache
        def run(block: Block, lead_ns: float) -> tuple[float, float]:
            """The block's time, and the host's lead after it."""
            lowered = lowering.of(block)
            times_ns = communication.durations_ns(lowered, transfer_ns).tolist()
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


class Fit:
    """Each run's error as a linear function of the constants' logarithms, and its best point."""

    def __init__(self, runs: Sequence[Run], rows: Sequence[Row]) -> None:
        loads = [Load(run.setup()) for run in runs]
        self._family = np.array([run.family for run in runs])
        replayed_s, measured_s = np.array(
            [(r["step_time_s"], r["measured_step_time_s"]) for r in rows]
        ).T
        other_s = np.array([sum(r["breakdown_s"][each] for each in OUTSIDE_PASSES) for r in rows])
        scale = (replayed_s - other_s) / np.array([load.time_s({}) for load in loads])

        def errors(point: Floats) -> Floats:
            times_s = scale * np.array([load.time_s(_named(point)) for load in loads]) + other_s
            return np.asarray(np.log(times_s / measured_s))

        self._near = np.log([CONSTANTS.values[name] for name in PRIORS])
        self._off = errors(self._near)
        probes = self._near + PROBE_STEP * np.eye(len(PRIORS))
        self._slopes = np.array([errors(each) - self._off for each in probes]).T / PROBE_STEP

    def best(self, left_out: str = "") -> dict[str, float]:
        """The constants that suit all families but one. Outliers are judged afresh in each fit."""
        believed, spread = np.array(list(PRIORS.values())).T
        family, slopes = self._family, self._slopes
        shares = np.array([WEIGHTS.get(f, 1) / np.count_nonzero(family == f) for f in family])
        shares *= FAMILY_WEIGHT * (family != left_out)
        move = np.log(believed) - self._near
        for number in range(100):
            off = self._off + slopes @ move
            weights = shares / np.hypot(1, off / ROBUST_ABOVE)
            if number >= 50:  # once the fit has settled on all runs
                weights *= np.abs(off) < HOPELESS
            normal = slopes.T * weights @ slopes + np.diag(spread**-2)
            pull = (self._near - np.log(believed)) / spread**2
            move = -np.linalg.solve(normal, slopes.T * weights @ self._off + pull)
        return _named(self._near + move)


def _named(point: Floats) -> dict[str, float]:
    return dict(zip(PRIORS, np.exp(point).tolist()))


def _replayed(job: tuple[Run, Mapping[str, float]]) -> MeasuredRun:
    run, values = job
    setup = run.setup()
    cost_model = replace(setup.cost_model, constants=CONSTANTS.replaced(values))
    return measured_run(run, simulate(replace(setup, cost_model=cost_model)))


def measured_run(run: Run, outcome: DescribedOutcome) -> MeasuredRun:
    """A run beside this prediction of it."""
    return MeasuredRun(
        run.id,
        run.family,
        run.group,
        traits_of(outcome.setup),
        traffic_share(outcome.mean_breakdown_s),
        outcome.step_time_s,
        run.measured.step_time or 0,
        outcome.mean_host_wait_s / outcome.step_time_s,
    )


def _cached_share(rows: Sequence[Row]) -> float:
    """The median share that would give the reserved peaks that were logged."""
    columns = "peak_memory_bytes", "reserved_memory_bytes", "measured_reserved_memory_bytes"
    logged = [[row[name] for name in columns] for row in rows if row[columns[-1]]]
    peak, ours, theirs = np.array([each for each in logged if each[1] > each[0]]).T
    return float(np.median(CACHED_SHARE * (theirs - peak) / (ours - peak)))


def main(report: Path, writes: bool) -> None:
    """Prints the refitted constants, and replays each family under a fit that left it out."""
    runs = published_runs()
    rows = json.loads(report.read_text())["runs"][: len(runs)]  # the RL runs follow
    fit = Fit(runs, rows)
    best = fit.best()
    print("| constant | prior | in the source | refitted |\n|---|--:|--:|--:|")
    for name, value in best.items():
        print(f"| {name} | {PRIORS[name][0]:.3g} | {CONSTANTS.values[name]:.3g} | {value:.3g} |")
    print(f"| CACHED_SHARE | | {CACHED_SHARE} | {_cached_share(rows):.2f} |")
    without = {name: fit.best(name) for name in dict.fromkeys(run.family for run in runs)}
    replayed = dict(finished(_replayed, [(run, without[run.family]) for run in runs], None))
    left_out = [each for _, each in sorted(replayed.items()) if isinstance(each, MeasuredRun)]
    assert len(left_out) == len(runs), "some runs could not be simulated"
    write_measured_runs(left_out)
    _write_probes(left_out, rows)
    if writes:  # only half of the way, or the host's constants swing about where its waits begin
        write_values({name: (CONSTANTS.values[name] * x) ** 0.5 for name, x in best.items()})


def _write_probes(runs: Sequence[MeasuredRun], rows: Sequence[Row]) -> None:
    """Stores today's step of each family's smallest run, with a pipeline and without.

    A test simulates these again, and so finds out when left_out.csv has gone stale.
    """
    smallest: dict[tuple[str, bool], int] = {}
    for number, run in sorted(enumerate(runs), key=lambda pair: pair[1].traits.gpus):
        smallest.setdefault((run.family, run.traits.layout[3] > 1), number)
    steps_s = {runs[n].id: float(f"{rows[n]['step_time_s']:.5g}") for n in smallest.values()}
    path = Path(__file__).parents[1] / "tests/data/left_out_probes.json"
    path.write_text(json.dumps(steps_s, indent=1, sort_keys=True) + "\n", encoding="utf-8")


if __name__ == "__main__":
    main(Path(sys.argv[1]), "--write" in sys.argv)
