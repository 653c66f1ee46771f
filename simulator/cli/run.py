"""`clustersim run`."""

from pathlib import Path
from typing import Annotated

import typer

from simulator.cli.common import AsJson, ScenarioName, Settings, note, print_json, print_view
from simulator.cli.progress import shown_progress

Out = Annotated[
    Path | None,
    typer.Option("--out", metavar="DIR", help="Write summary.json and the plots to this folder."),
]
NoFold = Annotated[
    bool,
    typer.Option(
        "--no-fold", help="Replay every rank, not one of each class: same answer, slower."
    ),
]


def run(
    scenario: ScenarioName,
    settings: Settings = None,
    out: Out = None,
    no_fold: NoFold = False,
    as_json: AsJson = False,
) -> None:
    """Simulate a step: does it fit, how fast, where the time goes."""
    with shown_progress() as progress:
        from simulator.outcome.summary import summary_of
        from simulator.scenario.files import prepare_folder
        from simulator.scenario.setup import prepare
        from simulator.scenario.source import parse_settings
        from simulator.simulation import simulate

        progress("reading the scenario", None)
        setup = prepare(scenario, parse_settings(settings or ()))
        if out is not None:
            prepare_folder(out)
        outcome = simulate(setup, fold=not no_fold, progress=progress)
        if out is not None:
            from simulator.cli.outputs import write_outputs

            written = write_outputs(outcome, out, progress)

    if as_json:
        print_json(summary_of(outcome))
    else:
        from simulator.views.terminal import summary_view

        print_view(summary_view(outcome))
        if out is not None:
            note(f"\nWrote {', '.join(written)} to {out}")
