"""Whole-process time and memory of each case. `python benchmarks/bench.py [WORD...]` picks some."""

import os
import shlex
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import simpy


class Case(NamedTuple):
    name: str
    arguments: str  # of clustersim, or `-c` and Python code
    target_s: float
    target_mb: float | None = None


class Growth(NamedTuple):
    name: str
    arguments: str  # with {} for the size
    size: int
    most: int = 12  # times the time and the memory


_OPEN = "--set parallel=null --set training=null --set batch.micro=null --set reliability=null"
_JITTER = "--set 'faults={kind: jitter, sigma: 2%}'"
CASES = (
    Case("help", "--help", 0.4),
    Case("classroom", "run classroom-1f1b", 1),
    Case("gpt3-175b", "run gpt3-175b", 1.5),
    Case("gpt-1t", "run gpt-1t", 2.5),
    Case("llama3-405b", "run llama3-405b", 4, 500),
    Case(
        "llama3-405b, 131,072 GPUs",
        "run llama3-405b --set cluster.gpus=131072 --set batch.global=16384",
        6,
        1500,
    ),
    Case(
        "llama3-405b, 1,024 GPUs unfolded",
        "run llama3-405b --set cluster.gpus=1024 --set batch.global=128 --no-fold",
        4,
    ),
    Case(
        "llama3-405b, 1,024 GPUs with jitter",
        f"run llama3-405b --set cluster.gpus=1024 --set batch.global=128 {_JITTER}",
        5,
    ),
    Case("llama3-405b, 16,384 GPUs with jitter", f"run llama3-405b {_JITTER}", 60, 4000),
    Case(
        "llama3-405b, a straggler",
        "run llama3-405b --set 'faults={kind: straggler, rank: 77, slowdown: 1.5}'",
        6,
    ),
    Case("llama3-405b, 200 trials of 54 days", "goodput llama3-405b", 10),
    Case(
        "long-tailed documents, 1,024 GPUs",
        "run long-documents --set model=llama3.1-70b --set cluster.gpus=1024 --set parallel.pp=4"
        " --set batch.global=256",
        10,
    ),
    Case("grpo-qwen3-8b", "run grpo-qwen3-8b", 2),
    Case(
        "GRPO, 8,192 responses on 256 GPUs",
        "run grpo-qwen3-8b --set model=qwen3-32b --set cluster.gpus=256 --set parallel.tp=4"
        " --set parallel.pp=2 --set batch.global=8192 --set batch.seq_len=16384"
        " --set post_training.responses.mean=3000 --set post_training.update_batch=512",
        5,
    ),
    Case("a recording, 4,096 GPUs", "run {recorded} --set cluster.gpus=4096", 5),
    Case("deepseek-v3", "run deepseek-v3", 5),
    Case("deepseek-v3, skew 1.5", "run deepseek-v3 --set model.routing.skew=1.5", 8),
    Case("olmo-7b, FSDP with 4,096 microbatches", "run olmo-7b --set batch.global=2097152", 8),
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
    *(
        Case(
            f"llama3-405b on {name}",
            f"run llama3-405b --set cluster.fabric.kind={fabric}"
            " --set cluster.fabric.nodes_per_leaf=null --set cluster.fabric.nodes_per_pod=null"
            " --set cluster.fabric.oversubscription=null",
            10,
        )
        for name, fabric in (
            ("rail-only", "rail-only"),
            ("a dragonfly", "dragonfly"),
            ("a dragonfly+", "dragonfly+"),
            (
                "8 planes",
                "rail --set cluster.fabric.planes=8 --set cluster.fabric.switch_ports=512",
            ),
        )
    ),
    Case(
        "gpt3-175b, 1,024 GPUs under ECMP",
        "run gpt3-175b --set cluster.gpus=1024 --set batch.global=1024"
        " --set cluster.fabric.kind=fat-tree --set cluster.fabric.routing=ecmp",
        4,
    ),
    Case(
        "4,032 concurrent sends under ECMP",
        "-c 'from benchmarks.packets import many_sends; many_sends()'",
        5,
    ),
    Case(
        "schedule: auto, 16 ranks and 64 microbatches",
        "run classroom-interleaved --set cluster.gpus=16 --set batch.global=64"
        " --set model.layers=32 --set model.profile.backward_input=0.6ms"
        " --set model.profile.backward_weight=0.35ms --set parallel.pp=16"
        " --set parallel.virtual_stages=null --set parallel.schedule=auto"
        " --set parallel.memory_limit=12GB",
        10,
    ),
    Case(
        "plan, Llama 3 70B on 512 H100s",
        f"plan llama3-405b {_OPEN} --set model=llama3.1-70b --set cluster.fabric=null"
        " --set cluster.gpus=512 --set batch.global=512",
        15,
    ),
    Case("plan, Llama 3 405B on 16,384 H100s", f"plan llama3-405b {_OPEN}", 240),
    Case(
        "sweep, 100 points of gpt3-175b",
        "sweep gpt3-175b --vary cluster.nic_bandwidth=25Gb/s,50Gb/s,100Gb/s,200Gb/s,400Gb/s"
        " --vary parallel.virtual_stages=1,2,3,4,6 --vary batch.micro=1,2"
        " --vary training.recompute=selective,full",
        30,
    ),
)

