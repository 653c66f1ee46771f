"""What can go wrong in a job, how often, and which nodes it takes."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from statistics import fmean
from typing import Literal, NamedTuple

import numpy as np

from simulator.scenario.schema.reliability import Reliability
from simulator.simulation.sources import AnySetup
from simulator.studies.goodput.extent import extent_of
from simulator.studies.goodput.racks import Rack
from topologies.network import Network

Effect = Literal["stop", "software", "slow", "corrupt"]  # `software` stops it, but takes no node

# The Llama 3 paper (arXiv:2407.21783), table 5: unexpected interruptions in 54 days. The component
# that each cause scales with is our reading, and the counts assume all 16,384 GPUs throughout.
LLAMA3_DURATION_S = 54 * 86400.0
LLAMA3_COMPONENTS = {"gpu": 16384, "node": 2048, "nic": 16384, "switch": 1024}
LLAMA3: Mapping[str, tuple[int, str, Effect]] = {
    "faulty GPU": (148, "gpu", "stop"),
    "HBM3": (72, "gpu", "stop"),
    "software bug": (54, "node", "software"),
    "network switch or cable": (35, "switch", "stop"),
    "host maintenance": (32, "node", "stop"),
    "GPU SRAM": (19, "gpu", "stop"),
    "GPU system processor": (17, "gpu", "stop"),
    "NIC": (7, "nic", "stop"),
    "NCCL watchdog timeout": (7, "node", "software"),
    "silent data corruption": (6, "gpu", "corrupt"),
    "GPU thermal interface or sensor": (6, "gpu", "stop"),
    "SSD": (3, "node", "stop"),
    "power supply": (3, "node", "stop"),
    "server chassis": (2, "node", "stop"),
    "IO expansion board": (2, "node", "stop"),
    "dependency": (2, "node", "software"),
    "CPU": (2, "node", "stop"),
    "system memory": (2, "node", "stop"),
}
_CAUSES = {"job": "failure", "gpu": "GPU", "node": "node", "nic": "NIC", "switch": "switch"}
# No rate is published for racks. Each of their switch trays is assumed to fail as a leaf does.
_SWITCH_TRAY_MTBF_S = (
    LLAMA3_DURATION_S * LLAMA3_COMPONENTS["switch"] / LLAMA3["network switch or cable"][0]
)


class Loss(NamedTuple):
    """The nodes that one failure takes out of the job."""

    nodes: int
    every_copy: bool  # of some part of the model, so that no peer has it
    is_rack: bool = False  # the rack's spare nodes go with it


@dataclass(frozen=True)
class FailureMode:
    """One cause of failure, with its effect and its rate."""

    cause: str
    effect: Effect
    rate_per_s: float  # in the whole job
    losses: Mapping[Loss, int]  # with the number of components that would cause each


Components = dict[str, Counter[Loss]]


def components_of(setup: AnySetup, network: Network, racks: Iterable[frozenset[int]]) -> Components:
    """Count the job's GPUs, nodes, NICs, leaves and racks, by the loss that each would cause."""
    node_of = {gpu: node for node, gpus in enumerate(setup.hardware.nodes) for gpu in gpus}
    served: dict[str, dict[int, set[int]]] = {kind: defaultdict(set) for kind in LLAMA3_COMPONENTS}
    for gpu in setup.gpus:
        node, vertex = node_of[gpu], network.gpu_nodes[gpu]
        served["gpu"][gpu].add(node)
        served["node"][node].add(node)
        inside = network.neighbours(vertex, "switch")
        shared = (nic for switch in inside for nic in network.neighbours(switch, "nic"))
        for nic in network.neighbours(vertex, "nic") or shared:
            served["nic"][nic].add(node)
            for leaf in set(network.neighbours(nic, "switch")).difference(inside):
                served["switch"][leaf].add(node)

    if len(served["node"]) == 1:
        served["switch"].clear()  # its traffic never reaches one

    # The nodes that hold each part of the model, found by any one of them.
    nodes = np.array([node_of[gpu] for gpu in setup.gpus])
    mesh = extent_of(setup).mesh
    holders = defaultdict(set)
    for grid in (mesh.grid.reshape(mesh.pp, -1, mesh.tp), *[mesh.expert_grid] * (mesh.ep > 1)):
        for row in np.moveaxis(nodes[grid], 1, -1).reshape(-1, grid.shape[1]).tolist():
            holders[row[0]].add(frozenset(row))

    def loss(lost: set[int]) -> Loss:
        return Loss(len(lost), any(part <= lost for node in lost for part in holders.get(node, ())))

    components = {kind: Counter(map(loss, each.values())) for kind, each in served.items()}
    return components | {"rack": Counter(loss({*rack})._replace(is_rack=True) for rack in racks)}


def failure_modes_of(
    section: Reliability, components: Components, racks: tuple[Rack, ...]
) -> tuple[FailureMode, ...]:
    """List the failure modes of a scenario, with their rates for the job's components."""
    failure_modes = []
    for cause, effect, kind, mtbf_s in _rows(section, racks):
        losses = components["node" if kind == "job" else kind]
        if count := 1 if kind == "job" else losses.total():
            taken = {Loss(0, False): 1} if effect == "software" else losses
            failure_modes.append(FailureMode(cause, effect, count / mtbf_s, taken))
    return tuple(failure_modes)


def uses_preset(section: Reliability) -> bool:
    """Whether Llama 3's rates apply: they do if they are named, or if no rate is given."""
    failures = section.failures
    is_given = any(getattr(failures, f"{kind}_mtbf") for kind in (*_CAUSES, "rack"))
    return failures.preset == "llama3" or not (failures.preset or is_given)


def _rows(
    section: Reliability, racks: tuple[Rack, ...]
) -> Iterator[tuple[str, Effect, str, float]]:
    """A cause, its effect, its kind of component, and the MTBF of one of those."""
    failures = section.failures
    own = {kind: mtbf_s for kind in _CAUSES if (mtbf_s := getattr(failures, f"{kind}_mtbf"))}
    if uses_preset(section):
        for cause, (count, kind, effect) in LLAMA3.items():
            yield cause, effect, kind, LLAMA3_DURATION_S * LLAMA3_COMPONENTS[kind] / count
    if failures.rack_mtbf:
        yield "rack", "stop", "rack", failures.rack_mtbf
    elif racks and uses_preset(section):
        yield "rack", "stop", "rack", _SWITCH_TRAY_MTBF_S / fmean(r.switch_trays for r in racks)
    for kind, mtbf_s in own.items():
        yield _CAUSES[kind], "stop", kind, mtbf_s
    for kind in ("job", "gpu"):
        if mtbf_s := getattr(section.slowdowns, f"{kind}_mtbf"):
            yield "slowdown", "slow", kind, mtbf_s
        if mtbf_s := getattr(section.corruption, f"{kind}_mtbf"):
            yield "silent data corruption", "corrupt", kind, mtbf_s
