"""Score each kind of kernel against steps that were profiled on an H100.

    python benchmarks/gpu_kernels.py

The runs are those of simulator/studies/accuracy/h100_runs.csv. gpu_kernels.csv has the totals of
one profiled step of each. Element-wise time is all that is neither a GEMM nor fused attention, so
eager attention counts as GEMMs and element-wise work. The count of kernels leaves out memsets.
"""

import csv
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from statistics import median

from schedules.kernels import Attention, Gemm, Kernel
from schedules.ops import Block, Compute, Instruction
from schedules.step import build_workload
from simulator.scenario.resolve.setup import Setup
from simulator.studies.accuracy.run_tables import Run, published_runs
from simulator.studies.accuracy.validation import predicted

TOTALS = Path(__file__).with_suffix(".csv")


def kernels_in(instructions: Sequence[Instruction]) -> Iterator[Kernel]:
    for instruction in instructions:
        if isinstance(instruction.op, Block):
            yield from kernels_in(instruction.op.instructions)
        elif isinstance(instruction.op, Compute):
            yield from instruction.op.kernels


def step_kernels(setup: Setup) -> Counter[Kernel]:
    """How often the first rank runs each kernel in a step."""
    program = build_workload(setup.job, setup.pipeline.orders, setup.pipeline.split).programs[0]
    end = program.step_ends[0] if program.step_ends else None
    return Counter(kernels_in(program.instructions[:end]))


def totals(setup: Setup) -> dict[str, float]:
    """Our figures for the columns of gpu_kernels.csv."""
    sums = defaultdict[str, float](float)
    for kernel, count in step_kernels(setup).items():
        column = {Gemm: "gemm_ms", Attention: "attention_ms"}.get(type(kernel), "elementwise_ms")
        sums[column] += count * setup.cost_model.kernel_s(kernel) * 1e3
        sums["kernels"] += count * kernel.launches
    return sums


def errors(run: Run, measured: dict[str, str]) -> dict[str, float | None]:
    ours, figures = totals(run.setup()), predicted((run, {}))
    pairs = {"step": (figures["step_time_s"], run.measured.step_time)}
    pairs |= {name.removesuffix("_ms"): (ours[name], float(x)) for name, x in measured.items()}
    pairs["peak"] = figures["peak_memory_bytes"], run.measured.peak_memory
    pairs["reserved"] = figures["reserved_memory_bytes"], run.measured.reserved_memory
    return {name: own / theirs - 1 if theirs else None for name, (own, theirs) in pairs.items()}


def main() -> None:
    with TOTALS.open(encoding="utf-8") as file:
        measured = {row.pop("id"): row for row in csv.DictReader(file)}
    rows = {run.id: errors(run, measured[run.id]) for run in published_runs() if run.id in measured}
    columns = list(next(iter(rows.values())))
    print(f"{'':32}" + "".join(f"{name:>12}" for name in columns))
    for name, row in rows.items():
        print(
            f"{name:32}" + "".join(" " * 12 if x is None else f"{x:+12.1%}" for x in row.values())
        )
    sizes = ([abs(x) for row in rows.values() if (x := row[name]) is not None] for name in columns)
    print(f"{'median size':32}" + "".join(f"{median(each):12.1%}" for each in sizes))


if __name__ == "__main__":
    main()
