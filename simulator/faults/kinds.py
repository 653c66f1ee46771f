"""The kinds of fault. Each is a function that gives an `Effect`, and is listed in `KINDS`."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from math import inf

import numpy as np

from simulator.errors import refuse
from simulator.faults.targets import Targets, cable_of, cut_off, gpus_at, ranks_of
from simulator.scenario.schema.faults import Fault
from simulator.units import format_bytes
from topologies.network import Floats

_CRAWL = 0.05  # jitter never slows a GPU below this


@dataclass(frozen=True, eq=False)
class Effect:
    """What a fault does while it lasts: the speeds of GPUs and the capacities of links."""

    label: str
    gpu_speed: Mapping[int, float] = field(default_factory=dict)
    link_capacity: Mapping[int, float] = field(default_factory=dict)
    jitter: Floats | None = None
    slack: Floats | None = None  # the part of the jitter that a healthy step already allows for
    gpus: Sequence[int] = ()  # that it affects directly, for plots to show

    @property
    def slows_gpus(self) -> bool:
        return self.jitter is not None or any(speed != 1 for speed in self.gpu_speed.values())


def _straggler(fault: Fault, targets: Targets) -> Effect:
    name, gpus = ranks_of(fault, targets)
    speeds = dict.fromkeys(gpus, 1 / fault.slowdown)
    return Effect(f"{name} slowed by {fault.slowdown:g}×", speeds, gpus=gpus)


def _slow_link(fault: Fault, targets: Targets) -> Effect:
    name, links = cable_of(fault, targets)
    network, (amount, is_share) = targets.network, fault.bandwidth
    if is_share and network.bandwidth[links[0]] == inf:
        raise refuse(
            "bandwidth", f"{name} is unlimited", "give a rate, or set cluster.nic_bandwidth"
        )
    capacity, planes = {}, len(links) // 2  # a split NIC's rate is that of all its cables
    for link in links:
        line, payload = planes * network.bandwidth[link], network.capacity[link]
        share = amount if is_share else amount / line
        if share > 1:
            raise refuse(
                "bandwidth", f"{name} has only {format_bytes(line)}/s", "give less, or a share"
            )
        if share < 1:
            capacity[link] = float(amount / planes if line == inf else payload * share)
    left = f"{100 * amount:g}%" if is_share else f"{format_bytes(amount)}/s"
    return Effect(f"{name} at {left}", {}, capacity, gpus=gpus_at(network, links))


def _link_down(fault: Fault, targets: Targets) -> Effect:
    name, links = cable_of(fault, targets)
    return Effect(
        f"{name} down", {}, dict.fromkeys(links, 0.0), gpus=gpus_at(targets.network, links)
    )


def _switch_down(fault: Fault, targets: Targets) -> Effect:
    node = targets.node("switch", fault.switch or "", "switch")
    return Effect(f"{targets.network.names[node]} down", {}, cut_off(targets.network, [node]))


def _gpu_down(fault: Fault, targets: Targets) -> Effect:
    if fault.until is not None:
        raise refuse("until", "a dead GPU does not come back", "remove it, or use a straggler")
    name, gpus = ranks_of(fault, targets)
    links = cut_off(targets.network, [targets.network.gpu_nodes[gpu] for gpu in gpus])
    return Effect(f"{name} dead", dict.fromkeys(gpus, 0.0), links, gpus=gpus)


def _jitter(fault: Fault, targets: Targets) -> Effect:
    speeds = np.ones((len(targets.network.gpu_nodes), targets.steps))
    for step in range(targets.steps):
        draws = np.random.default_rng([*targets.seed, step]).standard_normal(len(targets.gpus))
        speeds[targets.gpus, step] = np.maximum(np.exp(fault.sigma * draws), _CRAWL)
    return Effect(f"jitter of {100 * fault.sigma:g}%", jitter=speeds if fault.sigma else None)


# Each kind's effect, and the keys that it needs; a|b is either one.
KINDS: Mapping[str, tuple[Callable[[Fault, Targets], Effect], str]] = {
    "straggler": (_straggler, "rank slowdown"),
    "slow_link": (_slow_link, "nic|link bandwidth"),
    "link_down": (_link_down, "nic|link"),
    "switch_down": (_switch_down, "switch"),
    "gpu_down": (_gpu_down, "rank"),
    "jitter": (_jitter, "sigma"),
}
