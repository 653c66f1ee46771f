"""A scenario, checked and with every choice settled."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

from schedules.job import Job
from simulator.errors import Problem, ScenarioError, refuse
from simulator.scenario import schema
from simulator.scenario.calibration import (
    calibrated_links,
    calibrated_software,
    resolve_calibration,
)
from simulator.scenario.fields import validated
from simulator.scenario.hardware import Hardware, resolve_hardware
from simulator.scenario.model import resolve_model
from simulator.scenario.pipeline import Pipeline, resolve_pipeline
from simulator.scenario.placement import place
from simulator.scenario.source import Given, Overrides, Source, load
from simulator.scenario.training import idle_keys, resolve_job

MAX_LAYER_PASSES = 4_000_000  # layers × microbatches × steps
MAX_STAGE_PASSES = 1_000_000  # stages × microbatches × steps; each takes some 5 kB


@dataclass(frozen=True, eq=False)
class Setup:
    """One job. Where a scenario has several, the first one's setup holds the others."""

    name: str
    source: Source
    scenario: schema.Scenario
    section: schema.Job  # the scenario itself, or an item of its `jobs`
    hardware: Hardware
    gpus: list[int]  # of each rank
    job: Job
    pipeline: Pipeline
    warnings: list[Problem]
    neighbours: tuple["Setup", ...] = ()

    @property
    def warmup_steps(self) -> int:
        """When steps overlap, the first one is not yet steady and is left out of the figures."""
        return int("steps" in self.job.overlap and self.job.mesh.pp > 1)


def prepare(given: Given | Source, overrides: Overrides = None) -> Setup:
    problems: list[Problem] = []
    source = given if isinstance(given, Source) else load(given, overrides, problems)
    warnings: list[Problem] = []
    with source.locating():
        with _collecting(problems):
            scenario = validated(schema.Scenario, source.data)
        if problems:
            raise ScenarioError(*problems, *_further_problems(source, problems))
        sections = _job_sections(scenario, source)
        # The cluster and the models do not depend on each other, so report the faults of all.
        models = []
        with _collecting(problems):
            hardware = resolve_hardware(scenario.cluster, scenario.seed, source, warnings)
        with _collecting(problems):
            factors = resolve_calibration(scenario.calibration, source)
        for prefix, section in sections.items():
            with _collecting(problems), _under(prefix):
                models.append(resolve_model(section.model, source))
        if problems:
            raise ScenarioError(*problems)

        hardware = replace(hardware, described=calibrated_links(hardware.described, factors))
        taken: set[int] = set()
        placed = {}
        for prefix in sorted(
            sections, key=lambda p: not isinstance(sections[p].placement.nodes, list)
        ):
            with _under(prefix):
                placed[prefix] = place(
                    sections[prefix].placement, hardware.nodes, taken, scenario.seed
                )
        setups = []
        for number, ((prefix, section), model) in enumerate(zip(sections.items(), models)):
            gpus, own = placed[prefix], list[Problem]()
            with _under(prefix):
                job = resolve_job(section, model, hardware.gpu(gpus[0]), len(gpus), scenario.seed)
                software = calibrated_software(job.framework.software, factors)
                job = replace(job, framework=replace(job.framework, software=software))
                _check_size(job, section.parallel.virtual_stages or 1, scenario.steps)
                pipeline = resolve_pipeline(section, job, hardware.gpu(gpus[0]), source, own)
            own = [w._replace(key=prefix + w.key) for w in (*own, *idle_keys(section, job))]
            located = list(map(source.locate, own if number else warnings + own))
            name = section.name or (f"job {number}" if prefix else source.name)
            setups.append(
                Setup(name, source, scenario, section, hardware, gpus, job, pipeline, located)
            )
    return replace(setups[0], neighbours=tuple(setups[1:]))


def _further_problems(source: Source, known: list[Problem]) -> list[Problem]:
    """Those of the sections that stand alone, and whose keys could all be read."""
    broken = {problem.key.partition(".")[0] for problem in known}
    names = [n for n in ("model", "cluster", "calibration") if n in source.data and n not in broken]
    problems: list[Problem] = []
    for name in names:
        with _collecting(problems):
            part = validated(schema.Scenario, {name: source.data[name]})
            if name == "cluster":
                resolve_hardware(part.cluster, 0, source, [])
            elif name == "calibration":
                resolve_calibration(part.calibration, source)
            elif "jobs" not in source.data:  # where it would only hold their defaults
                resolve_model(part.model, source)
    return [problem for problem in problems if problem not in known]


def _job_sections(scenario: schema.Scenario, source: Source) -> dict[str, schema.Job]:
    """By the prefix of their keys. Job keys at a scenario's top are defaults for its `jobs`."""
    if not scenario.jobs:
        return {"": scenario}
    shared = {k: v for k, v in source.data.items() if k in schema.Job.model_fields and k != "name"}
    jobs = source.data["jobs"]
    return {
        f"jobs.{number}.": validated(schema.Job, load(shared, own).data, f"jobs.{number}")
        for number, own in enumerate(jobs)
    }


@contextmanager
def _under(prefix: str) -> Iterator[None]:
    try:
        yield
    except ScenarioError as error:
        raise ScenarioError(
            *(p._replace(key=p.key and prefix + p.key) for p in error.problems)
        ) from None


@contextmanager
def _collecting(problems: list[Problem]) -> Iterator[None]:
    try:
        yield
    except ScenarioError as error:
        problems += error.problems


def _check_size(job: Job, chunks: int, steps: int) -> None:
    layers = job.model.layers
    for count, what, limit in (
        (layers, "layer", MAX_LAYER_PASSES),
        (min(job.mesh.pp * chunks, layers), "stage", MAX_STAGE_PASSES),
    ):
        if count * job.microbatches * steps > limit:
            cause = (
                f"{count:,} {what}s × {job.microbatches:,} microbatches × {steps:,} steps"
                f" is over the limit of {limit:,} {what} passes"
            )
            if steps > job.microbatches:
                raise refuse("steps", cause, "lower it; one step is the steady state already")
            fix = "lower it, or raise batch.micro or the number of replicas"
            raise refuse("batch.global", cause, fix)
