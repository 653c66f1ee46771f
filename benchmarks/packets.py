"""Flows against packets: our error on fat trees that htsim ran.

`python benchmarks/packets.py` prints the medians, and with any text, the rows whose case has it.
"""

import csv
import sys
from collections import defaultdict
from itertools import count
from pathlib import Path
from random import Random
from statistics import mean, median
from typing import Any, NamedTuple

import networkx as nx

import simulator
from simulator.ops import collective, recv, send

DATA = Path(__file__).parent.parent / "tests" / "data" / "packets.csv"
SEEDS = 8  # of the hash, over which a time under ecmp is a mean


class Case(NamedTuple):
    """A two-tier tree, its traffic, and when htsim delivered the last timed flow."""

    name: str
    group: str
    hosts: int
    per_leaf: int
    spines: int
    link_gbps: float
    pattern: str
    members: int
    pattern_seed: int
    flow_bytes: int
    routing: str
    lossless: int
    time_s: float


def read_cases() -> list[Case]:
    with DATA.open(newline="") as file:
        kinds = Case.__annotations__.items()
        return [Case(*(kind(row[name]) for name, kind in kinds)) for row in csv.DictReader(file)]


def tree(case: Case) -> "nx.Graph[str]":
    """Every link has 1 µs, and 64 bytes of header on 4,096. A degraded tree has one slow spine."""
    rate = case.link_gbps * 1e9 / 8
    graph: nx.Graph[str] = nx.Graph()
    link = {"latency": 1e-6, "efficiency": 4096 / 4160}
    for host in range(case.hosts):
        gpu, nic, leaf = f"gpu{host}", f"nic{host}", f"leaf{host // case.per_leaf}"
        graph.add_node(gpu, kind="gpu", gpu="ideal")
        graph.add_node(nic, kind="nic")
        graph.add_edge(gpu, nic, bandwidth=100 * rate)
        graph.add_edge(nic, leaf, bandwidth=rate, **link)
        for spine in range(case.spines):
            slowdown = 4 if case.group == "degraded" and spine == 0 else 1
            graph.add_edge(leaf, f"spine{spine}", bandwidth=rate / slowdown, **link)
    for _, data in graph.nodes(data=True):
        data.setdefault("kind", "switch")
    return graph


def _shuffled(hosts: range, seed: int) -> list[int]:
    draw = Random(seed)
    return [host for _, host in sorted((draw.random(), host) for host in hosts)]


def flows(case: Case) -> dict[str, list[tuple[int, int, int]]]:
    """The source, target and bytes of the `timed` flows, and of any `other`."""
    hosts, size, n, seed = range(case.hosts), case.flow_bytes, case.members, case.pattern_seed

    def shift(first: int, leaves: int, size: int) -> list[tuple[int, int, int]]:
        return [(a, (a + leaves * case.per_leaf) % case.hosts, size) for a in hosts[first::2]]

    if case.pattern == "permutation":
        orders = (_shuffled(hosts, each) for each in count(1000 * seed))
        order = next(each for each in orders if all(map(int.__ne__, each, hosts)))
        return {"timed": [(a, order[a], size) for a in hosts]}
    if case.pattern == "ring_shuffled":
        order = _shuffled(hosts, seed)
        return {"timed": [(order[i - 1], order[i], size) for i in hosts]}
    if case.pattern == "victim":
        incast = [(a, 0, size) for a in _shuffled(hosts[case.per_leaf :: 2], seed)[:n]]
        return {"timed": shift(1, 1, size), "other": incast}
    if case.pattern.startswith("two_jobs"):
        names = ("timed", "other") if case.pattern.endswith("short") else ("other", "timed")
        return dict(zip(names, (shift(0, 1, size), shift(1, 2, 3 * size))))
    hot = 4 if case.pattern == "all_to_all_skewed" else 1
    pairs = [(a, b) for a in range(n) for b in range(n) if a != b]
    return {"timed": [(a, b, size * (1 if b % 8 else hot)) for a, b in pairs]}


def once_s(case: Case, seed: int = 0, engine: str = "auto") -> float:
    """When the last timed flow arrives in one replay."""
    programs: dict[int, list[Any]] = defaultdict(list)
    if case.pattern == "all_to_all":
        members = list(range(case.members))
        op = collective("all_to_all", case.flow_bytes * case.members, members, name="timed")
        programs.update({rank: [op] for rank in members})
    else:
        for name, some in flows(case).items():
            for a, b, size in some:
                programs[a].append(send(size, b, stream=f"to {b}", name=name))
                programs[b].append(recv(a, stream=f"from {a}", name=name))
    fabric = {"routing": case.routing, "lossless": bool(case.lossless)}
    cluster = {"graph": tree(case), "fabric": fabric}
    result = simulator.replay(dict(programs), cluster, seed=seed, engine=engine)
    if "other" not in flows(case):
        return float(result.summary()["step_time_s"])
    ops = result.ops(sorted(programs))
    return float(ops.loc[ops["name"] == "timed", "end_s"].max())


def error(case: Case, seeds: int = SEEDS) -> float:
    """Our time over htsim's, less one."""
    drawn = range(seeds if case.routing == "ecmp" else 1)
    return mean(once_s(case, seed) for seed in drawn) / case.time_s - 1


def many_sends() -> None:
    """Replay a send between every two of 64 hosts, all at once, for benchmarks/bench.py."""
    once_s(Case("", "", 64, 8, 8, 400, "all_to_all_sends", 64, 0, 2**20, "ecmp", 1, 0.0))


def main(text: str | None) -> None:
    errors = defaultdict(list)
    for case in read_cases():
        if (text or "") in case.name:
            errors[case.group].append(abs(each := error(case)))
            if text:
                print(f"{case.name:72} {each:+.1%}", flush=True)
    print("| cases | count | median error | worst |\n|---|--:|--:|--:|")
    for group, some in errors.items():
        print(f"| {group} | {len(some)} | {median(some):.1%} | {max(some):.0%} |")


if __name__ == "__main__":
    main(sys.argv[1] if len(sys.argv) > 1 else None)
