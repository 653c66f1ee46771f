"""`clustersim run`."""

from functools import partial
from typing import Annotated

import typer

from simulator.cli.common import note, print_json, print_view
from simulator.cli.options import AsJson, Force, Out, OverridesOption, ScenarioName, parse_overrides
from simulator.cli.progress import shown_progress
from simulator.errors import refuse

_WHAT_IF_RUNS = 8  # roughly, with those of the advice

Ranks = Annotated[
    str | None,
    typer.Option(
        "--ranks",
        metavar="LIST",
        help="Ranks for timeline-detail.png and the traces, as in 0,8,16-19.",
    ),
]
Time = Annotated[
    str | None,
    typer.Option("--time", metavar="START:END", help="The time that they show, as in 2s:2.1s."),
]
NoFold = Annotated[
    bool,
    typer.Option(
        "--no-fold",
        help="Replay every rank, even those that behave alike. Same answer, but slower.",
    ),
]
Engine = Annotated[
    str,
    typer.Option(
        "--engine",
        metavar="NAME",
        help="The replay: simpy, compiled, or auto for the quicker. Same answer.",
    ),
]
WhatIf = Annotated[
    bool,
    typer.Option("--what-if", help="Also try changes that may speed it up, and faster links."),
]


def run(
    scenario: ScenarioName,
    overrides: OverridesOption = None,
    out: Out = None,
    ranks: Ranks = None,
    time: Time = None,
    no_fold: NoFold = False,
    engine: Engine = "auto",
    what_if: WhatIf = False,
    force: Force = False,
    as_json: AsJson = False,
) -> None:
    """Simulate a step: does it fit, how fast, where the time goes."""
    if out is None and (ranks or time):
        raise refuse("--ranks" if ranks else "--time", "chooses what is drawn", "add --out DIR")
    with shown_progress() as progress:
        from simulator.cli.outputs import NAMES, RunOutput, write_outputs
        from simulator.cli.zoom import zoom_of
        from simulator.engine.choice import expect_runs
        from simulator.outcome.described import DescribedOutcome
        from simulator.simulation.sources import prepare_any, simulate_any
        from simulator.studies.advice.fitting import fitting_advice

        progress("reading the scenario", None)
        setup = prepare_any(scenario, keys := parse_overrides(overrides))
        zoom = zoom_of(ranks, time, len(setup.gpus))
        if out:
            from simulator.cli.destination import BESIDE_A_REPORT, claim, scenario_files

            folder = claim(out, NAMES, scenario_files([scenario], keys), force, BESIDE_A_REPORT)
        adviser = partial(fitting_advice, engine=engine, thorough=what_if)
        expect_runs(_WHAT_IF_RUNS if what_if else 1)
        outcome = simulate_any(
            setup, not no_fold, progress=progress, engine=engine, adviser=adviser, briefly=not out
        )

        def advise() -> None:
            fits = all(job.fits for job in outcome.jobs)
            progress("summing up" if fits else "looking for changes that would fit", None)
            _ = [job.memory_advice for job in outcome.jobs if isinstance(job, DescribedOutcome)]

        changes: list[dict[str, object]] | None = [] if what_if else None
        if what_if and not outcome.abort:
            from simulator.studies.advice.what_if import what_ifs

            changes = what_ifs(outcome, progress, engine, meanwhile=advise)
        else:
            advise()
        answer = RunOutput(outcome, zoom, changes)
        if out:
            written = write_outputs(answer, folder, progress)

    if as_json:
        print_json(answer.summary)
    else:
        from simulator.views.text.run import summary_view
        from simulator.views.text.what_if import what_if_view

        print_view(summary_view(outcome))
        if what_if and outcome.abort:
            note("\nThere are no what-ifs, because the job aborted.")
        elif changes is not None:
            print_view(what_if_view(changes))
        if out is not None:
            note(f"\nWrote {', '.join(written)} to {out}")
    if out is not None and answer.traced.warning:
        note(answer.traced.warning)
