"""The algorithms of collectives.

Each yields its candidates for running a collective, one for each protocol, as a name and a sequence
of phases. It yields none if it does not apply.
"""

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
    protocol_rate,
    protocols,
    sent_share,
    steps_latency_s,
)

# IN_SWITCH_MEMBERS and ALL_TO_ALL_EFFICIENCY were read from published timings. The tree's
# efficiency and PAT's constants are NCCL's (tuning.cc, 2.30).
IN_SWITCH_MEMBERS = 5  # with fewer, NCCL stays on a ring
TREE_NICS = 8  # the most NICs of a domain that trees use
TREE_EFFICIENCY = 0.92
ALL_TO_ALL_EFFICIENCY = 0.92
PAT_EFFICIENCY = 0.75  # of the NIC's rate, as algorithm bandwidth
PAT_LAUNCH_S, PAT_LEVEL_S, PAT_MEMBER_S = 8e-6, 4e-6, 2.8e-6

Candidate = tuple[str, tuple[Phase, ...]]


def ring(kind: str, size_bytes: float, group: GroupTopology) -> Iterator[Candidate]:
    """Run one ring for each NIC in use. A broadcast or a reduce is a chain along those rings."""
    chain = kind in ("broadcast", "reduce")
    if group.torus_axes and not chain:
        yield from hierarchical(kind, size_bytes, group)
        return
    rounds = 2 if kind == "all_reduce" else 1
    steps, crossings = rounds * (group.size - 1), rounds * (len(group.domains) - 1)
    pattern = patterns.Ring(closed=not chain, reverse=kind == "reduce")
    flow_bytes = size_bytes * sent_share(kind, group.size) / group.rings
    for protocol, suffix in protocols(group):
        latency_s = steps_latency_s(
            group, protocol, steps - crossings, crossings, posted=crossings > 0
        )
        rate = protocol_rate(_member_rate(group, group.rings), group, protocol) / group.rings
        yield f"ring{suffix}", (phase(pattern, flow_bytes, rate, group, latency_s, rounds, steps),)


def tree(kind: str, size_bytes: float, group: GroupTopology) -> Iterator[Candidate]:
    """All-reduce up a chain in each domain and a tree between domains, and then down again."""
    if kind != "all_reduce":
        return
    nics = min(group.rings, TREE_NICS)
    inside, across = 2 * (group.largest_domain - 1), 2 * _tree_depth(group)
    pattern = patterns.Trees(nics, inside / group.largest_domain)
    for protocol, suffix in protocols(group):
        scale = group.fit.tree_step_scale if group.fit else 0
        latency_s = steps_latency_s(group, protocol, inside, across * scale)
        rate = protocol_rate(_tree_rate(group, nics), group, protocol) / 2 / nics
        transfer = phase(pattern, size_bytes / nics, rate, group, latency_s, passes=2)
        yield f"tree{suffix}", (transfer,)


def in_switch(kind: str, size_bytes: float, group: GroupTopology) -> Iterator[Candidate]:
    """All-reduce in the NVSwitch (NVLS), so that a member sends its buffer only once.

    Domains are joined by trees.
    """
    fit, domains = group.fit, len(group.domains)
    enough = group.largest_domain >= (2 if group.algorithm == "in-switch" else IN_SWITCH_MEMBERS)
    if kind != "all_reduce" or not fit or not fit.in_switch or not group.switched or not enough:
        return
    across, nics = 2 * _tree_depth(group), min(group.rings, TREE_NICS)
    rate = fit.in_switch * group.scale_up_rate
    if across:  # between two domains the data crosses once each way, and otherwise twice
        rate = min(rate, nics * group.nic_rate / min(domains - 1, 2))
    latency_s = fit.in_switch_s + steps_latency_s(
        group, SIMPLE, group.largest_domain / 2, across * fit.tree_step_scale
    )
    pattern = patterns.Trees(nics, 1, in_switch=True)
    transfer = phase(pattern, size_bytes / nics, rate / nics, group, latency_s, passes=2)
    yield "in-switch", (transfer,)


def pat(kind: str, size_bytes: float, group: GroupTopology) -> Iterator[Candidate]:
    """All-gather or reduce-scatter by parallel aggregated trees, among one member a domain.

    Its time is NCCL's own estimate, which already allows for filling the pipeline.
    """
    if kind not in ("all_gather", "reduce_scatter") or group.largest_domain > 1:
        return
    share, depth = sent_share(kind, group.size), _tree_depth(group)
    pattern = patterns.BinomialTrees(reverse=kind == "reduce_scatter")
    latency_s, rate = 0.0, group.nic_rate
    if group.fit:
        latency_s = PAT_LAUNCH_S + depth * PAT_LEVEL_S + group.size * PAT_MEMBER_S
        rate *= PAT_EFFICIENCY * share
    flow_bytes = size_bytes * share
    estimate_s = latency_s + flow_bytes / rate
    limit = rate if group.fit else inf
    yield "pat", (Phase(pattern, flow_bytes, latency_s, 1, limit, estimate_s),)


