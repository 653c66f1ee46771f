"""Racks: scale-up domains of several nodes, in which only a node of the same rack is a spare."""

from collections import Counter
from typing import NamedTuple

from simulator.simulation.sources import AnySetup
from topologies.hardware.cluster import Cluster
from topologies.hardware.presets import CLUSTERS
from topologies.network import Network

# An NVL72 rack has nine switch trays, whose chips have a port for each of its 72 GPUs.
_GPUS_PER_SWITCH_TRAY, _NVSWITCH_PORTS = 8, 72


class Rack(NamedTuple):
    """A rack's nodes that the job uses, those that it leaves free, and the GPUs of both."""

    used: int
    free: int
    gpus: int

    @property
    def switch_trays(self) -> float:
        """A domain that outgrows one tier of switches needs three times as many for each GPU."""
        return self.gpus / _GPUS_PER_SWITCH_TRAY * (3 if self.gpus > _NVSWITCH_PORTS else 1)


def racks_of(setup: AnySetup, network: Network) -> dict[frozenset[int], Rack]:
    """Find the job's racks, each by the job's nodes in it. Plain nodes and tori have none."""
    if network.coords.size or "nic" not in network.kinds:
        return {}
    nodes, domains = setup.hardware.nodes, network.domain.tolist()
    own, others = set(setup.gpus), {gpu for job in setup.neighbours for gpu in job.gpus}
    present = Counter(domains[gpus[0]] for gpus in nodes)
    taken = Counter(domains[gpus[0]] for gpus in nodes if {*gpus} & own or {*gpus} & others)
    used: dict[int, set[int]] = {}
    for node, gpus in enumerate(nodes):
        if own.intersection(gpus):
            used.setdefault(domains[gpus[0]], set()).add(node)
    racks, built = {}, _nodes_per_rack(setup)
    for domain, members in used.items():
        size = built or present[domain]
        gpus_in_rack = size * len(nodes[min(members)])
        racks[frozenset(members)] = Rack(len(members), size - taken[domain], gpus_in_rack)
    return racks if built > 1 or max(present[domain] for domain in used) > 1 else {}


def _nodes_per_rack(setup: AnySetup) -> int:
    """Count a preset's segment with its share of the nodes that the segments leave over.

    A user's graph shows all of its nodes, so this is then 0.
    """
    cluster, preset = setup.hardware.described, setup.scenario.cluster.preset
    if not (isinstance(cluster, Cluster) and preset):
        return 0
    segment = cluster.gpus_per_domain or cluster.gpus_per_node
    if segment == cluster.gpus_per_node:
        return 1
    whole = max(segment, CLUSTERS[preset].gpus_per_domain or 0)
    return whole // (whole // segment) // cluster.gpus_per_node


def resized(racks: tuple[Rack, ...], nodes: int) -> tuple[Rack, ...]:
    """Spread a job of so many nodes over racks like the fullest of these."""
    if not racks:
        return ()
    full = max(racks)
    count, rest = divmod(nodes, full.used)
    last = full._replace(used=rest, free=full.free + full.used - rest)
    return (full,) * count + (last,) * bool(rest)
