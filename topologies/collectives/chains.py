"""The longest chain of flows that a piece of data follows, which sets a phase's wire latency.

Each function takes the latency of every flow, with a row for each group, and gives one for each
group. Where several rings or trees run side by side, the slowest flow of each hop counts.
"""

import numpy as np

from topologies.collectives.groups import GroupTopology
from topologies.network import Floats, Ints
from topologies.sparse import Sparse


def slowest(flows_s: Floats) -> Floats:
    """The latency of flows that run at once."""
    return np.asarray(flows_s.max(axis=1, initial=0))


def reduced(how: np.ufunc, keys: Ints, flows_s: Floats) -> tuple[Ints, Floats]:
    """The distinct keys, and the latencies of each key's flows, reduced to one."""
    order = np.argsort(keys, kind="stable")
    distinct, firsts = np.unique(keys[order], return_index=True)
    return distinct, how.reduceat(flows_s[:, order], firsts, axis=1)


def through_domains(group: GroupTopology, flows: Sparse, flows_s: Floats) -> Floats:
    """The latency of a pass through all the members of a domain, with a column for each domain."""
    inside = group.domain[flows.row] == group.domain[flows.column]
    senders, hops_s = reduced(np.maximum, flows.row[inside], flows_s[:, inside])
    domain = group.domain[senders]
    domains, total_s = reduced(np.add, domain, hops_s)
    # Data stops one hop short of a whole ring.
    is_closed = np.bincount(domain)[domains] == np.bincount(group.domain)[domains]
    return np.asarray(total_s - is_closed * reduced(np.minimum, domain, hops_s)[1])


def between_domains(group: GroupTopology, flows: Sparse, flows_s: Floats) -> tuple[Ints, Floats]:
    """The pairs of domains that flows join, as sender × domains + receiver, and their latencies."""
    source, target = group.domain[flows.row], group.domain[flows.column]
    across = source != target
    return reduced(np.maximum, (source * len(group.domains) + target)[across], flows_s[:, across])


def round_rings(group: GroupTopology, flows: Sparse, flows_s: Floats) -> Floats:
    """The latency of a pass through every domain in turn, and through all its members."""
    crossings_s = between_domains(group, flows, flows_s)[1]
    total_s = through_domains(group, flows, flows_s).sum(axis=1) + crossings_s.sum(axis=1)
    if crossings_s.shape[1] == len(group.domains) and not _has_inside(group, flows):
        total_s -= crossings_s.min(axis=1)
    return np.asarray(total_s)


def _has_inside(group: GroupTopology, flows: Sparse) -> bool:
    return bool((group.domain[flows.row] == group.domain[flows.column]).any())


def up_tree(parents: Ints, pairs: Ints, pairs_s: Floats) -> Floats:
    """The latency from the farthest domain to the root, which is its own parent."""
    count = len(parents)
    children = np.flatnonzero(parents != np.arange(count))
    up, down = children * count + parents[children], parents[children] * count + children
    to_root_s = np.zeros((len(pairs_s), count))
    to_root_s[:, children] = sum(pairs_s[:, pairs.searchsorted(way)] for way in (up, down)) / 2
    while (parents != parents[parents]).any():  # each round doubles the distance covered
        to_root_s, parents = to_root_s + to_root_s[:, parents], parents[parents]
    return slowest(to_root_s)
