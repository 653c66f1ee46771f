"""A small cluster through one run: where its parts are drawn, and how busy each is over time."""

from typing import Any

import numpy as np

from schedules.ops import MAIN, Transfer
from simulator.engine.inputs import NS
from simulator.errors import printable
from simulator.outcome.described import DescribedOutcome
from simulator.views.data.sketch import sketch_of
from simulator.views.data.spans import KIND_NAMES, in_time_order, spans_of, whole_run
from simulator.views.text.network import family
from topologies.network import Floats, Network

MOST_IN_A_ROW = 16
SLOTS = 400  # of time, about one for each frame that is played


def cluster_data(outcome: DescribedOutcome) -> dict[str, Any]:
    """The first job's first GPUs and the network above them, with their activity in each slot.

    A GPU has the kind of op that it computes, or -1. A cable has the percentage of its line rate
    that its busier direction carries; if it is unlimited, 1 whenever it carries anything.
    """
    network, traffic = outcome.record.system.network, outcome.links
    gpus = [int(network.gpu_nodes[gpu]) for gpu in outcome.setup.gpus[:MOST_IN_A_ROW]]
    nodes = _above(network, gpus)
    small = network.among(np.isin(np.arange(len(network.names)), list(nodes)))
    edges_s = np.linspace(*whole_run(outcome), SLOTS + 1)
    slowed = {
        link
        for _, effect in outcome.injections
        for link, capacity in effect.link_capacity.items()
        if capacity < network.capacity[link]
    }
    slow_gpus = {network.gpu_nodes[g] for _, effect in outcome.injections for g in effect.gpu_speed}

    rows, boxes = sketch_of(small).rows, dict[int, dict[str, Any]]()
    for number, row in enumerate(rows):
        members = sorted(network.number[small.names[node]] for box in row.boxes for node in box)
        for place, node in enumerate(members):
            boxes[node] = {
                "name": printable(network.names[node]),
                "row": number,
                "x": (place + 0.5) / len(members),
                "faulty": node in slow_gpus,
            }
    for rank, node in enumerate(gpus):
        boxes[node] |= {"rank": rank, "doing": _doing(outcome, rank, edges_s)}

    rates = traffic.rates(edges_s * NS)
    cables = []
    for a in nodes:
        for b, link in network.out[a].items():
            if b in boxes and (a < b or a not in network.out[b]):
                both = [link, network.out[b].get(a, link)]
                rate, line = rates[traffic.link_class[both]].max(axis=0), network.bandwidth[link]
                share = rate / line if np.isfinite(line) else (rate > 1e-6 * rate.max()) / 100
                cables.append(
                    {
                        "ends": [boxes[a]["name"], boxes[b]["name"]],
                        "busy": np.rint(100 * np.minimum(share, 1)).astype(int).tolist(),
                        "faulty": not slowed.isdisjoint(both),
                    }
                )
    firsts = (row.boxes[0][0] for row in rows)
    return {
        "end_s": float(edges_s[-1]),
        "rows": [printable(family(small.names[n], small.kinds[n])) for n in firsts],
        "boxes": list(boxes.values()),
        "cables": cables,
        "kinds": KIND_NAMES,
        "note": f"The first {len(gpus)} of {outcome.gpus:,} GPUs." * (len(gpus) < outcome.gpus),
    }


def _above(network: Network, gpus: list[int]) -> list[int]:
    """These GPUs, and each further tier of NICs and switches while it is small enough to draw."""
    nodes, tier = list(gpus), set(gpus)
    while tier:
        tier = {
            neighbour
            for node in tier
            for neighbour in network.out[node]
            if network.kinds[neighbour] not in ("gpu", "host") and neighbour not in nodes
        }
        kinds = [network.kinds[node] for node in tier]
        if any(kinds.count(kind) > MOST_IN_A_ROW for kind in set(kinds)):
            break
        nodes += sorted(tier)
    return nodes


def _doing(outcome: DescribedOutcome, rank: int, edges_s: Floats) -> list[int]:
    spans = spans_of(outcome, rank, (0.0, float(edges_s[-1])))
    computes = np.array([op.stream == MAIN and not isinstance(op, Transfer) for op in spans.ops])
    spans = in_time_order(spans.where(computes[spans.op]))
    middles_s = (edges_s[:-1] + edges_s[1:]) / 2
    latest = np.searchsorted(spans.start_s, middles_s, side="right") - 1
    # Before the first span, -1 picks the entry that is appended.
    is_running = middles_s < np.append(spans.end_s, 0)[latest]
    kinds: list[int] = np.where(is_running, np.append(spans.kind, -1)[latest], -1).tolist()
    return kinds
