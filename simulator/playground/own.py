"""Makes a lesson of a user's scenario, with controls around that job's own settings."""

from collections.abc import Iterable, Iterator, Mapping
from math import isfinite

from simulator.errors import printable
from simulator.playground.controls import Control, Lesson, each
from simulator.playground.lessons import SCHEDULES
from simulator.scenario.read.source import Overrides, Source
from simulator.scenario.resolve.setup import Setup, prepare
from simulator.units import format_bytes
from topologies.hardware.cluster import Cluster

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
    which = " The job's controls change the first job." * bool(setup.neighbours)
    return Lesson(
        "scenario",
        printable(setup.scenario.name or source.name),
        "Your scenario",
        f"Pin this run, then change a setting to see the two on one axis.{which}",
        source,
        tuple(control for control in controls if len(control.options) > 1),
        is_own=True,
    )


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
