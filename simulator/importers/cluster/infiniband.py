"""An InfiniBand fabric from its cables: which adapters make a host, and what is out of order."""

import re
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence

import networkx as nx

from simulator.errors import refuse_file
from simulator.importers.cluster.fabric import (
    DegradedLink,
    Fabric,
    Findings,
    Nic,
    Oversubscription,
    connected_part,
    named_hosts,
    tier_between,
)
from simulator.importers.cluster.hostlists import natural, some
from simulator.importers.cluster.ibnetdiscover import End, Link

# What an adapter is called until its host names it.
_NAMELESS = re.compile(
    r"$|localhost\b(?!-)|(MT\d+|Mellanox|NVIDIA|ConnectX\S*|BlueField\S*) ", re.I
)
_REDUCTION_ENGINE = "Aggregation Node"  # a switch's own, which is listed like a host
_SWITCH_NAME = re.compile(r"MF\d+;([^:]+):")  # as in MF0;leaf01:MQM9700/U1

Hosts = dict[str, list[Nic]]


def infiniband_fabric(
    links: Sequence[Link], name: str, wanted: Sequence[str] | None, findings: Findings
) -> Fabric:
    """Build the fabric of the `wanted` hosts, or else of those that look like compute nodes."""
    cables = _switched_cables(links, findings)
    names = _switch_names(cables)
    downlinks = [link for link in cables if link.a.kind == "adapter"]
    hosts = _hosts(downlinks, names, findings)
    if not hosts:
        fix = "run rdma-ndd on the hosts, which names their adapters, or give Slurm's topology"
        raise refuse_file(name, "has no adapter that names its host and is cabled to a switch", fix)
    trunks: dict[tuple[str, str], float] = defaultdict(float)
    for link in cables:
        if link.a.kind == "switch":
            a, b = sorted((names[link.a.guid], names[link.b.guid]))
            trunks[a, b] += link.bandwidth
    levels = _levels(Counter(names[link.b.guid] for link in downlinks), list(trunks))
    kept = named_hosts(hosts, wanted) if wanted else _compute_hosts(hosts, findings)
    fabric = connected_part(Fabric({host: hosts[host] for host in kept}, trunks, levels), findings)

    _check_speeds(cables, names, levels, findings)
    _check_uplinks(fabric, downlinks, names, findings)
    _check_cabling(fabric.hosts, findings)
    if len(trunks) < (between := len(cables) - len(downlinks)):
        findings.assumed.append(
            f"Parallel cables act as one wider link, so the {between:,} between switches count as"
            f" {len(trunks):,}."
        )
    return fabric


def host_of(description: str) -> str:
    """Return the host that an adapter's description names, without its domain."""
    host = description.partition(" ")[0]
    return host if re.fullmatch(r"[\d.]+", host) else host.partition(".")[0]


def _switched_cables(links: Sequence[Link], findings: Findings) -> list[Link]:
    """The cables from a switch to an adapter or to another switch."""
    real = [link for link in links if _REDUCTION_ENGINE not in link.a.description]
    if len(real) < len(links):
        findings.left_out.append(
            f"The switches' aggregation nodes ({len(links) - len(real):,}): SHARP is not modelled."
        )
    cables = [
        link
        for link in real
        if link.b.kind == "switch" and link.a.kind != "router" and link.a.guid != link.b.guid
    ]
    if others := len(real) - len(cables):
        findings.left_out.append(
            f"Cables to routers, between two adapters or from a switch to itself ({others:,})."
        )
    return cables


def _switch_names(cables: Sequence[Link]) -> dict[str, str]:
    """Each switch's name, by GUID. Switches that share a name get their GUIDs too."""
    names = {}
    for end in (end for link in cables for end in (link.a, link.b) if end.kind == "switch"):
        found = _SWITCH_NAME.match(end.description)
        names[end.guid] = (found[1] if found else end.description or "switch").replace("/", "-")
    uses = Counter(names.values())
    return {guid: name if uses[name] == 1 else f"{name} {guid}" for guid, name in names.items()}


def _hosts(downlinks: Sequence[Link], names: Mapping[str, str], findings: Findings) -> Hosts:
    """Group the adapters by the host that they name."""
    groups: dict[str, list[Link]] = defaultdict(list)
    for link in downlinks:
        groups["" if _NAMELESS.match(link.a.description) else host_of(link.a.description)] += [link]
    unknown, hosts = groups.pop("", []), {}
    for host in sorted(groups, key=natural):
        own = sorted(groups[host], key=lambda link: (natural(link.a.description), link.a[:2]))
        ports = [(link.a.description.partition(" ")[2], link.a.port) for link in own]
        if not all(device for device, _ in ports):
            ports = [(f"nic{number}", 1) for number in range(len(own))]
        if len(set(ports)) < len(ports):  # several hosts have this name
            unknown += own
            continue
        hosts[host] = [
            Nic(device + f":{port}" * (port > 1), names[link.b.guid], link.bandwidth)
            for (device, port), link in zip(ports, own)
        ]
    if unknown:
        called = list(dict.fromkeys(repr(link.a.description) for link in unknown))
        findings.left_out.append(
            f"Adapters whose host cannot be told ({len(unknown):,} of {len(downlinks):,}),"
            f" described as {some(called)}. Run rdma-ndd on their hosts to name them."
        )
    return hosts


