"""What the long links between sites allow the flows of a collective."""

from dataclasses import replace

import numpy as np

from topologies.collectives.groups import GroupTopology
from topologies.collectives.patterns import AllToAll, HostCopy
from topologies.collectives.phases import Phase


def most_rate(phase: Phase, group: GroupTopology) -> float:
    """No flow of the phase is quicker than this, as those that leave a site share its links."""
    if group.exit_rate == np.inf or isinstance(phase.pattern, AllToAll | HostCopy):
        return phase.flow_rate
    source, target, flows = phase.pattern.flows(group)
    leaving = np.bincount(group.site[source], flows * (group.site[source] != group.site[target]))
    most = float(leaving.max(initial=0))
    return min(phase.flow_rate, group.exit_rate / most) if most else phase.flow_rate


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
