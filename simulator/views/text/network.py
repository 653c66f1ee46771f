"""The network in a terminal: timings of collectives, a cluster's parts, and jobs that share it."""

from collections import Counter
from collections.abc import Iterable, Sequence
from math import isfinite
from typing import TYPE_CHECKING, Any

import numpy as np
from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

from simulator.errors import printable
from simulator.units import format_time
from simulator.views.text import parts
from simulator.views.words import counted, verdict_words
from topologies.network import Ints, Network

if TYPE_CHECKING:
    from simulator.simulation.collectives import Timing

NOUNS = {"gpu": "GPU", "nic": "NIC", "nvswitch": "NVSwitch"}


def timings_view(timings: Sequence["Timing"], cluster: str) -> RenderableType:
    """Lay out a collective's time and bandwidth at each size, as nccl-tests does."""
    rows = [
        (
            _binary(each.size_bytes),
            format_time(each.time_s),
            each.algorithm,
            _gigabytes(each.algorithm_bandwidth),
            _gigabytes(each.bus_bandwidth),
            each.limiting_link or "-",
            f"{each.limiting_utilization:.0%}" if each.limiting_link else "-",
        )
        for each in timings
    ]
    title = f"{timings[0].kind} among {counted(timings[0].ranks, 'GPU')} of {cluster}"
    heads = (">size", ">time", "<algorithm", ">algbw", ">busbw", "<limiting link", ">load")
    legend = "Bandwidths are in GB/s. Load is payload over line rate; if low, latency rules."
    return Group(Text(printable(title), "bold"), Text(), _table(heads, rows), Text(), Text(legend))


def measured_view(rows: Sequence[dict[str, Any]], cluster: str, limit: float) -> RenderableType:
    """Lay out one test of nccl-tests beside the prediction, and flag the sizes that fall short."""
    cells = [
        (
            _binary(row["size_bytes"]),
            format_time(row["time_s"]),
            format_time(row["measured_time_s"]),
            _gigabytes(row["bus_bandwidth"]),
            _gigabytes(row["measured_bus_bandwidth"]),
            f"{row['measured_time_s'] / row['time_s'] - 1:+.0%}" if row["time_s"] else "-",
            "falls short" if row["falls_short"] else "",
        )
        for row in rows
    ]
    title = f"{rows[0]['kind']} among {counted(rows[0]['ranks'], 'GPU')} of {cluster}"
    heads = (">size", ">time", ">measured", ">busbw", ">measured", ">slower by", "<")
    short = sum(row["falls_short"] for row in rows)
    legend = (
        f"Bandwidths are in GB/s. Over {limit - 1:.0%} slower than predicted: "
        f"{short} of {counted(len(rows), 'size')}."
    )
    return Group(Text(printable(title), "bold"), Text(), _table(heads, cells), Text(), Text(legend))


def network_counts(network: Network) -> dict[str, Any]:
    """Count a network's nodes by family, its GPUs by type, and its cables by tier."""
    tiers, cables = network.tier, network.source < network.target
    return {
        "nodes": dict(families(network, np.arange(len(network.names)))),
        "gpu_types": dict(Counter(network.gpu_types[n].name for n in network.gpu_type.tolist())),
        "tiers": [
            {
                "tier": name,
                "cables": int(np.count_nonzero(cables & (tiers == tier))),
                "least_bandwidth": float(network.bandwidth[tiers == tier].min()),
                "most_bandwidth": float(network.bandwidth[tiers == tier].max()),
                "total_bandwidth": float(network.bandwidth[tiers == tier].sum() / 2),
            }
            for tier, name in enumerate(network.tier_names)
        ],
    }


def network_view(network: Network) -> RenderableType:
    """Lay out a graph's counts of nodes and links."""
    figures = network_counts(network)
    nodes = " · ".join(plural(count, name) for name, count in figures["nodes"].items())
    rows = [
        (tier["tier"], f"{tier['cables']:,}", rates_of(tier), rate(tier["total_bandwidth"]))
        for tier in figures["tiers"]
    ]
    table = _table(("<tier", ">links", ">each, one way", ">in all"), rows)
    return Group(Text(printable(gpus_of(figures)), "bold"), Text(printable(nodes)), Text(), table)


