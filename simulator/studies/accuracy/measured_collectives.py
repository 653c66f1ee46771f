"""Sets nccl-tests' timings beside the prediction, and measures the `network` factor from them."""

from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, replace
from math import exp, log
from pathlib import Path
from statistics import median
from typing import Any

from simulator.errors import Problem, refuse_file
from simulator.measured.nccl_tests import NcclTest, read_nccl_tests
from simulator.scenario.resolve.calibration import calibrated_links
from simulator.scenario.resolve.hardware import Hardware
from simulator.scenario.schema.calibration import FACTOR_RANGE, Calibration
from simulator.scenario.schema.fields import argument, choose
from simulator.simulation.collectives import Timing, time_collective
from simulator.simulation.jobs import Progress
from topologies.collectives.plans import KINDS, sent_share
from topologies.hardware.cluster import Cluster

SHORT_BEYOND = 1.25  # times the predicted time; nine in ten published timings are nearer
LEAST_FITTED_BYTES = 2**24  # below it latency rules, which the factor does not change
_FITTED_SIZES = 5  # the largest of each test
_ROUNDS = 8
_CONVERGED = 0.002  # of the logarithm of the time
_LEAST_SLOPE = 0.05  # of the time against the factor; less means that links are at their line rate

Grow = Callable[[int], Hardware]  # builds the same cluster with this many GPUs


@dataclass(frozen=True)
class PlacedTest:
    """A test of a known collective, on the GPUs of a cluster that stand for its ranks."""

    kind: str
    test: NcclTest
    hardware: Hardware
    gpus: list[int]

    def timing(self, size_bytes: int, algorithm: str | None = None) -> Timing:
        return time_collective(self.kind, size_bytes, self.hardware, self.gpus, algorithm)


def place(
    kind: str, test: NcclTest, hardware: Hardware, grow: Grow | None, path: Path
) -> PlacedTest:
    """Give each host of the test a node, in order. A preset that is too small may `grow`."""
    hosts, cluster = test.ranks_per_host, hardware.described
    if grow and isinstance(cluster, Cluster) and cluster.gpus < len(hosts) * cluster.gpus_per_node:
        hardware = grow(len(hosts) * cluster.gpus_per_node)
    members = [node[:count] for node, count in zip(hardware.nodes, hosts)]
    if tuple(map(len, members)) != hosts:
        cause = (
            f"ran on {len(hosts):,} × {max(hosts):,} GPUs (hosts × ranks on each), but the cluster "
            f"has {len(hardware.nodes):,} × {max(map(len, hardware.nodes)):,}"
        )
        raise refuse_file(path, cause, "give the cluster on which it ran")
    if kind == "send_recv" and len(members) > 1:  # the slowest hop of its ring is between nodes
        members = [members[0][-1:], members[1][:1]]
    return PlacedTest(kind, test, hardware, [gpu for node in members for gpu in node])


def tests_of(kind: str, path: Path, warnings: list[Problem]) -> list[tuple[str, NcclTest]]:
    """Read the tests in a file that are, or may be, of this collective."""
    kind = argument("kind", lambda name: choose(name, KINDS), kind)
    tests = read_nccl_tests(path)
    if not (chosen := [test for test in tests if kind in test.kinds]):
        held = ", ".join(dict.fromkeys(" or ".join(test.kinds) for test in tests))
        known = [each for test in tests for each in test.kinds if each in KINDS]
        fix = f"ask for {known[0]}" if known else f"{held} is not simulated: measure {kind}"
        raise refuse_file(path, f"has no test of {kind}, only of {held}", fix)
    notes = [note for test in chosen for note in test.notes]
    if kind == "send_recv":
        notes.append("every rank sent to the next at once, but one pair is predicted alone")
    warnings += [Problem("", note, where=str(path)) for note in dict.fromkeys(notes)]
    return [(kind, test) for test in chosen]


