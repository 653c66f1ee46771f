"""Routes a large all-to-all by summing its flows by node and by leaf, never pair by pair.

Member s sends `sends[s] * receives[t]` flows to member t, so a sum of flows is a product of sums.
"""

import numpy as np

from topologies.network import Floats, Ints, TooLargeError
from topologies.routing.bulk import MAX_ENDS, Demand
from topologies.routing.router import ACROSS, INSIDE, Router
from topologies.sparse import Sparse, stack

_PAIRED_DOMAIN = 16  # members; a domain of no more is routed pair by pair


def route_exchange(router: Router, gpus: Ints, sends: Floats, receives: Floats) -> Sparse:
    """Return the flows that an all-to-all puts on each route segment, as a matrix of one row."""
    domain = np.unique(router.network.domain[gpus], return_inverse=True)[1]
    order = np.argsort(domain, kind="stable")
    domains = np.split(order, np.cumsum(np.bincount(domain))[:-1])
    parts = [_inside(router, gpus[m], sends[m], receives[m]) for m in domains if _is_large(m)]
    if small := [members for members in domains if not _is_large(members)]:
        source = np.concatenate([np.repeat(members, len(members)) for members in small])
        target = np.concatenate([np.tile(members, len(members)) for members in small])
        parts.append(_pairs(router, gpus[source], gpus[target], sends[source] * receives[target]))
    if len(domains) > 1:
        parts += _across(router, gpus, domain, sends, receives)
    segments = stack(parts)
    return segments._replace(row=np.zeros_like(segments.row)).where(segments.value > 0).summed()


def _is_large(members: Ints) -> bool:
    return len(members) > _PAIRED_DOMAIN


def _pairs(router: Router, source: Ints, target: Ints, flows: Floats) -> Sparse:
    segments = router.route(source, target)
    return segments._replace(value=segments.value * flows[segments.row])


def _inside(router: Router, gpus: Ints, sends: Floats, receives: Floats) -> Sparse:
    ends, port = _ends(router.port[INSIDE, gpus])
    flows = np.outer(np.bincount(port, receives), np.bincount(port, sends)).astype(
        float, copy=False
    )
    return stack(
        [
            router.up(INSIDE, gpus, sends * (receives.sum() - receives)),
            router.down(INSIDE, gpus, receives * (sends.sum() - sends)),
            router.between(INSIDE, Demand(ends, flows)),
        ]
    )


def _across(
    router: Router, gpus: Ints, domain: Ints, sends: Floats, receives: Floats
) -> list[Sparse]:
    rails = np.unique(router.rail[gpus])
    senders = [router.sender(gpus, np.full(len(gpus), rail)) for rail in rails]
    ends, port = _ends(router.port[ACROSS, np.array([gpus, *senders])])
    flows = np.zeros((len(ends), len(ends)))
    parts = [router.down(ACROSS, gpus, receives * _sum_outside_domain(domain, sends))]
    for rail, sender, sender_port in zip(rails, senders, port[1:]):
        taken = receives * (router.rail[gpus] == rail)
        leaving = sends * _sum_outside_domain(domain, taken)
        hops = leaving > 0
        parts.append(_pairs(router, gpus[hops], sender[hops], leaving[hops]))
        parts.append(router.up(ACROSS, sender, leaving))
        # All pairs, less those that share a domain.
        into, out_of = Sparse(port[0], domain, taken), Sparse(domain, sender_port, sends)
        every = np.outer(
            np.bincount(port[0], taken, len(ends)), np.bincount(sender_port, sends, len(ends))
        )
        row, column, shared = into.summed().times(out_of.summed())
        left = every[row, column] - shared
        every[row, column] = left * (left > 1e-9 * shared)
        flows += every
    return [*parts, router.between(ACROSS, Demand(ends, flows))]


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
