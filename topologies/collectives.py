"""A collective as phases, each a latency and then one fluid transfer.

Like NCCL, we estimate every algorithm and protocol on an empty fabric and take the quickest. The
protocols and their steps follow its cost model (src/graph/tuning.cc, version 2.30).
"""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from math import inf, sqrt

from topologies import patterns
from topologies.gpus import CollectiveFit
from topologies.groups import Shape

KINDS = (
    "all_reduce",
    "all_gather",
    "reduce_scatter",
    "all_to_all",
    "broadcast",
    "reduce",
    "send_recv",
)


@dataclass(frozen=True)
class Phase:
    pattern: patterns.Pattern
    flow_bytes: float  # what each flow of the pattern moves
    latency_s: float = 0.0  # in software
    hops: float = 1.0  # how many flows' wire latencies are paid in turn
    flow_rate: float = inf  # the most that the protocol lets a flow move, bytes/s
    estimate_s: float = 0.0  # on an empty fabric of full bandwidth


@dataclass(frozen=True)
class Plan:
    algorithm: str
    phases: tuple[Phase, ...]
    sent_bytes: float = 0.0  # by the mean member; a ring's volume, whatever the algorithm
    sms: int = 0  # borrowed from each member while it runs


@dataclass(frozen=True)
class Protocol:
    name: str
    extra_launch_s: float
    inside_step_s: float
    across_step_s: float
    efficiency: float


LL = Protocol("LL", 0.0, 0.6e-6, 2.7e-6, 0.5)
LL128 = Protocol("LL128", 7.4e-6, 1.9e-6, 4.0e-6, 0.92)
SIMPLE = Protocol("simple", 1.8e-6, 3.4e-6, 14e-6, 1.0)

SMS_ON_SCALE_UP = 16  # NCCL runs a channel on each SM that it borrows
SMS_ON_ONE_NIC = 4
IN_SWITCH_STEP_S = 10e-6
IN_SWITCH_MEMBERS = 5  # with fewer, NCCL stays on a ring
TREE_GATES = 8  # the most NICs of a domain that trees use
TREE_EFFICIENCY = 0.92
ALL_TO_ALL_EFFICIENCY = 0.92
LL_RATE_ACROSS = 30e9  # bytes/s; between domains the CPU limits that protocol
TREE_STEP_SCALE = 3.1  # a tree's network step over a ring's
LOCAL_COPY = 0.4  # of a step: moving a member's own piece, which shows in small groups
PIPELINE_FILL = 0.43  # of the geometric mean of latency and transfer time, spent filling a pipeline

Candidate = tuple[str, tuple[Phase, ...]]


def sent_share(kind: str, size: int) -> float:
    """What a member sends on a ring, over the buffer's size: nccl-tests' bus-bandwidth factor."""
    if kind in ("broadcast", "reduce", "send_recv"):
        return 1.0
    return (2 if kind == "all_reduce" else 1) * (size - 1) / size


def plan(
    kind: str, size_bytes: float, shape: Shape, exchange: patterns.AllToAll | None = None
) -> Plan:
    """The quickest way to run a collective. `size_bytes` is the whole buffer, as in nccl-tests.

    The shape's own `algorithm`, if it has one, is used wherever it applies.
    """
    if kind in ("to_host", "from_host"):
        return Plan("copy", (Phase(patterns.HostCopy(kind == "to_host"), size_bytes),))
    if shape.size == 1:
        return Plan("none", ())
    if kind == "send_recv":
        phase = Phase(patterns.PointToPoint(), size_bytes, _direct_latency_s(shape))
        return Plan("direct", (phase,), size_bytes)
    if kind == "all_to_all":
        return _all_to_all(size_bytes, shape, exchange or patterns.AllToAll())
    forced = list(ALGORITHMS[shape.algorithm](kind, size_bytes, shape)) if shape.algorithm else []
    # Without a library's latencies there is nothing to choose by, and the textbook's ring stands.
    usual = (_ring, _tree, _in_switch) if shape.fit and not shape.spans else (_ring,)
    candidates = forced or [each for way in usual for each in way(kind, size_bytes, shape)]
    name, phases = min(candidates, key=lambda each: sum(phase.estimate_s for phase in each[1]))
    sms = SMS_ON_SCALE_UP if shape.widest > 1 else SMS_ON_ONE_NIC
    return Plan(name, phases, size_bytes * sent_share(kind, shape.size), sms)


