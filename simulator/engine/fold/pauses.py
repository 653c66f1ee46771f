"""Pauses on lossless Ethernet: what shares a link with an incast is held to the incast's pace.

A bystander is given a vanishing load on the last link of the incast. It takes nothing from that
link, but max-min sharing stops its rate from rising when the link is full, in either replay.
"""

import numpy as np

from topologies.network import PACKET_BYTES, Floats
from topologies.routing.router import ACROSS, Router
from topologies.sparse import Sparse, stack

HELD = 2.0**-30  # the load of a bystander, in flows
_PORT_BUFFER_BYTES = 100 * PACKET_BYTES  # a port holds a shorter message without pausing its sender
_INCAST_SENDERS = 2  # an incast is offered more than this many senders' whole traffic


def held_loads(router: Router, segments: Sparse, sends: Sparse) -> Sparse:
    """Return the bystanders' loads, as flow sets by segments.

    `sends` has each flow set's source GPU, target GPU and bytes. A collective counts no bytes: it
    makes no incast, as all its flows keep the pace of the slowest.
    """
    network, domain = router.network, router.network.domain
    is_long = (sends.value > _PORT_BUFFER_BYTES) & (domain[sends.row] != domain[sends.column])
    sends, flow_set = sends.where(is_long), np.flatnonzero(is_long)
    offered = np.bincount(
        sends.column, sends.value / np.bincount(sends.row, sends.value)[sends.row]
    )
    converges = offered[sends.column] > _INCAST_SENDERS * (1 + 1e-9)
    if not converges.any():
        return stack([])
    last = router.down(ACROSS, sends.column[converges], np.ones(converges.sum()))
    incasts = Sparse(last.column, flow_set[converges], last.value)
    crossed = segments.times(router.links())
    kinds = network.kinds
    is_paused = (kinds[network.target] == "switch") & (kinds[network.source] != "gpu")
    is_paused &= network.capacity < network.bandwidth  # an ideal pipe has no packets to pause
    crossed = crossed.where(is_paused[crossed.column])
    last_segment, paused, flows = incasts.times(crossed)
    held = crossed.times(Sparse(paused, last_segment, flows))
    return held._replace(value=np.full(len(held.row), HELD))


def without_dead_holds(loads: Sparse, capacity: Floats) -> Sparse:
    """Free the bystanders of a link that is down: its packets are dropped, and pause nothing."""
    return loads.where((capacity[loads.column] > 0) | (loads.value > HELD**0.5))
