"""Reads a user's calibration, and applies its factors to the links."""

import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np

from schedules.job import Job
from simulator.errors import Problem, idle, refuse
from simulator.scenario.read import yaml_text
from simulator.scenario.read.earlier import by_tier
from simulator.scenario.read.files import read_text
from simulator.scenario.read.source import Source, load
from simulator.scenario.schema.calibration import FACTORS, LINK_FACTORS, Calibration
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
        return _on_both_tiers(section) if section.basis else section
    path = source.file("calibration.file", section.file)
    data, lines = yaml_text.parse(split_file(path)[0], str(path))
    places = {"": str(path)} | {name: f"{path}:{line}" for name, line in lines.items()}
    with Source(places=places).locating():
        keys = load(data).data if isinstance(data, dict) else None
        version = str((keys or {}).pop("version", 1))
        if keys is None or version not in ("1", "2", "3") or "file" in keys:
            fix = "write it with `clustersim calibrate`"
            raise refuse("", "is not a calibration of version 1, 2 or 3", fix)
        stored = validated(Calibration, keys)
    stored = stored if version == "3" else _on_both_tiers(stored)
    return stored.model_copy(update=section.given() | {"file": None})


def _on_both_tiers(stored: Calibration) -> Calibration:
    return stored.model_copy(update=by_tier(stored.given()))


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
    changed = [name for name in FACTORS if name not in LINK_FACTORS and getattr(factors, name) != 1]
    if changed and (not job.model.has_shape or gpu.is_ideal):
        reason = "on a profiled model's layers, or on the ideal GPU"
        yield idle(f"calibration.{changed[0]}", reason)


def calibrated_links(described: Cluster | Network, factors: Calibration) -> Cluster | Network:
    """The cluster with its scale-up links and the others slowed, each by their own factor."""
    if factors.network == factors.scale_up == 1:
        return described
    if isinstance(described, Cluster):
        scale_up, nic = described.scale_up, described.nic
        return replace(
            described,
            scale_up=replace(scale_up, efficiency=min(1.0, scale_up.efficiency / factors.scale_up)),
            nic=replace(nic, efficiency=min(1.0, nic.efficiency / factors.network)),
        )
    a, b, component = described.source, described.target, described.component
    inside, is_host = np.isin(component, component[described.gpu_nodes]), described.kinds == "host"
    factor = np.where(inside[a] & inside[b], factors.scale_up, factors.network)
    factor[is_host[a] | is_host[b]] = 1  # as on a preset
    return replace(described, efficiency=np.minimum(1.0, described.efficiency / factor))
