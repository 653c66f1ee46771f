"""Whole-process time and memory of each case. `python benchmarks/bench.py [WORD...]` picks some."""

import os
import shlex
import subprocess
import sys
import time
from typing import NamedTuple

import simpy


class Case(NamedTuple):
    name: str
    arguments: str  # of clustersim
    target_s: float


CASES = (
    Case("help", "--help", 0.4),
    Case("classroom", "run classroom-1f1b", 1),
    Case("gpt3-175b", "run gpt3-175b", 2),
    Case("gpt-1t", "run gpt-1t", 6),
    Case("llama3-405b", "run llama3-405b", 6),
    Case(
        "llama3-405b, 1,024 GPUs unfolded",
        "run llama3-405b --set cluster.gpus=1024 --set batch.global=128 --no-fold",
        40,
    ),
    Case(
        "llama3-405b, a straggler",
        "run llama3-405b --set 'faults={kind: straggler, rank: 77, slowdown: 1.5}'",
        10,
    ),
    Case("llama3-405b, 200 trials of 54 days", "goodput llama3-405b", 10),
    Case("deepseek-v3", "run deepseek-v3", 8),
    Case("deepseek-v3, skew 1.5", "run deepseek-v3 --set model.routing.skew=1.5", 180),
    Case(
        "all-to-all, 1,024 GPUs",
        "collective all_to_all --cluster dgx-h100 --gpus 1024 --size 1GiB",
        2,
    ),
    Case(
        "all-to-all, 16,384 GPUs",
        "collective all_to_all --cluster dgx-h100 --gpus 16384 --size 1GiB",
        10,
    ),
    Case(
        "gpt3-175b, 1,024 GPUs under ECMP",
        "run gpt3-175b --set cluster.gpus=1024 --set batch.global=1024"
        " --set cluster.fabric.kind=fat-tree --set cluster.fabric.routing=ecmp",
        20,
    ),
)


def bare_simpy_s() -> float:
    """A million timeouts, as a measure of the machine."""
    env = simpy.Environment()
    env.process(env.timeout(1) for _ in range(1_000_000))
    start = time.perf_counter()
    env.run()
    return time.perf_counter() - start


def measure(case: Case) -> tuple[float, float]:
    """Seconds, and peak megabytes of the largest process."""
    command = [sys.executable, "-m", "simulator", *shlex.split(case.arguments)]
    start = time.perf_counter()
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"failed: clustersim {case.arguments}")
    unit = 1 if sys.platform == "darwin" else 1024
    return time.perf_counter() - start, usage.ru_maxrss * unit / 1e6


def main(words: list[str]) -> None:
    bare_s = bare_simpy_s()
    print(f"A million bare SimPy timeouts: {bare_s:.2f} s\n")
    print("| case | time, s | target, s | memory, MB | ratio to SimPy |\n|---|--:|--:|--:|--:|")
    for case in CASES:
        if all(word in case.name for word in words):
            time_s, megabytes = measure(case)
            figures = f"{time_s:.1f} | {case.target_s:g} | {megabytes:,.0f} | {time_s / bare_s:.1f}"
            print(f"| {case.name} | {figures} |", flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
