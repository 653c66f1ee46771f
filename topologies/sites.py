"""Equal sites, each with a fabric of its own, and a link between each two of them."""

from math import inf

import numpy as np

from topologies.blueprint import Blueprint
from topologies.hardware.cluster import Cable, Sites
from topologies.network import Ints, Network, in_order

TIER = "site-site"


def joined(site: Blueprint, sites: Sites, servers: int) -> Blueprint:
    """Return copies of one site, whose names are numbered on from site to site.

    A site's top switches reach its gateway without limit, so only the long links slow the traffic.
    """
    whole, exits = Blueprint(), _exits(site.network())
    for number in range(sites.count):
        first = whole.count
        for stem, kind, numbers in site.families:
            whole.add(stem, kind, numbers + number * len(site.by_number[stem]))
        for name, nodes, values in site.attributes:
            values = values + number * servers if name == "node" else values
            whole.describe(first + nodes, **{name: values})
        whole.cables += [each._replace(a=first + each.a, b=first + each.b) for each in site.cables]
        gateway = whole.add("gateway", "switch", np.array([number]))
        whole.connect(first + exits, gateway, Cable(inf), "gateway")
        whole.describe(np.arange(first, whole.count), site=number)
    gateways = whole.by_number["gateway"]
    a, b = np.triu_indices(sites.count, 1)
    whole.connect(gateways[a], gateways[b], sites.link, TIER)
    if sites.flow_limit < inf:
        whole.describe(gateways, flow_limit=sites.flow_limit)
    return whole


def _exits(site: Network) -> Ints:
    """The switches that lead to the gateway, which must be no short cut within the site."""
    seen, layers = site.kinds == "gpu", [np.flatnonzero(site.kinds == "nic")]
    while len(layer := layers[-1]):
        seen[layer] = True
        near = site.target[site.links_from(layer)[1]]
        layers.append(in_order(near[~seen[near]])[0])
    *lower, top, _ = layers
    if len(lower) > 1:
        return top
    # These are leaves. A PCIe switch is as near to the NICs, but it has GPUs on it.
    leaves = top[~np.isin(top, site.source[site.kinds[site.target] == "gpu"])]
    if not (np.isin(site.source, leaves) & np.isin(site.target, leaves)).any():
        return leaves
    group: list[int] = []  # of a dragonfly, whose members are one hop apart already
    for leaf in leaves.tolist():
        group += [leaf] * all(leaf in site.out[member] for member in group)
    return np.array(group)
