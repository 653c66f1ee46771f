"""Equal sites, each with a fabric of its own, and a link between each two of them."""

from collections import Counter
from itertools import combinations
from math import inf

import networkx as nx

from topologies.hardware.cluster import Cable, Graph, Sites, connect

TIER = "site-site"


def joined(site: Graph, sites: Sites) -> Graph:
    """Return copies of one site's graph, whose nodes are numbered on from site to site.

    A site's top switches reach its gateway without limit, so only the long links slow the traffic.
    """
    stems = {name: name.rstrip("0123456789") for name in site}
    numbers = {name: int(name.removeprefix(stem)) for name, stem in stems.items()}
    counts = Counter[str]()
    for name, stem in stems.items():
        counts[stem] = max(counts[stem], numbers[name] + 1)
    servers = 1 + max(data.get("node", 0) for _, data in site.nodes(data=True))
    graph, exits = Graph(), _exits(site)
    gateways = [f"gateway{number}" for number in range(sites.count)]
    for number, gateway in enumerate(gateways):
        names = {n: f"{stem}{numbers[n] + number * counts[stem]}" for n, stem in stems.items()}
        for name, data in site.nodes(data=True):
            place = {"node": data["node"] + number * servers} if "node" in data else {}
            graph.add_node(names[name], **data | place, site=number)
        graph.add_edges_from((names[a], names[b], data) for a, b, data in site.edges(data=True))
        graph.add_node(gateway, kind="switch", site=number)
        connect(graph, [(names[name], gateway) for name in exits], Cable(inf), "gateway")
    connect(graph, list(combinations(gateways, 2)), sites.link, TIER)
    if sites.flow_limit < inf:
        for gateway in gateways:
            graph.nodes[gateway]["flow_limit"] = sites.flow_limit
    return graph


def _exits(site: Graph) -> list[str]:
    """The switches that lead to the gateway, which must be no short cut within the site."""
    nics = [name for name in site if site.nodes[name]["kind"] == "nic"]
    fabric = site.subgraph(name for name in site if site.nodes[name]["kind"] != "gpu")
    *lower, top = nx.bfs_layers(fabric, nics)
    if len(lower) > 1:
        return top
    # These are leaves. A PCIe switch is as near to the NICs, but it has GPUs on it.
    leaves = [name for name in top if all(other in fabric for other in site[name])]
    if not site.subgraph(leaves).number_of_edges():
        return leaves
    group: list[str] = []  # of a dragonfly, whose members are one hop apart already
    for leaf in leaves:
        group += [leaf] * all(leaf in site[member] for member in group)
    return group
