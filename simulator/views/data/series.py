"""Utilization and memory over time as plain arrays, thinned to what a plot can show."""

from collections import Counter
from collections.abc import Sequence

import numpy as np

from schedules.ops import Compute
from simulator.engine.inputs import NS
from simulator.engine.lower import COMPUTE
from simulator.outcome.memory import MemoryCurve
from simulator.outcome.outcome import Outcome
from simulator.outcome.simulated import SimulatedOutcome
from simulator.views.data.spans import Window, busy_until
from topologies.network import Floats, Ints


def computing_share(outcome: Outcome, edges_s: Floats, ranks: Sequence[int] = ()) -> Floats:
    """The share of these ranks, or of all jobs', that compute between each two of these times."""
    counts = Counter((outcome, outcome.class_of[rank]) for rank in set(ranks)) or {
        (job, n): rank.count for job in outcome.jobs for n, rank in enumerate(job.classes)
    }
    busy_s = np.zeros(len(edges_s))
    for (job, number), count in counts.items():
        timeline = job.timeline(job.classes[number].rank)
        on_host = np.array(
            [isinstance(op, Compute) and op.purpose == "host" for op in timeline.ops], bool
        )
        computes = (timeline.kind == COMPUTE) & ~on_host[timeline.op]
        start_s, end_s = timeline.start_ns[computes] / NS, timeline.end_ns[computes] / NS
        busy_s += count * busy_until(start_s, end_s, edges_s)
    return np.diff(busy_s) / np.diff(edges_s) / sum(counts.values())


def busiest_links(outcome: SimulatedOutcome, edges_s: Floats) -> dict[str, Floats]:
    """The payload over the line rate of the busiest link in each tier that carries traffic."""
    network, links = outcome.record.system.network, outcome.links
    rates = links.rates(edges_s * NS)
    tiers = network.tiers
    used = links.utilization > 0  # which an unlimited link never is
    shares = {}
    for tier in dict.fromkeys(tiers[used].tolist()):
        members = np.flatnonzero(used & (tiers == tier))
        kept, first = np.unique(links.link_class[members], return_index=True)
        shares[tier] = (rates[kept] / links.line_rates(members[first], edges_s * NS)).max(axis=0)
    return shares


def thinned(curve: MemoryCurve, window: Window, slots: int) -> tuple[Floats, Ints]:
    """Times across the window, and the bytes held from each on. Each slot keeps its extremes."""
    time_s = curve.time_ns / NS
    first = max(int(np.searchsorted(time_s, window[0], "left")) - 1, 0)
    stop = max(int(np.searchsorted(time_s, window[1], "right")), first + 1)
    time_s, held = np.clip(time_s[first:stop], *window), curve.held_bytes[first:stop]
    if len(time_s) > 3 * slots:
        slot = ((time_s - window[0]) / (window[1] - window[0]) * slots).astype(int)
        lasts = np.append(np.flatnonzero(np.diff(slot)), len(slot) - 1)
        firsts = np.append(0, lasts[:-1] + 1)
        by_total = np.lexsort((held.sum(axis=1), slot))
        kept = np.unique([firsts, lasts, by_total[firsts], by_total[lasts]])
        time_s, held = time_s[kept], held[kept]
    return np.append(time_s, window[1]), np.vstack([held, held[-1]])
