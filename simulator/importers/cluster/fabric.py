"""A fabric as its files describe it, and what an import has to say about it."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple, TypedDict

import networkx as nx

from simulator.errors import refuse
from simulator.importers.cluster.hostlists import natural, some


class Nic(NamedTuple):
    """One cabled port of a host."""

    device: str
    switch: str
    bandwidth: float


@dataclass(frozen=True)
class Fabric:
    """The hosts and switches that go into the graph."""

    hosts: Mapping[str, Sequence[Nic]]
    trunks: Mapping[tuple[str, str], float]  # the bandwidth of all the cables between two switches
    levels: Mapping[str, int]  # of each switch; a leaf's is 0
    blocks: Mapping[str, str] = field(default_factory=dict)  # each host's block in Slurm


class Oversubscription(TypedDict):
    """A switch's bandwidth towards the hosts, over that of its uplinks."""

    switch: str
    tier: str  # of the uplinks
    down_bandwidth: float
    up_bandwidth: float
    ratio: float


class DegradedLink(TypedDict):
    """A cable that runs slower than the others of its tier."""

    source: str
    target: str
    speed: str
    bandwidth: float
    usual_bandwidth: float


@dataclass(frozen=True)
class Findings:
    """What an import reports. Each step adds to these lists."""

    oversubscription: list[Oversubscription] = field(default_factory=list)
    degraded_links: list[DegradedLink] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    left_out: list[str] = field(default_factory=list)
    assumed: list[str] = field(default_factory=list)


def tier_between(level: int, other: int) -> str:
    """Name the tier of a cable between switches of two levels.

    >>> tier_between(1, 0), tier_between(1, 2)
    ('leaf-spine', 'spine-core')
    """
    names = ("leaf", "spine", "core")
    return "-".join(names[n] if n < 3 else f"level{n + 1}" for n in sorted((level, other)))


def named_hosts(known: Iterable[str], wanted: Sequence[str]) -> list[str]:
    """Return the hosts that the user asked for, and refuse any that the files lack."""
    names = set(known)
    if missing := [host for host in wanted if host not in names]:
        fix = f"choose among {some(sorted(names, key=natural))}"
        raise refuse("hosts", f"the files have no host named {some(missing)}", fix)
    return list(wanted)


def connected_part(fabric: Fabric, findings: Findings) -> Fabric:
    """Keep the hosts that can reach each other, or the largest such set, and their switches."""
    part = _largest_part(fabric)
    if apart := [host for host in fabric.hosts if ("host", host) not in part]:
        findings.left_out.append(f"Hosts that no cable joins to the others: {some(apart)}.")
    return Fabric(
        {host: nics for host, nics in fabric.hosts.items() if ("host", host) in part},
        {pair: rate for pair, rate in fabric.trunks.items() if ("switch", pair[0]) in part},
        {switch: level for switch, level in fabric.levels.items() if ("switch", switch) in part},
        fabric.blocks,
    )


def without_idle_leaves(fabric: Fabric, findings: Findings) -> Fabric:
    """Drop the leaves that have none of the hosts, unless traffic may have to cross them."""
    needed = {nic.switch for nics in fabric.hosts.values() for nic in nics}
    needed.update(
        s for pair in fabric.trunks if not any(map(fabric.levels.get, pair)) for s in pair
    )
    levels = {switch: level for switch, level in fabric.levels.items() if level or switch in needed}
    trunks = {pair: rate for pair, rate in fabric.trunks.items() if set(pair) <= levels.keys()}
    smaller = replace(fabric, trunks=trunks, levels=levels)
    idle = [switch for switch in fabric.levels if switch not in levels]
    if not idle or not {("host", host) for host in fabric.hosts} <= _largest_part(smaller):
        return fabric
    findings.left_out.append(f"Leaves with none of these hosts: {some(idle)}.")
    return smaller


def _largest_part(fabric: Fabric) -> set[tuple[str, str]]:
    """The hosts and switches of the connected part that has the most hosts."""
    graph: nx.Graph[tuple[str, str]] = nx.Graph()
    for host, nics in fabric.hosts.items():
        graph.add_edges_from((("host", host), ("switch", nic.switch)) for nic in nics)
    graph.add_edges_from((("switch", a), ("switch", b)) for a, b in fabric.trunks)
    return max(nx.connected_components(graph), key=lambda part: sum(k == "host" for k, _ in part))