def _direct_latency_s(shape: Shape) -> float:
    if shape.fit is None:
        return 0.0
    return shape.fit.launch_s + (
        SIMPLE.across_step_s if len(shape.domains) > 1 else SIMPLE.inside_step_s
    )


def _all_to_all(size_bytes: float, shape: Shape, exchange: patterns.AllToAll) -> Plan:
    n, far = shape.size, (shape.size - shape.widest) * exchange.crossing(shape)
    rate = (
        inf
        if shape.periods
        else ALL_TO_ALL_EFFICIENCY
        * min(
            shape.scale_up_rate / (shape.widest - 1) if shape.widest > 1 else inf,
            shape.nic_rate * shape.rings / shape.widest / far if far else inf,
        )
    )
    phase = _phase(exchange, size_bytes / n, rate, shape, _direct_latency_s(shape), 1, n - 1)
    return Plan("direct", (phase,), size_bytes * exchange.sent_share(shape), SMS_ON_SCALE_UP)


def _phase(
    pattern: patterns.Pattern,
    flow_bytes: float,
    flow_rate: float,
    shape: Shape,
    latency_s: float,
    hops: float,
    steps: float = inf,
) -> Phase:
    """With the costs that every algorithm has. `flow_rate` is what empty links would allow."""
    if shape.fit is None:
        return Phase(pattern, flow_bytes, 0.0, hops, inf, flow_bytes / flow_rate)
    if len(shape.domains) == 1:
        flow_rate /= 1 + LOCAL_COPY / steps
    transfer_s = flow_bytes / flow_rate
    latency_s += PIPELINE_FILL * sqrt(latency_s * transfer_s)
    return Phase(pattern, flow_bytes, latency_s, hops, flow_rate, latency_s + transfer_s)


def _protocols(shape: Shape) -> Iterator[tuple[Protocol, str]]:
    """Each with the suffix that it gives an algorithm's name."""
    if shape.fit:
        yield from ((protocol, f" {protocol.name}") for protocol in (LL, LL128, SIMPLE))
    else:
        yield SIMPLE, ""


def _latency_s(
    fit: CollectiveFit | None, protocol: Protocol, inside: float, across: float
) -> float:
    """Of a launch and so many steps within domains and between them."""
    if fit is None:
        return 0.0
    steps_s = inside * protocol.inside_step_s * fit.step_scale + across * protocol.across_step_s
    return fit.launch_s + protocol.extra_launch_s + steps_s


def _slowed(rate: float, shape: Shape, protocol: Protocol) -> float:
    if shape.fit and protocol is LL:
        limit = LL_RATE_ACROSS if len(shape.domains) > 1 else shape.fit.low_latency_rate
        return min(rate * protocol.efficiency, limit)
    return rate * protocol.efficiency


def _ring(kind: str, size_bytes: float, shape: Shape) -> Iterator[Candidate]:
    chain = kind in ("broadcast", "reduce")
    if shape.spans and not chain:
        yield from _hierarchical(kind, size_bytes, shape, "torus rings")
        return
    laps = 2 if kind == "all_reduce" else 1
    steps, crossings = laps * (shape.size - 1), laps * (len(shape.domains) - 1)
    rate = min(
        shape.scale_up_rate if shape.widest > 1 else inf,
        shape.rings * shape.nic_rate if crossings else inf,
    )
    pattern = patterns.Ring(closed=not chain, reverse=kind == "reduce")
    flow_bytes = size_bytes * sent_share(kind, shape.size) / shape.rings
    for protocol, suffix in _protocols(shape):
        latency_s = _latency_s(shape.fit, protocol, steps - crossings, crossings)
        flow_rate = _slowed(rate, shape, protocol) / shape.rings
        yield (
            f"ring{suffix}",
            (_phase(pattern, flow_bytes, flow_rate, shape, latency_s, steps, steps),),
        )


