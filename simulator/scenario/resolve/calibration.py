"""Reads a user's calibration, and applies its factors to the links."""

import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from schedules.job import Job
from simulator.errors import Problem, idle, refuse
from simulator.scenario.read import yaml_text
from simulator.scenario.read.files import read_text
from simulator.scenario.read.source import Source, load
from simulator.scenario.schema.calibration import FACTORS, Calibration
from simulator.scenario.schema.fields import validated
from topologies.hardware.cluster import Cluster
from topologies.hardware.gpus import Gpu
from topologies.network import Network

FILE_HEADER = "# Factors on predicted times, from `clustersim calibrate`.\n"
MAX_FILE_BYTES = 2**28
_MEASUREMENTS = re.compile(r"^measurements:.*(?:\n(?:[-#\s].*)?$)*+", re.M)


def resolve_calibration(section: Calibration, source: Source) -> Calibration:
    """The factors of a `calibration` section, with those of the file that it names."""
    if section.file is None:
        return section
    path = source.file("calibration.file", section.file)
    data, lines = yaml_text.parse(split_file(path)[0], str(path))
    places = {"": str(path)} | {name: f"{path}:{line}" for name, line in lines.items()}
    with Source(places=places).locating():
        keys = load(data).data if isinstance(data, dict) else None
        if keys is None or str(keys.pop("version", 1)) not in ("1", "2") or "file" in keys:
            fix = "write it with `clustersim calibrate`"
            raise refuse("", "is not a calibration of version 1 or 2", fix)
        stored = validated(Calibration, keys)
    return stored.model_copy(update=section.given() | {"file": None})


def split_file(path: Path) -> tuple[str, str]:
    """A calibration's text without its measurements, and their text.

    They may be long, and a scenario does not need them, so they are not parsed here.
    """
    text = read_text(path, MAX_FILE_BYTES)
    if not (found := _MEASUREMENTS.search(text)):
        return text, ""
    after = text[found.end() :].rstrip()
    return text[: found.start()] + (after and "\n" * found[0].count("\n") + after), found[0]


def idle_factors(factors: Calibration, job: Job, gpu: Gpu) -> Iterator[Problem]:
    """Kernel factors need kernels, and a GPU that falls short of its peaks."""
    changed = [name for name in FACTORS if name != "network" and getattr(factors, name) != 1]
    if changed and (not job.model.has_shape or gpu.is_ideal):
        reason = "on a profiled model's layers, or on the ideal GPU"
        yield idle(f"calibration.{changed[0]}", reason)


def calibrated_links(described: Cluster | Network, factors: Calibration) -> Cluster | Network:
    """The cluster with its links slowed by the `network` factor."""

    def slowed(efficiency: float) -> float:
        return min(1.0, efficiency / factors.network)

    if factors.network == 1:
        return described
    if isinstance(described, Cluster):
        scale_up, nic = (
            replace(c, efficiency=slowed(c.efficiency)) for c in (described.scale_up, described.nic)
        )
        return replace(described, scale_up=scale_up, nic=nic)
    graph = described.graph.copy()
    for a, b, cable in graph.edges(data=True):
        if "host" not in (graph.nodes[a]["kind"], graph.nodes[b]["kind"]):  # as on a preset
            cable["efficiency"] = slowed(cable["efficiency"])
    return Network(graph)
