"""Hardware from a cluster alone, for questions that need no job."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from simulator.errors import Problem, refuse
from simulator.scenario.read.source import Overrides, Source, is_graph, is_graph_file, load
from simulator.scenario.resolve.hardware import Hardware, resolve_hardware
from simulator.scenario.schema import sections as schema
from simulator.scenario.schema.fields import validated
from topologies.hardware.presets import CLUSTERS


def hardware_of(
    cluster: Any, overrides: Overrides | None = None, warnings: list[Problem] | None = None
) -> Hardware:
    """Build hardware from a `cluster` section, a preset's name, a graph or a graph's path."""
    is_path = isinstance(cluster, os.PathLike) or (
        isinstance(cluster, str)
        and cluster not in CLUSTERS
        and (os.path.isfile(cluster) or "." in cluster)
    )
    section = {"graph": cluster} if is_path or is_graph(cluster) else cluster
    return _resolved(load({"cluster": section}, overrides), [] if warnings is None else warnings)


def hardware_in(name: str, overrides: Overrides | None, warnings: list[Problem]) -> Hardware:
    """Build the hardware of a named preset, graph file or scenario. The scenario needs no job."""
    if name in CLUSTERS or is_graph_file(Path(name)):
        return hardware_of(name, cluster_overrides(overrides or {}), warnings)
    return _resolved(load(name, overrides), warnings)


def cluster_overrides(overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Put `cluster.` before overrides that lack it, and refuse those that need a job."""
    dotted = {}
    for key, value in overrides.items():
        first = key.strip().lower().partition(".")[0]
        if first not in ("cluster", "seed") and first in schema.Scenario.model_fields:
            raise refuse(key, "has no effect without a job", "set only seed and cluster keys")
        dotted[key if first in ("cluster", "seed") else f"cluster.{key}"] = value
    return dotted


def _resolved(source: Source, warnings: list[Problem]) -> Hardware:
    with source.locating():
        scenario = validated(schema.Scenario, source.data)
        layouts = [job.parallel for job in scenario.jobs or [scenario]]
        return resolve_hardware(scenario.cluster, scenario.seed, source, warnings, layouts)
