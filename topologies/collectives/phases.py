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
    """One stage of a collective: a latency, and then a transfer by all the flows of a pattern."""

    pattern: Pattern
    flow_bytes: float  # what each flow of the pattern moves
    latency_s: float = 0.0  # in software
    passes: int = 1  # how often the data follows the pattern's longest chain of flows
    flow_rate: float = inf  # the most that the protocol lets a flow move, bytes/s
    estimate_s: float = 0.0  # on an empty fabric of full bandwidth


@dataclass(frozen=True)
class Protocol:
    """The latencies and the efficiency of one of NCCL's protocols."""

    name: str
    extra_launch_s: float
    inside_step_s: float
    across_step_s: float
    postings: int  # that the CPU makes for each step of a ring that leaves its domain
    efficiency: float


LL = Protocol("LL", 0.0, 0.6e-6, 2.7e-6, 1, 0.5)
LL128 = Protocol("LL128", 7.4e-6, 1.9e-6, 4.0e-6, 1, 0.92)
SIMPLE = Protocol("simple", 1.8e-6, 3.4e-6, 14e-6, 3, 1.0)

LL_RATE_ACROSS = 30e9  # bytes/s; between domains the CPU limits that protocol, in published timings


def sent_share(kind: str, size: int) -> float:
    """Return the share of its buffer that a member of a ring sends: nccl-tests' busbw factor."""
    if kind in ("broadcast", "reduce", "send_recv"):
        return 1.0
    return (2 if kind == "all_reduce" else 1) * (size - 1) / size


def protocols(group: GroupTopology) -> Iterator[tuple[Protocol, str]]:
    """Yield each protocol that a group can use, with the suffix for the algorithm's name."""
    if group.fit:
        # LL128 needs stores of 128 bytes to arrive whole, which PCIe does not promise.
        usable = (LL, SIMPLE) if group.over_pcie else (LL, LL128, SIMPLE)
        yield from ((protocol, f" {protocol.name}") for protocol in usable)
    else:
        yield SIMPLE, ""


def steps_latency_s(
    group: GroupTopology, protocol: Protocol, inside: float, across: float, posted: bool = False
) -> float:
    """Return the latency of a launch, `inside` steps within domains and `across` between them.

    If the steps are `posted` to a NIC, none is quicker than the CPU that posts it.
    """
    if (fit := group.fit) is None:
        return 0.0
    inside_s = max(
        protocol.inside_step_s * fit.step_scale, posted * protocol.postings * fit.posting_s
    )
    launch_s = fit.launch_s + protocol.extra_launch_s
    return launch_s + inside * inside_s + across * protocol.across_step_s


def protocol_rate(rate: float, group: GroupTopology, protocol: Protocol) -> float:
    """Return the payload rate that a protocol reaches on links of this rate."""
    if group.fit and protocol is LL:
        limit = LL_RATE_ACROSS if len(group.domains) > 1 else group.fit.low_latency_rate
        return min(rate * protocol.efficiency, limit)
    return rate * protocol.efficiency


def phase(
    pattern: Pattern,
    flow_bytes: float,
    flow_rate: float,
    group: GroupTopology,
    latency_s: float,
    passes: int = 1,
    steps: float = inf,
) -> Phase:
    """Build a phase, adding the local copy and the pipeline fill that every algorithm pays.

    `flow_rate` is what idle links would allow.
    """
    if (fit := group.fit) is None:
        return Phase(pattern, flow_bytes, 0.0, passes, inf, flow_bytes / flow_rate)
    if len(group.domains) == 1:
        flow_rate /= 1 + fit.local_copy / steps
    transfer_s = flow_bytes / flow_rate
    latency_s += fit.pipeline_fill * sqrt(latency_s * transfer_s)
    return Phase(pattern, flow_bytes, latency_s, passes, flow_rate, latency_s + transfer_s)
