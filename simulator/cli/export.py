"""`clustersim export`."""

import sys

from simulator.cli.common import ScenarioName, Settings, note


def export(scenario: ScenarioName, settings: Settings = None) -> None:
    """Print a scenario's pipeline schedule as PyTorch's CSV."""
    from simulator.scenario.read.source import parse_settings
    from simulator.scenario.resolve.pipeline import exported
    from simulator.scenario.resolve.setup import prepare

    setup = prepare(scenario, parse_settings(settings or ()))
    with setup.source.locating():
        sys.stdout.write(exported(setup.pipeline))
    for warning in setup.warnings:
        note(f"warning: {warning}")
    if setup.neighbours:
        note("warning: jobs: this is the first job's schedule")
