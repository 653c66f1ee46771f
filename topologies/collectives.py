"""A collective as phases, each a latency and then one fluid transfer.

The latencies and protocols follow NCCL's own cost model (src/graph/tuning.cc, version 2.30).
"""

from dataclasses import dataclass
from math import inf

from topologies.groups import Shape
from topologies.patterns import AllToAll, HostCopy, Pattern, PointToPoint, Ring


@dataclass(frozen=True)
class Phase:
    pattern: Pattern
    flow_bytes: float  # what each flow of the pattern moves
    latency_s: float = 0.0  # in software
    hops: float = 1.0  # how many flows' wire latencies are paid in turn
    flow_rate: float = inf  # the most that the protocol lets a flow move, bytes/s


@dataclass(frozen=True)
class Plan:
    algorithm: str
    phases: tuple[Phase, ...]
    sent_bytes: float = 0.0  # by the mean member; a ring's volume, whatever the algorithm
    estimate_s: float = 0.0  # on an empty, full-bandwidth fabric: what the choice is made by
    sms: int = 0  # borrowed from each member while it runs


@dataclass(frozen=True)
class _Protocol:
    name: str
    extra_launch_s: float
    inside_step_s: float
    across_step_s: float
    efficiency: float


_LL = _Protocol("LL", 0.0, 0.6e-6, 2.7e-6, 0.5)
_LL128 = _Protocol("LL128", 7.4e-6, 1.9e-6, 4.0e-6, 0.92)
_SIMPLE = _Protocol("simple", 1.8e-6, 3.4e-6, 14e-6, 1.0)

SMS_ON_SCALE_UP = 16  # NCCL runs a channel on each SM that it borrows
SMS_ON_ONE_NIC = 4


def sent_share(kind: str, size: int) -> float:
    """What a member sends on a ring, over the buffer's size: nccl-tests' bus-bandwidth factor."""
    if kind in ("broadcast", "reduce", "send_recv"):
        return 1.0
    return (2 if kind == "all_reduce" else 1) * (size - 1) / size


def plan(kind: str, size_bytes: float, shape: Shape, exchange: AllToAll | None = None) -> Plan:
    """The quickest way to run a collective. `size_bytes` is the whole buffer, as in nccl-tests."""
    if kind in ("to_host", "from_host"):
        return Plan("copy", (Phase(HostCopy(kind == "to_host"), size_bytes),))
    if shape.size == 1:
        return Plan("none", ())
    if kind == "send_recv":
        phase = Phase(PointToPoint(), size_bytes, _direct_latency_s(shape))
        return Plan("direct", (phase,), size_bytes)
    if kind == "all_to_all":
        exchange = exchange or AllToAll()
        phase = Phase(exchange, size_bytes / shape.size, _direct_latency_s(shape))
        sent_bytes = size_bytes * exchange.sent_share(shape)
        return Plan("direct", (phase,), sent_bytes, sms=SMS_ON_SCALE_UP)
    protocols = (_LL, _LL128, _SIMPLE) if shape.fit else (_SIMPLE,)
    plans = [_ring(kind, size_bytes, shape, protocol) for protocol in protocols]
    return min(plans, key=lambda plan: plan.estimate_s)


def _direct_latency_s(shape: Shape) -> float:
    if shape.fit is None:
        return 0.0
    across = len(shape.domains) > 1
    return shape.fit.launch_s + (_SIMPLE.across_step_s if across else _SIMPLE.inside_step_s)


def _ring(kind: str, size_bytes: float, shape: Shape, protocol: _Protocol) -> Plan:
    laps = 2 if kind == "all_reduce" else 1
    steps, crossings = laps * (shape.size - 1), laps * (len(shape.domains) - 1)
    rate = min(
        shape.scale_up_rate if shape.widest > 1 else inf,
        shape.rings * shape.nic_rate if crossings else inf,
    )
    latency_s, limit = 0.0, inf
    if shape.fit:
        latency_s = shape.fit.launch_s + protocol.extra_launch_s
        latency_s += (steps - crossings) * protocol.inside_step_s * shape.fit.step_scale
        latency_s += crossings * protocol.across_step_s
        if protocol is not _SIMPLE:
            limit = rate * protocol.efficiency
        if protocol is _LL:
            limit = min(limit, shape.fit.low_latency_rate)
    sent_bytes = size_bytes * sent_share(kind, shape.size)
    phase = Phase(Ring(), sent_bytes / shape.rings, latency_s, steps, limit / shape.rings)
    sms = SMS_ON_SCALE_UP if shape.widest > 1 else SMS_ON_ONE_NIC
    estimate_s = latency_s + sent_bytes / min(rate, limit)
    return Plan(f"ring {protocol.name}", (phase,), sent_bytes, estimate_s, sms)
