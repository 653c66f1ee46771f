"""Fit the kernels' constants to timings of single kernels, and print their errors by kind.

    python benchmarks/fit_kernel_shapes.py TIMINGS.csv PROFILES [--write]

TIMINGS.csv has benchmarks, in the columns gpu (a name that starts with one of ours), kernel (gemm
or attention_fwd), dtype and time_us; and m, n and k for a GEMM, or batch, seq_len, heads and
head_dim for causal attention. PROFILES is a folder with training steps on an H100: runs.jsonl, and
kernels.jsonl.gz with each run's [op, input shapes, kernel, count, microseconds]. An H100 takes its
constants from those. constants.toml says where the shipped values' timings come from.
Needs scipy: `pip install -e '.[fit]'`.
"""

import csv
import gzip
import json
import sys
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from math import ceil, exp, log2, prod
from pathlib import Path
from typing import Any, NamedTuple, cast

import numpy as np
from scipy.optimize import least_squares

from schedules.kernels import Attention, Elementwise, ElementwiseKind, Gemm, Kernel
from simulator.cost.constants import CONSTANTS, ENTRIES, Common, KernelFit, Software, write_values
from simulator.cost.kernels import Device, kernel_s
from topologies.hardware.gpus import GPUS
from topologies.network import Floats

FITTED = [name for name, entry in ENTRIES.items() if entry.source == "kernel fit"]
ELEMENT_BYTES = {"float": 4, "c10::BFloat16": 2}
CAST_BYTES = 5  # an element of the activation, which the fp8 benchmarks quantize within their time
SERVING_US = 300  # shorter attention timings are mostly the serving layer around the kernel
MAIN_WEIGHT = 10  # of 16-bit GEMMs, so that the rarer kinds do not bend the constants they share
Operands = list[tuple[list[int], int]]  # each tensor's shape, and the bytes of an element


class Timing(NamedTuple):
    """Kernels that were timed together."""

    gpu: str
    kind: str
    kernels: tuple[Kernel, ...]
    time_s: float
    calls: int = 1  # each of which took that time


def benchmarked(path: Path) -> Iterator[Timing]:
    """The table's GEMMs and attention kernels, on the GPUs that have no profiles."""
    with path.open(encoding="utf-8-sig", newline="") as file:
        rows = list(csv.DictReader(file))
    for row in rows:
        gpu, dtype = row["gpu"].lower().partition("-")[0], row["dtype"]
        if gpu not in ("a100", "b200") or dtype not in ("bf16", "fp8"):
            continue
        kernels: tuple[Kernel, ...]
        if row["kernel"] == "gemm":
            m, n, k = (float(row[name]) for name in "mnk")
            casts = Elementwise("cast", CAST_BYTES * m * k * (dtype == "fp8"), 3, counted=True)
            kernels = Gemm(m, n, k, dtype), casts
        elif float(row["time_us"]) < SERVING_US:
            continue
        else:
            batch, heads, length = (float(row[name]) for name in ("batch", "heads", "seq_len"))
            width, style = int(float(row["head_dim"])), GPUS[gpu].attention
            kernels = (Attention(style, batch * heads, length, length, 0.5, width, width),)
        yield Timing(gpu, f"{row['kernel']} {dtype}", kernels, float(row["time_us"]) / 1e6)


def profiled(folder: Path) -> Iterator[Timing]:
    """The ops of the profiled steps whose work follows from their shapes."""
    lines = (folder / "runs.jsonl").read_text(encoding="utf-8").splitlines()
    runs = {run["id"]: run for run in map(json.loads, lines)}
    with gzip.open(folder / "kernels.jsonl.gz", "rt", encoding="utf-8") as file:
        profiles = list(map(json.loads, file))
    for profile in profiles:
        streamed = defaultdict(list)
        for each in _ops(profile["kernels"], runs[profile["id"]]):
            if isinstance(each.kernels[0], Elementwise):
                streamed[each.kind].append(each)
            else:
                yield each
        for kind, ops in streamed.items():  # a norm, say, is priced whole, and not op by op
            sums = np.sum(
                [np.multiply(op.calls, (*op.kernels[0][1:3], op.time_s)) for op in ops], 0
            )
            whole = Elementwise(cast(ElementwiseKind, kind), sums[0], sums[1], counted=True)
            yield Timing("h100", kind, (whole,), sums[2])


def _ops(rows: list[Any], run: Any) -> Iterator[Timing]:
    """One step's ops. An op may launch helpers beside its main kernel, which count in its time."""
    launches, times_s = Counter[Any](), defaultdict[Any, float](float)
    for op, shapes, name, count, time_us in rows:
        if "Memset" not in name:
            key = op.removeprefix("aten::"), shapes
            times_s[key] += time_us / 1e6
            is_helper = "splitKreduce" in name or "prepare_grouped" in name
            launches[key] += count * ("flash" in name if "attention" in op else not is_helper)
    for (op, shapes), time_s in times_s.items():
        operands = [(shape, ELEMENT_BYTES.get(dtype, 0)) for shape, dtype in json.loads(shapes)]
        count = launches[op, shapes]
        if count and (found := _kernel(op, operands, count, run)):
            yield Timing("h100", found[0], found[1:], time_s / count, count)


