"""Makes a lesson of a user's scenario, with controls around that job's own settings."""

import json
import os
from collections.abc import Iterable, Iterator, Mapping
from functools import partial
from itertools import product
from math import isfinite
from pathlib import Path
from typing import Any

from simulator.errors import Problem, ScenarioError, printable
from simulator.playground.controls import Control, Lesson, each
from simulator.playground.lessons import SCHEDULES
from simulator.scenario.read.source import Overrides, Source
from simulator.scenario.resolve.setup import Setup, prepare
from simulator.studies.variants import Grid, check_keys, grid_of, leaves
from simulator.units import format_bytes
from topologies.hardware.cluster import Cluster

_MOST_SETTINGS = 10_000  # each may have to be checked, to find one that runs
_POWERS = (1, 2, 4, 8, 16, 32, 64)
_FACTORS = (0.25, 0.5, 1, 2, 4)
# What a scenario may have spelled out for its own sizes, and would not hold at others.
_FOLLOWS_GPUS = {"parallel.dp": None}
_FOLLOWS_STAGES = dict.fromkeys(("parallel.layer_split", "parallel.mtp_stage"))
_FOLLOWS_SCHEDULE = _FOLLOWS_STAGES | dict.fromkeys(
    ("parallel.virtual_stages", "parallel.microbatch_group", "parallel.memory_limit")
)
_FOLLOWS_RECOMPUTE = dict.fromkeys(
    f"training.{key}"
    for key in ("recompute_modules", "recompute_layers", "recompute_every", "keep", "keep_on_host")
)


def lesson_of(source: Source) -> Lesson:
    """Offer a scenario's settings. With every control at its default, it is the scenario itself."""
    setup = prepare(source)
    controls = [*_job_controls(setup), *_cluster_controls(setup)]
    offered = [control for control in controls if len(control.options) > 1]
    which = " The job's controls change the first job." * bool(setup.neighbours)
    return _lesson(source, offered, which)


def lesson_over(source: Source, vary: Grid) -> Lesson:
    """Offer a control for each varied key. It opens on the scenario's own values, if they run."""
    grid = grid_of(vary, _MOST_SETTINGS, "vary fewer keys or values")
    check_keys(source, grid)
    given = dict(leaves(source.data))
    own_first = [sorted(grid[key], key=lambda value: value != given.get(key)) for key in grid]
    start = _first_valid(source, (dict(zip(grid, values)) for values in product(*own_first)))
    return _lesson(source, [_varying(key, grid[key], start[key]) for key in grid], "")


def _first_valid(source: Source, points: Iterable[Overrides]) -> Overrides:
    first = None
    for point in points:
        try:
            prepare(source.changed(point))
            return point
        except ScenarioError as error:
            first = first or error
    cause = "no setting can run, and the first is refused as follows"
    raise ScenarioError(Problem("--vary", cause), *(first.problems if first else ()))


def _varying(key: str, values: list[Any], start: Any) -> Control:
    options: dict[str, Overrides] = {}
    for value in values:
        if {key: value} not in options.values():
            text = _text(value)  # two files may have one name
            options[f"{text} ({len(options) + 1})" if text in options else text] = {key: value}
    default = next(text for text, keys in options.items() if keys[key] == start)
    is_slider = len(options) > 2 and all(text[:1].isdigit() for text in options)
    return Control(key, printable(key), options, default, is_slider)


def _text(value: Any) -> str:
    """Write a value as a control shows it. A file goes by its name, as the page may be public."""
    if isinstance(value, dict):
        return "{" + ", ".join(f"{key}: {_text(each)}" for key, each in value.items()) + "}"
    if isinstance(value, list):
        return f"[{', '.join(map(_text, value))}]"
    if not isinstance(value, str):
        return json.dumps(value, default=str)
    path = Path(os.path.expanduser(value))
    is_file = path.is_absolute() or os.path.exists(path) or path.suffix[1:].isalpha()
    return printable(path.name if is_file else value)


