"""Sets nccl-tests' timings beside the prediction, and chooses those to calibrate to."""

from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from simulator.errors import Problem, refuse_file
from simulator.measured.nccl_tests import NcclTest, read_nccl_tests
from simulator.scenario.resolve.hardware import Hardware
from simulator.scenario.schema.fields import argument, choose
from simulator.simulation.collectives import Timing, time_collective
from simulator.simulation.jobs import Progress
from topologies.collectives.plans import KINDS, sent_share
from topologies.hardware.cluster import Cluster

SHORT_BEYOND = 1.25  # times the predicted time; nine in ten published timings are nearer
LEAST_FITTED_BYTES = 2**24  # below it latency rules, which the factor does not change
_FITTED_SIZES = 5  # the largest of each test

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


def check_hardware(placed: PlacedTest, path: Path, warnings: list[Problem]) -> Problem | None:
    """Warn if the test used only part of each node, and return a problem if its GPU differs."""
    test, hardware = placed.test, placed.hardware
    ranks, width = max(test.ranks_per_host), max(map(len, hardware.nodes))
    if ranks < width:
        cause = (
            f"ran on {ranks} of each node's GPUs, and is taken to have left {width - ranks} idle"
        )
        fix = f"if its nodes have only {ranks}, set cluster.gpus_per_node and their NICs"
        warnings.append(Problem("", cause, fix, str(path)))
    cluster, ours = hardware.described, hardware.gpu(placed.gpus[0]).name
    chips = {hardware.gpu(gpu).name.partition("-")[0] for gpu in placed.gpus}
    for chip, form in test.gpus:
        on_pcie = cluster.wiring == "pcie" if isinstance(cluster, Cluster) else form == "PCIe"
        if chip not in chips or (form and (form == "PCIe") != on_pcie):
            theirs = f"{chip.upper()} {form}".strip()
            joined = " on PCIe" * on_pcie
            cause = (
                f"ran on {theirs} GPUs, {ranks} a node, but the cluster's are {ours}{joined},"
                f" {width} a node"
            )
            fix = "give the cluster on which it ran, with its cluster.gpu and gpus_per_node"
            return Problem("", cause, fix, str(path))
    return None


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
