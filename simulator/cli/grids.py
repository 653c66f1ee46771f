"""`clustersim compare` and `sweep`."""

from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from simulator.cli.common import json_text, note, picture, print_json, print_view
from simulator.cli.options import AsJson, Force, Out, OverridesOption, ScenarioName, parse_overrides
from simulator.cli.progress import shown_progress

Vary = Annotated[
    list[str] | None,
    typer.Option(
        "--vary",
        metavar="KEY=A,B",
        help="Values to try, as in parallel.pp=2,4 or parallel.schedule=all. May be repeated.",
    ),
]
Workers = Annotated[
    int | None,
    typer.Option("--workers", metavar="N", help="How many local processes (one for each core)."),
]


def compare(
    scenarios: Annotated[
        list[str], typer.Argument(metavar="SCENARIO...", help="Files, or shipped scenarios' names.")
    ],
    vary: Vary = None,
    overrides: OverridesOption = None,
    out: Out = None,
    force: Force = False,
    as_json: AsJson = False,
) -> None:
    """Compare a few runs side by side: what differs, and what it costs."""
    with shown_progress() as progress:
        from simulator.cli.destination import BESIDE_A_REPORT, REPORT, claim, scenario_files
        from simulator.studies import compare as study
        from simulator.studies.variants import parse_vary

        grid, keys = parse_vary(vary or ()), parse_overrides(overrides)
        folder = out and claim(out, REPORT, scenario_files(scenarios, keys), force, BESIDE_A_REPORT)
        runs = study.compared(scenarios, grid, keys, progress)
        if folder:
            progress("drawing", None)
            comparison = study.Comparison(runs)
            folder.write(
                {
                    "summary.json": json_text(study.json_rows(runs)),
                    "timeline.png": picture(comparison.plot_timeline()[0]),
                    "report.html": comparison.write_report,
                }
            )

    if as_json:
        print_json(study.json_rows(runs))
    else:
        from simulator.views.text.compare import comparison_view

        print_view(comparison_view(study.flat_rows(runs)))
        if out is not None:
            note(f"\nWrote summary.json, timeline.png, report.html to {out}")


def sweep(
    scenario: ScenarioName,
    vary: Vary = None,
    overrides: OverridesOption = None,
    out: Annotated[
        Path | None,
        typer.Option(
            "--out", metavar="FILE.csv", help="Save rows as they finish. The same command resumes."
        ),
    ] = None,
    plots: Annotated[
        Path | None,
        typer.Option("--plots", metavar="DIR", help="Write lines.png and heatmap.png here."),
    ] = None,
    figure: Annotated[
        str, typer.Option("--figure", metavar="COLUMN", help="What the plots show.")
    ] = "step_time_s",
    workers: Workers = None,
    dask: Annotated[
        str | None,
        typer.Option("--dask", metavar="ADDRESS", help="Run on this Dask scheduler's workers."),
    ] = None,
    force: Force = False,
    as_json: AsJson = False,
) -> None:
    """Simulate every combination of some keys' values, into a table."""
    with shown_progress() as progress:
        from simulator.cli.destination import claim
        from simulator.studies.sweep import study
        from simulator.studies.variants import FIGURES, parse_vary

        grid, keys = parse_vary(vary or ()), parse_overrides(overrides)
        pictures = {"lines.png": "line"} | ({"heatmap.png": "heatmap"} if len(grid) > 1 else {})
        if plots is not None:
            from simulator.views.plots import sweep as sweep_plots

            sweep_plots.check_plot(len(grid), figure, "line", list(FIGURES))
            folder = claim(plots, list(pictures), [], force, ["heatmap.png"])
        try:
            swept = study.swept(scenario, grid, keys, out, workers, dask, progress, force)
        except KeyboardInterrupt:
            if out is not None:
                note(f"\nFinished rows are in {out}. The same command resumes.")
            raise
        if plots is not None:
            draw = partial(sweep_plots.plot_sweep, swept.name, swept.rows, figure)
            folder.write({name: picture(draw(kind)) for name, kind in pictures.items()})

    if as_json:
        print_json(swept.rows)
        if swept.warning:
            note(swept.warning)
        return
    from simulator.views.text.sweep import sweep_view

    print_view(sweep_view(swept.name, swept.keys, swept.rows, swept.warning))
    if out is not None:
        note(
            f"\nWrote {out}" + f", which already held {swept.resumed:,} rows" * bool(swept.resumed)
        )
    if plots is not None:
        note(f"Wrote {', '.join(pictures)} to {plots}")
