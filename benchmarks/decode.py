"""Generation against measured decoding times. tests/data/README.md credits them.

It prints the errors of the shipped constants, and those of fits that each leave a model out.
`--write` puts the fit to all models into constants.toml.
"""

import csv
import sys
from functools import cache
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from schedules.generation.generator import Generator
from schedules.generation.replica import generate
from schedules.ops import Instruction, Op, Program, Workload
from simulator.cost.constants import CONSTANTS, ENTRIES, write_values
from simulator.engine.inputs import NS, Conditions, Placed
from simulator.scenario.resolve.setup import Setup, prepare
from simulator.simulation.placed import run_jobs

Row = dict[str, str]
Floats = NDArray[np.float64]
FITTED = [name for name, entry in ENTRIES.items() if entry.source == "decode fit"]
MEMORY_FRACTION = 0.9  # vLLM's default at the time
UNFITTED = "splitwise"  # its engine had no CUDA graphs, which every later one has


def rows() -> list[Row]:
    with (Path(__file__).parent.parent / "tests/data/decode.csv").open(encoding="utf-8") as file:
        return list(csv.DictReader(file))


def measured_s(row: Row) -> float:
    """The time to write one batch. A server that always has that many requests takes as long."""
    if row["total_s"]:
        return float(row["total_s"])
    later_ms = (int(row["output_tokens"]) - 1) * float(row["per_token_ms"])
    return (float(row["first_token_ms"]) + later_ms) / 1000


@cache
def generator_of(
    model: str, cluster: str, tp: int, ep: int, precision: str
) -> tuple[Setup, Generator]:
    batch = {"seq_len": 4096, "global": 8}
    setup = prepare({"model": model, "cluster": {"preset": cluster, "gpus": 8}, "batch": batch})
    return setup, Generator(setup.job, "vllm", tp, ep, precision)


def ops_of(row: Row) -> tuple[Setup, Generator, tuple[Op, ...]]:
    setup, generator = generator_of(
        row["model"], row["cluster"], int(row["tp"]), int(row["ep"] or 1), row["precision"]
    )
    budget_bytes = MEMORY_FRACTION * setup.cost_model.gpu.memory_bytes
    responses = [int(row["output_tokens"])] * int(row["batch"])
    ops = generate(generator, budget_bytes, int(row["input_tokens"]), responses).ops
    return setup, generator, ops


def predicted_s(row: Row) -> float:
    """The row's batch, replayed on one replica."""
    setup, generator, ops = ops_of(row)
    ranks, program = np.arange(generator.gpus), Program(tuple(map(Instruction, ops)))
    workload = Workload((program,), np.zeros_like(ranks), generator.groups(ranks))
    job = Placed(workload, ranks, cost_model=setup.cost_model)
    return run_jobs(setup.hardware.router(), [job], Conditions()).end_ns / NS


def shares_s(row: Row) -> list[float]:
    """The seconds that each fitted constant stands for. The time is linear in them."""
    setup, _, ops = ops_of(row)

    def time_s(values: dict[str, float]) -> float:
        return sum(map(setup.cost_model.replaced(constants=CONSTANTS.replaced(values)).op_s, ops))

    return [time_s({name: 2 * CONSTANTS.values[name]}) - time_s({}) for name in FITTED]


def fit(shipped: Floats, shares: Floats, weights: Floats) -> Floats:
    """The factors on the constants that give the least absolute error, by reweighted squares."""
    scale = np.sqrt(weights)
    for _ in range(50):
        change = np.linalg.lstsq(shares * scale[:, None], (1 - shipped) * scale, rcond=None)[0]
        scale = np.sqrt(weights / np.maximum(abs(shipped + shares @ change - 1), 0.01))
    return 1 + change


def main() -> None:
    table = rows()
    measured = np.array([measured_s(row) for row in table])
    shipped = np.array([predicted_s(row) for row in table]) / measured
    shares = np.array([shares_s(row) for row in table]) / measured[:, None]
    models, families = (np.array([row[name] for row in table]) for name in ("model", "family"))
    # Families weigh the same: the largest is mostly prefill, and a rollout is mostly decoding.
    used = np.array([(each != UNFITTED) / (families == each).sum() for each in families])
    left_out = shipped.copy()
    for model in set(models):
        own = models == model
        left_out[own] += shares[own] @ (fit(shipped, shares, used * ~own) - 1)
    engines = np.array([f"{row['family']} {row['engine']}" for row in table])
    print(f"{'':36} rows  shipped  left out    bias  worst")
    for labels in (np.full(len(table), "all"), families, models, engines):
        for label in sorted(set(labels)):
            own, errors = labels == label, left_out[labels == label] - 1
            print(
                f"{label:36} {own.sum():4} {np.median(abs(shipped[own] - 1)):8.1%}"
                f" {np.median(abs(errors)):9.1%} {np.median(errors):+7.1%}"
                f" {max(errors, key=abs):+6.0%}"
            )
    values = {n: CONSTANTS.values[n] * x for n, x in zip(FITTED, fit(shipped, shares, used))}
    for name, value in values.items():
        print(f"{name}: shipped {CONSTANTS.values[name]:.3g}, fitted {value:.3g}")
    if "--write" in sys.argv:
        write_values(values)


if __name__ == "__main__":
    main()
