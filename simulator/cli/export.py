"""`clustersim export`."""

import os
import shutil
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from simulator.cli.common import note, print_file, print_json, warn
from simulator.cli.options import AsJson, Force, OverridesOption, ScenarioName, parse_overrides
from simulator.cli.progress import shown_progress
from simulator.errors import refuse

if TYPE_CHECKING:
    from simulator.exporters.export import Launch


def export(
    scenario: ScenarioName,
    overrides: OverridesOption = None,
    to: Annotated[
        str | None,
        typer.Option(
            "--to",
            metavar="NAME",
            help="megatron, torchtitan or deepspeed for a launch; chakra for its ops as traces.",
        ),
    ] = None,
    out: Annotated[
        Path | None, typer.Option("--out", metavar="DIR", help="Where to write chakra's files.")
    ] = None,
    force: Force = False,
    as_json: AsJson = False,
) -> None:
    """Print what launches a scenario, or without --to its pipeline schedule as PyTorch's CSV."""
    from simulator.exporters.export import launch_of, target_of

    if to is not None and target_of(to) == "chakra":
        return _export_chakra(scenario, parse_overrides(overrides), out, force, as_json)
    if out is not None:
        raise refuse("--out", "is only for --to chakra", "redirect the output with > FILE")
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


def _export_chakra(
    scenario: str, keys: dict[str, Any], out: Path | None, force: bool, as_json: bool
) -> None:
    if out is None:
        raise refuse("--to", "chakra writes a file for each rank", "add --out DIR")
    with shown_progress() as progress:
        from simulator.cli.destination import claim, scenario_files
        from simulator.exporters.chakra import ChakraFiles
        from simulator.simulation.sources import prepare_any
        from simulator.simulation.streams import programs_of

        setup = prepare_any(scenario, keys)
        files = ChakraFiles(setup.name, programs_of(setup))
        nearest = next(each for each in (out, *out.absolute().parents) if os.path.exists(each))
        files.check_room(shutil.disk_usage(nearest).free)
        names = [f"{files.stem}.*.et", files.groups_file]
        folder = claim(out, names, scenario_files([scenario], keys), force)

        def write(number: int, name: str, path: Path) -> None:
            progress("writing the traces", number / len(files))
            path.write_bytes(files[name])

        written = folder.write({name: partial(write, n, name) for n, name in enumerate(files)})
    if as_json:
        print_json({"folder": str(out), "files": written})
    else:
        note(
            f"Wrote {len(files) - 1:,} traces, {out / files.stem}.RANK.et, and {files.groups_file}."
        )
    warn([*setup.warnings, *files.warnings])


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
