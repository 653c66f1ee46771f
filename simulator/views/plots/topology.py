"""Draws a network: a fabric of switches as rows, and a torus as a lattice. Hosts are left out."""

from itertools import cycle
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.lines import Line2D
from matplotlib.patches import Patch, Rectangle

from simulator.errors import printable
from simulator.views.data.sketch import Row, sketch_of
from simulator.views.palette import INK, MUTED, OTHER_TIERS, TIERS
from simulator.views.plots import style
from simulator.views.plots.fonts import legible
from simulator.views.text.network import gpus_of, network_counts, plural, rates_of
from simulator.views.words import counted
from topologies.fabrics.dragonfly import GLOBAL
from topologies.network import Floats, Network

_GPU_COLOURS = ("#bfe0f5", "#fbdca0", "#b5e6d5", "#e8c9dc", "#dcd2f5")
_OTHER_COLOUR = "#eeeeee"
_BOX_HEIGHT, _WIDEST_BOX = 0.26, 0.07
_ARCH = 0.8  # the height of the longest global cable, in rows
_DEPTH = np.array([0.42, 0.32])  # where a step along a torus's third axis leads on the page
_PODS_DRAWN = 4


@legible
def plot_topology(network: Network, ax: Axes | None) -> Axes:
    """Draw the network's GPUs, NICs and switches, with cables coloured by tier."""
    if "host" in network.kinds:  # they carry no traffic between GPUs, and would crowd the picture
        network = network.among(network.kinds != "host")
    figures = network_counts(network)
    spare = cycle(OTHER_TIERS)
    colours = {tier["tier"]: TIERS.get(tier["tier"]) or next(spare) for tier in figures["tiers"]}
    entries: style.Entries = []
    for tier in reversed(figures["tiers"]):
        label = f"{tier['tier']}: {tier['cables']:,} × {rates_of(tier)}"
        entries.append((Line2D([], [], color=colours[tier["tier"]]), label))
    if network.coords.shape[1] in (2, 3):
        ax = ax or style.new_axes(11, 6)
        note = _draw_pods(ax, network, colours)
        entries = [
            each for each in entries if each[1].startswith(("torus:", "nic:", "site-"))
        ] or entries
    else:
        sketch = sketch_of(network)
        ax = ax or style.new_axes(13, 1.2 + 0.95 * min(len(sketch.rows), 12))
        for tier, lines in sketch.lines.items():
            _draw_lines(ax, lines, colours[tier], above=tier == GLOBAL)
        for row in sketch.rows:
            _draw_row(ax, network, row)
        levels = [row.level for row in sketch.rows]
        ax.set_yticks(levels, [row.title for row in sketch.rows], parse_math=False)
        ax.set(xlim=(0, 1), ylim=(levels[0] - 0.5, levels[-1] + 0.3 + _ARCH * (GLOBAL in colours)))
        note = ""
        if any(len(row.boxes[0]) > 1 for row in sketch.rows):
            note = "A box of several nodes shows the first one's number. A line stands for all the"
            note += " cables between two boxes."
        if len(network.gpu_types) > 1:
            entries += [
                (Patch(facecolor=colour, edgecolor=MUTED), gpu.name)
                for gpu, colour in zip(network.gpu_types, cycle(_GPU_COLOURS))
            ]
    style.heading(ax, gpus_of(figures), f"{note} Rates are of one cable, in one direction.".strip())
    ax.set_xticks([])
    ax.spines["bottom"].set_visible(False)
    style.legend(ax, entries)
    return ax


def _draw_lines(ax: Axes, lines: Floats, colour: str, above: bool) -> None:
    """Draw lines between rows, and arcs within a row: under it, or else `above` it."""
    along = np.linspace(0, 1, 17)
    paths = []
    for xa, ya, xb, yb in lines.tolist():
        if ya == yb and above:
            rise = _ARCH * abs(xb - xa) ** 0.7 * 4 * along * (1 - along)
            paths.append(np.column_stack([xa + (xb - xa) * along, ya + _BOX_HEIGHT / 2 + rise]))
        elif ya == yb:
            sag = (0.1 + 0.25 * min(4 * abs(xb - xa), 1)) * 4 * along * (1 - along)
            paths.append(np.column_stack([xa + (xb - xa) * along, ya - _BOX_HEIGHT / 2 - sag]))
        else:
            edge = np.sign(yb - ya) * _BOX_HEIGHT / 2
            paths.append(np.array([(xa, ya + edge), (xb, yb - edge)]))
    width_pt = float(np.clip(9 / np.sqrt(len(paths) or 1), 0.25, 1.3))
    ax.add_collection(LineCollection(paths, colors=colour, linewidths=width_pt, alpha=0.8))


