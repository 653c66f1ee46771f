"""Fit the constants of an RL step to the published runs, and leave each model out.

    python benchmarks/fit_rl.py

Errors are taken as linear in the constants' logarithms, so copy the fit into the source and run it
again if it moves far. Each model's runs are then replayed under the fit that left it out, and go
into simulator/outcome/trust/left_out_rl.csv, from which post-training's ranges are made.
"""

from collections import Counter
from collections.abc import Sequence
from statistics import mean, median

import numpy as np
from fit_kernels import measured_run

from schedules.generation import lengths
from schedules.post_training import host_work
from simulator.outcome.trust.measured_runs import MeasuredRun, write_measured_runs
from simulator.outcome.trust.spread import published_spread
from simulator.scenario.resolve.post_training import _with_prompts
from simulator.simulation.jobs import simulate
from simulator.studies.accuracy.run_tables import RL_RUNS, Run, read_runs
from topologies.network import Floats

# Each constant's module and name, what was assumed before the fit, and its logarithm's spread.
FITTED = (
    (lengths, "TAIL_SIGMA", 0.8, 0.25),
    (host_work, "BATCH_TOKEN_S", 10e-6, 0.7),
    (host_work, "SWAP_BYTES_PER_S", 2e9, 0.7),
)
PHASES = ("generation", "log_probs", "reference", "update", "sync")
PHASE_WEIGHT = 0.25  # of a measured phase, against a step
SCATTER = 0.15  # of runs around any fit; larger errors count by their size, not their square
MODEL_WEIGHT = 4  # in independent runs, as the runs of one model share most of their error
HOPELESS = 0.5  # a run that is further off lacks a mechanism, and must not bend a constant
PROBE_STEP = 0.2  # of a logarithm, to take slopes


def replayed(runs: Sequence[Run], point: Floats) -> tuple[list[MeasuredRun], Floats]:
    """The runs under these logarithms of the constants, with the errors of their steps and phases.

    An error is NaN where nothing was measured.
    """
    for (module, name, _, _), value in zip(FITTED, np.exp(point).tolist()):
        setattr(module, name, value)
    _with_prompts.cache_clear()
    found, ratios = [], []
    for run in runs:
        outcome = simulate(run.setup())
        found.append(measured_run(run, outcome))
        phases = [outcome.phases_s.get(p, 0) / (getattr(run.measured, p) or np.nan) for p in PHASES]
        ratios.append([found[-1].predicted_s / found[-1].measured_s, *phases])
    return found, np.log(ratios)


def best(near: Floats, errors: Floats, slopes: Floats, shares: Floats) -> Floats:
    """The logarithms of the constants that suit runs of these weights."""
    believed, spread = np.array([each[2:] for each in FITTED]).T
    shares = np.outer(shares, [1] + [PHASE_WEIGHT] * len(PHASES))
    used = np.abs(errors) < HOPELESS
    used[:, 0] &= ~(np.abs(errors[:, 1]) >= HOPELESS)  # nor must a step with such a generation
    shares, errors, slopes, move = shares[used], errors[used], slopes[used], 0 * near
    for _ in range(50):
        weights = shares / SCATTER**2 / np.hypot(1, (errors + slopes @ move) / SCATTER)
        normal = slopes.T * weights @ slopes + np.diag(spread**-2)
        pull = (near - np.log(believed)) / spread**2
        move = -np.linalg.solve(normal, slopes.T * weights @ errors + pull)
    return np.asarray(near + move)


def main() -> None:
    """Prints the fit, and the errors by family and by model."""
    runs = read_runs(RL_RUNS)
    models = {run.id: run.keys["model.preset"] for run in runs}
    near = np.log([getattr(module, name) for module, name, _, _ in FITTED])
    fitted, errors = replayed(runs, near)
    probes = [replayed(runs, each)[1] for each in near + PROBE_STEP * np.eye(len(near))]
    slopes = np.stack([(each - errors) / PROBE_STEP for each in probes], axis=-1)
    names = [name for _, name, _, _ in FITTED]
    print("| left out |", " | ".join(names), "|\n|---|--:|--:|--:|")
    left_out: dict[str, MeasuredRun] = {}
    counts = Counter(models.values())
    for model in ["none", *counts]:
        shares = [(each != model) * MODEL_WEIGHT / counts[each] for each in models.values()]
        point = best(near, errors, slopes, np.array(shares))
        print(f"| {model} |", " | ".join(f"{value:.3g}" for value in np.exp(point)), "|")
        if own := [run for run in runs if models[run.id] == model]:
            left_out |= {each.id: each for each in replayed(own, point)[0]}
    write_measured_runs([left_out[run.id] for run in runs], post_training=True)
    _print_errors(fitted, left_out, models)


def _print_errors(
    fitted: Sequence[MeasuredRun], left_out: dict[str, MeasuredRun], models: dict[str, str]
) -> None:
    def error(run: MeasuredRun) -> float:
        return run.predicted_s / run.measured_s - 1

    def is_held(run: MeasuredRun) -> bool:
        others = [each for each in left_out.values() if models[each.id] != models[run.id]]
        figures = run.traits, run.traffic_share, run.predicted_s, others, run.host_share
        low, high = published_spread(*figures).factors
        return low <= run.measured_s / run.predicted_s <= high

    print("\n| | runs | left out: median error | bias | in range | fitted: median error |")
    print("|---|--:|--:|--:|--:|--:|")
    for name in [*dict.fromkeys([*(run.family for run in fitted), *models.values()]), "all"]:
        own = [run for run in fitted if name in (run.family, models[run.id], "all")]
        out = [left_out[run.id] for run in own]
        print(
            f"| `{name}` | {len(own)} | {median(abs(error(run)) for run in out):.0%}"
            f" | {median(map(error, out)):+.0%} | {mean(map(is_held, out)):.0%}"
            f" | {median(abs(error(run)) for run in own):.0%} |"
        )


if __name__ == "__main__":
    main()
