"""A fault's targets: the ranks, cables and switches that it names, found in the graph."""

from collections.abc import Sequence
from typing import NamedTuple

from simulator.errors import refuse
from simulator.scenario.schema.faults import Fault
from simulator.units import shown
from topologies.network import Network


class Targets(NamedTuple):
    """The cluster and the job in which a fault's targets are looked up."""

    network: Network
    gpus: Sequence[int]  # of the ranks of the fault's job
    steps: int
    seed: tuple[int, int]

    def gpu(self, key: str, rank: int) -> int:
        if rank >= len(self.gpus):
            raise refuse(key, f"there is no rank {rank}", f"use 0 to {len(self.gpus) - 1}")
        return self.gpus[rank]

    def node(self, key: str, name: str, *kinds: str) -> int:
        network = self.network
        known = {n.lower(): i for i, n in enumerate(network.names) if network.kinds[i] in kinds}
        if name.lower() not in known:
            names = _ranges([network.names[node] for node in known.values()])
            cause = f"there is no {kinds[0] if len(kinds) == 1 else 'node'} {shown(name)}"
            raise refuse(key, cause, f"use {names}" if names else "name a link instead")
        return network.number.get(name, known[name.lower()])


def _ranges(names: list[str]) -> str:
    """Names such as leaf0 to leaf31, in a few words."""
    stems: dict[str, list[str]] = {}
    for name in sorted(names, key=lambda name: (len(name), name)):
        stems.setdefault(name.rstrip("0123456789"), []).append(name)
    parts = []
    for stem, own in stems.items():
        first, last = (int(name.removeprefix(stem)[:18] or 0) for name in (own[0], own[-1]))
        if len(own) > 2 and last - first == len(own) - 1:
            parts.append(f"{own[0]} to {own[-1]}")
        else:
            parts += own if len(own) <= 4 else [*own[:3], "…", own[-1]]
    return ", ".join(parts[:16] + ["…"] * (len(parts) > 16))


def cable_of(fault: Fault, targets: Targets) -> tuple[str, list[int]]:
    """A name for the cable that the fault names, and its links."""
    network = targets.network
    if fault.nic is not None:
        gpu = network.gpu_nodes[targets.gpu("nic", fault.nic)]
        inside = network.neighbours(gpu, "switch")
        nics = [nic for owner in (gpu, *inside) for nic in network.neighbours(owner, "nic")]
        cables = [
            (n, far)
            for n in nics
            for far in network.neighbours(n, "switch", "nic")
            if far not in inside
        ]
        if not cables:
            near = _ranges([network.names[other] for other in network.out[gpu]])
            fix = f"name a link instead: {network.names[gpu]} is joined to {near}"
            raise refuse("nic", f"rank {fault.nic} has no NIC", fix)
        a, b = cables[0]
        cables = [cable for cable in cables if cable[0] == a]  # one for each plane
    else:
        if len(fault.link or ()) != 2:
            raise refuse("link", "should name two nodes", "write it like [leaf0, spine3]")
        a, b = (
            targets.node("link", name, "gpu", "nic", "switch", "host") for name in fault.link or ()
        )
        if b not in network.out[a]:
            near = _ranges([network.names[other] for other in network.out[a]])
            cause = f"no cable joins {network.names[a]} and {network.names[b]}"
            raise refuse("link", cause, f"{network.names[a]} is joined to {near}")
        cables = [(a, b)]
    ends = ", ".join(network.names[far] for _, far in cables)
    return f"{network.names[a]} – {ends}", network.cables(cables)


def gpus_at(network: Network, links: list[int]) -> list[int]:
    """The GPUs at the ends of a cable, or behind a NIC there."""
    ends = set(network.source[links].tolist())
    nics = [end for end in ends if network.kinds[end] == "nic"]
    ends.update(gpu for nic in nics for gpu in network.neighbours(nic, "gpu"))
    return [gpu for gpu, node in enumerate(network.gpu_nodes) if node in ends]


def ranks_of(fault: Fault, targets: Targets) -> tuple[str, list[int]]:
    """A name for the ranks that the fault names, and their GPUs."""
    ranks = fault.rank or []
    name = f"rank{'s' * (len(ranks) > 1)} {', '.join(map(str, ranks))}"
    name = name if len(ranks) <= 3 else f"{len(ranks):,} ranks"
    return name, [targets.gpu("rank", rank) for rank in ranks]


def cut_off(network: Network, nodes: Sequence[int]) -> dict[int, float]:
    """A capacity of zero for every link of these nodes."""
    return dict.fromkeys(network.cables((a, b) for a in nodes for b in network.out[a]), 0.0)
