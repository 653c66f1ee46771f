"""A job with some of its keys changed, exactly as `--set` would change them."""

from dataclasses import replace
from typing import Any, NamedTuple

from schedules.frameworks.registry import offers
from simulator.errors import Problem, ScenarioError
from simulator.outcome.described import DescribedOutcome
from simulator.scenario.read.source import Overrides
from simulator.scenario.resolve.setup import Setup, prepare
from simulator.scenario.schema.fields import Section
from simulator.simulation.abridged import simulate_briefly

# When a change draws a problem with one of these keys, each further change may mend it.
_REPAIRS: dict[str, list[Overrides]] = {
    "parallel.dp": [{"parallel.dp": None}],
    "parallel.shard_group": [{"parallel.shard_group": None}],
    "parallel.layer_split": [{"parallel.layer_split": "balanced"}],
    "parallel.schedule": [{"parallel.schedule": name} for name in ("1f1b", "gpipe")],
    "parallel.pp": [{"parallel.schedule": "1f1b"}],
    "batch.global": [{"parallel.schedule": "1f1b"}],
    "parallel.zero": [{"parallel.zero": stage} for stage in (1, 3)],
    "parallel.cp": [{"parallel.zero": 3}],
    "parallel.cp_style": [{"parallel.cp_style": name} for name in ("all-gather", "ulysses")],
    "parallel.sequence_parallel": [{"parallel.sequence_parallel": True}],
    "training.dispatcher": [{"training.dispatcher": "all-to-all"}],
    "training.overlap.tp": [{"training.compile": True}],
}


class Change(NamedTuple):
    """A change to one job that is accepted, and that its framework can run."""

    overrides: Overrides  # as the user must give them
    scenario: Setup  # the first job's setup, which holds any others
    number: int  # of the job that was changed

    @property
    def setup(self) -> Setup:
        return (self.scenario, *self.scenario.neighbours)[self.number]


def given(section: Section, key: str) -> Any:
    """Return the value that a scenario sets for a dotted key, or None."""
    name, _, rest = key.partition(".")
    if not rest:
        return section.given().get(name)
    return None if (inner := getattr(section, name)) is None else given(inner, rest)


def is_offered(setup: Setup, overrides: Overrides) -> bool:
    """Rule out cheaply what the framework never has. A profiled model may be just a lesson."""
    job = setup.job
    return not job.model.has_shape or all(offers(job.framework, *x) for x in overrides.items())


def change_of(outcome: DescribedOutcome, overrides: Overrides) -> Change | None:
    """Apply overrides to an outcome's job. Return None if they are refused or draw a new warning.

    Other keys are changed along with them where they must be, or removed if they lose their effect.
    """
    before = outcome.setup
    if not is_offered(before, overrides):
        return None
    prefix = f"jobs.{outcome.job}." * bool(before.scenario.jobs)
    whole = {prefix + key: x for key, x in overrides.items() if x != given(before.section, key)}
    try:
        scenario = prepare(before.source.changed(whole))
        if "cluster.gpus" not in whole:  # so that its network is not built again
            scenario = replace(scenario, hardware=before.hardware)
        change = Change(whole, scenario, outcome.job)
        known = {each.key for each in before.warnings} - whole.keys()
        problems = [each for each in change.setup.warnings if each.key not in known]
        if not problems:
            return change
    except ScenarioError as error:
        problems = list(error.problems)
    repairs = [x for x in _repairs(problems[0], prefix) if x.keys().isdisjoint(overrides)]
    return next(filter(None, (change_of(outcome, overrides | each) for each in repairs)), None)


def _repairs(problem: Problem, prefix: str) -> list[Overrides]:
    key = problem.key.removeprefix(prefix)
    return [{key: None}] if problem.kind == "idle" and not problem.item else _REPAIRS.get(key, [])


def replayed(change: Change, engine: str) -> DescribedOutcome | None:
    """Replay a changed job. Return None if it aborts, is too large, or loses a fault's target."""
    try:
        first = simulate_briefly(change.scenario, engine=engine)
    except ScenarioError:
        return None
    outcome = (first, *first.neighbours)[change.number]
    return None if outcome.abort else outcome
