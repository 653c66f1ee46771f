"""Replays of one job under other schedules."""

from dataclasses import replace
from typing import Any

from schedules.build.batches import has_uneven_documents
from simulator.engine.inputs import Conditions
from simulator.errors import ScenarioError
from simulator.faults.injection import conditions_of, injections_of
from simulator.outcome.described import DescribedOutcome
from simulator.scenario.resolve.again import resolved_again
from simulator.scenario.resolve.pipeline import resolve_pipeline, with_blocking_sends
from simulator.scenario.resolve.setup import Setup
from simulator.simulation.placed import evened_workload, placed, run_jobs, worst_workload


def with_schedule(setup: Setup, schedule: Any, chunks: int) -> Setup | None:
    """The job under a named schedule or given orders. It is None if it cannot take them."""
    keys = {"schedule": schedule, "virtual_stages": chunks}
    keys |= {"memory_limit": None, "microbatch_group": None}
    parallel = setup.section.parallel.model_copy(update=keys)
    section = setup.section.model_copy(update={"parallel": parallel})
    try:
        job = resolved_again(setup, section)
        pipeline = resolve_pipeline(section, job, setup.cost_model, setup.source, [])
    except ScenarioError:
        return None
    job = with_blocking_sends(section, job, pipeline)
    return replace(setup, section=section, job=job, pipeline=pipeline)


def lasting_conditions(scenario: Setup, setup: Setup) -> Conditions:
    """The slow links and stragglers that hold for the whole run, and so can be planned for."""
    network = setup.hardware.router(setup.job.uses_host_memory).network
    lasting = [
        each
        for each in injections_of(scenario, network)
        if not each.fault.at and each.fault.until is None and each.effect.jitter is None
        if 0 not in (*each.effect.gpu_speed.values(), *each.effect.link_capacity.values())
    ]
    return conditions_of(lasting, scenario.scenario.timeout)


def replayed(setup: Setup, conditions: Conditions, even: bool = False) -> DescribedOutcome:
    """The job alone on its cluster. With `even`, all microbatches have the mean shape."""
    setup = replace(setup, syncs=False)  # DiLoCo's outer step takes as long under any schedule
    job, router = placed(setup), setup.hardware.router(setup.job.uses_host_memory)
    worst = None
    if even and has_uneven_documents(setup.job):
        job = replace(job, workload=evened_workload(setup, 1))
    elif workload := worst_workload(setup):
        fullest = replace(job, workload=workload)
        worst = DescribedOutcome.of(setup, run_jobs(router, [fullest], conditions), fullest)
    return DescribedOutcome.of(setup, run_jobs(router, [job], conditions), job, worst=worst)
