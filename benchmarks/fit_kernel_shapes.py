"""Fit how a kernel's speed depends on its shape, to timings of single bf16 kernels.

    python benchmarks/fit_kernel_shapes.py TIMINGS.csv

It gives `overhead_s`, `gemm_half_depth`, `wave_exponent` and `attention_half_length` for each GPU.
The table has the columns gpu (a name that starts with one of ours), kernel (gemm or attention_fwd),
dtype and time_us; and m, n and k for a GEMM, or batch, seq_len, heads and head_dim for causal
attention. docs/constants.md says which public timings the shipped values come from.
Needs scipy: `pip install -e '.[fit]'`.
"""

import csv
import sys
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
from scipy.optimize import least_squares

from topologies.hardware.gpus import GPUS, Gpu
from topologies.network import Floats

Rows = Sequence[dict[str, str]]
TILE = 128
MEMORY_SHARE = 0.85  # of the bandwidth, for a GEMM that is bound by it; assumed
FEWEST_ROWS = 50


def _columns(rows: Rows, *names: str) -> Floats:
    return np.array([[float(row[name]) for row in rows] for name in names])


def _fitted(times_us: Callable[[Floats], Floats], rows: Rows, start: list[float]) -> Floats:
    """Robust least squares on the logarithm of time."""
    (measured_us,) = _columns(rows, "time_us")
    found = least_squares(
        lambda point: np.log(times_us(np.exp(point)) / measured_us),
        np.log(start),
        loss="soft_l1",
        f_scale=0.1,
    )
    return np.asarray(np.exp(found.x))


def gemm_constants(rows: Rows, gpu: Gpu) -> dict[str, float]:
    """A GEMM slows for a short inner dimension, and for a part-filled last wave of tiles."""
    m, n, k = _columns(rows, "m", "n", "k")
    tiles = np.ceil(m / TILE) * np.ceil(n / TILE)
    waves = np.ceil(tiles / gpu.sms) * gpu.sms / tiles
    memory_s = 2 * (m * k + n * k + m * n) / (MEMORY_SHARE * gpu.memory_bandwidth)

    def times_us(values: Floats) -> Floats:
        share, overhead_us, half_depth, exponent = values
        compute_s = 2 * m * n * k / (share * gpu.flops) * (1 + half_depth / k) * waves**exponent
        return np.asarray(overhead_us + 1e6 * np.maximum(compute_s, memory_s))

    _, overhead_us, half_depth, exponent = _fitted(times_us, rows, [0.7, 5, 100, 0.5])
    return {
        "overhead_s": overhead_us / 1e6,
        "gemm_half_depth": half_depth,
        "wave_exponent": exponent,
    }


def attention_constants(rows: Rows, gpu: Gpu) -> dict[str, float]:
    """Attention slows for short sequences."""
    batch, length, heads, width = _columns(rows, "batch", "seq_len", "heads", "head_dim")
    peak_us = 1e6 * 2 * batch * heads * length**2 * width / gpu.flops
    values = _fitted(lambda v: v[1] + (1 + v[2] / length) * peak_us / v[0], rows, [0.6, 20, 500])
    return {"attention_half_length": values[2]}


def main(path: Path) -> None:
    """Prints the constants of each GPU that has enough timings."""
    with path.open(encoding="utf-8-sig", newline="") as file:
        rows = [row for row in csv.DictReader(file) if row["dtype"] == "bf16"]
    for name, gpu in GPUS.items():
        own = [row for row in rows if row["gpu"].lower().partition("-")[0] == name]
        for kernel, fit in (("gemm", gemm_constants), ("attention_fwd", attention_constants)):
            if len(chosen := [row for row in own if row["kernel"] == kernel]) >= FEWEST_ROWS:
                for key, value in fit(chosen, gpu).items():
                    print(f"gpu.{gpu.architecture}.{key} = {value:.3g}")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
