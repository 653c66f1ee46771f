"""Routes a large all-to-all by summing its flows by node and by leaf, never pair by pair.

Member s sends `sends[s] * receives[t]` flows to member t, so a sum of flows is a product of sums.
"""

from typing import NamedTuple

import numpy as np

from topologies.network import Floats, Ints, TooLargeError
from topologies.routing.bulk import MAX_ENDS, Demand
from topologies.routing.router import ACROSS, INSIDE, Router
from topologies.sparse import Sparse, stack

_PAIRED_DOMAIN = 16  # members; a domain of no more is routed pair by pair


class Routed(NamedTuple):
    """Some flows: their load on each route segment, and the latency of the slowest."""

    segments: Sparse
    latency_s: float


def route_exchange(router: Router, gpus: Ints, sends: Floats, receives: Floats) -> Routed:
    """Route an all-to-all. Its segments are a matrix of one row."""
    domain = np.unique(router.network.domain[gpus], return_inverse=True)[1]
    order = np.argsort(domain, kind="stable")
    domains = np.split(order, np.cumsum(np.bincount(domain))[:-1])
    parts = [_inside(router, gpus[m], sends[m], receives[m]) for m in domains if _is_large(m)]
    if small := [members for members in domains if not _is_large(members)]:
        source = np.concatenate([np.repeat(members, len(members)) for members in small])
        target = np.concatenate([np.tile(members, len(members)) for members in small])
        pairs, pairs_s = _pairs(
            router, gpus[source], gpus[target], sends[source] * receives[target]
        )
        parts.append(Routed(pairs, pairs_s.max()))
    if len(domains) > 1:
        parts.append(_across(router, gpus, domain, sends, receives))
    segments = stack([part.segments for part in parts])
    segments = segments._replace(row=np.zeros_like(segments.row)).where(segments.value > 0)
    return Routed(segments.summed(), max(part.latency_s for part in parts))


def _is_large(members: Ints) -> bool:
    return len(members) > _PAIRED_DOMAIN


def _pairs(router: Router, source: Ints, target: Ints, flows: Floats) -> tuple[Sparse, Floats]:
    segments = router.route(source, target)
    loaded = segments._replace(value=segments.value * flows[segments.row])
    return loaded, router.latency_s(segments, len(flows))


def _inside(router: Router, gpus: Ints, sends: Floats, receives: Floats) -> Routed:
    ends, port = _ends(router.port[INSIDE, gpus])
    flows = np.outer(np.bincount(port, receives), np.bincount(port, sends)).astype(
        float, copy=False
    )
    up = router.up(INSIDE, gpus, sends * (receives.sum() - receives))
    down = router.down(INSIDE, gpus, receives * (sends.sum() - sends))
    between = router.between(INSIDE, Demand(ends, flows))
    latency_s = _slowest_s(router, gpus, _each_s(router, up), between, down)
    return Routed(stack([up, down, between]), latency_s)


def _across(router: Router, gpus: Ints, domain: Ints, sends: Floats, receives: Floats) -> Routed:
    rails = np.unique(router.rail[gpus])
    senders = [router.sender(gpus, np.full(len(gpus), rail)) for rail in rails]
    ends, port = _ends(router.port[ACROSS, np.array([gpus, *senders])])
    flows, up_s = np.zeros((len(ends), len(ends))), np.zeros(len(gpus))
    parts = [down := router.down(ACROSS, gpus, receives * _sum_outside_domain(domain, sends))]
    for rail, sender, sender_port in zip(rails, senders, port[1:]):
        taken = receives * (router.rail[gpus] == rail)
        leaving = sends * _sum_outside_domain(domain, taken)
        hops = leaving > 0
        relayed, relayed_s = _pairs(router, gpus[hops], sender[hops], leaving[hops])
        parts += [relayed, up := router.up(ACROSS, sender, leaving)]
        up_s[hops] = np.maximum(up_s[hops], relayed_s + _each_s(router, up)[hops])
        # All pairs, less those that share a domain.
        into, out_of = Sparse(port[0], domain, taken), Sparse(domain, sender_port, sends)
        every = np.outer(
            np.bincount(port[0], taken, len(ends)), np.bincount(sender_port, sends, len(ends))
        )
        row, column, shared = into.summed().times(out_of.summed())
        left = every[row, column] - shared
        every[row, column] = left * (left > 1e-9 * shared)
        flows += every
    between = router.between(ACROSS, Demand(ends, flows))
    return Routed(stack([*parts, between]), _slowest_s(router, domain, up_s, between, down))


def _each_s(router: Router, access: Sparse) -> Floats:
    """The latency between each GPU and its port."""
    return router.latency_s(access._replace(value=np.ones(len(access.row))), len(access.row))


def _slowest_s(router: Router, side: Ints, up_s: Floats, between: Sparse, down: Sparse) -> float:
    """The slowest way up, between ports and down, where no flow joins members of one `side`."""
    down_s = _each_s(router, down)
    apart = side != side[down_s.argmax()]
    access_s = up_s + np.where(apart, down_s.max(), down_s[apart].max())
    return float(access_s.max() + router.latency_s(between, 1)[0])


def _sum_outside_domain(domain: Ints, amounts: Floats) -> Floats:
    """Sum, for each member, the amounts of the members of other domains."""
    by_domain = np.bincount(domain, amounts)
    return np.asarray(by_domain.sum() - by_domain[domain], float)


def _ends(ports: Ints) -> tuple[Ints, Ints]:
    """The distinct ports, and the place of each among them."""
    ends, places = np.unique(ports, return_inverse=True)
    if len(ends) > MAX_ENDS:
        raise TooLargeError(f"{len(ends):,} end points, and the limit is {MAX_ENDS:,}")
    return ends, places.reshape(ports.shape)