def _tree(kind: str, size_bytes: float, shape: Shape) -> Iterator[Candidate]:
    """Up a chain in each domain and a tree between them, then down again."""
    if kind != "all_reduce":
        return
    levels, gates = len(shape.domains).bit_length() - 1, min(shape.rings, TREE_GATES)
    pattern = patterns.Trees(gates, 2 * (shape.widest - 1) / shape.widest)
    rate = min(
        shape.scale_up_rate if shape.widest > 1 else inf, gates * shape.nic_rate if levels else inf
    )
    for protocol, suffix in _protocols(shape):
        inside, across = 2 * (shape.widest - 1), 2 * levels
        latency_s = _latency_s(shape.fit, protocol, inside, across * TREE_STEP_SCALE)
        flow_rate = _slowed(rate * TREE_EFFICIENCY, shape, protocol) / 2 / gates
        phase = _phase(pattern, size_bytes / gates, flow_rate, shape, latency_s, inside + across)
        yield f"tree{suffix}", (phase,)


def _in_switch(kind: str, size_bytes: float, shape: Shape) -> Iterator[Candidate]:
    """The NVSwitch sums (NVLS), so a member sends its buffer once. Domains are joined by trees."""
    fit, domains = shape.fit, len(shape.domains)
    enough = shape.widest >= (2 if shape.algorithm == "in-switch" else IN_SWITCH_MEMBERS)
    if kind != "all_reduce" or not fit or not fit.in_switch or shape.meshed or not enough:
        return
    levels, gates = domains.bit_length() - 1, min(shape.rings, TREE_GATES)
    rate = fit.in_switch * shape.scale_up_rate
    if levels:  # between two domains the data crosses once each way, and otherwise twice
        rate = min(rate, gates * shape.nic_rate / min(domains - 1, 2))
    latency_s = IN_SWITCH_STEP_S + _latency_s(
        fit, SIMPLE, shape.widest / 2, 2 * levels * TREE_STEP_SCALE
    )
    pattern = patterns.Trees(gates, 1)
    yield (
        "in-switch",
        (_phase(pattern, size_bytes / gates, rate / gates, shape, latency_s, 2 + 2 * levels),),
    )


def _hierarchical(
    kind: str, size_bytes: float, shape: Shape, name: str = "hierarchical"
) -> Iterator[Candidate]:
    """Scatter within each domain, join the pieces between domains, and gather within each."""
    width, domains = shape.widest, len(shape.domains)
    if kind in ("broadcast", "reduce") or width * domains != shape.size:
        return
    pattern: patterns.Pattern = patterns.Inside()
    flows, rate, hops = float(shape.rings), shape.scale_up_rate / shape.rings, width - 1.0
    latency_s = _latency_s(shape.fit, SIMPLE, hops, 0)
    if shape.spans:  # every flow has a link to itself, and the compiler leaves no software steps
        pattern, flows = patterns.TorusRings(), sum(span.links for span in shape.spans)
        rate, hops = inf, sum(span.hops for span in shape.spans)
        latency_s = _latency_s(shape.fit, LL, 0, 0)
    inside = _phase(pattern, size_bytes * (width - 1) / width / flows, rate, shape, latency_s, hops)
    steps = (2 if kind == "all_reduce" else 1) * (domains - 1)
    piece_bytes = size_bytes / width * sent_share(kind, domains)
    latency_s = _latency_s(shape.fit, SIMPLE, 0, steps)
    across = _phase(patterns.Across(), piece_bytes, shape.nic_rate, shape, latency_s, steps)
    scatter = [inside] * (width > 1 and kind != "all_gather")
    gather = [inside] * (width > 1 and kind != "reduce_scatter")
    yield name, (*scatter, *[across] * (domains > 1), *gather)


ALGORITHMS: Mapping[str, Callable[[str, float, Shape], Iterator[Candidate]]] = {
    "ring": _ring,
    "tree": _tree,
    "in-switch": _in_switch,
    "hierarchical": _hierarchical,
}