def _lesson(source: Source, controls: list[Control], note: str) -> Lesson:
    """The tab has the file's name, since a scenario's own may tell of what a control changes."""
    name = source.data.get("name")
    start = f"The controls change “{printable(str(name))}”. " if name else ""
    return Lesson(
        "scenario",
        printable(source.name),
        "Your scenario",
        f"{start}Pin this run, then change a setting to see the two on one axis.{note}",
        source,
        tuple(controls),
        follows=partial(renamed, source.name),
        is_own=True,
    )


def renamed(name: str, keys: Overrides) -> Overrides:
    """Name a job by the keys that were changed, since its own name may no longer be true."""
    changes = ", ".join(f"{key}={_text(value)}" for key, value in keys.items() if value is not None)
    return {"name": f"{name} with {changes}"} if changes else {}


def _job_controls(setup: Setup) -> Iterator[Control]:
    job, mesh, gpus = setup.job, setup.job.mesh, len(setup.gpus)
    prefix = "jobs.0." if setup.scenario.jobs else ""

    def control(
        key: str, label: str, own: str, options: Mapping[str, Overrides], is_slider: bool = True
    ) -> Control:
        under = {text: {prefix + k: v for k, v in keys.items()} for text, keys in options.items()}
        return Control(key.rpartition(".")[2], label, under | {own: {}}, own, is_slider)

    def counts(key: str, label: str, own: int, values: Iterable[int], also: Overrides) -> Control:
        options = {str(n): {key: n, **also} for n in sorted({own, *values})}
        return control(key, label, str(own), options)

    degrees = [n for n in _POWERS if gpus % n == 0]
    if job.model.has_shape:
        yield counts("parallel.tp", "Tensor-parallel degree", mesh.tp, degrees[:5], _FOLLOWS_GPUS)
        yield counts("parallel.cp", "Context-parallel degree", mesh.cp, degrees[:5], _FOLLOWS_GPUS)
    if job.model.keys.get("experts"):
        yield counts("parallel.ep", "Expert-parallel degree", mesh.ep, degrees, {})
    stages = [n for n in degrees if n <= job.model.layers]
    yield counts("parallel.pp", "Pipeline ranks", mesh.pp, stages, _FOLLOWS_GPUS | _FOLLOWS_STAGES)
    yield counts("parallel.zero", "ZeRO stage", job.zero, range(4), {})
    sequences = job.global_batch
    yield counts("batch.global", "Sequences a step", sequences, _around(sequences), {})
    yield counts("batch.micro", "Sequences a microbatch", job.micro, _POWERS[:4], {})

    schedules = {
        text: {"parallel.schedule": name, **_FOLLOWS_SCHEDULE} for text, name in SCHEDULES.items()
    }
    name = setup.pipeline.name
    own = next((text for text in SCHEDULES if SCHEDULES[text] == name), printable(name))
    yield control("schedule", "Schedule", own, schedules, is_slider=False)
    kinds = ("none", "selective", "full") if job.model.has_shape else ("none", "full")
    recomputes = {kind: {"training.recompute": kind, **_FOLLOWS_RECOMPUTE} for kind in kinds}
    yield control("recompute", "Recompute", job.recompute, recomputes, is_slider=False)


def _cluster_controls(setup: Setup) -> Iterator[Control]:
    cluster, gpus = setup.hardware.described, len(setup.gpus)
    if not isinstance(cluster, Cluster):  # a graph of the user's own has one size and one speed
        return
    if not setup.scenario.jobs and not setup.section.placement.given():
        sizes: dict[str, Overrides] = {
            str(n): {"cluster.gpus": n, **_FOLLOWS_GPUS} for n in _around(gpus)
        }
        yield Control("gpus", "GPUs", sizes | {str(gpus): {}}, str(gpus))
    if isfinite(rate := cluster.nic.bandwidth) and len(setup.hardware.nodes) > 1:
        rates = each("cluster.nic_bandwidth", [rate * x for x in _FACTORS], _per_second)
        own = _per_second(rate)
        yield Control("network", "Network, per NIC", rates | {own: {}}, own)


def _around(count: int) -> list[int]:
    return [int(count * factor) for factor in _FACTORS if count * factor % 1 == 0]


def _per_second(rate: float) -> str:
    return f"{format_bytes(rate)}/s"