def _compute_hosts(hosts: Hosts, findings: Findings) -> list[str]:
    """Storage and management hosts have few adapters. The usual count is that of most adapters."""
    usual = Counter(len(nics) for nics in hosts.values() for _ in nics).most_common(1)[0][0]
    if small := [host for host, nics in hosts.items() if len(nics) <= usual / 2]:
        findings.left_out.append(
            f"Hosts with at most half of the usual {usual} adapters, taken to have no GPUs:"
            f" {some(small)}. Name them in --hosts to keep them."
        )
    return [host for host, nics in hosts.items() if len(nics) > usual / 2]


def _levels(adapters: Counter[str], trunks: list[tuple[str, str]]) -> dict[str, int]:
    """Each switch's distance from the leaves. A spine may have a few adapters, as for a manager."""
    graph: nx.Graph[str] = nx.Graph(trunks)
    graph.add_nodes_from(adapters)
    leaves = [s for s in adapters if sum(adapters[n] > adapters[s] for n in graph[s]) < 2]
    layers = enumerate(nx.bfs_layers(graph, leaves))
    return {switch: level for level, layer in layers for switch in sorted(layer, key=natural)}


def _check_speeds(
    cables: Sequence[Link], names: Mapping[str, str], levels: Mapping[str, int], findings: Findings
) -> None:
    """Find the cables that are slower than is usual in their tier, or are down to one lane."""

    def place(end: End) -> str:
        return f"{names.get(end.guid, end.description)} port {end.port}"

    tiers: dict[frozenset[int | None], list[Link]] = defaultdict(list)
    for link in cables:
        tiers[frozenset(levels.get(names.get(end.guid, "")) for end in link[:2])].append(link)
    for links in tiers.values():
        counts = Counter(link.bandwidth for link in links)
        usual = max(counts, key=lambda bandwidth: (counts[bandwidth], bandwidth))
        for link in links:
            if link.bandwidth < usual or link.speed.startswith("1x"):
                findings.degraded_links.append(
                    DegradedLink(
                        source=place(link.a),
                        target=place(link.b),
                        speed=link.speed,
                        bandwidth=link.bandwidth,
                        usual_bandwidth=usual if link.bandwidth < usual else 4 * link.bandwidth,
                    )
                )


def _check_uplinks(
    fabric: Fabric, downlinks: Sequence[Link], names: Mapping[str, str], findings: Findings
) -> None:
    """Find each switch's oversubscription. Adapters that are left out of the graph count too."""
    down: dict[str, float] = defaultdict(float)
    up: dict[str, float] = defaultdict(float)
    for link in downlinks:
        down[names[link.b.guid]] += link.bandwidth
    for pair, bandwidth in fabric.trunks.items():
        lower, upper = sorted(pair, key=fabric.levels.__getitem__)
        if fabric.levels[lower] < fabric.levels[upper]:
            up[lower] += bandwidth
            down[upper] += bandwidth
        elif fabric.levels[lower] == 0:  # leaves that are cabled to each other
            up[lower] += bandwidth
            up[upper] += bandwidth
    top = max(fabric.levels.values())
    findings.oversubscription.extend(
        Oversubscription(
            switch=switch,
            tier=tier_between(level, min(level + 1, top)),
            down_bandwidth=down[switch],
            up_bandwidth=up[switch],
            ratio=down[switch] / up[switch],
        )
        for switch, level in fabric.levels.items()
        if up[switch]
    )


def _check_cabling(hosts: Mapping[str, Sequence[Nic]], findings: Findings) -> None:
    """Find the hosts that lack an adapter, or whose cables are swapped between rails."""
    usual = Counter(len(nics) for nics in hosts.values() for _ in nics).most_common(1)[0][0]
    if short := [host for host, nics in hosts.items() if len(nics) < usual]:
        findings.warnings.append(
            f"Hosts with fewer than the usual {usual} adapters, which slow any job that uses them:"
            f" {some(short)}."
        )
    orders = {host: tuple(nic.switch for nic in nics) for host, nics in hosts.items()}
    counts = Counter(orders.values())
    most: dict[tuple[str, ...], int] = {}
    for order, count in counts.most_common():
        most.setdefault(tuple(sorted(order)), count)
    if swapped := [h for h, order in orders.items() if counts[order] < most[tuple(sorted(order))]]:
        findings.warnings.append(
            f"Hosts cabled to their leaves in another order than their neighbours: {some(swapped)}."
        )
