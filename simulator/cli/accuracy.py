"""`clustersim validate` and `calibrate`."""

from pathlib import Path
from typing import Annotated

import typer

from simulator.cli.common import json_text, note, picture, print_json, print_view, warn
from simulator.cli.options import AsJson, Force, OverridesOption, parse_overrides
from simulator.cli.progress import shown_progress
from simulator.errors import Problem, refuse, suggest

_TABLE = "A table with a run in each row: dotted scenario keys, and measured.step_time."
_MEASUREMENTS = (
    "Any mix of tables of runs, logs, nccl-tests output, traces, recordings and calibrations."
)
Families = Annotated[
    list[str] | None,
    typer.Option("--family", metavar="NAME", help="Only this family's runs. May be repeated."),
]


def validate(
    table: Annotated[
        Path | None,
        typer.Argument(metavar="[RUNS.csv]", help=f"{_TABLE} By default, published runs."),
    ] = None,
    families: Families = None,
    out: Annotated[
        Path | None,
        typer.Option("--out", metavar="DIR", help="Write validation.json and accuracy.png there."),
    ] = None,
    overrides: OverridesOption = None,
    force: Force = False,
    as_json: AsJson = False,
) -> None:
    """Report the error against measured runs."""
    with shown_progress() as progress:
        from simulator.cli.destination import claim
        from simulator.studies.accuracy import validation
        from simulator.studies.accuracy.run_tables import RL_RUNS, published_runs, read_runs
        from simulator.views.text.accuracy import validation_view

        warnings: list[Problem] = []
        runs = read_runs(table, warnings) if table else published_runs() + read_runs(RL_RUNS)
        known = dict.fromkeys(run.family for run in runs)
        for family in families or ():
            if family not in known:
                raise refuse(
                    "--family", f"the table has no family {family!r}", suggest(family, known)
                )
        chosen = [run for run in runs if run.family in (families or known)]
        names = "validation.json", "accuracy.png"
        folder = out and claim(out, names, [table] if table else [], force)
        report = validation.validate(chosen, parse_overrides(overrides), progress)
        if not table and not overrides:
            report["left_out_error"] = validation.left_out_error(report["families"])
        if folder:
            from simulator.views.plots.accuracy import plot_accuracy

            folder.write({names[0]: json_text(report), names[1]: picture(plot_accuracy(report))})
    print_json(report) if as_json else print_view(validation_view(report))
    warn(warnings)


def calibrate(
    table: Annotated[list[Path], typer.Argument(metavar="FILE...", help=_MEASUREMENTS)],
    scenario: Annotated[
        str | None,
        typer.Option(
            "--scenario",
            metavar="S",
            help="The job that was measured. For nccl-tests, a preset or a graph file will do.",
        ),
    ] = None,
    out: Annotated[
        Path, typer.Option("--out", metavar="FILE", help="Where to write the factors.")
    ] = Path("calibration.yaml"),
    overrides: OverridesOption = None,
    force: Force = False,
    as_json: AsJson = False,
) -> None:
    """Fit efficiency factors to your own runs."""
    with shown_progress() as progress:
        from simulator.cli.destination import claim_file
        from simulator.studies.accuracy.mixed_calibration import calibrate_files
        from simulator.views.text.accuracy import calibration_view

        warnings: list[Problem] = []
        write = claim_file(out, [], force)  # a calibration may be read, added to and replaced
        keys = parse_overrides(overrides)
        calibrated = calibrate_files(table, scenario, keys, progress, warnings)
        report = calibrated.report
        write(calibrated.file_text)
    if as_json:
        print_json(report | {"file": str(out)})
    else:
        print_view(calibration_view(report))
        note(f"Wrote {out}. To use it, add `calibration: {out}` to a scenario.")
    warn(warnings)
