"""The keys on which the tree does not fork: their usual values, and their others."""

from collections.abc import Iterator
from typing import Any

from schedules.job import Job
from simulator.scenario.read.source import Overrides
from simulator.studies.plan.space import Space, objections


def usual_switches(space: Space, mesh: Overrides, job: Job) -> Overrides:
    """Give each switch the first of its values that these degrees and the framework allow.

    Forking the tree on every switch would multiply its size by a hundred. So the tree holds these
    values, and the others are tried on the best layouts.
    """
    usual: Overrides = {}

    def suits(key: str, value: Any) -> bool:
        own = job if value is None else space.job(mesh | usual | {key: value})
        return own is not None and not (space.is_limited and key in objections(own, {}))

    for key, each in space.switches(job).items():
        if (first := next((value for value in each if suits(key, value)), None)) is not None:
            usual[key] = first
    return usual


def switched(space: Space, overrides: Overrides) -> Iterator[Overrides]:
    """Yield the layouts that differ from this one in one switch, and that the framework can run."""
    job = space.job(overrides | {"parallel.cp_style": None})
    for key, each in space.switches(job).items() if job else ():
        others = (overrides | {key: value} for value in each if value != overrides.get(key))
        yield from filter(space.allows, others)
