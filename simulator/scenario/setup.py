"""A scenario, checked and with every choice settled."""

from dataclasses import dataclass

from schedules.job import Job
from simulator.errors import Problem, ScenarioError, refuse
from simulator.scenario import schema
from simulator.scenario.fields import validated
from simulator.scenario.hardware import resolve_cluster
from simulator.scenario.model import resolve_model
from simulator.scenario.pipeline import Pipeline, resolve_pipeline
from simulator.scenario.source import Given, Overrides, Source, load
from simulator.scenario.training import idle_keys, resolve_job
from topologies.cluster import Cluster

MAX_LAYER_PASSES = 4_000_000  # layers × microbatches × steps


@dataclass(frozen=True, eq=False)
class Setup:
    name: str
    source: Source
    scenario: schema.Scenario
    cluster: Cluster
    job: Job
    pipeline: Pipeline
    warnings: list[Problem]

    @property
    def warmup_steps(self) -> int:
        """When steps overlap, the first one is not yet steady and is left out of the figures."""
        return int("steps" in self.job.overlap and self.job.mesh.pp > 1)


def prepare(given: Given, overrides: Overrides = None) -> Setup:
    source = load(given, overrides)
    warnings: list[Problem] = []
    with source.locating():
        scenario = validated(schema.Scenario, source.data)
        problems: list[Problem] = []
        try:
            model = resolve_model(scenario.model, source)
        except ScenarioError as error:
            problems += error.problems
        try:
            cluster = resolve_cluster(scenario.cluster, warnings)
        except ScenarioError as error:
            problems += error.problems
        if problems:
            raise ScenarioError(*problems)
        job = resolve_job(scenario, model, cluster.gpu, cluster.gpus, scenario.seed)
        _check_size(job, scenario.steps)
        pipeline = resolve_pipeline(scenario, job, cluster.gpu, source, warnings)
    warnings = [source.locate(warning) for warning in (*warnings, *idle_keys(scenario, job))]
    return Setup(scenario.name or source.name, source, scenario, cluster, job, pipeline, warnings)


def _check_size(job: Job, steps: int) -> None:
    passes = job.model.layers * job.microbatches * steps
    if passes > MAX_LAYER_PASSES:
        cause = (
            f"{job.model.layers:,} layers × {job.microbatches:,} microbatches × {steps:,} steps"
            f" is over the limit of {MAX_LAYER_PASSES:,} layer passes"
        )
        key = "steps" if steps > job.microbatches else "batch.global"
        raise refuse(key, cause, "lower it, or raise batch.micro or the number of replicas")
