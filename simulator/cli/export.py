"""`clustersim export`."""

import sys
from typing import TYPE_CHECKING, Annotated

import typer

from simulator.cli.common import AsJson, ScenarioName, Settings, note, print_json

if TYPE_CHECKING:
    from simulator.exporters.export import Launch


def export(
    scenario: ScenarioName,
    settings: Settings = None,
    to: Annotated[
        str | None,
        typer.Option(
            "--to", metavar="megatron|torchtitan|deepspeed", help="The framework to launch it with."
        ),
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Print what launches a scenario, or without --to its pipeline schedule as PyTorch's CSV."""
    from simulator.exporters.export import launch_of
    from simulator.scenario.read.files import as_unicode
    from simulator.scenario.read.source import parse_settings
    from simulator.scenario.resolve.pipeline import exported
    from simulator.scenario.resolve.setup import prepare
    from simulator.simulation.auto.choice import with_searched_schedules

    setup = prepare(scenario, parse_settings(settings or ()))
    launch = None if to is None else launch_of(setup, to)
    setup = setup if launch else with_searched_schedules(setup)
    with setup.source.locating():
        text = launch.text if launch else exported(setup.pipeline)
    if as_json:
        print_json(launch.summary() if launch else {"text": text})
    else:  # it is usually redirected to a file, which should be UTF-8 whatever the locale is
        sys.stdout.buffer.write(as_unicode(text).encode("utf-8"))
        sys.stdout.flush()
    for warning in (launch or setup).warnings:
        note(f"warning: {warning}")
    if launch:
        note_unsaid(launch)
    elif setup.neighbours:
        note("warning: jobs: this is the first job's schedule")


def note_unsaid(launch: "Launch") -> None:
    """Lists what the training script must set, and how the launch differs from the scenario."""
    if launch.in_script:
        note("Set these in the training script:")
    for setting in launch.in_script:
        note(f"  - {setting}")
    if launch.unsaid:
        note(f"Could not be said to {launch.framework}:")
    for problem in launch.unsaid:
        note("  - " + str(problem).replace("\n", "\n  "))
