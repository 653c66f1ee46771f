"""The utilization of chosen links over time, as a DataFrame."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import pandas as pd

from simulator.engine.inputs import NS
from simulator.errors import refuse
from simulator.outcome.simulated import SimulatedOutcome
from simulator.units import shown
from topologies.network import Network

_MOST_SLOTS = 10_000


def utilization_table(
    outcome: SimulatedOutcome, pairs: Iterable[tuple[str, str]] | None, slots: int
) -> pd.DataFrame:
    """A row for each slot of time, and a column for each of these links or each tier's busiest."""
    if slots not in range(1, _MOST_SLOTS + 1):
        raise refuse("slots", f"{shown(slots)} is out of range", f"use 1 to {_MOST_SLOTS:,}")
    network, traffic = outcome.record.system.network, outcome.links
    if pairs is None:
        links = list(traffic.busiest_of_tiers.values())
    else:
        links = [_link(network, p) for p in (pairs if isinstance(pairs, Iterable) else [pairs])]
    edges_ns = np.linspace(0, max(outcome.record.end_ns, 1), int(slots) + 1)
    rates = traffic.rates(edges_ns)[traffic.link_class[links]]
    return pd.DataFrame(
        (rates / traffic.line_rates(np.array(links, int), edges_ns)).T,
        pd.Index(edges_ns[:-1] / NS, name="start_s"),
        [network.link_name(link) for link in links],
    )


def _link(network: Network, pair: Any) -> int:
    try:
        source, target = (network.number[str(name)] for name in pair)
        return network.out[source][target]
    except (KeyError, TypeError, ValueError):
        fix = "give a list of (source, target), as in result.links"
        raise refuse("links", f"there is no link {shown(pair)}", fix) from None