def bill_view(bill: dict[str, Any]) -> RenderableType:
    """Lay out the real parts that a graph stands for, with their power and cost."""
    heads = ("<real parts", ">count", ">power", ">cost" if "cost" in bill else ">")
    table = _table(heads, parts.bill_lines(bill))
    return Group(Text(), table, Text(), Text(parts.legend([bill]), "dim"))


def jobs_view(summaries: Sequence[dict[str, Any]]) -> RenderableType:
    """Lay out the jobs that share a cluster, each with its slowdown against running alone."""
    rows = [
        (
            job["name"],
            f"{job['gpus']:,}",
            format_time(job["step_time_s"]) if job["status"] == "ok" else job["status"],
            format_time(job["alone_step_time_s"]),
            "-" if job["slowdown_vs_alone"] is None else f"{job['slowdown_vs_alone'] - 1:+.1%}",
            verdict_words(job).name,
        )
        for job in summaries
    ]
    return _table(("<job", ">GPUs", ">step", ">alone", ">slower by", "<memory"), rows)


def link_words(link: dict[str, Any]) -> list[str]:
    """Describe the summary's busiest link in a few phrases."""
    name = f"{link['source']} → {link['target']} ({link['tier']})"
    return [f"busiest is {name}", f"{link['utilization']:.1%} used", f"mostly {link['axis']}"]


def families(network: Network, nodes: Ints) -> Counter[str]:
    """Count these nodes by family. Only switches need their names."""
    kinds = network.kinds[nodes].astype(object)
    for place in np.flatnonzero(kinds == "switch").tolist():
        kinds[place] = family(network.names[nodes[place]], "switch")
    return Counter(kinds.tolist())


def family(name: str, kind: str) -> str:
    """Name a switch's role, going by a name such as leaf12. Other nodes go by their kind."""
    stem = name.rpartition("/")[2].rstrip("0123456789")
    known = stem in ("nvswitch", "leaf", "spine", "core", "gateway")
    return stem if kind == "switch" and known else kind


def plural(count: int, name: str) -> str:
    """Write a count of one family of nodes, such as "8 leaves"."""
    if name == "leaf" and count > 1:
        return f"{count:,} leaves"
    return counted(count, NOUNS.get(name, name))


def gpus_of(figures: dict[str, Any]) -> str:
    """Write a network's GPUs by type, such as "64 × h100"."""
    return " + ".join(f"{count:,} × {name}" for name, count in figures["gpu_types"].items())


def rate(bytes_per_s: float) -> str:
    """Write a bandwidth in the unit that suits it.

    >>> rate(12.5e9), rate(51.2e12)
    ('12.5 GB/s', '51.2 TB/s')
    """
    if not isfinite(bytes_per_s):
        return "unlimited"
    units = (("TB/s", 1e12), ("GB/s", 1e9), ("MB/s", 1e6))
    unit, size = next((each for each in units if bytes_per_s >= each[1]), ("B/s", 1.0))
    return f"{bytes_per_s / size:,.4g} {unit}"


def rates_of(tier: dict[str, Any]) -> str:
    """Write the bandwidth of a tier's cables, as a range if they differ."""
    return " to ".join(dict.fromkeys(rate(tier[f"{end}_bandwidth"]) for end in ("least", "most")))


def _gigabytes(bytes_per_s: float | None) -> str:
    return "-" if bytes_per_s is None else f"{bytes_per_s / 1e9:,.2f}"


def _binary(size_bytes: float) -> str:
    for unit, power in (("GiB", 30), ("MiB", 20), ("KiB", 10)):
        if size_bytes >= 2**power:
            return f"{size_bytes / 2**power:.4g} {unit}"
    return f"{size_bytes:.4g} B"


def _table(heads: Iterable[str], rows: Iterable[Sequence[str]]) -> Table:
    """A head starts with < or >, for the side to which its column is set."""
    table = Table(box=None, pad_edge=False, header_style="dim")
    for head in heads:
        left = head[0] == "<"
        table.add_column(
            head[1:], justify="left" if left else "right", no_wrap=not left, overflow="fold"
        )
    for row in rows:
        table.add_row(*(Text(printable(cell)) for cell in row))
    return table