# Each runs at its size and at ten times that. Without jitter, folding leaves as many ranks in both.
GROWTHS = (
    Growth("GPUs", "run gpt3-175b --set cluster.gpus={0} --set batch.global={0}", 8192),
    Growth(
        "ranks, with jitter",
        "run gpt3-175b --set cluster.gpus={0} --set batch.global={0}"
        " --set 'faults={{kind: jitter, sigma: 2%}}'",
        512,
        15,
    ),
    Growth("microbatches", "run gpt3-175b --set batch.global={}", 512),
    Growth("layers", "run gpt3-175b --set model.layers={}", 960),
    Growth("layers under FSDP", "run olmo-7b --set model.layers={}", 320),
    Growth("steps", "run gpt3-175b --set steps={}", 10),
)
TRIES, RETRY_WITHIN_S = 3, 20


def bare_simpy_s() -> float:
    """A million timeouts, as a measure of the machine."""
    env = simpy.Environment()
    env.process(env.timeout(1) for _ in range(1_000_000))
    start = time.perf_counter()
    env.run()
    return time.perf_counter() - start


def measure(arguments: str) -> tuple[float, float]:
    """Seconds, and peak megabytes of the largest process."""
    is_code = arguments.startswith("-c ")
    command = [sys.executable, *["-m", "simulator"] * (not is_code), *shlex.split(arguments)]
    start = time.perf_counter()
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"failed: clustersim {arguments}")
    unit = 1 if sys.platform == "darwin" else 1024
    return time.perf_counter() - start, usage.ru_maxrss * unit / 1e6


def best_of_few(arguments: str) -> tuple[float, float, float]:
    """Return the best try's time, memory and ratio to SimPy, which is timed beside each try."""
    tries: list[tuple[float, float, float]] = []
    while len(tries) < TRIES and sum(each[0] for each in tries) < RETRY_WITHIN_S:
        before_s = bare_simpy_s()
        time_s, megabytes = measure(arguments)
        tries.append((time_s, megabytes, 2 * time_s / (before_s + bare_simpy_s())))
    return min(tries)


def recorded_scenario(folder: Path) -> str:
    """Write one rank's trace of Llama 70B under FSDP, and return a scenario that replays it."""
    job = (
        "{model: llama3.1-70b, cluster: {preset: dgx-h100, gpus: 64}, parallel: {zero: 3},"
        " batch: {global: 256, seq_len: 4096}, training: {framework: torchtitan, recompute: full}}"
    )
    described, recorded = folder / "described.yaml", folder / "recorded.yaml"
    described.write_text(job)
    measure(shlex.join(["run", str(described), "--ranks", "0", "--out", str(folder / "out")]))
    recorded.write_text("{recording: out/traces/simulated-rank-0.json.gz, cluster: dgx-h100}")
    return shlex.quote(str(recorded))


def main(words: list[str]) -> None:
    measure("run classroom-1f1b --engine compiled")  # fills the cache
    print("| case | time, s | memory, MB | ratio to SimPy | target |\n|---|--:|--:|--:|--:|")
    for case in CASES:
        if all(word in case.name for word in words):
            with tempfile.TemporaryDirectory() as folder:
                arguments = case.arguments
                if "{recorded}" in arguments:
                    arguments = arguments.replace("{recorded}", recorded_scenario(Path(folder)))
                time_s, megabytes, ratio = best_of_few(arguments)
            figures = f"{time_s:.1f} | {megabytes:,.0f} | {ratio:.1f}"
            target = f"{case.target_s:g} s" + (f", {case.target_mb:,} MB" if case.target_mb else "")
            print(f"| {case.name} | {figures} | {target} |", flush=True)

    print("\n| ten times the | from | time | memory | target |\n|---|--:|--:|--:|--:|")
    for name, arguments, size, most in GROWTHS:
        if all(word in f"ten times the {name}" for word in words):
            small, large = (measure(arguments.format(each)) for each in (size, 10 * size))
            factors = " | ".join(f"{after / before:.1f}×" for before, after in zip(small, large))
            print(f"| {name} | {size:,} | {factors} | {most}× |", flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