def compared(placed: PlacedTest, algorithm: str | None, progress: Progress) -> list[dict[str, Any]]:
    """Return a row for each measured size: the predicted timing, and the measurement."""
    rows = []
    share = sent_share(placed.kind, len(placed.gpus))
    for number, (size_bytes, time_s) in enumerate(placed.test.times_s):
        progress("timing", number / len(placed.test.times_s))
        timing = placed.timing(size_bytes, algorithm)
        measured = {
            "measured_time_s": time_s,
            "measured_bus_bandwidth": size_bytes / time_s * share,
            "falls_short": time_s > SHORT_BEYOND * timing.time_s > 0,
        }
        rows.append(asdict(timing) | measured)
    return rows


def tests_to_fit(path: Path, warnings: list[Problem]) -> list[tuple[str, NcclTest]]:
    """Read the tests that measure the links' bandwidth, each cut to its largest sizes."""
    chosen, reasons = [], []
    for test in read_nccl_tests(path):
        large = sorted(row for row in test.times_s if row[0] >= LEAST_FITTED_BYTES)
        if reason := _why_unfit(test, bool(large)):
            reasons.append(f"the test of {' or '.join(test.kinds)} {reason}")
        else:
            chosen.append((test.kinds[0], replace(test, times_s=tuple(large[-_FITTED_SIZES:]))))
    if not chosen:
        cause = f"cannot measure the network: {'; '.join(dict.fromkeys(reasons))}"
        raise refuse_file(path, cause, "run all_reduce_perf -b 16M -e 8G -f 2 on the job's GPUs")
    notes = [f"{reason}, and is left out" for reason in reasons]
    notes += [note for _, test in chosen for note in test.notes]
    warnings += [Problem("", note, where=str(path)) for note in dict.fromkeys(notes)]
    return chosen


def _why_unfit(test: NcclTest, has_large_sizes: bool) -> str | None:
    if not set(test.kinds) & set(KINDS):
        return "is not simulated"
    if len(test.kinds) > 1:
        return "does not show which of the two it is"
    if test.kinds == ("send_recv",):
        return "is a ring of sends rather than one pair"
    if sum(test.ranks_per_host) < 2:
        return "ran on one GPU"
    return None if has_large_sizes else f"has no size from {LEAST_FITTED_BYTES // 2**20} MiB up"


def fit_network(
    tests: Sequence[PlacedTest], progress: Progress, warnings: list[Problem]
) -> tuple[float, list[dict[str, Any]]]:
    """Find the factor at which the median size has no error, and each test's error with it."""

    def errors(factor: float) -> list[list[float]]:
        """Return the log errors, with a row for each test and a column for each size."""
        progress("fitting the network", None)
        rows = []
        for each in tests:
            links = calibrated_links(each.hardware.described, Calibration(network=factor))
            slowed = replace(each, hardware=replace(each.hardware, described=links))
            times_s = each.test.times_s
            rows.append([log(max(slowed.timing(n).time_s, 1e-9) / t) for n, t in times_s])
        return rows

    def middle(rows: list[list[float]]) -> float:
        return median(error for row in rows for error in row)

    before = after = errors(1.0)
    factor, slope = 1.0, 1.0
    for _ in range(_ROUNDS):  # the secant method, on logarithms
        step = min(max(-middle(after) / slope, -1), 1)
        moved = round(min(max(factor * exp(step), FACTOR_RANGE[0]), FACTOR_RANGE[1]), 3)
        if abs(middle(after)) < _CONVERGED or moved == factor:
            break
        tried = errors(moved)
        if (slope := (middle(tried) - middle(after)) / log(moved / factor)) < _LEAST_SLOPE:
            break
        factor, after = moved, tried
    if abs(left := middle(after)) > 10 * _CONVERGED:
        side = "faster" if left > 0 else "slower"
        cause = f"nccl-tests ran {side} than any factor makes this cluster's links"
        warnings.append(Problem("", cause, "check the cluster's NICs and bandwidths"))
    return factor, [
        {
            "kind": each.kind,
            "ranks": len(each.gpus),
            "error_before": exp(median(old)) - 1,
            "error_after": exp(median(new)) - 1,
        }
        for each, old, new in zip(tests, before, after)
    ]
