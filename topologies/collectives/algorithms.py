"""The algorithms of collectives. Each yields the ways in which it can run one, if there are any."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from math import inf

from topologies.collectives import patterns
from topologies.collectives.groups import GroupTopology
from topologies.collectives.phases import (
    LL,
    SIMPLE,
    Phase,
    phase,
    protocols,
    sent_share,
    slowed,
    steps_s,
)

IN_SWITCH_MEMBERS = 5  # with fewer, NCCL stays on a ring
TREE_GATES = 8  # the most NICs of a domain that trees use
TREE_EFFICIENCY = 0.92
ALL_TO_ALL_EFFICIENCY = 0.92

Candidate = tuple[str, tuple[Phase, ...]]


def ring(kind: str, size_bytes: float, shape: GroupTopology) -> Iterator[Candidate]:
    """One ring for each NIC in use. A broadcast or a reduce is a chain along the same rings."""
    chain = kind in ("broadcast", "reduce")
    if shape.spans and not chain:
        yield from hierarchical(kind, size_bytes, shape)
        return
    laps = 2 if kind == "all_reduce" else 1
    steps, crossings = laps * (shape.size - 1), laps * (len(shape.domains) - 1)
    pattern = patterns.Ring(closed=not chain, reverse=kind == "reduce")
    flow_bytes = size_bytes * sent_share(kind, shape.size) / shape.rings
    for protocol, suffix in protocols(shape):
        latency_s = steps_s(shape, protocol, steps - crossings, crossings, posted=crossings > 0)
        rate = slowed(_member_rate(shape, shape.rings), shape, protocol) / shape.rings
        yield f"ring{suffix}", (phase(pattern, flow_bytes, rate, shape, latency_s, steps, steps),)


def tree(kind: str, size_bytes: float, shape: GroupTopology) -> Iterator[Candidate]:
    """Up a chain in each domain and a tree between them, then down again."""
    if kind != "all_reduce":
        return
    gates = min(shape.rings, TREE_GATES)
    inside, across = 2 * (shape.widest - 1), 2 * _levels(shape)
    pattern = patterns.Trees(gates, inside / shape.widest)
    for protocol, suffix in protocols(shape):
        scale = shape.fit.tree_step_scale if shape.fit else 0
        latency_s = steps_s(shape, protocol, inside, across * scale)
        rate = slowed(_member_rate(shape, gates) * TREE_EFFICIENCY, shape, protocol) / 2 / gates
        only = phase(pattern, size_bytes / gates, rate, shape, latency_s, inside + across)
        yield f"tree{suffix}", (only,)


def in_switch(kind: str, size_bytes: float, shape: GroupTopology) -> Iterator[Candidate]:
    """The NVSwitch sums (NVLS), so a member sends its buffer once. Domains are joined by trees."""
    fit, domains = shape.fit, len(shape.domains)
    enough = shape.widest >= (2 if shape.algorithm == "in-switch" else IN_SWITCH_MEMBERS)
    if kind != "all_reduce" or not fit or not fit.in_switch or not shape.switched or not enough:
        return
    across, gates = 2 * _levels(shape), min(shape.rings, TREE_GATES)
    rate = fit.in_switch * shape.scale_up_rate
    if across:  # between two domains the data crosses once each way, and otherwise twice
        rate = min(rate, gates * shape.nic_rate / min(domains - 1, 2))
    latency_s = fit.in_switch_s + steps_s(
        shape, SIMPLE, shape.widest / 2, across * fit.tree_step_scale
    )
    pattern = patterns.Trees(gates, 1)
    only = phase(pattern, size_bytes / gates, rate / gates, shape, latency_s, 2 + across)
    yield "in-switch", (only,)


def hierarchical(kind: str, size_bytes: float, shape: GroupTopology) -> Iterator[Candidate]:
    """Scatter within each domain, join the pieces between domains, and gather within each."""
    width, domains = shape.widest, len(shape.domains)
    if kind in ("broadcast", "reduce") or width * domains != shape.size:
        return
    pattern: patterns.Pattern = patterns.Inside()
    flows, rate, hops = float(shape.rings), shape.scale_up_rate / shape.rings, width - 1.0
    latency_s = steps_s(shape, SIMPLE, hops, 0)
    if shape.spans:  # every flow has a link to itself, and the compiler leaves no software steps
        pattern, flows = patterns.TorusRings(), sum(span.links for span in shape.spans)
        rate, hops = inf, sum(span.hops for span in shape.spans)
        latency_s = steps_s(shape, LL, 0, 0)
    inside = phase(pattern, size_bytes * (width - 1) / width / flows, rate, shape, latency_s, hops)
    steps = (2 if kind == "all_reduce" else 1) * (domains - 1)
    piece_bytes = size_bytes / width * sent_share(kind, domains)
    latency_s = steps_s(shape, SIMPLE, 0, steps)
    across = phase(patterns.Across(), piece_bytes, shape.nic_rate, shape, latency_s, steps)
    scatter = [inside] * (width > 1 and kind != "all_gather")
    gather = [inside] * (width > 1 and kind != "reduce_scatter")
    name = "torus rings" if shape.spans else "hierarchical"
    yield name, (*scatter, *[across] * (domains > 1), *gather)


ALGORITHMS: Mapping[str, Callable[[str, float, GroupTopology], Iterator[Candidate]]] = {
    "ring": ring,
    "tree": tree,
    "in-switch": in_switch,
    "hierarchical": hierarchical,
}


def send(size_bytes: float, shape: GroupTopology) -> Phase:
    latency_s, rate = _direct_s(shape), _member_rate(shape, 1)
    return Phase(
        patterns.PointToPoint(), size_bytes, latency_s, 1, inf, latency_s + size_bytes / rate
    )


def all_to_all(size_bytes: float, shape: GroupTopology, exchange: patterns.AllToAll) -> Phase:
    """Every member sends straight to every other, all at once."""
    near, far = shape.widest - 1, (shape.size - shape.widest) * exchange.crossing(shape)
    rate = ALL_TO_ALL_EFFICIENCY * min(
        shape.scale_up_rate / near if near and not shape.periods else inf,
        shape.nic_rate * shape.rings / shape.widest / far if far else inf,
    )
    # A message is posted for each far member, or for each far domain where they are merged.
    messages = len(shape.domains) - 1 if exchange.limit else far
    posting_s = messages * shape.fit.posting_s if shape.fit else 0.0
    only = phase(exchange, size_bytes / shape.size, rate, shape, _direct_s(shape), 1, near or inf)
    return replace(
        only, latency_s=only.latency_s + posting_s, estimate_s=only.estimate_s + posting_s
    )


def _direct_s(shape: GroupTopology) -> float:
    if shape.fit is None:
        return 0.0
    step_s = SIMPLE.across_step_s if len(shape.domains) > 1 else SIMPLE.inside_step_s
    return shape.fit.launch_s + step_s


def _member_rate(shape: GroupTopology, nics: int) -> float:
    """At which data can pass through every member, if each domain uses so many NICs."""
    return min(
        shape.scale_up_rate if shape.widest > 1 else inf,
        nics * shape.nic_rate if len(shape.domains) > 1 else inf,
    )


def _levels(shape: GroupTopology) -> int:
    return len(shape.domains).bit_length() - 1
