"""The keys of a fault inside a step. Which ones each kind takes is in `simulator.faults.kinds`."""

from typing import Annotated, Any

from simulator import units
from simulator.errors import refuse
from simulator.scenario.schema.fields import (
    Factor,
    Index,
    Listed,
    Reads,
    Section,
    Text,
    Time,
    key,
    ranged,
)


def _share_or_rate(value: Any) -> tuple[float, bool]:
    """The amount, and whether it is a share. A bare number up to 1 is one."""
    text = str(value).strip()
    is_share = text.endswith("%") or (units.bytes_per_s(value) <= 1 and not text[-1].isalpha())
    amount = units.share(value) if is_share else units.bytes_per_s(value)
    if amount < (1e-6 if is_share else 1e3):
        raise refuse(
            "",
            f"{units.shown(value)} is too small",
            "write it like 25% or 100Gb/s, or use link_down",
        )
    return amount, is_share


class Fault(Section):
    kind: Text = key(..., "straggler, slow_link, link_down, switch_down, gpu_down or jitter")
    at: Time = key(0, "when it strikes")
    until: Time | None = key(None, "when it ends (never)")
    job: Index = key(0, "whose ranks `rank` and `nic` count, where there are several jobs")
    rank: Annotated[list[Index], Listed] | None = key(None, "one rank, or a list")
    slowdown: Factor = key(1, "how many times longer a straggler computes")
    nic: Index | None = key(None, "a rank, for the cable of its NIC")
    link: Annotated[list[Text], Listed] | None = key(
        None, "two nodes of the graph, for their cable"
    )
    switch: Text | None = key(None, "a switch of the graph")
    bandwidth: Annotated[tuple[float, bool], Reads(_share_or_rate, type=["number", "string"])] = (
        key((1, True), "what a slow link has left: a share or a rate")
    )
    sigma: Annotated[float, ranged(units.share, 0, 1)] = key(
        0, "the spread of jitter's speed factors"
    )