def _kernel(op: str, operands: Operands, count: int, run: Any) -> tuple[str, Kernel] | None:
    """The kind of an op, and the kernel that stands for one call of it."""
    shapes, config = [shape for shape, _ in operands], run["config"]
    if op == "mm" and len(shapes) == 2 + (operands[0][1] == 4):
        (m, k), (_, n) = shapes[:2]
        if operands[0][1] == 4:
            return "gemm fp32", Gemm(m, n, k, "fp32")
        is_odd = config["vocab_size"] in (m, n, k) and config["vocab_size"] % 8 > 0
        return "gemm misaligned" if is_odd else "gemm bf16", Gemm(m, n, k, misaligned=is_odd)
    if op == "_grouped_mm" and operands[0][1] == 2:
        (m, k), (*stacked, _, n), (experts,) = shapes
        gemm = Gemm(m, n, k, batch=experts, one_launch=True, of_experts=True)
        return "gemm grouped", gemm._replace(m=m / experts) if stacked else gemm._replace(
            k=k / experts
        )
    if op.startswith("_cudnn_attention"):
        batch, heads, length, _ = shapes[0]
        widths, backward = [shape[-1] for shape in shapes], op.endswith("backward")
        dropout = config["model_type"] == "gpt2"
        sizes = batch * heads, length, length, 0.5, max(widths), min(widths)
        return op.removeprefix("_cudnn_"), Attention("flash3", *sizes, "bf16", dropout, backward)
    passes = {"_fused_adamw_": 7, "_foreach_norm": 1, "_foreach_mul_": 2}.get(op)
    if passes and not run.get("lora") and run["scenario"]["cluster.gpus"] == 1:
        size = passes * run["parameters"] * (4 if run["weights"] == "fp32" else 2)
        return "optimizer", Elementwise("optimizer", size / count, counted=True)
    return _streamed(op, operands, run)


def _streamed(op: str, operands: Operands, run: Any) -> tuple[str, Kernel] | None:
    writes = "add add_ mul div pow neg silu silu_backward _log_softmax _log_softmax_backward_data"
    if op not in (*writes.split(), "copy_", "mean", "sum") or not operands:
        return None
    sizes = [prod(shape) * each for shape, each in operands]
    size: float = sum(sizes) + max(sizes) * (op in writes.split())
    if "softmax" not in op:  # it is launched in halves until each has 32-bit offsets
        size /= 2 ** ceil(log2(max(1, max(sizes) / 2**31)))
    shape, config = operands[0][0], run["config"]
    kind: ElementwiseKind = "activation"
    if shape[-1:] == [config["vocab_size"]]:
        kind = "loss"
    elif run["weights"] == "fp32" or config["model_type"] not in ("llama", "mistral"):
        return None  # only in these models do the shapes tell what an op belongs to
    elif len(shape) == 4:
        kind = "rotary"
    elif any(each == 4 for _, each in operands) or len({len(each) for each, _ in operands}) > 1:
        if run.get("lora"):  # its adapters are in fp32 too
            return None
        kind = "norm"
    return (kind, Elementwise(kind, size, counted=True)) if size else None


def times_s(timings: Sequence[Timing], values: Mapping[str, float]) -> Floats:
    """Our time for each timing under these constants, at the full clock."""
    constants, devices = CONSTANTS.replaced(values), {}
    for name in {each.gpu for each in timings}:
        fit = constants.table(KernelFit, f"gpu.{GPUS[name].architecture}")
        devices[name] = Device(GPUS[name], fit, Software(), constants.table(Common, "common"))
    return np.array([sum(kernel_s(k, devices[t.gpu]) for k in t.kernels) for t in timings])


def fit(timings: Sequence[Timing]) -> dict[str, float]:
    """Robust least squares on log times. Within a kind of kernel, longer ones count more."""
    measured_s = np.array([each.time_s for each in timings])
    weights = np.sqrt(measured_s * [each.calls for each in timings])
    for (_, kind), chosen in _by_kind(timings).items():
        weights[chosen] *= (MAIN_WEIGHT if kind == "gemm bf16" else 1) / weights[chosen].sum()

    def values(logs: Floats) -> dict[str, float]:
        return {name: CONSTANTS.values[name] * exp(x) for name, x in zip(FITTED, logs)}

    def residuals(logs: Floats) -> Floats:
        off = np.log(times_s(timings, values(logs)) / measured_s)
        robust = np.sqrt(weights) * off / (1 + (off / 0.1) ** 2) ** 0.25
        return np.concatenate([robust, 0.003 * logs])  # which holds what the timings leave open

    return values(least_squares(residuals, np.zeros(len(FITTED)), ftol=1e-5).x)


def _by_kind(timings: Sequence[Timing]) -> dict[tuple[str, str], list[int]]:
    numbers = defaultdict(list)
    for number, each in enumerate(timings):
        numbers[each.gpu, each.kind].append(number)
    return dict(sorted(numbers.items()))


def main(table: Path, profiles: Path, writes: bool) -> None:
    """Prints the fitted constants, and the errors that they leave."""
    timings = [*benchmarked(table), *profiled(profiles)]
    values = fit(timings)
    for name, value in values.items():
        print(f"{name} = {value:.3g}")
    ours_s, counts = times_s(timings, values), np.array([each.calls for each in timings])
    measured_s = np.array([each.time_s for each in timings])
    print("\n| GPU | kernel | shapes | median error | error of the total |\n|---|---|--:|--:|--:|")
    for (gpu, kind), own in _by_kind(timings).items():
        median = np.median(abs(ours_s[own] / measured_s[own] - 1))
        total = counts[own] @ ours_s[own] / (counts[own] @ measured_s[own]) - 1
        print(f"| {gpu} | {kind} | {len(own)} | {median:.1%} | {total:+.1%} |")
    if writes:
        write_values(values)


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]), "--write" in sys.argv)
