"""What a phase of a collective costs in software, beside the links that it loads.

The protocols and their steps follow NCCL's cost model (src/graph/tuning.cc, version 2.30). The
constants that were fitted to measurements are in each GPU's `CollectiveFit`.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from math import inf, sqrt

from topologies.collectives.groups import GroupTopology
from topologies.collectives.patterns import Pattern


@dataclass(frozen=True)
class Phase:
    """A latency, and then one fluid transfer."""

    pattern: Pattern
    flow_bytes: float  # what each flow of the pattern moves
    latency_s: float = 0.0  # in software
    hops: float = 1.0  # how many flows' wire latencies are paid in turn
    flow_rate: float = inf  # the most that the protocol lets a flow move, bytes/s
    estimate_s: float = 0.0  # on an empty fabric of full bandwidth


@dataclass(frozen=True)
class Protocol:
    name: str
    extra_launch_s: float
    inside_step_s: float
    across_step_s: float
    postings: int  # that the CPU makes for each step of a ring that leaves its domain
    efficiency: float


LL = Protocol("LL", 0.0, 0.6e-6, 2.7e-6, 1, 0.5)
LL128 = Protocol("LL128", 7.4e-6, 1.9e-6, 4.0e-6, 1, 0.92)
SIMPLE = Protocol("simple", 1.8e-6, 3.4e-6, 14e-6, 3, 1.0)

LL_RATE_ACROSS = 30e9  # bytes/s; between domains the CPU limits that protocol


def sent_share(kind: str, size: int) -> float:
    """What a member sends on a ring, over the buffer's size: nccl-tests' bus-bandwidth factor."""
    if kind in ("broadcast", "reduce", "send_recv"):
        return 1.0
    return (2 if kind == "all_reduce" else 1) * (size - 1) / size


def protocols(shape: GroupTopology) -> Iterator[tuple[Protocol, str]]:
    """Each with the suffix that it gives an algorithm's name."""
    if shape.fit:
        yield from ((protocol, f" {protocol.name}") for protocol in (LL, LL128, SIMPLE))
    else:
        yield SIMPLE, ""


def steps_s(
    shape: GroupTopology, protocol: Protocol, inside: float, across: float, posted: bool = False
) -> float:
    """The latency of a launch and so many steps within domains and between them.

    Where every step is `posted` to a NIC, none is quicker than the CPU that posts it.
    """
    if (fit := shape.fit) is None:
        return 0.0
    inside_s = max(
        protocol.inside_step_s * fit.step_scale, posted * protocol.postings * fit.posting_s
    )
    launch_s = fit.launch_s + protocol.extra_launch_s
    return launch_s + inside * inside_s + across * protocol.across_step_s


def slowed(rate: float, shape: GroupTopology, protocol: Protocol) -> float:
    """What a protocol leaves of a member's rate."""
    if shape.fit and protocol is LL:
        limit = LL_RATE_ACROSS if len(shape.domains) > 1 else shape.fit.low_latency_rate
        return min(rate * protocol.efficiency, limit)
    return rate * protocol.efficiency


def phase(
    pattern: Pattern,
    flow_bytes: float,
    flow_rate: float,
    shape: GroupTopology,
    latency_s: float,
    hops: float,
    steps: float = inf,
) -> Phase:
    """With the costs that every algorithm has. `flow_rate` is what empty links would allow."""
    if (fit := shape.fit) is None:
        return Phase(pattern, flow_bytes, 0.0, hops, inf, flow_bytes / flow_rate)
    if len(shape.domains) == 1:
        flow_rate /= 1 + fit.local_copy / steps
    transfer_s = flow_bytes / flow_rate
    latency_s += fit.pipeline_fill * sqrt(latency_s * transfer_s)
    return Phase(pattern, flow_bytes, latency_s, hops, flow_rate, latency_s + transfer_s)