def _draw_row(ax: Axes, network: Network, row: Row) -> None:
    width = min(0.86 / len(row.boxes), _WIDEST_BOX)
    room_pt = width * style.width_in(ax) * 72 * 0.85  # the legend has yet to take its share
    labels = [network.names[box[0]] for box in row.boxes]
    if max(map(len, labels)) * 0.62 * 6 > room_pt:
        labels = [name.partition("/")[0] for name in labels]  # node07/gpu0 goes by its host
        labels = [name[len(name.rstrip("0123456789")) :] or name[:12] for name in labels]
    size_pt = min(style.SMALL_PT, room_pt / (0.62 * max(map(len, labels)) or 1))
    types = dict(zip(network.gpu_nodes, network.gpu_type.tolist())) if row.level == 0 else {}
    for place, (box, label) in enumerate(zip(row.boxes, labels)):
        x = (place + 0.5) / len(row.boxes)
        colour = _GPU_COLOURS[types[box[0]] % len(_GPU_COLOURS)] if types else _OTHER_COLOUR
        corner = x - width / 2, row.level - _BOX_HEIGHT / 2
        look: dict[str, Any] = {"facecolor": colour, "edgecolor": MUTED, "linewidth": 0.6}
        ax.add_patch(Rectangle(corner, width, _BOX_HEIGHT, zorder=3, **look))
        if size_pt >= 4.5:
            _write(ax, x, row.level, printable(label), size_pt)


def _write(ax: Axes, x: float, y: float, text: str, size_pt: float = style.TEXT_PT) -> None:
    ax.text(x, y, text, ha="center", va="center", size=size_pt, color=INK, parse_math=False)


def _draw_pods(ax: Axes, network: Network, colours: dict[str, str]) -> str:
    """Draw the pods of a torus, in 3-D only their near faces. Return a note on what is drawn."""
    pod_of = np.unique(network.domain, return_inverse=True)[1]
    pods, coords = int(pod_of.max()) + 1, network.coords
    shape = coords.max(axis=0) + 1
    periods = network.attributes["periods"][network.gpu_nodes[0]]
    steps = np.vstack([np.eye(2), _DEPTH])[: len(shape)]
    width, height = (shape - 1) @ steps
    pitch = width + 2 + width / 8
    spots = coords @ steps + np.outer(pod_of, (pitch, 0))
    faces = coords == (*(shape[:2] - 1), 0)[: len(shape)]
    faces = (faces if len(shape) == 3 else np.ones_like(faces)) & (pod_of < _PODS_DRAWN)[:, None]

    gpu_of = np.full(len(network.names), -1)
    gpu_of[network.gpu_nodes] = np.arange(len(coords))
    a, b = gpu_of[network.source], gpu_of[network.target]
    links = np.flatnonzero((a >= 0) & (b >= 0))
    links = links[(faces[a[links]] & faces[b[links]]).any(axis=1)]
    a, b = a[links], b[links]
    wraps = abs(coords[b] - coords[a]).max(axis=1, keepdims=True, initial=0) > 1
    stubs = spots[a] - 0.55 * np.sign(coords[b] - coords[a]) @ steps
    lines: Any = np.stack([spots[a], np.where(wraps, stubs, spots[b])], axis=1)
    scale = 30 / max(pitch * min(pods, _PODS_DRAWN), 1.6 * height)
    inks = [colours[network.tiers[link]] for link in links.tolist()]
    ax.add_collection(LineCollection(lines, colors=inks, linewidths=min(0.9 * scale, 1.5)))
    x, y = spots[faces.any(axis=1)].T
    ax.scatter(x, y, s=min(4 * scale, 10) ** 2, color="#0072b2", zorder=3)

    note = f"{counted(pods, 'pod')} of {' × '.join(map(str, shape))} chips."
    note += " A stub is a cable that wraps round." * bool(wraps.any())
    note += " Only the near faces are drawn." * (len(shape) == 3)
    note += "" if any(periods) else " No axis wraps round."
    if pods > 1:
        note += f" The first {_PODS_DRAWN} are shown." * (pods > _PODS_DRAWN)
        _draw_backbone(ax, network, min(pods, _PODS_DRAWN), pitch, width, height)
    ax.set(aspect="equal", adjustable="datalim", yticks=[])
    ax.autoscale_view()
    return note


def _draw_backbone(
    ax: Axes, network: Network, pods: int, pitch: float, width: float, height: float
) -> None:
    """The network between pods, as one bar."""
    parts = network_counts(network)["nodes"]
    text = ", ".join(plural(count, name) for name, count in parts.items() if name != "gpu")
    span = (pods - 1) * pitch + width
    foot, thickness = height + 1 + span / 20, span / 20
    ax.add_patch(Rectangle((0, foot), span, thickness, facecolor=_OTHER_COLOUR, edgecolor=MUTED))
    _write(ax, span / 2, foot + thickness / 2, text)
    middles = np.arange(pods) * pitch + width / 2
    ax.vlines(middles, height + 0.8, foot, color=TIERS["nic"], linewidth=3)
