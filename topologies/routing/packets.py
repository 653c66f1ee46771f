"""What packets cost that a fluid does not: links between switches never stay quite full.

Only links with headers to pay for, whose `efficiency` is below 1, carry packets. The others are
ideal pipes. benchmarks/packets.py sets this rule against a packet simulator.
"""

import numpy as np
from numpy.typing import NDArray

from topologies.network import Floats, Network

# The share of its payload rate that a link between switches sustains. Sprayed packets never divide
# evenly, and hashed flows that meet lose time to pauses or to congestion control.
SUSTAINED = {"adaptive": 0.89, "valiant": 0.89, "ecmp": 0.93}


def sustained_share(network: Network, routing: str) -> Floats:
    """Return the share of each link's capacity that traffic can use."""
    between = _is_fabric_switch(network)
    meets = between[network.source] & between[network.target]
    return np.where(meets & (network.capacity < network.bandwidth), SUSTAINED[routing], 1.0)


def _is_fabric_switch(network: Network) -> NDArray[np.bool_]:
    """Mark the switches outside the scale-up domains. In a graph without NICs, all of them are."""
    kinds = network.kinds
    outside, inside = kinds == "switch", (kinds == "gpu") & (kinds == "nic").any()
    while len(reached := network.target[inside[network.source] & outside[network.target]]):
        inside[reached], outside[reached] = True, False
    return np.asarray(outside)
