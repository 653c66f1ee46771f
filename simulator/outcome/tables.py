"""Results as DataFrames, with a row for every real rank and link."""

from collections.abc import Iterable
from functools import cache
from typing import Any

import numpy as np
import pandas as pd

from schedules.ops import AXES, Compute, Op, Transfer
from simulator.engine.inputs import NS
from simulator.engine.lower import PHASES
from simulator.errors import refuse
from simulator.outcome.critical_path import CAUSES
from simulator.outcome.outcome import Outcome
from simulator.outcome.simulated import SimulatedOutcome
from simulator.outcome.timeline import NO_LAYER, labels_of
from simulator.units import shown
from topologies.network import Network

_MOST_SLOTS = 10_000


def ranks_table(outcome: SimulatedOutcome) -> pd.DataFrame:
    """A row for every rank: where its time goes, and its peak memory."""
    rows = []
    for rank in outcome.classes:
        breakdown, worst = outcome.breakdown_s(rank), outcome.at_worst.figures(rank.rank)
        busy_s = breakdown["compute"] + breakdown["recompute"] + breakdown["optimizer"]
        rows.append(
            {
                "simulated_as": rank.rank,
                "end_s": rank.end_ns / NS,
                "busy_s": busy_s,
                **{f"{category}_s": time_s for category, time_s in breakdown.items()},
                "sent_bytes": sum(outcome.sent_bytes(rank).values()),
                "peak_memory_bytes": sum(worst.peak) if outcome.knows_peak else None,
                **{f"{category}_bytes": size for category, size in worst.peak._asdict().items()},
                "fits": sum(worst.peak) <= rank.usable_bytes if outcome.knows_peak else None,
            }
        )
    table = pd.DataFrame(rows).iloc[outcome.class_of].reset_index(drop=True)
    for axis, place in outcome.coordinates.items():
        table.insert(0, f"{axis}_rank", place)
    table.insert(0, "rank", table.index)
    return table


def links_table(outcome: SimulatedOutcome) -> pd.DataFrame:
    """A row for each direction of every link: its bytes by axis, and its utilization."""
    network, links = outcome.record.system.network, outcome.links
    names = np.array(network.names, dtype=object)
    by_axis = links.bytes_by_axis[links.link_class]
    return pd.DataFrame(
        {
            "source": names[network.source],
            "target": names[network.target],
            "tier": network.tiers,
            "bandwidth": network.bandwidth,
            "bytes": by_axis.sum(axis=1),
            "utilization": links.utilization,
            **{f"{axis}_bytes": column for axis, column in zip(AXES, by_axis.T)},
        }
    )


def _purpose(op: Op) -> str | None:
    if isinstance(op, Transfer):
        return op.activity
    return op.purpose if isinstance(op, Compute) else None


def ops_table(outcome: Outcome, ranks: Iterable[int]) -> pd.DataFrame:
    """A row for every compute and transfer of these ranks."""

    @cache
    def of_class(rank: int) -> pd.DataFrame:
        timeline = outcome.timeline(rank)
        kinds = pd.DataFrame(
            [
                (op.name, op.kind, op.axis, float(op.size_bytes))
                if isinstance(op, Transfer) and op.activity in AXES
                else (op.name, _purpose(op), None, 0.0)
                for op in timeline.ops
            ],
            columns=["name", "kind", "axis", "size_bytes"],
        )
        times = pd.DataFrame(
            {
                "stream": [timeline.ops[op].stream for op in timeline.op],
                "start_s": timeline.start_ns / NS,
                "end_s": timeline.end_ns / NS,
                "posted_s": timeline.posted_ns / NS,
            }
        )
        _, actions, _, action, phase, layer = labels_of(timeline)
        places = np.array([*((a.stage, a.microbatch) for a in actions), (-1, -1)])[action]
        numbers = pd.DataFrame({"stage": places[:, 0], "microbatch": places[:, 1], "layer": layer})
        labels = numbers.astype("Int64").mask(numbers == [-1, -1, NO_LAYER])
        labels.insert(2, "phase", [PHASES[each] for each in phase.tolist()])
        table = pd.concat([times, kinds.iloc[timeline.op].reset_index(drop=True), labels], axis=1)
        return table[table["kind"].notna()]  # the rest only mark memory

    numbers = outcome.rank_numbers
    tables = [of_class(outcome.figures(rank).rank).assign(rank=numbers[rank]) for rank in ranks]
    table = pd.concat(tables, ignore_index=True)
    return table[["rank", *table.columns[:-1]]]


def path_table(outcome: Outcome) -> pd.DataFrame:
    """A row for each op on the critical path, in order of time."""
    ops, op, cause, start_ns, end_ns, rank = outcome.critical_path.segments
    return pd.DataFrame(
        {
            "rank": rank,
            "stream": np.array([each.stream for each in ops], object)[op],
            "start_s": start_ns / NS,
            "end_s": end_ns / NS,
            "cause": np.array(CAUSES, object)[cause],
            "name": np.array([each.name for each in ops], object)[op],
        }
    )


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
