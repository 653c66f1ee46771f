"""Everything that a scenario can name, read from the registries."""

from collections.abc import Callable, Mapping
from inspect import getdoc
from math import isfinite
from typing import Any

from rich.console import Group, RenderableType
from rich.table import Column, Table
from rich.text import Text

from schedules.build import counting
from schedules.pipelines.registry import SCHEDULES
from simulator.scenario.huggingface.presets import preset, presets
from simulator.scenario.read.source import load, shipped
from simulator.units import format_bytes, format_count
from topologies.hardware.gpus import GPUS
from topologies.hardware.presets import CLUSTERS, FABRICS

Entry = dict[str, Any]
Catalogue = dict[str, list[Entry]]


def catalogue() -> Catalogue:
    """Return what `clustersim list --json` prints. Sizes are in bytes, and rates in bytes/s."""
    return {
        "models": [
            {
                "name": name,
                "parameters": counting.parameters(model),
                "layers": model.layers,
                "hidden": model.hidden,
                "experts": model.keys["experts"],
            }
            for name, model in zip(presets(), map(preset, presets()))
        ],
        "clusters": [
            {
                "name": name,
                "gpu": cluster.gpu.name,
                "gpus_per_node": cluster.gpus_per_node,
                "scale_up_bandwidth": cluster.scale_up.bandwidth,
                "nics_per_node": cluster.nics_per_node,
                "nic_bandwidth": cluster.nic.bandwidth,
                "fabric": cluster.fabric.kind,
            }
            for name, cluster in CLUSTERS.items()
        ],
        "gpus": [
            {
                "name": name,
                "flops": gpu.flops,
                "memory_bytes": gpu.memory_bytes,
                "memory_bandwidth": gpu.memory_bandwidth,
            }
            for name, gpu in GPUS.items()
        ],
        "fabrics": [
            {"name": name, "description": (getdoc(build) or "").partition("\n")[0]}
            for name, build in FABRICS.items()
        ],
        "schedules": [
            {"name": name, "description": entry.summary} for name, entry in SCHEDULES.items()
        ],
        "scenarios": [
            {"name": name, "description": load(path).data.get("name", "")}
            for name, path in shipped().items()
        ],
    }


def catalogue_view(known: Catalogue) -> RenderableType:
    """Lay out the catalogue for a terminal."""
    width = max(len(entry["name"]) for entries in known.values() for entry in entries)
    parts: list[RenderableType] = []
    for section, (title, usage, describe) in _SECTIONS.items():
        table = Table.grid(Column(style="cyan", no_wrap=True), Column(), padding=(0, 2))
        for entry in known[section]:
            table.add_row(Text(f"  {entry['name']:{width}}"), Text(describe(entry)))
        parts += [Text(), Text.assemble((title, "bold"), (f" ({usage})", "dim")), table]
    return Group(*parts[1:])


def _model(model: Entry) -> str:
    experts = f", {model['experts']} experts" if model["experts"] else ""
    shape = f"{model['layers']} layers, {model['hidden']:,} wide"
    return f"{format_count(model['parameters']):>6}, {shape}{experts}"


def _cluster(cluster: Entry) -> str:
    parts = [f"{cluster['gpus_per_node']} × {cluster['gpu']}"]
    if isfinite(cluster["scale_up_bandwidth"]):
        parts[0] += f" at {cluster['scale_up_bandwidth'] / 1e9:g} GB/s"
    if not isfinite(cluster["nic_bandwidth"]):
        parts.append("unlimited links")
    elif cluster["nics_per_node"]:
        parts.append(f"{cluster['nics_per_node']} × {cluster['nic_bandwidth'] * 8e-9:g} Gb/s NIC")
    return ", ".join([*parts, cluster["fabric"]])


def _gpu(gpu: Entry) -> str:
    memory = "unlimited memory"
    if isfinite(gpu["memory_bytes"]):
        memory = f"{format_bytes(gpu['memory_bytes'])} at {format_bytes(gpu['memory_bandwidth'])}/s"
    return f"{gpu['flops'] / 1e12:5,.0f} TFLOP/s, {memory}"


def _described(entry: Entry) -> str:
    return str(entry["description"])


_SECTIONS: Mapping[str, tuple[str, str, Callable[[Entry], str]]] = {
    "models": ("Models", "model", _model),
    "clusters": ("Clusters", "cluster.preset", _cluster),
    "gpus": ("GPUs", "cluster.gpu", _gpu),
    "fabrics": ("Fabrics", "cluster.fabric.kind", _described),
    "schedules": ("Schedules", "parallel.schedule", _described),
    "scenarios": ("Scenarios", "clustersim run NAME, clustersim show NAME", _described),
}
