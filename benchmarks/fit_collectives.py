"""Refit the collective constants to tests/data/collectives.csv, and print them with the errors.

Needs scipy: `pip install -e '.[fit]'`. With `--hold-out`, each source is also predicted by a fit
that has not seen it.
"""

import csv
import sys
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np
from scipy.optimize import least_squares

import simulator
from simulator.engine.fold.traffic import route_pattern
from topologies.collectives.groups import GroupTopology, topologies_of
from topologies.collectives.patterns import Pattern
from topologies.collectives.plans import plan
from topologies.hardware.constants import ENTRIES, collective_fit
from topologies.hardware.presets import CLUSTERS, build_network
from topologies.network import Floats
from topologies.routing.router import Router, Routing

DATA = Path(__file__).parent.parent / "tests" / "data" / "collectives.csv"
LARGE_BYTES = 2**24
PRIORS = {name: entry.prior for name, entry in ENTRIES.items() if entry.prior is not None}


class Group(NamedTuple):
    """The GPUs among which a collective was timed."""

    preset: str
    nodes: int
    per_node: int

    @property
    def gpus(self) -> int:
        return self.nodes * CLUSTERS[self.preset].gpus_per_node

    @property
    def ranks(self) -> list[int]:
        width = CLUSTERS[self.preset].gpus_per_node
        return [width * node + i for node in range(self.nodes) for i in range(self.per_node)]


class Row(NamedTuple):
    """One published timing."""

    source: str
    kind: str
    group: Group
    size_bytes: int
    time_s: float


def read_rows() -> list[Row]:
    """Read the published timings, one row for each size of each series."""
    with DATA.open(newline="") as file:
        return [
            Row(
                series["source"],
                series["kind"],
                Group(series["preset"], int(series["nodes"]), int(series["ranks_per_node"])),
                int(size),
                float(time_us) * 1e-6,
            )
            for series in csv.DictReader(file)
            for size, time_us in (point.split(":") for point in series["bytes_and_us"].split())
        ]


@cache
def _routed(group: Group) -> tuple[Router, GroupTopology]:
    cluster = replace(CLUSTERS[group.preset], gpus=group.gpus)
    router = Router(build_network(cluster), Routing())
    return router, topologies_of(router, np.array([group.ranks]))[0][0]


@cache
def _wire_s(group: Group, pattern: Pattern) -> float:
    """The wire latency of one pass."""
    router, topology = _routed(group)
    return float(route_pattern(router, pattern, topology, np.array([group.ranks]))[1][0])


def _topology_with(group: Group, constants: Mapping[str, float]) -> GroupTopology:
    cluster, topology = CLUSTERS[group.preset], _routed(group)[1]
    fit = collective_fit(cluster.gpu.architecture, constants)
    scale = fit.scale_up_efficiency / cluster.scale_up.efficiency
    return replace(topology, scale_up_rate=topology.scale_up_rate * scale, fit=fit)


def estimates_s(rows: Sequence[Row], constants: Mapping[str, float]) -> Floats:
    """Predict each timing from its plan. On an idle fabric that equals a replay, and is quicker."""
    topologies = {group: _topology_with(group, constants) for group in {row.group for row in rows}}
    return np.array(
        [
            sum(
                phase.estimate_s + phase.passes * _wire_s(row.group, phase.pattern)
                for phase in plan(row.kind, row.size_bytes, topologies[row.group]).phases
            )
            for row in rows
        ]
    )


def fit(rows: Sequence[Row]) -> dict[str, float]:
    """Fit the constants by robust least squares on log times.

    Large sizes and groups of several nodes weigh more, because training uses those.
    """
    measured_s = np.array([row.time_s for row in rows])
    weights = np.array([1.5 ** ((r.group.nodes > 1) + (r.size_bytes >= LARGE_BYTES)) for r in rows])

    def constants(logs: Floats) -> dict[str, float]:
        return {key: prior * float(np.exp(x)) for (key, prior), x in zip(PRIORS.items(), logs)}

    def residuals(logs: Floats) -> Floats:
        errors = np.log(estimates_s(rows, constants(logs)) / measured_s)
        return np.concatenate([weights * errors, 0.2 * logs])

    start = np.zeros(len(PRIORS))
    return constants(least_squares(residuals, start, loss="soft_l1", f_scale=0.08, ftol=1e-6).x)


def replayed_s(row: Row) -> float:
    """Predict one timing by a full replay, with the constants of the file."""
    cluster = {"preset": row.group.preset, "gpus": row.group.gpus}
    return simulator.collective(row.kind, row.size_bytes, cluster, row.group.ranks).time_s


def print_errors(title: str, rows: Sequence[Row], times_s: Floats) -> None:
    """Print a Markdown table of the predictions' errors, by size and by number of nodes."""
    errors = abs(times_s / [row.time_s for row in rows] - 1)
    large = np.array([row.size_bytes >= LARGE_BYTES for row in rows])
    across = np.array([row.group.nodes > 1 for row in rows])
    print(f"\n| {title} | timings | median error | 90th percentile |\n|---|--:|--:|--:|")
    for name, chosen in (
        ("16 MiB and more", large),
        ("below 16 MiB", ~large),
        ("several nodes, 16 MiB and more", across & large),
        ("several nodes, below 16 MiB", across & ~large),
    ):
        median, high = np.quantile(errors[chosen], [0.5, 0.9])
        print(f"| {name} | {chosen.sum()} | {median:.1%} | {high:.1%} |")


def main(arguments: list[str]) -> None:
    """Fit the constants, and print them beside the file's, with the errors."""
    rows = read_rows()
    print("| constant | fitted | in constants.toml |\n|---|--:|--:|")
    for key, value in sorted(fit(rows).items()):
        print(f"| {key} | {value:.3g} | {ENTRIES[key].value:.3g} |")
    print_errors("the file's constants, replayed", rows, np.array(list(map(replayed_s, rows))))
    if "--hold-out" in arguments:
        times_s = np.zeros(len(rows))
        for source in {row.source for row in rows}:
            held = [row.source == source for row in rows]
            constants = fit([row for row in rows if row.source != source])
            times_s[held] = estimates_s([row for row in rows if row.source == source], constants)
        print_errors("each source held out", rows, times_s)


if __name__ == "__main__":
    main(sys.argv[1:])
