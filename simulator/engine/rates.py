"""The arithmetic that both replays share: whole rates, and the links that can be contended."""

from typing import NamedTuple

import numpy as np

from simulator.engine.implied_links import implied_links
from simulator.engine.system import RATE_UNIT, System
from topologies.network import Floats
from topologies.sparse import Sparse

FULL_SPEED = 10**9  # a GPU's speed is counted in billionths
# Work at this rate takes no time. For a flow it is 2.3 PB/s, and it keeps rates within 64 bits.
UNLIMITED = 2**61
_MANY_LOADS = 10_000  # with fewer, the search for implied links costs more than it saves


class Bottlenecks(NamedTuple):
    """What can slow each flow set in one state of the links."""

    alone: Floats  # its rate with no rivals
    shared: Sparse  # its load on each link that rivals could fill, in order of flow set


def whole_rate(rate: float) -> int:
    """A rate in the engine's units, nudged so that no duration ends on half a nanosecond."""
    return max(1, int(min(rate * RATE_UNIT * (1 + 1e-12), UNLIMITED))) if rate > 0 else 0


def gpu_speed(health: float, borrowed_sms: int, sms: int) -> int:
    """The speed of a GPU whose collectives hold some of its SMs. Only a dead GPU's is 0."""
    free = 1 - borrowed_sms / sms if sms else 1.0
    return max(round(min(FULL_SPEED * health * free, UNLIMITED)), int(health > 0))


def bottlenecks_of(system: System) -> list[Bottlenecks]:
    """The `Bottlenecks` of each state of the links."""
    numbers: dict[int, int] = {}
    channel_of = np.array(
        [numbers.setdefault(id(channel), len(numbers)) for channel in system.flow_set_channels], int
    )
    found = []
    for state in system.states:
        capacity, loads, _ = state
        flow_set, link, flows = loads
        alone = np.full(len(channel_of), float(UNLIMITED))
        np.minimum.at(alone, flow_set, capacity[link] / flows)
        # A link counts only if several channels cross it, and at full speed they would overfill it.
        demand = np.bincount(link, flows * alone[flow_set], len(capacity))
        crossings = Sparse(link, channel_of[flow_set], flows).summed()
        channels = np.bincount(crossings.row, minlength=len(capacity))
        counts = (channels > 1) & (demand > capacity * (1 + 1e-13))
        if np.count_nonzero(counts[link]) > _MANY_LOADS:
            counts &= ~implied_links(system, state, counts)
        found.append(Bottlenecks(alone, loads.where(counts[link])))
    return found
