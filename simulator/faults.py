"""A scenario's `faults` as the periods that the engine replays.

To add a kind of fault, write a function that gives its `Effect`, and name it in `KINDS`.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from math import inf
from typing import NamedTuple

import numpy as np

from simulator.engine.inputs import Conditions, Period, to_ns
from simulator.errors import Problem, ScenarioError, refuse, suggest
from simulator.scenario.fault_schema import Fault
from simulator.scenario.fields import choose
from simulator.scenario.setup import Setup
from simulator.scenario.units import format_bytes, shown
from topologies.network import Floats, Network

_CRAWL = 0.05  # jitter never slows a GPU below this
_SLOWEST = 1e-6  # nor do stragglers together, so that the clock stays within 64 bits


@dataclass(frozen=True, eq=False)
class Effect:
    label: str
    gpu_speed: Mapping[int, float] = field(default_factory=dict)
    link_capacity: Mapping[int, float] = field(default_factory=dict)
    jitter: Floats | None = None
    gpus: Sequence[int] = ()  # at which it strikes, for plots to show


class Strike(NamedTuple):
    fault: Fault
    effect: Effect


class _Scene(NamedTuple):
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


def _cable(fault: Fault, scene: _Scene) -> tuple[str, list[int]]:
    """A name for the cable that the fault names, and its links."""
    network = scene.network
    if fault.nic is not None:
        gpu = network.gpu_nodes[scene.gpu("nic", fault.nic)]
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
    else:
        if len(fault.link or ()) != 2:
            raise refuse("link", "should name two nodes", "write it like [leaf0, spine3]")
        a, b = (
            scene.node("link", name, "gpu", "nic", "switch", "host") for name in fault.link or ()
        )
        if b not in network.out[a]:
            near = _ranges([network.names[other] for other in network.out[a]])
            cause = f"no cable joins {network.names[a]} and {network.names[b]}"
            raise refuse("link", cause, f"{network.names[a]} is joined to {near}")
    return f"{network.names[a]} – {network.names[b]}", network.cables([(a, b)])


def _gpus_at(network: Network, links: list[int]) -> list[int]:
    """The GPUs at the ends of a cable, or behind a NIC there."""
    ends = set(network.source[links].tolist())
    nics = [end for end in ends if network.kinds[end] == "nic"]
    ends.update(gpu for nic in nics for gpu in network.neighbours(nic, "gpu"))
    return [gpu for gpu, node in enumerate(network.gpu_nodes) if node in ends]


def _ranks(fault: Fault, scene: _Scene) -> tuple[str, list[int]]:
    ranks = fault.rank or []
    name = f"rank{'s' * (len(ranks) > 1)} {', '.join(map(str, ranks))}"
    name = name if len(ranks) <= 3 else f"{len(ranks):,} ranks"
    return name, [scene.gpu("rank", rank) for rank in ranks]


def _straggler(fault: Fault, scene: _Scene) -> Effect:
    name, gpus = _ranks(fault, scene)
    speeds = dict.fromkeys(gpus, 1 / fault.slowdown)
    return Effect(f"{name} {fault.slowdown:g}× slower", speeds, gpus=gpus)


def _slow_link(fault: Fault, scene: _Scene) -> Effect:
    name, links = _cable(fault, scene)
    network, (amount, is_share) = scene.network, fault.bandwidth
    if is_share and network.bandwidth[links[0]] == inf:
        raise refuse(
            "bandwidth", f"{name} is unlimited", "give a rate, or set cluster.nic_bandwidth"
        )
    capacity = {}
    for link in links:
        line, payload = network.bandwidth[link], network.capacity[link]
        share = amount if is_share else amount / line
        if share > 1:
            raise refuse(
                "bandwidth", f"{name} has only {format_bytes(line)}/s", "give less, or a share"
            )
        capacity[link] = float(amount if line == inf else payload * share)
    left = f"{100 * amount:g}%" if is_share else f"{format_bytes(amount)}/s"
    return Effect(f"{name} at {left}", {}, capacity, gpus=_gpus_at(network, links))


def _link_down(fault: Fault, scene: _Scene) -> Effect:
    name, links = _cable(fault, scene)
    return Effect(
        f"{name} down", {}, dict.fromkeys(links, 0.0), gpus=_gpus_at(scene.network, links)
    )


def _cut_off(network: Network, nodes: Sequence[int]) -> dict[int, float]:
    return dict.fromkeys(network.cables((a, b) for a in nodes for b in network.out[a]), 0.0)


def _switch_down(fault: Fault, scene: _Scene) -> Effect:
    node = scene.node("switch", fault.switch or "", "switch")
    return Effect(f"{scene.network.names[node]} down", {}, _cut_off(scene.network, [node]))


def _gpu_down(fault: Fault, scene: _Scene) -> Effect:
    if fault.until is not None:
        raise refuse("until", "a dead GPU does not come back", "remove it, or use a straggler")
    name, gpus = _ranks(fault, scene)
    links = _cut_off(scene.network, [scene.network.gpu_nodes[gpu] for gpu in gpus])
    return Effect(f"{name} dead", dict.fromkeys(gpus, 0.0), links, gpus=gpus)


def _jitter(fault: Fault, scene: _Scene) -> Effect:
    speeds = np.ones((len(scene.network.gpu_nodes), scene.steps))
    for step in range(scene.steps):
        draws = np.random.default_rng([*scene.seed, step]).standard_normal(len(scene.gpus))
        speeds[scene.gpus, step] = np.maximum(np.exp(fault.sigma * draws), _CRAWL)
    return Effect(f"jitter of {100 * fault.sigma:g}%", jitter=speeds if fault.sigma else None)


# Each kind's effect, and the keys that it needs; a|b is either one.
KINDS: Mapping[str, tuple[Callable[[Fault, _Scene], Effect], str]] = {
    "straggler": (_straggler, "rank slowdown"),
    "slow_link": (_slow_link, "nic|link bandwidth"),
    "link_down": (_link_down, "nic|link"),
    "switch_down": (_switch_down, "switch"),
    "gpu_down": (_gpu_down, "rank"),
    "jitter": (_jitter, "sigma"),
}


def strikes_of(setup: Setup, network: Network) -> list[Strike]:
    setups, strikes, problems = (setup, *setup.neighbours), [], []
    steps = setup.scenario.steps + max(each.warmup_steps for each in setups)
    for number, fault in enumerate(setup.scenario.faults):
        try:
            if fault.job >= len(setups):
                raise refuse("job", f"there is no job {fault.job}", f"use 0 to {len(setups) - 1}")
            scene = _Scene(network, setups[fault.job].gpus, steps, (setup.scenario.seed, number))
            strikes.append(Strike(fault, _checked(fault)(fault, scene)))
        except ScenarioError as error:
            problems += [
                p._replace(key=f"faults.{number}.{p.key or 'kind'}") for p in error.problems
            ]
    if problems:
        raise ScenarioError(*problems)
    return strikes


def _checked(fault: Fault) -> Callable[[Fault, _Scene], Effect]:
    kind = choose(fault.kind, KINDS)
    effect, needed = KINDS[kind]
    given = {name for name, value in fault.given().items() if value != []} - {
        "kind",
        "at",
        "until",
        "job",
    }
    if extra := sorted(given - set(needed.replace("|", " ").split())):
        raise refuse(
            extra[0],
            f"means nothing to a {kind}",
            suggest(extra[0], needed.replace("|", " ").split()),
        )
    for options in (need.split("|") for need in needed.split()):
        if len(given.intersection(options)) != 1:
            raise refuse(options[0], f"a {kind} needs {' or '.join(options)}", "give one")
    if fault.until is not None and fault.until <= fault.at:
        raise refuse(
            "until", "is not after `at`", "give the time at which the fault ends, not its length"
        )
    return effect


def conditions_of(strikes: Sequence[Strike], timeout_s: float) -> Conditions:
    spans = [(to_ns(f.at), inf if f.until is None else to_ns(f.until)) for f, _ in strikes]
    periods = []
    for start_ns in sorted({0, *(int(time) for span in spans for time in span if time < inf)}):
        speeds: dict[int, float] = {}
        capacities: dict[int, float] = {}
        jitter = None
        for (_, effect), (at_ns, until_ns) in zip(strikes, spans):
            if at_ns <= start_ns < until_ns:
                speeds |= {g: s * speeds.get(g, 1) for g, s in effect.gpu_speed.items()}
                capacities |= {
                    k: min(c, capacities.get(k, inf)) for k, c in effect.link_capacity.items()
                }
                if effect.jitter is not None:
                    jitter = effect.jitter if jitter is None else jitter * effect.jitter
        speeds = {gpu: speed and max(speed, _SLOWEST) for gpu, speed in speeds.items()}
        periods.append(Period(start_ns, capacities, speeds, jitter))
    return Conditions(tuple(periods), to_ns(timeout_s))


def late_faults(strikes: Sequence[Strike], end_ns: int) -> list[Problem]:
    return [
        Problem(f"faults.{number}.at", "has no effect: the run has ended by then", "raise `steps`")
        for number, (fault, _) in enumerate(strikes)
        if to_ns(fault.at) >= end_ns
    ]
