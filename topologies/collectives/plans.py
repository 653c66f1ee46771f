"""Chooses how a collective runs.

Like NCCL, we estimate every algorithm and protocol on an empty fabric and take the quickest.
"""

from dataclasses import dataclass, replace
from math import inf

from topologies.collectives import algorithms
from topologies.collectives.across_sites import limited
from topologies.collectives.algorithms import ALGORITHMS
from topologies.collectives.groups import GroupTopology
from topologies.collectives.patterns import AllToAll, HostCopy
from topologies.collectives.phases import Phase, sent_share

__all__ = ["ALGORITHMS", "KINDS", "CollectivePlan", "plan", "sent_share"]

KINDS = (
    "all_reduce",
    "all_gather",
    "reduce_scatter",
    "all_to_all",
    "broadcast",
    "reduce",
    "send_recv",
)

SMS_ON_SCALE_UP = 16  # NCCL runs a channel on each SM that it borrows; from its published logs
SMS_ON_ONE_NIC = 4  # assumed


@dataclass(frozen=True)
class CollectivePlan:
    """The algorithm that was chosen for a collective, and its phases in order."""

    algorithm: str
    phases: tuple[Phase, ...]
    sent_bytes: float = 0.0  # by the mean member; a ring's volume, whatever the algorithm
    sms: int = 0  # borrowed from each member while it runs

    def repeated(self, times: int) -> "CollectivePlan":
        """The plan of this many such collectives, one after another."""
        if times == 1:
            return self
        phases = tuple(
            replace(
                each,
                flow_bytes=times * each.flow_bytes,
                latency_s=times * each.latency_s,
                passes=times * each.passes,
                estimate_s=times * each.estimate_s,
            )
            for each in self.phases
        )
        return CollectivePlan(self.algorithm, phases, times * self.sent_bytes, self.sms)


def plan(
    kind: str, size_bytes: float, group: GroupTopology, exchange: AllToAll | None = None
) -> CollectivePlan:
    """Choose the quickest algorithm. `size_bytes` is the whole buffer, as in nccl-tests.

    The group's own `algorithm`, if it has one, is used wherever it applies.
    """
    chosen = _quickest(kind, size_bytes, group, exchange)
    if group.flow_limit == inf or not group.site.any():
        return chosen
    return replace(chosen, phases=tuple(limited(phase, group) for phase in chosen.phases))


def _quickest(
    kind: str, size_bytes: float, group: GroupTopology, exchange: AllToAll | None
) -> CollectivePlan:
    if kind in ("to_host", "from_host"):
        return CollectivePlan("copy", (Phase(HostCopy(kind == "to_host"), size_bytes),))
    if group.size == 1:
        return CollectivePlan("none", ())
    if kind == "send_recv":
        return CollectivePlan("direct", (algorithms.send(size_bytes, group),), size_bytes)
    if kind == "all_to_all":
        exchange = exchange or AllToAll()
        phases: tuple[Phase, ...] = (algorithms.all_to_all(size_bytes, group, exchange),)
        return CollectivePlan(
            "direct", phases, size_bytes * exchange.sent_share(group), SMS_ON_SCALE_UP
        )
    forced = list(ALGORITHMS[group.algorithm](kind, size_bytes, group)) if group.algorithm else []
    # Without a library's latencies there is nothing to choose by, and the textbook's ring stands.
    # It does between sites too, where it enters and leaves each site only once.
    chooses = group.fit and not group.periods and not group.site.any()
    usual = ("ring", "tree", "in-switch", "pat") if chooses else ("ring",)
    candidates = forced or [c for way in usual for c in ALGORITHMS[way](kind, size_bytes, group)]
    name, phases = min(candidates, key=lambda each: sum(phase.estimate_s for phase in each[1]))
    sms = SMS_ON_SCALE_UP if group.largest_domain > 1 else SMS_ON_ONE_NIC
    if name == "in-switch" and (fit := group.fit):
        sms = int(fit.in_switch_sms_across if len(group.domains) > 1 else fit.in_switch_sms)
    return CollectivePlan(name, phases, size_bytes * sent_share(kind, group.size), sms)
