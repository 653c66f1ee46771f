"""An imported cluster in a terminal: its parts, its weak spots, and what was assumed."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from rich.console import Group, RenderableType
from rich.table import Column, Table
from rich.text import Text

from simulator.errors import printable
from simulator.importers.cluster.hostlists import some
from simulator.views.text.network import network_view, rate
from simulator.views.words import counted
from topologies.network import Network

_LINKS_SHOWN = 10


def imported_cluster_view(summary: Mapping[str, Any], network: Network) -> RenderableType:
    """Lay out the graph's counts, and under them each list of the summary that has entries."""
    sections = {
        "Hosts": [some(summary["hosts"])],
        "Oversubscription": list(_oversubscription(summary["oversubscription"])),
        "Degraded links": _degraded(summary["degraded_links"]),
        "Warnings": summary["warnings"],
        "Left out": summary["left_out"],
        "Assumed": summary["assumed"],
    }
    parts = [network_view(network)]
    for title, lines in sections.items():
        table = Table.grid(Column(), Column(overflow="fold"), padding=(0, 1))
        for line in lines:
            table.add_row("-", Text(printable(line)))
        parts += [Text(), Text(title, "bold"), table] * bool(lines)
    return Group(*parts)


def _oversubscription(switches: Sequence[Mapping[str, Any]]) -> Iterator[str]:
    for tier in dict.fromkeys(switch["tier"] for switch in switches):
        own = sorted((s for s in switches if s["tier"] == tier), key=lambda s: -s["ratio"])
        ratio = sum(s["down_bandwidth"] for s in own) / sum(s["up_bandwidth"] for s in own)
        worst = [f"{s['switch']} ({s['ratio']:.3g}:1)" for s in own if s["ratio"] > max(1, ratio)]
        line = f"{tier}: {ratio:.3g}:1 over {counted(len(own), 'switch')}."
        yield line + f" The worst are {some(worst)}." * bool(worst)


def _degraded(links: Sequence[Mapping[str, Any]]) -> list[str]:
    lines = [
        f"{link['source']} – {link['target']}: {link['speed']} carries {rate(link['bandwidth'])},"
        f" where {rate(link['usual_bandwidth'])} is usual."
        for link in links[:_LINKS_SHOWN]
    ]
    more = len(links) - len(lines)
    return lines + [f"and {more:,} more, which --json lists."] * (more > 0)
