"""One collective on an otherwise empty cluster, as nccl-tests would time it."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from schedules.ops import Instruction, Program, Transfer, Workload
from simulator import units
from simulator.engine.fold.traffic import plan_of
from simulator.engine.inputs import NS, Conditions, Placed
from simulator.errors import refuse
from simulator.outcome.links import LinkTraffic
from simulator.scenario.resolve.hardware import Hardware
from simulator.scenario.schema.fields import argument, choose
from simulator.simulation.placed import run_jobs
from topologies.collectives.plans import ALGORITHMS, KINDS, sent_share


@dataclass(frozen=True)
class Timing:
    """Bandwidths are in bytes/s, as nccl-tests defines them, and None if it takes no time."""

    kind: str
    size_bytes: float
    ranks: int
    algorithm: str
    time_s: float
    algorithm_bandwidth: float | None
    bus_bandwidth: float | None
    limiting_link: str | None  # the one that is busy for longest
    limiting_tier: str | None
    limiting_utilization: float | None  # payload over line rate; low where latency rules


def time_collective(
    kind: str,
    size: Any,
    hardware: Hardware,
    ranks: Iterable[int] | None = None,
    algorithm: str | None = None,
) -> Timing:
    """Replays one collective among these GPUs, or among all of them."""
    kind = argument("kind", lambda name: choose(name, KINDS), kind)
    size_bytes = argument("size", units.message_bytes, size)
    if not 0 < size_bytes <= 1e15:
        raise refuse("size", f"{units.shown(size)} is out of range", "write it like 1GiB")
    gpus = _members(kind, hardware.gpus, ranks)
    if algorithm:
        algorithm = argument("algorithm", lambda name: choose(name, ALGORITHMS), algorithm)
        hardware = replace(hardware, routing=replace(hardware.routing, algorithm=algorithm))

    op = Transfer(name=kind, kind=kind, size_bytes=size_bytes, role="all", axis="dp")
    ops = [op, replace(op, receives=True)] if kind == "send_recv" else [op]
    everyone = np.arange(len(gpus))
    programs = tuple(Program((Instruction(each),)) for each in ops)
    workload = Workload(programs, everyone % len(ops), {"all": everyone[None]})
    record = run_jobs(hardware.router(), [Placed(workload, np.array(gpus))], Conditions())
    shape = record.system.ranks[0].channels["all", False].topology
    if (
        algorithm
        and len(gpus) > 1
        and (
            kind in ("all_to_all", "send_recv")
            or not any(ALGORITHMS[algorithm](kind, size_bytes, shape))
        )
    ):
        raise refuse(
            "algorithm", f"{algorithm} cannot run this {kind} on these GPUs", "leave it out"
        )

    time_s, network = record.end_ns / NS, record.system.network
    links = LinkTraffic(record)
    link = links.busiest
    rate = size_bytes / time_s if time_s else None
    return Timing(
        kind,
        size_bytes,
        len(gpus),
        plan_of(op, shape).algorithm,
        time_s,
        rate,
        rate and rate * sent_share(kind, len(gpus)),
        None if link is None else network.link_name(link),
        None if link is None else network.tier_names[network.tier[link]],
        None if link is None else float(links.utilization_of([link])[0]),
    )


def first_of_each_node(hardware: Hardware, per_node: int) -> list[int]:
    """The first `per_node` GPUs of every node."""
    most = max(map(len, hardware.nodes))
    if not 1 <= per_node <= most:
        raise refuse("ranks per node", f"{per_node} is out of range", f"use 1 to {most}")
    return [gpu for node in hardware.nodes for gpu in node[:per_node]]


def _members(kind: str, gpus: int, ranks: Iterable[int] | None) -> list[int]:
    members = list(range(gpus))
    if ranks is not None:
        members = argument("ranks", lambda given: list(map(units.whole, given)), ranks)
    if not members or len(set(members)) < len(members) or not all(0 <= m < gpus for m in members):
        raise refuse(
            "ranks", "are not distinct GPUs of the cluster", f"choose from 0 to {gpus - 1}"
        )
    if kind == "send_recv" and len(members) < 2:
        raise refuse("ranks", "a send_recv needs two", "add a GPU")
    return members[:2] if kind == "send_recv" else members
