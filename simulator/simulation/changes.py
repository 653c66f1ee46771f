"""A job with some of its keys changed, exactly as `--set` would change them."""

import json
import shlex
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from simulator.errors import Problem, ScenarioError
from simulator.outcome.described import DescribedOutcome
from simulator.scenario.resolve.setup import Setup, prepare
from simulator.simulation.jobs import simulate

Settings = Mapping[str, Any]  # by dotted key; None removes one

_LAYOUT_KEYS = {"parallel.tp", "parallel.cp", "parallel.pp", "cluster.gpus"}


class Change(NamedTuple):
    """A change to one job that is accepted, and that its framework can run."""

    settings: Settings  # as the user must give them
    scenario: Setup  # the first job's setup, which holds any others
    number: int  # of the job that was changed

    @property
    def setup(self) -> Setup:
        return (self.scenario, *self.scenario.neighbours)[self.number]


def change_of(outcome: DescribedOutcome, settings: Settings) -> Change | None:
    """Apply settings to an outcome's job. None if they are refused, or draw a new warning.

    Keys of the scenario that the change leaves without effect are removed along with it.
    """
    before = outcome.setup
    assert before
    if before.section.parallel.dp and _LAYOUT_KEYS & settings.keys():
        settings = {**settings, "parallel.dp": None}
    prefix = f"jobs.{outcome.job}." if before.scenario.jobs else ""
    settings = {prefix + key: value for key, value in settings.items()}
    known = {warning.key for warning in before.warnings} - settings.keys()

    def attempt(settings: Settings) -> tuple[Change, list[Problem]]:
        scenario = prepare(before.source.changed(settings))
        if "cluster.gpus" not in settings:  # so that its network is not built again
            scenario = replace(scenario, hardware=before.hardware)
        change = Change(settings, scenario, outcome.job)
        return change, [each for each in change.setup.warnings if each.key not in known]

    try:
        change, warnings = attempt(settings)
        idle = [each.key for each in warnings if each.kind == "idle" and not each.item]
        if idle and settings.keys().isdisjoint(idle):
            change, warnings = attempt({**settings, **dict.fromkeys(idle)})
    except ScenarioError:
        return None
    return None if warnings else change


def replayed(change: Change, engine: str) -> DescribedOutcome | None:
    """The changed job's outcome. None if it aborts, is too large, or loses a fault's target."""
    try:
        first = simulate(change.scenario, engine=engine)
    except ScenarioError:
        return None
    outcome = (first, *first.neighbours)[change.number]
    return None if outcome.abort else outcome


def as_flags(settings: Settings) -> str:
    """Write settings as they are given on the command line.

    >>> as_flags({"parallel.dp": None, "training.offload": ["optimizer", "parameters"]})
    "--set parallel.dp=null --set 'training.offload=[optimizer,parameters]'"
    """
    return " ".join(
        "--set " + shlex.quote(f"{key}={json.dumps(value, separators=(',', ':'))}".replace('"', ""))
        for key, value in sorted(settings.items())
    )
