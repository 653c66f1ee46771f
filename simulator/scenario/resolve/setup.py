"""A scenario, checked and with every choice settled."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from schedules.conflicts import refusals
from schedules.job import Job
from schedules.mesh import replica_role, shard_role
from simulator.cost.model import CostModel, Factors
from simulator.errors import Problem, ScenarioError, collecting, refuse, restating
from simulator.scenario.read.source import Given, Overrides, Source, load
from simulator.scenario.resolve import job_size
from simulator.scenario.resolve.calibration import (
    calibrated_links,
    idle_factors,
    resolve_calibration,
)
from simulator.scenario.resolve.documents import resolve_documents
from simulator.scenario.resolve.hardware import Hardware, resolve_hardware
from simulator.scenario.resolve.idle_keys import idle_keys
from simulator.scenario.resolve.model import resolve_model
from simulator.scenario.resolve.pipeline import Pipeline, resolve_pipeline, with_blocking_sends
from simulator.scenario.resolve.placement import place
from simulator.scenario.resolve.post_training import check_teacher, trainer_gpus, with_post_training
from simulator.scenario.resolve.sites import check_islands
from simulator.scenario.resolve.training import resolve_job
from simulator.scenario.schema import sections as schema
from simulator.scenario.schema.calibration import Calibration
from simulator.scenario.schema.fields import validated
from topologies.hardware.gpus import Gpu
from topologies.network import Ints

# Sections that have no say in whether a layout divides.
_ASIDE = {"name", "steps", "seed", "timeout", "start", "calibration", "faults", "reliability"}


@dataclass(frozen=True, eq=False)
class Setup:
    """One job. Where a scenario has several, the first one's setup holds the others."""

    name: str
    source: Source
    scenario: schema.Scenario
    section: schema.JobSection  # the scenario itself, or an item of its `jobs`
    hardware: Hardware
    gpus: list[int]  # of each rank: the trainer's, and then any that only generate
    job: Job
    pipeline: Pipeline
    cost_model: CostModel
    warnings: list[Problem]
    calibration: Calibration  # with the keys of its file
    neighbours: tuple["Setup", ...] = ()
    syncs: bool = True  # if false, only DiLoCo's inner steps are replayed

    @cached_property
    def gpu_types(self) -> list[Gpu]:
        """The distinct kinds among its GPUs."""
        return list({id(gpu): gpu for gpu in map(self.hardware.gpu, self.gpus)}.values())

    @cached_property
    def axes_across_domains(self) -> frozenset[str]:
        """The axes whose traffic leaves a scale-up domain."""
        return self._axes_where(self.hardware.spans_domains)

    @cached_property
    def axes_across_sites(self) -> frozenset[str]:
        """The axes whose traffic leaves a site."""
        if self.job.diloco or self.job.sites == 1:
            return frozenset(["dp"] * bool(self.job.diloco))
        return self._axes_where(lambda gpus: bool(np.diff(self.hardware.sites_of(gpus)).any()))

    def _axes_where(self, spans: Callable[[Ints], bool]) -> frozenset[str]:
        groups, gpus = self.job.mesh.groups(), np.array(self.gpus)
        roles = {axis: [axis] for axis in ("tp", "cp", "ep", "pp")}
        roles["dp"] = [shard_role(False), replica_role(False)]
        return frozenset(
            axis for axis, own in roles.items() if any(spans(gpus[groups[role]]) for role in own)
        )

    @property
    def steps(self) -> int:
        """The steps to measure: the scenario's, and more until the last fragment has arrived."""
        asked, sync = self.scenario.steps, self.syncs and self.job.diloco
        if not sync:
            return asked
        return max(asked, (asked - 1) // sync.interval * sync.interval + sync.delay + 1)

    @property
    def first_sync(self) -> int | None:
        """The step after which DiLoCo's first fragment leaves, if any does."""
        return self.warmup_steps if self.syncs and self.job.diloco else None

    @property
    def replayed_share(self) -> float:
        """The share of a run's steps that `steps` stand for. The rest are DiLoCo's inner steps."""
        sync = self.syncs and self.job.diloco
        return self.steps / (-(-self.steps // sync.interval) * sync.interval) if sync else 1

    @property
    def warmup_steps(self) -> int:
        """When steps overlap, the first one is not yet steady and is left out of the figures."""
        return int(self.job.overlaps_steps)


def prepare(given: Given | Source, overrides: Overrides | None = None) -> Setup:
    """Read and check a scenario, and settle its defaults. Bad input raises `ScenarioError`."""
    problems: list[Problem] = []
    source = given if isinstance(given, Source) else load(given, overrides, problems)
    return prepare_loaded(source, problems)


def prepare_loaded(source: Source, problems: list[Problem]) -> Setup:
    """Prepare a scenario that is already loaded, given the problems that reading it found."""
    warnings: list[Problem] = []
    with source.locating():
        if not problems:
            check_described(source)
        job_size.check_lists(source.data)
        with collecting(problems):
            scenario = validated(schema.Scenario, source.data)
        if problems:
            raise ScenarioError(*problems, *_further_problems(source, problems))
        sections = _job_sections(scenario, source)
        warnings += not_modelled(scenario)
        # The cluster and the models do not depend on each other, so report the faults of all.
        models = []
        with collecting(problems):
            layouts = [section.parallel for section in sections.values()]
            hardware = resolve_hardware(scenario.cluster, scenario.seed, source, warnings, layouts)
        with collecting(problems):
            factors = resolve_calibration(scenario.calibration, source)
        for prefix, section in sections.items():
            with collecting(problems), _under(prefix):
                models.append(resolve_model(section.model, source, warnings))
        if problems:
            raise ScenarioError(*problems)

        job_size.check_faults(scenario, hardware.gpus)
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
            gpu = hardware.gpu(gpus[0])
            with _under(prefix):
                data = resolve_documents(section.batch, source)
                ranks = trainer_gpus(section, len(gpus))
                site_of = hardware.sites_of(np.array(gpus[:ranks]))
                sites = len(set(site_of.tolist()))
                job = resolve_job(section, model, gpu, ranks, scenario.seed, data, sites)
                job = with_post_training(section, job, gpu, source, own)
                check_islands(job, site_of)
                for flaw in refusals(job):
                    raise refuse(*flaw)
                kernel_factors = Factors(*(getattr(factors, name) for name in Factors._fields))
                costs = (scenario.cost_model or CostModel()).replaced(
                    gpu=gpu,
                    framework=job.framework.kin,
                    ranks=ranks,
                    factors=kernel_factors,
                    ranks_per_host=min(ranks, len(hardware.nodes[0])),
                    captured="step" in job.cuda_graphs,
                    job=job,
                )
                steps = scenario.steps + (job.diloco.delay if job.diloco else 0)
                job_size.check_passes(job, job_size.expected_chunks(section.parallel), steps)
                pipeline = resolve_pipeline(section, job, costs, source, own)
                check_teacher(job, len(pipeline.split))
                job = with_blocking_sends(section, job, pipeline)
                job_size.check_passes(job, pipeline.chunks, steps)
            own += idle_keys(section, job, pipeline, gpu, source)
            own = [w._replace(key=prefix + w.key) for w in own]
            own += idle_factors(factors, job, gpu)
            located = list(map(source.locate, own if number else warnings + own))
            name = section.name or (f"job {number}" if prefix else source.name)
            setups.append(
                Setup(
                    name,
                    source,
                    scenario,
                    section,
                    hardware,
                    gpus,
                    job,
                    pipeline,
                    costs,
                    located,
                    factors,
                )
            )
    return replace(setups[0], neighbours=tuple(setups[1:]))


def not_modelled(scenario: schema.Scenario) -> list[Problem]:
    """Warn of each setting of the real job that the scenario lists as left out."""
    effect = "so the real job may differ in time or memory"
    return [Problem("not_modelled", f"{setting}, {effect}") for setting in scenario.not_modelled]


def check_described(source: Source) -> None:
    """Refuse a recording where a job's own description is needed."""
    if "recording" in source.data:
        cause = "has no model or layout, which this command needs"
        fix = "describe the job instead; run, compare, sweep, goodput and chakra take a recording"
        raise refuse("recording", cause, fix)


def _further_problems(source: Source, known: list[Problem]) -> list[Problem]:
    """Find the problems that do not depend on the keys that could not be read."""
    broken = {problem.key.partition(".")[0] for problem in known}
    problems: list[Problem] = []
    if "recording" in source.data:
        return problems
    if broken <= _ASIDE | {"training"}:
        rest = {name: value for name, value in source.data.items() if name not in broken}
        if isinstance(training := source.data.get("training"), dict):
            faulty = {".".join(problem.key.split(".")[:2]) for problem in known}
            rest["training"] = {k: v for k, v in training.items() if f"training.{k}" not in faulty}
        with collecting(problems):
            prepare(replace(source, data=rest))
        return problems
    names = [n for n in ("model", "cluster", "calibration") if n in source.data and n not in broken]
    for name in names:
        with collecting(problems):
            part = validated(schema.Scenario, {name: source.data[name]})
            if name == "cluster":
                resolve_hardware(part.cluster, 0, source, [])
            elif name == "calibration":
                resolve_calibration(part.calibration, source)
            elif "jobs" not in source.data:  # where it would only hold their defaults
                resolve_model(part.model, source, [])
    return [problem for problem in problems if problem not in known]


def _job_sections(scenario: schema.Scenario, source: Source) -> dict[str, schema.JobSection]:
    """Map each job's key prefix to its section. Job keys at the top are the jobs' defaults."""
    if not scenario.jobs:
        return {"": scenario}
    shared = {
        k: v for k, v in source.data.items() if k in schema.JobSection.model_fields and k != "name"
    }
    jobs = source.data["jobs"]
    return {
        f"jobs.{number}.": validated(schema.JobSection, load(shared, own).data, f"jobs.{number}")
        for number, own in enumerate(jobs)
    }


def _under(prefix: str) -> AbstractContextManager[None]:
    return restating(lambda problem: problem._replace(key=problem.key and prefix + problem.key))