def hierarchical(kind: str, size_bytes: float, group: GroupTopology) -> Iterator[Candidate]:
    """Reduce-scatter within each domain, run rings between domains, then all-gather within each."""
    width, domains = group.largest_domain, len(group.domains)
    if kind in ("broadcast", "reduce") or width * domains != group.size:
        return
    pattern: patterns.Pattern = patterns.IntraDomainRings()
    flows, rate = float(group.rings), group.scale_up_rate / group.rings
    latency_s = steps_latency_s(group, SIMPLE, width - 1, 0)
    if group.torus_axes:  # each flow has a link to itself; the compiler leaves no software steps
        pattern, flows = patterns.TorusRings(), sum(axis.links for axis in group.torus_axes)
        rate, latency_s = inf, steps_latency_s(group, LL, 0, 0)
    inside = phase(pattern, size_bytes * (width - 1) / width / flows, rate, group, latency_s)
    rounds = 2 if kind == "all_reduce" else 1
    piece_bytes = size_bytes / width * sent_share(kind, domains)
    latency_s = steps_latency_s(group, SIMPLE, 0, rounds * (domains - 1))
    across = phase(
        patterns.InterDomainRings(), piece_bytes, group.nic_rate, group, latency_s, rounds
    )
    scatter = [inside] * (width > 1 and kind != "all_gather")
    gather = [inside] * (width > 1 and kind != "reduce_scatter")
    name = "torus rings" if group.torus_axes else "hierarchical"
    yield name, (*scatter, *[across] * (domains > 1), *gather)


ALGORITHMS: Mapping[str, Callable[[str, float, GroupTopology], Iterator[Candidate]]] = {
    "ring": ring,
    "tree": tree,
    "in-switch": in_switch,
    "pat": pat,
    "hierarchical": hierarchical,
}


def send(size_bytes: float, group: GroupTopology) -> Phase:
    """Return the one phase of a point-to-point transfer."""
    latency_s, rate = _direct_latency_s(group), _member_rate(group, 1)
    return Phase(
        patterns.PointToPoint(), size_bytes, latency_s, 1, inf, latency_s + size_bytes / rate
    )


def all_to_all(size_bytes: float, group: GroupTopology, exchange: patterns.AllToAll) -> Phase:
    """Return the one phase in which every member sends straight to every other."""
    size_bytes *= exchange.pace
    near = group.largest_domain - 1
    far = (group.size - group.largest_domain) * exchange.crossing(group)
    rate = ALL_TO_ALL_EFFICIENCY * min(
        group.scale_up_rate / near if near and not group.periods else inf,
        group.nic_rate * group.rings / group.largest_domain / far if far else inf,
    )
    # A message is posted for each far member, or for each far domain where they are merged.
    messages = len(group.domains) - 1 if exchange.limit else far
    posting_s = messages * group.fit.posting_s if group.fit else 0.0
    transfer = phase(
        exchange, size_bytes / group.size, rate, group, _direct_latency_s(group), 1, near or inf
    )
    return replace(
        transfer,
        latency_s=transfer.latency_s + posting_s,
        estimate_s=transfer.estimate_s + posting_s,
    )


def _direct_latency_s(group: GroupTopology) -> float:
    if group.fit is None:
        return 0.0
    step_s = SIMPLE.across_step_s if len(group.domains) > 1 else SIMPLE.inside_step_s
    return group.fit.launch_s + step_s


def _member_rate(group: GroupTopology, nics: int) -> float:
    """The rate at which data can pass through every member, if each domain uses `nics` NICs."""
    return min(
        group.scale_up_rate if group.largest_domain > 1 else inf,
        nics * group.nic_rate if len(group.domains) > 1 else inf,
    )


def _tree_rate(group: GroupTopology, nics: int) -> float:
    """The rate at which a tree passes its data, which goes up and then comes down.

    An inner member or domain sends both. Of two domains neither is inner, so each sends only one.
    """
    chain = group.scale_up_rate * (group.fit.chain_efficiency if group.fit else 1)
    across = nics * group.nic_rate * (2 if len(group.domains) == 2 else TREE_EFFICIENCY)
    return min(
        chain if group.largest_domain > 1 else inf, across if len(group.domains) > 1 else inf
    )


def _tree_depth(group: GroupTopology) -> int:
    return len(group.domains).bit_length() - 1
