"""A user's own efficiency factors, which `clustersim calibrate` fits."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Annotated

from schedules.frameworks import Software
from schedules.job import Job
from schedules.models import Profiled
from simulator.errors import Problem, refuse
from simulator.scenario import units, yaml_text
from simulator.scenario.fields import Section, Text, key, ranged, validated
from simulator.scenario.files import read_text
from simulator.scenario.source import Source, load
from topologies.cluster import Cluster
from topologies.gpus import Gpu
from topologies.network import Network

FACTORS = ("gemm", "attention", "elementwise", "launch", "network")
FACTOR_RANGE = (0.05, 20.0)
FILE_HEADER = "# Factors on predicted times, from `clustersim calibrate`.\n"

Multiplier = Annotated[float, ranged(units.number, *FACTOR_RANGE)]


class Calibration(Section):
    file: Text | None = key(
        None, "written by `clustersim calibrate`; keys beside it take precedence"
    )
    gemm: Multiplier = key(1, "multiplies the time of matrix products")
    attention: Multiplier = key(1, "multiplies attention's")
    elementwise: Multiplier = key(1, "multiplies that of memory-bound kernels")
    launch: Multiplier = key(1, "multiplies the host's time")
    network: Multiplier = key(1, "divides what links deliver, which never exceeds their line rate")


def resolve_calibration(section: Calibration, source: Source) -> Calibration:
    if section.file is None:
        return section
    path = source.file("calibration.file", section.file)
    data, lines = yaml_text.parse(read_text(path), str(path))
    places = {"": str(path)} | {name: f"{path}:{line}" for name, line in lines.items()}
    with Source(places=places).locating():
        keys = load(data).data if isinstance(data, dict) else None
        if keys is None or str(keys.pop("version", 1)) != "1" or "file" in keys:
            raise refuse(
                "", "is not a calibration of version 1", "write it with `clustersim calibrate`"
            )
        stored = validated(Calibration, keys)
    return stored.model_copy(update=section.given() | {"file": None})


def file_text(factors: dict[str, float]) -> str:
    return FILE_HEADER + "version: 1\n" + "".join(f"{name}: {x}\n" for name, x in factors.items())


def calibrated_software(software: Software, factors: Calibration) -> Software:
    return replace(
        software,
        gemm=software.gemm * factors.gemm,
        attention=software.attention * factors.attention,
        elementwise=software.elementwise * factors.elementwise,
        launch_s=software.launch_s * factors.launch,
        handover_s=software.handover_s * factors.launch,
    )


def idle_factors(factors: Calibration, job: Job, gpu: Gpu) -> Iterator[Problem]:
    """Kernel factors need kernels, and a GPU that falls short of its peaks."""
    changed = [name for name in FACTORS if name != "network" and getattr(factors, name) != 1]
    if changed and (isinstance(job.model, Profiled) or gpu.kernels is None):
        cause = "has no effect on a profiled model's layers, or on the ideal GPU"
        yield Problem(f"calibration.{changed[0]}", cause)


def calibrated_links(described: Cluster | Network, factors: Calibration) -> Cluster | Network:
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
    for _, _, cable in graph.edges(data=True):
        cable["efficiency"] = slowed(cable["efficiency"])
    return Network(graph)
