"""`clustersim export`."""

from typing import TYPE_CHECKING, Annotated

import typer

from simulator.cli.common import note, print_file, print_json, warn
from simulator.cli.options import AsJson, OverridesOption, ScenarioName, parse_overrides

if TYPE_CHECKING:
    from simulator.exporters.export import Launch


def export(
    scenario: ScenarioName,
    overrides: OverridesOption = None,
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
    from simulator.scenario.resolve.pipeline import exported
    from simulator.scenario.resolve.setup import prepare
    from simulator.simulation.auto.choice import with_searched_schedules

    setup = prepare(scenario, parse_overrides(overrides))
    launch = None if to is None else launch_of(setup, to)
    setup = setup if launch else with_searched_schedules(setup)
    with setup.source.locating():
        text = launch.text if launch else exported(setup.pipeline)
    if as_json:
        print_json(launch.summary() if launch else {"text": text})
    else:
        print_file(text)
    warn((launch or setup).warnings)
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
