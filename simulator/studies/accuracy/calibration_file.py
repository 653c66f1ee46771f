"""The measurements that a calibration file keeps, so that it can be fitted again."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

from pydantic import Field

from simulator.errors import ScenarioError, refuse_file
from simulator.scenario.read import yaml_text
from simulator.scenario.read.earlier import as_meant
from simulator.scenario.read.graph_files import node_link_data
from simulator.scenario.read.graphs import own_graph, portable
from simulator.scenario.read.source import ScenarioData, Source
from simulator.scenario.resolve.calibration import FILE_HEADER, split_file
from simulator.scenario.resolve.setup import Setup
from simulator.scenario.resolve.spelled_out import resolved_scenario
from simulator.scenario.schema.calibration import FACTORS, Basis, Multiplier
from simulator.scenario.schema.fields import Count, Duration, Section, Text, one_of, validated
from topologies.collectives.plans import KINDS


class TimedStep(Section):
    """A row of a table, or a training log."""

    id: Text
    step_time_s: Duration
    scenario: ScenarioData


class Traced(Section):
    """What a profiler's trace gave. The trace itself is too large to keep."""

    factors: dict[Annotated[str, one_of(*FACTORS)], Multiplier]
    scenario: ScenarioData


class TimedCollective(Section):
    """One test of nccl-tests."""

    collective: Annotated[str, one_of(*KINDS)]
    ranks_per_host: Annotated[list[Count], Field(min_length=1)]
    times_s: Annotated[
        list[tuple[Annotated[int, Field(ge=1, le=2**50)], Duration]], Field(min_length=1)
    ]
    scenario: ScenarioData  # only its cluster


Measurement = TimedStep | Traced | TimedCollective
_KINDS: dict[str, type[Measurement]] = {
    "step": TimedStep,
    "trace": Traced,
    "nccl-tests": TimedCollective,
}


def scenario_of(setup: Setup) -> ScenarioData:
    """A scenario that needs no other file for its model, cluster or documents."""
    keys = with_graph(resolved_scenario(setup), setup.source)
    for job, each in zip(keys.get("jobs", [keys]), (setup, *setup.neighbours)):
        if each.job.data and each.job.data.lengths is not None:
            job["batch"]["documents"] = {"lengths": each.job.data.lengths.tolist()}
    return {name: value for name, value in keys.items() if name != "calibration"}


def with_graph(keys: ScenarioData, source: Source) -> ScenarioData:
    """The keys, with the cluster's graph in place of the path of its file."""
    cluster = keys.get("cluster")
    if not isinstance(cluster, dict) or not isinstance(cluster.get("graph"), str):
        return keys
    graph = portable(own_graph(cluster["graph"], source, []))
    return keys | {"cluster": cluster | {"graph": node_link_data(graph)}}


def file_text(basis: Basis, measurements: Sequence[Measurement]) -> str:
    """A calibration file. Each measurement is a line of JSON, which is YAML too."""
    names = {kind: name for name, kind in _KINDS.items()}
    lines = [
        "version: 3",
        *(f"{name}: {factor}" for name, factor in zip(FACTORS, basis.factors)),
        f"basis: {json.dumps(basis.model_dump())}",
        "measurements:",
        *(f"- {json.dumps({'kind': names[type(m)], **m.model_dump()})}" for m in measurements),
    ]
    return FILE_HEADER + "\n".join(lines) + "\n"


def read_measurements(path: Path) -> list[Measurement]:
    """The measurements of a calibration file. One that has none is refused."""
    head, text = split_file(path)
    try:
        items = [json.loads(line.removeprefix("- ")) for line in text.strip().split("\n")[1:]]
    except (ValueError, RecursionError):  # it was laid out anew, which is slower to read
        items = []
    if text and not items:
        items = yaml_text.parse(text, f"{path}, under measurements")[0].get("measurements")
    again = "calibrate from the files that it was made from"
    if not items or not isinstance(items, list):
        raise refuse_file(path, "is a calibration that keeps no measurements", again)
    keys = yaml_text.parse(head, str(path))[0]
    basis = keys.get("basis") if isinstance(keys, dict) else None
    measurements = []
    for number, item in enumerate(items):
        key = f"measurements.{number}"
        kind = _KINDS.get(str(item.pop("kind", ""))) if isinstance(item, dict) else None
        if kind is None:
            raise refuse_file(path, f"{key} is not one of {', '.join(_KINDS)}", again)
        try:
            measurements.append(validated(kind, as_meant(item, basis), key))
        except ScenarioError as error:
            raise ScenarioError(error.problems[0]._replace(fix=again, where=str(path))) from None
    return measurements
