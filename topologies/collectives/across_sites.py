"""What the long links between sites allow the flows of a collective."""

from dataclasses import replace

import numpy as np

from topologies.collectives.groups import GroupTopology
from topologies.collectives.patterns import AllToAll
from topologies.collectives.phases import Phase


def limited(phase: Phase, group: GroupTopology) -> Phase:
    """The phase at no more than the rate that one flow gets between sites, if it crosses them."""
    if isinstance(phase.pattern, AllToAll):  # whose flows may be too many to list
        largest = phase.pattern.hot_load * phase.pattern.crossing(group)
    else:
        source, target, flows = phase.pattern.flows(group)
        largest = float(np.max(flows[group.site[source] != group.site[target]], initial=0))
    if not largest:
        return phase
    return replace(phase, flow_rate=min(phase.flow_rate, group.flow_limit / largest))
