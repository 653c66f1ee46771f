"""Links that can never set a rate, because the links that feed them are full first.

A leaf's uplinks are like that if they are as wide as its NICs together. They would otherwise make
rivals of all the rings that cross the leaf, and one transfer's start would touch every rate.
"""

import numpy as np
from numpy.typing import NDArray

from simulator.engine.system import LinkState, System
from topologies.sparse import Sparse


def implied_links(system: System, state: LinkState, asked: NDArray[np.bool_]) -> NDArray[np.bool_]:
    """Which of the `asked` kept links are implied by one tier's links at either of their ends.

    If each flow set puts at most a share s of its load on those links onto this one, then this one
    never carries more than s times their capacity.
    """
    network, link_class, (capacity, loads, _) = system.network, system.link_class, state
    tier, tiers = network.tier, len(network.tier_names)
    real = np.unique(link_class, return_index=True)[1]
    flow_set, link, flows = loads.where(asked[loads.column])
    bundles = len(network.names) * tiers  # a bundle is a node's links of one tier, one way
    found = []
    for near, far in ((network.source, network.target), (network.target, network.source)):
        feeding = np.flatnonzero(np.isin(far, near[real[asked]]))
        bundle = far[feeding] * tiers + tier[feeding]
        members = Sparse(link_class[feeding], bundle, np.ones(len(bundle)))
        width = np.bincount(bundle, capacity[members.row], bundles)
        fed = loads.times(members.summed())
        keys = np.append(fed.row * bundles + fed.column, np.iinfo(np.int64).max)
        for number in range(tiers):
            own = near[real] * tiers + number
            place = keys.searchsorted(sought := flow_set * bundles + own[link])
            fed_flows = np.append(fed.value, 0)[place] * (keys[place] == sought)
            share = np.zeros(len(capacity))
            with np.errstate(divide="ignore", invalid="ignore"):
                np.maximum.at(share, link, flows / fed_flows)
                found.append((asked & (share * width[own] <= capacity * (1 + 1e-13)), own, members))
    # Two links may imply each other, so a link goes only if none of those that imply it could.
    could_go = np.any([each for each, _, _ in found], axis=0)
    implied = np.zeros(len(capacity), bool)
    for each, own, members in found:
        implied |= each & (np.bincount(members.column, could_go[members.row], bundles)[own] == 0)
    return implied
