"""What FSDP's gathers and reductions cost a rank. They share a stream, and borrow its GPU's SMs."""

from collections.abc import Collection
from typing import NamedTuple

import numpy as np

from schedules.job import Job
from schedules.ops import Transfer
from schedules.parts import Layer
from schedules.policies.fsdp import repeated_traffic
from simulator.studies.plan.bounds.communication import Transfers
from topologies.network import Floats


class Traffic(NamedTuple):
    """The least traffic of one microbatch. Stacked, each field has a row for each sharding.

    The first three are nanoseconds for each element of a layer's dense weights, and its experts'.
    """

    alone: Floats
    paired: Floats  # a forward and a backward that run together share one gather
    forward: Floats  # of the dense gather that each forward waits for
    edge_ns: Floats  # the most of a step's that can run before a rank's passes, or after them
    share: Floats  # of the GPU's SMs that it holds


def traffic_of(
    job: Job,
    layers: Collection[Layer],
    transfers: Transfers,
) -> Traffic:
    """The traffic of a sharded job with these layers, which leave out its embedding and head."""
    transfer_ns, sm_share = transfers
    rates, edge_ns, shares = np.zeros((2, 3)), 0.0, []
    for expert in (False, True):
        if own := [layer for layer in layers if layer.elements(expert)]:
            ops = [repeated_traffic(job, layer, expert) for layer in own]
            shares += [sm_share(op) for row in ops for op in row if isinstance(op, Transfer)]
            times_ns = [[transfer_ns(x) if isinstance(x, Transfer) else 0 for x in r] for r in ops]
            elements = np.array([[layer.elements(expert)] for layer in own], float)
            rates[int(expert)] = rate = (times_ns / elements).min(axis=0)
            edge_ns += elements.max() * ((job.prefetch + 1) * rate[:2].max() + 2 * rate[2])
    paired, forward = rates[:, :2].min(axis=1) + rates[:, 2], rates[:, 0] * (1, 0)
    share = min(shares, default=0.0)
    return Traffic(rates.sum(axis=1), paired, forward, np.array(edge_ns), np.array(share))


def busy_ns(
    traffic: Traffic, elements: Floats, pairs: bool, computing_ns: Floats, blocked_ns: Floats
) -> Floats:
    """The least time from each rank's first pass to its last, by rank and sharding.

    `elements` counts a rank's weights once for each microbatch. The traffic slows the rank's
    computing for as long as it runs, except beside the transfers that block it anyway.
    """
    stream_ns = elements @ (traffic.paired if pairs else traffic.alone).T - traffic.edge_ns
    slowed_ns = traffic.share * np.maximum(0, stream_ns - blocked_ns[:, None])
    return np.asarray(np.maximum(stream_ns, (computing_ns + blocked_ns)[:, None] + slowed_ns))
