"""A network as rows of boxes and the lines between them, few enough to read. It draws nothing."""

from dataclasses import dataclass
from math import ceil

import numpy as np

from simulator.views.text.network import families, plural
from topologies.hashing import classes_of, hashed
from topologies.network import Floats, Ints, Network

MOST_BOXES = 32


@dataclass(frozen=True)
class Row:
    """The nodes at one level of the network, grouped into boxes."""

    level: int  # 0 for GPUs, up through the fabric; -1 for what joins only GPUs
    title: str
    boxes: list[list[int]]  # the nodes in each


@dataclass(frozen=True, eq=False)
class Sketch:
    """The rows of boxes that stand for a network, and the lines between them."""

    rows: list[Row]
    lines: dict[str, Floats]  # by tier: a row of (x, level, x, level) for each; x is 0 to 1


def sketch_of(network: Network) -> Sketch:
    """Lay a network out in rows by distance from the GPUs, with at most `MOST_BOXES` in each."""
    levels = _levels(network)
    x, rows = np.zeros(len(levels)), []
    for level in np.unique(levels).tolist():
        nodes = np.flatnonzero(levels == level).tolist()
        each = _box_size(len(nodes))
        boxes = [nodes[first : first + each] for first in range(0, len(nodes), each)]
        x[nodes] = (np.arange(len(nodes)) // each + 0.5) / len(boxes)
        counts = families(network, np.array(nodes))
        title = "\n".join(plural(count, name) for name, count in counts.items())
        rows.append(Row(level, title + (f"\n{each:,} a box" if each > 1 else ""), boxes))
    a, b, (_, box) = network.source, network.target, classes_of(hashed(x, levels))
    links, lines = np.flatnonzero((a < b) & (box[a] != box[b])), {}
    links = links[classes_of(hashed(box[a[links]], box[b[links]], network.tier[links]))[0]]
    ends = np.column_stack([x[a[links]], levels[a[links]], x[b[links]], levels[b[links]]])
    for tier, name in enumerate(network.tier_names):
        lines[name] = np.unique(ends[network.tier[links] == tier], axis=0)
    return Sketch(rows, lines)


def _box_size(nodes: int) -> int:
    """Even boxes if that leaves enough of them, and else a power of two, as nodes and racks are."""
    least = ceil(nodes / MOST_BOXES)
    power = 1 << (least - 1).bit_length()
    even = (size for size in range(least, 2 * least + 1) if nodes % size == 0)
    return power if nodes % power == 0 else next(even, power)


def _levels(network: Network) -> Ints:
    """Hops from the nearest GPU."""
    levels = np.full(len(network.names), -1)
    levels[network.gpu_nodes] = level = 0
    while len(reached := network.target[(levels[network.source] == level)]):
        level += 1
        levels[reached[levels[reached] < 0]] = level
    levels[levels < 0] = level  # what no GPU reaches
    onward = np.bincount(network.source, levels[network.target] > 0, len(levels)) > 0
    local = (levels == 1) & ~onward & (network.kinds != "nic")
    if "nic" in network.kinds or onward[levels == 1].any():
        levels[local] = -1
    return levels
